//! What a checkpoint knows an [`Input`] by.

use std::path::{Component, PathBuf};

use millrun_engine::{Context, Result};

use super::Input;

impl Input {
    /// [Identifies](Context::identify) what is read, and how.
    pub(super) fn identify(&self, context: &Context) -> Result<()> {
        for path in &self.paths {
            let plain: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
            let name = match path.to_string_lossy().split_once("://") {
                // A server may move, and its address may hold a password.
                Some(("tcp" | "listen", _)) => "a socket".into(),
                Some((scheme, rest)) => format!("{scheme}:///{}", rest.split_once('/').unwrap_or_default().1),
                None if plain.as_os_str().is_empty() => ".".into(),
                None => plain.to_string_lossy().into_owned(),
            };
            context.identify("the input", name.split('?').next().filter(|_| name.contains("://")).unwrap_or(&name))?;
        }
        let flags = [
            ("--follow", self.streaming.follows.then(String::new)),
            ("--format", self.format.map(|format| format.name().into())),
            ("--encoding", self.encoding.clone()),
            ("--delimiter", self.delimiter.map(|byte| char::from(byte).into())),
            ("--columns", self.columns.as_ref().map(|names| names.join(","))),
            ("--types", self.types.clone()),
            ("--decimal-comma", self.decimal_comma.then(String::new)),
            ("--pattern", self.pattern.clone()),
            ("--time-zone", self.time_zone.clone()),
        ];
        flags.into_iter().try_for_each(|(flag, value)| value.map_or(Ok(()), |value| context.identify(flag, value)))?;
        self.nulls.iter().try_for_each(|text| context.identify("--null", text))
    }
}
