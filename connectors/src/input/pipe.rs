//! Input that can be read only once, and the copy that lets a job read it again.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use millrun_engine::Context;
use parking_lot::Mutex;

use super::listing::STDIN;

/// How much of a pipe is kept in memory. The rest goes to a temporary file.
const KEPT_IN_MEMORY: usize = 2 << 20;

/// Standard input, a FIFO or a device.
pub(super) struct Pipe {
    path: PathBuf,
    context: Context,
    /// Locked apart from `kept`, so that a reader who waits for more holds up nobody who replays.
    live: Mutex<Live>,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Live {
    reader: Option<Box<dyn Read + Send>>,
    taken: u64,
    ended: bool,
}

#[derive(Default)]
struct Kept {
    head: Vec<u8>,
    rest: Option<File>,
    length: u64,
}

impl Pipe {
    /// It is opened at the first read, since opening a FIFO waits for its writer.
    pub fn new(path: PathBuf, context: &Context) -> Arc<Pipe> {
        Arc::new(Pipe { path, context: context.clone(), live: Mutex::default(), kept: Mutex::default() })
    }

    /// A reader from the first byte. If it does not `keep` what it takes, it must be the last one.
    pub fn reader(self: &Arc<Pipe>, keep: bool) -> impl Read + Send + use<> {
        Reader { pipe: self.clone(), position: 0, keep }
    }

    fn temp_error(&self, cause: io::Error) -> io::Error {
        io::Error::other(self.context.temp_error(cause))
    }

    fn replay(&self, position: u64, buffer: &mut [u8]) -> Option<io::Result<usize>> {
        let kept = self.kept.lock();
        let left = kept.length.checked_sub(position).filter(|&left| left > 0)?;
        let wanted = left.min(buffer.len() as u64) as usize;
        Some(match (position.checked_sub(kept.head.len() as u64), &kept.rest) {
            (Some(offset), Some(rest)) => rest.read_at(&mut buffer[..wanted], offset).map_err(|e| self.temp_error(e)),
            _ => (&kept.head[position as usize..]).read(buffer),
        })
    }

    fn keep(&self, bytes: &[u8]) -> io::Result<()> {
        let kept = &mut *self.kept.lock();
        if kept.rest.is_none() && kept.head.len() + bytes.len() > KEPT_IN_MEMORY {
            kept.rest = Some(self.context.temp_file().map_err(io::Error::other)?);
        }
        match &mut kept.rest {
            Some(rest) => rest.write_all(bytes).map_err(|cause| self.temp_error(cause))?,
            None => kept.head.extend_from_slice(bytes),
        }
        kept.length += bytes.len() as u64;
        Ok(())
    }
}

struct Reader {
    pipe: Arc<Pipe>,
    position: u64,
    keep: bool,
}

impl Reader {
    fn take_more(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let pipe = &self.pipe;
        let live = &mut *pipe.live.lock();
        if let Some(kept_meanwhile) = pipe.replay(self.position, buffer) {
            return kept_meanwhile;
        }
        if live.taken != self.position {
            return Err(io::Error::other("a pipe can't be read twice"));
        }
        // A terminal would wait again after its end.
        if live.ended || buffer.is_empty() {
            return Ok(0);
        }
        let reader = match &mut live.reader {
            Some(reader) => reader,
            unopened if pipe.path.as_os_str() == STDIN => unopened.insert(Box::new(io::stdin())),
            unopened => unopened.insert(Box::new(File::open(&pipe.path)?)),
        };
        let count = reader.read(buffer)?;
        live.taken += count as u64;
        live.ended = count == 0;
        if self.keep {
            pipe.keep(&buffer[..count])?;
        }
        Ok(count)
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.pipe.replay(self.position, buffer).unwrap_or_else(|| self.take_more(buffer))?;
        self.position += count as u64;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Folder, context};
    use super::*;

    #[test]
    fn what_was_kept_is_read_again_and_the_rest_only_once() {
        let bytes: Vec<u8> = (0..2 * KEPT_IN_MEMORY).map(|index| (index % 251) as u8).collect();
        let folder = Folder::with(&[("a", &bytes)]);
        let pipe = Pipe::new(folder.path("a"), &context(1, None));
        let read = |keep, length: usize| {
            let mut read = Vec::new();
            pipe.reader(keep).take(length as u64).read_to_end(&mut read).map(|_| read == bytes[..length])
        };
        assert!(read(true, 100).unwrap());
        assert!(read(true, KEPT_IN_MEMORY + 5000).unwrap());
        assert!(read(false, bytes.len()).unwrap());
        assert!(read(false, bytes.len()).is_err());
    }
}
