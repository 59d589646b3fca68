//! A batch job's folder of parts.

use std::collections::hash_map::Entry;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use millrun_engine::{Error, IoContext, Packet, Result, Share, Sink};

use super::encode::Address;
use super::frame::{Frame, Layout};
use super::parts::{Contents, PartNames, SUCCESS};
use super::staging::{Staging, rename_new, sweep};
use super::target::FolderTarget;

/// About what a file under way takes in memory, beyond its footer.
const FILE_BYTES: usize = 1024;

/// Files are not cut short to save less memory than this.
const LEAST_KEPT_BYTES: usize = 8 << 20;

/// The parts under way in a staging folder. Only one is open at a time: opening costs little beside a piece.
pub(super) struct PartFiles {
    /// The output folder as the user named it.
    shown: PathBuf,
    layout: Layout,
    names: PartNames,
    parts: usize,
    /// The number in the names of new files, if a part may have several.
    pub serial: Option<u64>,
    /// Each file's path within the folder.
    frames: HashMap<Address, (PathBuf, Frame)>,
    open: Option<(Address, File)>,
    kept_bytes: usize,
}

impl PartFiles {
    pub fn new(target: &FolderTarget, layout: Layout, names: PartNames, parts: usize) -> PartFiles {
        let (shown, frames) = (target.place.given.clone(), HashMap::default());
        PartFiles { shown, layout, names, parts: parts.max(1), serial: None, frames, open: None, kept_bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Whether `piece` can go in the file that its part has under way.
    pub fn accepts(&self, piece: &Packet) -> Result<bool> {
        let Some((path, frame)) = self.frames.get(&Address::of(piece)) else { return Ok(true) };
        frame.accepts(piece).at(Writing(&self.shown, path))
    }

    pub fn append(&mut self, root: &Path, piece: &Packet) -> Result<()> {
        if piece.part >= self.parts {
            return Err(Error::Data(format!("rows were given for part {} of only {}", piece.part, self.parts)));
        }
        let address = Address::of(piece);
        let mut open = self.open.take().filter(|(open, _)| *open == address).map(|(_, file)| file);
        let (path, frame) = match self.frames.entry(address.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let folder = Path::new(address.folder.as_deref().unwrap_or_default());
                let path = folder.join(self.names.name(address.part, self.serial));
                let (file, frame) =
                    begin(&root.join(&path), &self.layout, Some(piece)).at(Writing(&self.shown, &path))?;
                open = Some(file);
                self.kept_bytes += FILE_BYTES;
                new.insert((path, frame))
            }
        };
        let mut file = open.map_or_else(|| reopen(&root.join(&path)), Ok).at(Writing(&self.shown, path))?;
        self.kept_bytes += frame.append(piece, &mut file).at(Writing(&self.shown, path))?;
        self.open = Some((address, file));
        Ok(())
    }

    /// Completes every file under way, and gives their paths within the folder.
    pub fn finish(&mut self, root: &Path) -> Result<Vec<PathBuf>> {
        self.open = None;
        self.kept_bytes = 0;
        let finished = self.frames.drain().map(|(_, (path, frame))| {
            if !matches!(frame, Frame::Lines) {
                let finished = reopen(&root.join(&path)).and_then(|mut file| frame.finish(&mut file));
                finished.at(Writing(&self.shown, &path))?;
            }
            Ok(path)
        });
        finished.collect()
    }

    fn write_empty_parts(&mut self, root: &Path) -> Result<()> {
        for part in (0..self.parts).filter(|&part| !self.frames.contains_key(&Address { folder: None, part })) {
            let name = PathBuf::from(self.names.name(part, None));
            let written =
                begin(&root.join(&name), &self.layout, None).and_then(|(mut file, frame)| frame.finish(&mut file));
            written.at(Writing(&self.shown, &name))?;
        }
        Ok(())
    }
}

/// The place of an error: a file, under the name that it was to have.
struct Writing<'a>(&'a Path, &'a Path);

impl std::fmt::Display for Writing<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "writing {}", self.0.join(self.1).display())
    }
}

