//! Joins the values of messages into chunks of records. It does no I/O.
//!
//! No record spans two messages, so a broken one spoils no other. A chunk's lines are numbered by offset.

use std::sync::Arc;

use arrow::buffer::Buffer;
use encoding_rs::{Encoding, UTF_8};
use memchr::{memchr, memchr2};
use millrun_engine::{Context, Error, Origin, Packet, Result};
use serde_json::value::RawValue;

use crate::Format;
use crate::input::{Block, Transcoding, block_bytes, count_line_ends};
use crate::kafka::Address;
use crate::live::intake::{Content, EXCERPT_BYTES, Rules};
use crate::live::queue::{Item, Note};
use crate::records::{Head, Layout};

/// Up to this many missing offsets become blank lines of JSON, so that a compacted topic still gives large chunks.
const MOST_PADDING: u64 = 64;

/// How the messages of a topic are read.
pub(super) struct Grammar {
    format: Format,
    /// `None` for plain text.
    layout: Option<Arc<Layout>>,
    encoding: &'static Encoding,
    max_message_bytes: usize,
    pub chunk_bytes: usize,
}

impl Grammar {
    pub fn new(format: Format, rules: &Rules, address: &Address, context: &Context) -> Result<Grammar> {
        let mut layout = None;
        if format != Format::Text || rules.options.has_pattern() {
            // Nothing is learned from the messages, since a job may start at any of them.
            layout = Layout::sniff(format, &address.to_string(), b"", Head::Whole, &rules.options)?;
        }
        if is_delimited(format) && layout.as_ref().and_then(Layout::columns).is_none_or(<[_]>::is_empty) {
            return Err(Error::Usage(format!("{address}: a topic has no header row; name the fields with --columns")));
        }
        Ok(Grammar {
            format,
            layout: layout.map(Arc::new),
            encoding: rules.encoding,
            max_message_bytes: rules.max_record_bytes,
            chunk_bytes: block_bytes(rules.words_only, context),
        })
    }

    /// Whether `value` has a quote that would take in the messages after it.
    fn has_open_quote(&self, value: &[u8]) -> bool {
        let is_open = |layout: &Arc<Layout>| layout.cut(&[value, b"\n"].concat()) != Some(value.len() + 1);
        is_delimited(self.format) && memchr(b'"', value).is_some() && self.layout.as_ref().is_some_and(is_open)
    }
}

fn is_delimited(format: Format) -> bool {
    matches!(format, Format::Csv | Format::Tsv)
}

fn is_json(text: &[u8]) -> bool {
    serde_json::from_slice::<&RawValue>(text).is_ok()
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// The chunks of one turn of one partition.
pub(super) struct Chunks<'a> {
    grammar: &'a Grammar,
    /// Its line is the offset of the first message in `text`.
    origin: Origin,
    text: Vec<u8>,
    lines: u64,
    items: Vec<Item>,
}

impl<'a> Chunks<'a> {
    pub fn new(grammar: &'a Grammar, origin: &Origin) -> Chunks<'a> {
        Chunks { grammar, origin: origin.clone(), text: Vec::new(), lines: 0, items: Vec::new() }
    }

    /// Takes the value of the next message.
    pub fn push(&mut self, offset: u64, value: &[u8]) -> Result<()> {
        let grammar = self.grammar;
        if value.len() > grammar.max_message_bytes {
            let reason = format!("the message is longer than the limit of {} bytes", grammar.max_message_bytes);
            return self.refuse(offset, &value[..EXCERPT_BYTES.min(value.len())], reason + "; this is its start");
        }
        let is_utf8 = grammar.encoding == UTF_8 && Encoding::for_bom(value).is_none();
        let transcoded = (!is_utf8).then(|| Transcoding::new(grammar.encoding).push(Block::copy_of(value), true));
        let value = transcoded.as_ref().map_or(value, Block::bytes);
        let value = value.strip_suffix(b"\n").unwrap_or(value);
        let value = value.strip_suffix(b"\r").unwrap_or(value);

        if grammar.has_open_quote(value) {
            self.refuse(offset, value, "a quote is not closed within the message".into())
        } else if memchr2(b'\n', b'\r', value).is_none() {
            self.add(offset, value, 1)
        } else if grammar.format == Format::Jsonl && is_json(value) {
            self.add(offset, &Vec::from_iter(value.iter().copied().filter(|byte| !is_line_end(byte))), 1)
        } else if grammar.format == Format::Jsonl
            && !value.split(is_line_end).all(|line| line.trim_ascii().is_empty() || is_json(line))
        {
            // Read by lines, an object from inside a broken document could pass for a row.
            self.refuse(offset, value, "the message is neither one JSON value nor one on each line".into())
        } else {
            self.add(offset, value, count_line_ends(&[value, b"\n"].concat()))?;
            self.cut()
        }
    }

    pub fn finish(mut self) -> Result<Vec<Item>> {
        self.cut().map(|()| self.items)
    }

    fn add(&mut self, offset: u64, value: &[u8], lines: u64) -> Result<()> {
        let most_missing = if self.grammar.format == Format::Jsonl { MOST_PADDING } else { 0 };
        match offset.checked_sub(self.origin.line + self.lines) {
            Some(missing) if self.lines > 0 && missing <= most_missing => {
                self.text.resize(self.text.len() + missing as usize, b'\n');
                self.lines += missing;
            }
            _ => {
                self.cut()?;
                self.origin.line = offset;
            }
        }
        self.text.extend_from_slice(value);
        self.text.push(b'\n');
        self.lines += lines;
        Ok(())
    }

    fn refuse(&mut self, offset: u64, value: &[u8], reason: String) -> Result<()> {
        self.cut()?;
        self.origin.line = offset;
        self.give(value.to_vec(), Content::Bad(reason))
    }

    fn cut(&mut self) -> Result<()> {
        match (std::mem::take(&mut self.text), std::mem::take(&mut self.lines)) {
            (_, 0) => Ok(()),
            (text, lines) => {
                self.give(text, self.grammar.layout.clone().map_or(Content::Lines(lines), Content::Records))
            }
        }
    }

    fn give(&mut self, bytes: Vec<u8>, content: Content) -> Result<()> {
        let packet = Packet::new(Packet::batch_of_buffer(Buffer::from_vec(bytes))?);
        let packet = Packet { origin: Some(self.origin.clone()), ..packet };
        self.items.push(Item { packet, note: Note { content, voice: None } });
        Ok(())
    }
}
