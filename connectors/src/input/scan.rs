//! Reads a file or pipe in a text format as chunks of whole records.

use std::io::{self, Read};
use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use millrun_engine::{Counter, IoContext, Result};
use parking_lot::{Condvar, Mutex};

use super::cut::{Block, Chunk, Cutter, Framing};
use super::entry::Entry;
use super::positioned::{Handle, append_at};
use super::source::{Piece, Reading, Split};

/// A turn comes within microseconds, unless the disk is slow or the lane ahead has lost its core.
const SPINS_BEFORE_SLEEP: usize = 1000;

/// The text before the first record.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Preamble {
    pub bytes: u64,
    pub lines: u64,
}

/// How one entry is cut.
pub(super) struct Scan {
    pub entry: Arc<Entry>,
    pub framing: Arc<dyn Framing>,
    pub preamble: Preamble,
    pub block_bytes: usize,
    pub max_record_bytes: usize,
    /// Whether a pipe will be read again.
    pub keep: bool,
    pub byte_counter: Counter,
    pub line_counter: Counter,
}

impl Scan {
    pub fn start(self) -> Result<Reading> {
        let entry = self.entry.clone();
        let Some(size) = entry.size() else { return Ok(Reading::Thread(self.in_sequence())) };
        if size <= self.block_bytes as u64 && entry.span.is_none() {
            return Ok(Reading::Lanes(Box::new(iter::once(self.in_sequence()))));
        }
        if entry.codec.is_some() {
            return Ok(Reading::Thread(self.in_sequence()));
        }
        let file = entry.open()?;
        match entry.utf8_start(&file)? {
            Some(start) => self.in_parallel(file, start, size),
            None => Ok(Reading::Thread(self.in_sequence())),
        }
    }

    fn cutter(&self, start: u64) -> Cutter {
        let lines_before = self.preamble.lines + self.entry.span.map_or(0, |span| span.lines_before);
        let origin = self.entry.origin(start, 1 + lines_before);
        Cutter::new(self.framing.clone(), origin, self.max_record_bytes)
    }

    fn piece(&self, chunk: Chunk) -> Result<Piece> {
        self.line_counter.add(chunk.lines as usize);
        Ok((chunk.batch()?, chunk.origin))
    }

    fn in_sequence(self) -> Split {
        let mut stream = None;
        Box::new(iter::from_fn(move || {
            let stream = match &mut stream {
                Some(stream) => stream,
                None => match Stream::open(&self) {
                    Ok(opened) => stream.insert(opened),
                    Err(error) => return Some(Err(error)),
                },
            };
            Some(stream.next_chunk(&self.entry).transpose()?.and_then(|chunk| self.piece(chunk)))
        }))
    }

    fn in_parallel(self, file: Arc<Handle>, text_offset: u64, size: u64) -> Result<Reading> {
        let (body, span, step) = (text_offset + self.preamble.bytes..size, self.entry.span, self.block_bytes);
        if span.is_none_or(|span| span.nominal().start == 0) {
            self.byte_counter.add(body.start as usize);
        }
        let Range { start, end: size } =
            span.map_or(Ok(body.clone()), |span| span.in_text(&file, body)).at(&self.entry.name)?;
        let cutter = Mutex::new(Some(self.cutter(start)));
        let file = file.expecting(iter::once(start..size));
        let shared =
            Arc::new(SharedFile { scan: self, file, size, cutter, turn: start.into(), turned: Condvar::new() });
        Ok(Reading::Lanes(Box::new((start..size).step_by(step).map(move |offset| {
            let shared = shared.clone();
            Box::new(iter::once_with(move || shared.read(offset).transpose()).flatten()) as Split
        }))))
    }
}

/// An input that is read from front to back.
struct Stream {
    /// Gone once it has ended.
    reader: Option<Box<dyn Read + Send>>,
    buffer: Vec<u8>,
    cutter: Cutter,
}

impl Stream {
    fn open(scan: &Scan) -> Result<Stream> {
        let entry = &scan.entry;
        let (mut reader, offset) = entry.text(scan.byte_counter.clone(), scan.keep)?;
        let mut preamble = reader.by_ref().take(scan.preamble.bytes);
        io::copy(&mut preamble, &mut io::sink()).map_err(|cause| entry.read_error(cause))?;
        let buffer = vec![0; entry.buffer_bytes(scan.block_bytes)];
        Ok(Stream { reader: Some(reader), buffer, cutter: scan.cutter(offset + scan.preamble.bytes) })
    }

    fn next_chunk(&mut self, entry: &Entry) -> Result<Option<Chunk>> {
        while let Some(reader) = &mut self.reader {
            let (mut filled, mut last) = (0, false);
            while filled < self.buffer.len() && !last {
                let count = reader.read(&mut self.buffer[filled..]).map_err(|cause| entry.read_error(cause))?;
                (filled, last) = (filled + count, count == 0);
                // What has arrived on a pipe goes on at once.
                if entry.size().is_none() {
                    break;
                }
            }
            if last {
                self.reader = None;
            }
            if let Some(chunk) = self.cutter.push(Block::copy_of(&self.buffer[..filled]), last)? {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }
}

/// A file whose blocks the lanes read at the same time, and cut in turn.
struct SharedFile {
    scan: Scan,
    file: Arc<Handle>,
    /// Where reading ends.
    size: u64,
    /// Gone once a block has failed.
    cutter: Mutex<Option<Cutter>>,
    /// The offset of the block to cut next. It changes only under the lock.
    turn: AtomicU64,
    turned: Condvar,
}

impl SharedFile {
    fn read(&self, offset: u64) -> Result<Option<Piece>> {
        let length = (self.size - offset).min(self.scan.block_bytes as u64) as usize;
        let block =
            Block::fill(length, |buffer| append_at(&self.file, buffer, offset, length).at(&self.scan.entry.name));
        self.scan.byte_counter.add(length);
        self.cut_in_turn(block, offset, offset + length as u64)?.map(|chunk| self.scan.piece(chunk)).transpose()
    }

    /// The wait is short, since the lanes with earlier blocks are between their own read and cut.
    fn cut_in_turn(&self, block: Result<Block>, offset: u64, end: u64) -> Result<Option<Chunk>> {
        let must_wait = || self.turn.load(Ordering::Relaxed) != offset;
        (0..SPINS_BEFORE_SLEEP).take_while(|_| must_wait()).for_each(|_| std::hint::spin_loop());
        let mut slot = self.cutter.lock();
        self.turned.wait_while(&mut slot, |_| must_wait());
        // The turn moves on before anything can fail, and the cutter comes back only after success.
        self.turn.store(end, Ordering::Relaxed);
        self.turned.notify_all();
        let Some(mut cutter) = slot.take() else { return Ok(None) };
        let chunk = cutter.push(block?, end == self.size)?;
        if let (true, Some(span), Some(last)) = (end == self.size, self.scan.entry.span, &chunk) {
            span.check_end(&self.scan.entry, &*self.scan.framing, &last.bytes)?;
        }
        *slot = Some(cutter);
        Ok(chunk)
    }
}
