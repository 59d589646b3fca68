//! A column's pages, with the sizes that they claim checked before any decoder makes room for them.

use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Buf, Bytes};
use millrun_engine::expecting_panics;
use parquet::arrow::arrow_reader::RowGroups;
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

/// Some writers understate a column's size, so a page of up to this many bytes is believed in any case.
const HARMLESS_BYTES: u64 = 16 << 20;

/// A page's header starts with its type and then its unpacked size, each after this tag.
const NEXT_I32: u8 = 0x15;
const HEADER_START_BYTES: usize = 8;

/// The pages of `chunk`, which may have `largest_page` bytes, and where the header that was last read starts.
pub(super) fn open(
    file: &(impl ChunkReader + Clone + 'static),
    chunk: &ColumnChunkMetaData,
    largest_page: usize,
) -> Result<(Box<dyn PageReader>, Arc<AtomicU64>)> {
    let (values, column) = (usize::try_from(chunk.num_values())?, chunk.column_descr());
    let most_bytes = u64::try_from(chunk.uncompressed_size()).unwrap_or(0).max(HARMLESS_BYTES);
    let watch = Watch { most_bytes, largest_page, offset: Arc::default() };
    let offset = watch.offset.clone();
    let pages = SerializedPageReader::new(Arc::new(Headers { file: file.clone(), watch }), chunk, values, None)?;
    let levels = [column.max_rep_level(), column.max_def_level()];
    Ok((Box::new(Checked { pages, values, levels }), offset))
}

/// Refuses a page of `size` bytes that must be held whole, if it is over `largest`.
pub(super) fn check_fits(size: u64, largest: usize) -> io::Result<()> {
    if size <= HARMLESS_BYTES.max(largest as u64) {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "a page of {} MiB is too large for --memory; raise that, or write the file with smaller row groups",
        size.div_ceil(1 << 20)
    )))
}

fn overstated(what: &str) -> ParquetError {
    ParquetError::General(format!("a page claims more {what} than it can hold"))
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let (number, rest) = super::varint(bytes)?;
    *bytes = rest;
    Some(number)
}

/// A file from which only the headers of pages are read as streams.
struct Headers<F> {
    file: F,
    watch: Watch,
}

#[derive(Clone)]
struct Watch {
    /// What a page can claim, by the footer, and what memory has room for.
    most_bytes: u64,
    largest_page: usize,
    /// Where the header that was last read starts.
    offset: Arc<AtomicU64>,
}

impl<F: ChunkReader> Length for Headers<F> {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl<F: ChunkReader> ChunkReader for Headers<F> {
    type T = Header<F::T>;

    fn get_read(&self, offset: u64) -> Result<Self::T> {
        Ok(Header { start: None, rest: self.file.get_read(offset)?, offset, watch: self.watch.clone() })
    }

    fn get_bytes(&self, offset: u64, length: usize) -> Result<Bytes> {
        self.file.get_bytes(offset, length)
    }
}

/// It is checked only once it is read: after a peek, the crate opens one at the page's data, and leaves it unread.
struct Header<R> {
    start: Option<Cursor<[u8; HEADER_START_BYTES]>>,
    rest: R,
    offset: u64,
    watch: Watch,
}

impl<R: Read> Read for Header<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = match &mut self.start {
            Some(start) => start,
            none => {
                let mut start = [0; HEADER_START_BYTES];
                self.rest.read_exact(&mut start)?;
                self.watch.offset.store(self.offset, Relaxed);
                if let [NEXT_I32, _, NEXT_I32, size @ ..] = &start {
                    let size =
                        varint(&mut &size[..]).map(|size| size / 2).filter(|&size| size <= self.watch.most_bytes);
                    check_fits(size.ok_or_else(|| io::Error::other(overstated("bytes")))?, self.watch.largest_page)?;
                }
                none.insert(Cursor::new(start))
            }
        };
        Read::chain(start, &mut self.rest).read(buffer)
    }
}

struct Checked<P> {
    pages: P,
    /// The values of the whole column.
    values: usize,
    /// The highest repetition level, and the highest definition level.
    levels: [i16; 2],
}

