//! The output of a job that takes checkpoints.
//!
//! A stream's parts wait in a hidden folder, in a numbered *lot* for each checkpoint. A lot is moved into view once its
//! checkpoint is committed. After a crash, the lots that the checkpoint knows are moved, and the others are removed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrun_engine::{
    Checkpoints, Context, Error, Occasion, Packet, Result, Saved, Sink, Snapshot, batch_bytes, sync_path,
};
use walkdir::WalkDir;

use super::Output;
use super::folder::PartFiles;
use super::parts::{Contents, PENDING, SUCCESS};
use super::rolling::{ROLL_BYTES, publish};
use super::staging;
use super::target::{FolderTarget, Kind, Target};

/// The file in [`PENDING`] that names the job whose folder this is.
const OWNER: &str = "job";

/// The name under which a checkpoint folder remembers what a bounded job wrote.
const WRITTEN: &str = "bounded output";

impl Output {
    /// This output as a job that takes checkpoints sees it: what an earlier run of that job wrote is not in its way.
    #[doc(hidden)]
    pub fn for_job(&self, context: &Context) -> Result<Output> {
        let Some(checkpoints) = context.checkpoints() else { return Ok(self.clone()) };
        context.identify("the output", if self.kind == Kind::Folder { "a folder" } else { "no folder" })?;
        self.format.iter().try_for_each(|format| context.identify("--output-format", format.name()))?;
        if !self.partition_by.is_empty() {
            context.identify("--partition-by", self.partition_by.join(","))?;
        }
        let Ok(target) = Target::resolve(&self.path, self.kind) else { return Ok(self.clone()) };
        if let (Target::Folder(folder), Ok(own)) = (&target, checkpoints.folder().canonicalize())
            && own.starts_with(&folder.place.real)
        {
            let place = checkpoints.folder().display();
            return Err(Error::Usage(format!(
                "the checkpoint folder {place} is in the output folder; put it beside that"
            )));
        }
        let seal = seal_of(&target);
        let was_written = seal.map_or(Ok(false), |seal| was_written(&seal, checkpoints))?;
        let is_resumed = matches!(&target, Target::Folder(folder) if is_resumed(&folder.place.real, checkpoints));
        Ok(Output { overwrite: self.overwrite || was_written, is_resumed, ..self.clone() })
    }
}

/// Whether `folder` is the one that the stream which is resumed has written to.
fn is_resumed(folder: &Path, checkpoints: &Checkpoints) -> bool {
    let owner = fs::read_to_string(folder.join(PENDING).join(OWNER));
    checkpoints.resumed_from() > 0 && owner.is_ok_and(|owner| owner == checkpoints.job())
}

pub(super) struct ResumableSink {
    target: Arc<FolderTarget>,
    files: PartFiles,
    checkpoints: Arc<Checkpoints>,
    /// Until the first checkpoint makes the folder the job's own: whether it may hold another job's parts.
    overwrite: Option<bool>,
    /// The serial number in the name of the lot under way, which is that of its first files.
    lot: u64,
    file_bytes: usize,
    _lock: Option<File>,
}

impl ResumableSink {
    pub fn new(
        target: FolderTarget,
        files: PartFiles,
        overwrite: bool,
        checkpoints: &Arc<Checkpoints>,
    ) -> Result<Self> {
        let is_new = checkpoints.resumed_from() == 0;
        if !is_new && !is_resumed(&target.place.real, checkpoints) {
            let given = target.place.given.display();
            return Err(checkpoints.other_job(&format!("it did not write to {given}, or that folder has been removed")));
        }
        let (target, checkpoints, overwrite) = (Arc::new(target), checkpoints.clone(), is_new.then_some(overwrite));
        Ok(ResumableSink { target, files, checkpoints, overwrite, lot: 0, file_bytes: 0, _lock: None })
    }

    fn pending(&self) -> PathBuf {
        self.target.place.real.join(PENDING)
    }

    fn lot_folder(&self) -> PathBuf {
        self.pending().join(self.lot.to_string())
    }

    /// Completes the files under way.
    fn roll(&mut self) -> Result<()> {
        if !self.files.finish(&self.lot_folder())?.is_empty() {
            self.files.serial = self.files.serial.map(|serial| serial + 1);
        }
        self.file_bytes = 0;
        Ok(())
    }

    fn recover(&mut self) -> io::Result<()> {
        let (folder, pending) = (&self.target.place.real, self.pending());
        let made = pending.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(&pending)?;
        pending.ancestors().skip(1).take(made).try_for_each(sync_path)?;
        let lock = File::open(&pending)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another job is writing to this folder"));
        }
        if self.overwrite.is_none() && folder.join(SUCCESS).exists() {
            fs::remove_file(folder.join(SUCCESS))?;
        }
        for entry in fs::read_dir(&pending)? {
            let path = entry?.path();
            match path.file_name().and_then(|name| name.to_str()?.parse::<u64>().ok()) {
                Some(lot) if lot < self.lot => publish_lot(&path, folder)?,
                Some(_) => staging::remove(&path)?,
                None => {}
            }
        }
        self._lock = Some(lock);
        Ok(())
    }
}

