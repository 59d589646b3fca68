//! Functions of numbers.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Float64Array};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Decimal128Type, Float64Type, Int64Type};
use millrun_engine::mapped;

use crate::expr::arithmetic;
use crate::expr::bind::exactly;
use crate::expr::cast::{divide_rounding, power_of_ten, show};
use crate::expr::node::Node;
use crate::expr::rows::{self, Outcome};
use crate::expr::tree::Arithmetic;
use crate::expr::types::{Digits, MAX_DIGITS};

#[derive(Clone, Copy)]
pub(super) enum Toward {
    Below,
    Above,
    Zero,
}

pub(super) fn unary(arguments: Vec<Node>, function: impl Fn(f64) -> f64 + Send + Sync + 'static) -> Node {
    Node::kernel(Float64, arguments, move |arguments| {
        let floats = arguments[0].as_primitive::<Float64Type>();
        Ok(Arc::new(Float64Array::new(mapped(floats.values(), &function).into(), floats.nulls().cloned())))
    })
}

pub(super) fn binary(arguments: Vec<Node>, function: fn(f64, f64) -> f64) -> Node {
    Node::kernel(Float64, arguments, move |arguments| {
        let [a, b] = [0, 1].map(|side| rows::values::<Float64Type>(&arguments[side]));
        Ok(Arc::new(rows::map::<Float64Type>(arguments, |row| Ok(function(a.at(row), b.at(row))))?))
    })
}

pub(super) fn test(arguments: Vec<Node>, holds: fn(f64) -> bool) -> Node {
    Node::kernel(Boolean, arguments, move |arguments| {
        let floats = rows::values::<Float64Type>(&arguments[0]);
        Ok(rows::test(arguments, |row| holds(floats.at(row))))
    })
}

pub(super) fn log(arguments: Vec<Node>) -> Node {
    if arguments.len() == 1 {
        unary(arguments, f64::log10)
    } else {
        binary(arguments, |base, x| x.log10() / base.log10())
    }
}

pub(super) fn sign(arguments: Vec<Node>) -> Node {
    Node::kernel(Int64, arguments, |arguments| {
        let sign = |x: f64| i64::from(x > 0.0) - i64::from(x < 0.0);
        Ok(Arc::new(arguments[0].as_primitive::<Float64Type>().unary::<_, Int64Type>(sign)))
    })
}

pub(super) fn remainder(arguments: Vec<Node>) -> Outcome<Node> {
    arithmetic::bind(Arithmetic::Remainder, exactly(arguments)?)
}

/// Applies `function` to floats of either width, and gives that width.
fn same_width(number: Node, function: impl Fn(f64) -> f64 + Send + Sync + 'static) -> Outcome<Node> {
    let to = if number.data_type == Float32 { Float32 } else { Float64 };
    unary(vec![number.cast(&Float64)?], function).cast(&to)
}

/// Applies `function` to the unscaled values of decimals.
fn unscaled(number: Node, to: DataType, function: impl Fn(i128) -> i128 + Send + Sync + 'static) -> Node {
    Node::kernel(to.clone(), [number], move |arguments| {
        let decimals = rows::values::<Decimal128Type>(&arguments[0]);
        let limit = power_of_ten(MAX_DIGITS).unsigned_abs();
        let results = rows::map::<Decimal128Type>(arguments, |row| match function(decimals.at(row)) {
            result if result.unsigned_abs() < limit => Ok(result),
            _ => Err(format!("the result for {} is out of range", show(&arguments[0], row))),
        });
        Ok(Arc::new(results?.with_data_type(to.clone())))
    })
}

