//! The thorough readers, which take every spelling of a value or say what would mend it.

use std::borrow::Cow;

use arrow::array::timezone::Tz;

use super::Parsed;
use crate::records::number::{Numeral, non_finite};
use crate::records::reading::{Mark, Order};
use crate::records::time::{Clock, Date, Moment};
use crate::records::value::{Kind, Value};

const NULL_HINT: &str = "if it stands for no value, name it with --null";

impl Mark {
    /// The byte that the quick reader takes for a decimal mark. Where that is open it is a digit, which no byte
    /// after the digits can equal.
    pub(super) fn separator(self) -> u8 {
        match self {
            Mark::Point => b'.',
            Mark::Comma => b',',
            Mark::Unsettled => b'0',
        }
    }
}

impl Order {
    #[inline]
    pub(super) fn day(self, moment: Moment) -> Option<i32> {
        match (moment.day, self) {
            (Date::Clear(day) | Date::DayFirst(day) | Date::MonthFirst(day), _) => Some(day),
            (Date::Either { day_first, .. }, Order::DayFirst) => Some(day_first),
            (Date::Either { month_first, .. }, Order::MonthFirst) => Some(month_first),
            (Date::Either { .. }, _) => None,
        }
    }
}

pub(super) fn boolean(value: &Value) -> Parsed<bool> {
    match value.trimmed().to_ascii_lowercase().as_str() {
        "" => Ok(None),
        "true" | "t" | "yes" | "y" | "1" => Ok(Some(true)),
        "false" | "f" | "no" | "n" | "0" => Ok(Some(false)),
        _ => Err(format!("is neither true nor false; {NULL_HINT}").into()),
    }
}

pub(super) fn numeral<'a>(value: &'a Value, mark: Mark, column: &str) -> Parsed<Numeral<'a>> {
    let text = value.trimmed();
    if text.is_empty() {
        return Ok(None);
    }
    let mark = if value.kind == Kind::JsonScalar { Mark::Point } else { mark };
    let read = |mark| Numeral::new(text, mark);
    let numeral = match mark {
        Mark::Point => read('.'),
        Mark::Comma => read(','),
        Mark::Unsettled => match (read('.'), read(',')) {
            (Some(with_point), Some(with_comma)) if with_point != with_comma => {
                return Err(format!(
                    "could have a decimal mark or a thousands separator; pass --decimal-comma if numbers are written \
                     as 1.234,5, or --types '{column}:float' if as 1,234.5"
                )
                .into());
            }
            (with_point, with_comma) => with_point.or(with_comma),
        },
    };
    numeral.map(Some).ok_or_else(|| {
        if read(',').is_some() {
            "is not a number with a decimal point; if the comma is the decimal mark, pass --decimal-comma".into()
        } else if read('.').is_some() {
            "is not a number with a decimal comma, which --decimal-comma or the other values call for".into()
        } else {
            format!("is not a number; {NULL_HINT}").into()
        }
    })
}

/// `convert` applied to what is not null, with `cause` for its failure.
fn then<T, U>(parsed: Option<T>, convert: impl FnOnce(T) -> Option<U>, cause: impl FnOnce() -> String) -> Parsed<U> {
    parsed.map(|parsed| convert(parsed).ok_or_else(|| Cow::Owned(cause()))).transpose()
}

pub(super) fn integer(value: &Value, mark: Mark, column: &str) -> Parsed<i64> {
    then(
        numeral(value, mark, column)?,
        |numeral| numeral.scaled(0)?.try_into().ok(),
        || format!("is not an integer of 64 bits; pass --types '{column}:float' or '{column}:decimal'"),
    )
}

pub(super) fn float(value: &Value, mark: Mark, column: &str) -> Parsed<f64> {
    if let Some(value) = non_finite(value.trimmed()) {
        return Ok(Some(value));
    }
    then(numeral(value, mark, column)?, |numeral| numeral.float(), || "is too large for a float".to_string())
}

pub(super) fn decimal(value: &Value, mark: Mark, digits: u8, places: u8, column: &str) -> Parsed<i128> {
    then(
        numeral(value, mark, column)?,
        |numeral| numeral.scaled(places).filter(|scaled| scaled.abs() < 10_i128.pow(digits.into())),
        || format!("does not fit a decimal({digits},{places}); pass another size, or --types '{column}:float'"),
    )
}

fn moment(value: &Value, order: Order, column: &str) -> Parsed<Moment> {
    let text = value.trimmed();
    match Moment::new(text.as_bytes()) {
        None if text.is_empty() => Ok(None),
        None => Err(format!(
            "is not a date or time in a known form; give its form to strptime({column}, …), or, {NULL_HINT}"
        )
        .into()),
        Some(moment) if order.day(moment).is_none() => Err(format!(
            "could have the day or the month first; say which with strptime({column}, '%d/%m/%Y') or \
             strptime({column}, '%m/%d/%Y'), or keep the spelling with --types '{column}:text'"
        )
        .into()),
        moment => Ok(moment),
    }
}

pub(super) fn date(value: &Value, order: Order, column: &str) -> Parsed<i32> {
    then(
        moment(value, order, column)?,
        |moment| order.day(moment).filter(|_| moment.clock.is_none_or(|clock| clock == Clock::default())),
        || format!("has a time of day; pass --types '{column}:timestamp'"),
    )
}

/// The nanoseconds or microseconds since 1970.
#[inline]
pub(super) fn ticks(moment: Moment, order: Order, nanos: bool, zone: Option<Tz>) -> Option<i64> {
    let clock = moment.clock.unwrap_or_default();
    let (a_second, fraction) = if nanos { (1_000_000_000, clock.nanos) } else { (1_000_000, clock.nanos / 1000) };
    clock.on(order.day(moment)?, zone)?.checked_mul(a_second)?.checked_add(fraction.into())
}

pub(super) fn timestamp(value: &Value, order: Order, nanos: bool, zone: Option<Tz>, column: &str) -> Parsed<i64> {
    let cause = || {
        format!(
            "is outside the years 1678 to 2261, which nanoseconds span, or in an hour that --time-zone skips; \
             keep the spelling with --types '{column}:text'"
        )
    };
    then(moment(value, order, column)?, |moment| ticks(moment, order, nanos, zone), cause)
}
