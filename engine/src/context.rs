//! What all the actors of one job share.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use parking_lot::Mutex;

use crate::memory::{self, MIN_MEMORY, MIN_PER_LANE};
use crate::{Checkpoint, Checkpoints, Clock, Counter, Counters, Error, Gauges, Pace, Result};

const MAX_THREADS: usize = 1024;

/// The resources that a job may use. `None` means the default.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The number of lanes: all cores by default.
    pub threads: Option<usize>,
    /// The memory limit in bytes: half of what the machine or container allows by default.
    pub memory: Option<usize>,
    /// The folder for spill files: by default `TMPDIR` if it is set, else one that is on disk.
    pub temp_dir: Option<PathBuf>,
    /// The size of a chunk of input. By default, each source picks what suits its format.
    pub batch_bytes: Option<usize>,
    /// The time of day, for streams.
    pub clock: Clock,
    /// Where a stream saves its state, and resumes from. By default it saves none.
    pub checkpoint: Option<Checkpoint>,
}

/// A handle on one job: its resources, its counters, and the means to end it.
#[derive(Clone, Debug)]
pub struct Context(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    lanes: usize,
    memory: usize,
    temp_dir: PathBuf,
    batch_bytes: Option<usize>,
    clock: Clock,
    pace: Pace,
    checkpoints: OnceLock<Arc<Checkpoints>>,
    counters: Counters,
    expected_bytes: Counter,
    gauges: Gauges,
    cancelled: AtomicBool,
    stopping: AtomicBool,
    is_stream: AtomicBool,
    watchers: Mutex<Vec<Waker>>,
    on_freed_memory: OnceLock<fn()>,
}

