//! Cuts input files into the splits of map tasks, and reads their records.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use memchr::{memchr2, memmem};
use millrun_connectors::{Block, Chunk, Codec, Cutter, Framing, LineFraming};
use millrun_engine::{Context, Error, IoContext, Origin, Result};
use millrun_operators::process::CHUNK_BYTES;

use super::listing::InputFile;
use super::text::Cut;

/// By default the size of a split follows from that of the input alone, so that every machine gives the same parts.
const USUAL_TASKS: u64 = 64;
const MIN_USUAL_BYTES: u64 = 8 << 20;
const BLOCK_BYTES: u64 = 128 << 20;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// The input of one map task.
pub struct Split {
    pub file: Arc<InputFile>,
    pub start: u64,
    pub length: u64,
    /// Whether it starts and ends with a line. If not, it has the lines that start within it or right at its end.
    is_exact: bool,
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}+{}", self.file.path.display(), self.start, self.length)
    }
}

/// Splits of `least` bytes or more: about `maps` of them, if that is given. A packed file is one split.
pub fn by_size(files: &[Arc<InputFile>], maps: Option<u64>, least: u64) -> Vec<Split> {
    let total: u64 = files.iter().map(|file| file.size).sum();
    let mut splits = Vec::new();
    for file in files {
        let size = match maps {
            _ if Codec::of_path(&file.path).is_some() => file.size,
            Some(0 | 1) => file.size,
            Some(maps) => (total / maps).min(BLOCK_BYTES),
            None => {
                let count = file.size.div_ceil((total / USUAL_TASKS).clamp(MIN_USUAL_BYTES, BLOCK_BYTES));
                file.size.div_ceil(count.max(1))
            }
        };
        let (size, mut start) = (size.max(least).max(1), 0);
        // As in Hadoop, the last split may be a tenth larger.
        while file.size - start > size.saturating_add(size / 10) {
            splits.push(Split { file: file.clone(), start, length: size, is_exact: false });
            start += size;
        }
        splits.push(Split { file: file.clone(), start, length: file.size - start, is_exact: start == 0 });
    }
    splits
}

/// Splits of this many `lines` each.
pub fn by_lines(files: &[Arc<InputFile>], lines: u64) -> Result<Vec<Split>> {
    let mut splits = Vec::new();
    for file in files {
        let name = file.path.display();
        if Codec::of_path(&file.path).is_some() {
            return Err(Error::Usage(format!("{name}: NLineInputFormat can't split a compressed file")));
        }
        let (mut reader, mut start) = (BufReader::new(File::open(&file.path).at(&name)?), 0);
        loop {
            let mut length = 0;
            for _ in 0..if lines == 0 { u64::MAX } else { lines } {
                match skip_line(&mut reader).at(&name)? {
                    0 => break,
                    skipped => length += skipped,
                }
            }
            if length == 0 {
                break;
            }
            splits.push(Split { file: file.clone(), start, length, is_exact: true });
            start += length;
        }
    }
    Ok(splits)
}

/// Reads past the next LF, CRLF or CR, and says how far that was.
fn skip_line(reader: &mut impl BufRead) -> io::Result<u64> {
    let mut skipped = 0;
    loop {
        let bytes = reader.fill_buf()?;
        let end = memchr2(b'\n', b'\r', bytes).map(|at| (at + 1, bytes[at]));
        let length = end.map_or(bytes.len(), |(length, _)| length);
        reader.consume(length);
        skipped += length as u64;
        if matches!(end, Some((_, b'\r'))) && reader.fill_buf()?.starts_with(b"\n") {
            reader.consume(1);
            skipped += 1;
        }
        if end.is_some() || length == 0 {
            return Ok(skipped);
        }
    }
}

/// What the key of an input record is.
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// Its byte offset.
    Offsets,
    /// What comes before the first such byte.
    Before(u8),
}

/// How a file is cut into keys and values.
pub struct Records {
    pub keys: Keys,
    /// What ends a record, in place of LF, CRLF and CR.
    pub delimiter: Option<Arc<[u8]>>,
}

impl Records {
    /// How to take apart a key and a value that were joined by [`Records::identity_separator`].
    pub fn identity_cut(&self) -> Cut {
        Cut::After { separator: vec![self.identity_separator()], fields: 1 }
    }

    /// A byte that is in no key.
    pub fn identity_separator(&self) -> u8 {
        if let Keys::Before(separator) = self.keys { separator } else { b'\t' }
    }

