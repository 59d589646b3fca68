//! File formats and compression, and what a file's name says of them.

use std::io::{self, BufRead, ErrorKind, Read};
use std::path::Path;
use std::str::FromStr;

use millrun_engine::{Error, MIN_MEMORY};

/// How rows are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Lines of text.
    Text,
    /// Comma-separated values; when reading, also those separated by `;`, tab or `|`.
    Csv,
    /// Tab-separated values.
    Tsv,
    /// One JSON object a line.
    Jsonl,
    /// Apache Parquet.
    Parquet,
    /// Arrow IPC.
    Arrow,
}

impl Format {
    const ALL: [Format; 6] = [Format::Text, Format::Csv, Format::Tsv, Format::Jsonl, Format::Parquet, Format::Arrow];

    /// The name that `--format` takes.
    pub fn name(self) -> &'static str {
        match self {
            Format::Text => "text",
            format => format.extensions()[0],
        }
    }

    /// The file extensions that mean this format, the usual one first.
    pub fn extensions(self) -> &'static [&'static str] {
        match self {
            Format::Text => &["txt", "log"],
            Format::Csv => &["csv"],
            Format::Tsv => &["tsv"],
            Format::Jsonl => &["jsonl", "ndjson", "json"],
            Format::Parquet => &["parquet"],
            Format::Arrow => &["arrow", "arrows", "feather", "ipc"],
        }
    }

    /// The format that the extension of `path` names, in any letter case, beneath that of a [`Codec`].
    pub fn of_path(path: &Path) -> Option<Format> {
        let unpacked = if Codec::of_path(path).is_some() { Path::new(path.file_stem()?) } else { path };
        let extension = extension(unpacked)?;
        Format::ALL.into_iter().find(|format| format.extensions().contains(&extension.as_str()))
    }

    /// Whether it stores typed columns, not text.
    pub fn is_columnar(self) -> bool {
        matches!(self, Format::Parquet | Format::Arrow)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Format, Error> {
        Format::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::Usage(format!("'{name}' is not a format; use one of {}", Format::ALL.map(Format::name).join(", ")))
        })
    }
}

/// The largest window that zstd has, as a power of two.
const LARGEST_WINDOW_LOG: u32 = 31;

/// How a whole file is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// `.gz`
    Gzip,
    /// `.zst`
    Zstd,
    /// `.bz2`
    Bzip2,
    /// `.deflate`, which is Hadoop's name for zlib
    Deflate,
}

impl Codec {
    /// Its file extension.
    pub fn extension(self) -> &'static str {
        match self {
            Codec::Gzip => "gz",
            Codec::Zstd => "zst",
            Codec::Bzip2 => "bz2",
            Codec::Deflate => "deflate",
        }
    }

    /// The codec that the extension of `path` names, in any letter case.
    pub fn of_path(path: &Path) -> Option<Codec> {
        let extension = extension(path)?;
        [Codec::Gzip, Codec::Zstd, Codec::Bzip2, Codec::Deflate]
            .into_iter()
            .find(|codec| codec.extension() == extension)
    }

    /// The bytes of every member of `packed`, for a job with this much `memory`.
    pub fn unpack(self, packed: impl BufRead + Send + 'static, memory: usize) -> io::Result<Box<dyn Read + Send>> {
        Ok(match self {
            Codec::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Codec::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                decoder.window_log_max((memory.max(MIN_MEMORY) / 2).ilog2().min(LARGEST_WINDOW_LOG))?;
                Box::new(decoder)
            }
            Codec::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
            Codec::Deflate => Box::new(crate::zlib::Decoder::new(packed)),
        })
    }

    /// The error for a failed read of the file `name`, which may be packed with a `codec`.
    pub fn read_error(codec: Option<Codec>, name: &str, cause: io::Error) -> Error {
        let place = match codec.filter(|_| cause.raw_os_error().is_none()) {
            Some(_) if cause.kind() == ErrorKind::UnexpectedEof => format!("{name} is cut off"),
            Some(Codec::Zstd) if cause.to_string().contains("too much memory") => {
                format!("{name} has a window, as of zstd --long, that is too large for --memory")
            }
            Some(codec) => format!("{name} is not a sound .{} file", codec.extension()),
            None => name.to_string(),
        };
        Error::Io { place, cause }
    }
}

fn extension(path: &Path) -> Option<String> {
    Some(path.extension()?.to_str()?.to_ascii_lowercase())
}
