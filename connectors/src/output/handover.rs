//! Output on a cluster: any number of attempts write files that nobody sees, and one process commits some of them.
//!
//! An attempt that succeeds gives a receipt: the path that it wrote to, or its unfinished uploads. The committing
//! process plans the usual sink, and gives it one receipt for each task in place of rows.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrun_engine::{Error, IoContext, Packet, Result, Sink};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Output;
use super::single::Device;
use super::staging::Staging;
use super::target::{Kind, Target};

/// Where tasks leave a job's output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Depot {
    place: Place,
    /// The number of parts, if each has files of its own.
    pub parts: Option<usize>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
enum Place {
    /// The committing process is sent the encoded rows, and writes them itself.
    #[default]
    Nowhere,
    /// Likewise, and its standard output is a terminal.
    Terminal,
    Folder(OsString),
    S3,
}

impl Depot {
    /// Whether tasks write the output, and give receipts.
    pub fn is_written_by_tasks(&self) -> bool {
        matches!(self.place, Place::Folder(_) | Place::S3)
    }
}

/// The part that one process has in a job's output. The default is that of the process that commits.
#[derive(Clone, Debug, Default)]
pub struct Handover {
    /// In a task, a number that no other attempt has.
    attempt: Option<u64>,
    depot: Arc<Mutex<Depot>>,
    pub(super) receipt: Arc<Mutex<Vec<u8>>>,
}

impl Handover {
    /// The part of a task's `attempt`.
    pub fn of_task(depot: Depot, attempt: u64) -> Handover {
        Handover { attempt: Some(attempt), depot: Arc::new(Mutex::new(depot)), ..Handover::default() }
    }

    /// What tasks must know, once the output is planned.
    pub fn depot(&self) -> Depot {
        self.depot.lock().clone()
    }

    /// What a task has written, once its sink has committed.
    pub fn receipt(&self) -> Vec<u8> {
        self.receipt.lock().clone()
    }

    pub(super) fn is_task(&self) -> bool {
        self.attempt.is_some()
    }

    pub(super) fn is_terminal(&self) -> bool {
        matches!(self.depot.lock().place, Place::Terminal)
    }

    pub(super) fn open_s3(&self, parts: Option<usize>) {
        *self.depot.lock() = Depot { place: Place::S3, parts };
    }
}

impl Output {
    /// This output, for a process with the part that `handover` says.
    #[doc(hidden)]
    pub fn shared(&self, handover: &Handover) -> Result<Output> {
        let mut output = Output { handover: Some(handover.clone()), ..self.clone() };
        let Some(attempt) = handover.attempt else {
            let is_stdout = matches!(Target::resolve(&self.path, self.kind)?, Target::Device(Device::Stdout));
            if is_stdout && io::stdout().is_terminal() {
                handover.depot.lock().place = Place::Terminal;
            }
            return Ok(output);
        };
        let Depot { place, parts } = handover.depot();
        output.lazy = true;
        output.kind = match place {
            Place::Nowhere | Place::Terminal => Kind::Stdout,
            _ if parts.is_some() => Kind::Folder,
            _ => Kind::File,
        };
        if let Place::Folder(folder) = place {
            if !Path::new(&folder).is_dir() {
                let advice = "write to S3, or to a file system that every machine mounts at the same path";
                let path = self.path.display();
                return Err(Error::User(format!("an executor can't see the place of {path}; {advice}").into()));
            }
            // The name tells the format.
            let name = self.path.file_name().unwrap_or(OsStr::new("output"));
            output.path = Path::new(&folder).join(format!("{attempt:016x}")).join(name);
            *handover.receipt.lock() = output.path.as_os_str().as_bytes().to_vec();
        }
        Ok(output)
    }

    /// `sink`, which writes at `staged`, or one that fills that place with the tasks' files.
    pub(super) fn adopting(
        &self,
        staged: PathBuf,
        sink: impl Sink + 'static,
        parts: Option<usize>,
    ) -> Result<Box<dyn Sink>> {
        let Some(handover) = self.handover.as_ref().filter(|handover| !handover.is_task()) else {
            return Ok(Box::new(sink));
        };
        // Attempts that were given up may write on for a while, so they stay out of what will be committed.
        let attempts = Staging::folder(staged.parent().unwrap_or(&staged)).at(self.path.display())?;
        *handover.depot.lock() = Depot { place: Place::Folder(attempts.path().into()), parts };
        let (shown, written) = (self.path.clone(), Vec::new());
        Ok(Box::new(Adopting { attempts, sink: Box::new(sink), shown, staged, written }))
    }
}

struct Adopting {
    /// It is dropped first, so that the sink can remove the folders that it made.
    attempts: Staging,
    sink: Box<dyn Sink>,
    shown: PathBuf,
    staged: PathBuf,
    written: Vec<PathBuf>,
}

impl Sink for Adopting {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.written.push(OsStr::from_bytes(&packet.bytes()?).into());
        Ok(())
    }

    fn prepare(&mut self) -> Result<()> {
        // The sink writes the output of no rows, whose files are then replaced.
        self.sink.prepare()?;
        let moved = self.written.iter().try_for_each(|written| move_over(written, &self.staged));
        moved.at(format_args!("collecting {} from {}", self.shown.display(), self.attempts.path().display()))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.sink.commit()
    }
}

/// Moves a file, or what a folder holds, over what `to` has of the same names.
fn move_over(from: &Path, to: &Path) -> io::Result<()> {
    match fs::metadata(to) {
        Ok(there) if there.is_dir() => fs::read_dir(from)?.try_for_each(|entry| {
            let name = entry?.file_name();
            move_over(&from.join(&name), &to.join(&name))
        }),
        Ok(there) => {
            // An executor may be another user, whose files keep their own permissions.
            let _ = fs::set_permissions(from, there.permissions());
            fs::rename(from, to)
        }
        Err(_) => fs::rename(from, to),
    }
}
