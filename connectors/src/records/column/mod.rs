//! From the fields of one column to an array.
//!
//! Each type has a tight loop for its usual spelling. The fields that it leaves go one by one through a thorough
//! reader, which also notices values that the column's type did not foresee.

mod composed;
#[cfg(target_arch = "x86_64")]
mod narrow;
mod parse;
mod text;
mod vector;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, PrimitiveArray, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float64Type, Int64Type, TimestampMicrosecondType,
    TimestampNanosecondType,
};
use millrun_engine::{Misfit, printable};

use super::number::{Short, long_float, plain_integer, shortest_float};
use super::reading::{Mark, Reading, Rule};
use super::seen::{FLOAT, POINT, Seen, TIMES, ZONED};
use super::table::Cell;
use super::time::Moment;
use super::value::{Syntax, Value, excerpt};

pub(super) use text::records;

/// The bytes that cells point into.
pub(super) struct Chunk<'a> {
    bytes: &'a [u8],
    syntax: Syntax,
    /// See [`Table::escapes`](super::table::Table::escapes).
    escapes: bool,
    ascii: OnceCell<bool>,
    utf8: OnceCell<bool>,
}

impl<'a> Chunk<'a> {
    pub fn new(bytes: &'a [u8], syntax: Syntax, escapes: bool) -> Self {
        Chunk { bytes, syntax, escapes, ascii: OnceCell::new(), utf8: OnceCell::new() }
    }

    fn is_ascii(&self) -> bool {
        *self.ascii.get_or_init(|| self.bytes.is_ascii())
    }

    /// Whether every cell is sure to be UTF-8. Only a pattern can end a cell inside a character.
    fn is_utf8(&self) -> bool {
        let is_valid = || self.syntax != Syntax::Plain && simdutf8::basic::from_utf8(self.bytes).is_ok();
        *self.utf8.get_or_init(|| self.is_ascii() || is_valid())
    }

    /// A function that takes the quotes off a cell, if `wanted` and it has any.
    #[inline(always)]
    fn unquoter(&self, wanted: bool) -> impl Fn(Cell) -> Cell + Copy + use<'a> {
        let (bytes, wanted) = (self.bytes, wanted && self.syntax != Syntax::Plain);
        move |cell| {
            let is_quote = |at: u32| bytes.get(at as usize) == Some(&b'"');
            if wanted && is_quote(cell.start) && cell.len() >= 2 && is_quote(cell.end - 1) {
                Cell { start: cell.start + 1, end: cell.end - 1 }
            } else {
                cell
            }
        }
    }

    /// Adds the values of `cells` to `seen`, until they can make no more difference under `rule`.
    pub fn observe(&self, cells: &[Cell], rule: &Rule, mut seen: Seen) -> Seen {
        let unquote = self.unquoter(self.syntax == Syntax::Csv);
        for cells in cells.chunks(64) {
            if rule.has_seen_enough(seen) {
                break;
            }
            for &cell in cells.iter().filter(|cell| !cell.is_empty()) {
                let inner = unquote(cell);
                let decimal = || Short::new(self.bytes, inner, b'.').filter(|short| !matches!(short.places, 0 | 3));
                seen = seen.and(if let Some(integer) = plain_integer(self.bytes, inner) {
                    Seen::of_integer(integer)
                } else if let Some(Short { places, .. }) = decimal() {
                    let sign = usize::from(self.bytes[inner.start as usize] == b'-');
                    Seen { facts: FLOAT | POINT, whole: (inner.len() - sign - places - 1) as u8, places: places as u8 }
                } else {
                    Value::new(cell.of(self.bytes), self.syntax).map(|value| Seen::of(&value)).unwrap_or_default()
                });
            }
        }
        seen
    }
}

/// Why a pass over a column ended early.
enum Stop {
    /// The column has a new reading.
    Changed,
    Misfit(Problem),
}

/// A field that makes its row a bad one.
#[derive(Debug)]
pub(super) struct Problem {
    pub row: usize,
    pub reason: String,
}

