//! Divides a sort among tasks by ranges of keys, which a sample of the keys makes about equal.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::row::{RowConverter, Rows, SortField};
use millrun_engine::{Packet, Result, Sink};
use millrun_operators::batch::{data_bytes, take_rows};
use millrun_operators::keys::canonical;
use millrun_operators::partition::Partition;
use millrun_operators::sort::SortKey;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::outlet::Outlet;
use super::wire::{Kind, to_json};

/// Any bytes will do as a bound, so a long key is cut short.
const MOST_BOUND_BYTES: usize = 256;

/// The keys as bytes, in the order of the sort.
fn encode(batch: &RecordBatch, keys: &[SortKey]) -> Result<Rows> {
    let columns = keys.iter().map(|key| canonical(batch.column(key.0))).collect::<Result<Vec<_>>>()?;
    let fields =
        columns.iter().zip(keys).map(|(column, key)| SortField::new_with_options(column.data_type().clone(), key.1));
    Ok(RowConverter::new(fields.collect())?.convert_columns(&columns)?)
}

pub(super) struct ByRange {
    pub keys: Vec<SortKey>,
    pub bounds: Vec<Vec<u8>>,
}

impl Partition for ByRange {
    fn parts(&self) -> usize {
        self.bounds.len() + 1
    }

    fn assign(&self, _: &[ArrayRef], batch: &RecordBatch) -> Result<Vec<u32>> {
        if self.bounds.is_empty() {
            return Ok(vec![0; batch.num_rows()]);
        }
        let range_of = |key: &[u8]| self.bounds.partition_point(|bound| bound.as_slice() <= key) as u32;
        Ok(encode(batch, &self.keys)?.iter().map(|key| range_of(key.data())).collect())
    }
}

/// The key of every `step`-th row of one task.
#[derive(Serialize, Deserialize)]
pub(super) struct Sample {
    keys: Vec<Vec<u8>>,
    step: usize,
    /// The size of all its rows.
    pub bytes: u64,
}

/// The least keys of all but the first of up to `ranges` ranges.
pub(super) fn bounds(samples: &[Sample], ranges: usize) -> Vec<Vec<u8>> {
    let mut keys = Vec::from_iter(samples.iter().flat_map(|sample| sample.keys.iter().map(|key| (key, sample.step))));
    keys.sort();
    let total: usize = keys.iter().map(|(_, rows)| rows).sum();
    let (mut bounds, mut rows_before) = (Vec::<Vec<u8>>::new(), 0);
    for (key, rows) in keys {
        if rows_before * ranges >= total * (bounds.len() + 1) && bounds.last() != Some(key) {
            bounds.push(key.clone());
        }
        rows_before += rows;
    }
    bounds
}

pub(super) struct Sampler {
    outlet: Arc<Mutex<Outlet>>,
    keys: Vec<SortKey>,
    most_keys: usize,
    rows_seen: usize,
    sample: Sample,
}

impl Sampler {
    pub fn new(outlet: &Arc<Mutex<Outlet>>, keys: Vec<SortKey>, most_keys: usize) -> Sampler {
        let sample = Sample { keys: Vec::new(), step: 1, bytes: 0 };
        Sampler { outlet: outlet.clone(), keys, most_keys, rows_seen: 0, sample }
    }
}

impl Sink for Sampler {
    fn write(&mut self, packet: Packet) -> Result<()> {
        let (sample, first) = (&mut self.sample, self.rows_seen);
        self.rows_seen += packet.batch.num_rows();
        sample.bytes += data_bytes(&packet.batch) as u64;
        while self.rows_seen / sample.step > self.most_keys {
            sample.keys = std::mem::take(&mut sample.keys).into_iter().step_by(2).collect();
            sample.step *= 2;
        }
        let rows = (first.next_multiple_of(sample.step)..self.rows_seen).step_by(sample.step);
        let rows: Vec<u32> = rows.map(|row| (row - first) as u32).collect();
        if !rows.is_empty() {
            let keys = encode(&take_rows(&packet.batch, rows)?, &self.keys)?;
            sample.keys.extend(keys.iter().map(|key| key.data().iter().take(MOST_BOUND_BYTES).copied().collect()));
        }
        Ok(())
    }

    fn prepare(&mut self) -> Result<()> {
        self.outlet.lock().pass_on(Kind::Answer, &to_json(&self.sample)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_weigh_each_sample_by_its_rows_and_never_repeat() {
        let sample = |keys: &[u8], step| Sample { keys: keys.iter().map(|&key| vec![key]).collect(), step, bytes: 0 };
        assert_eq!(bounds(&[sample(&[1, 2, 3, 4], 1), sample(&[5, 6], 4)], 3), [[5], [6]]);
        assert_eq!(bounds(&[sample(&[7; 9], 1)], 3), [[7]]);
        assert!(bounds(&[sample(&[], 1)], 3).is_empty());
    }
}
