//! Damaged input for every parser. `MILLRUN_FUZZ=60 cargo test fuzz` gives each a minute of new inputs.

mod checkpoints;
mod columnar;
mod expressions;
mod mutate;
mod text;
mod windows;

use std::fmt;

use millrun::arrow::array::RecordBatch;
use millrun::{Error, Result};

/// The bytes of a file, which print as a literal.
#[derive(Clone)]
struct Bytes(Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "b\"{}\"", self.0.escape_ascii())
    }
}

/// The result, unless the input was refused. A job reports a panic as an error, which is no refusal.
#[track_caller]
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert!(!matches!(error, Error::Panic { .. }), "{error}")).ok()
}

/// Has Arrow check all that the unchecked constructors took on trust.
fn validate(batch: &RecordBatch) {
    batch.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
}