    /// Gives `take` the key and the value of each record of `chunk`.
    pub fn each(&self, chunk: &Chunk, mut take: impl FnMut(&[u8], &[u8])) {
        let (bytes, mut start, mut digits) = (chunk.bytes.as_slice(), 0, itoa::Buffer::new());
        let (finder, cut) = (self.delimiter.as_deref().map(memmem::Finder::new), self.identity_cut());
        while start < bytes.len() {
            let rest = &bytes[start..];
            let end = match &finder {
                Some(finder) => finder.find(rest).map(|at| (at, finder.needle().len())),
                None => memchr2(b'\n', b'\r', rest).map(|at| (at, 1 + usize::from(rest[at..].starts_with(b"\r\n")))),
            };
            let (length, terminator) = end.unwrap_or((rest.len(), 0));
            let offset = chunk.origin.offset + start as u64;
            let record = &rest[..length];
            let record = record.strip_prefix(BYTE_ORDER_MARK).filter(|_| offset == 0).unwrap_or(record);
            start += length + terminator;
            match self.keys {
                // A file of nothing but a byte-order mark has no record.
                _ if record.is_empty() && terminator == 0 => {}
                Keys::Offsets => take(digits.format(offset).as_bytes(), record),
                Keys::Before(_) => {
                    let (key, value) = cut.apply(record);
                    take(key, value);
                }
            }
        }
    }

    /// Whether `chunk` is just its values, each followed by LF.
    pub fn are_plain_lines(&self, chunk: &Chunk) -> bool {
        let is_text = self.keys == Keys::Offsets && self.delimiter.is_none();
        let bytes = chunk.bytes.as_slice();
        is_text
            && bytes.ends_with(b"\n")
            && !bytes.starts_with(BYTE_ORDER_MARK)
            && memchr::memchr(b'\r', bytes).is_none()
    }

    /// Starts to read `split`, within one lane's part of the job's memory.
    pub fn open(&self, split: &Split, job: &Context) -> Result<Reader> {
        let (limit, memory) = (job.max_record_bytes(), job.memory() / job.lanes());
        let path = &split.file.path;
        let (codec, mut file) = (Codec::of_path(path), BufReader::new(File::open(path).at(path.display())?));
        if file.get_ref().metadata().at(path.display())?.len() < split.file.size {
            return Err(Error::Data(format!("{} has shrunk since the job began", path.display())));
        }
        let mut line_start = |position: u64, is_exact: bool| {
            file.seek(SeekFrom::Start(position))?;
            Ok(position + if is_exact { 0 } else { skip_line(&mut file)? })
        };
        let end = line_start(split.start + split.length, split.is_exact).at(path.display())?;
        let start = line_start(split.start, split.is_exact || split.start == 0).at(path.display())?;
        let bytes = match codec {
            Some(codec) if split.file.size > 0 => codec.unpack(file, memory).at(path.display())?,
            _ => Box::new(file.take(end.saturating_sub(start))),
        };
        let framing: Arc<dyn Framing> = match &self.delimiter {
            Some(delimiter) => Arc::new(Delimited(delimiter.clone())),
            None => Arc::new(LineFraming),
        };
        let name: Arc<str> = if start == 0 { path.to_string_lossy().into() } else { split.to_string().into() };
        let cutter = Cutter::new(framing, Origin { name: name.clone(), input: 0, offset: start, line: 1 }, limit);
        Ok(Reader { bytes: Some(bytes), buffer: Vec::with_capacity(CHUNK_BYTES), cutter, name, codec })
    }
}

struct Delimited(Arc<[u8]>);

impl Framing for Delimited {
    fn cut(&self, bytes: &[u8]) -> usize {
        memmem::find_iter(bytes, &*self.0).last().map_or(0, |at| at + self.0.len())
    }
}

/// The chunks of whole records in one split.
pub struct Reader {
    bytes: Option<Box<dyn Read + Send>>,
    buffer: Vec<u8>,
    cutter: Cutter,
    name: Arc<str>,
    codec: Option<Codec>,
}

impl Reader {
    pub fn next(&mut self) -> Result<Option<Chunk>> {
        while let Some(bytes) = &mut self.bytes {
            self.buffer.clear();
            let read = bytes.take(CHUNK_BYTES as u64).read_to_end(&mut self.buffer);
            if read.map_err(|cause| Codec::read_error(self.codec, &self.name, cause))? < CHUNK_BYTES {
                self.bytes = None;
            }
            if let Some(chunk) = self.cutter.push(Block::copy_of(&self.buffer), self.bytes.is_none())? {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }
}
