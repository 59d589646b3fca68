//! What a job asks of its input, so that a source decodes no more than is used.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field};

use crate::same_name;

/// What a job does with a column. Text formats decode a column by its usage; typed formats keep their types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Only whether it is null matters, as in `count(x)`: any type will do.
    Presence,
    /// It is used as text, so it is read as it is spelled.
    Text,
    /// It is used as a number: anything else in it is a bad row.
    Number,
    /// It is used as a date or time: anything else in it is a bad row.
    Time,
    /// It is used as a number or as a time, whichever it holds, as in `a - b`: anything else in it is a bad row.
    Quantity,
    /// It is only grouped by. Its type is inferred, and text may arrive as a dictionary with `Int32` keys in any batch.
    Key,
    /// It is passed on, or told from other values. Its type is inferred, and is text where that is in doubt.
    Kept,
    /// Its type is inferred, and it may be ordered: a value that leaves the type in doubt is a bad row.
    Any,
}

impl Usage {
    /// The usage that serves both `self` and `other`.
    fn and(self, other: Usage) -> Usage {
        use Usage::*;
        match (self, other) {
            (a, b) if a == b => a,
            (Presence, Key) | (Key, Presence) => Kept,
            (Presence, usage) | (usage, Presence) => usage,
            (Number, _) | (_, Number) => Number,
            (Time, _) | (_, Time) => Time,
            (Quantity, _) | (_, Quantity) => Quantity,
            (Any, _) | (_, Any) => Any,
            _ => Kept,
        }
    }
}

/// What becomes of the columns that a [`Demand`] does not name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rest {
    /// They are not read.
    #[default]
    Dropped,
    /// Every column is read, in the input's order, with its inferred type.
    Typed,
    /// Every column is read, in the input's order, to be written as text again. Text formats give each as it is
    /// spelled (see [`Spelling`]), followed by a typed twin, of the same name, of each column that the demand names.
    Spelled {
        /// Whether the writer needs to know numbers from text, as JSON does.
        kinds: bool,
    },
}

/// What a text format does with a value that is too wide for the type that a sample suggested.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Misfit {
    /// Fail with [`Error::Misfit`](crate::Error::Misfit), so that the job starts again.
    #[default]
    Restart,
    /// Widen an integer column to floats from this batch on; any other misfit is a bad row.
    Widen,
    /// Make it a bad row.
    Reject,
}

/// How a [`Constraint`] compares a column with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// A condition that every wanted row meets. A source may skip rows that can't meet it, and need not.
#[derive(Clone, Debug)]
pub struct Constraint {
    /// The column's name.
    pub column: String,
    /// How the column compares with at least one of the values.
    pub comparison: Comparison,
    /// The values, of the type that the job gave them in its filter. A null stands for any value.
    pub values: ArrayRef,
    /// The filter's own test of the column, for a source that can spare work on the other columns.
    pub sieve: Option<Sieve>,
}

impl Constraint {
    /// A constraint that has only a `sieve`, which lets fewer values through as the job goes on.
    pub fn tightening(column: &str, sieve: Sieve) -> Constraint {
        let values = new_null_array(&DataType::Int64, 1);
        Constraint { column: column.into(), comparison: Comparison::Equal, values, sieve: Some(sieve) }
    }

    /// Whether it is [of that kind](Constraint::tightening), so that the rows which it skips differ from run to run.
    pub fn is_tightening(&self) -> bool {
        self.values.null_count() > 0
    }
}

/// Says which values of a column may be in wanted rows; `None` if any may.
#[derive(Clone)]
pub struct Sieve(pub Arc<SieveTest>);

type SieveTest = dyn Fn(&ArrayRef) -> Option<BooleanBuffer> + Send + Sync;

impl fmt::Debug for Sieve {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Sieve")
    }
}

