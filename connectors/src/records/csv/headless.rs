//! Tells a row of data from a header, so that a file without one does not lose its first row.

use crate::records::seen::{NUMBERS, Seen, TIMES};
use crate::records::value::{Kind, Value};

/// The rows beneath that are looked at.
const ROWS: usize = 10;

pub(super) fn seen(field: &str) -> Seen {
    Seen::of(&Value { text: field.into(), kind: Kind::Open })
}

pub(super) fn is_typed(field: &str) -> bool {
    field.bytes().any(|byte| byte.is_ascii_digit()) && seen(field).has(NUMBERS | TIMES)
}

pub(super) fn is_year(field: &str) -> bool {
    field.parse().is_ok_and(|year: u16| (1800..2200).contains(&year))
}

/// Whether `first` has a number or a time like those in the rows `beneath` it, and no name above any.
pub(super) fn looks_like_data<'a>(first: &[String], beneath: impl Iterator<Item = &'a [String]>) -> bool {
    if !first.iter().any(|field| is_typed(field)) || counts_columns(first) {
        return false;
    }
    let (beneath, mut is_alike) = (Vec::from_iter(beneath.take(ROWS)), false);
    if beneath.is_empty() {
        return first.iter().all(|field| is_typed(field)) && !first.iter().all(|field| is_year(field));
    }
    for (column, field) in first.iter().enumerate().filter(|(_, field)| !field.is_empty()) {
        let values = beneath.iter().filter_map(|row| row.get(column)).filter(|value| !value.is_empty());
        let mostly = |test: &dyn Fn(&str) -> bool| {
            values.clone().filter(|value| test(value)).count() * 2 > values.clone().count()
        };
        if !is_typed(field) && mostly(&is_typed) {
            return false;
        }
        let is_time = |value: &str| seen(value).has(TIMES);
        is_alike |= match field {
            year if is_year(year) => mostly(&is_year),
            _ => mostly(&|value| is_typed(value) && is_time(value) == is_time(field)),
        };
    }
    is_alike
}

/// Whether the numbers are those of the columns: `0,1,2` as pandas writes them, or `name,1,2,3`.
fn counts_columns(fields: &[String]) -> bool {
    let numbers = Vec::from_iter(fields.iter().filter(|field| is_typed(field)));
    let counts_from = |start: usize| numbers.iter().zip(start..).all(|(field, number)| **field == number.to_string());
    numbers.len() > 1 && (counts_from(0) || (numbers.len() < fields.len() && counts_from(1)))
}
