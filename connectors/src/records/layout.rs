//! How one file or connection is laid out: where its body starts, and where its records end.

use std::sync::Arc;

use memchr::{memchr2, memrchr2};
use millrun_engine::{Demand, Error, Result, printable, same_name};

use super::column::Chunk;
use super::decoder::Decoder;
use super::evidence::{Evidence, Shape};
use super::options::Options;
use super::pattern::Pattern;
use super::seen::{IN_JSON, IN_TEXT};
use super::table::{Cell, Table, Wanted};
use super::value::{Syntax, Value};
use super::{csv, json, pattern};
use crate::Format;
use crate::input::count_line_ends;

/// Offsets into a chunk are 32 bits wide, as are those of Arrow's views.
const MOST_CHUNK_BYTES: usize = i32::MAX as usize;
/// How much of a file is looked at for its layout.
const HEAD_BYTES: usize = 64 << 10;

/// What follows the bytes that [`Layout::sniff`] is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// More, which can be read at once.
    Partial,
    /// Nothing.
    Whole,
    /// Perhaps more, after any wait. The layout is decided from as few lines as will do.
    Live,
}

#[derive(Clone, Debug)]
enum Grammar {
    Csv(Arc<csv::Sheet>),
    Json(json::Framing),
    Pattern(Pattern, Vec<String>),
}

/// The layout of one file or connection.
#[derive(Clone, Debug)]
pub struct Layout {
    grammar: Grammar,
    options: Options,
    body_start: usize,
    body_line: u64,
    /// Whether lines end in CR alone, so that there is no LF to wait for.
    ends_in_cr: bool,
    /// The columns that a followed file has from its `key=value` folders.
    folders: Vec<(String, Option<String>)>,
    /// Whether the records are the items of a JSON array, whose end must come.
    is_array: bool,
}

impl Layout {
    /// Finds the layout of the input called `name` from its first bytes. `None` asks for more of them, and is never
    /// the answer to [`Head::Whole`]. A pattern in `options` overrides `format`.
    pub fn sniff(format: Format, name: &str, head: &[u8], extent: Head, options: &Options) -> Result<Option<Layout>> {
        if extent == Head::Partial && head.len() < HEAD_BYTES {
            return Ok(None);
        }
        let name = printable(name);
        let found = match (&options.pattern, format) {
            (Some(pattern), _) => Some((Grammar::Pattern(pattern.clone(), pattern.columns(options)?), 0)),
            (None, Format::Csv | Format::Tsv) => csv::sniff(format == Format::Tsv, &name, head, extent, options)?
                .map(|(sheet, start)| (Grammar::Csv(Arc::new(sheet)), start)),
            (None, Format::Jsonl) => json::sniff(head, extent).map(|(framing, start)| (Grammar::Json(framing), start)),
            (None, _) => return Err(Error::Usage(format!("{name}: {} is not a table in text", format.name()))),
        };
        Ok(found.map(|(grammar, body_start)| Layout {
            is_array: matches!(grammar, Grammar::Json(_)) && body_start > 0,
            grammar,
            options: options.clone(),
            folders: Vec::new(),
            body_start,
            body_line: 1 + count_line_ends(&head[..body_start]),
            ends_in_cr: memchr2(b'\n', b'\r', head)
                .is_some_and(|at| head[at] == b'\r' && head.get(at + 1).is_some_and(|&next| next != b'\n')),
        }))
    }

    /// The offset of the first record, past any title and header.
    pub fn body_start(&self) -> usize {
        self.body_start
    }

    /// The number of the line at [`Layout::body_start`], from 1.
    pub fn body_line(&self) -> u64 {
        self.body_line
    }

    /// The names of the columns, unless each record has its own.
    pub fn columns(&self) -> Option<&[String]> {
        match &self.grammar {
            Grammar::Csv(sheet) => Some(&sheet.columns),
            Grammar::Pattern(_, columns) => Some(columns),
            Grammar::Json(_) => None,
        }
    }

    /// Lets a stray quote spoil only its own line, for a stream, whose rows can't be mended and read again.
    pub(crate) fn for_stream(mut self) -> Layout {
        self.is_array = false;
        if let Grammar::Csv(sheet) = &mut self.grammar {
            Arc::make_mut(sheet).dialect.ends_runaways = true;
        }
        self
    }

    /// Gives all rows the columns of these `folders`.
    pub(crate) fn within(self, folders: Vec<(String, Option<String>)>) -> Layout {
        Layout { folders, ..self }
    }

    /// Whether a header lets the rows have a column called `name`. Without one, any row may.
    pub(crate) fn may_have(&self, name: &str) -> bool {
        let folders = self.folders.iter().map(|(key, _)| key);
        self.columns().is_none_or(|header| header.iter().chain(folders).any(|column| same_name(column, name)))
    }

