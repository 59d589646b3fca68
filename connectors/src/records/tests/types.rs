//! The type that a column gets, and the values that it then has.

use millrun_engine::Misfit;

use super::*;

/// A file whose column `v` has these values, which `|` separates.
fn file(separator: char, values: &str) -> String {
    let field = |value: &str| if value.contains(separator) { format!("\"{value}\"") } else { value.to_string() };
    values.split('|').fold(format!("v{separator}k\n"), |file, value| format!("{file}{}{separator}x\n", field(value)))
}

/// Checks the result, or parts of the message, whether the sample is the first row or all of them.
#[track_caller]
fn check(job: &Job, separator: char, cases: &[(&str, &str)]) {
    for (values, expected) in cases {
        for step in [1, 1000] {
            let found = job.clone().with(|job| job.step = step).column(file(separator, values));
            match expected.strip_prefix("refused: ") {
                Some(parts) => assert_mentions(&found, &parts.split(" & ").collect::<Vec<_>>()),
                None => assert_eq!(found, *expected, "{values} in steps of {step}"),
            }
        }
    }
}

#[test]
fn inference_keeps_different_values_apart() {
    let cases = [
        ("1|-2|", "Int64: 1 -2 ∅"),
        ("|7", "Int64: ∅ 7"),
        ("|", "Utf8View: ∅ ∅"),
        ("1|1.5|1E2|NaN|-inf|-0.0", "Float64: 1.0 1.5 100.0 NaN -inf -0.0"),
        ("0.5|0.30000000000000004", "Float64: 0.5 0.30000000000000004"),
        ("7|007", "Utf8View: 7 007"),
        ("7.5|+7", "Utf8View: 7.5 +7"),
        ("1|12345678901234567890", "Utf8View: 1 12345678901234567890"),
        ("0.5|9007199254740993", "Utf8View: 0.5 9007199254740993"),
        ("1|1,2|$3", "Utf8View: 1 1,2 $3"),
        ("true|FALSE", "Boolean: true false"),
        ("true|1", "Utf8View: true 1"),
        ("2024-01-31|1 Feb 2024", "Date32: 2024-01-31 2024-02-01"),
        ("01/02/2024|03/04/2024", "Utf8View: 01/02/2024 03/04/2024"),
        ("01/02/2024|13/02/2024|soon", "Utf8View: 01/02/2024 13/02/2024 soon"),
        ("2024-01-31|2024-01-31 09:30", "Timestamp(µs): 2024-01-31T00:00:00 2024-01-31T09:30:00"),
        ("2024-01-31T09:30Z|2024-01-31T09:30", "Utf8View: 2024-01-31T09:30Z 2024-01-31T09:30"),
    ];
    check(&Job::csv(&[("v", Usage::Key)]), ',', &cases);
    check(&Job::new(Format::Csv, Rest::Typed, &[]), ',', &cases);
    check(&Job::csv(&[("v", Usage::Key)]), ',', &[("é|e\u{301}|é ", "Utf8View: é é é ")]);
    check(&Job::csv(&[("v", Usage::Text)]), ',', &[("1.10| a", "Utf8View: 1.10  a")]);
}

#[test]
fn compared_numbers_are_never_compared_as_text() {
    let cases = [
        ("9|10,5", "Float64: 9.0 10.5"),
        ("$9|$1,000.5", "Float64: 9.0 1000.5"),
        ("9|12345678901234567890", "Decimal128(38, 0): 9 12345678901234567890"),
        ("9|1,000", "refused: 1,000 & --decimal-comma"),
        ("192.168.100.200", "Utf8View: 192.168.100.200"),
        ("01/02/2024", "refused: strptime"),
    ];
    check(&Job::csv(&[("v", Usage::Any)]), ',', &cases);
}

#[test]
fn numbers_are_read_as_people_write_them_or_refused() {
    let job = Job::csv(&[("v", Usage::Number)]);
    let cases = [
        ("|", "Int64: ∅ ∅"),
        ("007| +7 |\u{2212}1|(2)", "Int64: 7 7 -1 -2"),
        ("1|99999999999999999999", "Decimal128(38, 0): 1 99999999999999999999"),
        ("1,234|1,234,567", "Int64: 1234 1234567"),
        ("1,234|$5.5", "Float64: 1234.0 5.5"),
        ("1,234|0,5", "Float64: 1.234 0.5"),
        ("1.234|1.234,5", "Float64: 1234.0 1234.5"),
        ("1.234|2.345", "Float64: 1.234 2.345"),
        ("1|1,234", "refused: line 3 & --decimal-comma & --types 'v:float'"),
        ("1.5|1,5", "refused: line 3 & --decimal-comma"),
        ("1.234|1,5", "refused: line 2 & --decimal-comma"),
        ("1|n/a", "refused: line 3 & n/a & --null"),
        ("1|1e999", "refused: too large"),
    ];
    check(&job, ',', &cases);
    assert_mentions(&job.read("v\tw\n1.234\t0,5\n"), &["--decimal-comma"]);
    check(&job, ';', &[("1.234|12", "refused: --decimal-comma"), ("1.234|0.125", "Float64: 1.234 0.125")]);
    check(&job.clone().with(|job| job.options.decimal_comma = true), ';', &[("1.234|1,234", "Float64: 1234.0 1.234")]);
    check(&job.with(|job| job.options.nulls = vec!["NA".into(), "-1".into()]), ',', &[("NA|-1|2", "Int64: ∅ ∅ 2")]);
}