/// One column of the output.
#[derive(Clone, Debug)]
pub(super) struct Column {
    pub name: String,
    pub rule: Rule,
    pub seen: Seen,
    pub reading: Reading,
}

impl Column {
    pub fn new(name: &str, rule: Rule, seen: Seen) -> Column {
        let reading = rule.reading(seen);
        // Where the type was a guess and can't change, times with and without an offset must both fit it.
        let is_guess = matches!(reading, Reading::Timestamp { .. }) && !seen.has(TIMES);
        let seen = if is_guess && rule.misfit != Misfit::Restart { seen.and(ZONED) } else { seen };
        Column { name: name.to_string(), reading, rule, seen }
    }

    /// Decodes `cells`, with a null for each field that it adds to `problems`. `buffer` holds the chunk's bytes.
    /// The error is a misfit that calls for a fresh start.
    pub fn decode(
        &mut self,
        chunk: &Chunk,
        buffer: &Buffer,
        cells: &[Cell],
        problems: &mut Vec<Problem>,
    ) -> Result<ArrayRef, Problem> {
        let earlier = problems.len();
        loop {
            match (Pass { column: self, chunk, buffer, cells, problems }).run() {
                Ok(array) => return Ok(array),
                Err(Stop::Misfit(problem)) => return Err(problem),
                Err(Stop::Changed) => problems.truncate(earlier),
            }
        }
    }

    /// Takes account of `value`. Returns whether that changed the reading, or `None` if it would have to and can't.
    fn admit(&mut self, value: &Value) -> Option<bool> {
        if matches!(self.reading, Reading::Text | Reading::Json | Reading::Key(_)) {
            return Some(false);
        }
        let mut seen = self.seen.and(Seen::of(value));
        if seen == self.seen {
            return Some(false);
        }
        let widens = self.rule.misfit == Misfit::Widen && self.rule.declared.is_none();
        let mut reading = self.rule.reading(seen);
        if widens && self.rule.is_lenient() && reading != self.reading && matches!(reading, Reading::Decimal { .. }) {
            seen = seen.and(FLOAT);
            reading = self.rule.reading(seen);
        }
        let changed = reading != self.reading;
        if self.rule.misfit == Misfit::Restart && self.rule.is_unsettled(seen) && !self.rule.is_unsettled(self.seen) {
            // Whether the value is bad depends on the rest of the input.
            return None;
        }
        let allowed = match (&self.reading, &reading) {
            (Reading::Blank, Reading::Text) => true,
            (Reading::Int(_) | Reading::Decimal { places: 0, .. }, Reading::Float(_)) if widens => true,
            // Rows that are already out can't be read again, but later ones can profit by what is known now.
            (old, new) => !changed || (self.rule.misfit != Misfit::Restart && old.field("") == new.field("")),
        };
        allowed.then(|| {
            (self.seen, self.reading) = (seen, reading);
            changed
        })
    }

    fn problem(&self, row: usize, field: &[u8], cause: &str) -> Problem {
        Problem { row, reason: format!("column '{}': '{}' {cause}", printable(&self.name), excerpt(field)) }
    }
}

/// What the thorough reader makes of a value: a result, a null, or the end of a sentence that says what is wrong.
type Parsed<T> = Result<Option<T>, Cow<'static, str>>;

/// A value for each cell, but for the rows that are `left`.
pub(super) struct Partial<T> {
    values: Vec<T>,
    left: Vec<usize>,
}