/// The columns and rows that a job needs.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// The columns that the job computes with, each once.
    pub columns: Vec<(String, Usage)>,
    /// Each use that went into `columns`. Text formats add a second reading where the first would not serve one:
    /// a [spelled](Demand::spelled_name) twin for [`Usage::Text`], and for a [`Usage::Key`] that holds codes such as
    /// `007`, text followed by a numeric twin.
    pub uses: Vec<(String, Usage)>,
    /// The columns that only expressions and keys read, so that text may arrive as it may for [`Usage::Key`]. If there
    /// are any, all later steps bear dictionaries in the columns that they don't use.
    pub coded: Vec<String>,
    /// What becomes of the others.
    pub rest: Rest,
    /// Conditions that all wanted rows meet.
    pub constraints: Vec<Constraint>,
    /// What to do with a value that is too wide for its column.
    pub misfit: Misfit,
    /// Whether the job only looks at words, so that a row of plain text may hold many lines, or part of one.
    pub words_only: bool,
    /// Whether rows must come in the input's order, with dense sequence numbers, for a [`Route::Ordered`] link.
    ///
    /// [`Route::Ordered`]: crate::Route::Ordered
    pub ordered: bool,
    /// Whether to add a last column, [`Demand::RECORD`].
    pub records: bool,
    /// Whether the input is a stream, where a key can't change its type, and so is [text](Spelling::Key).
    pub is_stream: bool,
}

impl Demand {
    /// The name of the text column that holds each row's whole record, as views into the chunk it was read from.
    /// For a row of a columnar format, it holds the row's number.
    pub const RECORD: &str = "\0record";

    /// Notes one use of a column.
    pub fn add(&mut self, name: &str, usage: Usage) {
        self.coded.retain(|coded| !same_name(coded, name));
        if !self.has_use(name, usage) {
            self.uses.push((name.to_string(), usage));
        }
        match self.columns.iter_mut().find(|(known, _)| same_name(known, name)) {
            Some((_, known)) => *known = known.and(usage),
            None => self.columns.push((name.to_string(), usage)),
        }
    }

    /// Whether the column called `name` may arrive as a dictionary, if it is text.
    pub fn takes_dictionary(&self, name: &str) -> bool {
        let is_coded = || self.coded.iter().any(|coded| same_name(coded, name));
        self.rest == Rest::Dropped && (self.usage(name) == Some(Usage::Key) || is_coded())
    }

    /// Whether `usage` is among the uses of the column called `name`.
    pub fn has_use(&self, name: &str, usage: Usage) -> bool {
        self.uses.iter().any(|(known, own)| *own == usage && same_name(known, name))
    }

    /// The name of the twin that holds a typed column as it is spelled.
    pub fn spelled_name(column: &str) -> String {
        format!("\0spelled {}", column.trim())
    }

    /// How the column called `name` is used, if at all.
    pub fn usage(&self, name: &str) -> Option<Usage> {
        self.columns.iter().find(|(known, _)| same_name(known, name)).map(|(_, usage)| *usage)
    }
}

/// A mark on a field that comes of [`Rest::Spelled`]. Unmarked text is plain text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// Text that spells a number or a boolean.
    Scalar,
    /// Text that is one JSON value, as it stood in the input.
    Json,
    /// A stream's key that began with numbers or booleans. Each of those has one spelling; anything else is text.
    Key,
    /// The typed twin of an earlier column: there for expressions, and not to be written.
    Twin,
}

impl Spelling {
    const KEY: &str = "millrun.spelling";

    fn name(self) -> &'static str {
        match self {
            Spelling::Scalar => "scalar",
            Spelling::Json => "json",
            Spelling::Key => "key",
            Spelling::Twin => "twin",
        }
    }

    /// `field`, with this mark.
    pub fn mark(self, field: Field) -> Field {
        field.with_metadata(std::collections::HashMap::from([(Self::KEY.to_string(), self.name().to_string())]))
    }

    /// The mark on `field`, if it has one.
    pub fn of(field: &Field) -> Option<Spelling> {
        let name = field.metadata().get(Self::KEY)?;
        [Spelling::Scalar, Spelling::Json, Spelling::Key, Spelling::Twin].into_iter().find(|mark| mark.name() == name)
    }
}
