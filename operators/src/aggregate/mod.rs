//! Aggregate functions. One implementation of each serves the combiner, the reducer, spills and windows.

mod builtin;
mod count;
mod distinct;
mod extreme;
mod key;
mod lists;
mod moments;
mod numbers;
mod pieces;
mod quantile;
mod sets;
mod sketch;
mod slots;
mod sum;
mod top;

#[cfg(test)]
mod tests;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use millrun_engine::{Result, Usage};

pub use builtin::{builtin, is_builtin};
pub use count::count;
pub(crate) use pieces::{Cutter, Joiner};

/// An aggregate function, before it knows the types of its arguments.
pub trait Aggregate: Send + Sync {
    /// An empty accumulator for arguments of these types, or an error that says which type it can't take.
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>>;

    /// How it uses the argument at `index`, which decides how a text format decodes that column.
    fn usage(&self, _index: usize) -> Usage {
        Usage::Any
    }

    /// For a function that keeps its values, how to finish from them in sorted order, when they don't fit in memory.
    /// Its state is then one `LargeList` column of non-null values.
    fn by_rank(&self) -> Option<&dyn ByRank> {
        None
    }
}

/// The state of one aggregate function for many groups, which are numbered from 0.
///
/// `group_count` never shrinks, and every number in `groups` is below it. A group that has had no row is empty.
pub trait Accumulator: Send {
    /// Adds row `i` of `arguments` to group `groups[i]`.
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()>;

    /// Adds row `i` of an exported `state` to group `groups[i]`.
    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()>;

    /// The partial state of `groups`, a row each, in columns whose types never change. The state stays as it is.
    ///
    /// When an argument widens from integers to floats, these columns are cast to the wider accumulator's types.
    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>>;

    /// The results of `groups`, a row each. The state stays as it is.
    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef>;

    /// The bytes that it holds. This is called after every batch, so it must be quick.
    fn memory(&self) -> usize;

    /// How many values it has put in hash tables. A combiner steps aside if there are nearly as many as rows.
    fn entries(&self) -> usize {
        0
    }

    /// About how many values it keeps whole. A combiner that fills up steps aside if there are nearly as many as rows.
    fn kept_values(&self) -> usize {
        0
    }
}

/// Finishes a function, such as a median, from values that are too many to hold.
pub trait ByRank: Send + Sync {
    /// The results of consecutive groups, of which the `i`th has the next `counts[i]` of `values`.
    fn finish(&self, counts: &[u64], values: &mut dyn SortedValues) -> Result<ArrayRef>;
}

/// Values of one group after another, ascending within each group.
pub trait SortedValues {
    /// Their type.
    fn data_type(&self) -> &DataType;

    /// The next values: at least one, and at most `most`.
    fn next(&mut self, most: usize) -> Result<ArrayRef>;
}
