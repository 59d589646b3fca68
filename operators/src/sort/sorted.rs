//! Rows in memory, put in order and copied out a batch at a time.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use millrun_engine::Result;

use super::entries::{self, Entry};
use super::gather::Gatherer;
use super::keys::Keyed;

pub(super) struct Sorted {
    sources: Vec<Arc<Keyed>>,
    gatherer: Gatherer,
    entries: Vec<Entry>,
    given: usize,
}

impl Sorted {
    /// Holds rows of `sources`, to give the columns of `schema`.
    pub fn new(schema: SchemaRef, sources: Vec<Arc<Keyed>>) -> Sorted {
        let gatherer = Gatherer::new(schema, sources.iter().map(|source| &source.batch));
        Sorted { sources, gatherer, entries: Vec::new(), given: 0 }
    }

    /// Sorts these rows, which take the place of any earlier ones.
    pub fn sort(&mut self, mut entries: Vec<Entry>, scratch: &mut Vec<Entry>) {
        let sources: Vec<&Keyed> = self.sources.iter().map(AsRef::as_ref).collect();
        entries::sort(&mut entries, scratch, |entry| sources[entry.source as usize].key(entry.row as usize));
        (self.entries, self.given) = (entries, 0);
    }

    /// Forgets its rows, and gives the room that they took.
    pub fn take_room(&mut self) -> Vec<Entry> {
        self.entries.clear();
        self.given = 0;
        std::mem::take(&mut self.entries)
    }

    /// The next `rows` rows, or those that are left, and the first one's key.
    pub fn next(&mut self, rows: usize) -> Result<Option<(&[u8], RecordBatch)>> {
        let rest = &self.entries[self.given..];
        let Some(first) = rest.first() else { return Ok(None) };
        let batch = self.gatherer.gather(&rest[..rows.min(rest.len())])?;
        self.given += batch.num_rows();
        Ok(Some((self.sources[first.source as usize].key(first.row as usize), batch)))
    }
}
