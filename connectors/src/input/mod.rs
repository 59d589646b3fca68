//! Reads files, folders and pipes, in every format, into the lanes of a job.
//!
//! An [`Input`] describes what to read, and opens into a [`Dataset`], which adds two stages to a graph. The source
//! only cuts text into chunks of whole records; the next actor of the same lane decodes each while it is in cache.

mod assemble;
mod columnar;
mod cut;
mod dataset;
mod decode;
mod entry;
mod feed;
mod folders;
mod identity;
mod lines;
mod listing;
mod pipe;
mod plan;
mod positioned;
mod prune;
mod sample;
mod scan;
mod source;
mod span;
mod stream;
mod survey;
mod table;
#[cfg(test)]
mod table_tests;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod text_tests;
mod transcode;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use columnar::conform_batch;
pub(crate) use cut::count_line_ends;
pub use cut::{Block, Chunk, Cutter, Framing, LineFraming, WordFraming};
pub(crate) use dataset::check_alike;
pub use dataset::{Briefing, Dataset, Findings, Split};
pub(crate) use decode::{decode_lines, origin_of};
use encoding_rs::{Encoding, UTF_8};
pub(crate) use entry::Entry;
pub(crate) use feed::{Waiters, interruptible};
pub(crate) use folders::{NULL_VALUE, folder_columns};
pub use lines::{LINE, line_offsets, split_lines};
pub(crate) use listing::{check_exist, find_files, has_wildcard, is_hidden, refuse_url};
use millrun_engine::{Context, Error, Result, counter};
pub(crate) use plan::block_bytes;
pub use span::Extent;
pub(crate) use transcode::Transcoding;

use crate::Format;
use crate::kafka::is_kafka;
use crate::records::{Options, Rejects};

/// What a job reads. It is only a description, and does no I/O.
///
/// A path is a file, a folder, a glob, any of those at `s3://BUCKET/`, or `-` for standard input. `tcp://HOST:PORT`
/// connects to a server, `listen://HOST:PORT` accepts clients until the job is stopped, and `kafka://BROKERS/TOPIC`
/// reads a topic; each of these makes it a stream.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Input {
    paths: Vec<PathBuf>,
    format: Option<Format>,
    default_format: Option<Format>,
    lines_unless_columnar: bool,
    encoding: Option<String>,
    delimiter: Option<u8>,
    columns: Option<Vec<String>>,
    has_header: bool,
    types: Option<String>,
    decimal_comma: bool,
    nulls: Vec<String>,
    pattern: Option<String>,
    time_zone: Option<String>,
    bad_rows: Option<PathBuf>,
    overwrite_bad_rows: bool,
    streaming: stream::Streaming,
}

impl Input {
    /// Files in the formats that their extensions name.
    pub fn new(path: impl AsRef<Path>) -> Input {
        Input::default().and(path)
    }

    /// Lines of text, as the column `line`.
    pub fn text(path: impl AsRef<Path>) -> Input {
        Input::new(path).format(Format::Text)
    }

    /// Values separated by commas, semicolons, tabs or bars.
    pub fn csv(path: impl AsRef<Path>) -> Input {
        Input::new(path).format(Format::Csv)
    }

    /// Values separated by tabs.
    pub fn tsv(path: impl AsRef<Path>) -> Input {
        Input::new(path).format(Format::Tsv)
    }

    /// One JSON object a line.
    pub fn jsonl(path: impl AsRef<Path>) -> Input {
        Input::new(path).format(Format::Jsonl)
    }

    /// Parquet files.
    pub fn parquet(path: impl AsRef<Path>) -> Input {
        Input::new(path).format(Format::Parquet)
    }

    /// Arrow IPC files or streams.
    pub fn arrow(path: impl AsRef<Path>) -> Input {
        Input::new(path).format(Format::Arrow)
    }

    /// Adds another path.
    pub fn and(mut self, path: impl AsRef<Path>) -> Input {
        self.paths.push(path.as_ref().into());
        self
    }

    /// Reads every file as `format`, whatever its extension.
    pub fn format(self, format: Format) -> Input {
        Input { format: Some(format), ..self }
    }

    /// The format of a file with no telling extension, in place of CSV.
    pub fn default_format(self, format: Format) -> Input {
        Input { default_format: Some(format), ..self }
    }

    /// Reads CSV and JSON as plain text too, and refuses Parquet and Arrow.
    pub fn lines_unless_columnar(self) -> Input {
        Input { lines_unless_columnar: true, ..self }
    }

    /// The encoding of text that has no byte-order mark, by its WHATWG label, such as `latin1` or `shift_jis`.
    pub fn encoding(self, label: impl Into<String>) -> Input {
        Input { encoding: Some(label.into()), ..self }
    }

    /// The separator of CSV fields. Like [`Input::columns`], it makes a `.txt` or `.log` file a table.
    pub fn delimiter(self, delimiter: u8) -> Input {
        Input { delimiter: Some(delimiter), ..self }
    }

