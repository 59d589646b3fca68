//! Named counts that actors add to while a job runs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// The names of the built-in counters.
#[allow(missing_docs)]
pub mod counter {
    /// Bytes read, before unpacking.
    pub const INPUT_BYTES: &str = "input bytes";
    /// Lines or table rows read.
    pub const INPUT_ROWS: &str = "input rows";
    pub const MAP_INPUT: &str = "map input rows";
    pub const MAP_OUTPUT: &str = "map output rows";
    pub const COMBINE_INPUT: &str = "combine input rows";
    pub const COMBINE_OUTPUT: &str = "combine output rows";
    pub const REDUCE_GROUPS: &str = "reduce groups";
    pub const OUTPUT_ROWS: &str = "output rows";
    pub const SPILLED_BYTES: &str = "spilled bytes";
    pub const LATE_ROWS: &str = "late rows";
    pub const BAD_ROWS: &str = "bad rows";

    /// All of these.
    pub const ALL: [&str; 11] = [
        INPUT_BYTES,
        INPUT_ROWS,
        MAP_INPUT,
        MAP_OUTPUT,
        COMBINE_INPUT,
        COMBINE_OUTPUT,
        REDUCE_GROUPS,
        OUTPUT_ROWS,
        SPILLED_BYTES,
        LATE_ROWS,
        BAD_ROWS,
    ];
}

/// One shared count.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    /// Adds `amount`.
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    /// Replaces the count.
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// The count so far.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// All the counters of a job.
#[derive(Debug)]
pub struct Counters(Mutex<Vec<(String, Counter)>>);

impl Default for Counters {
    fn default() -> Self {
        Counters(Mutex::new(counter::ALL.map(|name| (name.to_string(), Counter::default())).into()))
    }
}

impl Counters {
    /// The counter called `name`, which starts at zero if it is new.
    pub fn get(&self, name: &str) -> Counter {
        let mut counters = self.0.lock();
        if let Some((_, counter)) = counters.iter().find(|(known, _)| known == name) {
            return counter.clone();
        }
        let counter = Counter::default();
        counters.push((name.to_string(), counter.clone()));
        counter
    }

    /// Sets every count to zero, for a job that starts again.
    pub fn reset(&self) {
        self.0.lock().iter().for_each(|(_, counter)| counter.set(0));
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        Stats(self.0.lock().iter().map(|(name, counter)| (name.clone(), counter.get())).collect())
    }
}

/// A job's counts at one moment. It prints as one `name: value` a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stats(Vec<(String, u64)>);

impl Stats {
    /// The count called `name`: one of [`counter`], or a user's own. An unknown name counts zero.
    pub fn get(&self, name: &str) -> u64 {
        self.iter().find(|(known, _)| *known == name).map_or(0, |(_, value)| value)
    }

    /// Every name and count, the built-in ones first.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|(name, value)| writeln!(f, "{}: {value}", crate::printable(name)))
    }
}