/// Makes `target` the folder of `job`.
fn claim(target: &FolderTarget, overwrite: bool, job: &str) -> Result<()> {
    let (contents, pending) = (target.check(overwrite)?, target.place.real.join(PENDING));
    let claim = || {
        if contents == Contents::Parts {
            target.clear(&[PENDING])?;
        }
        fs::write(pending.join(OWNER), job)?;
        [&pending.join(OWNER), &pending, &target.place.real].into_iter().try_for_each(|path| sync_path(path))
    };
    claim().map_err(|cause| target.place.failed(cause))
}

fn sync_lot(lot: &Path) -> io::Result<()> {
    WalkDir::new(lot).into_iter().try_for_each(|entry| sync_path(entry?.path()))?;
    lot.parent().map_or(Ok(()), sync_path)
}

/// Moves what is left of `lot` into `folder`, in the order of the names.
fn publish_lot(lot: &Path, folder: &Path) -> io::Result<()> {
    let (mut files, mut folders) = (Vec::new(), Vec::new());
    for entry in WalkDir::new(lot).sort_by_file_name() {
        let entry = entry?;
        let within = entry.path().strip_prefix(lot).unwrap_or(entry.path()).to_path_buf();
        if entry.file_type().is_dir() { folders.push(within) } else { files.push(within) }
    }
    publish(lot, folder, &files)?;
    for within in folders {
        // Whoever takes the parts may have taken their folder too.
        sync_path(&folder.join(within))
            .or_else(|cause| (cause.kind() == ErrorKind::NotFound).then_some(()).ok_or(cause))?;
    }
    fs::remove_dir(lot)
}

impl Sink for ResumableSink {
    fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.lot = saved.get("next serial")?.unwrap_or(0);
        self.files.serial = Some(self.lot);
        self.recover().map_err(|cause| self.target.place.failed(cause))
    }

    fn write(&mut self, packet: Packet) -> Result<()> {
        if !self.files.accepts(&packet)? {
            self.roll()?;
        }
        self.files.append(&self.lot_folder(), &packet)?;
        self.file_bytes += batch_bytes(&packet.batch);
        if self.file_bytes >= ROLL_BYTES { self.roll() } else { Ok(()) }
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.roll()?;
        if let Some(overwrite) = self.overwrite.take() {
            let (target, job) = (self.target.clone(), self.checkpoints.job().to_string());
            snapshot.before_commit(move || claim(&target, overwrite, &job));
        }
        let (lot, next) = (self.lot_folder(), self.files.serial.unwrap_or(0));
        if std::mem::replace(&mut self.lot, next) != next {
            let (target, same_lot) = (self.target.clone(), lot.clone());
            snapshot.before_commit(move || sync_lot(&same_lot).map_err(|cause| target.place.failed(cause)));
            let target = self.target.clone();
            snapshot.after_commit(move || {
                publish_lot(&lot, &target.place.real).map_err(|cause| target.place.failed(cause))
            });
        }
        snapshot.set("next serial", next)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        if self.checkpoints.occasion() == Occasion::Stop {
            return Ok(());
        }
        File::create(self.target.place.real.join(SUCCESS)).map(drop).map_err(|cause| self.target.place.failed(cause))
    }
}

/// The file that a bounded job's commit puts in place last.
pub(super) fn seal_of(target: &Target) -> Option<PathBuf> {
    match target {
        Target::Device(_) | Target::Objects(_) => None,
        Target::File(file) => Some(file.0.real.clone()),
        Target::Folder(folder) => Some(folder.place.real.join(SUCCESS)),
    }
}

fn stamp(seal: &Path) -> Option<(u64, i64, i64)> {
    fs::metadata(seal).ok().map(|about| (about.ino(), about.mtime(), about.mtime_nsec()))
}

/// Whether `seal` is just what an earlier run of this bounded job left.
fn was_written(seal: &Path, checkpoints: &Checkpoints) -> Result<bool> {
    Ok(checkpoints.saved(WRITTEN).get("stamp")?.is_some_and(|written| Some(written) == stamp(seal)))
}

/// A bounded job's sink, which notes what it has committed, so that the same command may run again.
pub(super) struct Remembered {
    pub sink: Box<dyn Sink>,
    pub seal: PathBuf,
    pub checkpoints: Arc<Checkpoints>,
}

impl Sink for Remembered {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.sink.write(packet)
    }

    fn prepare(&mut self) -> Result<()> {
        self.sink.prepare()
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.sink.commit()?;
        let mut snapshot = Snapshot::default();
        stamp(&self.seal).iter().try_for_each(|stamp| snapshot.set("stamp", stamp))?;
        self.checkpoints.record(WRITTEN, snapshot)
    }
}
