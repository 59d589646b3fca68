//! State that has left its table: in memory while it fits, and else in spill files.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use millrun_engine::{Context, Result, batch_bytes};

use crate::spill::{Block, Spiller};

/// A spill file's space comes back only with its last block, so a long job starts new ones.
const MIN_FILE_BYTES: usize = 32 << 20;
const FILES: usize = 16;
/// What a batch takes beyond its buffers, for each column.
const BYTES_PER_COLUMN: usize = 256;

/// One batch of state.
#[derive(Clone)]
pub(super) struct Shelved {
    pub block: Arc<Block>,
    /// It tells this batch from all others of its shelf, and stays when it is spilled.
    pub serial: u64,
    /// No row has a pane outside these.
    pub panes: RangeInclusive<i64>,
    pub rows: usize,
    /// Whether its rows came since the last watermark.
    pub is_new: bool,
    bytes: usize,
}

impl Shelved {
    fn is_kept(&self) -> bool {
        matches!(*self.block, Block::Kept(_))
    }
}

pub(super) struct Shelf {
    /// Oldest first.
    items: Vec<Shelved>,
    kept_bytes: usize,
    spiller: Spiller,
    file_bytes: usize,
    next_serial: u64,
}

impl Shelf {
    pub fn new(context: &Context) -> Shelf {
        Shelf { items: Vec::new(), kept_bytes: 0, spiller: Spiller::new(context), file_bytes: 0, next_serial: 0 }
    }

    pub fn items(&self) -> &[Shelved] {
        &self.items
    }

    /// Adds `state`, and spills the oldest blocks if more than `budget` bytes are in memory.
    pub fn put(&mut self, state: RecordBatch, panes: RangeInclusive<i64>, is_new: bool, budget: usize) -> Result<()> {
        let (rows, bytes) = (state.num_rows(), batch_bytes(&state) + state.num_columns() * BYTES_PER_COLUMN);
        let (block, serial) = (Arc::new(Block::kept(&[], state)), self.next_serial);
        self.next_serial += 1;
        self.items.push(Shelved { block, serial, panes, rows, is_new, bytes });
        self.kept_bytes += bytes;
        if self.kept_bytes > budget { self.spill(budget / 8 * 7, |_| true) } else { Ok(()) }
    }

    /// Spills the oldest of the `chosen` blocks, until no more than `budget` bytes of them are in memory.
    pub fn spill(&mut self, budget: usize, chosen: impl Fn(&Shelved) -> bool) -> Result<()> {
        if self.kept_bytes <= budget {
            return Ok(());
        }
        let file_limit = (self.items.iter().map(|item| item.bytes).sum::<usize>() / FILES).max(MIN_FILE_BYTES);
        let candidates: Vec<_> = self.items.iter_mut().filter(|item| item.is_kept() && chosen(item)).collect();
        let mut held: usize = candidates.iter().map(|item| item.bytes).sum();
        for item in candidates {
            if held <= budget {
                break;
            }
            if self.file_bytes > file_limit {
                self.spiller.start_new_file();
                self.file_bytes = 0;
            }
            item.block = Arc::new(self.spiller.write(&[], &item.block.load()?)?);
            (held, self.kept_bytes) = (held - item.bytes, self.kept_bytes - item.bytes);
            self.file_bytes += item.bytes;
        }
        Ok(())
    }

    /// Drops the blocks that are not `wanted`. The others are new no longer.
    pub fn age(&mut self, wanted: impl Fn(&Shelved) -> bool) {
        self.items.retain(wanted);
        self.items.iter_mut().for_each(|item| item.is_new = false);
        self.kept_bytes = self.items.iter().filter(|item| item.is_kept()).map(|item| item.bytes).sum();
    }
}
