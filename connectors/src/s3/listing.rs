//! Finds the objects that a URL names, by the rules for files, folders and globs.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::Path;

use glob::Pattern;
use millrun_engine::{Context, Error, IoContext, Result};

use super::{Location, Object, Stored};
use crate::input::{has_wildcard, is_hidden};

/// The object at `location`; else those beneath it; else those that it matches as a glob. They are sorted by name.
pub(crate) fn list(location: &Location, context: &Context) -> Result<Vec<Stored>> {
    let (bucket, url, key) = (&location.bucket, location.url(), location.key.trim_end_matches('/'));
    let wants_folders = key.is_empty() || location.key.ends_with('/');
    let stored = |object| Stored::new(location, object);
    // Without the right to list, S3 denies what it does not have; with only that right, listing may still succeed.
    let head = if wants_folders { Ok(None) } else { bucket.head(key).wait_in(context) };
    match head {
        Ok(Some(object)) if object.size > 0 => return Ok(vec![stored(object)]),
        Err(cause) if cause.kind() != ErrorKind::PermissionDenied => return Err(cause).at(url),
        _ => {}
    }
    let names: Vec<&str> = key.split('/').filter(|_| !key.is_empty()).collect();
    let mut objects = bucket.list(key).wait_in(context).at(&url)?;
    let mut steps: Vec<Step> = names.iter().map(|name| Step::Name(name)).collect();
    if objects.is_empty() {
        if let Some(empty) = head.at(&url)? {
            return Ok(vec![stored(empty)]);
        }
        let Some(first_wild) = names.iter().position(|name| has_wildcard(name)) else {
            return Err(io::Error::new(ErrorKind::NotFound, "there is no such object or folder")).at(url);
        };
        steps = names.iter().map(|name| Step::new(name, &url)).collect::<Result<_>>()?;
        objects = bucket.list(&names[..first_wild].join("/")).wait_in(context).at(&url)?;
        objects.retain(|object| matches(&steps, &names_of(object), wants_folders));
        if objects.is_empty() {
            return Err(io::Error::new(ErrorKind::NotFound, "no object matches this pattern")).at(url);
        }
    }
    objects.retain(|object| matches(&steps, &names_of(object), wants_folders));
    objects.sort_by(|a, b| Path::new(&a.key).cmp(Path::new(&b.key)));
    // Some programs mark a folder with an empty object of its name, which a request for its bytes would not find.
    let is_marker = |pair: &[Object]| pair[0].size == 0 && Path::new(&pair[1].key).starts_with(&pair[0].key);
    let markers: Vec<bool> = objects.windows(2).map(is_marker).chain([false]).collect();
    Ok(objects.into_iter().zip(markers).filter(|(_, is_marker)| !is_marker).map(|(object, _)| stored(object)).collect())
}

fn names_of(object: &Object) -> Vec<&str> {
    object.key.split('/').collect()
}

/// One level of a glob.
enum Step<'a> {
    Name(&'a str),
    Pattern(Pattern),
    AnyFolders,
}

impl<'a> Step<'a> {
    fn new(text: &'a str, url: &str) -> Result<Step<'a>> {
        match text {
            "**" => Ok(Step::AnyFolders),
            _ if !has_wildcard(text) => Ok(Step::Name(text)),
            _ => Pattern::new(text)
                .map(Step::Pattern)
                .map_err(|cause| Error::Usage(format!("{url} is not an object, nor a valid pattern: {}", cause.msg))),
        }
    }
}

/// Whether `steps` lead to the object whose key is `names`, or to a folder in which it is not hidden.
fn matches(steps: &[Step], names: &[&str], wants_folders: bool) -> bool {
    let hidden = |name: &str| is_hidden(OsStr::new(name));
    let Some((step, later)) = steps.split_first() else {
        return !(names.iter().any(|name| hidden(name)) || wants_folders && names.is_empty());
    };
    let Some((name, below)) = names.split_first() else { return false };
    match step {
        Step::Name(wanted) => name == wanted && matches(later, below, wants_folders),
        Step::Pattern(pattern) => {
            let fits =
                pattern.as_str() == *name || pattern.matches(name) && (!hidden(name) || hidden(pattern.as_str()));
            fits && matches(later, below, wants_folders)
        }
        Step::AnyFolders => {
            matches(later, names, wants_folders) || !hidden(name) && matches(steps, below, wants_folders)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::memory::Memory;
    use super::*;
    use crate::input::testing::context;

    #[test]
    fn folders_and_globs_follow_the_rules_for_files() {
        let keys = ["in/b", "in/a", "in/_log", "in/.git/x", "in/deep/c.txt", "in2/d.txt", "x[1]/e.txt"];
        let bucket = Memory::named("listed");
        keys.iter().for_each(|key| bucket.put(key, "x"));
        ["in/deep", "empty"].iter().for_each(|key| bucket.put(key, ""));
        let keys = |path: &str| {
            let location = Location::parse(Path::new(&format!("s3://listed/{path}")))?.unwrap();
            Ok::<Vec<_>, Error>(list(&location, &context(1, None))?.into_iter().map(|found| found.object.key).collect())
        };
        for path in ["in", "in/", "in/*", "in/**"] {
            assert_eq!(keys(path).unwrap(), ["in/a", "in/b", "in/deep/c.txt"], "{path}");
        }
        assert_eq!(keys("**/*.txt").unwrap(), ["in/deep/c.txt", "in2/d.txt", "x[1]/e.txt"]);
        assert_eq!(keys("in/*/").unwrap(), ["in/deep/c.txt"]);
        assert_eq!(keys("in/deep").unwrap(), ["in/deep/c.txt"]);
        assert_eq!(keys("in/_*").unwrap(), keys("in/_log").unwrap());
        assert_eq!(keys("x[1]/*").unwrap(), keys("x[1]").unwrap());
        assert_eq!(keys("empty").unwrap(), ["empty"]);
        assert_eq!(keys("").unwrap().len(), 6);
        for path in ["i", "missing", "nothing*.txt"] {
            assert!(keys(path).unwrap_err().to_string().contains(path));
        }
    }

    #[test]
    fn credentials_in_a_url_are_refused_and_not_repeated() {
        let error = Location::parse(Path::new("s3://KEY:hush/hush@bucket/a")).err().unwrap().to_string();
        assert!(error.contains("AWS_SECRET_ACCESS_KEY") && !error.contains("hush"), "{error}");
    }
}
