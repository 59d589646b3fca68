//! How columns are named and found, and how their values are laid out.

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, MAX_INLINE_VIEW_LEN, RecordBatch, RecordBatchOptions};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowNativeType, DataType, Schema, SchemaRef};

use crate::{Demand, Error, Result};

/// The Arrow type of text between actors.
pub const TEXT: DataType = DataType::Utf8View;

/// The most bytes that a view holds in itself: Arrow's [`MAX_INLINE_VIEW_LEN`], as a length.
pub const INLINE: usize = MAX_INLINE_VIEW_LEN as usize;

const MOST_NAMES_LISTED: usize = 20;

/// A batch of `rows` rows, which may have no columns.
pub fn make_batch(schema: SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new_with_options(schema, columns, &RecordBatchOptions::new().with_row_count(Some(rows)))?)
}

/// The values of a primitive array, or the views of a view array, whose elements are as wide as `T`.
pub fn raw<T: ArrowNativeType>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// A `Utf8View` or `BinaryView` column as bytes.
pub fn as_bytes(column: &ArrayRef) -> BinaryViewArray {
    match column.as_string_view_opt() {
        Some(text) => text.clone().to_binary_view(),
        None => column.as_binary_view().clone(),
    }
}

/// Whether two column names are the same but for letter case and outer spaces.
pub fn same_name(a: &str, b: &str) -> bool {
    // A wide table compares each name with all others, and most differ at the end.
    let last = |name: &str| name.bytes().last().filter(u8::is_ascii_graphic).map(|byte| byte.to_ascii_lowercase());
    if last(a).zip(last(b)).is_some_and(|(a, b)| a != b) {
        return false;
    }
    if a.is_ascii() && b.is_ascii() { a.trim().eq_ignore_ascii_case(b.trim()) } else { folded(a).eq(folded(b)) }
}

/// The form that all names share which are the [same](same_name).
pub fn fold_name(name: &str) -> String {
    folded(name).collect()
}

fn folded(name: &str) -> impl Iterator<Item = char> {
    name.trim().chars().flat_map(char::to_lowercase)
}

/// The index of the column called `name`; an exact match wins.
///
/// Of two columns with one name, the later is found: see [`Rest::Spelled`](crate::Rest::Spelled).
pub fn find_column(schema: &Schema, name: &str) -> Result<usize> {
    let names = || schema.fields().iter().map(|field| field.name().as_str());
    names()
        .rposition(|other| other == name)
        .or_else(|| names().rposition(|other| same_name(other, name)))
        .ok_or_else(|| no_such_column(name, names()))
}

/// As [`find_column`], for a column that is used as text: its [spelled twin](Demand::spelled_name), if it has one.
pub fn find_spelled(schema: &Schema, name: &str) -> Result<usize> {
    let spelled = Demand::spelled_name(name);
    let twin = schema.fields().iter().rposition(|field| same_name(field.name(), &spelled));
    twin.map_or_else(|| find_column(schema, name), Ok)
}

/// The error for an unknown column, with the nearest of the `known` names.
pub fn no_such_column<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    // Twins and the engine's own columns are nothing that a user could mean.
    let mut met = std::collections::HashSet::new();
    let known: Vec<&str> = known.into_iter().filter(|name| !name.starts_with('\0') && met.insert(*name)).collect();
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match nearest {
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean '{nearest}'?"),
        Some(_) if known.len() > MOST_NAMES_LISTED => {
            format!("the columns are {}, …", known[..MOST_NAMES_LISTED].join(", "))
        }
        Some(_) => format!("the columns are {}", known.join(", ")),
        None => "the input has no columns".to_string(),
    };
    Error::Usage(format!("there is no column '{name}'; {hint}"))
}

/// `text` with its control characters escaped, so that a terminal shows it and does not obey it.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if steers(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    Cow::Owned(escaped)
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::Field;

    use super::*;

    #[test]
    fn names_ignore_case_and_typos_get_a_suggestion() {
        let schema = Schema::new(vec![Field::new("City", TEXT, true), Field::new("amount ", TEXT, true)]);
        assert_eq!(find_column(&schema, "AMOUNT").unwrap(), 1);
        assert!(find_column(&schema, "ctiy").unwrap_err().to_string().contains("did you mean 'City'"));
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("é\x1b[2J\n"), "é\\u{1b}[2J\\n");
    }
}
