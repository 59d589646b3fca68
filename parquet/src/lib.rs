//! Reads and writes Parquet row groups, for inputs, outputs and spills alike.
//!
//! The `parquet` crate handles footers, page headers and the rarer types. The pages of *flat* columns, which are
//! numbers, times and text that are not nested, are decoded and encoded here, in a fraction of its time.

mod read;
#[cfg(test)]
mod tests;
mod write;

pub use read::{RowGroupReader, SharedDictionaries, Sizes, held_bytes};
pub use write::{Purpose, RowGroupWriter, put_varint};

/// What went wrong in a file, before its name is added.
pub type Outcome<T> = Result<T, millrun_engine::BoxError>;

/// The rows that are encoded at a time.
const SLICE_ROWS: usize = 8 << 10;
