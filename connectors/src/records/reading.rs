//! How a column is read, given what the job does with it and what it has shown.
//!
//! [`Rule::reading`] is the only place that chooses a type. A value is a misfit just when it would have changed that
//! choice, so after a survey of the whole input there are none.

use arrow::array::timezone::Tz;
use arrow::datatypes::{DECIMAL128_MAX_PRECISION as MOST_DIGITS, DataType, Field, TimeUnit};
use millrun_engine::{Misfit, Spelling, TEXT};

use super::options::Declared;
use super::seen::*;

/// The places of a `decimal` whose later values can't be looked at first.
const PLACES_IN_A_STREAM: u8 = 9;

/// What a column is read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Presence,
    Text,
    Number,
    Time,
    /// Numbers, unless there are times and no numbers.
    Quantity,
    Key,
    /// To be compared or computed with. Here `1,5` as text would sort wrongly, so it is a number or an error.
    Any,
    /// To be stored with a type. Here text is always safe.
    Stored,
    /// To be written as text again.
    Spelled,
    /// To be written as JSON.
    Kinds,
}

/// Which of the point and the comma is the decimal mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Point,
    Comma,
    /// A number that could be read both ways is a bad row.
    Unsettled,
}

/// How `01/02/2024` is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    /// No date has raised the question.
    Unasked,
    DayFirst,
    MonthFirst,
    /// It is a bad row.
    Unsettled,
}

/// The type whose spelling a stream's key takes, so that `1` and `1.0` are one key, as they are in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Like {
    Bool,
    Int,
    Float,
}

/// How the fields of a column become an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reading {
    Presence,
    Text,
    /// Text, for want of any value to go by.
    Blank,
    /// Text that is JSON.
    Json,
    /// Text that is a JSON number or boolean.
    Scalar(Mark),
    /// Text that is grouped by.
    Key(Like),
    Bool,
    Int(Mark),
    Float(Mark),
    Decimal {
        digits: u8,
        places: u8,
        mark: Mark,
    },
    Date(Order),
    Timestamp {
        nanos: bool,
        zoned: bool,
        order: Order,
    },
    /// Nulls, for a column that only typed files fill.
    Typed(DataType),
}

impl Reading {
    pub fn data_type(&self) -> DataType {
        match self {
            Reading::Text | Reading::Blank | Reading::Json | Reading::Scalar(_) | Reading::Key(_) => TEXT,
            Reading::Presence | Reading::Bool => DataType::Boolean,
            Reading::Int(_) => DataType::Int64,
            Reading::Float(_) => DataType::Float64,
            Reading::Decimal { digits, places, .. } => DataType::Decimal128(*digits, *places as i8),
            Reading::Date(_) => DataType::Date32,
            Reading::Timestamp { nanos, zoned, .. } => DataType::Timestamp(
                if *nanos { TimeUnit::Nanosecond } else { TimeUnit::Microsecond },
                zoned.then(|| "UTC".into()),
            ),
            Reading::Typed(data_type) => data_type.clone(),
        }
    }

    pub fn field(&self, name: &str) -> Field {
        let field = Field::new(name, self.data_type(), true);
        match self {
            Reading::Json => Spelling::Json.mark(field),
            Reading::Scalar(_) => Spelling::Scalar.mark(field),
            Reading::Key(_) => Spelling::Key.mark(field),
            _ => field,
        }
    }

    /// Whether it refuses values that could be meant in two ways.
    fn is_unsettled(&self) -> bool {
        matches!(
            self,
            Reading::Float(Mark::Unsettled)
                | Reading::Decimal { mark: Mark::Unsettled, .. }
                | Reading::Date(Order::Unsettled)
                | Reading::Timestamp { order: Order::Unsettled, .. }
        )
    }

    /// What its values are, for a message.
    pub fn noun(&self) -> &'static str {
        match self {
            Reading::Scalar(_) | Reading::Float(_) | Reading::Decimal { .. } => "numbers",
            Reading::Bool => "true and false",
            Reading::Int(_) => "integers",
            Reading::Date(_) => "dates",
            Reading::Timestamp { zoned: true, .. } => "times",
            Reading::Timestamp { .. } => "times without a zone",
            _ => "empty fields",
        }
    }
}

/// All that decides a column's [`Reading`], but for its values.
#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub role: Role,
    pub declared: Option<Declared>,
    /// Its type in the typed files that have it, if they agree.
    pub typed: Option<DataType>,
    pub misfit: Misfit,
    /// Whether it is grouped by, so that text that differs only in how its accents are stored is one value.
    pub composes: bool,
    /// Whether its numbers are also shown, so that codes such as `007` keep it text.
    pub keeps_codes: bool,
    pub decimal_comma: bool,
    pub time_zone: Option<Tz>,
}

