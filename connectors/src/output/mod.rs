//! Where a job's results go.
//!
//! An `encode` actor on each lane turns batches into bytes, and one `sink` actor writes them. Every file is a header,
//! any number of encoded pieces, and a footer, so pieces from all lanes can share it.

mod cells;
mod columnar;
mod encode;
mod folder;
mod footers;
mod frame;
mod handover;
#[cfg(feature = "kafka")]
mod kafka;
mod lines;
mod objects;
mod parquet;
mod partition;
mod parts;
mod plan;
mod quoting;
mod resumable;
mod rolling;
mod scalars;
mod single;
mod staging;
mod table;
mod target;
#[cfg(test)]
mod tests;
mod topic;
mod totals;

use std::path::{Path, PathBuf};

use millrun_engine::{Error, Result};

pub use self::handover::{Depot, Handover};
pub use self::parts::REJECTED;
pub use self::plan::Results;
pub use self::staging::Staging;
use self::target::{Kind, Target};
pub use self::totals::TotalsTable;
use crate::kafka::KafkaSettings;
use crate::{Codec, Format};

const NEEDS_END: &str = "an output file appears only when complete, and a stream may never end; \
                         give -o a folder, or redirect standard output";

/// A place for results, and the form that they take there.
///
/// A batch job's files appear whole or not at all, and existing output is refused unless [`Output::overwrite`] is set.
#[derive(Clone, Debug)]
#[must_use]
pub struct Output {
    path: PathBuf,
    kind: Kind,
    format: Option<Format>,
    codec: Option<Codec>,
    overwrite: bool,
    partition_by: Vec<String>,
    part_prefix: Option<String>,
    lazy: bool,
    /// Whether it is the folder of a stream that resumes.
    is_resumed: bool,
    handover: Option<Handover>,
    kafka: KafkaSettings,
    key_columns: Option<usize>,
}

impl Output {
    fn new(path: &Path, kind: Kind) -> Output {
        Output {
            path: path.to_path_buf(),
            kind,
            format: None,
            codec: Codec::of_path(path),
            overwrite: false,
            partition_by: Vec::new(),
            part_prefix: None,
            lazy: false,
            is_resumed: false,
            handover: None,
            kafka: KafkaSettings::default(),
            key_columns: None,
        }
    }

    /// Standard output. A terminal gets an aligned table, unless a format is chosen or the results are lines.
    pub fn stdout() -> Output {
        Output::new(Path::new(""), Kind::Stdout)
    }

    /// One file, or a device or pipe. Its extension gives the format and the codec.
    pub fn file(path: impl AsRef<Path>) -> Output {
        Output::new(path.as_ref(), Kind::File)
    }

    /// A folder with a file for each part, and then `_SUCCESS`.
    pub fn dir(path: impl AsRef<Path>) -> Output {
        Output::new(path.as_ref(), Kind::Folder)
    }

    /// What `-o` means: standard output for `-`, a file if the extension names a [`Format`] or a [`Codec`], else a
    /// folder. A path that exists stays what it is, and one that ends in `/` is a folder. `kafka://BROKERS/TOPIC`
    /// gets a message for each row.
    pub fn path(path: impl AsRef<Path>) -> Output {
        Output::new(path.as_ref(), Kind::of(path.as_ref()))
    }

    /// Chooses the format, whatever the extension says.
    pub fn format(mut self, format: Format) -> Output {
        self.format = Some(format);
        self
    }

    /// Compresses each file. Parquet and Arrow files take no codec.
    pub fn codec(mut self, codec: Codec) -> Output {
        self.codec = Some(codec);
        self
    }

    /// Compresses nothing, whatever the extension says.
    pub fn uncompressed(mut self) -> Output {
        self.codec = None;
        self
    }

    /// Replaces existing output once the job has succeeded. A folder is replaced only if it holds nothing but parts.
    pub fn overwrite(mut self) -> Output {
        self.overwrite = true;
        self
    }

    /// Writes the parts under `key=value` folders, one level for each column. The files leave these columns out.
    pub fn partition_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Output {
        self.partition_by = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Starts the names of parts with `prefix`, in place of `part-r-` or `part-m-`.
    pub fn part_prefix(mut self, prefix: impl Into<String>) -> Output {
        self.part_prefix = Some(prefix.into());
        self
    }

    /// Writes no file for a part without rows.
    pub fn lazy(mut self) -> Output {
        self.lazy = true;
        self
    }

    /// Refuses existing output, and settings that don't go together, before any work is done.
    pub fn check(&self) -> Result<()> {
        if self.kind == Kind::Kafka { self.checked_topic().map(drop) } else { self.checked_target().map(drop) }
    }

    /// The chosen format, else the one that the extension names, else `default`.
    #[doc(hidden)]
    pub fn resolved_format(&self, default: Format) -> Format {
        self.named_format().unwrap_or(default)
    }

    /// Whether even a batch job's rows can't be taken back once written, as on standard output, a pipe or a device.
    #[doc(hidden)]
    pub fn is_visible_early(&self) -> bool {
        self.kind == Kind::Kafka || matches!(Target::resolve(&self.path, self.kind), Ok(Target::Device(_)))
    }

    /// Why it can't take a stream, if it can't.
    #[doc(hidden)]
    pub fn refuses_streams(&self) -> Option<&'static str> {
        matches!(Target::resolve(&self.path, self.kind), Ok(Target::File(_))).then_some(NEEDS_END)
    }

    /// The folder that parts are written to, if the output is one.
    #[doc(hidden)]
    pub fn folder(&self) -> Option<&Path> {
        (self.kind == Kind::Folder).then_some(&self.path)
    }

    fn checked_target(&self) -> Result<Target> {
        let mut target = Target::resolve(&self.path, self.kind)?;
        if !self.partition_by.is_empty() && self.kind != Kind::Folder {
            return Err(Error::Usage("--partition-by writes folders; give -o a folder".into()));
        }
        if let Some(prefix) = &self.part_prefix {
            parts::check_prefix(prefix)?;
        }
        self.checked_codec(self.resolved_format(Format::Text))?;
        match &mut target {
            Target::Device(_) => {}
            Target::Objects(objects) => {
                objects.own_prefix.clone_from(&self.part_prefix);
                (objects.overwrite, objects.empty_parts) = (self.overwrite, !self.lazy && self.partition_by.is_empty());
                objects.handover.clone_from(&self.handover);
                objects.check()?;
            }
            Target::File(file) => file.check(self.overwrite)?,
            Target::Folder(folder) => {
                folder.own_prefix.clone_from(&self.part_prefix);
                if !self.is_resumed {
                    folder.check(self.overwrite)?;
                }
            }
        }
        Ok(target)
    }

    fn checked_codec(&self, format: Format) -> Result<Option<Codec>> {
        match self.codec {
            Some(codec) if format.is_columnar() => Err(Error::Usage(format!(
                "other programs can't read {} files that are packed as .{}; leave the compression out",
                format.name(),
                codec.extension()
            ))),
            codec => Ok(codec),
        }
    }

    fn named_format(&self) -> Option<Format> {
        self.format.or_else(|| if self.kind == Kind::Kafka { Some(Format::Jsonl) } else { Format::of_path(&self.path) })
    }
}
