//! The external sort, which is also how every reducer spills.
//!
//! Each lane's [`Sorter`] cuts its input into sorted runs. The runs of all lanes meet in an [`Exchange`], from which
//! every lane merges ranges of keys ([`MergeRanges`]), or whole parts ([`ReduceParts`]).

mod ahead;
mod encode;
mod entries;
mod gather;
mod keys;
mod merge;
mod sorted;
mod sorter;
mod stages;
#[cfg(test)]
mod tests;
mod trim;

use arrow::datatypes::SchemaRef;
use millrun_engine::{Result, Share};

pub use self::keys::{ASCENDING, SharedCutoff, SortKey};
pub use self::merge::Cursor;
use self::merge::{Run, Slicer};
pub use self::sorter::Sorter;
pub use self::stages::{Exchange, MakeRuns, MergeRanges, PartReducer, Positions, ReduceParts, SortEach};
pub use self::trim::{KeyChanges, Trim};

const MAX_RANGE_BYTES: usize = 32 << 20;

/// What a sort is to do.
#[derive(Clone, Debug)]
pub struct SortPlan {
    /// The rows' schema.
    pub schema: SchemaRef,
    /// The order. Rows with equal keys come in no fixed order; [`Positions`] makes a sort stable.
    pub keys: Vec<SortKey>,
    /// How many leading columns the output has. The others are only there to sort by.
    pub shown: usize,
    /// The number of parts, which are sorted apart.
    pub parts: usize,
    /// Keep only the first row of each key in these columns, which lead the order.
    pub unique: Option<Vec<usize>>,
    /// Keep only this many rows. It needs a single part.
    pub limit: Option<usize>,
    /// Where sorters tell which keys the limit has ruled out.
    pub cutoff: SharedCutoff,
}

impl SortPlan {
    /// Sorts whole rows by `keys`, as one part.
    pub fn new(schema: SchemaRef, keys: Vec<SortKey>) -> SortPlan {
        SortPlan {
            shown: schema.fields().len(),
            schema,
            keys,
            parts: 1,
            unique: None,
            limit: None,
            cutoff: SharedCutoff::default(),
        }
    }

    /// What must be applied to the merged rows, for `unique` and `limit` to hold across runs.
    pub fn trim(&self) -> Trim {
        Trim::new(self.unique.clone(), self.limit)
    }

    fn slicer(&self, runs: Vec<Run>, share: &Share, large: bool) -> Result<Slicer> {
        Slicer::new(self.schema.clone(), &self.keys, runs, (share.bytes() / 4).clamp(1, MAX_RANGE_BYTES), large)
    }
}
