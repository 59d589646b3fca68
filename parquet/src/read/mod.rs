//! A row group as record batches.

mod flat;
mod hybrid;
mod pages;
mod snappy;
mod values;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};
use millrun_engine::BoxError;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader, RowSelection};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::file::reader::ChunkReader;

use crate::Outcome;

/// Gives some rows of one row group, in batches whose columns may all be null.
pub struct RowGroupReader {
    /// Each column's name and, if it is flat, its decoder.
    columns: Vec<(String, Option<Box<dyn flat::Column>>)>,
    others: Option<ParquetRecordBatchReader>,
    rows_left: usize,
    batch_rows: usize,
}

impl RowGroupReader {
    /// Reads these `rows` of the row group at `index`. `columns` has indexes, ascending, and whether each column may
    /// come as a dictionary if it is text.
    pub fn new(
        file: impl ChunkReader + Clone + 'static,
        footer: &ArrowReaderMetadata,
        (index, rows): (usize, Range<usize>),
        columns: &[(usize, bool)],
        batch_rows: usize,
    ) -> Outcome<RowGroupReader> {
        let (group, stored) = (footer.metadata().row_group(index), footer.parquet_schema());
        let (mut decoders, mut others, mut leaves) = (Vec::new(), Vec::new(), 0..stored.num_columns());
        for &(column, is_key) in columns {
            let field = footer.schema().field(column);
            let leaf = leaves.find(|&leaf| stored.get_column_root_idx(leaf) == column);
            let open = |leaf| flat::open(&file, group.column(leaf), field.data_type(), is_key);
            let mut flat = leaf.map(open).transpose()?.flatten();
            match &mut flat {
                Some(flat) => flat.skip(rows.start)?,
                None => others.push(column),
            }
            decoders.push((field.name().clone(), flat));
        }
        let others = (!others.is_empty()).then(|| {
            let mask = ProjectionMask::roots(stored, others);
            let levels = parquet_to_arrow_field_levels(stored, mask, Some(footer.schema().fields()))?;
            let is_part = rows.len() as i64 != group.num_rows();
            let selection =
                is_part.then(|| RowSelection::from_consecutive_ranges([rows.clone()].into_iter(), rows.end));
            let pages = pages::Group { file: &file, footer: footer.metadata(), index };
            ParquetRecordBatchReader::try_new_with_row_groups(&levels, &pages, batch_rows, selection)
        });
        Ok(RowGroupReader { columns: decoders, others: others.transpose()?, rows_left: rows.len(), batch_rows })
    }

    fn read(&mut self, rows: usize) -> Outcome<RecordBatch> {
        let others = self.others.as_mut().and_then(Iterator::next).transpose()?;
        let mut others = others.iter().filter(|batch| batch.num_rows() == rows).flat_map(RecordBatch::columns).cloned();
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for (name, flat) in &mut self.columns {
            let array = match flat {
                Some(flat) => flat.read(rows)?,
                None => others.next().ok_or_else(miscounted)?,
            };
            fields.push(Field::new(&*name, array.data_type().clone(), true));
            arrays.push(array);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
    }
}

impl Iterator for RowGroupReader {
    type Item = Outcome<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let rows = self.rows_left.min(self.batch_rows);
        self.rows_left -= rows;
        // After an error, the columns are out of step.
        (rows > 0).then(|| self.read(rows).inspect_err(|_| self.rows_left = 0))
    }
}

/// The number of up to five bytes at the front of `data`, and the rest.
fn varint(data: &[u8]) -> Option<(u64, &[u8])> {
    let (bytes, rest) = data.split_at(1 + data.iter().take(5).position(|&byte| byte < 0x80)?);
    Some((bytes.iter().rfold(0, |high, &byte| high << 7 | u64::from(byte & 0x7f)), rest))
}

fn miscounted() -> BoxError {
    "a row group's columns do not hold the rows that it claims".into()
}

fn cut_off() -> BoxError {
    "a page ends before its values do".into()
}
