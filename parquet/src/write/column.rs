//! The pages of one flat column.

use std::io::Write;

use arrow::array::{Array, ArrayRef, BooleanArray, BooleanBufferBuilder, UInt32Array};
use arrow::compute::{filter, take};
use arrow::datatypes::DataType;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::values::{self, Dictionary, Values};
use super::{PAGE_BYTES, Purpose, put_varint, snappy};
use crate::Outcome;

const PAGE_ROWS: usize = 32 << 10;

pub(super) struct Column {
    stored: ColumnDescPtr,
    values: Box<dyn Values>,
    purpose: Purpose,
    /// Present until it outgrows its page; later values are then stored plainly.
    dictionary: Option<Dictionary>,
    /// Which rows of the open page have a value, and their codes.
    valid: BooleanBufferBuilder,
    codes: Vec<u32>,
    /// The plain values of the dictionary, or else of the open page.
    plain: Vec<u8>,
    pages: Vec<CompressedPage>,
    page_bytes: usize,
    rows: usize,
    nulls: usize,
}

impl Column {
    /// `None` if `data_type` is not flat.
    pub fn new(stored: ColumnDescPtr, data_type: &DataType, purpose: Purpose, is_coded: bool) -> Option<Column> {
        Some(Column {
            values: values::of(data_type, &stored)?,
            stored,
            purpose,
            dictionary: is_coded.then(Dictionary::default),
            valid: BooleanBufferBuilder::new(0),
            codes: Vec::new(),
            plain: Vec::new(),
            pages: Vec::new(),
            page_bytes: 0,
            rows: 0,
            nulls: 0,
        })
    }

    pub fn bytes(&self) -> usize {
        let dictionary = self.dictionary.as_ref().map_or(0, Dictionary::bytes);
        self.page_bytes + self.plain.len() + size_of_val(self.codes.as_slice()) + dictionary
    }

    pub fn write(&mut self, array: &ArrayRef) -> Outcome<()> {
        (self.rows, self.nulls) = (self.rows + array.len(), self.nulls + array.null_count());
        let mut values = array.clone();
        match array.nulls().filter(|nulls| nulls.null_count() > 0) {
            Some(nulls) => {
                self.valid.append_buffer(nulls.inner());
                values = filter(array, &BooleanArray::new(nulls.inner().clone(), None))?;
            }
            None => self.valid.append_n(array.len(), true),
        }
        if let Some(dictionary) = &mut self.dictionary {
            let firsts = self.values.code(&values, dictionary, &mut self.codes);
            values = take(&values, &UInt32Array::from(firsts), None)?;
        }
        self.values.write(&values, &mut self.plain);
        if self.purpose == Purpose::Output {
            self.values.observe(&values);
        }
        if self.plain.len() >= PAGE_BYTES {
            self.close_page()?;
            self.close_dictionary()?;
        } else if self.valid.len() >= PAGE_ROWS {
            self.close_page()?;
        }
        Ok(())
    }

    fn close_page(&mut self) -> Outcome<()> {
        let valid = self.valid.finish();
        if valid.is_empty() {
            return Ok(());
        }
        let mut page = Vec::new();
        if self.stored.max_def_level() > 0 {
            page.extend([0; 4]);
            if valid.count_set_bits() == valid.len() {
                put_varint(valid.len() << 1, &mut page);
                page.push(1);
            } else {
                put_varint(valid.values().len() << 1 | 1, &mut page);
                page.extend_from_slice(valid.values());
            }
            let length = page.len() as u32 - 4;
            page[..4].copy_from_slice(&length.to_le_bytes());
        }
        let encoding = match &self.dictionary {
            Some(dictionary) => {
                pack(&self.codes, dictionary.len(), &mut page);
                self.codes.clear();
                Encoding::RLE_DICTIONARY
            }
            None => {
                page.append(&mut self.plain);
                Encoding::PLAIN
            }
        };
        let (num_values, levels) = (valid.len() as u32, Encoding::RLE);
        let page = self.compressed(page, |buf| Page::DataPage {
            buf,
            num_values,
            encoding,
            def_level_encoding: levels,
            rep_level_encoding: levels,
            statistics: None,
        })?;
        self.pages.push(page);
        Ok(())
    }

    fn close_dictionary(&mut self) -> Outcome<()> {
        let Some(dictionary) = self.dictionary.take() else { return Ok(()) };
        let (num_values, encoding, plain) = (dictionary.len() as u32, Encoding::PLAIN, std::mem::take(&mut self.plain));
        let page =
            self.compressed(plain, |buf| Page::DictionaryPage { buf, num_values, encoding, is_sorted: false })?;
        self.pages.insert(0, page);
        Ok(())
    }

    fn compressed(&mut self, mut bytes: Vec<u8>, page: impl FnOnce(bytes::Bytes) -> Page) -> Outcome<CompressedPage> {
        let size = bytes.len();
        if i32::try_from(snap::raw::max_compress_len(size).max(size)).is_err() {
            return Err("a page would be over 2 GiB".into());
        }
        if self.purpose == Purpose::Output {
            bytes = snappy::compress(&bytes)?;
        }
        self.page_bytes += bytes.len();
        Ok(CompressedPage::new(page(bytes.into()), size))
    }

    pub fn finish<W: Write + Send>(mut self, file: &mut TrackedWrite<W>) -> Outcome<ColumnChunkMetaData> {
        self.close_page()?;
        self.close_dictionary()?;
        let start = file.bytes_written() as i64;
        let (mut data_start, mut size, mut encodings) = (start, 0, vec![Encoding::RLE]);
        for page in self.pages {
            let is_dictionary = page.compressed_page().is_dictionary_page();
            encodings.push(page.encoding());
            size += SerializedPageWriter::new(file).write_page(page)?.uncompressed_size as i64;
            if is_dictionary {
                data_start = file.bytes_written() as i64;
            }
        }
        let chunk = ColumnChunkMetaData::builder(self.stored.clone())
            .set_encodings(encodings)
            .set_num_values(self.rows as i64)
            .set_total_compressed_size(file.bytes_written() as i64 - start)
            .set_total_uncompressed_size(size)
            .set_data_page_offset(data_start)
            .set_dictionary_page_offset((data_start > start).then_some(start));
        Ok(match self.purpose {
            Purpose::Spill => chunk.build()?,
            Purpose::Output => {
                let statistics = self.values.statistics(self.stored.physical_type(), self.nulls as u64);
                chunk.set_compression(Compression::SNAPPY).set_statistics(statistics).build()?
            }
        })
    }
}

/// Appends the width that `count` different codes need, and then `codes` as one run. A run's header has its
/// length, and in its lowest bit whether it is packed.
fn pack(codes: &[u32], count: usize, out: &mut Vec<u8>) {
    let width = count.max(2).next_power_of_two().ilog2() as usize;
    out.push(width as u8);
    let Some(first) = codes.first() else { return };
    if codes.iter().all(|code| code == first) {
        put_varint(codes.len() << 1, out);
        return out.extend(&first.to_le_bytes()[..width.div_ceil(8)]);
    }
    let groups = codes.len().div_ceil(8);
    put_varint(groups << 1 | 1, out);
    let end = out.len() + groups * width;
    out.reserve(groups * width + 4);
    let (mut word, mut bits) = (0, 0);
    for &code in codes {
        (word, bits) = (word | u64::from(code) << bits, bits + width);
        if bits >= 32 {
            out.extend((word as u32).to_le_bytes());
            (word, bits) = (word >> 32, bits - 32);
        }
    }
    out.extend((word as u32).to_le_bytes());
    out.resize(end, 0);
}
