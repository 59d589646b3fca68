//! The types that expressions compute with: their names, and which one serves several operands.

use arrow::array::AsArray;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, Int64Type, IntervalUnit, TimeUnit};
use millrun_engine::TEXT;

use super::node::Node;
use super::rows::Outcome;

pub(super) const INTERVAL: DataType = Interval(IntervalUnit::MonthDayNano);
pub(super) const TIMESTAMP: DataType = Timestamp(TimeUnit::Microsecond, None);
pub(super) const TIME: DataType = Time64(TimeUnit::Nanosecond);
pub(super) const MAX_DIGITS: u8 = DECIMAL128_MAX_PRECISION;

/// A timestamp type, in UTC or without a zone.
pub(super) fn timestamp(unit: TimeUnit, zoned: bool) -> DataType {
    Timestamp(unit, zoned.then(|| "UTC".into()))
}

pub(super) fn is_instant(data_type: &DataType) -> bool {
    matches!(data_type, Date32 | Timestamp(..))
}

pub(super) fn is_zoned(data_type: &DataType) -> bool {
    matches!(data_type, Timestamp(_, Some(_)))
}

/// The unit of a timestamp. Dates are computed with as timestamps in microseconds.
pub(super) fn unit(data_type: &DataType) -> TimeUnit {
    if let Timestamp(unit, _) = data_type { *unit } else { TimeUnit::Microsecond }
}

/// The type that a lower-case name in a cast stands for.
pub(super) fn named(name: &str) -> Outcome<DataType> {
    let (base, arguments) = name.trim_end_matches(')').split_once('(').unwrap_or((name, ""));
    Ok(match base {
        "int" | "integer" | "bigint" | "smallint" | "tinyint" | "long" | "int2" | "int4" | "int8" | "int64" => Int64,
        "hugeint" => Decimal128(MAX_DIGITS, 0),
        "float" | "double" | "double precision" | "float8" | "float64" => Float64,
        "real" | "float4" => Float32,
        "decimal" | "numeric" if arguments.is_empty() => Decimal128(18, 3),
        "decimal" | "numeric" => {
            let (digits, scale) = arguments.split_once(',').unwrap_or((arguments, "0"));
            match (digits.trim().parse::<u8>(), scale.trim().parse::<u8>()) {
                (Ok(digits @ 1..=MAX_DIGITS), Ok(scale)) if scale <= digits => Decimal128(digits, scale as i8),
                _ => return Err(format!("a decimal has 1 to {MAX_DIGITS} digits, and a scale from 0 to that number")),
            }
        }
        "bool" | "boolean" => Boolean,
        "text" | "varchar" | "string" | "char" => TEXT,
        "date" => Date32,
        "time" => TIME,
        "timestamp" | "datetime" | "timestamp without time zone" if arguments.is_empty() => TIMESTAMP,
        "timestamptz" | "timestamp with time zone" => timestamp(TimeUnit::Microsecond, true),
        "interval" => INTERVAL,
        _ => {
            return Err(format!("there is no type '{name}'; use int, float, decimal, bool, text, date or timestamp"));
        }
    })
}

/// The name that users know a type by.
pub(super) fn name(data_type: &DataType) -> String {
    match data_type {
        Int64 => "int",
        Float64 => "float",
        Float32 => "real",
        Decimal128(digits, scale) => return format!("decimal({digits},{scale})"),
        Boolean => "bool",
        Utf8View => "text",
        Date32 => "date",
        Time64(_) => "time",
        Timestamp(_, None) => "timestamp",
        Timestamp(_, Some(_)) => "timestamptz",
        Interval(_) => "interval",
        Struct(_) => "struct",
        List(_) | LargeList(_) | FixedSizeList(..) => "list",
        other => return other.to_string().to_lowercase(),
    }
    .to_string()
}