impl Context {
    /// Checks `settings` and fills in the defaults.
    pub fn new(settings: &Settings) -> Result<Context> {
        let memory = settings.memory.unwrap_or_else(memory::default_limit);
        if memory < MIN_MEMORY {
            return Err(Error::Usage(format!("--memory must be at least {} MiB", MIN_MEMORY >> 20)));
        }
        let threads = settings.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Usage(format!("--threads must be from 1 to {MAX_THREADS}")));
        }
        if let Some(folder) = settings.temp_dir.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(Error::Usage(format!("--temp-dir {} is not a folder", folder.display())));
        }
        Ok(Context(Arc::new(Shared {
            lanes: threads.min(memory / MIN_PER_LANE),
            memory,
            temp_dir: settings.temp_dir.clone().unwrap_or_else(default_temp_dir),
            batch_bytes: settings.batch_bytes.map(|bytes| bytes.max(1)),
            clock: settings.clock.clone(),
            pace: Pace::default(),
            checkpoints: OnceLock::new(),
            counters: Counters::default(),
            expected_bytes: Counter::default(),
            gauges: Gauges::default(),
            cancelled: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            is_stream: AtomicBool::new(false),
            watchers: Mutex::default(),
            on_freed_memory: OnceLock::new(),
        })))
    }

    /// The number of lanes.
    pub fn lanes(&self) -> usize {
        self.0.lanes
    }

    /// The memory limit, in bytes.
    pub fn memory(&self) -> usize {
        self.0.memory
    }

    /// The size of the largest record that fits the memory limit while it is read, copied and written.
    pub fn max_record_bytes(&self) -> usize {
        (self.memory() / 8 / self.lanes()).min(1 << 30)
    }

    /// Has `release` called when a sort that spilled has freed its buffers. An allocator that then returns what it
    /// keeps does not add that to the peak of the merge. Only the first call has an effect.
    pub fn on_freed_memory(&self, release: fn()) {
        self.0.on_freed_memory.get_or_init(|| release);
    }

    /// Calls what [`Context::on_freed_memory`] was given.
    pub fn note_freed_memory(&self) {
        self.0.on_freed_memory.get().inspect(|release| release());
    }

    /// The folder for spill files.
    pub fn temp_dir(&self) -> &Path {
        &self.0.temp_dir
    }

    /// A new file in [`Context::temp_dir`]. It has no name, so it is private, and gone when it is closed, even by a
    /// crash.
    pub fn temp_file(&self) -> Result<std::fs::File> {
        tempfile::tempfile_in(self.temp_dir()).map_err(|cause| self.temp_error(cause))
    }

    /// The error for a temporary file that could not be made, written or read.
    pub fn temp_error(&self, cause: std::io::Error) -> Error {
        Error::Io { place: format!("spilling to {} (--temp-dir picks the folder)", self.temp_dir().display()), cause }
    }

    /// The size of a chunk of input, if the user chose one.
    pub fn batch_bytes(&self) -> Option<usize> {
        self.0.batch_bytes
    }

    /// The time of day.
    pub fn clock(&self) -> &Clock {
        &self.0.clock
    }

    /// Which live inputs are ahead, and which is behind.
    pub fn pace(&self) -> &Pace {
        &self.0.pace
    }

    /// Locks and checks the folder of `checkpoint`, for as long as `job` takes to plan and run the job.
    pub fn with_checkpoints<T>(&self, checkpoint: Option<&Checkpoint>, job: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(checkpoint) = checkpoint else { return job() };
        let checkpoints = Arc::new(Checkpoints::open(checkpoint)?);
        self.0.checkpoints.set(checkpoints.clone()).map_err(|_| Error::Usage("a job can run only once".into()))?;
        let outcome = job();
        checkpoints.close();
        outcome
    }

    /// The job's checkpoints, if it takes any and has begun.
    pub fn checkpoints(&self) -> Option<&Arc<Checkpoints>> {
        self.0.checkpoints.get()
    }

    /// States a fact that gives the job's state its meaning, such as `--by` and the keys, while the job is planned. A
    /// checkpoint whose facts differ is refused. Facts are stored and shown in the clear, so they must hold no secret.
    pub fn identify(&self, what: &str, value: impl std::fmt::Display) -> Result<()> {
        self.checkpoints().map_or(Ok(()), |checkpoints| checkpoints.identify(what, value.to_string()))
    }

    /// The job's counters.
    pub fn counters(&self) -> &Counters {
        &self.0.counters
    }

    /// The counter called `name`.
    pub fn counter(&self, name: &str) -> Counter {
        self.0.counters.get(name)
    }

    /// What the `input bytes` counter will reach, as far as the sources know it.
    pub fn expected_bytes(&self) -> &Counter {
        &self.0.expected_bytes
    }

    /// What each actor is doing.
    pub fn gauges(&self) -> &Gauges {
        &self.0.gauges
    }

    /// Ends the job at once, with no output.
    pub fn cancel(&self) {
        self.raise(&self.0.cancelled);
    }

    /// Fails if the job was cancelled. Long loops outside the actors call this.
    pub fn check_cancelled(&self) -> Result<()> {
        if self.0.cancelled.load(SeqCst) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Asks endless sources to end, so that the job emits what is open and succeeds.
    pub fn stop(&self) {
        self.raise(&self.0.stopping);
    }

    /// Does what Ctrl-C should: it [stops](Context::stop) a stream, and [cancels](Context::cancel) any other job.
    pub fn interrupt(&self) {
        if self.is_stream() { self.stop() } else { self.cancel() }
    }

    /// Notes that the job has an input that may never end.
    pub fn note_stream(&self) {
        self.0.is_stream.store(true, SeqCst);
    }

    /// Whether the job is known to have an input that may never end.
    pub fn is_stream(&self) -> bool {
        self.0.is_stream.load(SeqCst)
    }

    /// Whether [`Context::stop`] was called.
    pub fn is_stopping(&self) -> bool {
        self.0.stopping.load(SeqCst)
    }

    /// Wakes `waker` at the next call to [`Context::cancel`] or [`Context::stop`]. Check for those after this call.
    pub fn watch(&self, waker: &Waker) {
        let mut watchers = self.0.watchers.lock();
        if !watchers.iter().any(|known| known.will_wake(waker)) {
            watchers.push(waker.clone());
        }
    }

    fn raise(&self, flag: &AtomicBool) {
        flag.store(true, SeqCst);
        let watchers = std::mem::take(&mut *self.0.watchers.lock());
        watchers.into_iter().for_each(Waker::wake);
    }
}

/// `/tmp` is often kept in memory, where a spill would free nothing; `/var/tmp` is on disk by convention.
fn default_temp_dir() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { std::env::temp_dir() }
}