/// What `read` makes of each cell, or of those that a vector reader has `begun` with and left.
#[inline(never)]
fn quickly<T: Default>(cells: &[Cell], begun: Option<Partial<T>>, read: impl Fn(Cell) -> Option<T>) -> Partial<T> {
    if let Some(Partial { mut values, mut left }) = begun {
        left.retain(|&row| {
            let value = if cells[row].is_empty() { None } else { read(cells[row]) };
            let is_left = value.is_none();
            values[row] = value.unwrap_or_default();
            is_left
        });
        return Partial { values, left };
    }
    let (mut values, mut left) = (Vec::with_capacity(cells.len()), Vec::new());
    // A plain loop keeps what `read` captures in registers, which `collect` does not.
    for (row, (value, &cell)) in values.spare_capacity_mut().iter_mut().zip(cells).enumerate() {
        value.write(read(cell).unwrap_or_else(|| {
            note(&mut left, row);
            T::default()
        }));
    }
    // SAFETY: the loop wrote a value for each cell.
    unsafe { values.set_len(cells.len()) };
    Partial { values, left }
}

#[cold]
#[inline(never)]
fn note(rows: &mut Vec<usize>, row: usize) {
    rows.push(row);
}

/// One attempt to decode a column of a chunk.
struct Pass<'a> {
    column: &'a mut Column,
    chunk: &'a Chunk<'a>,
    buffer: &'a Buffer,
    cells: &'a [Cell],
    problems: &'a mut Vec<Problem>,
}

