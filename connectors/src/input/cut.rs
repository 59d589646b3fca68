//! Cuts any stream of bytes into chunks that end where records end. It does no I/O.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use memchr::{memchr, memchr_iter, memrchr2};
use millrun_engine::{Error, Origin, Packet, Result, vectorized};

/// The room in front of a block for the unfinished record of the block before it.
pub(super) const HEADROOM: usize = 2 << 10;

/// A line of this length may be cut between words.
const LONG_LINE: usize = 32 << 10;

/// An unfinished record of this length is no longer searched for its end after every block, which would be quadratic.
const LONG_RECORD: usize = 1 << 20;

/// Where the records of a format end.
pub trait Framing: Send + Sync {
    /// The length of the whole records at the front of `bytes`, which start at a record and may go on.
    ///
    /// It must not fall between the CR and the LF of one line end.
    fn cut(&self, bytes: &[u8]) -> usize;

    /// Says what is wrong if an input can't end with `last`, which is all that follows the last cut.
    fn check_end(&self, _last: &[u8]) -> Result<(), &'static str> {
        Ok(())
    }

    /// What a user can do about a record that is too long.
    fn advice(&self) -> &'static str {
        "a larger --memory allows more"
    }
}

/// Records that end at LF, CRLF or CR.
#[derive(Clone, Copy, Debug)]
pub struct LineFraming;

impl Framing for LineFraming {
    fn cut(&self, bytes: &[u8]) -> usize {
        memrchr2(b'\n', b'\r', without_last_cr(bytes)).map_or(0, |end| end + 1)
    }
}

/// As [`LineFraming`], but a long line is cut between its words.
#[derive(Clone, Copy, Debug)]
pub struct WordFraming;

impl Framing for WordFraming {
    fn cut(&self, bytes: &[u8]) -> usize {
        match LineFraming.cut(bytes) {
            0 if bytes.len() >= LONG_LINE => {
                let is_space = |byte: &u8| matches!(byte, b' ' | b'\t' | 0x0b | 0x0c);
                bytes.iter().rposition(is_space).map_or(0, |space| space + 1)
            }
            end => end,
        }
    }
}

/// A CR at the very end may be half of a CRLF.
fn without_last_cr(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(b"\r").unwrap_or(bytes)
}

/// The number of LF, CRLF and CR line ends in `bytes`.
pub(crate) fn count_line_ends(bytes: &[u8]) -> u64 {
    let (feeds, has_returns) = count_feeds(bytes);
    let Some(first_return) = has_returns.then(|| memchr(b'\r', bytes)).flatten() else { return feeds };
    let rest = &bytes[first_return..];
    // Sums that fit a byte let the compiler use whole vectors.
    let lone_returns = rest.chunks(128).zip(rest[1..].chunks(128)).map(|(these, next)| {
        u64::from(these.iter().zip(next).map(|(&this, &next)| u8::from((this == b'\r') & (next != b'\n'))).sum::<u8>())
    });
    feeds + lone_returns.sum::<u64>() + u64::from(rest.ends_with(b"\r"))
}

/// The number of LFs in `bytes`, and whether there is a CR, by one pass.
fn count_feeds(bytes: &[u8]) -> (u64, bool) {
    const LANES: usize = 64;
    let (blocks, rest) = bytes.as_chunks::<LANES>();
    let (mut feeds, mut has_returns) = (memchr_iter(b'\n', rest).count() as u64, rest.contains(&b'\r'));
    for blocks in blocks.chunks(u8::MAX.into()) {
        let (counts, returns) = vectorized(|| {
            let (mut counts, mut returns) = ([0_u8; LANES], [0_u8; LANES]);
            for block in blocks {
                counts = std::array::from_fn(|lane| counts[lane].wrapping_add(u8::from(block[lane] == b'\n')));
                returns = std::array::from_fn(|lane| returns[lane] | u8::from(block[lane] == b'\r').wrapping_neg());
            }
            (counts, returns)
        });
        feeds += counts.iter().map(|&count| u64::from(count)).sum::<u64>();
        has_returns |= returns != [0; LANES];
    }
    (feeds, has_returns)
}

/// The next bytes of an input, cut anywhere.
#[derive(Debug)]
pub struct Block {
    /// [`HEADROOM`], then the bytes.
    buffer: Vec<u8>,
    line_ends: u64,
}

