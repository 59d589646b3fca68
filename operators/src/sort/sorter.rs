//! Turns batches into sorted runs, which stay in memory while they fit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use millrun_engine::{Context, Result, Share, batch_bytes};

use super::entries::{BYTES_PER_ROW, Entry};
use super::keys::{Cutoff, KeyEncoder, Keyed};
use super::merge::{Cursor, Run, Slicer};
use super::sorted::Sorted;
use super::{SortPlan, Trim};
use crate::BATCH_ROWS;
use crate::batch::{conform, data_bytes, rows_within, widest};
use crate::spill::{Block, Spiller};

/// Larger runs would sort more slowly, for little gain in the merge.
const MAX_RUN_BYTES: usize = 64 << 20;
/// The first runs are small enough to sort in cache, and later ones grow with the input, so that they stay few.
/// Once they spill they are as large as they can be, which leaves the fewest to merge.
const FIRST_RUN_BYTES: usize = 8 << 20;
const RUNS_PER_DOUBLING: usize = 16;
/// With a limit, early runs set a cut-off that spares the sorting of most later rows.
const MIN_LIMITED_RUN_BYTES: usize = 2 << 20;
/// Each block has a Parquet footer, whose cost grows with the columns.
const BLOCK_BYTES_PER_COLUMN: usize = 48 << 10;
const MIN_BLOCK_BYTES: usize = 160 << 10;
/// Below this, footers cost more than a further pass of the merge does.
const TINY_BYTES_PER_COLUMN: usize = 2 << 10;
const TINY_BLOCK_BYTES: usize = 16 << 10;
const BYTES_PER_ARRAY: usize = 256;

/// The writing half of the external sort.
pub struct Sorter {
    plan: SortPlan,
    encoder: Arc<KeyEncoder>,
    share: Share,
    context: Context,
    spiller: Spiller,
    buffer: Vec<Arc<Keyed>>,
    /// The buffered rows, by part.
    entries: Vec<Vec<Entry>>,
    /// Kept from run to run, as the entries of a sole part are: made anew, such large blocks leave holes in the heap.
    scratch: Vec<Entry>,
    /// What the buffer holds in all, and what its rows and keys would take once copied.
    buffer_bytes: usize,
    payload_bytes: usize,
    buffer_rows: usize,
    sealed_bytes: usize,
    kept_bytes: usize,
    has_spilled: bool,
    runs: BTreeMap<usize, Vec<Run>>,
    /// No row past this key can be within the limit.
    cutoff: Option<Arc<Cutoff>>,
}

impl Sorter {
    /// An empty sorter.
    pub fn new(plan: SortPlan, share: Share, context: &Context) -> Result<Sorter> {
        Ok(Sorter {
            encoder: KeyEncoder::new(&plan.schema, &plan.keys)?,
            entries: vec![Vec::new(); plan.parts],
            plan,
            share,
            context: context.clone(),
            spiller: Spiller::new(context),
            buffer: Vec::new(),
            scratch: Vec::new(),
            buffer_bytes: 0,
            payload_bytes: 0,
            buffer_rows: 0,
            sealed_bytes: 0,
            kept_bytes: 0,
            has_spilled: false,
            runs: BTreeMap::new(),
            cutoff: None,
        })
    }

