//! Hadoop's rules for naming input files, which differ from those of the other commands.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrun_engine::{Error, IoContext, Result};
use regex::Regex;

/// The most paths that the braces of one glob may stand for.
const MAX_ALTERNATIVES: usize = 100_000;
const MAX_GLOB_BYTES: usize = 32 << 10;

/// Codecs that Hadoop unpacks and we can't. Read as they are, their files would give nonsense.
const UNSUPPORTED_EXTENSIONS: [&str; 4] = ["snappy", "lz4", "lzo", "lzo_deflate"];

/// What becomes of a folder within an input folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Subfolders {
    Refused,
    Skipped,
    Read,
}

pub struct InputFile {
    pub path: PathBuf,
    pub size: u64,
}

/// The path that a `file:` URI, or a plain path, names.
pub fn local_path(text: &str) -> Result<&str> {
    match text.split_once(":/") {
        Some(("file", _)) => {
            Ok(text.strip_prefix("file://").filter(|path| path.starts_with('/')).unwrap_or(&text[5..]))
        }
        Some((scheme, _)) if !scheme.contains('/') && !Path::new(text).exists() => {
            Err(Error::Usage(format!("{text}: {scheme}:// is not supported; paths must be local")))
        }
        _ if text.is_empty() => Err(Error::Usage("a path is empty".into())),
        _ => Ok(text),
    }
}

/// A local path as Hadoop spells it.
pub fn uri(path: &Path) -> String {
    format!("file:{}", std::path::absolute(path).as_deref().unwrap_or(path).display())
}

/// The byte offset of each character of `glob` that is not escaped, with the depth of braces outside it.
fn syntax(glob: &str) -> impl Iterator<Item = (usize, char, usize)> {
    let (mut depth, mut is_escaped) = (0_usize, false);
    glob.char_indices().filter_map(move |(at, c)| {
        if std::mem::take(&mut is_escaped) {
            return None;
        }
        is_escaped = c == '\\';
        depth = depth.saturating_sub(usize::from(c == '}'));
        let outside = depth;
        depth += usize::from(c == '{');
        Some((at, c, outside))
    })
}

/// Cuts `list` at its commas outside braces.
pub fn split_list(list: &str) -> Vec<&str> {
    let commas = syntax(list).filter(|&(_, c, depth)| c == ',' && depth == 0).map(|(at, ..)| at);
    commas.chain([list.len()]).scan(0, |start, end| Some(&list[std::mem::replace(start, end + 1)..end])).collect()
}

/// The files that `paths` name, in the order given; those of one folder or glob are sorted by name.
pub fn list(paths: &[&str], subfolders: Subfolders) -> Result<Vec<Arc<InputFile>>> {
    let mut files = Vec::new();
    for &given in paths {
        let mut matches = if Path::new(given).exists() { vec![given.into()] } else { expand(given)? };
        let reason = if matches.is_empty() { "does not exist" } else { "is hidden, since it starts with '_' or '.'" };
        matches.retain(|path| !is_hidden(path));
        if matches.is_empty() {
            return Err(io::Error::new(ErrorKind::NotFound, format!("the input path {reason}"))).at(given);
        }
        matches.into_iter().try_for_each(|path| add(path, subfolders, true, &mut files))?;
    }
    Ok(files)
}

fn add(path: PathBuf, subfolders: Subfolders, is_named: bool, files: &mut Vec<Arc<InputFile>>) -> Result<()> {
    let about = fs::metadata(&path).at(path.display())?;
    let refuse = |reason: &str| Err(Error::Usage(format!("{}: {reason}", path.display())));
    if !about.is_dir() {
        if !about.is_file() {
            return refuse("not a file; a task must be able to read its input again");
        }
        if UNSUPPORTED_EXTENSIONS.iter().any(|name| path.extension().is_some_and(|own| own == *name)) {
            return refuse("this codec is not supported; .gz, .bz2, .deflate and .zst are");
        }
        files.push(Arc::new(InputFile { path, size: about.len() }));
    } else if is_named || subfolders == Subfolders::Read {
        let mut visible = entries(&path)?.into_iter().filter(|entry| !is_hidden(entry));
        visible.try_for_each(|entry| add(entry, subfolders, false, files))?;
    } else if subfolders == Subfolders::Refused {
        return refuse("Not a file; -D mapreduce.input.fileinputformat.input.dir.recursive=true reads subfolders");
    }
    Ok(())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(if folder.as_os_str().is_empty() { Path::new(".") } else { folder });
    let paths = entries.and_then(|entries| entries.map(|entry| Ok(folder.join(entry?.file_name()))).collect());
    let mut paths: Vec<PathBuf> = paths.at(folder.display())?;
    paths.sort();
    Ok(paths)
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| matches!(name.as_encoded_bytes().first(), Some(b'_' | b'.')))
}

fn expand(glob: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for glob in alternatives(glob)? {
        let mut paths = vec![PathBuf::new()];
        for name in Path::new(&glob) {
            let text = name.to_string_lossy();
            if !text.contains(['*', '?', '[', '\\']) {
                paths.iter_mut().for_each(|path| path.push(name));
                continue;
            }
            let pattern = pattern(&text).ok_or_else(|| Error::Usage(format!("{glob} is not a valid pattern")))?;
            let folders = paths.iter().filter(|path| path.as_os_str().is_empty() || path.is_dir());
            paths = folders.map(|folder| entries(folder)).collect::<Result<Vec<_>>>()?.concat();
            paths.retain(|path| path.file_name().is_some_and(|name| pattern.is_match(&name.to_string_lossy())));
        }
        found.extend(paths.into_iter().filter(|path| path.exists()));
    }
    found.sort();
    found.dedup();
    Ok(found)
}

/// The globs without braces that `glob` stands for.
fn alternatives(glob: &str) -> Result<Vec<String>> {
    let (mut pending, mut plain) = (vec![glob.to_string()], Vec::new());
    while let Some(next) = pending.pop() {
        let mut braces = syntax(&next).filter(|&(_, _, depth)| depth == 0);
        match (braces.find(|mark| mark.1 == '{'), braces.find(|mark| mark.1 == '}')) {
            (Some((open, ..)), Some((close, ..))) => {
                for choice in split_list(&next[open + 1..close]) {
                    pending.push([&next[..open], choice, &next[close + 1..]].concat());
                    if pending.len() + plain.len() > MAX_ALTERNATIVES || next.len() > MAX_GLOB_BYTES {
                        let limits = format!("{MAX_GLOB_BYTES} bytes and {MAX_ALTERNATIVES} alternatives");
                        return Err(Error::Usage(format!("a pattern with braces may have at most {limits}")));
                    }
                }
            }
            _ => plain.push(next.clone()),
        }
    }
    Ok(plain)
}

/// The glob of one name as a regular expression.
fn pattern(glob: &str) -> Option<Regex> {
    let (mut regex, mut is_in_set, mut chars) = (String::from("(?s)^"), false, glob.chars().peekable());
    while let Some(c) = chars.next() {
        match (c, is_in_set) {
            ('*', false) => regex.push_str(".*"),
            ('?', false) => regex.push('.'),
            ('[', false) => {
                regex.push_str(if chars.next_if(|next| matches!(next, '!' | '^')).is_some() { "[^" } else { "[" });
                is_in_set = true;
            }
            (']' | '-', true) => {
                regex.push(c);
                is_in_set = c == '-';
            }
            _ => regex.push_str(&regex::escape(&if c == '\\' { chars.next()? } else { c }.to_string())),
        }
    }
    Regex::new(&(regex + "$")).ok()
}
