//! Checkpoints: a stream's state and positions, saved together so that the job can go on after a crash.
//!
//! One checkpoint is taken like this:
//!
//! 1. When it is [due](Barriers::due), the source notes how far it has read, [begins](Barriers::begin) the checkpoint,
//!    and sends a barrier on every lane, behind all that it has read.
//! 2. Each actor waits for the barrier on all its links, gives its pending output, and fills a [`Snapshot`]. So do the
//!    sinks, and then whatever was [enlisted](Checkpoints::enlist).
//! 3. The source sends nothing until the barrier has [passed](Barriers::has_passed) the sinks. So all that any actor
//!    has done by then, even outside its links, belongs to the checkpoint, and nothing else does.
//! 4. While the job goes on, a thread of its own writes the snapshots, commits them by one rename, and publishes.

mod identity;
mod saving;
mod snapshot;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex};

use self::identity::Identity;
pub(crate) use self::saving::run_saving;
use self::snapshot::Task;
pub use self::snapshot::{Saved, Snapshot, StateFile};
pub use self::store::{CHECKPOINT_FORMAT, sync_path};
use self::store::{Slots, Store};
use crate::{Error, Result};

/// Where a job keeps its checkpoints, and how often it takes one.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// A folder for this job alone. It is made if it is missing.
    pub folder: PathBuf,
    /// The time from the start of one checkpoint to the next.
    pub every: Duration,
}

impl Checkpoint {
    /// A checkpoint in `folder` every 10 seconds.
    pub fn new(folder: impl Into<PathBuf>) -> Checkpoint {
        Checkpoint { folder: folder.into(), every: Duration::from_secs(10) }
    }

    /// Takes one this often. If writing them is slow, they are spaced out so that it takes at most half the time.
    pub fn every(self, every: Duration) -> Checkpoint {
        Checkpoint { every, ..self }
    }
}

/// The newest complete checkpoint of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LastCheckpoint {
    /// Its number, from 1. The count goes on when a job resumes.
    pub number: u64,
    /// When it was committed.
    pub time: SystemTime,
    /// The size of its state.
    pub bytes: u64,
    /// The time from its barrier until its output was published. It is zero for the one that the job resumed from.
    pub took: Duration,
}

type Enlisted = Box<dyn FnMut(&mut Snapshot) -> Result<()> + Send>;
type Gathered = BTreeMap<String, Vec<Snapshot>>;

/// A job's open checkpoint folder, from [`Context::checkpoints`](crate::Context::checkpoints).
pub struct Checkpoints {
    settings: Checkpoint,
    job: String,
    /// The checkpoint that the job started from.
    resumed: (u64, Slots),
    /// `None` once the job has ended, so that another may have the folder while handles on this one live on.
    store: Mutex<Option<Store>>,
    identity: Mutex<Identity>,
    enlisted: Mutex<Vec<(String, Enlisted)>>,
    names: Mutex<BTreeMap<String, usize>>,
    at_start: Mutex<Vec<Task>>,
    progress: Mutex<Progress>,
    changed: Condvar,
}

/// Why a checkpoint is taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Occasion {
    /// Its time has come.
    #[default]
    Due,
    /// The inputs have ended. The job then gives what is open, and its next run still has that state.
    End,
    /// The job was stopped. No operator is told that its input has ended, so what is open stays open.
    Stop,
}

#[derive(Default)]
struct Progress {
    phase: Phase,
    /// The number of the latest barrier.
    number: u64,
    gathered: Gathered,
    sinks_passed: usize,
    has_source: bool,
    occasion: Occasion,
    has_ended: bool,
    last: Option<LastCheckpoint>,
    waiting: Vec<Waker>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Resting,
    Due,
    /// The barrier has been on its way since then.
    Flowing(Instant),
    Passed(Instant, Gathered),
    Writing,
}

impl std::fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.settings.fmt(f)
    }
}

