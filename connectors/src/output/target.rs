//! What an output path leads to, and whether it may be written.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use millrun_engine::{Error, IoContext, Result, printable};

use super::objects::ObjectTarget;
use super::parts::{self, Contents, SUCCESS};
use super::single::Device;
use super::staging;
use crate::input::refuse_url;
use crate::kafka::is_kafka;
use crate::{Codec, Format, s3};

/// As many symbolic links as Linux follows.
const MOST_LINKS: usize = 40;

/// What the user asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Stdout,
    File,
    Folder,
    /// It has no [`Target`].
    Kafka,
}

impl Kind {
    pub fn of(path: &Path) -> Kind {
        match fs::metadata(path) {
            _ if path == Path::new("-") => Kind::Stdout,
            _ if is_kafka(path) => Kind::Kafka,
            _ if path.to_string_lossy().ends_with(std::path::is_separator) => Kind::Folder,
            Ok(found) if found.is_dir() => Kind::Folder,
            Ok(_) => Kind::File,
            Err(_) if Format::of_path(path).is_some() || Codec::of_path(path).is_some() => Kind::File,
            Err(_) => Kind::Folder,
        }
    }
}

pub(super) enum Target {
    Device(Device),
    File(FileTarget),
    Folder(FolderTarget),
    Objects(ObjectTarget),
}

/// A path as the user gave it, for messages, and the absolute one at the end of its symbolic links.
pub(super) struct Place {
    pub given: PathBuf,
    pub real: PathBuf,
}

pub(super) struct FileTarget(pub Place);

pub(super) struct FolderTarget {
    pub place: Place,
    /// A start of part names to recognise beside the usual ones.
    pub own_prefix: Option<String>,
}

impl Target {
    pub fn resolve(path: &Path, kind: Kind) -> Result<Target> {
        if kind == Kind::Stdout {
            return Ok(Target::Device(Device::Stdout));
        }
        if kind == Kind::Kafka {
            return Err(Error::Usage(
                "a job that is shared among processes, as by --spark, can't write to Kafka".into(),
            ));
        }
        if path.as_os_str().is_empty() {
            return Err(Error::Usage("the output's path is empty".into()));
        }
        if let Some(location) = s3::Location::parse(path)? {
            return Ok(Target::Objects(ObjectTarget::new(location, kind == Kind::Folder)?));
        }
        refuse_url(path)?;
        let mut real: PathBuf = std::path::absolute(path).at(path.display())?.components().collect();
        for _ in 0..MOST_LINKS {
            let is_descriptor = ["/dev/fd", "/proc/self/fd"].iter().any(|all| real.parent() == Some(Path::new(all)));
            if is_descriptor && kind == Kind::File {
                // It may lead to a plain file, but one that the shell has opened, and that must not be replaced.
                return Ok(Target::Device(if real.ends_with("1") {
                    Device::Stdout
                } else {
                    Device::Path(path.into())
                }));
            }
            let Ok(next) = fs::read_link(&real) else { break };
            real.pop();
            real = real.join(next).components().collect();
        }
        let found = match fs::metadata(&real) {
            Ok(found) => Some(found),
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            Err(cause) => return Err(cause).at(path.display()),
        };
        if found.is_some() {
            real = real.canonicalize().at(path.display())?;
        }
        let place = Place { given: path.into(), real };
        match (kind, found) {
            (Kind::Folder, Some(found)) if !found.is_dir() => Err(place.refusal("exists and is not a folder")),
            (Kind::Folder, _) => Ok(Target::Folder(FolderTarget { place, own_prefix: None })),
            (_, Some(found)) if found.is_dir() => Err(place.refusal("is a folder, not a file")),
            (_, Some(found)) if !found.is_file() => Ok(Target::Device(Device::Path(path.into()))),
            _ => Ok(Target::File(FileTarget(place))),
        }
    }
}

impl Place {
    pub fn parent(&self) -> &Path {
        self.real.parent().unwrap_or(&self.real)
    }

    /// Names this place in an error of writing it.
    pub fn failed(&self, cause: io::Error) -> Error {
        match cause.kind() {
            ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => self.taken(),
            _ => Error::Io { place: format!("writing {}", self.given.display()), cause },
        }
    }

    pub fn taken(&self) -> Error {
        self.refusal("already exists; --overwrite replaces it")
    }

    pub fn holds_foreign(&self, name: &str) -> Error {
        self.refusal(&format!(
            "folder holds {}, which is not a job's part, so not even --overwrite replaces it; choose another folder",
            printable(name)
        ))
    }

    fn refusal(&self, reason: &str) -> Error {
        Error::Io {
            place: self.given.display().to_string(),
            cause: io::Error::new(ErrorKind::AlreadyExists, format!("the output {reason}")),
        }
    }
}

impl FileTarget {
    pub fn check(&self, overwrite: bool) -> Result<()> {
        if !overwrite && self.0.real.exists() { Err(self.0.taken()) } else { Ok(()) }
    }
}

impl FolderTarget {
    /// Fails unless the folder is missing, is without results, or may be replaced; and says what it holds.
    pub fn check(&self, overwrite: bool) -> Result<Contents> {
        let Place { given, real } = &self.place;
        if !real.exists() {
            return Ok(Contents::Nothing);
        }
        match parts::contents(real, self.own_prefix.as_deref()).at(given.display())? {
            Contents::Parts if !overwrite => Err(self.place.taken()),
            Contents::Foreign(name) => Err(self.place.holds_foreign(&name.to_string_lossy())),
            contents => Ok(contents),
        }
    }

    /// Removes an earlier job's parts, the mark of their completeness first, and all else that is not `kept`.
    pub fn clear(&self, kept: &[&str]) -> io::Result<()> {
        match fs::remove_file(self.place.real.join(SUCCESS)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
        for entry in fs::read_dir(&self.place.real)? {
            let entry = entry?;
            let name = entry.file_name();
            if !(staging::is_staging(&name.to_string_lossy()) || kept.iter().any(|kept| name == *kept)) {
                staging::remove(&entry.path())?;
            }
        }
        Ok(())
    }
}
