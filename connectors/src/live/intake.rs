//! Turns the bytes of one connection into chunks of whole records, and bad rows. It does no I/O.

mod resume;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arrow::buffer::Buffer;
use encoding_rs::Encoding;
use memchr::{memchr_iter, memchr2};
use millrun_engine::{Context, Error, Origin, Packet, Result, micros};

pub(super) use self::resume::Bookmark;
use super::queue::{Item, Note};
use crate::Format;
use crate::input::{Block, Chunk, Cutter, Framing, LineFraming, Transcoding, WordFraming, count_line_ends};
use crate::records::{Head, Layout, Options};

/// The longest record of a stream, if the memory limit allows as much.
pub const MAX_STREAM_RECORD_BYTES: usize = 16 << 20;

/// The longest record while the unfinished records of all connections take more than their share of memory.
const CROWDED_RECORD_BYTES: usize = 64 << 10;

/// How much of an over-long record is set aside.
pub(super) const EXCERPT_BYTES: usize = 1 << 10;

/// A longer head is looked at only at each tick, since doing so after every packet would be quadratic.
const SHORT_HEAD_BYTES: usize = 64 << 10;

/// How long a quoted field may stay open past the end of its line.
const QUOTE_PATIENCE: Duration = Duration::from_secs(5);

/// What the bytes of a packet are.
#[derive(Clone, Default)]
pub(super) enum Content {
    /// There are none to decode.
    #[default]
    Nothing,
    /// Lines of plain text, and their number.
    Lines(u64),
    /// All that comes before the first record of a table.
    Header(Arc<Layout>),
    /// Records of a table.
    Records(Arc<Layout>),
    /// Lines of a connection whose layout could not be found, and why not.
    Unreadable(Arc<Error>),
    /// One bad row, and the reason.
    Bad(String),
}

/// What the connections of one stream have in common.
pub(super) struct Rules {
    pub options: Options,
    pub encoding: &'static Encoding,
    pub words_only: bool,
    pub max_record_bytes: usize,
    max_unfinished_bytes: usize,
    unfinished_bytes: AtomicUsize,
}

impl Rules {
    pub fn new(options: Options, encoding: &'static Encoding, words_only: bool, context: &Context) -> Rules {
        let max_record_bytes = context.max_record_bytes().min(MAX_STREAM_RECORD_BYTES);
        let (max_unfinished_bytes, unfinished_bytes) = (context.memory() / 8, AtomicUsize::new(0));
        Rules { options, encoding, words_only, max_record_bytes, max_unfinished_bytes, unfinished_bytes }
    }
}

/// Holds everything back until the layout is known.
struct Undecided;

impl Framing for Undecided {
    fn cut(&self, _: &[u8]) -> usize {
        0
    }
}

/// What is thrown away of the bytes to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Skip {
    Nothing,
    /// The rest of an over-long line.
    Line,
    /// The LF that may follow a CR which has already ended its line.
    LineFeed,
}

/// The state of one connection between reads.
pub(super) struct Intake<'a> {
    rules: &'a Rules,
    format: Format,
    transcoding: Transcoding,
    /// [`Content::Nothing`] until the layout is known.
    content: Content,
    /// The offsets between which the layout was found.
    head: (u64, u64),
    /// The columns that a file has from its `key=value` folders.
    folders: Vec<(String, Option<String>)>,
    framing: Arc<dyn Framing>,
    cutter: Cutter,
    skip: Skip,
    /// Whether bytes have come since the last tick.
    is_fresh: bool,
    /// The offset of the unfinished record, and since when it has been that.
    waiting: Option<(u64, i64)>,
    /// This connection's part of [`Rules::unfinished_bytes`].
    charged: usize,
    items: Vec<Item>,
}

impl<'a> Intake<'a> {
    pub fn new(rules: &'a Rules, format: Format, origin: Origin) -> Intake<'a> {
        let (content, framing): (_, Arc<dyn Framing>) = match format {
            _ if format != Format::Text || rules.options.has_pattern() => (Content::Nothing, Arc::new(Undecided)),
            _ if rules.words_only => (Content::Lines(0), Arc::new(WordFraming)),
            _ => (Content::Lines(0), Arc::new(LineFraming)),
        };
        Intake {
            rules,
            format,
            transcoding: Transcoding::new(rules.encoding),
            content,
            head: (0, 0),
            folders: Vec::new(),
            cutter: Cutter::new(framing.clone(), origin, usize::MAX),
            framing,
            skip: Skip::Nothing,
            is_fresh: false,
            waiting: None,
            charged: 0,
            items: Vec::new(),
        }
    }

    /// What the calls so far have made.
    pub fn take(&mut self) -> Vec<Item> {
        std::mem::take(&mut self.items)
    }

    /// Where the next record starts.
    pub fn origin(&self) -> &Origin {
        self.cutter.unfinished().1
    }

    /// Whether a record has begun and not ended, so that [`Intake::tick`] may have something to do.
    pub fn is_waiting(&self) -> bool {
        !self.tail().is_empty()
    }

    /// Takes the next bytes.
    pub fn push(&mut self, block: Block) -> Result<()> {
        let block = self.transcoding.push(block, false);
        self.push_text(block)?;
        self.enforce_limit()
    }

    /// Gives the records that were held back in case more came at once.
    pub fn tick(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_fresh) { self.flush() } else { self.end_at_return() }
    }

