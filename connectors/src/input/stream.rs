//! What an [`Input`] says and does if it is a stream.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use encoding_rs::Encoding;
use millrun_engine::{Context, Error, Result, counter};

use super::dataset::check_alike;
use super::listing::STDIN;
use super::{Dataset, Input};
use crate::Format;
use crate::kafka::{Address, KafkaSettings, is_kafka};
use crate::live::{Begin, DEFAULT_IDLE, Endpoint, Followed, Live, is_address};
use crate::records::{Options, Rejects};

/// The part of an [`Input`] that only matters to a stream.
#[derive(Clone, Debug)]
pub(super) struct Streaming {
    reconnect: bool,
    idle: Option<Duration>,
    has_pipes: bool,
    pub follows: bool,
    begin: Begin,
    /// Further files that the job writes.
    written: Vec<PathBuf>,
    rejects_folder: Option<PathBuf>,
    kafka: KafkaSettings,
}

impl Default for Streaming {
    fn default() -> Self {
        Streaming {
            reconnect: false,
            idle: Some(DEFAULT_IDLE),
            has_pipes: false,
            follows: false,
            begin: Begin::Start,
            written: Vec::new(),
            rejects_folder: None,
            kafka: KafkaSettings::default(),
        }
    }
}

impl Input {
    /// Connects to a `tcp://` server again whenever it closes or is not there, until the job is stopped.
    pub fn reconnect(mut self) -> Input {
        self.streaming.reconnect = true;
        self
    }

    /// Passes settings, such as those of TLS and SASL, to the client that reads a `kafka://` address.
    pub fn kafka_settings(mut self, settings: KafkaSettings) -> Input {
        self.streaming.kafka = settings;
        self
    }

    /// Refuses a wrong `kafka://` address before anything can quote it, and a topic that would be read twice.
    pub(super) fn check_topics(&self) -> Result<()> {
        let mut seen = HashSet::new();
        self.paths.iter().filter(|path| is_kafka(path)).try_for_each(|path| match Address::parse(path)? {
            address if seen.insert(address.topic.clone()) => Ok(()),
            address => Err(Error::Usage(format!("{address}: a job can read only one topic of each name"))),
        })
    }

    /// How long a stream's input may give no rows before it stops holding the others back. `None` means for ever.
    #[doc(hidden)]
    pub fn idle(mut self, idle: Option<Duration>) -> Input {
        self.streaming.idle = idle;
        self
    }

    /// Keeps reading the files as they grow, are rotated, or appear in a folder or glob. That makes it a stream.
    pub fn follow(mut self) -> Input {
        self.streaming.follows = true;
        self.pipes_are_streams()
    }

    /// Where [followed](Input::follow) files and Kafka topics begin, unless the job resumes from a checkpoint.
    pub fn begin(mut self, begin: Begin) -> Input {
        self.streaming.begin = begin;
        self
    }

    /// Names a file that the job writes, so that it is not followed.
    #[doc(hidden)]
    pub fn written(mut self, path: impl AsRef<Path>) -> Input {
        self.streaming.written.push(path.as_ref().into());
        self
    }

    /// Reads standard input and FIFOs as a stream, not as files that end, unless they hold Parquet or Arrow.
    pub fn pipes_are_streams(mut self) -> Input {
        self.streaming.has_pipes = true;
        self
    }

    /// The folder for a stream's bad rows, in place of standard error. It is made when the first comes.
    /// [`Input::bad_rows`] overrides it.
    pub fn rejects_folder(mut self, path: impl AsRef<Path>) -> Input {
        self.streaming.rejects_folder = Some(path.as_ref().into());
        self
    }

    /// Whether it may be endless. This opens nothing.
    pub fn is_stream(&self) -> bool {
        let is_text = |path| self.format_of(path).is_ok_and(|format| !format.is_columnar());
        self.streaming.follows
            || self
                .paths
                .iter()
                .any(|path| is_address(path) || (self.streaming.has_pipes && is_pipe(path) && is_text(path)))
    }

    pub(super) fn check_begin(&self) -> Result<()> {
        let has_topic = self.paths.iter().any(|path| is_kafka(path));
        if self.streaming.begin == Begin::End && !self.streaming.follows && !has_topic {
            return Err(Error::Usage("--from end is for --follow and Kafka".into()));
        }
        Ok(())
    }

