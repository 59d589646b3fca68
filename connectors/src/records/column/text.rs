//! Text columns, as views into the chunk.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::builder::make_view;
use arrow::array::{ArrayRef, StringViewArray};
use arrow::buffer::Buffer;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::{Chunk, Parsed, Pass, Stop, parse};
use crate::records::number::{Short, plain_integer};
use crate::records::reading::Mark;
use crate::records::table::{Cell, window};
use crate::records::value::{Kind, Syntax, Value, escape_bytes};

/// A view holds this many bytes itself.
const INLINE: usize = 12;
/// For each length, the bytes of a text that its view holds. The last serves all longer texts.
const HELD: [u128; INLINE + 2] = {
    let mut masks = [u32::MAX as u128; INLINE + 2];
    let mut len = 0;
    while len <= INLINE {
        masks[len] = (1 << (8 * len)) - 1;
        len += 1;
    }
    masks
};
/// Text whose bytes are all lower than this is in NFC.
const FIRST_COMBINING_BYTE: u8 = 0xcc;

/// The view of a cell of `bytes`, which are the first buffer.
#[inline(always)]
fn view(bytes: &[u8], cell: Cell) -> u128 {
    let len = cell.len();
    let held = u128::from_le_bytes(window(bytes, cell.start as usize)) & HELD[len.min(INLINE + 1)];
    let offset = if len > INLINE { cell.start } else { 0 };
    len as u128 | held << 32 | u128::from(offset) << 96
}

/// Whole records as text. One that is not UTF-8 is escaped.
pub fn records(chunk: &Chunk, buffer: &Buffer, records: &[Cell]) -> ArrayRef {
    if !chunk.is_utf8() {
        return Arc::new(StringViewArray::from_iter_values(records.iter().map(|cell| escape_bytes(cell.of(buffer)))));
    }
    let views: Vec<u128> = records.iter().map(|&cell| view(buffer, cell)).collect();
    // SAFETY: the views are of ranges of `buffer`, which is UTF-8, and records start and end beside ASCII bytes.
    Arc::new(unsafe { StringViewArray::new_unchecked(views.into(), vec![buffer.clone()].into(), None) })
}

impl Pass<'_> {
    /// A function that gives the part of a cell that is its text, unless it is null or has to be rewritten.
    fn verbatim<'a>(chunk: &Chunk<'a>) -> impl Fn(Cell) -> Option<Cell> + use<'a> {
        let (bytes, syntax, escapes, unquote) = (chunk.bytes, chunk.syntax, chunk.escapes, chunk.unquoter(true));
        move |cell| {
            let inner = unquote(cell);
            let rewritten = || match syntax {
                Syntax::Csv => inner.of(bytes).contains(&b'"'),
                _ => inner.of(bytes).iter().any(|byte| matches!(byte, b'\\' | b'\n' | b'\r')),
            };
            (!(cell.is_empty() || (escapes && rewritten()))).then_some(inner)
        }
    }

    pub(super) fn text(&mut self) -> Result<ArrayRef, Stop> {
        self.views(Self::verbatim(self.chunk), |_, value| Ok(Some(Cow::Borrowed(&value.text))))
    }

    /// Text to group by. What looks alike is alike: unquoted fields lose their padding, and accents are composed.
    pub(super) fn keys(&mut self) -> Result<ArrayRef, Stop> {
        let (bytes, verbatim) = (self.chunk.bytes, Self::verbatim(self.chunk));
        let (ascii, pads) = (self.chunk.is_ascii(), self.chunk.syntax == Syntax::Csv);
        let quick = |cell| {
            let inner = verbatim(cell)?;
            let padded = pads && (bytes[cell.start as usize] == b' ') | (bytes[cell.end as usize - 1] == b' ');
            (!padded && (ascii || inner.of(bytes).iter().all(|&byte| byte < FIRST_COMBINING_BYTE))).then_some(inner)
        };
        self.views(quick, |cell, value| {
            let unquoted = pads && value.text.len() == cell.len();
            let text = if unquoted { value.text.trim_matches(' ') } else { &value.text };
            let is_null = unquoted && text.is_empty();
            Ok((!is_null).then(|| if is_nfc(text) { Cow::Borrowed(text) } else { text.nfc().collect() }))
        })
    }

    /// Text, where any value is news.
    pub(super) fn blank(&mut self) -> Result<ArrayRef, Stop> {
        self.views(|_| None, |_, value| Ok(Some(Cow::Borrowed(&value.text))))
    }

    pub(super) fn json(&mut self) -> Result<ArrayRef, Stop> {
        let (bytes, is_json, escapes) = (self.chunk.bytes, self.chunk.syntax == Syntax::Json, self.chunk.escapes);
        let has_breaks = |cell: Cell| escapes && memchr::memchr2(b'\n', b'\r', cell.of(bytes)).is_some();
        self.views(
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
        quick: impl Fn(Cell) -> Option<Cell>,
        thorough: impl for<'v> Fn(Cell, &'v Value<'v>) -> Parsed<Cow<'v, str>>,
    ) -> Result<ArrayRef, Stop> {
        let (bytes, utf8) = (self.chunk.bytes, self.chunk.is_utf8());
        let mut rewritten = Vec::new();
        let (views, nulls) = self.values(
            |cell| {
                quick(cell).filter(|text| utf8 || str::from_utf8(text.of(bytes)).is_ok()).map(|text| view(bytes, text))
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
        if views.iter().fold(0, |longest, &view| longest.max(view as u32)) as usize > INLINE {
            buffers.push(self.buffer.clone());
            buffers.extend((!rewritten.is_empty()).then(|| Buffer::from_vec(rewritten)));
        }
        // SAFETY: each view is of checked UTF-8, held inline or in the buffer that it names: the chunk or `rewritten`.
        Ok(Arc::new(unsafe { StringViewArray::new_unchecked(views.into(), buffers.into(), nulls) }))
    }
}
