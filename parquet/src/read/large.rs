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

/// How a page of `chunk` is unpacked a piece at a time, if it is to be.
fn piecewise<F: ChunkReader + Clone + 'static>(
    header: &Header,
    chunk: &ColumnChunkMetaData,
    whole_page: usize,
) -> Option<Unpack<F>> {
    let (has, column) = (|id, encoding: Encoding| header.get(id) == Some(encoding as u32), chunk.column_descr());
    let has_usual_levels = column.max_def_level() == 0 || has(header::V1_LEVEL_ENCODING, Encoding::RLE);
    let is_plain =
        has(header::V1_ENCODING, Encoding::PLAIN) && has_usual_levels || has(header::V2_ENCODING, Encoding::PLAIN);
    let is_flat = column.max_rep_level() == 0 && column.path().parts().len() == 1;
    let codec =
        if header.get(header::V2_IS_COMPRESSED) == Some(0) { Compression::UNCOMPRESSED } else { chunk.compression() };
    unpacker(codec).filter(|_| {
        is_plain && is_flat && header.get(header::UNPACKED_BYTES).is_some_and(|size| size as usize > whole_page)
    })
}

/// About what a reader of `chunk` holds, going by its first pages, with [`Sizes::whole_page`] as given.
pub fn held_bytes<F: ChunkReader + Clone + 'static>(file: &F, chunk: &ColumnChunkMetaData, whole_page: usize) -> usize {
    const USUAL_PAGE_BYTES: usize = 1 << 20;
    let (mut offset, mut dictionary) = (chunk.byte_range().0, 0);
    let usual = |dictionary| USUAL_PAGE_BYTES.min((chunk.uncompressed_size() as usize).saturating_sub(dictionary));
    while let Some(header) = file.get_read(offset).ok().and_then(Header::read) {
        let [size, stored] =
            [header::UNPACKED_BYTES, header::STORED_BYTES].map(|id| header.get(id).unwrap_or(0) as usize);
        if piecewise::<F>(&header, chunk, whole_page).is_some() {
            break;
        } else if header.get(header::DICTIONARY_ENTRIES).is_none() || dictionary > 0 {
            return dictionary + size.max(usual(dictionary));
        }
        (offset, dictionary) = (offset + header.length + stored as u64, size.max(1));
    }
    dictionary + usual(dictionary)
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
    let (size, is_v1) = (field(header::UNPACKED_BYTES)?, header.get(header::V2_ENCODING).is_none());
    let Some(unpack) = piecewise(&header, chunk, sizes.whole_page) else {
        pages::check_fits(size.into(), sizes.largest_page)?;
        return Ok(None);
    };

    let start = offset + header.length;
    let range = start..start + u64::from(field(header::STORED_BYTES)?);
    let mut stored = Stored { file: file.clone(), range, piece: Bytes::new() };
    // A filter may leave the end unread, so the checksum can't wait for it.
    if let Some(expected) = header.get(header::CHECKSUM)
        && stored.clone().checksum()? != expected
    {
        return Err("a page does not match its checksum".into());
    }
    let (mut levels, mut size) = (Vec::new(), u64::from(size));
    if !is_v1 {
        append(&mut stored, field(header::V2_REPETITION_BYTES)? as usize, &mut levels)?;
        let skipped = std::mem::take(&mut levels).len();
        append(&mut stored, field(header::V2_DEFINITION_BYTES)? as usize, &mut levels)?;
        size = size.saturating_sub((skipped + levels.len()) as u64);
    }
    let mut values = BufReader::with_capacity(PIECE_BYTES, unpack(stored)?.take(size));
    if is_v1 && chunk.column_descr().max_def_level() > 0 {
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

/// A page's bytes as they are in the file.
#[derive(Clone)]
struct Stored<F> {
    file: F,
    range: Range<u64>,
    piece: Bytes,
}

impl<F: ChunkReader> Stored<F> {
    fn checksum(mut self) -> io::Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        while !self.fill_buf()?.is_empty() {
            sum.update(&std::mem::take(&mut self.piece));
        }
        Ok(sum.finalize())
    }
}

impl<F: ChunkReader> BufRead for Stored<F> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.is_empty() && !self.range.is_empty() {
            let length = (self.range.end - self.range.start).min(PIECE_BYTES as u64);
            self.piece = self.file.get_bytes(self.range.start, length as usize)?;
            self.range.start += length;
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