/// The type that a column is widened to before it is computed with.
pub(super) fn working(data_type: &DataType) -> DataType {
    match data_type {
        Dictionary(_, values) => working(values),
        RunEndEncoded(_, values) => working(values.data_type()),
        Utf8 | LargeUtf8 => TEXT,
        Binary | LargeBinary => BinaryView,
        Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        Decimal32(_, ..0) | Decimal64(_, ..0) | Decimal128(_, ..0) => Decimal128(MAX_DIGITS, 0),
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal256(digits @ ..=MAX_DIGITS, scale @ 0..) => {
            Decimal128(*digits, *scale)
        }
        Decimal256(..) => Float64,
        Date64 => Date32,
        Time32(_) | Time64(_) => TIME,
        Timestamp(unit, zone) => timestamp(*unit, zone.is_some()),
        Duration(_) | Interval(_) => INTERVAL,
        other => other.clone(),
    }
}

/// The digits before and after the point of an exact number.
#[derive(Clone, Copy)]
pub(super) struct Digits {
    pub(super) whole: u8,
    pub(super) scale: u8,
}

impl Digits {
    pub(super) fn of(data_type: &DataType) -> Option<Digits> {
        match data_type {
            Int64 => Some(Digits { whole: 19, scale: 0 }),
            Decimal128(digits, scale) => {
                Some(Digits { whole: digits.saturating_sub(*scale as u8), scale: *scale as u8 })
            }
            _ => None,
        }
    }

    /// As [`Digits::of`], but a constant integer has only the digits that it needs.
    pub(super) fn needed(node: &Node) -> Option<Digits> {
        match node.as_constant().and_then(|constant| constant.as_primitive_opt::<Int64Type>()) {
            Some(int) => Some(Digits { whole: int.value(0).unsigned_abs().max(1).ilog10() as u8 + 1, scale: 0 }),
            None => Digits::of(&node.data_type),
        }
    }

    pub(super) fn max(self, other: Digits) -> Digits {
        Digits { whole: self.whole.max(other.whole), scale: self.scale.max(other.scale) }
    }

    /// The decimal type with these digits, or with as many whole digits as there is room for.
    pub(super) fn decimal(self) -> DataType {
        Decimal128((self.whole + self.scale).clamp(1, MAX_DIGITS), self.scale as i8)
    }
}

/// The type that holds the values of both `a` and `b`.
pub(super) fn common(a: &DataType, b: &DataType) -> Outcome<DataType> {
    let is_number = |data_type: &DataType| data_type.is_numeric() || *data_type == Boolean;
    Ok(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (Boolean, other) | (other, Boolean) if is_number(other) => other.clone(),
        (Float64, other) | (other, Float64) if is_number(other) => Float64,
        (Float32, other) | (other, Float32) if is_number(other) => Float32,
        _ if is_instant(a) && is_instant(b) => timestamp(unit(a).max(unit(b)), is_zoned(a) || is_zoned(b)),
        _ => match (Digits::of(a), Digits::of(b)) {
            (Some(a), Some(b)) => a.max(b).decimal(),
            _ => return Err(format!("{} and {} don't go together without a cast", name(a), name(b))),
        },
    })
}

/// Casts all of `nodes` to one type. Text in quotes takes the type of the others; `with_text` says what becomes of
/// that type when it meets any other text.
pub(super) fn unify(nodes: Vec<Node>, with_text: fn(DataType) -> DataType) -> Outcome<Vec<Node>> {
    let typed = || nodes.iter().filter(|node| node.data_type != TEXT);
    let mut to = typed().try_fold(Null, |to, node| common(&to, &node.data_type))?;
    if let Decimal128(..) = to {
        to = typed().filter_map(Digits::needed).reduce(Digits::max).map_or(to, Digits::decimal);
    }
    for node in nodes.iter().filter(|node| node.data_type == TEXT) {
        to = match (node.as_text(), &to) {
            (_, Null | Utf8View) => TEXT,
            (Some(text), Int64 | Decimal128(..)) => match Node::number(text.trim()) {
                Ok(number) => common(&to, &number.data_type)?,
                Err(_) => to,
            },
            (Some(_), Timestamp(..)) => common(&to, &TIMESTAMP)?,
            (Some(_), _) => to,
            (None, _) => with_text(to),
        };
    }
    nodes.into_iter().map(|node| node.cast(&to)).collect()
}
