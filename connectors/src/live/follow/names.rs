//! What the names of files say of their rotation.

use std::path::{Path, PathBuf};

use crate::Codec;

fn unpacked(path: &Path) -> PathBuf {
    if Codec::of_path(path).is_some() { path.with_extension("") } else { path.into() }
}

/// The paths that `path` may be a rotation of: `app.log` for `app.log.1`, `app.log.gz` or `app.log-20260113.gz`.
pub(super) fn originals(path: &Path) -> Vec<PathBuf> {
    let plain = unpacked(path);
    let name = plain.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_stamp = |suffix: &str| {
        suffix.starts_with(|first: char| first.is_ascii_digit())
            && suffix.bytes().all(|byte| byte.is_ascii_digit() || b".-_:TZ".contains(&byte))
    };
    let cuts = name.match_indices(['.', '-', '_']).map(|(at, _)| at).filter(|&at| at > 0 && is_stamp(&name[at + 1..]));
    let mut originals = Vec::from_iter(cuts.map(|at| plain.with_file_name(&name[..at])));
    originals.extend((plain != path).then(|| plain.clone()));
    originals
}

/// Tells the names that are that of `original`, or add to it, as `app.1.log` and `app.log.old` do to `app.log`.
pub(super) fn kin_of(original: &Path) -> impl Fn(&Path) -> bool + use<> {
    let stem = unpacked(original).file_stem().unwrap_or_default().to_os_string();
    move |path| {
        let rest = path.file_name().unwrap_or_default().as_encoded_bytes().strip_prefix(stem.as_encoded_bytes());
        rest.is_some_and(|rest| !rest.first().is_some_and(u8::is_ascii_alphanumeric))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_adds_a_number_or_a_date_or_a_codec() {
        let log = Path::new("in/app.log");
        let is_rotation = |path: &Path, of: &Path| originals(path).contains(&of.into());
        for name in ["app.log.1", "app.log.gz", "app.log.12.zst", "app.log-20260113.gz", "app.log.2026-01-13_09"] {
            assert!(is_rotation(&log.with_file_name(name), log), "{name}");
        }
        for name in ["app.log", "app.log.lock", "app-2.log", "app.log1", "old/app.log.1"] {
            assert!(!is_rotation(&log.with_file_name(name), log), "{name}");
        }
        assert!(kin_of(log)(Path::new("app-2.log.gz")) && !kin_of(log)(Path::new("app2.log")));
    }
}