impl Rule {
    pub fn reading(&self, seen: Seen) -> Reading {
        match (self.role, self.declared, &self.typed) {
            (Role::Presence, ..) => Reading::Presence,
            (_, None, Some(typed)) if !seen.has(IN_JSON | IN_TEXT) => Reading::Typed(typed.clone()),
            (Role::Spelled, ..) | (Role::Kinds, None, _) if seen.has(IN_JSON) && !seen.has(IN_TEXT) => Reading::Json,
            (Role::Spelled, ..) | (Role::Text, None, _) => Reading::Text,
            (_, Some(declared), _) => self.declared(declared, seen),
            _ if self.keeps_codes && seen.has(CODE) => Reading::Text,
            (Role::Time, ..) if seen.has(TIMES) || !seen.has(NUMBERS) => self.time(seen),
            (Role::Quantity, ..) if seen.has(TIMES) && !seen.has(NUMBERS) => self.time(seen),
            (Role::Quantity, ..) if !seen.has(VALUES) && self.misfit == Misfit::Restart => {
                Reading::Typed(DataType::Null)
            }
            (Role::Number | Role::Time | Role::Quantity, ..) => self.number(seen),
            // A key can't change its type in mid-stream, and text takes whatever comes.
            (Role::Key, ..) if self.misfit == Misfit::Widen => match self.inferred(seen) {
                Some(Reading::Bool) => Reading::Key(Like::Bool),
                Some(Reading::Int(Mark::Point)) => Reading::Key(Like::Int),
                Some(Reading::Float(Mark::Point)) => Reading::Key(Like::Float),
                _ => Reading::Text,
            },
            _ => self.around_gaps(seen).or_else(|| self.inferred(seen)).unwrap_or(Reading::Text),
        }
    }

    /// The reading of numbers or times that are ordered, among which `NA` or the like is then a bad row. As text, 10
    /// would come before 9, and `NA` would be the greatest.
    fn around_gaps(&self, seen: Seen) -> Option<Reading> {
        let others = Seen { facts: seen.facts & !MISSING, ..seen };
        let has_gaps = self.role == Role::Any && self.declared.is_none() && seen.has(MISSING);
        (has_gaps && (others.only(NUMBERS) || others.only(TIMES))).then(|| self.inferred(others))?
    }

    /// Whether some values are refused that others, further on, might explain.
    pub fn is_unsettled(&self, seen: Seen) -> bool {
        self.reading(seen).is_unsettled() || self.around_gaps(seen).is_some()
    }

    /// Whether no further value can change the reading.
    pub fn is_final(&self, seen: Seen) -> bool {
        match self.reading(seen) {
            Reading::Presence | Reading::Text | Reading::Json | Reading::Key(_) => true,
            Reading::Float(Mark::Point) if self.is_arithmetic() && seen.has(POINT) => true,
            Reading::Typed(_) | Reading::Date(_) | Reading::Timestamp { .. } => false,
            _ => self.declared.is_some_and(|declared| declared != Declared::Decimal(None)),
        }
    }

    /// Whether further values can be left unobserved, whatever other evidence `seen` is merged with.
    pub fn has_seen_enough(&self, seen: Seen) -> bool {
        match (self.role, self.declared) {
            (Role::Presence | Role::Spelled, _) | (Role::Text, None) => true,
            (_, Some(_)) => self.is_final(seen),
            (Role::Number | Role::Quantity, None) => self.is_arithmetic() && seen.has(POINT) && seen.has(FLOAT),
            (Role::Time, None) => false,
            (_, None) => seen.has(WORDS | CODE),
        }
    }

    /// Whether different spellings of a number, such as `007` and `7`, may be read alike.
    pub fn is_lenient(&self) -> bool {
        self.declared.is_some() || self.role == Role::Time || self.is_arithmetic()
    }

    /// Whether only the values of its numbers matter.
    fn is_arithmetic(&self) -> bool {
        matches!(self.role, Role::Number | Role::Quantity) && !self.keeps_codes
    }

    fn declared(&self, declared: Declared, seen: Seen) -> Reading {
        let mark = if self.decimal_comma { Mark::Comma } else { Mark::Point };
        match declared {
            Declared::Int => Reading::Int(mark),
            Declared::Float => Reading::Float(mark),
            Declared::Decimal(Some((digits, places))) => Reading::Decimal { digits, places, mark },
            Declared::Decimal(None) => {
                let least = if self.misfit == Misfit::Restart { 0 } else { PLACES_IN_A_STREAM };
                Reading::Decimal { digits: MOST_DIGITS, places: seen.places.clamp(least, MOST_DIGITS / 2), mark }
            }
            Declared::Bool => Reading::Bool,
            Declared::Text => Reading::Text,
            Declared::Date => Reading::Date(order(seen)),
            Declared::Timestamp => self.time(if seen.has(TIMES) { seen.and(LOCAL) } else { seen }),
        }
    }

