//! Decides from the least and greatest value of some rows whether any can meet a constraint. In doubt, one can.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, make_comparator};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Float64Type, Int64Type, TimeUnit};
use millrun_engine::{Comparison, Constraint, TEXT};

use super::columnar::{conform, widen};

/// More than the hours between any two time zones.
const ZONE_DOUBT_SECONDS: f64 = 2.0 * 86_400.0;

/// More than the relative error of a number that the filter may round to a 32-bit float.
const ROUNDING_DOUBT: f64 = 1e-6;

/// For each pair of bounds, whether a value between them may meet `constraint`; `None` if the types leave it open.
///
/// The job sees the column as `seen_as`. A null bound is unknown.
pub(super) fn may_match(
    constraint: &Constraint,
    seen_as: &DataType,
    min: &ArrayRef,
    max: &ArrayRef,
) -> Option<Vec<bool>> {
    let Constraint { comparison, values, .. } = constraint;
    let is_time =
        |data_type: &DataType| matches!(data_type, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..));
    let (stored, given) = (min.data_type(), values.data_type());
    if values.null_count() > 0 {
        return None;
    }
    if stored.is_numeric() && seen_as.is_numeric() && given.is_numeric() {
        let common = widen(seen_as, given)?;
        if !common.is_floating() {
            return exactly(*comparison, &common, [min, max, values]);
        }
        // NaN is the greatest float, and statistics leave it out.
        if stored.is_floating() && matches!(comparison, Comparison::Greater | Comparison::GreaterOrEqual) {
            return None;
        }
        let floats = |array| Some(cast(array, &DataType::Float64).ok()?.as_primitive::<Float64Type>().clone());
        let doubt = |value: f64| value.abs() * ROUNDING_DOUBT + f64::from(f32::MIN_POSITIVE);
        return (*seen_as != DataType::Float16)
            .then(|| roughly(*comparison, [floats(min)?, floats(max)?, floats(values)?], doubt))?;
    }
    if stored == seen_as && (given == stored || spells_same(values, stored)) {
        return exactly(*comparison, stored, [min, max, values]);
    }
    if is_time(stored) && is_time(seen_as) && (is_time(given) || *given == TEXT) {
        return roughly(*comparison, [seconds(min)?, seconds(max)?, seconds(values)?], |_| ZONE_DOUBT_SECONDS);
    }
    None
}

/// Whether `values` are text that spells dates, and nothing more.
fn spells_same(values: &ArrayRef, data_type: &DataType) -> bool {
    let respelled = || conform(&conform(values, data_type).ok()?, &TEXT).ok();
    *values.data_type() == TEXT && *data_type == DataType::Date32 && respelled().as_ref() == Some(values)
}

fn seconds(times: &ArrayRef) -> Option<Float64Array> {
    let times = conform(times, &DataType::Timestamp(TimeUnit::Second, Some("UTC".into()))).ok()?;
    Some(cast(&times, &DataType::Int64).ok()?.as_primitive::<Int64Type>().unary(|seconds| seconds as f64))
}

fn exactly(comparison: Comparison, common: &DataType, arrays: [&ArrayRef; 3]) -> Option<Vec<bool>> {
    let [min, max, values] = arrays.map(|array| conform(array, common).ok());
    let (min, max, values) = (min?, max?, values?);
    let compare = |bounds: &ArrayRef| make_comparator(bounds, &values, SortOptions::default()).ok();
    let (compare_min, compare_max) = (compare(&min)?, compare(&max)?);
    let matches = |row| {
        let is_known = min.is_valid(row) && max.is_valid(row);
        !is_known || (0..values.len()).any(|value| admits(comparison, compare_min(row, value), compare_max(row, value)))
    };
    Some((0..min.len()).map(matches).collect())
}

