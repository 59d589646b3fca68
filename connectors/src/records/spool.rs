//! Holds rows that were set aside until a checkpoint covers them, so that each reaches its file exactly once.
//!
//! The rows of each checkpoint are in a file of their own in the checkpoint folder. It starts with the offset at which
//! they go in the user's file, once that is known, so a crash in the middle of the copy is mended by finishing it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use millrun_engine::{Checkpoints, IoContext, Result, Snapshot, sync_path};

const UNPLACED: u64 = u64::MAX;
const OFFSET_BYTES: u64 = size_of::<u64>() as u64;

/// The user's file, and the line that it starts with.
#[derive(Clone, Debug)]
pub(super) struct Destination {
    pub path: PathBuf,
    pub header: String,
}

#[derive(Debug)]
pub(super) struct Spool {
    folder: PathBuf,
    name: String,
    destination: Destination,
    /// The number of the file under way.
    serial: u64,
    file: Option<File>,
}

impl Spool {
    /// The spool that `checkpoints` knows as `name`. Rows that an earlier run has committed go out when the job starts.
    pub fn open(name: &str, destination: Destination, checkpoints: &Checkpoints) -> Result<Spool> {
        let serial = checkpoints.saved(name).get("next serial")?.unwrap_or(0);
        let spool = Spool { folder: checkpoints.folder().into(), name: name.into(), destination, serial, file: None };
        // The rows of a checkpoint that was being written, and those that came meanwhile.
        (serial..=serial + 1).try_for_each(|serial| remove_if_there(&spool.path(serial)))?;
        if let Some(committed) = serial.checked_sub(1).map(|serial| spool.path(serial)).filter(|path| path.exists()) {
            let destination = spool.destination.clone();
            checkpoints.at_start(move || destination.publish(&committed));
        }
        Ok(spool)
    }

    fn path(&self, serial: u64) -> PathBuf {
        self.folder.join(format!("{}-{serial}.pending", self.name))
    }

    pub fn append(&mut self, text: &str) -> Result<()> {
        let path = self.path(self.serial);
        let create = || File::create(&path).and_then(|mut file| file.write_all(&UNPLACED.to_le_bytes()).map(|()| file));
        let file = self.file.take().map_or_else(create, Ok).at(path.display())?;
        self.file.insert(file).write_all(text.as_bytes()).at(path.display())
    }

    /// Drops the rows that no checkpoint has yet.
    pub fn rewind(&mut self) -> Result<()> {
        self.file = None;
        remove_if_there(&self.path(self.serial))
    }

    /// Puts the rows so far in a checkpoint. If the user's file `is_stale`, it is emptied first.
    pub fn save(&mut self, is_stale: bool, snapshot: &mut Snapshot) -> Result<()> {
        if is_stale {
            let path = self.destination.path.clone();
            snapshot.before_commit(move || File::create(&path).and_then(|file| file.sync_all()).at(path.display()));
        }
        if let Some(file) = self.file.take() {
            let (path, folder, destination) = (self.path(self.serial), self.folder.clone(), self.destination.clone());
            let place = path.display().to_string();
            snapshot.before_commit(move || file.sync_all().and_then(|()| sync_path(&folder)).at(place));
            snapshot.after_commit(move || destination.publish(&path));
            self.serial += 1;
        }
        snapshot.set("next serial", self.serial)
    }
}

fn remove_if_there(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.at(path.display()),
    }
}

impl Destination {
    fn publish(&self, pending: &Path) -> Result<()> {
        self.copy(pending).at(format!("adding {} to {}", pending.display(), self.path.display()))
    }

    fn copy(&self, pending: &Path) -> io::Result<()> {
        let (mut rows, mut offset) = (OpenOptions::new().read(true).write(true).open(pending)?, [0; _]);
        rows.read_exact(&mut offset)?;
        let folder = self.path.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(folder)?;
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(&self.path)?;
        if file.metadata()?.len() == 0 {
            file.write_all(self.header.as_bytes())?;
            folder.ancestors().take(2).try_for_each(sync_path)?;
        }
        let copied = already_copied(&rows, &file, u64::from_le_bytes(offset))?;
        if copied == 0 {
            rows.write_all_at(&file.metadata()?.len().to_le_bytes(), 0)?;
            rows.sync_data()?;
        }
        rows.seek(SeekFrom::Start(OFFSET_BYTES + copied))?;
        io::copy(&mut rows, &mut file)?;
        file.sync_all()?;
        fs::remove_file(pending)
    }
}

/// How many bytes of `rows` are in `file` at `offset`, if the copy is complete or stopped at the file's end.
fn already_copied(rows: &File, mut file: &File, offset: u64) -> io::Result<u64> {
    if offset >= file.metadata()?.len() {
        return Ok(0);
    }
    file.seek(SeekFrom::Start(offset))?;
    let mut pairs = BufReader::new(rows).bytes().zip(BufReader::new(file).bytes());
    let counted = pairs.try_fold(Some(0), |count, (ours, theirs)| {
        let is_same = ours? == theirs?;
        io::Result::Ok(count.filter(|_| is_same).map(|count| count + 1))
    });
    Ok(counted?.unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_was_cut_short_anywhere_is_finished() {
        let folder = tempfile::tempdir().unwrap();
        let (pending, path) = (folder.path().join("pending"), folder.path().join("bad.csv"));
        let destination = Destination { path: path.clone(), header: "head\n".into() };
        let publish = |offset: u64, before: &str| {
            fs::write(&pending, [&offset.to_le_bytes()[..], b"row\nrow\n"].concat()).unwrap();
            fs::write(&path, before).unwrap();
            destination.publish(&pending).unwrap();
            assert!(!pending.exists());
            fs::read_to_string(&path).unwrap()
        };
        let whole = "head\nrow\nrow\nrow\n";
        (9..=whole.len()).for_each(|cut| assert_eq!(publish(9, &whole[..cut]), whole));
        assert_eq!(publish(UNPLACED, "head\nrow\n"), whole);
        assert_eq!(publish(9, ""), "head\nrow\nrow\n");
        assert_eq!(publish(5, "head\nother\n"), "head\nother\nrow\nrow\n");
    }
}
