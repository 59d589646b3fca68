//! Expressions, on values at the ends of their types.

use std::sync::Arc;

use fastrand::Rng;
use millrun::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use millrun::arrow::compute::cast;
use millrun::arrow::datatypes::DataType::{self, *};
use millrun::arrow::datatypes::TimeUnit::{Microsecond, Nanosecond, Second};
use millrun::{Result, Usage};
use millrun_engine::Demand;
use millrun_operators::expr;

use super::mutate::{fuzz, mutate_text, pick};

/// Each capital stands for an expression of a [`kind`].
const NUMBERS: &str = "i~j~u~f~m~0~2~-1~0.5~1e300~400~null~9223372036854775807~-9223372036854775808~(N + N)~(N - N)~(N * N)~\
    (N / N)~(N // N)~(N % N)~(N ^ N)~(- N)~abs(N)~sign(N)~round(N)~round(N, N)~floor(N)~ceil(N)~trunc(N)~log(N, N)~\
    greatest(N, N)~coalesce(N, N)~nullif(N, N)~if(B, N, N)~case N when N then N end~length(S)~strpos(S, S)~A::int~A::float~\
    try_cast(A as decimal(38, 10))~A::decimal(5, 5)~extract(P from T)~date_part('P', I)~date_diff('P', T, T)~epoch_ms(T)~(T - T)";
const TEXTS: &str = "s~k~''~'é'~'%_'~'-1.5'~'2026-01-13 09:30'~A::text~(A || A)~upper(S)~trim(S, S)~substr(S, N, N)~\
    substr(S, N)~left(S, N)~right(S, N)~lpad(S, N, S)~replace(S, S, S)~split_part(S, S, N)~concat_ws(S, A, A)~dayname(T)~\
    regexp_extract(S, '(.)(é)?', N)~regexp_replace(S, '(.)', '\\1\\2', 'g')~strftime(T, '%Y-%m-%d %H:%M:%S.%f %z %j %U %b')";
const TIMES: &str = "d~t~z~n~date '9999-12-31'~timestamp '0001-01-01 00:00'~timestamptz '2026-03-29 02:30+01'~(T + I)~(T - I)~\
    (T + N)~(T - N)~A::date~A::timestamp~try_cast(A as timestamptz)~A::time~date_trunc('P', T)~make_date(N, N, N)~\
    to_timestamp(N)~epoch_ms(N)~(T at time zone 'Europe/Rome')~try_strptime(S, '%Y-%m-%d %H:%M')~strptime(S, '%d')~least(T, T)";
const INTERVALS: &str = "e~interval 1 P~interval 2147483647 P~interval '-1 P 99999999 P'~interval (N) P~(I + I)~(I - I)~\
    (I * N)~(I / N)~(- I)~(T - T)~S::interval";
const CONDITIONS: &str = "b~true~(A = A)~(N < N)~(T >= T)~(I < I)~(N between N and N)~(N in (N, N))~(S like S)~\
    (S ilike S escape '!')~(A is null)~(A is distinct from A)~(not B)~(B and B)~(B or B)~A::bool~regexp_matches(S, '^.+$')";
const PARTS: &str = "millennium~century~decade~year~quarter~month~week~day~hour~minute~second~millisecond~microsecond~\
    isodow~dayofyear~isoyear~yearweek~epoch";

fn kind(letter: char, depth: usize, random: &mut Rng) -> String {
    let forms = match letter {
        'A' => return kind(pick(random, &['N', 'N', 'S', 'T', 'T', 'I', 'B']), depth, random),
        'N' => NUMBERS,
        'S' => TEXTS,
        'T' => TIMES,
        'I' => INTERVALS,
        'B' => CONDITIONS,
        'P' => PARTS,
        other => return other.into(),
    };
    let is_leaf = |form: &&str| !form.contains(['A', 'N', 'S', 'T', 'I', 'B']);
    let form = pick(random, &Vec::from_iter(forms.split('~').filter(|form| depth > 0 || is_leaf(form))));
    // After a percent sign, a capital is part of a format.
    let pairs = form.chars().zip(std::iter::once(' ').chain(form.chars()));
    let below = depth.saturating_sub(1);
    pairs.map(|(c, before)| if before == '%' { c.into() } else { kind(c, random.usize(..=below), random) }).collect()
}

fn table() -> RecordBatch {
    let whole = |least: i64, most: i64, to: DataType| {
        let numbers = Int64Array::from(vec![Some(7), Some(0), Some(-1), Some(least), Some(most), None]);
        cast(&cast(&numbers, if to == Date32 { &Int32 } else { &Int64 }).unwrap(), &to).unwrap()
    };
    let text = |values: &str, to: DataType| cast(&StringArray::from_iter_values(values.split('|')), &to).unwrap();
    let (long, short) = (|to| whole(i64::MIN, i64::MAX, to), |to| whole(i32::MIN.into(), i32::MAX.into(), to));
    let columns: [(&str, ArrayRef); 13] = [
        ("i", long(Int64)),
        ("j", short(Int32)),
        ("u", text("0|1|5|18446744073709551615|2|x", UInt64)),
        ("f", text("2.5|-0.0|NaN|-inf|1e308|x", Float64)),
        ("m", text(&format!("1.25|0|-0.05|{0}|-{0}|x", "9".repeat(36)), Decimal128(38, 2))),
        ("b", text("true|false|true|false|true|x", Boolean)),
        ("s", text("héllo, wide World||12|1e400|99999999999 years|9999-12-31 23:59:59-23:59", Utf8View)),
        ("k", text("x|y|x|!|é|%", Dictionary(Box::new(Int32), Box::new(Utf8)))),
        ("d", short(Date32)),
        ("t", long(Timestamp(Microsecond, None))),
        ("z", long(Timestamp(Second, Some(Arc::from("Asia/Tokyo"))))),
        ("n", long(Timestamp(Nanosecond, None))),
        ("e", long(Duration(Microsecond))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn evaluate(text: &str, table: &RecordBatch) -> Result<()> {
    _ = (expr::parse_order(text), expr::parse_items(text));
    let parsed = expr::parse(text)?;
    parsed.demand(Usage::Any, &mut Demand::default());
    _ = (parsed.constraints(), parsed.to_string());
    let bound = parsed.bind(table.schema_ref())?;
    // An error in one row would hide the others.
    for rows in (0..table.num_rows()).map(|row| table.slice(row, 1)).chain([table.clone()]) {
        if let Ok(values) = bound.evaluate(&rows) {
            assert_eq!((values.data_type(), values.len()), (bound.data_type(), rows.num_rows()));
            values.to_data().validate_full().unwrap();
        }
    }
    Ok(())
}

#[test]
fn expressions_give_values_or_errors() {
    let table = table();
    let make = |random: &mut Rng| {
        let text = kind('A', 3, random);
        if random.u8(..3) == 0 { mutate_text(&text, random) } else { text }
    };
    fuzz(1500, make, |text| _ = evaluate(text, &table));
}
