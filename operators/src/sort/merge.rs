//! Merges sorted runs, one range of keys at a time.
//!
//! The first keys of the runs' blocks cut the key space into ranges that fit the cache. Cutting is cheap and serial;
//! loading and sorting a range is the work, and any lane can do it. A block that straddles ranges is loaded once.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use millrun_engine::Result;
use parking_lot::Mutex;

use super::ahead::Ahead;
use super::entries::{BYTES_PER_ROW, Entry};
use super::keys::{KeyEncoder, Keyed, SortKey};
use super::sorted::Sorted;
use crate::batch::rows_within;
use crate::spill::Block;

/// A range takes about this much from each run, so that finding its ends there costs little.
const BYTES_PER_RUN: usize = 32 << 10;
const MIN_RANGE_BYTES: usize = 1 << 20;
const OUTPUT_BYTES: usize = 512 << 10;

/// Sorted rows, in blocks that are labelled with their first key.
#[derive(Clone, Default)]
pub struct Run {
    pub(super) blocks: VecDeque<Block>,
    pub(super) rows: usize,
    /// Its size when loaded, keys included.
    pub(super) bytes: usize,
    pub(super) largest_block: usize,
}

/// A place in the merged order. Equal keys go by their run, so that even one key can be cut into ranges.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Fence {
    key: Box<[u8]>,
    run: usize,
}

impl Fence {
    fn rows_before(&self, block: &Keyed, run: usize) -> usize {
        block.partition_point(|key| if run <= self.run { *key <= *self.key } else { *key < *self.key })
    }
}

struct Shared {
    block: Block,
    run: usize,
    loaded: Mutex<Option<Arc<Keyed>>>,
}

impl Shared {
    fn load(&self, encoder: &KeyEncoder) -> Result<Arc<Keyed>> {
        match &mut *self.loaded.lock() {
            Some(keyed) => Ok(keyed.clone()),
            none => Ok(none.insert(Arc::new(encoder.encode(self.block.load()?)?)).clone()),
        }
    }
}

/// Cuts runs into ranges.
#[derive(Clone)]
pub(super) struct Slicer {
    schema: SchemaRef,
    encoder: Arc<KeyEncoder>,
    runs: Vec<Run>,
    /// The start of each run's next block.
    starts: BinaryHeap<Reverse<Fence>>,
    /// Each run's latest block, which may reach into later ranges.
    open: Vec<Option<Arc<Shared>>>,
    lower: Option<Fence>,
    range_bytes: usize,
    batch_rows: usize,
}

impl Slicer {
    /// Ranges take `memory` at most; with `large`, they take all of it.
    pub fn new(schema: SchemaRef, keys: &[SortKey], runs: Vec<Run>, memory: usize, large: bool) -> Result<Slicer> {
        let (rows, bytes) = runs.iter().fold((0, 0), |(rows, bytes), run| (rows + run.rows, bytes + run.bytes));
        let row_bytes = bytes / rows.max(1) + 1;
        let memory = (memory * row_bytes / (row_bytes + BYTES_PER_ROW)).max(1);
        let range_bytes = if large { memory } else { (runs.len() * BYTES_PER_RUN).max(MIN_RANGE_BYTES).min(memory) };
        let batch_rows = rows_within(OUTPUT_BYTES, rows, bytes);
        let (encoder, open) = (KeyEncoder::new(&schema, keys)?, vec![None; runs.len()]);
        let mut slicer =
            Slicer { schema, encoder, runs, starts: BinaryHeap::new(), open, lower: None, range_bytes, batch_rows };
        (0..slicer.runs.len()).try_for_each(|run| slicer.note_start(run))?;
        Ok(slicer)
    }

    fn note_start(&mut self, run: usize) -> Result<()> {
        self.runs[run].blocks.get(1).inspect(|block| block.prefetch());
        if let Some(block) = self.runs[run].blocks.front() {
            self.starts.push(Reverse(Fence { key: block.label()?, run }));
        }
        Ok(())
    }

