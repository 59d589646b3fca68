//! Converts between Arrow's many numeric types and the few that the loops run on.

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, make_array, new_null_array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type, TimeUnit, UInt64Type};
use millrun_engine::{Error, Result, raw, to_floats};

const MICROS_PER_DAY: i64 = 86_400_000_000;

/// What the values of a type measure, which decides how they are summed and interpolated.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Quantity {
    /// Integers, booleans, and the type that has only nulls.
    Integer,
    Float,
    Decimal {
        precision: u8,
        scale: i8,
    },
    /// Dates, times and durations. A value between two of them has the type `fine`, with `ticks` to their unit.
    Time {
        fine: DataType,
        ticks: i64,
    },
}

impl Quantity {
    /// The quantity of `data_type`, or the error for giving that type to `function`.
    pub fn of(function: &str, data_type: &DataType) -> Result<Quantity> {
        use DataType::*;
        let fine = |unit: &TimeUnit| (*unit).max(TimeUnit::Microsecond);
        let time = |fine, unit: &TimeUnit| {
            let ticks = match unit {
                TimeUnit::Second => 1_000_000,
                TimeUnit::Millisecond => 1_000,
                TimeUnit::Microsecond | TimeUnit::Nanosecond => 1,
            };
            Quantity::Time { fine, ticks }
        };
        Ok(match data_type {
            Null | Boolean => Quantity::Integer,
            other if other.is_integer() => Quantity::Integer,
            other if other.is_floating() => Quantity::Float,
            &(Decimal32(precision, scale)
            | Decimal64(precision, scale)
            | Decimal128(precision, scale)
            | Decimal256(precision, scale)) => Quantity::Decimal { precision, scale },
            Date32 => Quantity::Time { fine: Timestamp(TimeUnit::Microsecond, None), ticks: MICROS_PER_DAY },
            Date64 => time(Timestamp(TimeUnit::Microsecond, None), &TimeUnit::Millisecond),
            Timestamp(unit, zone) => time(Timestamp(fine(unit), zone.clone()), unit),
            Time32(unit) | Time64(unit) => time(Time64(fine(unit)), unit),
            Duration(unit) => time(Duration(fine(unit)), unit),
            other => return Err(not_a_number(function, other)),
        })
    }
}

/// The error for giving `function` an argument that it can't compute with.
pub(super) fn not_a_number(function: &str, data_type: &DataType) -> Error {
    Error::Usage(if data_type.is_string() {
        format!("{function} needs numbers, not text; convert the argument, as in {function}(cast(x as double))")
    } else {
        format!("{function} needs numbers, not values of type {data_type}")
    })
}

/// The types of the `N` arguments of `function`, with dictionaries and run ends taken off.
pub(super) fn plain_types<const N: usize>(function: &str, arguments: &[DataType]) -> Result<[DataType; N]> {
    fn plain(data_type: &DataType) -> DataType {
        match data_type {
            DataType::Dictionary(_, values) => plain(values),
            DataType::RunEndEncoded(_, values) => plain(values.data_type()),
            other => other.clone(),
        }
    }
    let arguments = <&[DataType; N]>::try_from(arguments)
        .map_err(|_| Error::Usage(format!("{function} reads {N} column(s), not {}", arguments.len())))?;
    Ok(arguments.each_ref().map(plain))
}

/// `array` as `data_type`, which costs nothing if it has that type already.
pub(super) fn conform(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    Ok(if array.data_type() == data_type { array.clone() } else { cast(array, data_type)? })
}

/// The values of any numeric array as floats.
pub(super) fn floats(array: &ArrayRef) -> Result<ScalarBuffer<f64>> {
    Ok(match array.as_primitive_opt::<Int64Type>() {
        Some(integers) => to_floats(integers.values()).into(),
        None => conform(array, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone(),
    })
}

/// Whether the values of this integer, decimal or time type need [`wide_integers`], as `i64` can't hold them all.
pub(super) fn is_wide(data_type: &DataType) -> bool {
    matches!(data_type, DataType::UInt64 | DataType::Decimal128(..))
}

/// The values of an integer, decimal or time array, counted in its own unit.
pub(super) fn integers(array: &ArrayRef) -> Result<ScalarBuffer<i64>> {
    Ok(match array.data_type().primitive_width() {
        Some(8) => raw(array),
        Some(4) if *array.data_type() != DataType::UInt32 => raw::<i32>(array).iter().map(|&v| i64::from(v)).collect(),
        _ => raw(&cast(array, &DataType::Int64)?),
    })
}

/// As [`integers`], for a type that [`is_wide`].
pub(super) fn wide_integers(array: &ArrayRef) -> ScalarBuffer<i128> {
    match array.as_primitive_opt::<UInt64Type>() {
        Some(unsigned) => unsigned.values().iter().map(|&value| i128::from(value)).collect(),
        None => raw(array),
    }
}

/// The inverse of [`integers`].
pub(super) fn from_integers(values: Int64Array, data_type: &DataType) -> Result<ArrayRef> {
    match data_type.primitive_width() {
        Some(8) => relabel(&values, data_type),
        Some(4) => relabel(&values.unary::<_, Int32Type>(|value| value as i32), data_type),
        _ if data_type.is_null() => Ok(new_null_array(data_type, values.len())),
        _ => Ok(cast(&values, data_type)?),
    }
}

/// The bits of `array` as another type of the same width.
pub(super) fn relabel(array: &dyn Array, data_type: &DataType) -> Result<ArrayRef> {
    Ok(make_array(array.to_data().into_builder().data_type(data_type.clone()).build()?))
}
