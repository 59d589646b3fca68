//! Holds an attempt's output until it is known to count.

use std::fs::File;
use std::io::{Read, Seek, Write};

use arrow::buffer::Buffer;
use millrun_engine::{Context, Result, Share, counter};

/// Chunks of bytes, each of some part. What does not fit in memory goes to a temporary file.
pub struct Spool {
    context: Context,
    room: usize,
    kept: Vec<(usize, Buffer)>,
    file: Option<File>,
    /// The part and the length of each chunk in the file.
    spilled: Vec<(usize, usize)>,
}

impl Spool {
    /// An empty spool that keeps up to `share` in memory.
    pub fn new(share: &Share, context: &Context) -> Spool {
        Spool { context: context.clone(), room: share.bytes(), kept: Vec::new(), file: None, spilled: Vec::new() }
    }

    /// Adds a chunk.
    pub fn push(&mut self, part: usize, chunk: Buffer) -> Result<()> {
        let bytes = chunk.capacity().max(chunk.len());
        let file = match &mut self.file {
            Some(file) => file,
            None if bytes <= self.room => {
                self.room -= bytes;
                self.kept.push((part, chunk));
                return Ok(());
            }
            none => none.insert(self.context.temp_file()?),
        };
        self.context.counter(counter::SPILLED_BYTES).add(chunk.len());
        self.spilled.push((part, chunk.len()));
        file.write_all(&chunk).map_err(|cause| self.context.temp_error(cause))
    }

    /// Gives `take` every chunk, in order.
    pub fn drain(self, mut take: impl FnMut(usize, Buffer) -> Result<()>) -> Result<()> {
        self.kept.into_iter().try_for_each(|(part, chunk)| take(part, chunk))?;
        let Some(mut file) = self.file else { return Ok(()) };
        file.rewind().map_err(|cause| self.context.temp_error(cause))?;
        self.spilled.into_iter().try_for_each(|(part, length)| {
            let mut chunk = vec![0; length];
            file.read_exact(&mut chunk).map_err(|cause| self.context.temp_error(cause))?;
            take(part, Buffer::from_vec(chunk))
        })
    }
}
