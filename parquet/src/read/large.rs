//! Pages of plain values that are too large to hold, as DuckDB writes them. They are unpacked as they are read.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::ChunkReader;

use super::header::{self, Header};
use super::{Sizes, cut_off, pages, snappy};
use crate::Outcome;

const PIECE_BYTES: usize = 128 << 10;

pub(super) type Stream = BufReader<io::Take<Box<dyn Read + Send>>>;

pub(super) struct LargePage {
    pub rows: u32,
    pub levels: Bytes,
    pub values: Stream,
}

/// The page whose header is at `offset`, unless it is to be read whole.
pub(super) fn open(
    file: &(impl ChunkReader + Clone + 'static),
    chunk: &ColumnChunkMetaData,
    offset: u64,
    sizes: Sizes,
) -> Outcome<Option<LargePage>> {
    let Some(header) = Header::read(file.get_read(offset)?) else { return Ok(None) };
    let field = |id| header.get(id).ok_or("a page's header lacks a field");
    let (size, has) =
        (field(header::UNPACKED_BYTES)?, |id, encoding: Encoding| header.get(id) == Some(encoding as u32));
    let is_nullable = chunk.column_descr().max_def_level() > 0;
    let is_v1 =
        has(header::V1_ENCODING, Encoding::PLAIN) && (!is_nullable || has(header::V1_LEVEL_ENCODING, Encoding::RLE));
    let is_plain = is_v1 || has(header::V2_ENCODING, Encoding::PLAIN);
    let is_packed = is_v1 || header.get(header::V2_IS_COMPRESSED) != Some(0);
    let codec = if is_packed { chunk.compression() } else { Compression::UNCOMPRESSED };
    let Some(unpack) = unpacker(codec).filter(|_| is_plain && size as usize > sizes.whole_page) else {
        pages::check_fits(size.into(), sizes.largest_page)?;
        return Ok(None);
    };

    let start = offset + header.length;
    let range = start..start + u64::from(field(header::STORED_BYTES)?);
    let mut stored =
        Stored { file: file.clone(), range, piece: Bytes::new(), sum: 0, expected: header.get(header::CHECKSUM) };
    let (mut levels, mut size) = (Vec::new(), u64::from(size));
    if !is_v1 {
        append(&mut stored, field(header::V2_REPETITION_BYTES)? as usize, &mut levels)?;
        let skipped = std::mem::take(&mut levels).len();
        append(&mut stored, field(header::V2_DEFINITION_BYTES)? as usize, &mut levels)?;
        size = size.saturating_sub((skipped + levels.len()) as u64);
    }
    let mut values = BufReader::with_capacity(PIECE_BYTES, unpack(stored)?.take(size));
    if is_v1 && is_nullable {
        let length = length(&mut values)?;
        append(&mut values, length as usize, &mut levels)?;
    }
    Ok(Some(LargePage {
        rows: field(if is_v1 { header::V1_ROWS } else { header::V2_ROWS })?,
        levels: levels.into(),
        values,
    }))
}

type Unpack<F> = fn(Stored<F>) -> io::Result<Box<dyn Read + Send>>;

fn unpacker<F: ChunkReader + Clone + 'static>(codec: Compression) -> Option<Unpack<F>> {
    Some(match codec {
        Compression::UNCOMPRESSED => |stored| Ok(Box::new(stored)),
        Compression::SNAPPY => |stored| Ok(Box::new(snappy::Decoder::new(stored)?)),
        Compression::GZIP(_) => |stored| Ok(Box::new(MultiGzDecoder::new(stored))),
        Compression::ZSTD(_) => |stored| Ok(Box::new(zstd::Decoder::with_buffer(stored)?)),
        _ => return None,
    })
}

/// Reads the length that stands before levels, and before a string.
#[inline]
pub(super) fn length(stream: &mut Stream) -> Outcome<u32> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => cut_off(),
        _ => cause.into(),
    })?;
    Ok(u32::from_le_bytes(length))
}

/// Moves the next `count` bytes to `out`, which grows only as they come.
#[inline]
pub(super) fn append(stream: &mut impl BufRead, mut count: usize, out: &mut Vec<u8>) -> Outcome<()> {
    while count > 0 {
        let piece = stream.fill_buf()?;
        let taken = Some(count.min(piece.len())).filter(|&taken| taken > 0).ok_or_else(cut_off)?;
        out.extend_from_slice(&piece[..taken]);
        stream.consume(taken);
        count -= taken;
    }
    Ok(())
}

/// A page's bytes as they are in the file. Their checksum is compared when the last are fetched.
#[derive(Clone)]
struct Stored<F> {
    file: F,
    range: Range<u64>,
    piece: Bytes,
    sum: u32,
    expected: Option<u32>,
}

impl<F: ChunkReader> BufRead for Stored<F> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.is_empty() && !self.range.is_empty() {
            let length = (self.range.end - self.range.start).min(PIECE_BYTES as u64);
            self.piece = self.file.get_bytes(self.range.start, length as usize)?;
            self.range.start += length;
            if let Some(expected) = self.expected {
                let mut sum = crc32fast::Hasher::new_with_initial(self.sum);
                sum.update(&self.piece);
                self.sum = sum.finalize();
                if self.range.is_empty() && self.sum != expected {
                    return Err(io::Error::other("a page does not match its checksum"));
                }
            }
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, count: usize) {
        bytes::Buf::advance(&mut self.piece, count);
    }
}

impl<F: ChunkReader> Read for Stored<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&count| self.consume(count))
    }
}
