//! Arithmetic on numbers, times and intervals. What overflows is an error.

use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowPrimitiveType};
use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{
    Date32Type, Decimal128Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
};
use millrun_engine::TEXT;

use super::cast::{power_of_ten, show};
use super::clock::{self, Clock};
use super::node::Node;
use super::rows::{self, Operand, Outcome, cause};
use super::tree::Arithmetic::{self, *};
use super::types::{self, Digits, INTERVAL, MAX_DIGITS, TIMESTAMP};

/// `node` as a number. Text is read as floats.
pub(super) fn number(node: Node) -> Outcome<Node> {
    match &node.data_type {
        Null => node.cast(&Int64),
        Utf8View => match node.as_text().map(|text| Node::number(text.trim())) {
            Some(Ok(number)) => Ok(number),
            _ => node.cast(&Float64),
        },
        numeric if numeric.is_numeric() => Ok(node),
        other => Err(format!("{} can't be used as a number", types::name(other))),
    }
}

pub(super) fn negate([operand]: [Node; 1]) -> Outcome<Node> {
    let operand = if operand.data_type == INTERVAL { operand } else { number(operand)? };
    Ok(Node::kernel(operand.data_type.clone(), [operand], |arguments| numeric::neg(&arguments[0]).map_err(cause)))
}

pub(super) fn bind(operator: Arithmetic, [left, right]: [Node; 2]) -> Outcome<Node> {
    if left.data_type.is_temporal() || right.data_type.is_temporal() {
        return temporal(operator, left, right);
    }
    let (left, right) = (number(left)?, number(right)?);
    match (types::common(&left.data_type, &right.data_type)?, Digits::needed(&left).zip(Digits::needed(&right))) {
        (Int64, _) if operator != Divide => Ok(ints(operator, [left, right])),
        (_, Some((a, b))) if operator == Multiply && a.scale + b.scale <= MAX_DIGITS => {
            let product = Digits { whole: a.whole + b.whole, scale: a.scale + b.scale };
            Ok(decimals(operator, [left.cast(&a.decimal())?, right.cast(&b.decimal())?], product))
        }
        (_, Some((a, b)))
            if matches!(operator, Add | Subtract | Remainder) || (operator, a.max(b).scale) == (Quotient, 0) =>
        {
            let both = a.max(b);
            let result = Digits { whole: both.whole + u8::from(matches!(operator, Add | Subtract)), ..both };
            Ok(decimals(operator, [left.cast(&both.decimal())?, right.cast(&both.decimal())?], result))
        }
        // A double has enough digits that rounding its result gives that of single precision.
        (Float32, _) => floats(operator, left.cast(&Float32)?, right.cast(&Float32)?)?.cast(&Float32),
        _ => floats(operator, left, right),
    }
}

fn failure(operator: Arithmetic, arguments: &[ArrayRef], row: usize) -> String {
    let (left, symbol, right) = (show(&arguments[0], row), operator.symbol(), show(&arguments[1], row));
    if matches!(operator, Divide | Quotient | Remainder) && right.parse() == Ok(0.0) {
        return format!("{left} {symbol} {right} divides by zero; nullif(divisor, 0) gives null instead");
    }
    format!("{left} {symbol} {right} is out of range")
}

/// A node that runs `operation`, which returns its result and whether it failed.
fn pairwise<T: ArrowPrimitiveType>(
    operator: Arithmetic,
    operands: [Node; 2],
    to: DataType,
    operation: impl Fn(T::Native, T::Native) -> (T::Native, bool) + Send + Sync + 'static,
) -> Node {
    Node::kernel(to.clone(), operands, move |arguments| match rows::pairwise::<T>(arguments, &operation) {
        Ok(results) => Ok(Arc::new(results.with_data_type(to.clone()))),
        Err(row) => Err(failure(operator, arguments, row)),
    })
}

fn checked<T: Default>(result: Option<T>) -> (T, bool) {
    let failed = result.is_none();
    (result.unwrap_or_default(), failed)
}