impl Pass<'_> {
    fn run(&mut self) -> Result<ArrayRef, Stop> {
        let (bytes, seen, lenient) = (self.chunk.bytes, self.column.seen, self.column.rule.is_lenient());
        // Columns that do not start in quotes seldom have any, and those few can go the slow way.
        let first = self.cells.iter().find(|cell| !cell.is_empty());
        let quoted = first.is_some_and(|cell| cell.of(bytes).starts_with(b"\""));
        // In JSON, quotes say that a number is text, which only a lenient reading may overlook.
        let number = self.chunk.unquoter(quoted && (lenient || self.chunk.syntax == Syntax::Csv));
        let inner = self.chunk.unquoter(true);
        let moment = |cell| {
            Moment::new(inner(cell).of(bytes)).filter(|&moment| Seen::of_moment(moment).facts & !seen.facts == 0)
        };
        let name = printable(&self.column.name).into_owned();
        match self.column.reading.clone() {
            Reading::Presence => {
                let present = BooleanBuffer::collect_bool(self.cells.len(), |row| !self.cells[row].is_empty());
                Ok(Arc::new(BooleanArray::new(present.clone(), Some(present.into()))))
            }
            Reading::Text => self.text(self.column.rule.composes),
            Reading::Key(like) => self.keys(like),
            Reading::Blank => self.blank(),
            Reading::Json => self.json(),
            Reading::Scalar(mark) => self.scalars(mark, &name),
            Reading::Bool => {
                let quick = |cell| match number(cell).of(bytes) {
                    b"true" => Some(true),
                    b"false" => Some(false),
                    _ => None,
                };
                let (values, nulls) = self.values(None, quick, |_, value| parse::boolean(value))?;
                Ok(Arc::new(BooleanArray::new(values.into(), nulls)))
            }
            Reading::Int(mark) => self.primitive::<Int64Type>(
                (!quoted).then(|| vector::integers(bytes, self.cells)).flatten(),
                #[inline(always)]
                move |cell| plain_integer(bytes, number(cell)),
                |value| parse::integer(value, mark, &name),
            ),
            Reading::Float(mark) => {
                let (points, separator) = (mark == Mark::Point, mark.separator());
                let long = if lenient { long_float } else { shortest_float };
                let quick = move |cell| {
                    let cell = number(cell);
                    let short = Short::new(bytes, cell, separator).map(Short::float);
                    short.or_else(|| if points && !cell.is_empty() { long(cell.of(bytes)) } else { None })
                };
                let begun = (!quoted).then(|| vector::floats(bytes, self.cells, separator)).flatten();
                self.primitive::<Float64Type>(begun, quick, |value| parse::float(value, mark, &name))
            }
            Reading::Decimal { digits, places, mark } => {
                let (limit, separator) = (10_i128.pow(digits.into()), mark.separator());
                let fits = move |value: &i128| value.abs() < limit;
                self.primitive::<Decimal128Type>(
                    None,
                    move |cell| Short::new(bytes, number(cell), separator)?.scaled(places).filter(fits),
                    |value| parse::decimal(value, mark, digits, places, &name),
                )
            }
            Reading::Date(order) => self.primitive::<Date32Type>(
                None,
                |cell| moment(cell).filter(|moment| moment.clock.is_none()).and_then(|moment| order.day(moment)),
                |value| parse::date(value, order, &name),
            ),
            Reading::Timestamp { nanos, zoned, order } => {
                let zone = self.column.rule.time_zone.filter(|_| zoned);
                let quick = |cell| parse::ticks(moment(cell)?, order, nanos, zone);
                let thorough = |value: &Value| parse::timestamp(value, order, nanos, zone, &name);
                if nanos {
                    self.primitive::<TimestampNanosecondType>(None, quick, thorough)
                } else {
                    self.primitive::<TimestampMicrosecondType>(None, quick, thorough)
                }
            }
            Reading::Typed(data_type) => self.nulls(&data_type),
        }
    }

    fn nulls(&mut self, data_type: &DataType) -> Result<ArrayRef, Stop> {
        self.values::<()>(None, |_| None, |_, _| Err("is in a column that was expected only in other files".into()))?;
        Ok(new_null_array(data_type, self.cells.len()))
    }

    #[inline(always)]
    fn primitive<T: ArrowPrimitiveType>(
        &mut self,
        begun: Option<Partial<T::Native>>,
        quick: impl Fn(Cell) -> Option<T::Native>,
        thorough: impl Fn(&Value) -> Parsed<T::Native>,
    ) -> Result<ArrayRef, Stop> {
        let (values, nulls) = self.values(begun, quick, |_, value| thorough(value))?;
        Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(self.column.reading.data_type())))
    }

    /// Reads every cell with `quick`, and then those that it left, unless they are null, with `thorough`.
    fn values<T: Default>(
        &mut self,
        begun: Option<Partial<T>>,
        quick: impl Fn(Cell) -> Option<T>,
        mut thorough: impl FnMut(Cell, &Value) -> Parsed<T>,
    ) -> Result<(Vec<T>, Option<NullBuffer>), Stop> {
        let Partial { mut values, left } = quickly(self.cells, begun, quick);
        if left.is_empty() {
            return Ok((values, None));
        }
        let mut valid = BooleanBufferBuilder::new(values.len());
        valid.append_n(values.len(), true);
        for row in left {
            match if self.cells[row].is_empty() { None } else { self.thoroughly(row, &mut thorough)? } {
                Some(value) => values[row] = value,
                None => valid.set_bit(row, false),
            }
        }
        Ok((values, Some(NullBuffer::new(valid.finish())).filter(|nulls| nulls.null_count() > 0)))
    }

    fn thoroughly<T>(
        &mut self,
        row: usize,
        thorough: &mut dyn FnMut(Cell, &Value) -> Parsed<T>,
    ) -> Result<Option<T>, Stop> {
        let (cell, column) = (self.cells[row], &mut *self.column);
        let field = cell.of(self.chunk.bytes);
        let problem = match Value::new(field, self.chunk.syntax) {
            Err(cause) => column.problem(row, field, cause),
            Ok(value) => match column.admit(&value) {
                Some(true) => return Err(Stop::Changed),
                Some(false) => match thorough(cell, &value) {
                    Ok(parsed) => return Ok(parsed),
                    Err(cause) => column.problem(row, value.text.as_bytes(), &cause),
                },
                None => {
                    let cause = format!(
                        "does not fit with the {} that the column began with; declare its type with --types",
                        column.reading.noun()
                    );
                    let problem = column.problem(row, value.text.as_bytes(), &cause);
                    if column.rule.misfit == Misfit::Restart {
                        return Err(Stop::Misfit(problem));
                    }
                    problem
                }
            },
        };
        self.problems.push(problem);
        Ok(None)
    }
}
