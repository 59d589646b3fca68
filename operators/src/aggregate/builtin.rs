//! The built-in functions, by name.

use std::sync::Arc;

use arrow::array::ArrayRef;
use millrun_engine::{Error, Result};

use super::{Aggregate, count};

/// Whether `name`, in lower case, is a built-in aggregate function.
pub fn is_builtin(name: &str) -> bool {
    name == "count"
}

/// The function that a call names, and how many of its leading arguments are columns; the rest are parameters.
pub fn builtin(name: &str, distinct: bool, constants: &[Option<ArrayRef>]) -> Result<(Arc<dyn Aggregate>, usize)> {
    match (name, distinct, constants.len()) {
        ("count", false, columns @ (0 | 1)) => Ok((count(), columns)),
        _ => Err(Error::Usage(format!("there is no aggregate function '{name}' with these arguments"))),
    }
}
