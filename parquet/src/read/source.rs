//! Where a flat column's pages come from: whole, from the `parquet` crate, or a piece at a time.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parquet::basic::{Compression, Type};
use parquet::column::page::PageReader;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::ChunkReader;

use super::large::{self, LargePage};
use super::{Sizes, miscounted, pages, snappy};
use crate::Outcome;

pub(super) struct Pages {
    pub reader: Box<dyn PageReader>,
    pub nullable: bool,
    pub batch_rows: usize,
    /// [`Sizes::text_bytes`], if the column is text and has more than that.
    pub text_bytes: Option<usize>,
    /// Whether the reader leaves the pages as they are stored, in Snappy.
    is_snappy: bool,
    /// Opens the page that the reader has peeked at, if that is large. A small column has none.
    open_large: Option<Box<dyn Fn() -> Outcome<Option<LargePage>> + Send>>,
}

impl Pages {
    pub fn open(
        file: &(impl ChunkReader + Clone + 'static),
        chunk: &ColumnChunkMetaData,
        sizes: Sizes,
    ) -> Outcome<Pages> {
        let is_snappy = chunk.compression() == Compression::SNAPPY;
        let stored = is_snappy.then(|| chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build());
        let (reader, offset) = pages::open(file, stored.transpose()?.as_ref().unwrap_or(chunk), usize::MAX)?;
        let open_large = (chunk.uncompressed_size() as usize > sizes.whole_page).then(|| {
            let (file, chunk) = (file.clone(), chunk.clone());
            Box::new(move || large::open(&file, &chunk, offset.load(Relaxed), sizes)) as _
        });
        Ok(Pages {
            reader,
            nullable: chunk.column_descr().max_def_level() > 0,
            batch_rows: sizes.batch_rows.max(1),
            text_bytes: Some(sizes.text_bytes)
                .filter(|&most| chunk.column_type() == Type::BYTE_ARRAY && chunk.uncompressed_size() as usize > most),
            is_snappy,
            open_large,
        })
    }

    /// Takes the next page, if it is too large to hold.
    pub fn next_large(&mut self) -> Outcome<Option<LargePage>> {
        let Some(open) = &self.open_large else { return Ok(None) };
        self.reader.peek_next_page()?.ok_or_else(miscounted)?;
        let page = open()?;
        if page.is_some() {
            self.reader.skip_next_page()?;
        }
        Ok(page)
    }

    pub fn unpacked(&self, data: Bytes) -> Outcome<Bytes> {
        // A page of nulls may have no bytes at all.
        if !self.is_snappy || data.is_empty() {
            return Ok(data);
        }
        Ok(snappy::decompress(&data).ok_or_else(snappy::invalid)?.into())
    }
}
