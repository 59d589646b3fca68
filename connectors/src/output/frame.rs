//! What a file has before and after its encoded pieces.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::{FileWriter, StreamWriter};
use millrun_engine::{Context, Error, Packet, Result};
use parquet::file::metadata::FileMetaData;

use super::columnar::stored_schema;
use super::footers::{Footers, MAGIC, blank_footer};
use super::lines;
use crate::{Codec, Format, zlib};

/// What an Arrow file's footer notes of each batch.
const ARROW_BLOCK_BYTES: usize = 24;

/// What all the files of one output have in common.
pub(super) enum Layout {
    /// The bytes that go before the first row, and those of a file without rows.
    Lines {
        header: Vec<u8>,
        empty: Vec<u8>,
        packed: bool,
    },
    /// Lines in one zlib stream, after this piece.
    Zlib(Vec<u8>),
    Parquet(Arc<FileMetaData>, Context),
    Arrow {
        schema: SchemaRef,
        stream: bool,
    },
}

impl Layout {
    pub fn lines(schema: &Schema, format: Format, codec: Option<Codec>) -> Result<Layout> {
        let header = lines::header(schema, format);
        let empty = lines::pack(header.clone(), codec)?;
        if codec == Some(Codec::Deflate) {
            return Ok(Layout::Zlib(empty));
        }
        let header = if header.is_empty() { header } else { empty.clone() };
        Ok(Layout::Lines { header, empty, packed: codec.is_some() })
    }

    pub fn parquet(schema: &Schema, context: &Context) -> Result<Layout> {
        Ok(Layout::Parquet(Arc::new(blank_footer(schema)?), context.clone()))
    }

    pub fn arrow(schema: &Schema, stream: bool) -> Result<Layout> {
        Ok(Layout::Arrow { schema: stored_schema(schema, Format::Arrow), stream })
    }

    /// Fails if the bytes are not text.
    pub fn check_readable(&self) -> Result<()> {
        match self {
            Layout::Lines { packed: false, .. } => Ok(()),
            _ => Err(Error::Usage("binary output is not written to a terminal; redirect it, or give -o a file".into())),
        }
    }

    /// Starts a file whose first piece will be `first`, if it gets any.
    pub fn begin(&self, first: Option<&Packet>, to: &mut dyn Write) -> io::Result<Frame> {
        match self {
            Layout::Lines { header, empty, .. } => {
                to.write_all(if first.is_some() { header } else { empty }).map(|()| Frame::Lines)
            }
            Layout::Zlib(header) => {
                let mut stream = zlib::Stream::begin(to)?;
                stream.append(header, to).map(|()| Frame::Zlib(stream))
            }
            Layout::Parquet(blank, context) => {
                to.write_all(MAGIC).map(|()| Frame::Parquet(Box::new(Footers::new(blank.clone(), context))))
            }
            Layout::Arrow { schema, stream } => {
                let schema = first.map_or(schema, |first| first.batch.schema_ref());
                let frame = if *stream {
                    StreamWriter::try_new(Vec::new(), schema).map(|writer| Frame::ArrowStream(Box::new(writer)))
                } else {
                    FileWriter::try_new(Vec::new(), schema).map(|writer| Frame::ArrowFile(Box::new(writer)))
                };
                frame.map_err(io::Error::other)
            }
        }
    }
}

/// A file under way. It holds no handle, so any number can be under way at once.
pub(super) enum Frame {
    Lines,
    Zlib(zlib::Stream),
    Parquet(Box<Footers>),
    ArrowFile(Box<FileWriter<Vec<u8>>>),
    ArrowStream(Box<StreamWriter<Vec<u8>>>),
}

impl Frame {
    /// Whether `piece` has the types of those before it.
    pub fn accepts(&self, piece: &Packet) -> io::Result<bool> {
        match self {
            Frame::Lines | Frame::Zlib(_) | Frame::ArrowStream(_) => Ok(true),
            Frame::Parquet(footers) => footers.accepts(&piece.bytes().map_err(io::Error::other)?),
            Frame::ArrowFile(writer) => Ok(writer.schema() == piece.batch.schema_ref()),
        }
    }

    /// Writes `piece`, and says how many more bytes are now kept for the footer.
    pub fn append(&mut self, piece: &Packet, to: &mut dyn Write) -> io::Result<usize> {
        let bytes = || piece.bytes().map_err(io::Error::other);
        let encoded = match self {
            Frame::Lines => return to.write_all(&bytes()?).map(|()| 0),
            Frame::Zlib(stream) => return stream.append(&bytes()?, to).map(|()| 0),
            Frame::Parquet(footers) => return footers.append(&bytes()?, to),
            Frame::ArrowFile(writer) => {
                writer.get_mut().reserve(slice_bytes(piece));
                writer.write(&piece.batch).map(|()| std::mem::take(writer.get_mut()))
            }
            Frame::ArrowStream(writer) => writer.write(&piece.batch).map(|()| std::mem::take(writer.get_mut())),
        };
        to.write_all(&encoded.map_err(io::Error::other)?).map(|()| ARROW_BLOCK_BYTES)
    }

    pub fn finish(self, to: &mut dyn Write) -> io::Result<()> {
        let footer = match self {
            Frame::Lines => return Ok(()),
            Frame::Zlib(stream) => return stream.finish(to),
            Frame::Parquet(footers) => return footers.finish(to),
            Frame::ArrowFile(writer) => writer.into_inner(),
            Frame::ArrowStream(writer) => writer.into_inner(),
        };
        to.write_all(&footer.map_err(io::Error::other)?)
    }
}

/// About the size of a piece of Arrow data in a file.
fn slice_bytes(piece: &Packet) -> usize {
    piece.batch.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0) + 256).sum()
}
