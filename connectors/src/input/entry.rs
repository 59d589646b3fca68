//! One file or pipe of a job, and how its bytes are reached.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::PathBuf;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8};
use millrun_engine::{Context, Counter, Error, IoContext, Origin, Result};

use super::folders::Folders;
use super::listing::{Found, STDIN};
use super::pipe::Pipe;
use super::positioned::{Handle, read_at};
use super::span::Span;
use super::transcode::to_utf8;
use crate::s3::{self, Download};
use crate::{Codec, Format};

const PACKED_BUFFER_BYTES: u64 = 64 << 10;

/// The least buffer for a small file, whose size may be wrong, as in `/proc`.
const SMALL_BUFFER_BYTES: u64 = 4 << 10;

/// Where an entry's bytes are.
pub(super) enum Store {
    File { size: u64 },
    Object(Box<Download>),
    Pipe(Arc<Pipe>),
}

/// One file or pipe.
pub(crate) struct Entry {
    /// Its place among the job's inputs.
    pub index: usize,
    pub name: Arc<str>,
    pub path: PathBuf,
    pub(super) folders: Folders,
    pub(super) store: Store,
    pub format: Format,
    pub codec: Option<Codec>,
    pub encoding: &'static Encoding,
    /// What a task of a cluster reads, if not all of it.
    pub(super) span: Option<Span>,
    /// The job's memory limit.
    pub(super) memory: usize,
}

impl Entry {
    pub(super) fn new(
        index: usize,
        found: Found,
        format: Format,
        encoding: &'static Encoding,
        context: &Context,
    ) -> Entry {
        let Found { path, size, object } = found;
        let name = if path.as_os_str() == STDIN { "standard input".into() } else { path.to_string_lossy().into() };
        let store = match (object, size) {
            (Some(object), _) => Store::Object(Box::new(Download::new(object, context))),
            (None, Some(size)) => Store::File { size },
            (None, None) => Store::Pipe(Pipe::new(path.clone(), context)),
        };
        Entry {
            index,
            name,
            codec: Codec::of_path(&path),
            folders: Folders::of(&path),
            path,
            store,
            format,
            encoding,
            span: None,
            memory: context.memory(),
        }
    }

    /// Its size on disk, unless it is a pipe.
    pub fn size(&self) -> Option<u64> {
        match &self.store {
            Store::File { size } => Some(*size),
            Store::Object(download) => Some(download.size()),
            Store::Pipe(_) => None,
        }
    }

    /// The version that was listed, if it is in S3.
    pub(super) fn object(&self) -> Option<&s3::Object> {
        if let Store::Object(download) = &self.store { Some(download.object()) } else { None }
    }

    /// Opens what is not a pipe, to read by position.
    pub(super) fn open(&self) -> Result<Arc<Handle>> {
        Ok(Arc::new(match &self.store {
            Store::Object(download) => Handle::Object(download.of_ranges(Vec::new()).into()),
            _ => Handle::File(File::open(&self.path).at(&self.name)?),
        }))
    }

    /// The offset in its open `file` after any byte-order mark, if the text is in UTF-8.
    pub(super) fn utf8_start(&self, file: &Handle) -> Result<Option<u64>> {
        let mut head = [0; 3];
        read_at(file, &mut head, 0).at(&self.name)?;
        let (encoding, mark) = Encoding::for_bom(&head).unwrap_or((self.encoding, 0));
        Ok((encoding == UTF_8).then_some(mark as u64))
    }

    /// A size of up to `most` for a buffer to read it through, so that a small file takes a small one.
    pub fn buffer_bytes(&self, most: usize) -> usize {
        let growth = if self.codec.is_some() { 8 } else { 1 };
        let expected = self.size().unwrap_or(u64::MAX).saturating_mul(growth).saturating_add(SMALL_BUFFER_BYTES);
        expected.min(most as u64) as usize
    }

    /// A place in it.
    pub fn origin(&self, offset: u64, line: u64) -> Origin {
        Origin { name: self.name.clone(), input: self.index, offset, line }
    }

    /// Its bytes, unpacked. `counter` counts them as they are stored, and a pipe can `keep` them for another reader.
    pub fn bytes(&self, counter: Counter, keep: bool) -> Result<Box<dyn Read + Send>> {
        let reader: Box<dyn Read + Send> = match &self.store {
            Store::File { .. } => Box::new(File::open(&self.path).at(&self.name)?),
            Store::Object(download) => Box::new(download.reader()),
            Store::Pipe(pipe) => Box::new(pipe.reader(keep)),
        };
        let reader = Counted { reader, counter };
        let Some(codec) = self.codec else { return Ok(Box::new(reader)) };
        let capacity = self.size().unwrap_or(u64::MAX).clamp(1, PACKED_BUFFER_BYTES);
        codec.unpack(BufReader::with_capacity(capacity as usize, reader), self.memory).at(&self.name)
    }

    /// As [`Entry::bytes`], in UTF-8, with the offset at which the text starts.
    pub fn text(&self, counter: Counter, keep: bool) -> Result<(Box<dyn Read + Send>, u64)> {
        to_utf8(self.bytes(counter, keep)?, self.encoding).map_err(|cause| self.read_error(cause))
    }

    /// The error for a failed read from [`Entry::bytes`] or [`Entry::text`].
    pub fn read_error(&self, cause: io::Error) -> Error {
        Codec::read_error(self.codec.filter(|_| !s3::is_failure(&cause)), &self.name, cause)
    }
}

struct Counted {
    reader: Box<dyn Read + Send>,
    counter: Counter,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.reader.read(buffer) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                result => return result.inspect(|&count| self.counter.add(count)),
            }
        }
    }
}
