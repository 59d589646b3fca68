//! The names in an output folder, and which of them a job may replace.

use std::io;
use std::path::{Path, PathBuf};

use millrun_engine::{Error, Result};

use super::staging::is_staging;
use crate::{Codec, Format};

/// The empty file that marks a folder as complete.
pub(super) const SUCCESS: &str = "_SUCCESS";

/// The folder in which a stream sets rows aside.
pub const REJECTED: &str = "_rejected";

/// The folder in which a stream's parts wait for their checkpoint.
pub(super) const PENDING: &str = ".millrun-pending";

const PART_DIGITS: usize = 5;

pub(super) struct PartNames {
    prefix: String,
    extension: String,
}

impl PartNames {
    pub fn new(prefix: &str, format: Format, codec: Option<Codec>) -> PartNames {
        let format = (format != Format::Text).then(|| format.extensions()[0]);
        let extensions = format.into_iter().chain(codec.map(Codec::extension));
        PartNames { prefix: prefix.to_string(), extension: extensions.map(|name| format!(".{name}")).collect() }
    }

    /// The name of a part's only file, or of one in a series. Names sort in the order of the rows.
    pub fn name(&self, part: usize, serial: Option<u64>) -> String {
        let serial = serial.map_or(String::new(), |serial| format!("_{serial:010}"));
        format!("{}{part:0PART_DIGITS$}{serial}{}", self.prefix, self.extension)
    }
}

pub(super) fn check_prefix(prefix: &str) -> Result<()> {
    if prefix.contains(std::path::is_separator) || prefix.starts_with(['.', '_']) {
        return Err(Error::Usage(format!(
            "'{prefix}' can't start a part's name: it has a '/', or would hide the part"
        )));
    }
    Ok(())
}

/// Whether a job could have written a file of this name. `part-1.txt` and `part-00000.bak` are someone's own.
pub(super) fn is_part(name: &str, own_prefix: Option<&str>) -> bool {
    // Hadoop keeps a checksum beside each file.
    let name = name.strip_prefix('.').and_then(|name| name.strip_suffix(".crc")).unwrap_or(name);
    let is_numbered = |rest: &str| {
        let mut rest = Path::new(rest);
        if Codec::of_path(rest).is_some() {
            rest = rest.file_stem().map_or(rest, Path::new);
        }
        if Format::of_path(rest).is_some() {
            rest = rest.file_stem().map_or(rest, Path::new);
        }
        let is_number = |digits: &str| digits.len() >= PART_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit());
        rest.to_str().is_some_and(|numbers| numbers.split('_').all(is_number))
    };
    let mut prefixes = ["part-r-", "part-m-", "part-"].into_iter().chain(own_prefix);
    name == SUCCESS || prefixes.any(|prefix| name.strip_prefix(prefix).is_some_and(is_numbered))
}

/// What a folder holds, from the least to the most precious.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Contents {
    Nothing,
    /// Only [`REJECTED`] or [`PENDING`], which a stream may make before its first part.
    Rejected,
    Parts,
    /// This, which no job wrote.
    Foreign(PathBuf),
}

pub(super) fn contents(folder: &Path, own_prefix: Option<&str>) -> io::Result<Contents> {
    let mut contents = Contents::Nothing;
    let mut entries = walkdir::WalkDir::new(folder).min_depth(1).into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let (name, kind) = (entry.file_name().to_string_lossy(), entry.file_type());
        if kind.is_dir() && entry.depth() == 1 && (name == REJECTED || name == PENDING || is_staging(&name)) {
            entries.skip_current_dir();
            if !is_staging(&name) && contents == Contents::Nothing {
                contents = Contents::Rejected;
            }
        } else if kind.is_dir() && name.contains('=') || kind.is_file() && is_part(&name, own_prefix) {
            contents = Contents::Parts;
        } else if !is_staging(&name) {
            return Ok(Contents::Foreign(entry.path().strip_prefix(folder).unwrap_or(entry.path()).into()));
        }
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_job_writes_is_a_part() {
        let series = PartNames::new("part-m-", Format::Csv, Some(Codec::Gzip)).name(7, Some(12));
        assert_eq!(series, "part-m-00007_0000000012.csv.gz");
        for name in [&series, "part-r-00000", "part-00003.bz2", "_SUCCESS", ".part-00000.crc", "n00000.parquet"] {
            assert!(is_part(name, Some("n")), "{name}");
        }
        for name in ["part-1.txt", "part-list.csv", "part-r-00000.bak", "part-00000.notes.txt", "part-", "00000"] {
            assert!(!is_part(name, None), "{name}");
        }
    }
}