    /// Gives up on a quote that has been open for too long, so that the rows behind it can go on.
    pub fn watch_quote(&mut self, now: i64, was_held_up: bool) -> Result<()> {
        let offset = self.origin().offset;
        let since = self.waiting.filter(|&(known, _)| known == offset && !was_held_up).map_or(now, |(_, since)| since);
        let is_due = now - since >= micros(QUOTE_PATIENCE);
        self.waiting = (self.is_waiting() && !is_due).then_some((offset, since));
        if !is_due || !matches!(self.format, Format::Csv | Format::Tsv) {
            return Ok(());
        }
        self.flush()?;
        // A header may be waiting for the next line with its quotes all closed.
        let is_open = self.is_decided() || memchr_iter(b'"', self.tail()).count() % 2 == 1;
        if is_open && offset == self.origin().offset {
            self.reject_first_line(format!("a quote was not closed within {} s", QUOTE_PATIENCE.as_secs()))?;
        }
        Ok(())
    }

    /// The input has ended, and with it the last record.
    pub fn close(&mut self) -> Result<()> {
        let block = self.transcoding.push(Block::copy_of(&[]), true);
        self.push_text(block)?;
        self.sniff(Head::Whole)?;
        let chunk = self.cutter.push(Block::copy_of(&[]), true)?;
        self.add(chunk)
    }

    /// The input was cut off, so an unfinished record is a bad row.
    pub fn break_off(&mut self, cause: &str) -> Result<()> {
        self.flush()?;
        if self.tail().ends_with(b"\n") {
            self.sniff(Head::Whole)?;
        }
        self.end_at_return()?;
        if self.tail().trim_ascii().is_empty() {
            return Ok(());
        }
        self.reject(self.tail().len(), format!("the record was cut off: {cause}"))
    }

    fn tail(&self) -> &[u8] {
        self.cutter.unfinished().0
    }

    fn is_decided(&self) -> bool {
        !matches!(self.content, Content::Nothing)
    }

    fn push_text(&mut self, mut block: Block) -> Result<()> {
        if self.skip != Skip::Nothing {
            block = self.skip_in(block.bytes());
        }
        let is_short = self.tail().len() < SHORT_HEAD_BYTES;
        self.is_fresh = true;
        let chunk = self.cutter.push(block, false)?;
        self.add(chunk)?;
        if is_short { self.sniff(Head::Live) } else { Ok(()) }
    }

    /// What is left of `bytes` after those to skip.
    fn skip_in(&mut self, bytes: &[u8]) -> Block {
        let (mut origin, mut skipped) = (self.origin().clone(), 0);
        if self.skip == Skip::Line {
            let end = memchr2(b'\n', b'\r', bytes);
            skipped = end.map_or(bytes.len(), |end| end + 1);
            origin.line += u64::from(end.is_some());
            self.skip = end.map_or(Skip::Line, |end| if bytes[end] == b'\r' { Skip::LineFeed } else { Skip::Nothing });
        }
        if self.skip == Skip::LineFeed && skipped < bytes.len() {
            skipped += usize::from(bytes[skipped] == b'\n');
            self.skip = Skip::Nothing;
        }
        origin.offset += skipped as u64;
        self.cutter = Cutter::new(self.framing.clone(), origin, usize::MAX);
        Block::copy_of(&bytes[skipped..])
    }

    fn flush(&mut self) -> Result<()> {
        let chunk = self.cutter.flush()?;
        self.add(chunk)?;
        self.sniff(Head::Live)
    }

    fn sniff(&mut self, extent: Head) -> Result<()> {
        if self.is_decided() || self.tail().trim_ascii().is_empty() {
            return Ok(());
        }
        let found = Layout::sniff(self.format, &self.origin().name, self.tail(), extent, &self.rules.options);
        if !matches!(found, Ok(None)) {
            self.head = (self.origin().offset, self.origin().offset + self.tail().len() as u64);
        }
        match found {
            Ok(None) => Ok(()),
            Ok(Some(layout)) => {
                let (start, layout) = (layout.body_start(), Arc::new(layout.for_stream().within(self.folders.clone())));
                self.add_front(start, Content::Header(layout.clone()))?;
                (self.content, self.framing) = (Content::Records(layout.clone()), layout);
                self.restart_at(start)
            }
            Err(error) => {
                (self.content, self.framing) = (Content::Unreadable(Arc::new(error)), Arc::new(LineFraming));
                self.restart_at(0)
            }
        }
    }

