//! The pages of one flat column, stored plainly or with a dictionary.

use std::io;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, DictionaryArray, Int32Array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::DataType;
use bytes::{Buf, Bytes};
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::ChunkReader;

use super::dictionary::{Dictionary, Shared};
use super::hybrid::Hybrid;
use super::large::{LargePage, Stream};
use super::source::Pages;
use super::values::{Numbers, Strings, Values};
use super::{Sizes, cut_off, miscounted};
use crate::Outcome;

/// Values between nulls are moved a run at a time if the runs are this long on average.
const SHORTEST_COPIED_RUN: usize = 16;

/// One column of a row group.
pub(super) trait Column: Send {
    /// Passes over the next `rows` rows, which costs nothing until later ones are read.
    fn skip(&mut self, rows: usize);

    /// Takes its dictionary from `shared`, or leaves it there, if it is of numbers.
    fn share(&mut self, shared: &Shared);

    /// How many of the next `rows` rows, at least one, can be read within [`Sizes::text_bytes`].
    fn fitting(&mut self, rows: usize) -> Outcome<usize>;

    /// The next `rows` rows.
    fn read(&mut self, rows: usize) -> Outcome<ArrayRef>;
}

/// A reader of `chunk` as `data_type`, if it is of a kind that is decoded here. With `is_key`, text may come as a
/// dictionary array.
pub(super) fn open(
    file: &(impl ChunkReader + Clone + 'static),
    chunk: &ColumnChunkMetaData,
    data_type: &DataType,
    is_key: bool,
    sizes: Sizes,
) -> Outcome<Option<Box<dyn Column>>> {
    use DataType::*;
    if data_type.is_nested() || !has_usual_encodings(chunk) {
        return Ok(None);
    }
    let pages = Pages::open(file, chunk, sizes)?;
    let own = data_type.clone();
    Ok(Some(match (chunk.column_type(), data_type) {
        (Type::INT32, Int32 | UInt32 | Date32 | Time32(_)) | (Type::FLOAT, Float32) => {
            Flat::boxed(pages, Numbers(own, u32::from_le_bytes), false)
        }
        (Type::INT64, Int64 | UInt64 | Timestamp(..) | Time64(_) | Duration(_)) | (Type::DOUBLE, Float64) => {
            Flat::boxed(pages, Numbers(own, u64::from_le_bytes), false)
        }
        (Type::INT32, Decimal128(..)) => {
            Flat::boxed(pages, Numbers(own, |bytes| i128::from(i32::from_le_bytes(bytes))), false)
        }
        (Type::INT64, Decimal128(..)) => {
            Flat::boxed(pages, Numbers(own, |bytes| i128::from(i64::from_le_bytes(bytes))), false)
        }
        (Type::FIXED_LEN_BYTE_ARRAY, Decimal128(..)) if chunk.column_descr().type_length() == 16 => {
            Flat::boxed(pages, Numbers(own, i128::from_be_bytes), false)
        }
        (Type::BYTE_ARRAY, Utf8View) => Flat::boxed(pages, Strings::new(true), is_key),
        (Type::BYTE_ARRAY, BinaryView) => Flat::boxed(pages, Strings::new(false), false),
        _ => return Ok(None),
    }))
}

fn has_usual_encodings(chunk: &ColumnChunkMetaData) -> bool {
    let has = |wanted| chunk.encodings().any(|encoding| encoding == wanted);
    // Java's writer lists the old packing for levels that a column does not have.
    #[expect(deprecated)]
    let is_usual = |encoding| match encoding {
        Encoding::BIT_PACKED => chunk.column_descr().max_def_level() == 0 || has(Encoding::RLE),
        other => {
            [Encoding::PLAIN, Encoding::RLE, Encoding::PLAIN_DICTIONARY, Encoding::RLE_DICTIONARY].contains(&other)
        }
    };
    chunk.encodings().next().is_some() && chunk.encodings().all(is_usual)
}

/// What is left of a page's values.
enum Stored {
    Plain(Bytes),
    /// A large page, after the bytes of some values that were fetched ahead, and their number.
    Large(Stream, Bytes, usize),
    Codes(Hybrid),
}

struct Flat<V: Values> {
    pages: Pages,
    values: V,
    is_key: bool,
    /// The dictionary's page and its number of entries, until a page needs it.
    packed_dictionary: Option<(Bytes, usize)>,
    has_dictionary: bool,
    dictionary: Dictionary<V::Item>,
    shared: Shared,
    /// The dictionary as an array, if the column is a key.
    entries: Option<ArrayRef>,
    /// The rows to pass over before the next read.
    skipped: usize,
    rows_left: usize,
    levels: Hybrid,
    stored: Stored,
    /// The batch's codes that have not been looked up yet.
    codes: Vec<u32>,
}

impl<V: Values> Flat<V> {
    fn boxed(pages: Pages, values: V, is_key: bool) -> Box<dyn Column> {
        let (levels, stored, codes) = (Hybrid::default(), Stored::Plain(Bytes::new()), Vec::new());
        Box::new(Flat {
            pages,
            values,
            is_key,
            packed_dictionary: None,
            has_dictionary: false,
            dictionary: Dictionary::new(Vec::new().into()),
            shared: Shared::default(),
            entries: None,
            skipped: 0,
            rows_left: 0,
            levels,
            stored,
            codes,
        })
    }

    fn load_page(&mut self) -> Outcome<()> {
        if let Some(LargePage { rows, levels, values }) = self.pages.next_large()? {
            (self.rows_left, self.levels, self.stored) =
                (rows as usize, Hybrid::new(levels, 1)?, Stored::Large(values, Bytes::new(), 0));
            return Ok(());
        }
        let unlisted = || "a page has an encoding that the footer does not list".into();
        let split = |data: &mut Bytes, length: u32| match length as usize {
            length if length <= data.len() => Ok(data.split_to(length)),
            _ => Err(cut_off()),
        };
        let (rows, encoding, levels, mut data) = match self.pages.reader.get_next_page()?.ok_or_else(miscounted)? {
            Page::DictionaryPage { buf, num_values, .. } => {
                self.packed_dictionary = Some((buf, num_values as usize));
                let is_first = !std::mem::replace(&mut self.has_dictionary, true);
                return if is_first { Ok(()) } else { Err("a column has two dictionaries".into()) };
            }
            Page::DataPage { buf, num_values, encoding, .. } if !self.pages.nullable => {
                (num_values, encoding, Bytes::new(), self.pages.unpacked(buf)?)
            }
            Page::DataPage { buf, num_values, encoding, def_level_encoding: Encoding::RLE, .. } => {
                let mut buf = self.pages.unpacked(buf)?;
                let length = buf.try_get_u32_le().map_err(|_| cut_off())?;
                (num_values, encoding, split(&mut buf, length)?, buf)
            }
            Page::DataPage { .. } => return Err(unlisted()),
            Page::DataPageV2 {
                mut buf,
                num_values,
                encoding,
                rep_levels_byte_len,
                def_levels_byte_len,
                is_compressed,
                ..
            } => {
                split(&mut buf, rep_levels_byte_len)?;
                let levels = split(&mut buf, def_levels_byte_len)?;
                (num_values, encoding, levels, if is_compressed { self.pages.unpacked(buf)? } else { buf })
            }
        };
        (self.rows_left, self.levels) = (rows as usize, Hybrid::new(levels, 1)?);
        self.stored = match encoding {
            Encoding::PLAIN => Stored::Plain(data),
            Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY => {
                self.load_dictionary()?;
                // A page of nulls may have no bytes at all.
                let width = data.try_get_u8().unwrap_or(0);
                Stored::Codes(Hybrid::new(data, width)?)
            }
            _ => return Err(unlisted()),
        };
        Ok(())
    }

    /// How many of the next `rows` rows are in the page that has the first of them, which it loads.
    #[inline]
    fn in_next_page(&mut self, rows: usize) -> Outcome<usize> {
        while self.rows_left == 0 {
            self.load_page()?;
        }
        Ok(rows.min(self.rows_left))
    }

    fn load_dictionary(&mut self) -> Outcome<()> {
        let Some((page, count)) = self.packed_dictionary.take() else { return Ok(()) };
        // Entries are kept only once they are known to be sound.
        let entries = self.shared.get_or_init(|| {
            let mut entries = Vec::new();
            let read = self.pages.unpacked(page).and_then(|mut page| self.values.read(&mut page, count, &mut entries));
            read.map(|()| Buffer::from_vec(entries)).map_err(|cause| cause.to_string())
        });
        self.dictionary = Dictionary::new(entries.clone()?.into());
        self.values.keep();
        Ok(())
    }

    /// Passes over the rows that were skipped. Of their pages, only one that has later rows too is unpacked.
    fn catch_up(&mut self) -> Outcome<()> {
        let mut rows = std::mem::take(&mut self.skipped);
        if rows >= self.rows_left {
            rows -= std::mem::take(&mut self.rows_left);
        }
        while rows > 0 && self.rows_left == 0 {
            let page = self.pages.reader.peek_next_page()?.ok_or_else(miscounted)?;
            match page.num_levels.filter(|&page_rows| !page.is_dict && page_rows <= rows) {
                Some(page_rows) => rows -= self.pages.reader.skip_next_page().map(|()| page_rows)?,
                None => self.load_page()?,
            }
        }
        while rows > 0 {
            let step = self.fitting(rows.min(self.pages.batch_rows))?;
            self.read(step)?;
            rows -= step;
        }
        Ok(())
    }

    /// Reads which of the next `rows` rows have a value, and says how many do.
    fn read_levels(&mut self, rows: usize, valid: &mut BooleanBufferBuilder) -> Outcome<usize> {
        if self.pages.nullable {
            return self.levels.read_bits(rows, valid);
        }
        valid.append_n(rows, true);
        Ok(rows)
    }

    fn look_up(&mut self, items: &mut Vec<V::Item>) -> Outcome<()> {
        self.dictionary.look_up(&self.codes, items)?;
        self.codes.clear();
        Ok(())
    }

    fn coded_array(&mut self, nulls: Option<NullBuffer>) -> Outcome<ArrayRef> {
        self.dictionary.check(&self.codes)?;
        let entries = match &self.entries {
            Some(entries) => entries.clone(),
            None => self.entries.insert(self.values.array(self.dictionary.entries.to_vec(), None)?).clone(),
        };
        let codes = Buffer::from_vec(spread(std::mem::take(&mut self.codes), nulls.as_ref()));
        // SAFETY: every code that is not null was just checked to be an index of the dictionary.
        Ok(Arc::new(unsafe { DictionaryArray::new_unchecked(Int32Array::new(codes.into(), nulls), entries) }))
    }
}

impl<V: Values> Column for Flat<V> {
    fn skip(&mut self, rows: usize) {
        self.skipped += rows;
    }

    fn share(&mut self, shared: &Shared) {
        if V::ITEMS_STAND_ALONE {
            self.shared = shared.clone();
        }
    }

    fn fitting(&mut self, rows: usize) -> Outcome<usize> {
        let Some(enough) = self.pages.text_bytes else { return Ok(rows) };
        self.catch_up()?;
        // The next page may have far longer values.
        let rows = self.in_next_page(rows)?;
        let Stored::Large(page, ahead, fetched) = &mut self.stored else { return Ok(rows) };
        if *fetched == 0 {
            (*ahead, *fetched) = self.values.fetch(page, rows, enough)?;
        }
        Ok(if *fetched == 0 { rows } else { rows.min(*fetched) })
    }

    fn read(&mut self, rows: usize) -> Outcome<ArrayRef> {
        self.catch_up()?;
        let (mut items, mut valid) = (Vec::with_capacity(rows), BooleanBufferBuilder::new(rows));
        while valid.len() < rows {
            let taken = self.in_next_page(rows - valid.len())?;
            self.rows_left -= taken;
            let count = self.read_levels(taken, &mut valid)?;
            if !matches!(self.stored, Stored::Codes(_)) {
                self.look_up(&mut items)?;
            }
            match &mut self.stored {
                Stored::Plain(page) => self.values.read(page, count, &mut items)?,
                Stored::Large(page, ahead, fetched) => {
                    let (held, others) = (count.min(*fetched), count.saturating_sub(*fetched));
                    *fetched -= held;
                    self.values.read(ahead, held, &mut items)?;
                    self.values.read(&mut self.values.fetch(page, others, usize::MAX)?.0, others, &mut items)?;
                    if self.rows_left == 0 {
                        // A codec compares its own checksum at the end.
                        io::copy(page.get_mut().get_mut(), &mut io::sink())?;
                    }
                }
                Stored::Codes(codes) => codes.read(count, &mut self.codes)?,
            }
        }
        let nulls = (items.len() + self.codes.len() < rows).then(|| NullBuffer::new(valid.finish()));
        if self.is_key && items.is_empty() && !self.codes.is_empty() {
            return self.coded_array(nulls);
        }
        self.look_up(&mut items)?;
        self.values.array(spread(items, nulls.as_ref()), nulls)
    }
}

/// Moves each of `items` to the next row that is not null.
fn spread<T: Copy + Default>(items: Vec<T>, nulls: Option<&NullBuffer>) -> Vec<T> {
    let Some(nulls) = nulls else { return items };
    if nulls.null_count() > nulls.len() / SHORTEST_COPIED_RUN {
        let mut rows = vec![T::default(); nulls.len()];
        nulls.valid_indices().zip(items).for_each(|(row, item)| rows[row] = item);
        return rows;
    }
    let (mut rows, mut moved) = (Vec::with_capacity(nulls.len()), 0);
    for null in (!nulls.inner()).set_indices() {
        let run = &items[moved..][..null - rows.len()];
        rows.extend_from_slice(run);
        rows.push(T::default());
        moved += run.len();
    }
    rows.extend_from_slice(&items[moved..]);
    rows
}