    pub(super) fn open_stream(
        &self,
        options: Options,
        encoding: &'static Encoding,
        context: &Context,
    ) -> Result<Dataset> {
        let (addresses, others): (Vec<_>, Vec<_>) = self.paths.iter().cloned().partition(|path| is_address(path));
        let (files, others): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|path| self.streaming.follows && !is_pipe(path));
        let pipes = self.list(&others, encoding, context)?;
        if let Some(path) = others.iter().find(|path| !is_pipe(path)) {
            let advice = if addresses.is_empty() {
                "--bounded reads pipes as files"
            } else {
                "add --follow, or use a job for each"
            };
            return Err(Error::Usage(format!("{} can't be read along with a stream; {advice}", path.display())));
        }
        let describe = |path: &PathBuf| Ok((path.to_string_lossy().into(), self.format_of_stream(path)?));
        let formats = self.paths.iter().filter(|path| !files.contains(path)).map(describe);
        let mut formats: Vec<(String, Format)> = formats.collect::<Result<_>>()?;
        let name = files.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ");
        let followed = (!files.is_empty()).then(|| self.open_followed(files, context)).transpose()?;
        formats.extend(followed.iter().map(|followed| (name.clone(), followed.format)));
        check_alike(formats.iter().map(|(name, format)| (name.as_str(), *format)))?;

        let counter = context.counter(counter::BAD_ROWS);
        let rejects = match self.bad_rows {
            Some(_) => self.rejects(&pipes, context)?,
            None => Rejects::of_stream(self.streaming.rejects_folder.as_deref(), counter)?,
        };
        let rejects = rejects.checkpointed("bad-rows", context)?;
        let Streaming { reconnect, idle, .. } = self.streaming;
        let sockets = addresses.iter().map(|path| match self.format_of(path)? {
            #[cfg(feature = "kafka")]
            format if is_kafka(path) => {
                let topic = (Address::parse(path)?, self.streaming.kafka.clone());
                Endpoint::topic(topic, format, (self.streaming.begin, reconnect), context)
            }
            format => Endpoint::socket(path, format, reconnect, context),
        });
        let has_files = followed.is_some();
        let local =
            pipes.into_iter().map(Endpoint::pipe).chain(followed.map(|files| Endpoint::files(name.into(), files)));
        let endpoints = sockets.chain(local.map(Ok)).collect::<Result<_>>()?;
        let format = formats.first().map_or(Format::Text, |(_, format)| *format);
        Ok(Dataset::new(Vec::new(), format, options, rejects, context)?.live(Live {
            endpoints,
            encoding,
            reconnect,
            has_files,
            idle,
            started: None,
        }))
    }

    fn open_followed(&self, paths: Vec<PathBuf>, context: &Context) -> Result<Followed> {
        if let Some(path) = &self.bad_rows {
            let rejects = Rejects::file_if_needed(path, Default::default())?;
            paths.iter().try_for_each(|path| rejects.refuse_input(path))?;
        }
        let output = self.streaming.rejects_folder.as_deref().and_then(Path::parent);
        let own = [output, self.bad_rows.as_deref(), context.checkpoints().map(|checkpoints| checkpoints.folder())];
        let own = own.into_iter().flatten().map(PathBuf::from).chain(self.streaming.written.clone()).collect();
        let (input, is_alone) = (self.clone(), paths.len() == self.paths.len());
        Followed::open(
            (paths, own),
            (self.streaming.begin, is_alone),
            move |path| input.format_of_stream(path),
            context,
        )
    }

    fn format_of_stream(&self, path: &Path) -> Result<Format> {
        match self.format_of(path)? {
            format if format.is_columnar() => Err(Error::Usage(format!(
                "{}: a stream can be text, csv, tsv or jsonl, not {}",
                path.display(),
                format.name()
            ))),
            format => Ok(format),
        }
    }
}

fn is_pipe(path: &Path) -> bool {
    path.as_os_str() == STDIN || path.metadata().is_ok_and(|about| !about.is_file() && !about.is_dir())
}
