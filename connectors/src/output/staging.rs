//! The hidden file or folder that output is written to before it gets its name.
//!
//! Its job holds a lock on it. The system releases that however the job ends, so one that can be locked was left by a
//! killed job, and the next job to write beside it removes it.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const PREFIX: &str = ".millrun-";
const SUFFIX: &str = ".tmp";
const RANDOM_CHARACTERS: usize = 10;

pub(super) fn is_staging(name: &str) -> bool {
    let random = name.strip_prefix(PREFIX).and_then(|name| name.strip_suffix(SUFFIX));
    random.is_some_and(|random| random.len() == RANDOM_CHARACTERS)
}

/// A hidden file or folder that lasts no longer than its job.
///
/// On drop, whatever is at its path is removed, and so are the folders made for it, if they are empty.
pub struct Staging {
    path: PathBuf,
    handle: File,
    made: MadeFolders,
}

/// Folders that did not exist before, the innermost first.
struct MadeFolders(Vec<PathBuf>);

impl Drop for MadeFolders {
    fn drop(&mut self) {
        let _ = self.0.iter().try_for_each(fs::remove_dir);
    }
}

impl Staging {
    pub(super) fn file(parent: &Path) -> io::Result<Staging> {
        Staging::new(parent, |path| OpenOptions::new().write(true).create_new(true).open(path))
    }

    pub(super) fn folder(parent: &Path) -> io::Result<Staging> {
        Staging::new(parent, |path| fs::create_dir(path).and_then(|()| File::open(path)))
    }

    /// A folder in `parent` that only this user can open.
    pub fn private_folder(parent: &Path) -> io::Result<Staging> {
        Staging::new(parent, |path| DirBuilder::new().mode(0o700).create(path).and_then(|()| File::open(path)))
    }

    fn new(parent: &Path, create: impl Fn(&Path) -> io::Result<File>) -> io::Result<Staging> {
        let made = MadeFolders(parent.ancestors().take_while(|folder| !folder.exists()).map(Into::into).collect());
        fs::create_dir_all(parent)?;
        sweep(parent);
        let create_locked = |path: &Path| {
            let handle = create(path)?;
            // Where there are no locks, nothing is swept either.
            let _ = handle.lock();
            // Another job's sweep may have come before the lock. This error asks for another name.
            if path.exists() { Ok(handle) } else { Err(io::ErrorKind::AlreadyExists.into()) }
        };
        let mut names = tempfile::Builder::new();
        names.prefix(PREFIX).suffix(SUFFIX).rand_bytes(RANDOM_CHARACTERS).disable_cleanup(true);
        let (handle, path) = names.make_in(parent, create_locked)?.into_parts();
        Ok(Staging { path: path.to_path_buf(), handle, made })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn handle(&self) -> &File {
        &self.handle
    }

    /// Takes on the permissions of what it is to replace, so that private output stays private.
    pub(super) fn imitate(&self, old: &Path) {
        if let Ok(old) = fs::metadata(old) {
            // Some file systems have no permissions to set.
            let _ = self.handle.set_permissions(old.permissions());
        }
    }

    /// Swaps places with the folder at `target`, which is then removed on drop.
    pub(super) fn replace_folder(&self, target: &Path) -> io::Result<()> {
        if let Some(outcome) = rename_atomically(&self.path, target, Rename::Exchange) {
            return outcome;
        }
        // Should the job be killed in between, the old output stays under a name that no sweep removes.
        let aside = self.path.with_extension("old");
        fs::rename(target, &aside)?;
        fs::rename(&self.path, target).inspect_err(|_| drop(fs::rename(&aside, target)))?;
        fs::rename(&aside, &self.path)
    }

    /// Keeps the folders that were made for it, even if they are empty.
    pub(super) fn keep_parents(&mut self) {
        self.made.0.clear();
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // After a commit there is nothing here; anything that can't be removed is left to a later sweep.
        let _ = remove(&self.path);
    }
}

/// Removes a file, or a folder with all that it holds.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// Removes what killed jobs left in `folder`, as far as that is allowed.
pub(super) fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_staging)
            && entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir())
            && let Ok(handle) = File::open(entry.path())
            && handle.try_lock().is_ok()
        {
            let _ = remove(&entry.path());
        }
    }
}

/// Renames `from`, or fails with [`io::ErrorKind::AlreadyExists`].
pub(super) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    rename_atomically(from, to, Rename::New).unwrap_or_else(|| match fs::symlink_metadata(to) {
        Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
        Err(_) => fs::rename(from, to),
    })
}

enum Rename {
    New,
    Exchange,
}

/// `None` if the file system can't do it in one step.
#[cfg(any(target_os = "linux", target_vendor = "apple"))]
fn rename_atomically(from: &Path, to: &Path, how: Rename) -> Option<io::Result<()>> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    use rustix::io::Errno;
    let flags = match how {
        Rename::New => RenameFlags::NOREPLACE,
        Rename::Exchange => RenameFlags::EXCHANGE,
    };
    match renameat_with(CWD, from, CWD, to, flags) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => None,
        outcome => Some(outcome.map_err(io::Error::from)),
    }
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
fn rename_atomically(_: &Path, _: &Path, _: Rename) -> Option<io::Result<()>> {
    None
}