#[test]
fn times_are_settled_by_their_column_or_refused() {
    let job = Job::csv(&[("v", Usage::Time)]);
    let cases = [
        ("01/02/2024|13/02/2024", "Date32: 2024-02-01 2024-02-13"),
        ("01/02/2024|2/13/2024", "Date32: 2024-01-02 2024-02-13"),
        ("2024-01-01|01/02/2024", "refused: line 3 & strptime & --types"),
        ("2024-01-01T05:30:00+05:30", "Timestamp(µs, \"UTC\"): 2024-01-01T00:00:00Z"),
        (
            "2024-01-01 00:00|2024-01-01 00:00:00.000000001",
            "Timestamp(ns): 2024-01-01T00:00:00 2024-01-01T00:00:00.000000001",
        ),
        ("1700000000|-15", "Int64: 1700000000 -15"),
        ("2024-01-01|soon", "refused: line 3 & soon"),
    ];
    check(&job, ',', &cases);
    let mixed =
        [("2024-07-01T00:00Z|2024-07-01T02:00", "Timestamp(µs, \"UTC\"): 2024-07-01T00:00:00Z 2024-07-01T00:00:00Z")];
    check(&job.with(|job| job.options.set_time_zone("Europe/Rome").unwrap()), ',', &mixed);
}

#[test]
fn declared_types_hold() {
    for (declared, values, expected) in [
        ("int", "007|12.0|1,234", "Int64: 7 12 1234"),
        ("int", "1|1.5", "refused: line 3 & integer"),
        ("text", "1|2", "Utf8View: 1 2"),
        ("bool", "yes|0", "Boolean: true false"),
        ("decimal", "1.5|-0.125", "Decimal128(38, 3): 1.500 -0.125"),
        ("decimal(3,1)", "1.5|100", "refused: line 3 & decimal(3,1)"),
        ("date", "2024-01-01|2024-01-01 09:00", "refused: line 3 & timestamp"),
        ("timestamp", "2024-01-01", "Timestamp(µs): 2024-01-01T00:00:00"),
    ] {
        let job = Job::csv(&[("v", Usage::Any)]).with(|job| job.options.set_types(&format!("V:{declared}")).unwrap());
        check(&job, ',', &[(values, expected)]);
    }
    let misspelt = Job::csv(&[]).with(|job| job.options.set_types("w:int").unwrap());
    assert_mentions(&misspelt.read("v\n1\n"), &["no column 'w'"]);
}

#[test]
fn a_stream_widens_or_sets_the_row_aside() {
    let stream = |usage, misfit| Job::csv(&[("v", usage)]).with(|job| (job.step, job.demand.misfit) = (1, misfit));
    let input = file(',', "1|1.5|2");
    assert_eq!(stream(Usage::Number, Misfit::Widen).column(&input), "Float64: 1 1.5 2.0");
    assert_eq!(stream(Usage::Key, Misfit::Widen).column(&input), "Utf8View: 1 1.5 2");
    assert_eq!(stream(Usage::Any, Misfit::Reject).column(file(',', "1|2")), "Int64: 1 2");
    let (good, bad) = stream(Usage::Number, Misfit::Reject).sift(input.as_bytes());
    assert_eq!((good.concat(), bad), (vec!["1".to_string(), "2".into()], vec![(3, "1.5,x".into())]));
}

#[test]
fn json_values_keep_their_kinds() {
    let column = |usage, values: &[&str]| {
        let lines: String = values.iter().map(|value| format!("{{\"v\":{value}}}\n")).collect();
        Job::json(&[("v", usage)]).with(|job| job.step = 1).column(lines)
    };
    assert_eq!(column(Usage::Any, &["1", "1.9", "null", "\"NaN\""]), "Float64: 1.0 1.9 ∅ NaN");
    assert_eq!(column(Usage::Any, &["\"1\"", "\"\"", "\"true\""]), "Utf8View: 1  true");
    assert_eq!(column(Usage::Any, &["1", "\"01\""]), "Utf8View: 1 01");
    assert_eq!(column(Usage::Any, &["[1]", "{\"a\":\"\\n\"}"]), "Utf8View: [1] {\"a\":\"\\n\"}");
    assert_eq!(column(Usage::Number, &["1", "\"2\""]), "Int64: 1 2");
    assert_eq!(column(Usage::Presence, &["[]", "null"]), "Boolean: true ∅");
    assert_mentions(&column(Usage::Number, &["1", "true"]), &["line 2", "not a number"]);
    assert_mentions(&column(Usage::Text, &["\"\\ud800\""]), &["surrogate"]);
}
