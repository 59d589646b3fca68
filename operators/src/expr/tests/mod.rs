//! Expressions from text to values.

mod batches;
mod shortcuts;
mod syntax;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::TimeUnit;
use millrun_engine::{Result, TEXT};

use super::{cast, parse, types};

/// Lines of `expression => type: the four rows of [`table`]`, or `expression => error: part of the message`.
const CASES: &str = include_str!("cases.txt");

/// A column from values with `|` between them.
fn column(values: &str, data_type: DataType) -> ArrayRef {
    let texts: StringArray = values.split('|').map(|value| Some(value).filter(|value| *value != "null")).collect();
    arrow::compute::cast(&texts, &data_type).unwrap()
}

fn table() -> RecordBatch {
    let times = "2026-01-31 09:30:05.250|1969-12-31 23:59:59|2024-02-29 00:00:00|null";
    let columns = [
        ("i", "7|-7|0|null", Int64),
        ("j", "2|0|null|3", Int32),
        ("big", "9223372036854775807|-9223372036854775808|1|null", Int64),
        ("u", "18446744073709551615|0|5|null", UInt64),
        ("f", "2.5|-0.0|NaN|null", Float64),
        ("r", "0.1|1.5|-3.25|null", Float32),
        ("m", "10.25|-0.05|2.50|null", Decimal128(15, 2)),
        ("b", "true|false|null|true", Boolean),
        ("s", "héllo, wide World|a,b,,c||null", TEXT),
        ("k", "x|y|x|null", Dictionary(Box::new(Int32), Box::new(Utf8))),
        ("n", "12|oops| 2.5 |null", Utf8),
        ("d", "2026-01-31|1969-12-31|2024-02-29|null", Date32),
        ("t", times, Timestamp(TimeUnit::Millisecond, None)),
        (
            "z",
            "2026-01-31T10:30:05.25+01:00|2000-01-01T00:00:00Z|null|null",
            Timestamp(TimeUnit::Nanosecond, Some("Asia/Tokyo".into())),
        ),
    ];
    RecordBatch::try_from_iter(columns.map(|(name, values, data_type)| (name, column(values, data_type)))).unwrap()
}

fn show(array: &ArrayRef) -> String {
    let texts = cast::strict(array, &TEXT).unwrap();
    texts.as_string_view().iter().map(|text| text.unwrap_or("null")).collect::<Vec<_>>().join("|")
}

fn evaluate(text: &str, batch: &RecordBatch) -> Result<ArrayRef> {
    let bound = parse(text)?.bind(batch.schema_ref())?;
    let values = bound.evaluate(batch)?;
    assert_eq!((values.data_type(), values.len()), (bound.data_type(), batch.num_rows()), "{text}");
    Ok(values)
}

fn cases() -> impl Iterator<Item = (&'static str, &'static str)> {
    CASES.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| line.split_once(" => ").unwrap())
}

#[test]
fn cases_give_their_values() {
    let table = table();
    let wrong = cases().filter_map(|(text, expected)| {
        let actual = match (evaluate(text, &table), expected.strip_prefix("error: ")) {
            (Err(error), Some(part)) if error.to_string().contains(part) => return None,
            (Err(error), _) => format!("error: {error}"),
            (Ok(values), _) => format!("{}: {}", types::name(values.data_type()).split('(').next()?, show(&values)),
        };
        (actual != expected).then(|| format!("{text}\n  expected {expected}\n  but got  {actual}"))
    });
    let wrong: Vec<String> = wrong.collect();
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

#[test]
fn batch_size_changes_no_value() {
    let table = table();
    for (text, _) in cases() {
        let Ok(whole) = evaluate(text, &table) else { continue };
        for (offset, rows) in [(0, 0), (0, 1), (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)] {
            let part = evaluate(text, &table.slice(offset, rows)).unwrap();
            assert_eq!(show(&part), show(&whole.slice(offset, rows)), "{text} from row {offset}");
        }
    }
}

#[test]
fn displayed_cases_parse_to_the_same_tree() {
    for expr in cases().filter_map(|(text, _)| parse(text).ok()) {
        assert_eq!(parse(&expr.to_string()).unwrap(), expr, "{expr}");
    }
}

#[test]
fn struct_fields_are_found_after_flat_columns() {
    use arrow::array::StructArray;
    use arrow::datatypes::Field;
    let fields = vec![Field::new("Id", Int32, false)];
    let user = StructArray::new(fields.into(), vec![column("1|2", Int32)], Some(vec![true, false].into()));
    let nested = RecordBatch::try_from_iter([("user", Arc::new(user) as ArrayRef)]).unwrap();
    assert_eq!(show(&evaluate("user.id + 1", &nested).unwrap()), "2|null");
    assert!(evaluate("user.idd", &nested).unwrap_err().to_string().contains("did you mean 'Id'"));
    let both = [("user", nested.column(0).clone()), ("user.id", column("5|6", Int64))];
    assert_eq!(show(&evaluate("user.id", &RecordBatch::try_from_iter(both).unwrap()).unwrap()), "5|6");
}
