//! The columns that `key=value` folders give to the files beneath them.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::compute::concat;
use arrow::datatypes::Field;
use millrun_engine::{Constraint, Demand, Result, Usage, same_name};
use percent_encoding::percent_decode_str;

use super::entry::Entry;
use super::prune::may_match;
use crate::records::{Evidence, Options, Shape};

/// The value that Hive and Spark write for null.
pub(crate) const NULL_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

/// The keys and values of one file's folders, from the outermost.
#[derive(Debug)]
pub(super) struct Folders(pub Vec<(String, Option<String>)>);

impl Folders {
    pub fn of(file: &Path) -> Folders {
        // Escapes that don't spell UTF-8 stay as they are, so that different values stay different.
        let decode = |text: &str| percent_decode_str(text).decode_utf8().unwrap_or(text.into()).into_owned();
        let pairs = file.parent().into_iter().flatten().filter_map(|folder| {
            let (key, value) = folder.to_str()?.split_once('=').filter(|(key, _)| !key.is_empty())?;
            Some((decode(key), (value != NULL_VALUE).then(|| decode(value))))
        });
        Folders(pairs.collect())
    }

    /// The value of the innermost folder with this key, if there is one.
    pub fn get(&self, key: &str) -> Option<Option<&str>> {
        self.0.iter().rfind(|(known, _)| same_name(known, key)).map(|(_, value)| value.as_deref())
    }

    /// One row of the column of `shape` that is like `column`, if these folders give its value.
    pub fn typed(&self, column: &Field, shape: &Shape) -> Option<Result<ArrayRef>> {
        let schema = shape.schema();
        let named = || schema.fields().iter().enumerate().filter(|(_, field)| same_name(field.name(), column.name()));
        let (index, _) = named().find(|(_, field)| field.data_type() == column.data_type()).or(named().next())?;
        Some(shape.repeat(index, self.get(shape.source(index)?)?, 1))
    }
}

/// The keys and values of the folders of `file`.
pub(crate) fn folder_columns(file: &Path) -> Vec<(String, Option<String>)> {
    Folders::of(file).0
}

/// Adds the folder columns of `entries` to `evidence`.
pub(super) fn observe(entries: &[Arc<Entry>], evidence: &mut Evidence) {
    for (key, value) in entries.iter().flat_map(|entry| &entry.folders.0) {
        evidence.add_text(key, value.as_deref());
    }
}

/// Whether the folders of each entry let it hold a row that the job wants.
pub(super) fn wanted(entries: &[Arc<Entry>], demand: &Demand, options: &Options) -> Vec<bool> {
    let mut wanted = vec![true; entries.len()];
    let is_key = |name: &str| entries.iter().any(|entry| entry.folders.get(name).is_some());
    for constraint in demand.constraints.iter().filter(|constraint| is_key(&constraint.column)) {
        let usage = demand.usage(&constraint.column).unwrap_or(Usage::Any);
        if usage != Usage::Text && demand.has_use(&constraint.column, Usage::Text) {
            // The condition may be on the spelling, which the typed values don't tell.
            continue;
        }
        let matches = matches(entries, constraint, usage, options).unwrap_or_default();
        wanted.iter_mut().zip(matches).for_each(|(wanted, matches)| *wanted &= matches);
    }
    wanted
}

fn matches(entries: &[Arc<Entry>], constraint: &Constraint, usage: Usage, options: &Options) -> Option<Vec<bool>> {
    let mut evidence = Evidence::default();
    observe(entries, &mut evidence);
    let demand = Demand { columns: vec![(constraint.column.clone(), usage)], ..Demand::default() };
    let shape = evidence.shape(&demand, options).ok()?;
    let values = entries.iter().map(|entry| shape.repeat(0, entry.folders.get(&constraint.column).flatten(), 1).ok());
    let values: Vec<ArrayRef> = values.collect::<Option<_>>()?;
    let values = concat(&values.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>()).ok()?;
    may_match(constraint, values.data_type(), &values, &values)
}
