//! Types, limits and special values.

use arrow::array::{
    BooleanArray, Decimal128Array, FixedSizeBinaryArray, Int64Array, ListArray, NullArray, StringViewArray, UInt64Array,
};
use arrow::datatypes::DataType::*;
use arrow::datatypes::{Int32Type, TimeUnit};
use millrun_engine::Error;

use super::*;

/// The result for one group, which must be the same from one batch, from merges of single rows, and by rank.
fn result(call: &str, columns: &[ArrayRef]) -> Result<ArrayRef> {
    let function = parse(call)?.0;
    let rows = columns[0].len();
    let mut whole = accumulator(&*function, columns)?;
    whole.update(&vec![0; rows], 1, columns)?;
    let direct = whole.finish(&[0])?;
    assert_eq!(direct.data_type(), accumulator(&*function, columns)?.finish(&[])?.data_type());

    let [mut singles, mut merged] = [accumulator(&*function, columns)?, accumulator(&*function, columns)?];
    let backwards: Vec<u32> = (0..=rows as u32).rev().collect();
    singles.update(&backwards[1..], rows, columns)?;
    merged.merge(&vec![1; rows + 1], 2, &singles.export(&backwards)?)?;
    assert_eq!(spelled(&merged.finish(&[1])?), spelled(&direct), "{call} merged");
    if let Some(ranked) = by_rank(&*function, &[whole.export(&[0])?.remove(0)]) {
        assert_eq!(spelled(&ranked), spelled(&direct), "{call} by rank");
        assert_eq!(ranked.data_type(), direct.data_type());
    }
    Ok(direct)
}

fn text(call: &str, column: &ArrayRef) -> String {
    let columns = vec![column.clone(); parse(call).unwrap().1];
    spelled(&result(call, &columns).unwrap_or_else(|error| panic!("{call} of {column:?}: {error}"))).remove(0)
}

fn parsed(data_type: DataType, values: &[&str]) -> ArrayRef {
    cast(&StringViewArray::from_iter_values(values), &data_type).unwrap()
}

fn ints(values: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

fn floats(values: impl IntoIterator<Item = f64>) -> ArrayRef {
    Arc::new(Float64Array::from_iter_values(values))
}

/// Columns of many types, each with a middle, a null, a least, a greatest and again the middle value.
fn columns_of_every_type() -> Vec<ArrayRef> {
    let numbers = Int64Array::from(vec![Some(2), None, Some(1), Some(7), Some(2)]);
    let long = "c is longer than a key holds inline";
    let words = StringViewArray::from(vec![Some("bé"), None, Some(""), Some(long), Some("bé")]);
    let ints = [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64];
    let decimals = [Decimal32(5, 1), Decimal64(12, 2), Decimal128(9, 2), Decimal128(38, 3), Decimal256(50, 2)];
    let zoned = Timestamp(TimeUnit::Millisecond, Some("Asia/Tokyo".into()));
    let times = [Date32, Date64, Time64(TimeUnit::Nanosecond), zoned, Duration(TimeUnit::Second)];
    let others = [Float16, Float32, Float64, Dictionary(Int8.into(), Int64.into())];
    let types = ints.into_iter().chain(decimals).chain(times).chain(others);
    let mut columns: Vec<ArrayRef> = types.map(|to| cast(&numbers, &to).unwrap()).collect();
    columns.push(cast(&cast(&numbers, &Int32).unwrap(), &Time32(TimeUnit::Second)).unwrap());
    let words = cast(&words, &Utf8).unwrap();
    let types = [Utf8, LargeUtf8, Utf8View, Binary, LargeBinary, BinaryView, Dictionary(Int32.into(), Utf8.into())];
    columns.extend(types.map(|to| cast(&words, &to).unwrap()));
    let bytes = numbers.iter().map(|value| value.map(i64::to_be_bytes));
    columns.push(Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(bytes, 8).unwrap()));
    let lists = numbers.iter().map(|value| value.map(|value| [Some(value as i32), None]));
    columns.push(Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)));
    columns
}

