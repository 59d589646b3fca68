//! What is done to rows once they are in order: finding equal keys, dropping repeats, and stopping at a limit.

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, make_comparator};
use arrow::compute::{SortOptions, filter_record_batch, partition};
use millrun_engine::Result;

use crate::keys::canonical;

/// Finds where the key changes, across a series of sorted batches.
#[derive(Clone, Debug)]
pub struct KeyChanges {
    columns: Vec<usize>,
    last: Option<Vec<ArrayRef>>,
}

impl KeyChanges {
    /// Watches the key in `columns`.
    pub fn new(columns: impl IntoIterator<Item = usize>) -> KeyChanges {
        KeyChanges { columns: columns.into_iter().collect(), last: None }
    }

    /// The rows of `batch` whose key differs from the row's before.
    pub fn starts(&mut self, batch: &RecordBatch) -> Result<Vec<usize>> {
        let Some(last_row) = batch.num_rows().checked_sub(1) else { return Ok(Vec::new()) };
        let keys: Vec<ArrayRef> =
            self.columns.iter().map(|&key| canonical(batch.column(key))).collect::<Result<_>>()?;
        let mut starts = vec![0];
        if !keys.is_empty() {
            starts = partition(&keys)?.ranges().iter().map(|range| range.start).collect();
        }
        if let Some(last) = self.last.replace(keys.iter().map(|key| key.slice(last_row, 1)).collect()) {
            let mut continues = true;
            for (last, key) in last.iter().zip(&keys) {
                continues &= make_comparator(last, key, SortOptions::default())?(0, 0).is_eq();
            }
            starts.drain(..usize::from(continues));
        }
        Ok(starts)
    }
}

/// Keeps the first row of each key, up to a limit, across a series of sorted batches.
#[derive(Clone, Debug)]
pub struct Trim {
    unique: Option<KeyChanges>,
    room: usize,
}

impl Trim {
    /// Keeps one row for each key in the `unique` columns, if any are given, and `limit` rows in all.
    pub fn new(unique: Option<Vec<usize>>, limit: Option<usize>) -> Trim {
        Trim { unique: unique.map(KeyChanges::new), room: limit.unwrap_or(usize::MAX) }
    }

    pub(super) fn room(&self) -> usize {
        if self.unique.is_some() { usize::MAX } else { self.room }
    }

    /// How many more rows the limit allows.
    pub(crate) fn rows_left(&mut self) -> &mut usize {
        &mut self.room
    }

    /// Whether the limit has been reached.
    pub fn is_full(&self) -> bool {
        self.room == 0
    }

    /// The rows of the next batch that are kept.
    pub fn apply(&mut self, mut batch: RecordBatch) -> Result<RecordBatch> {
        if let Some(changes) = &mut self.unique {
            let mut firsts = BooleanBufferBuilder::new(batch.num_rows());
            firsts.advance(batch.num_rows());
            changes.starts(&batch)?.into_iter().for_each(|row| firsts.set_bit(row, true));
            batch = filter_record_batch(&batch, &BooleanArray::from(firsts.finish()))?;
        }
        let rows = batch.num_rows().min(self.room);
        self.room -= rows;
        Ok(batch.slice(0, rows))
    }
}
