//! Text columns, as views into the chunk.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::builder::make_view;
use arrow::array::{ArrayRef, StringViewArray};
use arrow::buffer::Buffer;
use millrun_engine::{INLINE, vectorized, view_of_span, views_of_spans};
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::composed::is_surely_composed;
use super::{Chunk, Parsed, Partial, Pass, Stop, parse};
use crate::records::number::{Numeral, Short, plain_integer};
use crate::records::reading::{Like, Mark};
use crate::records::seen::{BOOL, CODE, DRESSED, EITHER_POINT, FLOAT, INT, Seen};
use crate::records::table::Cell;
use crate::records::value::{Kind, Syntax, Value, escape_bytes};

/// The views of `cells`, but for those that are empty or start with `quote`.
fn plain_views(bytes: &[u8], cells: &[Cell], quote: Option<u8>) -> Partial<u128> {
    let values = views_of_spans(bytes, Cell::spans(cells));
    let quote = quote.map_or(u64::MAX, u64::from);
    let is_left = |view: u128| (view as u32 == 0) | (view as u64 >> 32 & 0xff == quote);
    let any_left = vectorized(|| values.iter().fold(false, |any, &view| any | is_left(view)));
    let left = if any_left { (0..values.len()).filter(|&row| is_left(values[row])).collect() } else { Vec::new() };
    Partial { values, left }
}

/// The text of a cell where all is ASCII without escapes, unless it is null.
#[inline(always)]
fn simple_text(bytes: &[u8], cell: Cell, quote: Option<u8>) -> Option<Cell> {
    match *cell.of(bytes) {
        [first, _, ..] if Some(first) == quote => Some(Cell { start: cell.start + 1, end: cell.end - 1 }),
        ref text => (!text.is_empty()).then_some(cell),
    }
}

/// Whole records as text. One that is not UTF-8 is escaped.
pub fn records(chunk: &Chunk, buffer: &Buffer, records: &[Cell]) -> ArrayRef {
    if !chunk.is_utf8() {
        return Arc::new(StringViewArray::from_iter_values(records.iter().map(|cell| escape_bytes(cell.of(buffer)))));
    }
    let views = views_of_spans(buffer, Cell::spans(records));
    // SAFETY: the views are of ranges of `buffer`, which is UTF-8, and records start and end beside ASCII bytes.
    Arc::new(unsafe { StringViewArray::new_unchecked(views.into(), vec![buffer.clone()].into(), None) })
}

/// The part of a cell that is its text, unless it is null or has to be rewritten.
#[inline(always)]
fn verbatim(chunk: &Chunk, cell: Cell) -> Option<Cell> {
    let inner = chunk.unquoter(true)(cell);
    let rewritten = || match chunk.syntax {
        Syntax::Csv => memchr::memchr(b'"', inner.of(chunk.bytes)).is_some(),
        _ => memchr::memchr3(b'\\', b'\n', b'\r', inner.of(chunk.bytes)).is_some(),
    };
    (!(cell.is_empty() || (chunk.escapes && rewritten()))).then_some(inner)
}

/// `value` as a column of the type would be written, unless it would make such a column text.
fn respell(value: &Value, like: Like) -> Option<String> {
    let seen = Seen::of(value);
    if like == Like::Bool {
        return value.boolean().filter(|_| seen.has(BOOL)).map(|flag| flag.to_string());
    }
    let is_plain = seen.only(INT | FLOAT | EITHER_POINT) && !seen.has(CODE | DRESSED);
    let numeral = Numeral::new(value.trimmed(), '.').filter(|_| is_plain)?;
    match numeral.scaled(0).and_then(|whole| i64::try_from(whole).ok()) {
        Some(whole) if like == Like::Int => Some(whole.to_string()),
        // Adding zero makes -0.0 the same key as 0.0.
        _ => numeral.float().map(|float| ryu::Buffer::new().format(float + 0.0).into()),
    }
}

