//! The settings that are passed through to librdkafka.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use millrun_engine::{Error, IoContext, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// [librdkafka's properties](https://github.com/confluentinc/librdkafka/blob/master/CONFIGURATION.md), for TLS, SASL
/// and tuning. They go to librdkafka alone: never to a checkpoint, the status page, or `Debug` output.
///
/// ```
/// let settings = millrun_connectors::KafkaSettings::default()
///     .set("security.protocol", "sasl_ssl")
///     .set("sasl.password", "hunter2");
/// assert!(!format!("{settings:?}").contains("hunter2"));
/// ```
#[derive(Clone, Default)]
pub struct KafkaSettings(pub(super) BTreeMap<String, String>);

impl KafkaSettings {
    /// Reads a file with a `key=value` on each line, as `kcat -F` does. Lines that start with `#` are comments.
    pub fn read(path: impl AsRef<Path>) -> Result<KafkaSettings> {
        let (name, mut text) = (path.as_ref().display(), String::new());
        File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)).at(&name)?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::Usage(format!("{name} is too large for Kafka settings; the limit is 1 MiB")));
        }
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        let mut pairs = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        pairs.try_fold(KafkaSettings::default(), |settings, (number, line)| {
            settings.pair(line).map_err(|cause| Error::Usage(format!("{name}, line {number}: {cause}")))
        })
    }

    /// Sets one property, in place of any earlier value.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> KafkaSettings {
        self.0.insert(key.into(), value.into());
        self
    }

    /// Adds `others`, which replace any with the same keys.
    pub fn and(mut self, others: &KafkaSettings) -> KafkaSettings {
        self.0.extend(others.0.clone());
        self
    }

    /// Sets one property from `key=value`. The error does not quote the text, which may be part of a secret.
    pub fn pair(self, text: &str) -> Result<KafkaSettings> {
        let is_key = |key: &str| {
            !key.is_empty() && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_'))
        };
        match text.split_once('=') {
            Some((key, value)) if is_key(key.trim()) => Ok(self.set(key.trim(), value.trim())),
            _ => Err(Error::Usage("a Kafka setting is key=value, as in security.protocol=ssl".into())),
        }
    }
}

impl std::fmt::Debug for KafkaSettings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
