//! Knows a file by what it holds, since its name and even its inode change when it is rotated.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_64;

use crate::Codec;

/// The bytes at the start of a file, and those before the end of what was read, that a [`Mark`] has the hashes of.
pub(super) const WINDOW: usize = 4 << 10;

/// Enough for any window that zstd itself reads by default.
const PACKED_MEMORY: usize = 256 << 20;
const PACKED_BUFFER_BYTES: usize = 64 << 10;

/// A file's device, inode and time of birth. The last tells it from an earlier file whose inode it was given.
pub(super) type FileId = (u64, u64, u64);

pub(super) fn id_of(about: &Metadata) -> FileId {
    let born = about.created().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    (about.dev(), about.ino(), born.map_or(0, |born| born.as_nanos() as u64))
}

/// That of the folder that `path` is in.
pub(super) fn folder_id(path: &Path) -> FileId {
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    folder.metadata().map(|about| id_of(&about)).unwrap_or_default()
}

/// What changes when a file is written to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stamp {
    pub size: u64,
    /// In seconds and nanoseconds.
    pub modified: (i64, i64),
}

impl Stamp {
    pub fn of(about: &Metadata) -> Stamp {
        Stamp { size: about.len(), modified: (about.mtime(), about.mtime_nsec()) }
    }

    pub fn modified_micros(&self) -> i64 {
        self.modified.0.saturating_mul(1_000_000).saturating_add(self.modified.1 / 1000)
    }
}

/// The part of a file that has been seen, after unpacking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark {
    pub length: u64,
    pub head: u64,
    pub tail: u64,
}

impl Mark {
    /// The mark of the first [`WINDOW`] of the file at `path`.
    pub fn of_head(path: &Path) -> io::Result<Mark> {
        let mut mark = Mark::default();
        Bytes::open(path)?.read_marking(WINDOW, &mut Vec::new(), &mut mark).map(|()| mark)
    }

    /// The mark of all that the file at `path` holds now.
    pub fn of_whole(path: &Path) -> io::Result<Mark> {
        let (mut bytes, mut mark) = (Bytes::open(path)?, Mark::default());
        let end = if bytes.is_packed() { u64::MAX } else { bytes.file.metadata()?.len() };
        bytes.read_marking(WINDOW, &mut Vec::new(), &mut mark)?;
        bytes.skip_to(end)?;
        Ok(Mark { length: bytes.position, tail: xxh3_64(&bytes.recent), ..mark })
    }

    fn window(&self) -> usize {
        self.length.min(WINDOW as u64) as usize
    }

    /// Whether the first bytes of a file are like those that were read. Any are, if none were.
    pub fn begins(&self, head: &[u8]) -> bool {
        self.length == 0 || head.get(..self.window()).is_some_and(|head| xxh3_64(head) == self.head)
    }

    /// Whether `file`, which is not packed, still has what was read of it.
    pub fn is_in(&self, file: &File) -> io::Result<bool> {
        let mut window = [0; WINDOW];
        let window = &mut window[..self.window()];
        for (at, hash) in [(0, self.head), (self.length - window.len() as u64, self.tail)] {
            match file.read_exact_at(window, at) {
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => return Ok(false),
                outcome => outcome?,
            }
            if self.length > 0 && xxh3_64(window) != hash {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A file's bytes, unpacked, from some place on.
pub(super) struct Bytes {
    pub file: File,
    unpacked: Option<Box<dyn Read + Send>>,
    pub position: u64,
    /// The last [`WINDOW`] of bytes before that.
    recent: Vec<u8>,
    /// Whether a packed file stopped in the middle, as while it is being written.
    pub is_cut_off: bool,
}

impl Bytes {
    pub fn open(path: &Path) -> io::Result<Bytes> {
        let (file, codec) = (File::open(path)?, Codec::of_path(path));
        let packed = || file.try_clone().map(|file| BufReader::with_capacity(PACKED_BUFFER_BYTES, file));
        let unpacked = codec.map(|codec| codec.unpack(packed()?, PACKED_MEMORY)).transpose()?;
        Ok(Bytes { file, unpacked, position: 0, recent: Vec::new(), is_cut_off: false })
    }

    pub fn is_packed(&self) -> bool {
        self.unpacked.is_some()
    }

    /// Appends up to `most` bytes to `buffer`. Fewer mean that there are no more for now.
    pub fn read(&mut self, most: usize, buffer: &mut Vec<u8>) -> io::Result<()> {
        let start = buffer.len();
        buffer.reserve(most);
        match &mut self.unpacked {
            _ if most == 0 => {}
            None => drop(rustix::io::pread(&self.file, rustix::buffer::spare_capacity(buffer), self.position)?),
            Some(_) if self.is_cut_off => {}
            Some(unpacked) => match unpacked.take(most as u64).read_to_end(buffer) {
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => self.is_cut_off = true,
                outcome => drop(outcome?),
            },
        }
        buffer.truncate(start + most);
        let fresh = &buffer[start..];
        self.position += fresh.len() as u64;
        self.recent.extend_from_slice(&fresh[fresh.len().saturating_sub(WINDOW)..]);
        self.recent.drain(..self.recent.len().saturating_sub(WINDOW));
        Ok(())
    }

    /// The next bytes, up to `most`.
    pub fn take(&mut self, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(most, &mut bytes).map(|()| bytes)
    }

    /// Goes on to `position`, and says whether the file is that long.
    pub fn skip_to(&mut self, position: u64) -> io::Result<bool> {
        if !self.is_packed() {
            self.position = self.position.max(position.saturating_sub(WINDOW as u64));
        }
        let mut buffer = Vec::new();
        while self.position < position {
            buffer.clear();
            self.read((position - self.position).min(PACKED_BUFFER_BYTES as u64) as usize, &mut buffer)?;
            if buffer.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As [`Bytes::read`], and it moves `mark` along.
    pub fn read_marking(&mut self, most: usize, buffer: &mut Vec<u8>, mark: &mut Mark) -> io::Result<()> {
        let (start, head) = (buffer.len(), (self.position < WINDOW as u64).then(|| self.recent.clone()));
        self.read(most, buffer)?;
        if self.position > mark.length {
            let head =
                head.map(|head| Vec::from_iter(head.into_iter().chain(buffer[start..].iter().copied()).take(WINDOW)));
            let head = head.map_or(mark.head, |head| xxh3_64(&head));
            *mark = Mark { length: self.position, head, tail: xxh3_64(&self.recent) };
        }
        Ok(())
    }

    /// Whether the bytes before this place are those that `mark` ends with.
    pub fn ends_like(&self, mark: &Mark) -> bool {
        xxh3_64(&self.recent) == mark.tail
    }
}
