//! Multipart uploads of any number of objects at once, in bounded memory. No object shows before it is completed.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use millrun_engine::Context;
use serde::{Deserialize, Serialize};

use super::{Bucket, PARALLEL_REQUESTS, Pending, for_each};

/// S3 takes 10,000 parts, of 5 MiB or more. Parts start at this size, and double with every thousand.
const FIRST_PART_BYTES: usize = 8 << 20;
const PARTS_PER_DOUBLING: usize = 1000;

/// An upload that only waits to be completed or aborted, which any process may do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Uploaded {
    pub key: String,
    pub id: String,
    pub tags: Vec<String>,
}

/// An object under way. Its next part is what was spilled, and then its buffer.
#[derive(Default)]
struct Upload {
    uploaded: Uploaded,
    begun: Option<Pending<String>>,
    parts: usize,
    spilled: Vec<(u64, usize)>,
    buffer: Vec<u8>,
    unsent_bytes: usize,
}

/// Aborts, when it is dropped, the uploads that it still has.
pub(crate) struct Uploads {
    bucket: Arc<dyn Bucket>,
    context: Context,
    uploads: Vec<Upload>,
    /// Each part's upload, its size, and its tag to come.
    sending: VecDeque<(usize, usize, Pending<String>)>,
    buffered_bytes: usize,
    spill: Option<File>,
    spill_end: u64,
}

impl Uploads {
    pub fn new(bucket: Arc<dyn Bucket>, context: &Context) -> Uploads {
        let (uploads, sending) = Default::default();
        Uploads { bucket, context: context.clone(), uploads, sending, buffered_bytes: 0, spill: None, spill_end: 0 }
    }

    /// Starts an object, and gives its number.
    pub fn add(&mut self, key: String) -> usize {
        self.adopt(Uploaded { key, ..Uploaded::default() });
        self.uploads.len() - 1
    }

    /// Takes over an upload that another process has finished.
    pub fn adopt(&mut self, uploaded: Uploaded) {
        self.uploads.push(Upload { parts: uploaded.tags.len(), uploaded, ..Upload::default() });
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.uploads.iter().map(|upload| upload.uploaded.key.as_str())
    }

    /// Appends to the object numbered `index`.
    pub fn writer(&mut self, index: usize) -> impl Write {
        Writer(self, index)
    }

    /// Sends what is left of every object.
    pub fn finish(&mut self) -> io::Result<()> {
        let is_due = |upload: &Upload| upload.unsent_bytes > 0 || upload.parts == 0;
        let due: Vec<usize> = (0..self.uploads.len()).filter(|&index| is_due(&self.uploads[index])).collect();
        for some in due.chunks(PARALLEL_REQUESTS) {
            some.iter().for_each(|&index| self.begin(index));
            some.iter().try_for_each(|&index| self.send(index))?;
        }
        while self.receive_tag()? {}
        Ok(())
    }

    /// Gives up the finished uploads, for another process to complete.
    pub fn release(&mut self) -> Vec<Uploaded> {
        self.uploads.drain(..).map(|upload| upload.uploaded).collect()
    }

    /// Makes the finished objects show.
    pub fn complete(&mut self) -> io::Result<()> {
        for_each(&self.uploads, |upload| self.bucket.complete(&upload.uploaded))?;
        self.uploads.clear();
        Ok(())
    }

    fn budget(&self) -> usize {
        (self.context.memory() / 16).clamp(FIRST_PART_BYTES, 32 * FIRST_PART_BYTES)
    }

    fn append(&mut self, index: usize, bytes: &[u8]) -> io::Result<()> {
        let upload = &mut self.uploads[index];
        upload.buffer.extend_from_slice(bytes);
        upload.unsent_bytes += bytes.len();
        self.buffered_bytes += bytes.len();
        if upload.unsent_bytes >= FIRST_PART_BYTES << (upload.parts / PARTS_PER_DOUBLING) {
            self.send(index)?;
        }
        if self.buffered_bytes > self.budget() {
            self.spill().map_err(|cause| io::Error::other(self.context.temp_error(cause)))?;
        }
        Ok(())
    }

