//! Sorts the next ranges of a merge on other threads, while their reader works on this one.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use arrow::array::RecordBatch;
use millrun_engine::{Error, Result};
use parking_lot::Mutex;

use super::merge::Slicer;

/// The rows of a range, or `None` after the last.
type Sorted = Result<Option<Vec<RecordBatch>>>;

/// The threads stop when this is dropped, each after the range that it is on.
pub(super) struct Ahead {
    /// The ranges in their order, each of which comes when it is ready.
    ranges: Receiver<Receiver<Sorted>>,
    batches: std::vec::IntoIter<RecordBatch>,
    has_ended: bool,
}

impl Ahead {
    pub fn start(slicer: Slicer, columns: usize, threads: usize) -> Result<Ahead> {
        let (queue, ranges) = sync_channel(threads);
        let shared = Arc::new(Mutex::new((slicer, queue)));
        for _ in 0..threads {
            let shared = shared.clone();
            let thread = std::thread::Builder::new().name("merger".into());
            let started = thread.spawn(move || while sort_next(&shared, columns) {});
            started.map_err(|cause| Error::Data(format!("can't start a thread to merge on: {cause}")))?;
        }
        Ok(Ahead { ranges, batches: Vec::new().into_iter(), has_ended: false })
    }

    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        while self.batches.len() == 0 && !self.has_ended {
            let sorted = self.ranges.recv().and_then(|range| range.recv());
            match sorted.map_err(|_| Error::Data("a thread that merges sorted runs has stopped".into()))?? {
                Some(batches) => self.batches = batches.into_iter(),
                None => self.has_ended = true,
            }
        }
        Ok(self.batches.next())
    }
}

/// Sorts one range, and says whether to go on.
fn sort_next(shared: &Mutex<(Slicer, SyncSender<Receiver<Sorted>>)>, columns: usize) -> bool {
    let (ready, place) = sync_channel(1);
    let range = {
        let (slicer, queue) = &mut *shared.lock();
        if queue.send(place).is_err() {
            return false;
        }
        slicer.next()
    };
    let sorted = range.and_then(|range| {
        let Some(range) = range else { return Ok(None) };
        let mut merged = range.sort(columns)?;
        std::iter::from_fn(|| merged.next().transpose()).collect::<Result<_>>().map(Some)
    });
    let has_more = matches!(sorted, Ok(Some(_)));
    ready.send(sorted).is_ok() && has_more
}
