//! Keeps a job that spills very much from filling the system's file cache with what it has done with.

use std::fs::File;
use std::ops::Range;
use std::sync::LazyLock;

use crate::{Context, counter, memory};

/// A spill of this size competes with the job's input and output for the cache.
static CROWDING_BYTES: LazyLock<u64> = LazyLock::new(|| memory::allowed() / 8);

impl Context {
    /// Says that the job has read these `bytes` of `file` for the last time. Once it has spilled an eighth of the
    /// machine's memory, they leave the cache, which keeps it for the spill that is yet to be read.
    pub fn done_with(&self, file: &File, bytes: Range<u64>) {
        let spilled = self.counter(counter::SPILLED_BYTES).get();
        if spilled > 0 && spilled > *CROWDING_BYTES {
            uncache(file, bytes);
        }
    }
}

#[cfg(target_os = "linux")]
fn uncache(file: &File, bytes: Range<u64>) {
    if let Some(length) = std::num::NonZero::new(bytes.end - bytes.start) {
        // It is only advice.
        let _ = rustix::fs::fadvise(file, bytes.start, Some(length), rustix::fs::Advice::DontNeed);
    }
}

#[cfg(not(target_os = "linux"))]
fn uncache(_: &File, _: Range<u64>) {}
