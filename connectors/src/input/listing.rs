//! Turns the paths that a user names into a list of files.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use glob::Pattern;
use millrun_engine::{Context, Error, IoContext, Result};
use walkdir::{DirEntry, WalkDir};

use crate::s3;

/// The path that means standard input.
pub(super) const STDIN: &str = "-";

/// One thing to read.
pub(super) struct Found {
    pub path: PathBuf,
    /// The size of a regular file. Anything else can be read only once.
    pub size: Option<u64>,
    pub object: Option<s3::Stored>,
}

impl Found {
    pub fn local(path: PathBuf, size: Option<u64>) -> Found {
        Found { path, size, object: None }
    }

    pub fn in_s3(object: s3::Stored) -> Found {
        Found { path: object.url().into(), size: Some(object.object.size), object: Some(object) }
    }
}

/// The files that `paths` name, in the order given; those of one folder or glob are sorted by name.
pub(super) fn list(paths: &[PathBuf], context: &Context) -> Result<Vec<Found>> {
    if paths.iter().filter(|path| path.as_os_str() == STDIN).count() > 1 {
        return Err(Error::Usage("standard input (-) can be named only once".into()));
    }
    let mut found = Vec::new();
    for path in paths {
        if path.as_os_str() == STDIN {
            found.push(Found::local(path.clone(), None));
            continue;
        }
        if let Some(location) = s3::Location::parse(path)? {
            found.extend(s3::list(&location, context)?.into_iter().map(Found::in_s3));
            continue;
        }
        match fs::metadata(path) {
            Ok(metadata) => add(path, &metadata, context, &mut found)?,
            Err(cause) => found.extend(list_missing(path, cause, context)?),
        }
    }
    Ok(found)
}

/// Fails if `path` is a URL, which must not be taken for a folder called `scheme:`.
pub(crate) fn refuse_url(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    let Some((scheme, _)) = text.split_once("://").filter(|(scheme, _)| !scheme.contains('/')) else { return Ok(()) };
    let advice = match scheme {
        "hdfs" | "webhdfs" | "viewfs" => {
            "; mount HDFS with its NFS gateway or fuse-dfs and give the mounted path, \
             or copy the files with 'hdfs dfs -get' and '-put', or with 'hadoop distcp' to and from S3"
        }
        "file" => "; give the plain path",
        _ => " here",
    };
    Err(Error::Usage(format!("{text}: {scheme}:// is not supported{advice}")))
}

/// Fails as [`list`] would, and for objects, which can't be followed.
pub(crate) fn check_exist(paths: &[PathBuf], context: &Context) -> Result<()> {
    if let Some(path) = paths.iter().find(|path| s3::Location::parse(path).is_ok_and(|location| location.is_some())) {
        return Err(Error::Usage(format!("{}: --follow works on local files, not on S3", path.display())));
    }
    list(paths, context).map(drop)
}

/// What `path` names now, folders aside. Whatever can't be looked at is left out, as it may have been moved just now.
pub(crate) fn find_files(path: &Path) -> Vec<PathBuf> {
    let is_glob = has_wildcard(&path.to_string_lossy()) && !path.exists();
    let mut files = Vec::new();
    for path in if is_glob { expand(path).unwrap_or_default() } else { vec![path.into()] } {
        if path.is_dir() {
            files.extend(walk(&path).flatten().filter(|entry| entry.file_type().is_file()).map(DirEntry::into_path));
        } else {
            files.push(path);
        }
    }
    files
}

/// What a path that does not exist may still name.
fn list_missing(path: &Path, cause: io::Error, context: &Context) -> Result<Vec<Found>> {
    let text = path.to_string_lossy();
    refuse_url(path)?;
    if !has_wildcard(&text) {
        return Err(cause).at(text);
    }
    let matches = expand(path)?;
    if matches.is_empty() {
        return Err(io::Error::new(ErrorKind::NotFound, "no file matches this pattern")).at(text);
    }
    let mut found = Vec::new();
    for path in matches {
        add(&path, &fs::metadata(&path).at(path.display())?, context, &mut found)?;
    }
    // `**` matches a folder, and then its contents again.
    let mut seen = HashSet::new();
    found.retain(|file| seen.insert(file.path.clone()));
    found.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(found)
}

fn add(path: &Path, metadata: &Metadata, context: &Context, found: &mut Vec<Found>) -> Result<()> {
    if !metadata.is_dir() {
        found.push(Found::local(path.into(), metadata.is_file().then_some(metadata.len())));
        return Ok(());
    }
    for entry in walk(path) {
        context.check_cancelled()?;
        let entry = entry?;
        // A FIFO or device that merely lies in a folder would hang the job.
        if entry.file_type().is_file() {
            let size = fs::metadata(entry.path()).at(entry.path().display())?.len();
            found.push(Found::local(entry.into_path(), Some(size)));
        }
    }
    Ok(())
}