fn ints(operator: Arithmetic, operands: [Node; 2]) -> Node {
    match operator {
        Add => pairwise::<Int64Type>(operator, operands, Int64, i64::overflowing_add),
        Subtract => pairwise::<Int64Type>(operator, operands, Int64, i64::overflowing_sub),
        Multiply => pairwise::<Int64Type>(operator, operands, Int64, i64::overflowing_mul),
        Remainder => pairwise::<Int64Type>(operator, operands, Int64, |a, b| checked(a.checked_rem(b))),
        Divide | Quotient => pairwise::<Int64Type>(operator, operands, Int64, |a, b| checked(a.checked_div(b))),
    }
}

fn floats(operator: Arithmetic, left: Node, right: Node) -> Outcome<Node> {
    let operands = [left.cast(&Float64)?, right.cast(&Float64)?];
    Ok(match operator {
        Add => pairwise::<Float64Type>(operator, operands, Float64, |a, b| (a + b, false)),
        Subtract => pairwise::<Float64Type>(operator, operands, Float64, |a, b| (a - b, false)),
        Multiply => pairwise::<Float64Type>(operator, operands, Float64, |a, b| (a * b, false)),
        Divide => pairwise::<Float64Type>(operator, operands, Float64, |a, b| (a / b, false)),
        Quotient => pairwise::<Float64Type>(operator, operands, Float64, |a, b| (a / b, b == 0.0)),
        Remainder => pairwise::<Float64Type>(operator, operands, Float64, |a, b| (a % b, false)),
    })
}

fn decimals(operator: Arithmetic, operands: [Node; 2], result: Digits) -> Node {
    let limit = power_of_ten(MAX_DIGITS).unsigned_abs();
    let fit = move |value: Option<i128>| checked(value.filter(|value| value.unsigned_abs() < limit));
    let (to, roomy) = (result.decimal(), result.whole + result.scale <= MAX_DIGITS);
    match operator {
        Add if roomy => pairwise::<Decimal128Type>(operator, operands, to, |a, b| (a.wrapping_add(b), false)),
        Subtract if roomy => pairwise::<Decimal128Type>(operator, operands, to, |a, b| (a.wrapping_sub(b), false)),
        Add => pairwise::<Decimal128Type>(operator, operands, to, move |a, b| fit(a.checked_add(b))),
        Subtract => pairwise::<Decimal128Type>(operator, operands, to, move |a, b| fit(a.checked_sub(b))),
        // The product of two 64-bit values is one instruction, and has at most 38 digits.
        Multiply => {
            pairwise::<Decimal128Type>(operator, operands, to, move |a, b| match (i64::try_from(a), i64::try_from(b)) {
                (Ok(a), Ok(b)) => (i128::from(a) * i128::from(b), false),
                _ => fit(wide_product(a, b)),
            })
        }
        Remainder => pairwise::<Decimal128Type>(operator, operands, to, |a, b| checked(a.checked_rem(b))),
        Divide | Quotient => pairwise::<Decimal128Type>(operator, operands, to, |a, b| checked(a.checked_div(b))),
    }
}

/// Kept out of line, so that the loop for the usual products stays small.
#[cold]
#[inline(never)]
fn wide_product(a: i128, b: i128) -> Option<i128> {
    a.checked_mul(b)
}