    /// Fails if the header looks like a row of data, unless one of the `names` that the job uses shows it to be none.
    pub(crate) fn check_has_header<'a>(&self, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
        let Grammar::Csv(sheet) = &self.grammar else { return Ok(()) };
        match &sheet.doubt {
            Some(doubt) if !names.any(|name| sheet.columns.iter().any(|column| same_name(column, name))) => {
                Err(Error::Data(doubt.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Whether its records are JSON documents, whose line ends tell nothing about where they start.
    pub(crate) fn has_documents(&self) -> bool {
        matches!(self.grammar, Grammar::Json(json::Framing::Documents))
    }

    /// The end of the last whole record of `bytes`, which start at a record.
    pub fn cut(&self, bytes: &[u8]) -> Option<usize> {
        let bytes = if self.ends_in_cr { bytes } else { bytes.strip_suffix(b"\r").unwrap_or(bytes) };
        match &self.grammar {
            Grammar::Csv(sheet) => sheet.dialect.cut(bytes),
            Grammar::Json(json::Framing::Documents) => json::cut_documents(bytes),
            Grammar::Json(json::Framing::Lines) | Grammar::Pattern(..) => after_last_line(bytes),
        }
    }

    /// Whether an input that ends with `last`, all that follows the last cut, lacks its proper end.
    pub(crate) fn is_cut_off(&self, last: &[u8]) -> bool {
        self.is_array && !last[json::cut_documents(last).unwrap_or(0)..].contains(&b']')
    }

    /// Notes this input's columns in `evidence`, and the values in `chunk` of those whose types matter to `demand`.
    /// The chunk holds whole records, and may be empty.
    pub fn observe(&self, chunk: &[u8], demand: &Demand, evidence: &mut Evidence) -> Result<()> {
        let mut table = Table::new(evidence.names.clone(), Wanted::new(demand));
        let mut splitter = self.splitter(&mut table);
        splitter.split(chunk, &mut table)?;
        evidence.names = table.names;
        evidence.rows += table.records.len();
        let (header, facts) = match &self.grammar {
            Grammar::Csv(sheet) => (&sheet.columns[..], IN_TEXT | sheet.habit),
            Grammar::Pattern(_, columns) => (&columns[..], IN_TEXT),
            Grammar::Json(_) => (&[][..], IN_JSON),
        };
        evidence.open |= facts == IN_JSON;
        for slot in header.iter().filter_map(|name| evidence.names.find(name)).collect::<Vec<_>>() {
            evidence.notes(slot).seen.facts |= facts;
        }
        let chunk = Chunk::new(chunk, splitter.syntax(), table.escapes);
        for (slot, cells) in table.columns.iter().enumerate() {
            let mut seen = evidence.notes(slot).seen.and(if cells.is_empty() { 0 } else { facts });
            for rule in evidence.rules(slot, demand, &self.options) {
                seen = chunk.observe(cells, &rule, seen);
            }
            evidence.notes(slot).seen = seen;
        }
        self.folders.iter().for_each(|(key, value)| evidence.add_text(key, value.as_deref()));
        Ok(())
    }

    /// A decoder of this input's chunks.
    pub fn decoder(&self, shape: &Shape) -> Decoder {
        Decoder::new(self, shape).with_constants(&self.folders)
    }

    pub(super) fn splitter(&self, table: &mut Table) -> Splitter {
        let scanner = match &self.grammar {
            Grammar::Csv(sheet) => Scanner::Csv(csv::Splitter::new(sheet.clone(), table)),
            Grammar::Json(framing) => Scanner::Json(json::Splitter::new(*framing)),
            Grammar::Pattern(pattern, columns) => Scanner::Pattern(pattern.splitter(columns, table)),
        };
        Splitter { scanner, nulls: self.options.nulls.clone() }
    }
}

#[derive(Debug)]
enum Scanner {
    Csv(csv::Splitter),
    Json(json::Splitter),
    Pattern(pattern::Splitter),
}

/// Splits chunks of any format into the one [`Table`] that it was made for.
#[derive(Debug)]
pub(super) struct Splitter {
    scanner: Scanner,
    nulls: Vec<String>,
}

impl Splitter {
    pub fn syntax(&self) -> Syntax {
        match self.scanner {
            Scanner::Csv(_) => Syntax::Csv,
            Scanner::Json(_) => Syntax::Json,
            Scanner::Pattern(_) => Syntax::Plain,
        }
    }

    pub fn split(&mut self, bytes: &[u8], table: &mut Table) -> Result<()> {
        if bytes.len() > MOST_CHUNK_BYTES {
            return Err(Error::Data(format!("a chunk of text can't be longer than {MOST_CHUNK_BYTES} bytes")));
        }
        table.clear();
        match &mut self.scanner {
            Scanner::Csv(splitter) => splitter.split(bytes, table),
            Scanner::Json(splitter) => splitter.split(bytes, table),
            Scanner::Pattern(splitter) => splitter.split(bytes, table),
        }
        for null in &self.nulls {
            for cell in table.columns.iter_mut().flatten().filter(|cell| spells(cell.of(bytes), null, self.syntax())) {
                *cell = Cell::default();
            }
        }
        Ok(())
    }
}

fn spells(field: &[u8], text: &str, syntax: Syntax) -> bool {
    match field.trim_ascii() {
        [b'"', ..] => Value::new(field, syntax).is_ok_and(|value| value.text == text),
        bare => bare == text.as_bytes().trim_ascii(),
    }
}

/// The offset after the last line end.
pub(super) fn after_last_line(bytes: &[u8]) -> Option<usize> {
    memrchr2(b'\n', b'\r', bytes).map(|at| at + 1)
}

/// The end of the text of the line that `at` is in, and the start of the next line.
#[inline]
pub(super) fn line_end(bytes: &[u8], at: usize) -> (usize, usize) {
    match memchr2(b'\n', b'\r', &bytes[at..]).map(|len| at + len) {
        Some(end) => (end, end + 1 + usize::from(bytes[end..].starts_with(b"\r\n"))),
        None => (bytes.len(), bytes.len()),
    }
}
