//! What an actor puts in a checkpoint, and what it gets back.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_core::Serialize;
use serde_core::de::DeserializeOwned;
use serde_json::Value;

use super::store::{self, Part, Written};
use crate::{Error, Result};

pub(super) type Task = Box<dyn FnOnce() -> Result<()> + Send>;
type Fill = Box<dyn FnOnce(&mut (dyn Write + Send)) -> Result<()> + Send>;

/// One actor's share of one checkpoint. It replaces all that the actor saved before.
#[derive(Default)]
pub struct Snapshot {
    pub(super) values: BTreeMap<String, Value>,
    pub(super) tables: BTreeMap<String, Vec<StateFile>>,
    pub(super) before_commit: Vec<Task>,
    pub(super) after_commit: Vec<Task>,
}

impl Snapshot {
    /// Saves a small value, as JSON: numbers, text, and tuples, lists, options and maps of them. It is stored in the
    /// clear, so it must hold no secret.
    pub fn set(&mut self, key: &str, value: impl Serialize) -> Result<()> {
        let value = serde_json::to_value(value).map_err(|cause| Error::Data(format!("saving '{key}': {cause}")))?;
        self.values.insert(key.to_string(), value);
        Ok(())
    }

    /// Adds `file` to those of `table`.
    pub fn add(&mut self, table: &str, file: &StateFile) {
        self.tables.entry(table.to_string()).or_default().push(file.clone());
    }

    /// Has `task` run in the background before the checkpoint is committed, as to make pending output durable.
    pub fn before_commit(&mut self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        self.before_commit.push(Box::new(task));
    }

    /// Has `task` run in the background once the checkpoint is committed, and before the next one begins, as to
    /// publish pending output. A crash may come first, so whoever restores the snapshot must finish that work.
    pub fn after_commit(&mut self, task: impl FnOnce() -> Result<()> + Send + 'static) {
        self.after_commit.push(Box::new(task));
    }
}

/// A Parquet file of state, which never changes. It is written once, however many checkpoints in a row hold it.
#[derive(Clone)]
pub struct StateFile(pub(super) Arc<Mutex<(Option<Fill>, Option<Written>)>>);

impl StateFile {
    /// The file that `fill` will write, in the background.
    pub fn new(fill: impl FnOnce(&mut (dyn Write + Send)) -> Result<()> + Send + 'static) -> StateFile {
        StateFile(Arc::new(Mutex::new((Some(Box::new(fill)), None))))
    }
}

/// What all the lanes of a stage saved in the checkpoint that the job resumes. It is empty for a new job.
#[derive(Clone, Debug)]
pub struct Saved {
    folder: PathBuf,
    name: String,
    parts: Vec<Part>,
    lane: (usize, usize),
}

impl Saved {
    pub(super) fn new(folder: &Path, name: &str, parts: Vec<Part>, lane: (usize, usize)) -> Saved {
        Saved { folder: folder.into(), name: name.into(), parts, lane }
    }

    /// The lane of the actor that restores it, and how many its stage has now.
    pub fn lane(&self) -> (usize, usize) {
        self.lane
    }

    /// How many lanes saved it.
    pub fn lanes_before(&self) -> usize {
        self.parts.len()
    }

    /// The value that [`Snapshot::set`] was given for `key`, on the first lane that gave one.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.parts.iter().find_map(|part| part.values.get(key));
        value.map(|value| T::deserialize(value).map_err(|cause| self.misfit(&format!("{key}: {cause}")))).transpose()
    }

    /// The files that one earlier lane added to `table`, in order. Their checksums have been verified.
    pub fn files(&self, lane: usize, table: &str) -> Vec<PathBuf> {
        let files = self.parts.get(lane).and_then(|part| part.tables.get(table));
        files.into_iter().flatten().map(|file| self.folder.join(&file.name)).collect()
    }

    /// The error for state that is sound, but not of the kind that this actor keeps.
    pub fn misfit(&self, cause: &str) -> Error {
        store::other_job(&self.folder, &format!("the state of its {} does not fit ({cause})", self.name))
    }
}
