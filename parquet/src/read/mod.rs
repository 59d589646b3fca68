//! A row group as record batches.

mod dictionary;
mod flat;
mod header;
mod hybrid;
mod large;
mod pages;
mod snappy;
mod source;
mod values;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{Field, Schema};
use millrun_engine::{BoxError, Sieve};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader, RowSelection};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::file::reader::ChunkReader;

pub use self::dictionary::SharedDictionaries;
pub use self::large::held_bytes;
use crate::Outcome;

/// How much a [`RowGroupReader`] may hold.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The rows of a batch.
    pub batch_rows: usize,
    /// A page of more bytes than this is unpacked a piece at a time, if it has the plain values of a flat column.
    pub whole_page: usize,
    /// Any other page of more bytes than this is refused.
    pub largest_page: usize,
    /// A batch has fewer rows rather than much more plain text than this in one flat column.
    pub text_bytes: usize,
}

impl From<usize> for Sizes {
    /// Batches of this many rows, from pages of any size.
    fn from(batch_rows: usize) -> Sizes {
        Sizes { batch_rows, whole_page: usize::MAX, largest_page: usize::MAX, text_bytes: usize::MAX }
    }
}

/// Gives some rows of one row group, in batches whose columns may all be null.
pub struct RowGroupReader {
    /// Each column's name and, if it is flat, its decoder.
    columns: Vec<(String, Option<Box<dyn flat::Column>>)>,
    others: Option<ParquetRecordBatchReader>,
    /// What is left of the last batch of those.
    other_rows: Option<RecordBatch>,
    /// Tests of columns, by their place in a batch.
    sieves: Vec<(usize, Sieve)>,
    /// How many batches in a row have passed the sieves, and how many more will not be tested.
    streak: usize,
    untested: usize,
    /// The column that is decoded first.
    first_column: usize,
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
        sizes: impl Into<Sizes>,
    ) -> Outcome<RowGroupReader> {
        let sizes @ Sizes { batch_rows, largest_page, .. } = sizes.into();
        let (group, stored) = (footer.metadata().row_group(index), footer.parquet_schema());
        let (mut decoders, mut others, mut leaves) = (Vec::new(), Vec::new(), 0..stored.num_columns());
        for &(column, is_key) in columns {
            let field = footer.schema().field(column);
            let leaf = leaves.find(|&leaf| stored.get_column_root_idx(leaf) == column);
            let open = |leaf| flat::open(&file, group.column(leaf), field.data_type(), is_key, sizes);
            let mut flat = leaf.map(open).transpose()?.flatten();
            match &mut flat {
                Some(flat) => flat.skip(rows.start),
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
            let pages = pages::Group { file: &file, footer: footer.metadata(), index, largest_page };
            ParquetRecordBatchReader::try_new_with_row_groups(&levels, &pages, batch_rows, selection)
        });
        let (others, rows_left) = (others.transpose()?, rows.len());
        Ok(RowGroupReader {
            columns: decoders,
            others,
            other_rows: None,
            sieves: Vec::new(),
            streak: 0,
            untested: 0,
            first_column: 0,
            rows_left,
            batch_rows,
        })
    }

    /// Tests these columns first, each given by its place in a batch. If no row of a batch passes all the tests, the
    /// other columns may be left undecoded, and then the batch has its number of rows but no columns.
    pub fn sifting(self, sieves: Vec<(usize, Sieve)>) -> RowGroupReader {
        RowGroupReader { sieves, ..self }
    }

    /// Makes it `part` of `parts` readers that share `dictionaries`. Each starts at a column of its own, so that none
    /// waits for another.
    pub fn sharing(mut self, dictionaries: &SharedDictionaries, part: usize, parts: usize) -> RowGroupReader {
        for ((_, flat), shared) in self.columns.iter_mut().zip(&dictionaries.0) {
            flat.iter_mut().for_each(|flat| flat.share(shared));
        }
        RowGroupReader { first_column: self.columns.len() * (part % parts) / parts, ..self }
    }

    /// Settles how many rows the next batch has, and gives those of the columns that are not flat.
    fn start_batch(&mut self) -> Outcome<(usize, Option<RecordBatch>)> {
        let mut rows = self.rows_left.min(self.batch_rows);
        let others = match self.other_rows.take() {
            Some(rest) => {
                rows = rest.num_rows();
                Some(rest)
            }
            None => self.others.as_mut().and_then(Iterator::next).transpose()?.filter(|batch| batch.num_rows() == rows),
        };
        for flat in self.columns.iter_mut().filter_map(|(_, flat)| flat.as_mut()) {
            rows = flat.fitting(rows)?;
        }
        self.rows_left -= rows;
        Ok(match others {
            Some(batch) if batch.num_rows() > rows => {
                self.other_rows = Some(batch.slice(rows, batch.num_rows() - rows));
                (rows, Some(batch.slice(0, rows)))
            }
            whole => (rows, whole),
        })
    }

    fn read(&mut self) -> Outcome<RecordBatch> {
        let (rows, others) = self.start_batch()?;
        let mut others = others.iter().flat_map(RecordBatch::columns).cloned();
        let other = |(_, flat): &(_, Option<_>)| if flat.is_none() { others.next() } else { None };
        let mut decoded: Vec<Option<ArrayRef>> = self.columns.iter().map(other).collect();
        let is_wanted = self.sift(rows, &mut decoded)?;
        for ((_, flat), array) in
            self.columns.iter_mut().zip(&mut decoded).skip(self.first_column).filter(|_| is_wanted)
        {
            decode(flat, rows, array)?;
        }
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for ((name, flat), mut array) in self.columns.iter_mut().zip(decoded) {
            if is_wanted {
                let array = decode(flat, rows, &mut array)?;
                fields.push(Field::new(&*name, array.data_type().clone(), true));
                arrays.push(array.clone());
            } else if let (Some(flat), None) = (flat, array) {
                flat.skip(rows);
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
    }

    /// Whether any of the next `rows` rows may be wanted.
    fn sift(&mut self, rows: usize, decoded: &mut [Option<ArrayRef>]) -> Outcome<bool> {
        if self.sieves.is_empty() || self.untested > 0 {
            self.untested = self.untested.saturating_sub(1);
            return Ok(true);
        }
        let mut passing = BooleanBuffer::new_set(rows);
        for (place, Sieve(test)) in &self.sieves {
            let Some(own) = test(decode(&mut self.columns[*place].1, rows, &mut decoded[*place])?) else { continue };
            passing = &passing & &own;
            if passing.set_indices().next().is_none() {
                self.streak = 0;
                return Ok(false);
            }
        }
        // The filter tests these rows again, so a sieve that stops nothing is used ever more rarely.
        (self.untested, self.streak) = (self.streak, self.streak + 1);
        Ok(true)
    }
}

/// The next `rows` rows of a column, which are read into `array` unless it has them.
fn decode<'a>(
    flat: &mut Option<Box<dyn flat::Column>>,
    rows: usize,
    array: &'a mut Option<ArrayRef>,
) -> Outcome<&'a ArrayRef> {
    match array {
        Some(array) => Ok(array),
        None => Ok(array.insert(flat.as_mut().ok_or_else(miscounted)?.read(rows)?)),
    }
}

impl Iterator for RowGroupReader {
    type Item = Outcome<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        // After an error, the columns are out of step.
        (self.rows_left.min(self.batch_rows) > 0).then(|| self.read().inspect_err(|_| self.rows_left = 0))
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