    pub fn next(&mut self) -> Result<Option<KeyRange>> {
        if self.starts.is_empty() {
            return Ok(None);
        }
        let mut blocks: Vec<Arc<Shared>> = self.open.iter().flatten().cloned().collect();
        let carried = blocks.len();
        let mut bytes = 0;
        while bytes < self.range_bytes {
            let Some(Reverse(Fence { run, .. })) = self.starts.pop() else { break };
            let Some(block) = self.runs[run].blocks.pop_front() else { break };
            bytes += self.runs[run].largest_block;
            blocks.push(self.open[run].insert(Arc::new(Shared { block, run, loaded: Mutex::new(None) })).clone());
            self.note_start(run)?;
        }
        let upper = self.starts.peek().map(|Reverse(fence)| fence.clone());
        let lower = std::mem::replace(&mut self.lower, upper.clone());
        let (schema, encoder, batch_rows) = (self.schema.clone(), self.encoder.clone(), self.batch_rows);
        Ok(Some(KeyRange { schema, encoder, blocks, carried, lower, upper, batch_rows }))
    }
}

/// The rows between two fences, not yet loaded.
pub(super) struct KeyRange {
    schema: SchemaRef,
    encoder: Arc<KeyEncoder>,
    blocks: Vec<Arc<Shared>>,
    /// How many of the blocks began in an earlier range.
    carried: usize,
    lower: Option<Fence>,
    upper: Option<Fence>,
    batch_rows: usize,
}

impl KeyRange {
    /// Loads and sorts the range, to give its first `columns` columns.
    pub fn sort(self, columns: usize) -> Result<Merged> {
        let mut sources = Vec::new();
        // New blocks come first, which leaves another lane time to finish loading the carried ones.
        for (index, shared) in self.blocks.iter().enumerate().rev() {
            let block = shared.load(&self.encoder)?;
            let lower = self.lower.as_ref().filter(|_| index < self.carried);
            let start = lower.map_or(0, |fence| fence.rows_before(&block, shared.run));
            let end = self.upper.as_ref().map_or(block.batch.num_rows(), |fence| fence.rows_before(&block, shared.run));
            if start < end {
                sources.push((block, start..end));
            }
        }
        sources.reverse();
        let mut entries = Vec::with_capacity(sources.iter().map(|(_, rows)| rows.len()).sum());
        for (source, (_, rows)) in sources.iter().enumerate() {
            entries.extend(rows.clone().map(|row| Entry::new(source, row)));
        }
        let schema = Arc::new(self.schema.project(&Vec::from_iter(0..columns))?);
        let mut sorted = Sorted::new(schema, sources.into_iter().map(|(block, _)| block).collect());
        sorted.sort(entries, &mut Vec::new());
        Ok(Merged { sorted, batch_rows: self.batch_rows })
    }
}

/// A range in order.
pub(super) struct Merged {
    pub sorted: Sorted,
    batch_rows: usize,
}

impl Merged {
    pub fn next(&mut self) -> Result<Option<RecordBatch>> {
        Ok(self.sorted.next(self.batch_rows)?.map(|(_, batch)| batch))
    }
}

/// The rows of several runs, in order, a batch at a time. No batch is empty.
pub struct Cursor {
    slicer: Slicer,
    columns: usize,
    range: Option<Merged>,
    /// With more than one, that many threads sort ranges ahead of the reader, from its first batch on.
    threads: usize,
    ahead: Option<Ahead>,
}

impl Cursor {
    pub(super) fn new(slicer: Slicer, columns: usize) -> Cursor {
        Cursor { slicer, columns, range: None, threads: 1, ahead: None }
    }

    /// Lets it keep this many cores busy, if it has work for them. Each takes the memory of a range.
    pub(super) fn on_threads(self, threads: usize) -> Cursor {
        let ranges = self.slicer.runs.iter().map(|run| run.bytes).sum::<usize>() / self.slicer.range_bytes;
        Cursor { threads: threads.min(ranges), ..self }
    }

    /// Another cursor over the same rows, which stay stored until both are done. This one must not have been read.
    pub fn duplicate(&self) -> Cursor {
        debug_assert!(self.range.is_none() && self.ahead.is_none());
        Cursor::new(self.slicer.clone(), self.columns).on_threads(self.threads)
    }

    /// The next batch.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if self.threads > 1 && self.ahead.is_none() {
            let (runs, starts) = (std::mem::take(&mut self.slicer.runs), std::mem::take(&mut self.slicer.starts));
            self.ahead =
                Some(Ahead::start(Slicer { runs, starts, ..self.slicer.clone() }, self.columns, self.threads)?);
        }
        if let Some(ahead) = &mut self.ahead {
            return ahead.next_batch();
        }
        loop {
            if let Some(batch) = self.range.as_mut().map(Merged::next).transpose()?.flatten() {
                return Ok(Some(batch));
            }
            self.range = None;
            let Some(range) = self.slicer.next()? else { return Ok(None) };
            self.range = Some(range.sort(self.columns)?);
        }
    }
}