impl Block {
    /// The block that `fill` appends, of at most `size` bytes.
    pub(super) fn fill(size: usize, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Block> {
        let mut block = Block::empty(size);
        block.refill(fill).map(|()| block)
    }

    /// A copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Block {
        let mut buffer = Block::room_for(bytes.len());
        buffer.extend_from_slice(bytes);
        Block { buffer, line_ends: count_line_ends(bytes) }
    }

    /// An empty block with room for `size` bytes.
    pub(crate) fn empty(size: usize) -> Block {
        Block { buffer: Block::room_for(size), line_ends: 0 }
    }

    /// Replaces its bytes by those that `fill` appends.
    pub(crate) fn refill<T>(&mut self, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        self.buffer.truncate(HEADROOM);
        let outcome = fill(&mut self.buffer);
        self.line_ends = count_line_ends(self.bytes());
        outcome
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[HEADROOM..]
    }

    fn room_for(size: usize) -> Vec<u8> {
        let mut buffer = Vec::with_capacity(HEADROOM + size);
        buffer.resize(HEADROOM, 0);
        buffer
    }
}

/// Whole records, not yet decoded.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// Their bytes.
    pub bytes: Buffer,
    /// Where they start.
    pub origin: Origin,
    /// The number of lines that end in them. The end of the input ends a line too.
    pub lines: u64,
}

impl Chunk {
    /// The bytes as a batch for [`Packet::bytes`], which knows what memory they pin.
    pub fn batch(&self) -> Result<RecordBatch> {
        Packet::batch_of_buffer(self.bytes.clone())
    }
}

/// Turns the blocks of one input, given in order, into chunks.
pub struct Cutter {
    framing: Arc<dyn Framing>,
    max_record_bytes: usize,
    /// The unfinished record, and where it starts.
    tail: Vec<u8>,
    tail_line_ends: u64,
    origin: Origin,
    /// The length at which a long tail is next searched.
    search_at: usize,
    line_is_open: bool,
}

impl Cutter {
    /// A cutter for bytes that start with a record, at `origin`.
    pub fn new(framing: Arc<dyn Framing>, origin: Origin, max_record_bytes: usize) -> Cutter {
        let tail = Vec::new();
        Cutter { framing, max_record_bytes, tail, tail_line_ends: 0, origin, search_at: 0, line_is_open: false }
    }

    /// Takes the next block, and gives the records that it completes. The `last` block ends the last record.
    pub fn push(&mut self, block: Block, last: bool) -> Result<Option<Chunk>> {
        let Block { mut buffer, line_ends } = block;
        let fresh = &buffer[HEADROOM..];
        self.tail_line_ends += line_ends - u64::from(self.tail.ends_with(b"\r") && fresh.starts_with(b"\n"));
        self.line_is_open = fresh.last().map_or(self.line_is_open, |byte| !matches!(byte, b'\n' | b'\r'));
        let Some(start) = HEADROOM.checked_sub(self.tail.len()) else {
            self.tail.extend_from_slice(fresh);
            return if last || self.tail.len() >= self.search_at { self.cut_tail(last) } else { Ok(None) };
        };
        buffer[start..HEADROOM].copy_from_slice(&self.tail);
        self.tail.clear();
        self.cut(buffer, start, last)
    }

    /// Gives any whole records that were held back behind a very long one. A live input calls this when it is idle.
    pub fn flush(&mut self) -> Result<Option<Chunk>> {
        self.cut_tail(false)
    }

    /// The record that has begun and not ended, and where it starts.
    pub fn unfinished(&self) -> (&[u8], &Origin) {
        (&self.tail, &self.origin)
    }

    fn cut_tail(&mut self, last: bool) -> Result<Option<Chunk>> {
        let buffer = std::mem::take(&mut self.tail);
        self.cut(buffer, 0, last)
    }