    /// The names of the columns of CSV that has no header row.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Input {
        Input { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Takes the first row of a CSV file for its header even if it looks like data, as `1,5,10` above numbers does.
    pub fn header(self) -> Input {
        Input { has_header: true, ..self }
    }

    /// The types of some columns, as in `a:int,b:text`.
    pub fn types(self, types: &str) -> Input {
        Input { types: Some(types.into()), ..self }
    }

    /// Reads `1,5` as one and a half.
    pub fn decimal_comma(self) -> Input {
        Input { decimal_comma: true, ..self }
    }

    /// Reads a field that holds `text` as null. There may be several such spellings.
    pub fn null(mut self, text: impl Into<String>) -> Input {
        self.nulls.push(text.into());
        self
    }

    /// Makes a column of each named group of `regex`, which every line must match.
    pub fn pattern(self, regex: impl Into<String>) -> Input {
        Input { pattern: Some(regex.into()), ..self }
    }

    /// The zone of times that have no offset, in a column where others have one. It is UTC by default.
    pub fn time_zone(self, name: impl Into<String>) -> Input {
        Input { time_zone: Some(name.into()), ..self }
    }

    /// Sets bad rows aside in the file at `path` and goes on, where the job would else fail.
    pub fn bad_rows(self, path: impl AsRef<Path>) -> Input {
        Input { bad_rows: Some(path.as_ref().into()), ..self }
    }

    /// Empties a file of [bad rows](Input::bad_rows) that an earlier job left, which would else be added to.
    pub fn overwrite_bad_rows(self) -> Input {
        Input { overwrite_bad_rows: true, ..self }
    }

    /// Leaves the file of [bad rows](Input::bad_rows) alone, for a job that is planned and not run.
    #[doc(hidden)]
    pub fn without_bad_rows(self) -> Input {
        Input { bad_rows: None, ..self }
    }

    /// Lists the files, or connects and binds, and makes the file of bad rows.
    #[doc(hidden)]
    pub fn open(&self, context: &Context) -> Result<Dataset> {
        self.check_topics()?;
        let options = self.options()?;
        self.identify(context)?;
        self.check_begin()?;
        let encoding = self.resolved_encoding()?;
        if self.is_stream() {
            return self.open_stream(options, encoding, context);
        }
        let entries = self.list(&self.paths, encoding, context)?;
        let (format, rejects) = (self.format_of(Path::new("the input"))?, self.rejects(&entries, context)?);
        Dataset::new(entries, format, options, rejects.checkpointed("bad-rows", context)?, context)
    }

    fn list(&self, paths: &[PathBuf], encoding: &'static Encoding, context: &Context) -> Result<Vec<Arc<Entry>>> {
        let entries = listing::list(paths, context)?.into_iter().enumerate().map(|(index, found)| {
            let format = self.format_of(&found.path)?;
            Ok(Arc::new(Entry::new(index, found, format, encoding, context)))
        });
        entries.collect()
    }

    fn resolved_encoding(&self) -> Result<&'static Encoding> {
        self.encoding.as_ref().map_or(Ok(UTF_8), |label| {
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
                Error::Usage(format!("--encoding '{label}' is unknown; try utf-8, latin1, utf-16le, shift_jis or gbk"))
            })
        })
    }

    fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        (options.decimal_comma, options.nulls) = (self.decimal_comma, self.nulls.clone());
        options.has_header = self.has_header;
        self.delimiter.iter().try_for_each(|&byte| options.set_delimiter(&char::from(byte).to_string()))?;
        self.columns.iter().try_for_each(|names| options.set_columns(&names.join(",")))?;
        self.types.iter().try_for_each(|types| options.set_types(types))?;
        self.pattern.iter().try_for_each(|pattern| options.set_pattern(pattern))?;
        self.time_zone.iter().try_for_each(|name| options.set_time_zone(name))?;
        Ok(options)
    }

    fn rejects(&self, entries: &[Arc<Entry>], context: &Context) -> Result<Rejects> {
        let Some(path) = &self.bad_rows else { return Ok(Rejects::fail()) };
        refuse_url(path)?;
        let counter = context.counter(counter::BAD_ROWS);
        // The file is not touched before it is known not to be an input.
        let untouched = Rejects::file_if_needed(path, counter.clone())?;
        entries.iter().try_for_each(|entry| untouched.refuse_input(&entry.path))?;
        Rejects::file(path, self.overwrite_bad_rows, counter)
    }

    fn format_of(&self, path: &Path) -> Result<Format> {
        let has_fields = self.delimiter.is_some() || self.columns.is_some();
        let implied = match is_kafka(path) {
            // What follows a dot in a topic's name is no extension.
            true => Some(Format::Jsonl).filter(|_| !has_fields),
            false => {
                Format::of_path(path).or(self.default_format).filter(|&format| format != Format::Text || !has_fields)
            }
        };
        let format = self.format.or(implied).unwrap_or(Format::Csv);
        if !self.lines_unless_columnar && self.pattern.is_none() {
            return Ok(format);
        }
        if !format.is_columnar() {
            return Ok(Format::Text);
        }
        let advice = if self.pattern.is_some() { "--pattern is for lines" } else { "name one with --column" };
        Err(Error::Usage(format!("{} holds columns, not lines of text; {advice}", path.display())))
    }
}
