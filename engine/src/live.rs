//! What a stream knows beyond its rows: the time of day, and what its inputs are doing.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

/// The time of day. All times in a job are microseconds since 1970.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<AtomicI64>>);

impl Clock {
    /// A clock that stands at `micros`, and moves only by [`Clock::advance`]. The default is the system's.
    pub fn manual(micros: i64) -> Clock {
        Clock(Some(Arc::new(AtomicI64::new(micros))))
    }

    /// Moves a manual clock on.
    pub fn advance(&self, by: Duration) {
        if let Some(now) = &self.0 {
            now.fetch_add(micros(by), SeqCst);
        }
    }

    /// The time now.
    pub fn now(&self) -> i64 {
        match &self.0 {
            Some(now) => now.load(SeqCst),
            None => SystemTime::UNIX_EPOCH.elapsed().map_or(0, micros),
        }
    }
}

/// `duration` in microseconds, or as many as there can be.
pub fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

/// What a packet from a live source tells. All but [`Event::Rows`] come with an empty batch, and all but
/// [`Event::Tick`] are about the input that the packet's origin names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A new input holds the watermark from now on.
    Opened,
    /// The input gave these rows, and so is not silent.
    Rows,
    /// The input could have spoken for the idle time, and has not.
    Silent,
    /// The input was cut off and will be back, so it is not silent.
    Interrupted,
    /// The input has ended.
    Closed,
    /// Time has passed. It comes several times a second.
    Tick,
}

/// An event, and when the source saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// What happened.
    pub event: Event,
    /// The time by the job's [`Clock`].
    pub time: i64,
}

/// What the keeper of the watermark tells the sources, and the user.
#[derive(Debug, Default)]
pub struct Pace {
    paused: Mutex<HashSet<usize>>,
    holder: Mutex<Option<Arc<str>>>,
}

impl Pace {
    /// Says which inputs are so far ahead of the others that they should not be read for now.
    pub fn pause(&self, inputs: HashSet<usize>) {
        *self.paused.lock() = inputs;
    }

    /// Whether this input should not be read for now.
    pub fn is_paused(&self, input: usize) -> bool {
        self.paused.lock().contains(&input)
    }

    /// Names the input that holds results back, if one does.
    pub fn set_holder(&self, name: Option<Arc<str>>) {
        *self.holder.lock() = name;
    }

    /// The input that holds results back, if one does.
    pub fn holder(&self) -> Option<Arc<str>> {
        self.holder.lock().clone()
    }
}