    fn mark(&self, seen: Seen) -> Mark {
        let commas = seen.has(COMMA | POINT_GROUPS | AMONG_COMMAS);
        if self.decimal_comma {
            Mark::Comma
        } else if seen.has(POINT) {
            Mark::Point
        } else if seen.has(POINT_GROUPS) || (commas && !seen.has(EITHER_POINT)) {
            Mark::Comma
        } else if seen.has(EITHER_COMMA) || (seen.has(EITHER_POINT) && (commas || seen.has(IN_DOUBT))) {
            Mark::Unsettled
        } else {
            Mark::Point
        }
    }

    fn has_fractions(&self, seen: Seen) -> bool {
        let either = match self.mark(seen) {
            Mark::Point => EITHER_POINT,
            Mark::Comma => EITHER_COMMA,
            Mark::Unsettled => EITHER_POINT | EITHER_COMMA,
        };
        seen.has(FLOAT | PRECISE | NON_FINITE | either)
    }

    fn number(&self, seen: Seen) -> Reading {
        let mark = self.mark(seen);
        if self.has_fractions(seen) {
            Reading::Float(mark)
        } else if seen.has(HUGE) {
            Reading::Decimal { digits: MOST_DIGITS, places: 0, mark }
        } else {
            Reading::Int(mark)
        }
    }

    fn time(&self, seen: Seen) -> Reading {
        if seen.has(DATE) && !seen.has(LOCAL | ZONED) {
            return Reading::Date(order(seen));
        }
        // Where the type can't change, it starts out fine enough for any time.
        let nanos = seen.has(NANOS) || self.misfit == Misfit::Widen;
        Reading::Timestamp { nanos, zoned: seen.has(ZONED) || !seen.has(LOCAL), order: order(seen) }
    }

    /// The reading that keeps all values apart, if there is one besides text.
    fn inferred(&self, seen: Seen) -> Option<Reading> {
        let compared = self.role == Role::Any;
        if !seen.has(VALUES) {
            return match self.misfit {
                Misfit::Restart => Some(Reading::Blank),
                // Numbers compared as text would go wrong in silence; text among numbers is set aside and counted.
                Misfit::Widen if compared => Some(self.number(seen)),
                _ => None,
            };
        }
        let reading = if seen.only(NUMBERS) {
            self.inferred_number(seen)?
        } else if seen.only(BOOL) {
            Reading::Bool
        } else if seen.only(TIMES) && (compared || !seen.has(ZONED) || seen.only(ZONED)) {
            self.time(seen)
        } else if seen.only(NESTED) {
            Reading::Json
        } else {
            return None;
        };
        match reading {
            _ if reading.is_unsettled() && !compared => None,
            Reading::Int(mark) | Reading::Float(mark) if self.role == Role::Kinds && !seen.has(NON_FINITE) => {
                Some(Reading::Scalar(mark))
            }
            Reading::Date(_) | Reading::Timestamp { .. } if self.role == Role::Kinds => None,
            _ => Some(reading),
        }
    }

    fn inferred_number(&self, seen: Seen) -> Option<Reading> {
        let (mark, compared) = (self.mark(seen), self.role == Role::Any);
        let expects_commas = self.decimal_comma || seen.has(AMONG_COMMAS);
        let is_plain = if mark == Mark::Comma && expects_commas {
            !seen.has(POINT) && (self.decimal_comma || !seen.has(DRESSED))
        } else {
            !seen.has(DRESSED | COMMA | EITHER_COMMA)
        };
        let may_be_addresses = seen.has(POINT_GROUPS) && !seen.has(COMMA) && !expects_commas;
        if seen.has(CODE) || may_be_addresses || !(is_plain || compared) {
            return None;
        }
        if !(seen.has(HUGE | PRECISE) || (seen.has(LONG) && self.has_fractions(seen))) {
            return Some(self.number(seen));
        }
        // Too many digits for an integer or a float. As a decimal they at least sort as numbers.
        let fits = seen.whole.saturating_add(seen.places) <= MOST_DIGITS && !seen.has(NON_FINITE);
        ((compared || self.typed.is_some()) && fits).then_some(Reading::Decimal {
            digits: MOST_DIGITS,
            places: seen.places,
            mark,
        })
    }
}

fn order(seen: Seen) -> Order {
    match (seen.has(DAY_FIRST), seen.has(MONTH_FIRST)) {
        (true, false) => Order::DayFirst,
        (false, true) => Order::MonthFirst,
        _ if seen.has(EITHER_FIRST) => Order::Unsettled,
        _ => Order::Unasked,
    }
}