fn begin(path: &Path, layout: &Layout, first: Option<&Packet>) -> io::Result<(File, Frame)> {
    let create = || OpenOptions::new().append(true).create_new(true).open(path);
    let mut file = match create() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            path.parent().map_or(Err(cause), fs::create_dir_all).and_then(|()| create())?
        }
        // Lines have no footer, so a file that was put aside can go on.
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists && matches!(layout, Layout::Lines { .. }) => {
            return Ok((reopen(path)?, Frame::Lines));
        }
        created => created?,
    };
    let frame = layout.begin(first, &mut file)?;
    Ok((file, frame))
}

fn reopen(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).open(path)
}

pub(super) struct FolderSink {
    target: FolderTarget,
    files: PartFiles,
    staging: Staging,
    overwrite: bool,
    empty_parts: bool,
    share: Option<Share>,
}

impl FolderSink {
    pub fn new(target: FolderTarget, files: PartFiles, overwrite: bool) -> Result<Self> {
        let place = &target.place;
        if target.check(overwrite)? != Contents::Nothing && !overwrite {
            return Err(place.taken());
        }
        sweep(&place.real);
        let beside = (!is_pinned(&place.real, place.parent())).then(|| Staging::folder(place.parent()));
        let staging = match beside {
            Some(Ok(beside)) => Ok(beside),
            Some(Err(cause)) if !place.real.exists() => Err(cause),
            _ => Staging::folder(&place.real),
        };
        let staging = staging.map_err(|cause| place.failed(cause))?;
        staging.imitate(&place.real);
        Ok(FolderSink { target, files, staging, overwrite, empty_parts: false, share: None })
    }

    pub fn staged(&self) -> &Path {
        self.staging.path()
    }

    /// Says whether parts without rows get a file.
    pub fn with_empty_parts(mut self, empty_parts: bool) -> Self {
        self.empty_parts = empty_parts;
        self
    }

    /// Lets a part go on in a further file whenever the footers under way outgrow `share`.
    pub fn within(mut self, share: Share) -> Self {
        self.share = Some(share);
        self
    }

    /// Moves the files up from a staging folder inside the target. `_SUCCESS` comes last, and is the commit.
    fn move_in(&self) -> io::Result<()> {
        let (from, to) = (self.staging.path(), &self.target.place.real);
        self.target.clear(&[])?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            if name != SUCCESS {
                rename_new(&from.join(&name), &to.join(&name))?;
            }
        }
        rename_new(&from.join(SUCCESS), &to.join(SUCCESS))
    }
}

/// Whether another folder can't take the place of `folder`: a mount point, or the one that the user's shell is in.
fn is_pinned(folder: &Path, parent: &Path) -> bool {
    let devices = fs::metadata(folder).and_then(|folder| Ok((folder.dev(), fs::metadata(parent)?.dev())));
    devices.is_ok_and(|(own, parents)| own != parents) || std::env::current_dir().is_ok_and(|current| current == folder)
}

impl Sink for FolderSink {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.files.append(self.staging.path(), &packet)?;
        if self.share.as_ref().is_some_and(|share| self.files.kept_bytes > (share.bytes() / 2).max(LEAST_KEPT_BYTES)) {
            self.files.finish(self.staging.path())?;
            if !matches!(self.files.layout, Layout::Lines { .. }) {
                self.files.serial = Some(self.files.serial.unwrap_or(0) + 1);
            }
        }
        Ok(())
    }

    fn prepare(&mut self) -> Result<()> {
        let root = self.staging.path();
        if self.empty_parts {
            self.files.write_empty_parts(root)?;
        }
        self.files.finish(root)?;
        File::create(root.join(SUCCESS)).map(drop).map_err(|cause| self.target.place.failed(cause))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let place = &self.target.place;
        // The job may have run for hours since the first check.
        let is_vacant = self.target.check(self.overwrite)? == Contents::Nothing;
        let committed = if !is_vacant && !self.overwrite {
            return Err(place.taken());
        } else if self.staging.path().parent() == Some(&place.real) {
            self.move_in()
        } else if is_vacant {
            // This replaces an empty folder, and fails on any other.
            fs::rename(self.staging.path(), &place.real)
        } else {
            self.staging.replace_folder(&place.real)
        };
        committed.map_err(|cause| place.failed(cause))
    }
}
