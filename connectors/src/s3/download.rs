//! Reads one version of an object by position, with ranged requests that run ahead of the reader.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use millrun_engine::Context;
use parking_lot::Mutex;

use super::{Object, PARALLEL_REQUESTS, Pending, Stored, failure};

/// The first request of a plain read is small, since a sample may be all that is wanted.
const FIRST_WINDOW_BYTES: u64 = 256 << 10;
const MOST_WINDOW_BYTES: u64 = 8 << 20;

/// A read that was not expected fetches this much, which holds most footers.
const STRAY_BYTES: u64 = 64 << 10;

/// The bytes that one request brings.
struct Window {
    range: Range<u64>,
    /// The windows of a run follow each other, and are read in turn.
    run: usize,
}

enum Fetch {
    Pending(Pending<Option<Bytes>>),
    Done(Result<Bytes, (ErrorKind, String)>),
}

pub(crate) struct Download {
    stored: Stored,
    context: Context,
    windows: Vec<Window>,
    /// How many windows of a run are fetched beyond the one that is read.
    ahead: usize,
    starts_slowly: bool,
    fetches: Mutex<BTreeMap<usize, Arc<Mutex<Fetch>>>>,
    /// The last bytes that were read outside the windows, and their offset.
    stray: Mutex<(u64, Bytes)>,
}

impl Download {
    /// One that expects no reads.
    pub fn new(stored: Stored, context: &Context) -> Download {
        let (windows, fetches, stray) = Default::default();
        Download { stored, context: context.clone(), windows, ahead: 0, starts_slowly: false, fetches, stray }
    }

    pub fn object(&self) -> &Object {
        &self.stored.object
    }

    pub fn size(&self) -> u64 {
        self.stored.object.size
    }

    /// The same object, of which `ranges` are about to be read, each from front to back. Fetching starts now.
    pub fn of_ranges(&self, ranges: Vec<Range<u64>>) -> Download {
        let download = self.expecting(ranges, false);
        for (index, window) in download.windows.iter().enumerate() {
            if index == 0 || download.windows[index - 1].run != window.run {
                download.fetches.lock().insert(index, download.start(window.range.clone()));
            }
        }
        download
    }

    /// The whole object, from front to back.
    pub fn reader(&self) -> impl Read + Send + use<> {
        Reader { download: self.expecting(Vec::from_iter(Some(0..self.size())), true), offset: 0 }
    }

    fn expecting(&self, mut ranges: Vec<Range<u64>>, starts_slowly: bool) -> Download {
        let ahead = (PARALLEL_REQUESTS / ranges.len().max(1)).max(1);
        let budget = self.context.memory() / 8 / self.context.lanes();
        let most = (budget / ((ahead + 2) * ranges.len().max(1))) as u64;
        let most = most.clamp(STRAY_BYTES, MOST_WINDOW_BYTES);
        ranges.iter_mut().for_each(|range| range.end = range.end.min(self.size()));
        ranges.sort_by_key(|range| range.start);
        // Small neighbours share a request.
        ranges.dedup_by(|next, last| {
            let is_near = next.start <= last.end + STRAY_BYTES && next.end.saturating_sub(last.start) <= most;
            is_near.then(|| last.end = last.end.max(next.end)).is_some()
        });
        let mut windows = Vec::new();
        for (run, mut rest) in ranges.into_iter().enumerate() {
            let mut length = if starts_slowly { FIRST_WINDOW_BYTES.min(most) } else { most };
            while !rest.is_empty() {
                let end = rest.end.min(rest.start + length);
                windows.push(Window { range: rest.start..end, run });
                (rest.start, length) = (end, most.min(2 * length));
            }
        }
        Download { windows, ahead, starts_slowly, ..Download::new(self.stored.clone(), &self.context) }
    }

    /// Up to `most` of the bytes at `offset`; none only at the end.
    pub fn bytes_at(&self, offset: u64, most: usize) -> io::Result<Bytes> {
        if offset >= self.size() || most == 0 {
            return Ok(Bytes::new());
        }
        let index = self.windows.partition_point(|window| window.range.end <= offset);
        let (start, bytes) = match self.windows.get(index).filter(|window| window.range.contains(&offset)) {
            Some(window) => (window.range.start, self.finish(&self.reach(index), &window.range)?),
            None => self.read_stray(offset, most as u64)?,
        };
        let skipped = (offset - start) as usize;
        Ok(bytes.slice(skipped..bytes.len().min(skipped.saturating_add(most))))
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let bytes = self.bytes_at(offset, buffer.len())?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }

