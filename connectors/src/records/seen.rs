//! What kinds of value a column has shown.

use arrow::datatypes::{DataType, TimeUnit};

use super::number::{Numeral, non_finite};
use super::time::{Date, Moment};
use super::value::{Kind, Value};

/// A set of the facts below. Checkpoints hold these bits, so none may change its meaning.
pub(super) type Facts = u32;

/// An integer that a float holds.
pub(super) const INT: Facts = 1;
/// Any other integer of 64 bits.
pub(super) const LONG: Facts = 1 << 1;
/// A larger integer.
pub(super) const HUGE: Facts = 1 << 2;
/// Any other number that a float holds.
pub(super) const FLOAT: Facts = 1 << 3;
/// A fraction with more digits than a float holds.
pub(super) const PRECISE: Facts = 1 << 4;
pub(super) const NON_FINITE: Facts = 1 << 5;
/// See [`Numeral::code`]. A JSON string that holds a number is one too.
pub(super) const CODE: Facts = 1 << 6;
/// See [`Numeral::dressed`].
pub(super) const DRESSED: Facts = 1 << 7;
/// A number that needs the point to be the decimal mark: `1.5`, `1,234,567`.
pub(super) const POINT: Facts = 1 << 8;
/// A decimal comma beyond doubt: `1,5`.
pub(super) const COMMA: Facts = 1 << 9;
/// Points between thousands beyond doubt: `1.234,5`, `1.234.567`.
pub(super) const POINT_GROUPS: Facts = 1 << 10;
/// `1.234`
pub(super) const EITHER_POINT: Facts = 1 << 11;
/// `1,234`
pub(super) const EITHER_COMMA: Facts = 1 << 12;
/// The file is separated by semicolons, and has decimal commas somewhere.
pub(super) const AMONG_COMMAS: Facts = 1 << 13;
/// The file may well have points between thousands: it has decimal commas, or semicolons and no decimal point.
pub(super) const IN_DOUBT: Facts = 1 << 14;
pub(super) const BOOL: Facts = 1 << 15;
pub(super) const DATE: Facts = 1 << 16;
/// A date and time with no offset.
pub(super) const LOCAL: Facts = 1 << 17;
pub(super) const ZONED: Facts = 1 << 18;
/// A time finer than microseconds.
pub(super) const NANOS: Facts = 1 << 19;
pub(super) const DAY_FIRST: Facts = 1 << 20;
pub(super) const MONTH_FIRST: Facts = 1 << 21;
pub(super) const EITHER_FIRST: Facts = 1 << 22;
/// A JSON object or array.
pub(super) const NESTED: Facts = 1 << 23;
/// Anything else.
pub(super) const WORDS: Facts = 1 << 24;
/// The column is a field of some JSON.
pub(super) const IN_JSON: Facts = 1 << 25;
/// The column is in some other text, or in folder names.
pub(super) const IN_TEXT: Facts = 1 << 26;
/// One of the usual words for a missing value.
pub(super) const MISSING: Facts = 1 << 27;

const WORDS_FOR_MISSING: [&str; 9] = ["na", "n/a", "#n/a", "null", "none", "nil", "\\n", "-", "?"];

pub(super) const NUMBERS: Facts = INT | LONG | HUGE | FLOAT | PRECISE | NON_FINITE | EITHER_POINT | EITHER_COMMA;
pub(super) const TIMES: Facts = DATE | LOCAL | ZONED;
pub(super) const VALUES: Facts = NUMBERS | TIMES | BOOL | NESTED | WORDS | MISSING;

/// A summary of a column's values. The order in which they were added makes no difference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Seen {
    pub facts: Facts,
    /// The most digits before a decimal mark.
    pub whole: u8,
    /// The most digits after one.
    pub places: u8,
}

impl From<Facts> for Seen {
    fn from(facts: Facts) -> Seen {
        Seen { facts, whole: 0, places: 0 }
    }
}

impl Seen {
    #[inline]
    pub fn has(self, any_of: Facts) -> bool {
        self.facts & any_of != 0
    }

    /// Whether there are values, and all are of these kinds.
    pub fn only(self, kinds: Facts) -> bool {
        self.has(kinds) && !self.has(VALUES & !kinds)
    }

    #[inline]
    pub fn and(self, other: impl Into<Seen>) -> Seen {
        let other = other.into();
        Seen {
            facts: self.facts | other.facts,
            whole: self.whole.max(other.whole),
            places: self.places.max(other.places),
        }
    }

