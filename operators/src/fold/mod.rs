//! The reducer that folds each key's rows into a mergeable state, and the combiner that goes before it.
//!
//! Two kinds of batch pass between them. *Rows* are the keys and then the aggregates' arguments. *State* is the keys
//! and then each aggregate's partial state. Every table takes both.

mod bypass;
mod combiner;
mod overflow;
mod reducer;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use millrun_engine::Result;

pub use self::combiner::Combiner;
pub use self::reducer::{Folder, Reducer, Results};
pub use self::table::Table;
use crate::aggregate::Aggregate;

/// One aggregate of a [`Fold`].
#[derive(Clone)]
pub struct Call {
    /// The function.
    pub function: Arc<dyn Aggregate>,
    /// The columns that are its arguments.
    pub arguments: Vec<usize>,
    /// The name of its result.
    pub name: String,
}

/// Aggregates by key.
#[derive(Clone)]
pub struct Fold {
    /// The schema of the rows.
    pub input: SchemaRef,
    /// How many of its leading columns are the key.
    pub keys: usize,
    /// The aggregates.
    pub calls: Vec<Call>,
}

impl Fold {
    /// The schema of the results: the keys, and a column for each aggregate.
    pub fn output(self: &Arc<Fold>) -> Result<SchemaRef> {
        Ok(Table::new(self)?.finish(&[])?.schema())
    }
}
