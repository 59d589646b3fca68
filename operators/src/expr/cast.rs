//! Conversions between types. Arrow's serve where they round and spell as DuckDB does.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, BooleanArray, PrimitiveArray, new_null_array};
use arrow::compute::CastOptions;
use arrow::compute::kernels::cast_utils::{parse_decimal, parse_interval_month_day_nano};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
    Time64NanosecondType, TimeUnit,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use millrun_engine::{TEXT, to_floats};

use super::clock::{self, Clock};
use super::node::Node;
use super::rows::{self, Outcome, cause, excerpt};
use super::spelling::{self, NANOS_PER_DAY};
use super::types::{self, Digits, INTERVAL, TIME};

/// The largest power of ten that a float holds exactly.
const EXACT_SCALE: u8 = 22;

/// A float holds every integer below this exactly.
const EXACT_INT: u128 = 1 << 53;

pub(super) fn power_of_ten(exponent: u8) -> i128 {
    10_i128.pow(exponent.into())
}

/// `value / divisor`, rounded half away from zero.
pub(super) fn divide_rounding(value: i128, divisor: i128) -> i128 {
    let (quotient, rest) = (value / divisor, (value % divisor).abs());
    quotient + if rest >= divisor - rest { value.signum() } else { 0 }
}

impl Node {
    /// A conversion that fails on a value that does not fit; for a constant, at once.
    pub(super) fn cast(self, to: &DataType) -> Outcome<Node> {
        self.check_cast(to)?;
        let to = to.clone();
        Ok(match self.as_constant() {
            _ if self.data_type == to => self,
            Some(value) => Node::constant(strict(value, &to)?),
            None => Node::kernel(to.clone(), [self], move |arguments| strict(&arguments[0], &to)),
        })
    }

    /// A conversion that gives null for a value that does not fit.
    pub(super) fn try_cast(self, to: &DataType) -> Outcome<Node> {
        self.check_cast(to)?;
        let to = to.clone();
        Ok(Node::kernel(to.clone(), [self], move |arguments| lenient(&arguments[0], &to)))
    }

    /// An interval as a count of `unit`.
    pub(super) fn duration(self, unit: TimeUnit) -> Node {
        let nanos_per_tick = i128::from(Clock::of(&Timestamp(unit, None)).nanos_per_tick());
        Node::kernel(Duration(unit), [self], move |arguments| {
            let intervals = rows::values::<IntervalMonthDayNanoType>(&arguments[0]);
            let ticks = rows::map::<Int64Type>(arguments, |row| {
                let ticks = i64::try_from(clock::length(intervals.at(row)) / nanos_per_tick).ok();
                ticks.filter(|_| intervals.at(row).months == 0).ok_or_else(|| {
                    format!(
                        "{} does not fit a duration; cast it to text, or take its epoch()",
                        show(&arguments[0], row)
                    )
                })
            })?;
            arrow::compute::cast(&ticks, &Duration(unit)).map_err(cause)
        })
    }

    fn check_cast(&self, to: &DataType) -> Outcome<()> {
        let from = &self.data_type;
        let is_number = |data_type: &DataType| data_type.is_numeric() || *data_type == Boolean;
        let possible = from == to
            || matches!((from, to), (Null, _) | (_, Utf8View) | (Timestamp(..), Time64(_)))
            || (*from == TEXT && !to.is_nested())
            || (is_number(from) && is_number(to))
            || (types::is_instant(from) && types::is_instant(to));
        if possible { Ok(()) } else { Err(format!("{} can't be used as {}", types::name(from), types::name(to))) }
    }
}

/// One value, as an error message shows it.
pub(super) fn show(array: &ArrayRef, row: usize) -> String {
    let value = array.slice(if array.len() == 1 { 0 } else { row }, 1);
    let Ok(text) = to_text(&value) else { return "a value".to_string() };
    let text = excerpt(text.as_string_view().value(0));
    if *array.data_type() == TEXT { format!("'{text}'") } else { text.into_owned() }
}

pub(super) fn strict(array: &ArrayRef, to: &DataType) -> Outcome {
    let converted = lenient(array, to)?;
    if converted.logical_null_count() > array.logical_null_count()
        && let Some(row) = (0..array.len()).find(|&row| converted.is_null(row) && array.is_valid(row))
    {
        let (value, to) = (show(array, row), types::name(to));
        return Err(format!("{value} can't be converted to {to}; try_cast gives null for such values"));
    }
    Ok(converted)
}