    pub fn of(value: &Value) -> Seen {
        let text = value.trimmed();
        match value.kind {
            Kind::JsonNested => NESTED.into(),
            _ if text.is_empty() => Seen::default(),
            Kind::JsonScalar if value.boolean().is_none() => Seen::of_number(text, true).unwrap_or(WORDS.into()),
            Kind::JsonScalar | Kind::Open if value.boolean().is_some() => BOOL.into(),
            _ if WORDS_FOR_MISSING.iter().any(|word| word.eq_ignore_ascii_case(text)) => MISSING.into(),
            // JSON has no other way to write these.
            Kind::JsonString if matches!(text, "NaN" | "Infinity" | "-Infinity") => NON_FINITE.into(),
            kind => Moment::new(text.as_bytes()).map(Seen::of_moment).unwrap_or_else(|| {
                let code = if kind == Kind::JsonString { CODE } else { 0 };
                Seen::of_number(text, false).map_or(WORDS.into(), |number| number.and(code))
            }),
        }
    }

    #[inline]
    pub fn of_integer(value: i64) -> Seen {
        let size = value.unsigned_abs();
        let whole = size.checked_ilog10().unwrap_or(0) as u8 + 1;
        Seen { facts: if size <= 1 << f64::MANTISSA_DIGITS { INT } else { LONG }, whole, places: 0 }
    }

    #[inline]
    pub fn of_moment(moment: Moment) -> Seen {
        let order = match moment.day {
            Date::Clear(_) => 0,
            Date::DayFirst(_) => DAY_FIRST,
            Date::MonthFirst(_) => MONTH_FIRST,
            Date::Either { .. } => EITHER_FIRST,
        };
        let kind = moment.clock.map_or(DATE, |clock| {
            (if clock.offset.is_some() { ZONED } else { LOCAL }) | if clock.nanos % 1000 == 0 { 0 } else { NANOS }
        });
        (order | kind).into()
    }

    fn of_number(text: &str, only_points: bool) -> Option<Seen> {
        if non_finite(text).is_some() {
            return Some(NON_FINITE.into());
        }
        let (points, commas) = (text.contains('.'), text.contains(','));
        let with_comma = if (points || commas) && !only_points { Numeral::new(text, ',') } else { None };
        let either = |numeral, fact| Seen { facts: fact, ..Seen::of_numeral(numeral) };
        Some(match (&Numeral::new(text, '.'), &with_comma) {
            (None, None) => return None,
            (Some(numeral), None) => Seen::of_numeral(numeral).and(if points || commas { POINT } else { 0 }),
            (None, Some(numeral)) => Seen::of_numeral(numeral)
                .and(if numeral.has_fraction() { COMMA } else { 0 })
                .and(if points { POINT_GROUPS } else { 0 }),
            (Some(numeral), Some(_)) if points => either(numeral, EITHER_POINT | Seen::style(numeral)),
            (Some(_), Some(numeral)) => either(numeral, EITHER_COMMA | Seen::style(numeral)),
        })
    }

    fn style(numeral: &Numeral) -> Facts {
        (if numeral.code { CODE } else { 0 }) | if numeral.dressed { DRESSED } else { 0 }
    }

    fn of_numeral(numeral: &Numeral) -> Seen {
        let kind = match numeral.is_integer().then(|| numeral.scaled(0).and_then(|value| i64::try_from(value).ok())) {
            Some(Some(0)) if numeral.negative => FLOAT,
            Some(Some(value)) => Seen::of_integer(value).facts,
            Some(None) => HUGE,
            None if numeral.fits_float() => FLOAT,
            None => PRECISE,
        };
        let (whole, places) = numeral.size();
        let digits = |count: usize| u8::try_from(count).unwrap_or(u8::MAX);
        Seen { facts: kind | Seen::style(numeral), whole: digits(whole), places: digits(places) }
    }

    /// What a column of a typed format may hold.
    pub fn of_type(data_type: &DataType) -> Seen {
        match data_type {
            DataType::Null => Seen::default(),
            DataType::Boolean => BOOL.into(),
            DataType::UInt64 => Seen { facts: HUGE, whole: 20, places: 0 },
            integer if integer.is_integer() => Seen { facts: INT, whole: 19, places: 0 },
            float if float.is_floating() => (FLOAT | NON_FINITE).into(),
            DataType::Decimal32(digits, places)
            | DataType::Decimal64(digits, places)
            | DataType::Decimal128(digits, places)
            | DataType::Decimal256(digits, places) => Seen {
                facts: if *places > 0 { PRECISE } else { HUGE },
                whole: digits.saturating_add_signed(places.saturating_neg()),
                places: (*places).max(0) as u8,
            },
            DataType::Date32 | DataType::Date64 => DATE.into(),
            DataType::Timestamp(unit, zone) => Seen::from(if zone.is_some() { ZONED } else { LOCAL })
                .and(if *unit == TimeUnit::Nanosecond { NANOS } else { 0 }),
            DataType::Dictionary(_, values) => Seen::of_type(values),
            _ => WORDS.into(),
        }
    }
}
