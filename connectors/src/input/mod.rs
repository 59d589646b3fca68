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
mod lines;
mod listing;
mod pipe;
mod plan;
mod positioned;
mod prune;
mod scan;
mod source;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod text_tests;
mod transcode;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use cut::{Block, Chunk, Cutter, Framing, LineFraming, WordFraming};
pub use dataset::Dataset;
use encoding_rs::{Encoding, UTF_8};
use entry::Entry;
pub use lines::{LINE, line_offsets};
use millrun_engine::{Context, Error, Result};

use crate::Format;

/// What a job reads. It is only a description, and does no I/O.
///
/// A path is a file, a folder, a glob, or `-` for standard input.
#[derive(Clone, Debug, Default)]
pub struct Input {
    paths: Vec<PathBuf>,
    format: Option<Format>,
    default_format: Option<Format>,
    lines_unless_columnar: bool,
    encoding: Option<String>,
    delimiter: Option<u8>,
    columns: Option<Vec<String>>,
    types: Option<String>,
    decimal_comma: bool,
    null: Option<String>,
    pattern: Option<String>,
    bad_rows: Option<PathBuf>,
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

    /// The separator of CSV fields.
    pub fn delimiter(self, delimiter: u8) -> Input {
        Input { delimiter: Some(delimiter), ..self }
    }

    /// The names of the columns of CSV that has no header row.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Input {
        Input { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// The types of some columns, as in `a:int,b:text`.
    pub fn types(self, types: &str) -> Input {
        Input { types: Some(types.into()), ..self }
    }

    /// Reads `1,5` as one and a half.
    pub fn decimal_comma(self) -> Input {
        Input { decimal_comma: true, ..self }
    }

    /// Reads a field that holds `text` as null.
    pub fn null(self, text: impl Into<String>) -> Input {
        Input { null: Some(text.into()), ..self }
    }

    /// Makes a column of each named group of `regex`, which every line must match.
    pub fn pattern(self, regex: impl Into<String>) -> Input {
        Input { pattern: Some(regex.into()), ..self }
    }

    /// Sets bad rows aside in the file at `path` and goes on, where the job would else fail.
    pub fn bad_rows(self, path: impl AsRef<Path>) -> Input {
        Input { bad_rows: Some(path.as_ref().into()), ..self }
    }

    /// Lists the files.
    pub fn open(&self, context: &Context) -> Result<Dataset> {
        let encoding = self.encoding.as_ref().map_or(Ok(UTF_8), |label| {
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
                Error::Usage(format!("--encoding '{label}' is unknown; try utf-8, latin1, utf-16le, shift_jis or gbk"))
            })
        })?;
        let entries = listing::list(&self.paths, context)?.into_iter().enumerate().map(|(index, found)| {
            let format = self.format_of(&found.path)?;
            Ok(Arc::new(Entry::new(index, found, format, encoding, context)))
        });
        Dataset::new(self, entries.collect::<Result<_>>()?, context)
    }

    fn format_of(&self, path: &Path) -> Result<Format> {
        let format = self.format.or(Format::of_path(path)).or(self.default_format).unwrap_or(Format::Csv);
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