/// Converts a column to its [working](types::working) type.
pub(super) fn widen(array: &ArrayRef, to: &DataType) -> Outcome {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let widened = arrow::compute::cast_with_options(array, to, &options).map_err(cause)?;
    if !matches!(array.data_type(), Duration(_)) {
        return Ok(widened);
    }
    // Whole days are split off, as in the difference of two timestamps.
    Ok(Arc::new(widened.as_primitive::<IntervalMonthDayNanoType>().unary::<_, IntervalMonthDayNanoType>(|span| {
        IntervalMonthDayNano::new(0, (span.nanoseconds / NANOS_PER_DAY) as i32, span.nanoseconds % NANOS_PER_DAY)
    })))
}

fn convert<A: ArrowPrimitiveType, B: ArrowPrimitiveType>(
    array: &ArrayRef,
    convert: impl Fn(A::Native) -> Option<B::Native>,
) -> PrimitiveArray<B> {
    array.as_primitive::<A>().unary_opt(convert)
}

fn lenient(array: &ArrayRef, to: &DataType) -> Outcome {
    let from = array.data_type();
    Ok(match (from, to) {
        _ if from == to => array.clone(),
        (Null, _) => new_null_array(to, array.len()),
        (_, Utf8View) => to_text(array)?,
        (Utf8View, _) => from_text(array, to)?,
        (Float32, Int64 | Decimal128(..)) | (Decimal128(..), Float32 | Boolean) => {
            lenient(&lenient(array, &Float64)?, to)?
        }
        (Boolean, Decimal128(..)) => lenient(&lenient(array, &Int64)?, to)?,
        (Int64, Float64) => {
            let floats = to_floats(array.as_primitive::<Int64Type>().values());
            Arc::new(PrimitiveArray::<Float64Type>::new(floats.into(), array.nulls().cloned()))
        }
        (Float64, Int64) => Arc::new(convert::<Float64Type, Int64Type>(array, |float| {
            let rounded = float.round_ties_even();
            (rounded >= i64::MIN as f64 && rounded < -(i64::MIN as f64)).then_some(rounded as i64)
        })),
        (Decimal128(_, scale), Int64) => {
            let one = power_of_ten(*scale as u8);
            Arc::new(convert::<Decimal128Type, Int64Type>(array, |value| divide_rounding(value, one).try_into().ok()))
        }
        (Decimal128(_, scale), Float64) => decimal_to_float(array, *scale as u8),
        (Int64 | Decimal128(..), Decimal128(..)) => rescale(array, to)?,
        (Date32, Timestamp(..)) => {
            let per_day = Clock::of(to).per_day();
            clock::timestamps(convert::<Date32Type, _>(array, |days| per_day.checked_mul(days.into())), to)?
        }
        (Timestamp(..), _) => from_timestamp(array, to)?,
        _ => arrow::compute::cast(array, to).map_err(cause)?,
    })
}

fn decimal_to_float(array: &ArrayRef, scale: u8) -> ArrayRef {
    let one = power_of_ten(scale) as f64;
    // One division of two exact floats is rounded correctly. Longer numbers go through their digits.
    let float = |value: i128| match value.unsigned_abs() < EXACT_INT && scale <= EXACT_SCALE {
        true => value as i64 as f64 / one,
        false if scale == 0 => value as f64,
        false => float_from_digits(value, scale),
    };
    Arc::new(array.as_primitive::<Decimal128Type>().unary::<_, Float64Type>(float))
}

fn float_from_digits(value: i128, scale: u8) -> f64 {
    use std::io::{Cursor, Write};
    let mut digits = Cursor::new([0; 48]);
    let written = write!(digits, "{value}e-{scale}").ok().map(|()| &digits.get_ref()[..digits.position() as usize]);
    written.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()).unwrap_or(f64::NAN)
}

fn rescale(array: &ArrayRef, to: &DataType) -> Outcome {
    let (Some(old), Some(new)) = (Digits::of(array.data_type()), Digits::of(to)) else {
        return Err(format!("{} is not a decimal", types::name(to)));
    };
    if new.whole < old.whole || new.scale < old.scale {
        return arrow::compute::cast(array, to).map_err(cause);
    }
    // Every value fits, so only what lies under a null can wrap.
    let factor = power_of_ten(new.scale - old.scale);
    let scaled: PrimitiveArray<Decimal128Type> = match array.as_primitive_opt::<Decimal128Type>() {
        Some(decimals) if factor == 1 => decimals.clone(),
        Some(decimals) => decimals.unary(|value| value.wrapping_mul(factor)),
        None => array.as_primitive::<Int64Type>().unary(|value| i128::from(value).wrapping_mul(factor)),
    };
    Ok(Arc::new(scaled.with_data_type(to.clone())))
}