/// Takes a value to be anywhere within its `doubt`.
fn roughly(comparison: Comparison, arrays: [Float64Array; 3], doubt: impl Fn(f64) -> f64) -> Option<Vec<bool>> {
    let [min, max, values] = arrays;
    let matches = |bounds: (Option<f64>, Option<f64>)| {
        let (Some(min), Some(max)) = bounds else { return true };
        values.values().iter().any(|&value| {
            match (min.partial_cmp(&(value + doubt(value))), max.partial_cmp(&(value - doubt(value)))) {
                (Some(min), Some(max)) if value.is_finite() && min != Equal && max != Equal => {
                    admits(comparison, min, max)
                }
                _ => true,
            }
        })
    };
    Some(min.iter().zip(&max).map(matches).collect())
}

/// Whether a range may meet a comparison with a value, given how its bounds compare with that value.
fn admits(comparison: Comparison, min: Ordering, max: Ordering) -> bool {
    match comparison {
        Comparison::Equal => min != Greater && max != Less,
        Comparison::NotEqual => min != Equal || max != Equal,
        Comparison::Less => min == Less,
        Comparison::LessOrEqual => min != Greater,
        Comparison::Greater => max == Greater,
        Comparison::GreaterOrEqual => max != Less,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::StringViewArray;
    use arrow::datatypes::DataType::{Date32, Decimal128, Float32, Float64, Int32, Int64, Timestamp};

    use super::*;

    fn array(text: &str, data_type: &DataType) -> ArrayRef {
        cast(&(Arc::new(StringViewArray::from(vec![text])) as ArrayRef), data_type).unwrap()
    }

    #[test]
    fn only_what_cannot_match_is_ruled_out() {
        use Comparison::*;
        let zoned = Timestamp(TimeUnit::Nanosecond, Some("Asia/Tokyo".into()));
        for (stored, min, max, comparison, value, given, expected) in [
            (Int32, "1", "5", Equal, "6", Int64, false),
            (Int32, "1", "5", Greater, "5", Int64, false),
            (Int32, "1", "5", GreaterOrEqual, "5", Int64, true),
            (Int32, "1", "5", Less, "1.5", Decimal128(2, 1), true),
            (Int32, "1", "5", Less, "0.5", Float64, false),
            (Int32, "5", "5", NotEqual, "5", Int64, false),
            (Int32, "unknown", "5", Less, "0", Int64, true),
            (Int32, "10", "20", Less, "9", TEXT, true),
            (Int64, "9007199254740993", "9007199254740993", Greater, "9007199254740992", Float64, true),
            (Float64, "1", "5", Greater, "9", Float64, true),
            (Float64, "1", "1", NotEqual, "1", Float64, true),
            (Float64, "1", "5", Equal, "NaN", Float64, true),
            (Float64, "NaN", "5", Less, "0", Float64, true),
            (Float64, "0", "0", Equal, "-0.0", Float64, true),
            (Float64, "1", "5", Equal, "9", Int64, false),
            (Float32, "0.1", "0.1", Equal, "0.1", Float64, true),
            (TEXT, "b", "d", Equal, "é", TEXT, false),
            (TEXT, "10", "9", Equal, "95", Int64, true),
            (Date32, "2024-01-01", "2024-01-01", Equal, "2024-01-02", TEXT, false),
            (Date32, "2024-01-01", "2024-01-01", Less, "2024-01-01 10:00:00", TEXT, true),
            (zoned.clone(), "2024-01-01T00:00:00", "2024-01-01T01:00:00", GreaterOrEqual, "2024-01-01", TEXT, true),
            (zoned, "2024-01-01T00:00:00", "2024-01-01T01:00:00", Greater, "2024-02-01", Date32, false),
        ] {
            let constraint = Constraint { column: "x".into(), comparison, values: array(value, &given), sieve: None };
            let matches = may_match(&constraint, &stored, &array(min, &stored), &array(max, &stored));
            assert_eq!(matches.is_none_or(|matches| matches[0]), expected, "{min}..{max} {comparison:?} {value}");
        }
    }
}
