//! A stream's folder, in which each part appears once it is complete.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use millrun_engine::{Packet, Result, Sink, batch_bytes};

use super::folder::PartFiles;
use super::parts::{Contents, REJECTED, SUCCESS};
use super::staging::{Staging, rename_new};
use super::target::FolderTarget;

/// Rows wait this long at most, give or take a flush, so that a busy stream does not make a file for each.
const ROLL_EVERY: Duration = Duration::from_secs(1);

pub(super) const ROLL_BYTES: usize = 128 << 20;

pub(super) struct RollingSink {
    target: FolderTarget,
    files: PartFiles,
    staging: Staging,
    overwrite: bool,
    last_roll: Option<Instant>,
    unpublished_bytes: usize,
}

impl RollingSink {
    pub fn new(target: FolderTarget, mut files: PartFiles, overwrite: bool) -> Result<Self> {
        let staging = Staging::folder(&target.place.real).map_err(|cause| target.place.failed(cause))?;
        files.serial = Some(0);
        Ok(RollingSink { target, files, staging, overwrite, last_roll: None, unpublished_bytes: 0 })
    }

    fn roll(&mut self) -> Result<()> {
        let finished = self.files.finish(self.staging.path())?;
        // An earlier job's parts stay until this one has something to show.
        if self.last_roll.is_none() && self.target.check(self.overwrite)? == Contents::Parts {
            self.target.clear(&[REJECTED]).map_err(|cause| self.target.place.failed(cause))?;
        }
        publish(self.staging.path(), &self.target.place.real, &finished)
            .map_err(|cause| self.target.place.failed(cause))?;
        self.staging.keep_parents();
        self.files.serial = self.files.serial.map(|serial| serial + 1);
        self.last_roll = Some(Instant::now());
        self.unpublished_bytes = 0;
        Ok(())
    }
}

pub(super) fn publish(from: &Path, to: &Path, files: &[PathBuf]) -> io::Result<()> {
    for file in files {
        let published = to.join(file);
        published.parent().map_or(Ok(()), fs::create_dir_all)?;
        rename_new(&from.join(file), &published)?;
    }
    // What is left is the empty `key=value` folders.
    fs::read_dir(from)?.try_for_each(|entry| fs::remove_dir_all(entry?.path()))
}

impl Sink for RollingSink {
    fn write(&mut self, packet: Packet) -> Result<()> {
        if !self.files.accepts(&packet)? {
            self.roll()?;
        }
        self.files.append(self.staging.path(), &packet)?;
        self.unpublished_bytes += batch_bytes(&packet.batch);
        if self.unpublished_bytes >= ROLL_BYTES { self.roll() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let is_due = self.last_roll.is_none_or(|last| last.elapsed() >= ROLL_EVERY);
        if is_due && !self.files.is_empty() { self.roll() } else { Ok(()) }
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        self.roll()?;
        File::create(self.target.place.real.join(SUCCESS)).map(drop).map_err(|cause| self.target.place.failed(cause))
    }
}