    fn cut(&mut self, buffer: Vec<u8>, start: usize, last: bool) -> Result<Option<Chunk>> {
        let bytes = &buffer[start..];
        if last {
            self.framing.check_end(bytes).map_err(|cause| Error::Data(format!("{}: {cause}", self.origin.name)))?;
        }
        let length = if last { bytes.len() } else { self.framing.cut(bytes) };
        let ends_open_line = last && std::mem::take(&mut self.line_is_open);
        if length == 0 && !ends_open_line {
            if bytes.len() > self.max_record_bytes {
                return Err(self.too_long());
            }
            let later = if bytes.len() < LONG_RECORD { 0 } else { bytes.len() + bytes.len() / 4 };
            self.search_at = later.min(self.max_record_bytes.saturating_add(1));
            if start == 0 {
                self.tail = buffer;
            } else {
                self.tail.extend_from_slice(bytes);
            }
            return Ok(None);
        }
        self.search_at = 0;
        self.tail.extend_from_slice(&bytes[length..]);
        let left = count_line_ends(&self.tail);
        let lines = std::mem::replace(&mut self.tail_line_ends, left) - left + u64::from(ends_open_line);
        let origin = self.origin.clone();
        self.origin.offset += length as u64;
        self.origin.line += lines;
        Ok(Some(Chunk { bytes: Buffer::from_vec(buffer).slice_with_length(start, length), origin, lines }))
    }

    fn too_long(&self) -> Error {
        let (Origin { name, line, .. }, limit) = (&self.origin, self.max_record_bytes);
        let advice = self.framing.advice();
        Error::Data(format!("{name}, line {line}: a record is longer than the limit of {limit} bytes; {advice}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cutter(framing: impl Framing + 'static, limit: usize) -> Cutter {
        Cutter::new(Arc::new(framing), Origin { name: "a.txt".into(), input: 0, offset: 0, line: 1 }, limit)
    }

    fn cut_all(mut cutter: Cutter, text: &[u8], size: usize) -> Result<Vec<Chunk>> {
        let blocks = text.chunks(size).map(|bytes| (bytes, false)).chain([(&b""[..], true)]);
        blocks.filter_map(|(bytes, last)| cutter.push(Block::copy_of(bytes), last).transpose()).collect()
    }

    fn plain_count(bytes: &[u8]) -> u64 {
        String::from_utf8_lossy(bytes).replace("\r\n", "\n").matches(['\n', '\r']).count() as u64
    }

    #[test]
    fn chunks_are_whole_lines_with_their_offsets_and_numbers() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let pieces = ["a", "\n", "\r", "\r\n", " ", &"x".repeat(random.usize(..2 * HEADROOM))];
            let text: String = (0..random.usize(..30)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let size = [1, 2, 7, 1000, 5000][random.usize(..5)].max(text.len() / 200);
            let mut offset = 0;
            for chunk in cut_all(cutter(LineFraming, usize::MAX), text.as_bytes(), size).unwrap() {
                let (before, after) = text.as_bytes().split_at(offset);
                assert!(after.starts_with(&chunk.bytes));
                assert!(matches!((before.last(), after[0]), (None | Some(b'\n'), _) | (Some(b'\r'), 0..=9 | 11..)));
                assert_eq!((chunk.origin.offset, chunk.origin.line), (offset as u64, plain_count(before) + 1));
                offset += chunk.bytes.len();
            }
            assert_eq!(offset, text.len());
        }
    }

    #[test]
    fn a_long_line_is_cut_between_words_and_counts_once() {
        let text = "to be ".repeat(LONG_LINE);
        let chunks = cut_all(cutter(WordFraming, 2 * LONG_LINE), text.as_bytes(), LONG_LINE).unwrap();
        assert!(chunks.len() > 4 && chunks.iter().all(|chunk| chunk.bytes.last().is_none_or(|&byte| byte == b' ')));
        assert_eq!(chunks.iter().map(|chunk| chunk.lines).sum::<u64>(), 1);
    }

    #[test]
    fn a_long_record_is_whole_or_refused_by_name() {
        let text = format!("a\n{}\nb\n", "x".repeat(3 * LONG_RECORD));
        let chunks = cut_all(cutter(LineFraming, 4 * LONG_RECORD), text.as_bytes(), 1 << 16).unwrap();
        assert_eq!(chunks.iter().map(|chunk| chunk.lines).collect::<Vec<_>>(), [1, 2]);
        let error = cut_all(cutter(LineFraming, 2 * LONG_RECORD), text.as_bytes(), 1 << 16).unwrap_err().to_string();
        assert!(error.contains("a.txt, line 2") && error.contains("--memory"), "{error}");
    }
}