    /// Lets a last CR end its record, without waiting any longer for an LF.
    fn end_at_return(&mut self) -> Result<()> {
        let tail = self.tail();
        if tail.ends_with(b"\r") && self.framing.cut(&[tail, b"\n"].concat()) > tail.len() {
            let chunk = self.cutter.push(Block::copy_of(&[]), true)?;
            self.add(chunk)?;
            self.skip = Skip::LineFeed;
        }
        Ok(())
    }

    fn enforce_limit(&mut self) -> Result<()> {
        let Rules { max_record_bytes, max_unfinished_bytes, .. } = *self.rules;
        let is_crowded = self.charge() > max_unfinished_bytes;
        let limit = if is_crowded { CROWDED_RECORD_BYTES } else { max_record_bytes };
        if self.tail().len() > limit {
            self.flush()?;
        }
        if self.tail().len() <= limit {
            return Ok(());
        }
        let advice = if limit < MAX_STREAM_RECORD_BYTES { "; a larger --memory allows more" } else { "" };
        let reason = format!("the record is longer than the limit of {limit} bytes{advice}");
        // If it spans lines, a stray quote is the likely cause, and the later lines are rows of their own.
        if !self.reject_first_line(reason.clone())? || self.tail().len() > limit / 2 {
            let skip = match self.tail().last() {
                Some(b'\n') => Skip::Nothing,
                Some(b'\r') => Skip::LineFeed,
                _ => Skip::Line,
            };
            self.reject(EXCERPT_BYTES, format!("{reason}; this is its start"))?;
            self.restart_at(self.tail().len())?;
            self.skip = skip;
        }
        self.charge();
        Ok(())
    }

    /// Brings the count of all connections' unfinished bytes up to date, and gives it.
    fn charge(&mut self) -> usize {
        let length = self.tail().len();
        let change = length.wrapping_sub(std::mem::replace(&mut self.charged, length));
        self.rules.unfinished_bytes.fetch_add(change, Relaxed).wrapping_add(change)
    }

    /// Makes a bad row of the first line of the unfinished record, if that line has ended.
    fn reject_first_line(&mut self, reason: String) -> Result<bool> {
        let tail = self.tail();
        let Some(end) = memchr2(b'\n', b'\r', tail.strip_suffix(b"\r").unwrap_or(tail)) else { return Ok(false) };
        let next = end + 1 + usize::from(tail[end..].starts_with(b"\r\n"));
        self.reject(end, reason)?;
        self.restart_at(next)?;
        self.sniff(Head::Live).map(|()| true)
    }

    fn reject(&mut self, length: usize, reason: String) -> Result<()> {
        self.add_front(length.min(self.tail().len()), Content::Bad(reason))
    }

    /// Cuts the unfinished bytes anew, from `start` on.
    fn restart_at(&mut self, start: usize) -> Result<()> {
        let ((before, rest), mut origin) = (self.tail().split_at(start), self.origin().clone());
        origin.offset += start as u64;
        origin.line += count_line_ends(before);
        let block = Block::copy_of(rest);
        self.cutter = Cutter::new(self.framing.clone(), origin, usize::MAX);
        let chunk = self.cutter.push(block, false)?;
        self.add(chunk)
    }

    fn add_front(&mut self, length: usize, content: Content) -> Result<()> {
        self.add_as(
            Chunk { bytes: Buffer::from(&self.tail()[..length]), origin: self.origin().clone(), lines: 0 },
            content,
        )
    }

    fn add(&mut self, chunk: Option<Chunk>) -> Result<()> {
        match (chunk, &self.content) {
            (None, _) | (_, Content::Nothing) => Ok(()),
            (Some(chunk @ Chunk { lines, .. }), Content::Lines(_)) => self.add_as(chunk, Content::Lines(lines)),
            (Some(chunk), content) => self.add_as(chunk, content.clone()),
        }
    }

    fn add_as(&mut self, chunk: Chunk, content: Content) -> Result<()> {
        let packet = Packet::new(chunk.batch()?);
        self.items.push(Item {
            packet: Packet { origin: Some(chunk.origin), ..packet },
            note: Note { content, voice: None },
        });
        Ok(())
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        self.rules.unfinished_bytes.fetch_sub(self.charged, Relaxed);
    }
}