impl Checkpoints {
    pub(crate) fn open(settings: &Checkpoint) -> Result<Checkpoints> {
        let store = Store::open(&settings.folder)?;
        let manifest = store.manifest();
        let progress = Progress { number: manifest.number, last: manifest.last(), ..Progress::default() };
        Ok(Checkpoints {
            settings: settings.clone(),
            job: manifest.job.clone(),
            resumed: (manifest.number, manifest.slots.clone()),
            identity: Mutex::new(Identity::new((manifest.number > 0).then(|| manifest.identity.clone()))),
            store: Mutex::new(Some(store)),
            enlisted: Mutex::default(),
            names: Mutex::default(),
            at_start: Mutex::default(),
            progress: Mutex::new(progress),
            changed: Condvar::new(),
        })
    }

    pub(crate) fn close(&self) {
        self.enlisted.lock().clear();
        self.store.lock().take();
    }

    /// The folder, as the user named it.
    pub fn folder(&self) -> &Path {
        &self.settings.folder
    }

    /// A random name that the job keeps over all its runs, even before its first checkpoint.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// The number of the checkpoint that this run started from, or 0 if it started afresh.
    pub fn resumed_from(&self) -> u64 {
        self.resumed.0
    }

    /// The newest complete checkpoint, if there is one.
    pub fn last(&self) -> Option<LastCheckpoint> {
        self.progress.lock().last
    }

    /// Why the latest checkpoint was begun.
    pub fn occasion(&self) -> Occasion {
        self.progress.lock().occasion
    }

    /// What was last saved under `name`, by a source, by something enlisted, or by [`Checkpoints::record`].
    pub fn saved(&self, name: &str) -> Saved {
        Saved::new(self.folder(), name, self.resumed.1.get(name).cloned().unwrap_or_default(), (0, 1))
    }

    /// Saves `snapshot` under `name` at once, for what must survive a crash before the first checkpoint, such as the
    /// place where a source began. It is not for the time in which the actors run.
    pub fn record(&self, name: &str, snapshot: Snapshot) -> Result<()> {
        self.with_store(|store| store.commit(Gathered::from([(name.to_string(), vec![snapshot])]), None))
    }

    /// Has `save` called for each checkpoint, while no actor is at work, for state that several actors share.
    pub fn enlist(&self, name: &str, save: impl FnMut(&mut Snapshot) -> Result<()> + Send + 'static) {
        self.enlisted.lock().push((name.to_string(), Box::new(save)));
    }

    /// A name to save something of this `kind` under. Each run gives the same names in the same order.
    pub fn new_name(&self, kind: &str) -> String {
        format!("{kind}-{}", self.names.lock().entry(kind.into()).and_modify(|count| *count += 1).or_insert(1))
    }

    /// Has `task` run before the actors start, once the checkpoint is known to be this job's.
    pub fn at_start(&self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        self.at_start.lock().push(Box::new(task));
    }

    /// The means to take checkpoints, for the job's one live source.
    pub fn barriers(self: &Arc<Self>) -> Result<Barriers> {
        if std::mem::replace(&mut self.progress.lock().has_source, true) {
            return Err(Error::Usage(
                "a job with a checkpoint can read only one stream, of any number of inputs".into(),
            ));
        }
        Ok(Barriers(self.clone()))
    }

    pub(crate) fn identify(&self, what: &str, value: String) -> Result<()> {
        self.identity.lock().add(what, value).map_err(|difference| self.other_job(&difference))
    }

    /// The error for a checkpoint that another job took, given the `difference`.
    pub fn other_job(&self, difference: &str) -> Error {
        store::other_job(self.folder(), difference)
    }

    fn with_store<T>(&self, work: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
        self.store.lock().as_mut().map_or(Err(Error::Cancelled), work)
    }

    fn update<T>(&self, change: impl FnOnce(&mut Progress) -> T) -> T {
        let mut progress = self.progress.lock();
        let outcome = change(&mut progress);
        let waiting = std::mem::take(&mut progress.waiting);
        drop(progress);
        self.changed.notify_all();
        waiting.into_iter().for_each(Waker::wake);
        outcome
    }

    /// Whether `condition` holds. If not, `waker` is woken when it may.
    fn check(&self, waker: &Waker, condition: impl FnOnce(&Progress) -> bool) -> bool {
        let mut progress = self.progress.lock();
        let holds = condition(&progress);
        if !holds && !progress.waiting.iter().any(|known| known.will_wake(waker)) {
            progress.waiting.push(waker.clone());
        }
        holds
    }