/// `folder` and all that is beneath it and not hidden. A link back to a folder that is being read is left out.
fn walk(folder: &Path) -> impl Iterator<Item = Result<DirEntry>> {
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.file_name())).filter_map(move |entry| {
        let error = match entry {
            Ok(entry) => return Some(Ok(entry)),
            Err(error) => error,
        };
        let path = error.path().unwrap_or(folder).to_path_buf();
        // Editors leave dangling links with hidden names.
        if error.depth() > 0 && path.file_name().is_some_and(is_hidden) {
            return None;
        }
        error.into_io_error().map(|cause| Err(cause).at(path.display()))
    })
}

pub(crate) fn is_hidden(name: &OsStr) -> bool {
    matches!(name.as_encoded_bytes().first(), Some(b'_' | b'.'))
}

pub(crate) fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// The paths that match `glob`. A wildcard matches a hidden name only if its first character is spelled out.
fn expand(glob: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::new()];
    for part in glob {
        let text = part.to_string_lossy();
        let mut next = Vec::new();
        for base in &paths {
            let folder = if base.as_os_str().is_empty() { Path::new(".") } else { base };
            let literal = base.join(part);
            if literal.exists() {
                next.push(literal);
            } else if !has_wildcard(&text) || !folder.is_dir() {
                continue;
            } else if text == "**" {
                for entry in walk(folder) {
                    let entry = entry?;
                    let below = entry.path().strip_prefix(folder).unwrap_or(entry.path());
                    next.extend(entry.file_type().is_dir().then(|| base.join(below)));
                }
            } else {
                let pattern = Pattern::new(&text).map_err(|cause| {
                    Error::Usage(format!("{} is not a file, nor a valid pattern: {}", glob.display(), cause.msg))
                })?;
                for entry in fs::read_dir(folder).at(folder.display())? {
                    let name = entry.at(folder.display())?.file_name();
                    if pattern.matches(&name.to_string_lossy()) && (!is_hidden(&name) || is_hidden(part)) {
                        next.push(base.join(name));
                    }
                }
            }
        }
        paths = next;
    }
    let wants_folders = glob.as_os_str().as_encoded_bytes().ends_with(b"/");
    let named = paths.into_iter().map(|path| if path.as_os_str().is_empty() { ".".into() } else { path });
    Ok(named.filter(|path| !wants_folders || path.is_dir()).collect())
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Folder, context};
    use super::*;

    fn names(folder: &Folder, path: &str) -> Result<Vec<String>> {
        let found = list(&[folder.path(path)], &context(1, None))?;
        Ok(found.iter().map(|file| file.path.strip_prefix(folder.path("")).unwrap().display().to_string()).collect())
    }

    #[test]
    fn folders_and_globs_are_sorted_and_skip_hidden_names() {
        let files = ["in/b", "in/a", "in/_log", "in/.git/x", "in/deep/c.txt", "in2/d.txt", "x[1]/e.txt"];
        let folder = Folder::with(&files.map(|name| (name, "")));
        assert_eq!(names(&folder, "in").unwrap(), ["in/a", "in/b", "in/deep/c.txt"]);
        assert_eq!(names(&folder, "in/*").unwrap(), ["in/a", "in/b", "in/deep/c.txt"]);
        assert_eq!(names(&folder, "in/**").unwrap(), ["in/a", "in/b", "in/deep/c.txt"]);
        assert_eq!(names(&folder, "in*").unwrap(), ["in/a", "in/b", "in/deep/c.txt", "in2/d.txt"]);
        assert_eq!(names(&folder, "**/*.txt").unwrap(), ["in/deep/c.txt", "in2/d.txt", "x[1]/e.txt"]);
        assert_eq!(names(&folder, "in/_log").unwrap(), ["in/_log"]);
        assert_eq!(names(&folder, "in/_*").unwrap(), ["in/_log"]);
        assert_eq!(names(&folder, "x[1]/*").unwrap(), ["x[1]/e.txt"]);
    }

    #[test]
    fn what_names_nothing_is_an_error() {
        let folder = Folder::with(&[("a", "")]);
        for path in ["missing", "nothing*.txt"] {
            assert!(names(&folder, path).unwrap_err().to_string().contains(path));
        }
        let error = list(&["hdfs://name/data".into()], &context(1, None)).err().unwrap();
        assert!(error.to_string().contains("hdfs:// is not supported; mount"));
    }

    #[test]
    fn a_link_loop_is_read_once() {
        let folder = Folder::with(&[("in/deep/a", "")]);
        std::os::unix::fs::symlink(folder.path("in"), folder.path("in/deep/up")).unwrap();
        std::os::unix::fs::symlink("nowhere", folder.path("in/.#lock")).unwrap();
        assert_eq!(names(&folder, "in").unwrap(), ["in/deep/a"]);
    }
}