#[test]
fn values_of_every_type_are_ordered_counted_and_kept() {
    for column in columns_of_every_type() {
        let values = spelled(&column);
        for (call, row) in [("min(x)", 2), ("max(x)", 3), ("arg_min(x, y)", 2), ("arg_max(x, y)", 3)] {
            assert_eq!(text(call, &column), values[row], "{call} of {column:?}");
        }
        assert_eq!(text("max(x, 3)", &column), format!("[{}, {}, {}]", values[3], values[0], values[0]));
        assert_eq!(text("count(x)", &column), "4");
        assert_eq!(text("count(distinct x)", &column), "3");
        assert_eq!(text("approx_count_distinct(x)", &column), "3");
        assert_eq!(text("min(x)", &column.slice(1, 1)), "null");
        if !matches!(column.data_type(), Dictionary(..)) {
            assert_eq!(result("max(x)", std::slice::from_ref(&column)).unwrap().data_type(), column.data_type());
        }
    }
}

#[test]
fn numbers_of_every_type_are_computed_with() {
    for column in columns_of_every_type().iter().filter(|column| column.data_type().is_numeric()) {
        for (call, expected) in [("sum(x)", 12.0), ("avg(x)", 3.0), ("median(x)", 2.0), ("corr(x, y)", 1.0)] {
            assert_eq!(text(call, column).parse(), Ok(expected), "{call} of {column:?}");
        }
    }
}

#[test]
fn booleans_and_the_null_type_are_taken() {
    let flags: ArrayRef = Arc::new(BooleanArray::from(vec![Some(true), None, Some(false)]));
    let calls = ["sum(x)", "avg(x)", "min(x)", "max(x, 5)", "count(distinct x)"];
    assert_eq!(calls.map(|call| text(call, &flags)), ["1", "0.5", "false", "[true, false]", "2"]);
    let nulls: ArrayRef = Arc::new(NullArray::new(3));
    for call in ["sum(x)", "avg(x)", "stddev(x)", "corr(x, y)", "median(x)", "max(x, 2)"] {
        assert_eq!(text(call, &nulls), "null", "{call}");
    }
    for call in ["min(x)", "arg_max(x, y)"] {
        assert_eq!(result(call, &vec![nulls.clone(); parse(call).unwrap().1]).unwrap().data_type(), &Null);
    }
    for call in ["count(x)", "count(distinct x)", "approx_count_distinct(x)"] {
        assert_eq!(text(call, &nulls), "0", "{call}");
    }
}

#[test]
fn integers_at_the_ends_of_their_range_are_exact() {
    assert_eq!(text("sum(x)", &ints([i64::MAX, i64::MAX, 2])), "18446744073709551616");
    assert_eq!(text("sum(x)", &ints([i64::MIN + 1, -1])), i64::MIN.to_string());
    assert_eq!(text("sum(x)", &ints([i64::MIN, i64::MIN, i64::MAX, i64::MAX])), "-2");
    assert_eq!(text("max(x)", &ints([i64::MIN])), i64::MIN.to_string());
    assert_eq!(text("min(x)", &ints([i64::MAX])), i64::MAX.to_string());
    let unsigned: ArrayRef = Arc::new(UInt64Array::from(vec![u64::MAX, 1]));
    assert_eq!(text("sum(x)", &unsigned), "18446744073709551616");
    assert_eq!(text("max(x)", &unsigned), u64::MAX.to_string());
    assert_eq!(text("max(x)", &parsed(UInt32, &["4294967295", "1"])), "4294967295");
    assert_eq!(result("sum(x)", &[unsigned]).unwrap().data_type(), &Decimal128(38, 0));
}