    /// Takes rows. If the plan has several parts, a last column gives each row's.
    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        let columns = Vec::from_iter(0..self.plan.schema.fields().len());
        let parts = (self.plan.parts > 1).then(|| batch.column(columns.len()).as_primitive::<UInt32Type>().clone());
        let rows = batch.project(&columns)?;
        let schema = widest(&self.plan.schema, rows.schema_ref());
        if schema != self.plan.schema {
            self.widen(SortPlan { schema, ..self.plan.clone() })?;
        }
        self.add(&rows, |row| parts.as_ref().map_or(0, |parts| parts.value(row) as usize))
    }

    /// Sorts all rows so far again, since their keys change with their types.
    fn widen(&mut self, plan: SortPlan) -> Result<()> {
        let mut narrow = std::mem::replace(self, Sorter::new(plan, self.share.clone(), &self.context)?);
        for (part, runs) in narrow.take_runs(1)? {
            let mut cursor = Cursor::new(narrow.slicer(runs)?, narrow.plan.schema.fields().len());
            while let Some(batch) = cursor.next_batch()? {
                self.add(&batch, |_| part)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, batch: &RecordBatch, part_of: impl Fn(usize) -> usize) -> Result<()> {
        let mut batch = conform(batch, &self.plan.schema)?;
        if let Some(cutoff) = &self.cutoff {
            batch = cutoff.sift(batch)?;
        }
        let keyed = self.encoder.encode(batch.clone())?;
        let wanted = |&row: &usize| self.cutoff.as_ref().is_none_or(|cutoff| *keyed.key(row) <= *cutoff.key);
        let mut any = false;
        for row in (0..batch.num_rows()).filter(wanted) {
            self.entries[part_of(row)].push(Entry::new(self.buffer.len(), row));
            any = true;
        }
        if !any {
            return Ok(());
        }
        let overhead = batch.num_rows() * BYTES_PER_ROW + batch.num_columns() * BYTES_PER_ARRAY;
        self.buffer_bytes += batch_bytes(&keyed.batch) + keyed.key_bytes() + overhead;
        self.payload_bytes += data_bytes(&keyed.batch) + keyed.key_bytes();
        self.buffer_rows += batch.num_rows();
        self.buffer.push(Arc::new(keyed));
        let has_enough = |limit: usize| match self.cutoff {
            Some(_) if limit <= BATCH_ROWS => self.buffer_rows > surplus(limit),
            _ => self.buffer_rows / 2 >= limit && self.buffer_bytes >= MIN_LIMITED_RUN_BYTES,
        };
        if self.buffer_bytes.max(self.payload_bytes) >= self.run_bytes() || self.plan.limit.is_some_and(has_enough) {
            // Runs that stay in memory must leave room for the largest that may follow.
            self.seal(self.largest_run_bytes())?;
        }
        Ok(())
    }

    fn run_bytes(&self) -> usize {
        let grown = if self.has_spilled { usize::MAX } else { self.sealed_bytes / RUNS_PER_DOUBLING };
        grown.max(FIRST_RUN_BYTES).min(self.largest_run_bytes())
    }

    fn largest_run_bytes(&self) -> usize {
        (self.share.bytes() / 4 * 3).min(MAX_RUN_BYTES)
    }

    fn block_bytes(&self) -> usize {
        let (columns, share) = (self.plan.schema.fields().len(), self.share.bytes());
        let least = (columns * TINY_BYTES_PER_COLUMN).max(TINY_BLOCK_BYTES).min(share / 8);
        (columns * BLOCK_BYTES_PER_COLUMN).max(MIN_BLOCK_BYTES).min(share / 64).max(least)
    }

    /// Makes runs of the buffer. They stay in memory if that leaves `spare` bytes, and none has spilled yet.
    fn seal(&mut self, spare: usize) -> Result<()> {
        let (bytes, rows) = (std::mem::take(&mut self.payload_bytes), std::mem::take(&mut self.buffer_rows));
        self.sealed_bytes += bytes;
        let row_bytes = bytes.div_ceil(rows.max(1));
        let copied = row_bytes * rows.min(self.plan.limit.unwrap_or(rows));
        let needed = self.kept_bytes + copied + std::mem::take(&mut self.buffer_bytes).max(spare);
        self.has_spilled |= needed > self.share.bytes();
        let keep = !self.has_spilled;
        let mut sorted = Sorted::new(self.plan.schema.clone(), std::mem::take(&mut self.buffer));
        for part in 0..self.plan.parts {
            if !self.entries[part].is_empty() {
                sorted.sort(std::mem::take(&mut self.entries[part]), &mut self.scratch);
                let mut run = Run::default();
                self.write(&mut sorted, &mut run, &mut self.plan.trim(), row_bytes, keep)?;
                self.kept_bytes += if keep { run.bytes } else { 0 };
                self.runs.entry(part).or_default().push(run);
            }
        }
        if let [entries] = &mut self.entries[..] {
            *entries = sorted.take_room();
        }
        let held = |runs: &Vec<Run>| runs.iter().map(|run| run.rows).sum::<usize>();
        if self.plan.limit.is_some_and(|limit| self.runs.get(&0).map_or(0, held).saturating_sub(limit) > surplus(limit))
        {
            let runs = self.runs.remove(&0).unwrap_or_default();
            let run = self.merge(runs, keep)?;
            self.kept_bytes = if keep { run.bytes } else { 0 };
            self.runs.insert(0, vec![run]);
        }
        Ok(())
    }

    fn write(
        &mut self,
        sorted: &mut Sorted,
        run: &mut Run,
        trim: &mut Trim,
        row_bytes: usize,
        keep: bool,
    ) -> Result<()> {
        let block_rows = rows_within(self.block_bytes(), 1, row_bytes);
        while !trim.is_full() {
            let block_rows = if run.blocks.is_empty() { staggered(block_rows) } else { block_rows };
            let Some((first_key, batch)) = sorted.next(block_rows.min(trim.room()))? else { break };
            let batch = trim.apply(batch)?;
            let rows = batch.num_rows();
            if rows == 0 {
                continue;
            }
            if trim.is_full() {
                let last = Cutoff::new(&self.encoder.encode(batch.slice(rows - 1, 1))?, &self.plan.keys)?;
                let last = Arc::new(last);
                self.plan.cutoff.offer(&last);
                self.cutoff = self.cutoff.take().into_iter().chain([last]).min_by(|a, b| a.key.cmp(&b.key));
            }
            let bytes = (rows * row_bytes).max(data_bytes(&batch));
            run.rows += rows;
            run.bytes += bytes;
            run.largest_block = run.largest_block.max(bytes + batch.num_columns() * BYTES_PER_ARRAY);
            run.blocks.push_back(if keep {
                Block::kept(first_key, batch)
            } else {
                self.spiller.write(first_key, &batch)?
            });
        }
        Ok(())
    }

    fn slicer(&self, runs: Vec<Run>) -> Result<Slicer> {
        self.plan.slicer(runs, &self.share, false)
    }

    fn merge(&mut self, runs: Vec<Run>, keep: bool) -> Result<Run> {
        let row_bytes =
            runs.iter().map(|run| run.bytes).sum::<usize>() / runs.iter().map(|run| run.rows).sum::<usize>();
        let (mut slicer, mut run, mut trim) = (self.slicer(runs)?, Run::default(), self.plan.trim());
        while let Some(range) = slicer.next()?.filter(|_| !trim.is_full()) {
            let mut merged = range.sort(self.plan.schema.fields().len())?;
            self.write(&mut merged.sorted, &mut run, &mut trim, row_bytes, keep)?;
        }
        Ok(run)
    }

    /// Takes all rows so far, as the runs of each part. A merge holds a block of every run, so runs are merged here,
    /// in as many passes as it takes, until those of `sorters` such sorters fit in one share together.
    pub(super) fn take_runs(&mut self, sorters: usize) -> Result<BTreeMap<usize, Vec<Run>>> {
        self.seal(0)?;
        (self.entries[0], self.scratch) = Default::default();
        self.spiller.start_new_file();
        let memory = self.share.bytes() / 4 * 3;
        let mut parts = std::mem::take(&mut self.runs);
        for runs in parts.values_mut() {
            loop {
                let excess = runs.iter().map(|run| run.largest_block).sum::<usize>().saturating_sub(memory / sorters);
                if excess == 0 || runs.len() < 2 {
                    break;
                }
                runs.sort_by_key(|run| std::cmp::Reverse(run.bytes));
                let (mut smallest, mut held) = (Vec::new(), 0);
                let enough = (excess + 2 * self.block_bytes()).min(memory);
                while let Some(run) = runs.pop_if(|_| smallest.len() < 2 || held < enough) {
                    held += run.largest_block;
                    smallest.push(run);
                }
                runs.push(self.merge(smallest, false)?);
            }
        }
        self.spiller.start_new_file();
        (self.kept_bytes, self.cutoff) = (0, None);
        if std::mem::take(&mut self.has_spilled) {
            self.context.note_freed_memory();
        }
        Ok(parts)
    }

    /// Takes all rows so far, in order: a cursor for each part that has any. Each row is there once, but it is left to
    /// the reader to apply [`SortPlan::trim`] to the whole.
    pub fn take_cursors(&mut self) -> Result<Vec<(usize, Cursor)>> {
        let parts = self.take_runs(1)?.into_iter();
        parts.map(|(part, runs)| Ok((part, Cursor::new(self.slicer(runs)?, self.plan.shown)))).collect()
    }

    /// As [`Sorter::take_cursors`], for a plan with one part.
    pub fn take_cursor(&mut self) -> Result<Cursor> {
        let runs = self.take_runs(1)?.remove(&0).unwrap_or_default();
        Ok(Cursor::new(self.slicer(runs)?, self.plan.shown))
    }
}

/// How many rows may gather beyond a `limit` before they are merged, which tightens the cut-off.
fn surplus(limit: usize) -> usize {
    if limit <= BATCH_ROWS { limit / 4 } else { limit }
}

/// The size of a run's first block, from 1 to `rows`, spread evenly over all runs. Blocks of runs with like keys would
/// otherwise end together, and one range of the merge would then take a whole block of every run.
fn staggered(rows: usize) -> usize {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    static FRACTION: AtomicU32 = AtomicU32::new(u32::MAX);
    1 + ((u64::from(FRACTION.fetch_add(GOLDEN_RATIO, Relaxed)) * rows as u64) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, UInt64Array};
    use millrun_engine::Settings;

    use super::*;
    use crate::sort::ASCENDING;

    #[test]
    fn kept_runs_leave_room_for_the_largest_that_follows() {
        let numbers: ArrayRef = Arc::new(UInt64Array::from_iter_values(0..8192));
        let (batch, share) = (RecordBatch::try_from_iter([("n", numbers)]).unwrap(), Share::fixed(16 << 20));
        let (plan, context) = (SortPlan::new(batch.schema(), vec![(0, ASCENDING)]), Context::new(&Settings::default()));
        let mut sorter = Sorter::new(plan, share.clone(), &context.unwrap()).unwrap();
        for _ in 0..80 {
            sorter.push(batch.clone()).unwrap();
            assert!(sorter.kept_bytes + sorter.buffer_bytes <= share.bytes());
        }
        assert!(sorter.has_spilled && sorter.kept_bytes > 0);
    }
}