    async fn until(&self, condition: impl Fn(&Progress) -> bool) {
        poll_fn(|task| if self.check(task.waker(), &condition) { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// Takes the snapshot of one lane of a stage.
    fn gather(&self, name: &str, (lane, lanes): (usize, usize), snapshot: Snapshot) {
        let gathered = &mut self.progress.lock().gathered;
        gathered.entry(name.to_string()).or_insert_with(|| (0..lanes).map(|_| Snapshot::default()).collect())[lane] =
            snapshot;
    }

    /// All snapshots since the last call, with those of what was enlisted.
    fn take_gathered(&self) -> Result<Gathered> {
        let mut gathered = std::mem::take(&mut self.progress.lock().gathered);
        for (name, save) in self.enlisted.lock().iter_mut() {
            let mut snapshot = Snapshot::default();
            save(&mut snapshot)?;
            gathered.insert(name.clone(), vec![snapshot]);
        }
        Ok(gathered)
    }

    /// The barrier has passed one of the job's `sinks`.
    fn pass_sink(&self, sinks: usize) -> Result<()> {
        let passed = self.update(|progress| {
            progress.sinks_passed += 1;
            progress.sinks_passed
        });
        if passed == sinks {
            let gathered = self.take_gathered()?;
            self.update(|progress| {
                if let Phase::Flowing(began) = progress.phase {
                    progress.phase = Phase::Passed(began, gathered);
                }
            });
        }
        Ok(())
    }

    fn write(&self, began: Instant, gathered: Gathered) -> Result<()> {
        let identity = self.identity.lock().facts();
        let last = self.with_store(|store| {
            store.commit(gathered, Some(identity))?;
            Ok(store.manifest().last())
        })?;
        self.update(|progress| {
            progress.last = last.map(|last| LastCheckpoint { took: began.elapsed(), ..last });
            progress.phase = Phase::Resting;
        });
        Ok(())
    }

    /// Says when checkpoints are due and writes them, until the actors have ended.
    fn keep_writing(&self) -> Result<()> {
        let mut due = Instant::now().checked_add(self.settings.every);
        loop {
            let mut progress = self.progress.lock();
            match (&mut progress.phase, due) {
                (Phase::Passed(began, gathered), _) => {
                    let (began, gathered, writing) = (*began, std::mem::take(gathered), Instant::now());
                    progress.phase = Phase::Writing;
                    drop(progress);
                    self.write(began, gathered)?;
                    due = began.checked_add(self.settings.every).map(|due| due.max(Instant::now() + writing.elapsed()));
                    continue;
                }
                (phase @ Phase::Resting, Some(due)) if Instant::now() >= due => {
                    *phase = Phase::Due;
                    drop(progress);
                    self.update(|_| ());
                    continue;
                }
                _ => {}
            }
            match (&progress.phase, due) {
                _ if progress.has_ended => return Ok(()),
                (Phase::Resting, Some(due)) => _ = self.changed.wait_until(&mut progress, due),
                _ => self.changed.wait(&mut progress),
            }
        }
    }
}

/// A live source's part in taking checkpoints.
#[derive(Clone, Debug)]
pub struct Barriers(Arc<Checkpoints>);

impl Barriers {
    /// Waits until a checkpoint is due. None is before the job's actors have started.
    pub async fn due(&self) {
        self.0.until(|progress| matches!(progress.phase, Phase::Due)).await;
    }

    /// Waits until no checkpoint is under way. A source that has ended or was stopped then begins its last one.
    pub async fn ready(&self) {
        self.0.until(|progress| matches!(progress.phase, Phase::Resting | Phase::Due)).await;
    }

    /// Begins a checkpoint that holds the source's `position` under `name`, and gives the number of its barrier.
    pub fn begin(&self, name: &str, position: Snapshot, occasion: Occasion) -> u64 {
        self.0.gather(name, (0, 1), position);
        self.0.update(|progress| {
            (progress.phase, progress.sinks_passed) = (Phase::Flowing(Instant::now()), 0);
            progress.occasion = occasion;
            progress.number += 1;
            progress.number
        })
    }

    /// Whether the source may go on after `barrier`. If not, `waker` is woken when it may.
    pub fn has_passed(&self, barrier: u64, waker: &Waker) -> bool {
        self.0.check(waker, |progress| progress.number > barrier || !matches!(progress.phase, Phase::Flowing(_)))
    }
}
