//! Long batches and dictionaries take paths of their own, which must give what single rows do.

use arrow::array::{Array, Int64Array, UInt32Array};
use arrow::compute::{cast, take_record_batch};

use super::*;
use crate::expr::{Project, parse_items};

fn coded(batch: &RecordBatch) -> RecordBatch {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, column)| {
        let coded = || cast(&cast(column, &Utf8)?, &Dictionary(Int32.into(), Utf8.into()));
        (field.name(), if column.data_type().is_string() { coded().unwrap() } else { column.clone() })
    });
    RecordBatch::try_from_iter(columns).unwrap()
}

fn check_against_single_rows(text: &str, batch: &RecordBatch) {
    let bound = parse(text).unwrap().bind(batch.schema_ref()).unwrap();
    let singly = Vec::from_iter((0..batch.num_rows()).map(|row| show(&bound.evaluate(&batch.slice(row, 1)).unwrap())));
    let whole = bound.evaluate(batch).unwrap();
    whole.to_data().validate_full().unwrap();
    assert_eq!(show(&whole), singly.join("|"), "{text}");
}

#[test]
fn dictionaries_and_long_batches_change_no_value_and_hide_no_failure() {
    let (table, rows) = (table(), UInt32Array::from_iter_values((0..70).map(|row| (row + row / 5) % 4)));
    let long = coded(&take_record_batch(&table, &rows).unwrap());
    for (text, _) in cases() {
        let expected = evaluate(text, &table).map(|values| show(&arrow::compute::take(&values, &rows, None).unwrap()));
        assert_eq!(evaluate(text, &long).map(|values| show(&values)).ok(), expected.ok(), "{text}");
    }
}

#[test]
fn an_entry_that_no_row_has_fails_nothing() {
    let batch = coded(&RecordBatch::try_from_iter([("n", column("oops|1|2|null", TEXT))]).unwrap());
    assert_eq!(show(&evaluate("n::int + 1", &batch.slice(1, 3)).unwrap()), "2|3|null");
    assert_eq!(show(&evaluate("if(n = 'oops', 0, n::int)", &batch).unwrap()), "0|1|2|null");
}

#[test]
fn keys_stay_dictionaries_and_follow_new_ones() {
    let items = "upper(a) || '/' || b, case when a = 'x' then 'one' when b = 'p' then 'two' end, lower(a)";
    let mut project = Project::new(parse_items(items).unwrap()).with_keys(2);
    for (a, expected) in [("x|y|null", ["X/p|Y/p|null", "one|two|null"]), ("z|x|x", ["Z/p|X/p|X/q", "two|one|one"])] {
        let [a, b] = [a, "p|p|q"].map(|values| column(&[values; 4].join("|"), TEXT));
        let output = project.apply(&coded(&RecordBatch::try_from_iter([("a", a), ("b", b)]).unwrap())).unwrap();
        for (key, expected) in output.columns().iter().zip(expected) {
            assert_eq!(show(&cast(key, &TEXT).unwrap()), [expected; 4].join("|"));
            assert_eq!(*key.data_type(), Dictionary(Int32.into(), TEXT.into()));
        }
        assert_eq!(*output.column(2).data_type(), TEXT);
    }
}

#[test]
fn times_in_few_periods_give_what_each_does_alone() {
    let mut random = fastrand::Rng::with_seed(1);
    for (unit, per_second) in [(TimeUnit::Second, 1), (TimeUnit::Nanosecond, 1_000_000_000)] {
        for (seconds, has_nulls) in [(1, false), (60, true), (3_600, false), (86_400, true), (86_400, false)] {
            // On both sides of the epoch, and right at the edges of periods.
            let mut tick = || random.i64(-3..3) * seconds * per_second + random.i64(-1..=1);
            let ticks: Int64Array = (0..40).map(|row| (!has_nulls || row % 7 > 0).then(&mut tick)).collect();
            let batch = RecordBatch::try_from_iter([("t", cast(&ticks, &Timestamp(unit, None)).unwrap())]).unwrap();
            for part in ["year", "week", "day", "hour", "minute", "second", "millisecond", "epoch"] {
                check_against_single_rows(&format!("date_trunc('{part}', t) || date_part('{part}', t)"), &batch);
            }
            for format in ["%Y-%j %a", "%d %I%p", "%H:%M", "%S", "%T", "%f"] {
                check_against_single_rows(&format!("strftime(t, '{format}')"), &batch);
            }
        }
    }
}

#[test]
fn a_constant_compares_as_a_column_of_it_does() {
    let floats = column(&["1.5|-0.0|NaN|null|-inf|inf|0"; 10].join("|"), Float64);
    for constant in ["0", "-0.0", "1.5", "inf", "NaN"] {
        let constants = column(&[constant; 70].join("|"), Float64);
        let batch = RecordBatch::try_from_iter([("f", floats.clone()), ("c", constants)]).unwrap();
        for operator in ["=", "<>", "<", "<=", ">", ">="] {
            let with = |other: &str| evaluate(&format!("f {operator} {other}"), &batch).unwrap();
            assert_eq!(&with(&format!("'{constant}'::double")), &with("c"), "{operator} {constant}");
        }
    }
}

#[test]
fn text_is_cut_and_written_across_buffers() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut text = || {
        String::from_iter(
            (0..random.usize(..90)).map(|_| random.choice(["a", "Z", "/", "-", "я", "0", "K", "中"]).unwrap()),
        )
    };
    let texts = Vec::from_iter((0..100).map(|_| text()));
    let batch = RecordBatch::try_from_iter([("s", column(&texts.join("|"), TEXT))]).unwrap();
    check_against_single_rows("substr(lpad(upper(s), 1500, 'é'), 1480)", &batch);
    let check = |text: &str, expected: &dyn Fn(&str) -> String| {
        let values = evaluate(text, &batch).unwrap();
        values.to_data().validate_full().unwrap();
        assert_eq!(show(&values), Vec::from_iter(texts.iter().map(|text| expected(text))).join("|"), "{text}");
    };
    check("split_part(s, '/', 3)", &|text| text.split('/').nth(2).unwrap_or("").into());
    check("replace(s, 'aZ', '')", &|text| text.replace("aZ", ""));
    let zeros = regex::Regex::new("(0+)я").unwrap();
    check(r"regexp_replace(s, '(0+)я', '<\1>', 'g')", &|text| zeros.replace_all(text, "<$1>").into());
    check("s ilike '%A_Я%'", &|text| regex::Regex::new("a.я").unwrap().is_match(text).to_string());
    check("s ilike '%z'", &|text| text.ends_with('Z').to_string());
    for pattern in ["/([^-]+)-я", ".(a+)", "(?i)k(.*)0", "(Z|中)(a)?/", "a|(Z)", "(?:(.)0)+", "^(.*)$"] {
        let regex = regex::Regex::new(pattern).unwrap();
        let group = |text: &str| Some(regex.captures(text)?.get(1)?.as_str().to_string());
        check(&format!("regexp_extract(s, '{pattern}', 1)"), &|text| group(text).unwrap_or_default());
    }
}