impl Pass<'_> {
    /// Text, in NFC if it `composes`.
    pub(super) fn text(&mut self, composes: bool) -> Result<ArrayRef, Stop> {
        let (chunk, bytes) = (self.chunk, self.chunk.bytes);
        if chunk.escapes || !chunk.is_ascii() {
            return self.composed(None, composes, move |cell| {
                verbatim(chunk, cell).filter(|&text| !composes || is_surely_composed(text.of(bytes)))
            });
        }
        let quote = (chunk.syntax != Syntax::Plain).then_some(b'"');
        let is_quoted = self.cells.first().is_some_and(|cell| cell.of(bytes).starts_with(b"\""));
        let begun = (!is_quoted).then(|| plain_views(bytes, self.cells, quote));
        self.composed(begun, composes, move |cell| simple_text(bytes, cell, quote))
    }

    #[inline(always)]
    fn composed(
        &mut self,
        begun: Option<Partial<u128>>,
        composes: bool,
        quick: impl Fn(Cell) -> Option<Cell>,
    ) -> Result<ArrayRef, Stop> {
        self.views(begun, quick, |_, Value { text, .. }| {
            Ok(Some(if !composes || is_nfc(text) { Cow::Borrowed(&**text) } else { text.nfc().collect() }))
        })
    }

    /// Text in NFC, in which each number or boolean has one spelling.
    pub(super) fn keys(&mut self, like: Like) -> Result<ArrayRef, Stop> {
        let bytes = self.chunk.bytes;
        let is_spelled_so = move |&cell: &Cell| {
            let is_fraction = || Short::new(bytes, cell, b'.').is_some_and(|short| matches!(short.places, 1..=4));
            match like {
                Like::Bool => matches!(cell.of(bytes), b"true" | b"false"),
                Like::Int if plain_integer(bytes, cell).is_some() => true,
                _ => is_fraction() && !cell.of(bytes).ends_with(b"0"),
            }
        };
        self.views(
            None,
            move |cell| Some(cell).filter(is_spelled_so),
            |_, value| {
                let is_null = value.kind == Kind::Open && value.trimmed().is_empty();
                Ok((!is_null).then(|| respell(value, like).unwrap_or_else(|| value.text.nfc().collect()).into()))
            },
        )
    }

    /// Text, where any value is news.
    pub(super) fn blank(&mut self) -> Result<ArrayRef, Stop> {
        self.views(None, |_| None, |_, value| Ok(Some(Cow::Borrowed(&value.text))))
    }

    pub(super) fn json(&mut self) -> Result<ArrayRef, Stop> {
        let (bytes, is_json, escapes) = (self.chunk.bytes, self.chunk.syntax == Syntax::Json, self.chunk.escapes);
        let has_breaks = |cell: Cell| escapes && memchr::memchr2(b'\n', b'\r', cell.of(bytes)).is_some();
        self.views(
            None,
            |cell| (is_json && !cell.is_empty() && !has_breaks(cell)).then_some(cell),
            |_, value| {
                Ok(Some(match value.kind {
                    Kind::Open | Kind::JsonString => serde_json::Value::from(&*value.text).to_string().into(),
                    Kind::JsonScalar | Kind::JsonNested => Cow::Borrowed(&value.text),
                }))
            },
        )
    }

    /// Numbers, spelled as they were if JSON allows that.
    pub(super) fn scalars(&mut self, mark: Mark, name: &str) -> Result<ArrayRef, Stop> {
        let (bytes, unquote) = (self.chunk.bytes, self.chunk.unquoter(self.chunk.syntax == Syntax::Csv));
        let is_plain = |&cell: &Cell| {
            plain_integer(bytes, cell).is_some() || (mark == Mark::Point && Short::new(bytes, cell, b'.').is_some())
        };
        self.views(
            None,
            |cell| Some(unquote(cell)).filter(is_plain),
            |_, value| {
                let text = value.trimmed();
                let is_json = mark == Mark::Point && serde_json::from_str::<serde_json::Number>(text).is_ok();
                let numeral = parse::numeral(value, mark, name)?;
                Ok(numeral.map(|numeral| if is_json { text.into() } else { numeral.plain().into() }))
            },
        )
    }

    /// `quick` gives the text of a cell as a part of it, which must not split a character.
    #[inline(always)]
    fn views(
        &mut self,
        begun: Option<Partial<u128>>,
        quick: impl Fn(Cell) -> Option<Cell>,
        thorough: impl for<'v> Fn(Cell, &'v Value<'v>) -> Parsed<Cow<'v, str>>,
    ) -> Result<ArrayRef, Stop> {
        let (bytes, utf8) = (self.chunk.bytes, self.chunk.is_utf8());
        let mut rewritten = Vec::new();
        let (views, nulls) = self.values(
            begun,
            #[inline(always)]
            move |cell| {
                let text = quick(cell)?;
                (utf8 || str::from_utf8(text.of(bytes)).is_ok()).then(|| view_of_span(bytes, text.start, text.end))
            },
            |cell, value| {
                let Some(text) = thorough(cell, value)? else { return Ok(None) };
                let offset = u32::try_from(rewritten.len()).map_err(|_| "is in a chunk with too much text")?;
                if text.len() > INLINE {
                    rewritten.extend_from_slice(text.as_bytes());
                }
                Ok(Some(make_view(text.as_bytes(), 1, offset)))
            },
        )?;
        // Short texts need no buffer, and then the chunk can be freed.
        let mut buffers = Vec::new();
        if views.iter().any(|&view| view as u32 as usize > INLINE) {
            buffers.push(self.buffer.clone());
            buffers.extend((!rewritten.is_empty()).then(|| Buffer::from_vec(rewritten)));
        }
        // SAFETY: each view is of checked UTF-8, held inline or in the buffer that it names: the chunk or `rewritten`.
        Ok(Arc::new(unsafe { StringViewArray::new_unchecked(views.into(), buffers.into(), nulls) }))
    }
}
