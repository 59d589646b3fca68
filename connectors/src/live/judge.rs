//! Sets a stream's bad rows aside, and counts all its rows.

use arrow::array::RecordBatch;
use millrun_engine::{Context, Counter, Packet, Result, counter, no_such_column};

use super::intake::Content;
use crate::input::origin_of;
use crate::records::{Decoder, Layout, Rejects};

/// One actor's way to the stream's bad rows.
pub(super) struct Judge {
    pub rejects: Rejects,
    /// The bad rows that the job's counters don't have yet.
    uncounted: Counter,
    bad_rows: Counter,
    input_rows: Counter,
}

impl Judge {
    pub fn new(rejects: &Rejects, context: &Context) -> Judge {
        let uncounted = Counter::default();
        let (bad_rows, input_rows) = (context.counter(counter::BAD_ROWS), context.counter(counter::INPUT_ROWS));
        Judge { rejects: rejects.clone().with_counter(uncounted.clone()), uncounted, bad_rows, input_rows }
    }

    /// Counts the rows set aside since the last call, and as many rows read as `read` makes of that number.
    pub fn count(&self, read: impl FnOnce(usize) -> usize) {
        let bad = self.uncounted.get() as usize;
        self.uncounted.set(0);
        self.bad_rows.add(bad);
        self.input_rows.add(read(bad));
    }

    /// The good rows of a chunk of a table.
    pub fn decode(&self, decoder: &mut Decoder, packet: &Packet) -> Result<RecordBatch> {
        let batch = decoder.decode(packet.bytes()?, origin_of(packet)?, &self.rejects);
        self.count(|bad| bad + batch.as_ref().map_or(0, RecordBatch::num_rows));
        batch
    }

    /// Sets `packet` aside if the reader already found that it can't be used.
    pub fn refuse_if_bad(&self, packet: &Packet, content: &Content) -> Result<()> {
        match content {
            Content::Unreadable(error) => self.refuse_lines(packet, &error.to_string()),
            Content::Bad(reason) => self.refuse(packet, |line, bytes| vec![(line, bytes, reason)]),
            _ => Ok(()),
        }
    }

    /// Sets aside each line of `packet` that is not blank.
    pub fn refuse_lines(&self, packet: &Packet, reason: &str) -> Result<()> {
        self.refuse(packet, |first, bytes| {
            let between_feeds = bytes.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
            let lines = (first..).zip(between_feeds.flat_map(|lines| lines.split(|&byte| byte == b'\r')));
            lines
                .filter(|(_, line)| !line.trim_ascii().is_empty())
                .map(|(number, line)| (number, line, reason))
                .collect()
        })
    }

    fn refuse<'r>(&self, packet: &Packet, rows: impl FnOnce(u64, &[u8]) -> Vec<(u64, &[u8], &'r str)>) -> Result<()> {
        let (origin, bytes) = (origin_of(packet)?, packet.bytes()?);
        let outcome = self.rejects.reject_all(origin, &rows(origin.line, &bytes));
        self.count(|bad| bad);
        outcome
    }
}

/// Fails if `layout` has a header, with none of the `expected` names.
///
/// A column that a header lacks is null. But a header that lacks them all is that of other data, or is no header.
pub(super) fn check_header(layout: &Layout, expected: &[String]) -> Result<()> {
    layout.check_has_header(expected.iter())?;
    match (layout.columns(), expected.first()) {
        (Some(header), Some(first)) if !expected.iter().any(|name| layout.may_have(name)) => {
            Err(no_such_column(first, header.iter().map(String::as_str)))
        }
        _ => Ok(()),
    }
}