fn temporal(operator: Arithmetic, left: Node, right: Node) -> Outcome<Node> {
    match (operator, left.data_type.clone(), right.data_type.clone()) {
        (Add, Int64 | INTERVAL | Null, Date32 | Timestamp(..))
        | (Multiply, Int64 | Float64 | Decimal128(..) | Null, INTERVAL) => temporal(operator, right, left),
        (Add | Subtract, Date32, Int64) | (Add, Date32, Null) => Ok(shift_days(operator, [left, right.cast(&Int64)?])),
        (Add | Subtract, Date32 | Timestamp(..) | Utf8View | Null, INTERVAL) | (Add, Timestamp(..), Null) => {
            let to = types::common(if left.data_type == TEXT { &Null } else { &left.data_type }, &TIMESTAMP)?;
            Ok(shift(operator, [left.cast(&to)?, right.cast(&INTERVAL)?]))
        }
        (Subtract, Date32 | Timestamp(..) | Utf8View | Null, Date32 | Timestamp(..) | Utf8View | Null) => {
            Ok(difference(types::unify(vec![left, right], |to| to)?))
        }
        (Add | Subtract, INTERVAL, INTERVAL) | (Multiply, INTERVAL, Int64) => {
            let kernel = match operator {
                Add => numeric::add,
                Subtract => numeric::sub,
                _ => numeric::mul,
            };
            Ok(Node::kernel(INTERVAL, [left, right], move |arguments| {
                kernel(&Operand(&arguments[0]), &Operand(&arguments[1])).map_err(cause)
            }))
        }
        (Multiply | Divide, INTERVAL, Int64 | Float64 | Decimal128(..) | Null) => {
            let kernel = if operator == Multiply { numeric::mul } else { numeric::div };
            Ok(Node::kernel(INTERVAL, [left, right.cast(&Float64)?], move |arguments| {
                kernel(&Operand(&arguments[0]), &Operand(&arguments[1])).map_err(cause)
            }))
        }
        (_, a, b) => Err(format!("there is no {} {} {}", types::name(&a), operator.symbol(), types::name(&b))),
    }
}

fn shift_days(operator: Arithmetic, operands: [Node; 2]) -> Node {
    Node::kernel(Date32, operands, move |arguments| {
        let (dates, days) = (rows::values::<Date32Type>(&arguments[0]), rows::values::<Int64Type>(&arguments[1]));
        let step = if operator == Add { i64::checked_add } else { i64::checked_sub };
        Ok(Arc::new(rows::map::<Date32Type>(arguments, |row| {
            let date = step(dates.at(row).into(), days.at(row)).and_then(|date| date.try_into().ok());
            date.ok_or_else(|| failure(operator, arguments, row))
        })?))
    })
}

fn shift(operator: Arithmetic, operands: [Node; 2]) -> Node {
    Node::kernel(operands[0].data_type.clone(), operands, move |arguments| {
        let (data_type, ticks) = (arguments[0].data_type(), clock::ticks(&arguments[0])?);
        let (clock, ticks) = (Clock::of(data_type), rows::values::<Int64Type>(&ticks));
        let intervals = rows::values::<IntervalMonthDayNanoType>(&arguments[1]);
        let shifted = rows::map(arguments, |row| {
            let interval = if operator == Add { Some(intervals.at(row)) } else { intervals.at(row).checked_neg() };
            let ticks = interval.and_then(|interval| clock.add(ticks.at(row), interval));
            ticks.ok_or_else(|| failure(operator, arguments, row))
        });
        clock::timestamps(shifted?, data_type)
    })
}

/// The days between two dates, or the interval between two timestamps of one type.
fn difference(operands: Vec<Node>) -> Node {
    if operands[0].data_type == Date32 {
        return Node::kernel(Int64, operands, |arguments| {
            let [a, b] = [0, 1].map(|side| rows::values::<Date32Type>(&arguments[side]));
            Ok(Arc::new(rows::map::<Int64Type>(arguments, |row| Ok(i64::from(a.at(row)) - i64::from(b.at(row))))?))
        });
    }
    Node::kernel(INTERVAL, operands, |arguments| {
        let clock = Clock::of(arguments[0].data_type());
        let ticks = [clock::ticks(&arguments[0])?, clock::ticks(&arguments[1])?];
        let spans = rows::pairwise::<Int64Type>(&ticks, i64::overflowing_sub);
        let spans = spans.map_err(|row| failure(Subtract, arguments, row))?;
        Ok(Arc::new(rows::map::<IntervalMonthDayNanoType>(arguments, |row| {
            let (days, rest) = (spans.value(row) / clock.per_day(), spans.value(row) % clock.per_day());
            let days = days.try_into().map_err(|_| failure(Subtract, arguments, row))?;
            Ok(IntervalMonthDayNano::new(0, days, rest * clock.nanos_per_tick()))
        })?))
    })
}