    /// Moves the reader of a run to the window at `index`. The one before stays, for a lane that is a little behind.
    fn reach(&self, index: usize) -> Arc<Mutex<Fetch>> {
        let is_in_run =
            |other: usize| self.windows.get(other).is_some_and(|other| other.run == self.windows[index].run);
        let mut fetches = self.fetches.lock();
        fetches.retain(|&other, _| other + 1 >= index || !is_in_run(other));
        let mut fetch =
            |at: usize| fetches.entry(at).or_insert_with(|| self.start(self.windows[at].range.clone())).clone();
        let wanted = fetch(index);
        let ahead = if self.starts_slowly { self.ahead.min(index) } else { self.ahead };
        (index + 1..=index + ahead).filter(|&next| is_in_run(next)).for_each(|next| drop(fetch(next)));
        wanted
    }

    fn read_stray(&self, offset: u64, length: u64) -> io::Result<(u64, Bytes)> {
        let known = self.stray.lock().clone();
        if (known.0..known.0 + known.1.len() as u64).contains(&offset) {
            return Ok(known);
        }
        let start = offset.min(self.size().saturating_sub(STRAY_BYTES));
        let range = start..self.size().min(offset + length.clamp(STRAY_BYTES, 8 * MOST_WINDOW_BYTES));
        let fetched = (start, self.finish(&self.start(range.clone()), &range)?);
        *self.stray.lock() = fetched.clone();
        Ok(fetched)
    }

    fn start(&self, range: Range<u64>) -> Arc<Mutex<Fetch>> {
        Arc::new(Mutex::new(Fetch::Pending(self.stored.location.bucket.get(&self.stored.object, range))))
    }

    fn finish(&self, fetch: &Mutex<Fetch>, range: &Range<u64>) -> io::Result<Bytes> {
        let mut fetch = fetch.lock();
        let outcome = match std::mem::replace(&mut *fetch, Fetch::Done(Err((ErrorKind::Other, "a read failed".into()))))
        {
            Fetch::Done(outcome) => outcome,
            Fetch::Pending(pending) => match pending.wait_in(&self.context) {
                Ok(Some(bytes)) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
                Ok(_) => {
                    Err((ErrorKind::Other, "the object was changed or deleted while the job was reading it".into()))
                }
                Err(cause) => Err((cause.kind(), cause.to_string())),
            },
        };
        *fetch = Fetch::Done(outcome.clone());
        outcome.map_err(|(kind, message)| failure(kind, message))
    }
}

struct Reader {
    download: Download,
    offset: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.download.read_at(buffer, self.offset).inspect(|&count| self.offset += count as u64)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::super::memory::Memory;
    use super::super::{Location, list};
    use super::*;
    use crate::input::testing::context;

    fn download(name: &str, bytes: &[u8]) -> (Arc<Memory>, Download) {
        let (bucket, context) = (Memory::named(name), context(1, None));
        bucket.put("a", bytes);
        let location = Location::parse(Path::new(&format!("s3://{name}/a"))).unwrap().unwrap();
        (bucket, Download::new(list(&location, &context).unwrap().remove(0), &context))
    }

    #[test]
    fn any_read_gives_the_bytes_at_its_offset() {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(1), vec![0; 1 << 20]);
        random.fill(&mut bytes);
        let (_, whole) = download("offsets", &bytes);
        let mut all = Vec::new();
        whole.reader().read_to_end(&mut all).unwrap();
        assert!(all == bytes);
        for _ in 0..50 {
            let mut range = || random.u64(..1 << 20)..random.u64(..1 << 21);
            let download = whole.of_ranges(vec![range(), range(), range()]);
            for _ in 0..20 {
                let (offset, most) = (random.usize(..bytes.len()), random.usize(1..100_000));
                let read = download.bytes_at(offset as u64, most).unwrap();
                assert!((1..=most).contains(&read.len()) && bytes[offset..].starts_with(&read));
            }
        }
    }

    #[test]
    fn a_change_in_mid_read_is_an_error() {
        let (bucket, download) = download("changing", &vec![1; 1 << 20]);
        let mut reader = download.reader();
        reader.read_exact(&mut [0; 10]).unwrap();
        bucket.put("a", vec![2; 1 << 20]);
        assert!(reader.read_to_end(&mut Vec::new()).unwrap_err().to_string().contains("was changed"));
    }
}
