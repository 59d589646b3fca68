//! Partitioners that work on single records.

use arrow::array::{ArrayRef, RecordBatch};
use millrun_engine::{BoxError, Result};
use millrun_operators::partition::{KeyRanges, Partition};

use super::datum::{Datum, Emit, to_columns};
use super::mapper::Closure;

/// Picks the part of each record, from its key and its value.
///
/// `setup` runs once before the job's actors start, which share it, and `cleanup` once after they have ended.
pub trait Partitioner<K: Datum, V: Datum>: Clone + Send + Sync + 'static {
    /// Runs before the first record.
    fn setup(&mut self) -> Result<(), BoxError> {
        Ok(())
    }

    /// The part of one record, which must be less than `parts`.
    fn partition(&self, key: K::Ref<'_>, value: V::Ref<'_>, parts: usize) -> Result<usize, BoxError>;

    /// Runs after the last record.
    fn cleanup(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl<K: Datum, V: Datum, F> Partitioner<K, V> for Closure<F, (K, V)>
where
    F: Fn(K::Ref<'_>, V::Ref<'_>) -> usize + Clone + Send + Sync + 'static,
{
    #[inline]
    fn partition(&self, key: K::Ref<'_>, value: V::Ref<'_>, _: usize) -> Result<usize, BoxError> {
        Ok(self.0(key, value))
    }
}

/// A [`Partitioner`] over whole batches, with its number of parts.
pub(super) struct ByRecord<P, K, V>(pub Closure<P, (K, V)>, pub usize);

impl<P: Partitioner<K, V>, K: Datum, V: Datum> Partition for ByRecord<P, K, V> {
    fn parts(&self) -> usize {
        self.1
    }

    fn assign(&self, _: &[ArrayRef], batch: &RecordBatch) -> Result<Vec<u32>> {
        let records = <(K, V)>::reader(&mut batch.columns().iter())?;
        let mut parts = Vec::with_capacity(batch.num_rows());
        for row in 0..batch.num_rows() {
            let (key, value) = <(K, V)>::read(&records, row);
            parts.push(self.0.0.partition(key, value, self.1)?.try_into().unwrap_or(u32::MAX));
        }
        Ok(parts)
    }
}

/// Parts in key order: each of the `bounds` is the least key of another part. `key_ranges(["m"])` makes two.
pub fn key_ranges(bounds: impl IntoIterator<Item = impl Emit>) -> impl Partition {
    KeyRanges::new(to_columns(bounds))
}