    /// Moves all buffers to disk, for when many objects each have less than a part.
    fn spill(&mut self) -> io::Result<()> {
        let file = match &self.spill {
            Some(file) => file,
            None => self.spill.insert(tempfile::tempfile_in(self.context.temp_dir())?),
        };
        for upload in self.uploads.iter_mut().filter(|upload| !upload.buffer.is_empty()) {
            let buffer = std::mem::take(&mut upload.buffer);
            file.write_all_at(&buffer, self.spill_end)?;
            upload.spilled.push((self.spill_end, buffer.len()));
            self.spill_end += buffer.len() as u64;
        }
        self.buffered_bytes = 0;
        Ok(())
    }

    fn begin(&mut self, index: usize) {
        let upload = &mut self.uploads[index];
        if upload.uploaded.id.is_empty() && upload.begun.is_none() {
            upload.begun = Some(self.bucket.begin(&upload.uploaded.key));
        }
    }

    fn send(&mut self, index: usize) -> io::Result<()> {
        self.begin(index);
        let upload = &mut self.uploads[index];
        if let Some(begun) = upload.begun.take() {
            upload.uploaded.id = begun.wait_in(&self.context)?;
        }
        self.buffered_bytes -= upload.buffer.len();
        let (mut part, length) = (std::mem::take(&mut upload.buffer), std::mem::take(&mut upload.unsent_bytes));
        if let Some(file) = self.spill.as_ref().filter(|_| !upload.spilled.is_empty()) {
            let mut whole = vec![0; length - part.len()];
            let mut filled = 0;
            for (offset, length) in upload.spilled.drain(..) {
                file.read_exact_at(&mut whole[filled..filled + length], offset)?;
                filled += length;
            }
            whole.append(&mut part);
            part = whole;
        }
        let Uploaded { key, id, .. } = &upload.uploaded;
        self.sending.push_back((index, length, self.bucket.put_part(key, id, upload.parts, part.into())));
        upload.parts += 1;
        let sending_bytes = |all: &Self| all.sending.iter().map(|part| part.1).sum::<usize>();
        while self.sending.len() > PARALLEL_REQUESTS || self.sending.len() > 1 && sending_bytes(self) > self.budget() {
            self.receive_tag()?;
        }
        Ok(())
    }

    /// Waits for the oldest part under way, if there is one.
    fn receive_tag(&mut self) -> io::Result<bool> {
        let Some((index, _, tag)) = self.sending.pop_front() else { return Ok(false) };
        self.uploads[index].uploaded.tags.push(tag.wait_in(&self.context)?);
        Ok(true)
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        self.uploads.retain(|upload| !upload.uploaded.id.is_empty());
        // The job has failed already; what can't be aborted is left to the bucket's lifecycle rules.
        let _ = for_each(&self.uploads, |upload| self.bucket.abort(&upload.uploaded));
    }
}

struct Writer<'a>(&'a mut Uploads, usize);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(self.1, bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrun_engine::{MIN_MEMORY, Settings};

    use super::super::memory::Memory;
    use super::*;

    #[test]
    fn interleaved_objects_outgrow_memory_and_show_whole_or_not_at_all() {
        let context = Context::new(&Settings { memory: Some(MIN_MEMORY), ..Settings::default() }).unwrap();
        let bucket = Memory::named("uploaded");
        let written = || {
            let mut uploads = Uploads::new(bucket.clone(), &context);
            let objects = ["a", "b", "empty"].map(|key| uploads.add(key.into()));
            for piece in 0..20 {
                uploads.writer(objects[piece % 2]).write_all(&vec![piece as u8; 1 << 20]).unwrap();
            }
            uploads.finish().unwrap();
            assert!(uploads.spill_end > 0 && uploads.uploads[0].parts == 2);
            uploads
        };
        drop(written());
        assert_eq!((bucket.keys().len(), bucket.open_uploads()), (0, 0));
        written().complete().unwrap();
        let expected: Vec<Vec<u8>> = (1..20).step_by(2).map(|piece| vec![piece; 1 << 20]).collect();
        assert!(bucket.bytes("b") == expected.concat() && bucket.bytes("empty").is_empty());
    }
}