#[test]
fn only_a_final_sum_past_38_digits_is_an_error() {
    let most = 10_i128.pow(38) - 1;
    let decimals = |values: &[i128]| -> ArrayRef {
        Arc::new(Decimal128Array::from(values.to_vec()).with_precision_and_scale(38, 0).unwrap())
    };
    assert_eq!(text("sum(x)", &decimals(&[most, most, most, -most, -most])), most.to_string());
    assert_eq!(text("avg(x)", &decimals(&[most; 4])), "1e38");
    assert_eq!(text("median(x)", &decimals(&[most, most - 2])), (most - 1).to_string());
    assert!(matches!(result("sum(x)", &[decimals(&[most, 1])]), Err(Error::Data(text)) if text.contains("38 digits")));
}

#[test]
fn nan_is_one_greatest_value_and_the_zeros_are_one() {
    let column = floats([0.0, -f64::NAN, -0.0, f64::INFINITY, f64::NAN, -1.5]);
    let calls = ["max(x)", "min(x)", "max(x, 3)", "count(distinct x)", "approx_count_distinct(x)", "quantile(x, 0.6)"];
    assert_eq!(calls.map(|call| text(call, &column)), ["NaN", "-1.5", "[NaN, NaN, inf]", "4", "4", "inf"]);
    assert_eq!(text("stddev(x)", &column), "NaN");
    assert_eq!(text("sum(x)", &floats([-0.0])), "0.0");
    assert_eq!(text("median(x)", &floats([f64::MAX, f64::MIN])), "0.0");
    assert_eq!(text("corr(x, y)", &floats([0.1; 3])), "NaN");
    assert_eq!(text("variance(x)", &floats([0.1; 600])), "0.0");
}

#[test]
fn decimals_and_times_are_interpolated_in_their_own_kind() {
    assert_eq!(text("median(x)", &parsed(Decimal128(3, 2), &["1.01", "1.02"])), "1.01");
    assert_eq!(text("median(x)", &parsed(Decimal32(3, 2), &["-1.01", "-1.02"])), "-1.01");
    assert_eq!(text("avg(x)", &parsed(Decimal128(3, 2), &["1.01", "1.02"])), "1.015");
    let zoned = Timestamp(TimeUnit::Second, Some("UTC".into()));
    for call in ["median(x)", "avg(x)"] {
        assert_eq!(text(call, &parsed(Date32, &["2020-01-01", "2020-01-02"])), "2020-01-01T12:00:00");
        assert_eq!(text(call, &parsed(Time32(TimeUnit::Second), &["01:00:00", "02:00:00"])), "01:30:00");
        let times = parsed(zoned.clone(), &["1960-01-01T00:00:00Z", "1960-01-01T00:00:01Z"]);
        assert_eq!(text(call, &times), "1960-01-01T00:00:00.500Z");
    }
    assert_eq!(text("sum(x)", &cast(&ints([1, 2]), &Duration(TimeUnit::Second)).unwrap()), "PT3S");
}

#[test]
fn variance_is_stable_far_from_zero_and_after_an_outlier() {
    let variance = |values: &[f64]| {
        let function = parse("variance(x)").unwrap().0;
        let [mut whole, mut merged] = [(); 2].map(|()| function.accumulator(&[Float64]).unwrap());
        for batch in values.chunks(1000) {
            let (groups, columns) = (vec![0; batch.len()], [floats(batch.iter().copied())]);
            let mut partial = function.accumulator(&[Float64]).unwrap();
            partial.update(&groups, 1, &columns).unwrap();
            whole.update(&groups, 1, &columns).unwrap();
            merged.merge(&[0], 1, &partial.export(&[0]).unwrap()).unwrap();
        }
        [whole, merged].map(|mut moments| spelled(&moments.finish(&[0]).unwrap())[0].parse::<f64>().unwrap())
    };
    let mut rng = fastrand::Rng::with_seed(3);
    let mut values: Vec<i128> = (0..200_000).map(|_| 1_000_000_000_000 + rng.i128(0..10)).collect();
    for first in [values[0], 0] {
        values[0] = first;
        let (count, sum) = (values.len() as i128, values.iter().sum::<i128>());
        let squares: i128 = values.iter().map(|value| value * value).sum();
        let exact = (count * squares - sum * sum) as f64 / (count * (count - 1)) as f64;
        for actual in variance(&values.iter().map(|&value| value as f64).collect::<Vec<_>>()) {
            assert!((actual / exact - 1.0).abs() < 1e-11, "{actual}, not {exact}");
        }
    }
}

