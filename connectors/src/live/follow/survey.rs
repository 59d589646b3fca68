//! Finds the files that are to be followed, as they are now.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::fd::AsFd;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::mark::{FileId, Stamp, id_of};
use super::names::originals;
use crate::input::find_files;

/// A folder may change again within the tick of the clock that its time of change is from.
const COARSEST_CLOCK: Duration = Duration::from_secs(2);

/// A regular file.
#[derive(Clone, Debug)]
pub(super) struct Sighting {
    pub path: PathBuf,
    pub id: FileId,
    pub stamp: Stamp,
    /// Whether the user's paths lead to it. If not, it lies beside such a file and may be a rotation of it.
    pub is_named: bool,
}

impl Sighting {
    pub fn of(path: &Path, is_named: bool) -> Option<Sighting> {
        let about = fs::metadata(path).ok().filter(Metadata::is_file)?;
        Some(Sighting { path: path.into(), id: id_of(&about), stamp: Stamp::of(&about), is_named })
    }
}

pub(super) struct Survey {
    paths: Vec<PathBuf>,
    /// The files and folders that the job itself writes. Reading them would never end.
    own: Vec<PathBuf>,
    rotations: HashMap<PathBuf, Rotations>,
}

/// A folder's time of change, and the files in it that are named like rotations, with their originals.
type Rotations = (Option<SystemTime>, Vec<(PathBuf, PathBuf)>);

/// What is in `folder`, each with its inode.
fn list(folder: &Path) -> Vec<(PathBuf, u64)> {
    let entries = fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
    entries.map(|entry| (folder.join(entry.file_name()), entry.ino())).collect()
}

/// Lists each folder only once, however many files were lost from it.
#[derive(Default)]
pub(super) struct Siblings(HashMap<PathBuf, Vec<(PathBuf, u64)>>);

impl Siblings {
    pub fn of(&mut self, path: &Path) -> &[(PathBuf, u64)] {
        self.0.entry(path.parent().unwrap_or(path).into()).or_insert_with_key(|folder| list(folder))
    }
}

impl Survey {
    pub fn new(paths: Vec<PathBuf>, own: Vec<PathBuf>) -> Survey {
        Survey { paths, own, rotations: HashMap::new() }
    }

    /// The files that the paths name, and the rotations of those and of the `followed` paths.
    pub fn look<'a>(&mut self, followed: impl Iterator<Item = &'a Path>) -> Vec<Sighting> {
        let named = Vec::from_iter(self.paths.iter().flat_map(|path| find_files(path)));
        let mut sightings = Vec::from_iter(named.iter().filter_map(|path| Sighting::of(path, true)));

        let mut live: HashSet<&Path> = named.iter().chain(&self.paths).map(PathBuf::as_path).collect();
        live.extend(followed.map(|path| -> &Path { path }));
        let mut known = std::mem::take(&mut self.rotations);
        for path in &live {
            let Some(folder) = path.parent().filter(|folder| !self.rotations.contains_key(*folder)) else { continue };
            let changed = fs::metadata(Path::new(".").join(folder)).and_then(|about| about.modified()).ok();
            let listed = known.remove(folder).filter(|(since, _)| since.is_some() && *since == changed);
            let relist = || {
                let pairs = |(path, _): (PathBuf, u64)| {
                    originals(&path).into_iter().map(move |original| (path.clone(), original))
                };
                let is_settled = |time: &SystemTime| time.elapsed().is_ok_and(|age| age > COARSEST_CLOCK);
                (changed.filter(is_settled), list(folder).into_iter().flat_map(pairs).collect())
            };
            self.rotations.insert(folder.into(), listed.unwrap_or_else(relist));
        }
        let rotations = self.rotations.values().flat_map(|(_, rotations)| rotations);
        let rotations = rotations.filter(|(_, original)| live.contains(original.as_path()));
        sightings.extend(rotations.filter_map(|(path, _)| Sighting::of(path, false)));

        let mut seen = HashSet::new();
        sightings.retain(|sighting| seen.insert(sighting.id));
        sightings
    }

    /// Whether the job itself writes this file.
    pub fn is_own(&self, sighting: &Sighting) -> bool {
        let is_open_as = |descriptor: std::os::fd::BorrowedFd| {
            let about = descriptor.try_clone_to_owned().and_then(|own| fs::File::from(own).metadata());
            about.is_ok_and(|about| id_of(&about) == sighting.id)
        };
        let real = sighting.path.canonicalize().unwrap_or_default();
        let mut own = self.own.iter().filter_map(|own| own.canonicalize().ok());
        own.any(|own| real.starts_with(own))
            || is_open_as(std::io::stdout().as_fd())
            || is_open_as(std::io::stderr().as_fd())
    }
}
