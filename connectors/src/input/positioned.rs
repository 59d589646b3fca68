//! Reads that name their position, so that many lanes can share one open file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use crate::s3::Download;

/// An input that is open for reading by position.
pub(super) enum Handle {
    File(File),
    Object(Box<Download>),
}

impl Handle {
    pub fn size(&self) -> io::Result<u64> {
        match self {
            Handle::File(file) => Ok(file.metadata()?.len()),
            Handle::Object(download) => Ok(download.size()),
        }
    }

    /// A handle through which each of `ranges` is about to be read from front to back. An object fetches them ahead.
    pub fn expecting(self: &Arc<Self>, ranges: impl IntoIterator<Item = Range<u64>>) -> Arc<Handle> {
        match &**self {
            Handle::File(_) => self.clone(),
            Handle::Object(download) => {
                Arc::new(Handle::Object(download.of_ranges(ranges.into_iter().collect()).into()))
            }
        }
    }
}

/// Reads some bytes at `offset`.
pub(super) fn read_at(handle: &Handle, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    match handle {
        Handle::File(file) => std::os::unix::fs::FileExt::read_at(file, buffer, offset),
        Handle::Object(download) => download.read_at(buffer, offset),
    }
}

/// Appends exactly the `length` bytes at `offset` to `buffer`.
pub(super) fn append_at(handle: &Handle, buffer: &mut Vec<u8>, mut offset: u64, length: usize) -> io::Result<()> {
    buffer.reserve_exact(length);
    let end = buffer.len() + length;
    while buffer.len() < end {
        let appended = match handle {
            Handle::File(file) => append_some(file, buffer, offset, end - buffer.len()),
            Handle::Object(download) => download.bytes_at(offset, end - buffer.len()).map(|bytes| {
                buffer.extend_from_slice(&bytes);
                bytes.len()
            }),
        };
        match appended {
            Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the file is cut off")),
            Ok(count) => offset += count as u64,
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

/// Reads straight into spare room, since zeroing it first would be another pass over the bytes.
fn append_some(file: &File, buffer: &mut Vec<u8>, offset: u64, length: usize) -> io::Result<usize> {
    let count = rustix::io::pread(file, &mut buffer.spare_capacity_mut()[..length], offset)?.0.len();
    // SAFETY: `pread` has given that many bytes at the front of the spare room as initialized.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::super::testing::Folder;
    use super::*;

    #[test]
    fn appending_gives_the_same_bytes_as_a_plain_read() {
        let folder = Folder::with(&[("a", "0123456789")]);
        let file = Handle::File(File::open(folder.path("a")).unwrap());
        let (mut appended, mut plain) = (b"x".to_vec(), *b"x....");
        append_at(&file, &mut appended, 3, 4).unwrap();
        read_at(&file, &mut plain[1..], 3).unwrap();
        assert_eq!((&appended[..], &plain), (&b"x3456"[..], b"x3456"));
        assert!(append_at(&file, &mut appended, 8, 3).is_err());
    }
}