#[test]
fn approximate_counts_are_close_and_the_same_after_merges() {
    for count in [768, 769, 5_000, 20_000, 60_000] {
        let ids = ints((0..count).map(|index| (1 << 60) + index));
        for column in [cast(&ids, &Utf8View).unwrap(), ids, floats((0..count).map(|index| index as f64 / 4.0))] {
            let estimate: f64 = text("approx_count_distinct(x)", &column).parse().unwrap();
            assert!((estimate / count as f64 - 1.0).abs() < 0.035, "{estimate} for {count}");
        }
    }
    let function = parse("approx_count_distinct(x)").unwrap().0;
    let [mut narrow, mut wide] = [Int64, Float64].map(|argument| function.accumulator(&[argument]).unwrap());
    narrow.update(&[0; 5000], 1, &[ints(0..5000)]).unwrap();
    wide.update(&[0; 500], 1, &[floats((0..500).map(f64::from))]).unwrap();
    merge_into(&mut *wide, &[0], 1, &narrow.export(&[0]).unwrap()).unwrap();
    assert_eq!(&wide.finish(&[0]).unwrap(), &narrow.finish(&[0]).unwrap());
}

#[test]
fn strings_are_copied_and_counted_as_memory() {
    let strings = StringViewArray::from_iter_values((0..100).map(|index| format!("{index:01000}")));
    let groups: Vec<u32> = (0..100).collect();
    for call in ["max(x)", "arg_min(x, y)", "min(x, 2)", "count(distinct x)"] {
        let (function, column_count) = parse(call).unwrap();
        let columns = vec![Arc::new(strings.clone()) as ArrayRef; column_count];
        let mut state = accumulator(&*function, &columns).unwrap();
        state.update(&groups, 100, &columns).unwrap();
        assert!((100_000..250_000).contains(&state.memory()), "{call}: {}", state.memory());
        assert!(state.export(&[7]).unwrap()[0].get_array_memory_size() < 50_000, "{call}");
    }
}

#[test]
fn wrong_calls_and_types_are_usage_errors() {
    let message = |error: Option<Error>| match error {
        Some(Error::Usage(message)) => message,
        other => panic!("{other:?}"),
    };
    for (call, hint) in [
        ("total(x)", "no aggregate function"),
        ("count(x, y)", "count(*)"),
        ("sum(*)", "one argument"),
        ("corr(x)", "two arguments"),
        ("sum(distinct x)", "distinct"),
        ("quantile(x)", "0.95"),
        ("quantile(x, y)", "from 0 to 1"),
        ("quantile(x, 95)", "from 0 to 1"),
        ("max(x, 0)", "whole number"),
        ("max(x, 1.5)", "whole number"),
    ] {
        assert!(message(parse(call).err()).contains(hint), "{call}");
    }
    for (call, argument) in [("sum(x)", Utf8View), ("sum(x)", Date32), ("stddev(x)", Date32), ("median(x)", Binary)] {
        assert!(message(parse(call).unwrap().0.accumulator(&[argument]).err()).contains("needs numbers"));
    }
    assert!(builtin("quantile", false, &[None, Some(parsed(Decimal128(3, 2), &["0.25"]))]).is_ok());
    assert!(builtin("max", false, &[None, Some(ints([3]))]).is_ok());
}
