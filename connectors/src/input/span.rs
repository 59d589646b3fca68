//! The range of a file that one task of a cluster reads.
//!
//! A task can't know whether a line end in the middle of a file lies within quotes, nor which line it ends. So it
//! assumes that records end there, and the task before it finds out if that was wrong. The spans are then measured.

use std::io;
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use memchr::memchr2;
use millrun_engine::{Context, Error, IoContext, Result};
use serde::{Deserialize, Serialize};

use super::cut::{Block, Cutter, Framing};
use super::entry::Entry;
use super::positioned::{Handle, append_at};

const SEARCH_BYTES: u64 = 16 << 10;
const MEASURE_BYTES: u64 = 256 << 10;

/// One end of a [`Span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Edge {
    /// At the first start of a line, or middle of a row group, from this offset on.
    Near(u64),
    /// At this offset, where a record starts.
    At(u64),
}

impl Edge {
    fn offset(self) -> u64 {
        let (Edge::Near(offset) | Edge::At(offset)) = self;
        offset
    }

    /// Where it is in a text whose records fill `body`, or `limit` if that comes first.
    fn find(self, file: &Handle, body: &Range<u64>, limit: u64) -> io::Result<u64> {
        let mut at = match self {
            Edge::Near(offset) if offset > body.start && offset < body.end => offset - 1,
            _ => return Ok(self.offset().max(body.start).min(limit)),
        };
        while at < limit {
            let mut bytes = Vec::new();
            // One more byte tells a CR from a CRLF.
            append_at(file, &mut bytes, at, (body.end - at).min(SEARCH_BYTES + 1) as usize)?;
            if let Some(end) = memchr2(b'\n', b'\r', &bytes[..bytes.len().min(SEARCH_BYTES as usize)]) {
                return Ok(limit.min(at + end as u64 + 1 + u64::from(bytes[end..].starts_with(b"\r\n"))));
            }
            at += SEARCH_BYTES;
        }
        Ok(limit)
    }
}

/// A range of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Span {
    pub start: Edge,
    pub end: Edge,
    /// The lines of records that come before it, once they are counted.
    pub lines_before: u64,
}

impl Span {
    pub fn nominal(&self) -> Range<u64> {
        self.start.offset()..self.end.offset()
    }

    /// Its bytes in a text whose records fill `body`.
    pub fn in_text(&self, file: &Handle, body: Range<u64>) -> io::Result<Range<u64>> {
        let nominal_end = self.end.offset().max(body.start);
        let limit = if matches!(self.start, Edge::Near(_)) { nominal_end } else { body.end };
        let start = self.start.find(file, &body, limit)?;
        // If no line starts in it, a long one is searched for its end by the task that reads it, not by all.
        if start == limit {
            return Ok(start..start);
        }
        Ok(start..self.end.find(file, &body, body.end)?.max(start))
    }

    /// Fails unless its `last` bytes, which start at a record, end with one.
    pub fn check_end(&self, entry: &Entry, framing: &dyn Framing, last: &[u8]) -> Result<()> {
        let is_guess = matches!(self.end, Edge::Near(end) if Some(end) < entry.size());
        match is_guess && framing.cut(last) < last.len() {
            true => Err(Error::Misfit(format!("{} was split within a record", entry.name))),
            false => Ok(()),
        }
    }

    /// Reads it, to find its last whole record.
    pub fn measure(&self, entry: &Entry, framing: Arc<dyn Framing>, body: Range<u64>, job: &Context) -> Result<Extent> {
        let file = entry.open()?;
        let range = self.in_text(&file, body).at(&entry.name)?;
        let file = file.expecting(iter::once(range.clone()));
        let mut cutter = Cutter::new(framing, entry.origin(range.start, 0), job.max_record_bytes());
        let too_long = Extent { start: range.start, end: None, lines: 0 };
        for offset in range.clone().step_by(MEASURE_BYTES as usize) {
            job.check_cancelled()?;
            let length = (range.end - offset).min(MEASURE_BYTES) as usize;
            let block = Block::fill(length, |buffer| append_at(&file, buffer, offset, length).at(&entry.name))?;
            if cutter.push(block, false).is_err() {
                return Ok(too_long);
            }
        }
        if cutter.flush().is_err() {
            return Ok(too_long);
        }
        let (_, next) = cutter.unfinished();
        Ok(Extent { start: range.start, end: Some(next.offset), lines: next.line })
    }
}

/// The whole records of a split, which are right if one does begin at its start.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    start: u64,
    /// `None` if one of them is too long to read.
    end: Option<u64>,
    lines: u64,
}

/// Starts each of the `spans` of one file where the records of the one before end, and forgets the extents that this
/// spoils. If it spoils none, the spans are made exact.
pub(super) fn align(spans: &mut [&mut Span], extents: &mut [Option<Extent>], size: u64) {
    let (mut end_before, mut is_settled) = (None, true);
    for (span, extent) in spans.iter_mut().zip(extents.iter_mut()) {
        let Some(Extent { start, end, .. }) = *extent else { return };
        if let Some(end_before) = end_before.filter(|&end_before| end_before != start) {
            (span.start, *extent, is_settled) = (Edge::At(end_before), None, false);
        }
        if end.is_none() && is_settled {
            break;
        }
        end_before = end;
    }
    if !is_settled {
        return;
    }
    let (mut next, mut lines_before, count) = (0, 0, spans.len());
    for (index, (span, extent)) in spans.iter_mut().zip(extents.iter().flatten()).enumerate() {
        // A span with too long a record takes the rest of the file, so that its task reports that.
        let end = extent.end.filter(|_| index + 1 < count && next < size).unwrap_or(size);
        **span = Span { start: Edge::At(next), end: Edge::At(end), lines_before };
        (next, lines_before) = (end, lines_before + extent.lines);
    }
}