pub(super) fn abs(arguments: Vec<Node>) -> Outcome<Node> {
    let [number] = exactly(arguments)?;
    match number.data_type.clone() {
        Int64 => Ok(Node::kernel(Int64, [number], |arguments| {
            let abs = |int: i64| int.checked_abs().ok_or_else(|| format!("the result for {int} is out of range"));
            Ok(Arc::new(arguments[0].as_primitive::<Int64Type>().try_unary::<_, Int64Type, _>(abs)?))
        })),
        decimal @ Decimal128(..) => Ok(unscaled(number, decimal, i128::saturating_abs)),
        _ => same_width(number, f64::abs),
    }
}

pub(super) fn whole(arguments: Vec<Node>, toward: Toward) -> Outcome<Node> {
    let [number] = exactly(arguments)?;
    match (&number.data_type, toward) {
        (&Decimal128(digits, scale), _) => {
            let one = power_of_ten(scale as u8);
            Ok(unscaled(number, Decimal128(digits, 0), move |value| match toward {
                Toward::Below => value.div_euclid(one),
                Toward::Above => value.div_euclid(one) + i128::from(value % one != 0),
                Toward::Zero => value / one,
            }))
        }
        (Int64, Toward::Zero) => Ok(number),
        (_, Toward::Below) => same_width(number, f64::floor),
        (_, Toward::Above) => same_width(number, f64::ceil),
        (_, Toward::Zero) => same_width(number, f64::trunc),
    }
}

/// `value` with its last `digits` digits rounded off, and `zeros` of them put back as zeros.
fn round_off(value: i128, digits: u64, zeros: u64) -> i128 {
    match u8::try_from(digits) {
        Ok(digits @ ..=MAX_DIGITS) => {
            divide_rounding(value, power_of_ten(digits)).saturating_mul(power_of_ten(zeros as u8))
        }
        _ => 0,
    }
}

fn round_float(value: f64, places: i64, factor: f64) -> f64 {
    match if places < 0 { (value / factor).round() * factor } else { (value * factor).round() / factor } {
        rounded if rounded.is_finite() => rounded,
        _ if places < 0 && value.is_finite() => 0.0,
        _ => value,
    }
}

/// Rounds half away from zero, to a number of places that may be negative.
pub(super) fn round(mut arguments: Vec<Node>) -> Outcome<Node> {
    if arguments.len() == 1 {
        arguments.push(Node::number("0")?);
    }
    let [number, places] = exactly(arguments)?;
    let factor = |places: i64| 10_f64.powf(places.unsigned_abs() as f64);
    match (number.data_type.clone(), Digits::of(&number.data_type), places.as_int()) {
        (Int64, ..) => Ok(Node::kernel(Int64, [number, places], |arguments| {
            let [ints, places] = [0, 1].map(|side| rows::values::<Int64Type>(&arguments[side]));
            Ok(Arc::new(rows::map::<Int64Type>(arguments, |row| {
                let (int, zeros) = (ints.at(row), places.at(row).min(0).unsigned_abs());
                round_off(int.into(), zeros, zeros)
                    .try_into()
                    .map_err(|_| format!("the result for {int} is out of range"))
            })?))
        })),
        (_, Some(digits), Some(places)) if places >= digits.scale.into() => Ok(number),
        (_, Some(digits), Some(places)) => {
            let to = Digits { whole: digits.whole + 1, scale: places.max(0) as u8 }.decimal();
            let (dropped, zeros) = (places.abs_diff(digits.scale.into()), places.min(0).unsigned_abs());
            Ok(unscaled(number, to, move |value| round_off(value, dropped, zeros)))
        }
        (_, _, Some(places)) => {
            let factor = factor(places);
            same_width(number, move |value| round_float(value, places, factor))
        }
        _ => Ok(Node::kernel(Float64, [number.cast(&Float64)?, places], move |arguments| {
            let (floats, places) =
                (rows::values::<Float64Type>(&arguments[0]), rows::values::<Int64Type>(&arguments[1]));
            let round = |row| Ok(round_float(floats.at(row), places.at(row), factor(places.at(row))));
            Ok(Arc::new(rows::map::<Float64Type>(arguments, round)?))
        })),
    }
}