fn from_timestamp(array: &ArrayRef, to: &DataType) -> Outcome {
    let (ticks, old, new) = (clock::ticks(array)?, Clock::of(array.data_type()), Clock::of(to));
    Ok(match to {
        Date32 => Arc::new(convert::<Int64Type, Date32Type>(&ticks, |t| t.div_euclid(old.per_day()).try_into().ok())),
        Time64(_) => Arc::new(convert::<Int64Type, Time64NanosecondType>(&ticks, |t| {
            Some(t.rem_euclid(old.per_day()) * old.nanos_per_tick())
        })),
        _ if new.per_second >= old.per_second => {
            let factor = new.per_second / old.per_second;
            clock::timestamps(convert::<Int64Type, _>(&ticks, |t| t.checked_mul(factor)), to)?
        }
        _ => {
            let divisor = old.per_second / new.per_second;
            clock::timestamps(convert::<Int64Type, _>(&ticks, |t| Some(t.div_euclid(divisor))), to)?
        }
    })
}

fn from_text(array: &ArrayRef, to: &DataType) -> Outcome {
    fn read<T: ArrowPrimitiveType>(array: &ArrayRef, read: impl Fn(&str) -> Option<T::Native>) -> PrimitiveArray<T> {
        array.as_string_view().iter().map(|text| read(text?.trim())).collect()
    }
    Ok(match to {
        Boolean => Arc::new(array.as_string_view().iter().map(|text| spelling::bool(text?)).collect::<BooleanArray>()),
        Int64 => Arc::new(read::<Int64Type>(array, spelling::int)),
        Float64 => Arc::new(read::<Float64Type>(array, |text| text.parse().ok())),
        Float32 => Arc::new(read::<Float32Type>(array, |text| text.parse().ok())),
        Decimal128(digits, scale) => {
            let decimal = |text: &str| parse_decimal::<Decimal128Type>(text, *digits, *scale).ok();
            Arc::new(read::<Decimal128Type>(array, decimal).with_data_type(to.clone()))
        }
        Date32 => Arc::new(read::<Date32Type>(array, |text| {
            spelling::instant(text).map(|instant| Date32Type::from_naive_date(instant.date()))
        })),
        Timestamp(..) => {
            let clock = Clock::of(to);
            clock::timestamps(read(array, |text| clock.count(spelling::instant(text)?).ok()), to)?
        }
        Time64(_) => Arc::new(read::<Time64NanosecondType>(array, spelling::time)),
        Interval(_) => Arc::new(read::<IntervalMonthDayNanoType>(array, |text| match spelling::time(text) {
            Some(nanos) => Some(IntervalMonthDayNano::new(0, 0, nanos)),
            // Arrow would take a bare number as months.
            None if text.ends_with(char::is_alphabetic) => parse_interval_month_day_nano(text).ok(),
            None => None,
        })),
        _ => arrow::compute::cast(array, to).map_err(cause)?,
    })
}

fn to_text(array: &ArrayRef) -> Outcome {
    fn spell<T: ArrowPrimitiveType>(array: &ArrayRef, write: impl Fn(T::Native, &mut String)) -> Outcome {
        let values = rows::values::<T>(array);
        rows::write(std::slice::from_ref(array), |row, out| {
            write(values.at(row), out);
            Ok(())
        })
    }
    let arguments = std::slice::from_ref(array);
    match array.data_type() {
        Int64 => spell::<Int64Type>(array, |int, out| out.push_str(itoa::Buffer::new().format(int))),
        Float64 => spell::<Float64Type>(array, spelling::write_float),
        Float32 => spell::<Float32Type>(array, spelling::write_float),
        &TIME => spell::<Time64NanosecondType>(array, |nanos, out| spelling::write_clock(nanos.unsigned_abs(), out)),
        &INTERVAL => spell::<IntervalMonthDayNanoType>(array, spelling::write_interval),
        from @ Timestamp(..) => {
            let (ticks, clock) = (clock::ticks(array)?, Clock::of(from));
            let ticks = rows::values::<Int64Type>(&ticks);
            rows::write(arguments, |row, out| {
                spelling::write_instant(clock.read(ticks.at(row))?, types::is_zoned(from), out);
                Ok(())
            })
        }
        BinaryView => arrow::compute::cast(array, &TEXT).map_err(cause),
        _ => {
            let formatter = ArrayFormatter::try_new(array, &FormatOptions::default()).map_err(cause)?;
            rows::write(arguments, |row, out| formatter.value(row).write(out as &mut dyn Write).map_err(cause))
        }
    }
}