impl<P> Checked<P> {
    fn is_plausible(&self, page: &Page) -> bool {
        let count = u64::from(page.num_values());
        let lists = match page.encoding() {
            // An entry takes a bit at the least.
            _ if page.is_dictionary_page() => return count / 8 <= page.buffer().len() as u64,
            Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
            Encoding::DELTA_BYTE_ARRAY => 2,
            _ => 0,
        };
        let has_them = |(repetitions, mut values): (&[u8], &[u8])| {
            // The decoder would skip rows without end if these ran out.
            let width = u64::from(i16::BITS - self.levels[0].leading_zeros());
            (width == 0 || count_levels(repetitions, width) >= count)
                && (values.is_empty() || (0..lists).all(|_| skip_deltas(&mut values, count).is_some()))
        };
        count <= self.values as u64 && self.split(page).is_none_or(has_them)
    }

    /// A page's repetition levels and its values. The decoder deals with levels that are cut off or of the old kind.
    fn split<'a>(&self, page: &'a Page) -> Option<(&'a [u8], &'a [u8])> {
        let mut rest = &page.buffer()[..];
        let mut take = |most: i16, length: Option<u32>, encoding: Encoding| {
            let stored = |rest: &mut &[u8]| rest.try_get_u32_le().ok().filter(|_| encoding == Encoding::RLE);
            let length = length.or((most == 0).then_some(0)).or_else(|| stored(&mut rest))?;
            rest.split_off(..length as usize)
        };
        let [(repetitions, first), (definitions, second)] = match *page {
            Page::DataPage { rep_level_encoding, def_level_encoding, .. } => {
                [(None, rep_level_encoding), (None, def_level_encoding)]
            }
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                [(Some(rep_levels_byte_len), Encoding::RLE), (Some(def_levels_byte_len), Encoding::RLE)]
            }
            Page::DictionaryPage { .. } => return None,
        };
        let repetitions = take(self.levels[0], repetitions, first)?;
        take(self.levels[1], definitions, second)?;
        Some((repetitions, rest))
    }
}

/// How many levels of `width` bits these runs hold.
fn count_levels(mut runs: &[u8], width: u64) -> u64 {
    let mut count = 0;
    while let Some(header @ 2..0x1_0000_0000) = varint(&mut runs) {
        let (length, left) = (header >> 1, runs.len() as u64);
        let (levels, bytes) = match header & 1 {
            0 => (if left < width.div_ceil(8) { 0 } else { length }, width.div_ceil(8)),
            _ => ((8 * length).min(8 * left / width), length * width),
        };
        count += levels;
        runs = &runs[bytes.min(left) as usize..];
    }
    count
}

/// Passes over a delta-encoded list, unless it is cut off or claims more than `most` numbers.
fn skip_deltas(bytes: &mut &[u8], most: u64) -> Option<()> {
    let [per_block, parts, count, _first] = [varint(bytes)?, varint(bytes)?, varint(bytes)?, varint(bytes)?];
    let (per_part, mut left) = (per_block.checked_div(parts).filter(|_| count <= most)?, count.saturating_sub(1));
    while left > 0 {
        varint(bytes)?;
        for &width in bytes.split_off(..parts as usize)? {
            let packed = if left > 0 { (per_part / 8).saturating_mul(width.into()) } else { 0 };
            bytes.split_off(..packed as usize)?;
            left = left.saturating_sub(per_part);
        }
    }
    Some(())
}

impl<P: PageReader> PageReader for Checked<P> {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.pages.get_next_page()? {
            Some(page) if !self.is_plausible(&page) => Err(overstated("values")),
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        // The crate unwraps the part of the header that belongs to the page's kind.
        let peeked = expecting_panics(|| self.pages.peek_next_page());
        peeked.unwrap_or_else(|| Err(ParquetError::General("the file is damaged".into())))
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.pages.at_record_boundary()
    }
}

impl<P: PageReader> Iterator for Checked<P> {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}

/// The row group at `index`, through which the `parquet` crate's decoders get checked pages too.
pub(super) struct Group<'a, F> {
    pub file: &'a F,
    pub footer: &'a ParquetMetaData,
    pub index: usize,
    pub largest_page: usize,
}

impl<F: ChunkReader + Clone + 'static> RowGroups for Group<'_, F> {
    fn num_rows(&self) -> usize {
        self.footer.row_group(self.index).num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>> {
        let (pages, _) = open(self.file, self.footer.row_group(self.index).column(leaf), self.largest_page)?;
        Ok(Box::new(OneChunk(Some(pages))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.footer.row_group(self.index)))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.footer
    }
}

struct OneChunk(Option<Box<dyn PageReader>>);

impl PageIterator for OneChunk {}

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}
