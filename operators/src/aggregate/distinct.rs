//! `count(distinct x)`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use millrun_engine::{Result, Usage};

use super::key::{Codec, Form, Key, with_key};
use super::lists::{list_of, visit_runs, windows};
use super::numbers::plain_types;
use super::sets::{Sets, Store, Strings, Words};
use super::{Accumulator, Aggregate, ByRank, SortedValues};
use crate::BATCH_ROWS;

pub(super) struct CountDistinct;

/// The codec under which values that SQL calls equal have one key.
pub(super) fn equality_codec(function: &str, arguments: &[DataType]) -> Result<Codec> {
    let [argument] = plain_types(function, arguments)?;
    Ok(Codec::new(function, argument)?.with_one_zero())
}

impl Aggregate for CountDistinct {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let codec = equality_codec("count(distinct)", arguments)?;
        Ok(match codec.form {
            Form::Word => Box::new(Distinct { codec, sets: Sets::<Words>::new() }),
            _ => Box::new(Distinct { codec: codec.into_bytes()?, sets: Sets::<Strings>::new() }),
        })
    }

    fn usage(&self, _index: usize) -> Usage {
        Usage::Kept
    }

    fn by_rank(&self) -> Option<&dyn ByRank> {
        Some(self)
    }
}

impl ByRank for CountDistinct {
    fn finish(&self, counts: &[u64], values: &mut dyn SortedValues) -> Result<ArrayRef> {
        let codec = equality_codec("count(distinct)", std::slice::from_ref(values.data_type()))?;
        let changes = with_key!(codec, K => count_changes::<K>(&codec, counts, values)?);
        Ok(Arc::new(Int64Array::from(changes)))
    }
}

/// Several spills may repeat a value, so only those that differ from the one before are counted.
fn count_changes<K: Key>(codec: &Codec, counts: &[u64], values: &mut dyn SortedValues) -> Result<Vec<i64>> {
    let mut changes = vec![0; counts.len()];
    let mut last = K::default();
    let visit = |group: usize, before: u64, keys: &K::Column, rows: Range<usize>| {
        let first_is_new = before == 0 || K::at(keys, rows.start) != last.view();
        let later = (rows.start + 1..rows.end).filter(|&row| K::at(keys, row) != K::at(keys, row - 1));
        changes[group] += i64::from(first_is_new) + later.count() as i64;
        last = K::new(K::at(keys, rows.end - 1));
    };
    visit_runs::<K>(codec, counts, |most| values.next(most), visit)?;
    Ok(changes)
}

struct Distinct<S> {
    codec: Codec,
    sets: Sets<S>,
}

impl<S: Store> Accumulator for Distinct<S> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        self.sets.insert(&self.codec, groups, group_count, &arguments[0])
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        let lists = state[0].as_list::<i64>();
        groups.iter().zip(lists.offsets().lengths()).for_each(|(&group, length)| self.sets.reserve(group, length));
        windows(lists, BATCH_ROWS).try_for_each(|(values, parts)| {
            let mut owners = Vec::with_capacity(values.len());
            parts.into_iter().for_each(|(row, length)| owners.resize(owners.len() + length, groups[row]));
            self.sets.insert(&self.codec, &owners, group_count, &values)
        })
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        let offsets = OffsetBuffer::from_lengths(self.sets.counts(groups));
        Ok(vec![Arc::new(list_of(offsets, self.sets.values(&self.codec, groups)?)?)])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(self.sets.counts(groups).map(|count| count as i64))))
    }

    fn memory(&self) -> usize {
        self.sets.memory()
    }

    fn entries(&self) -> usize {
        self.sets.filled
    }
}
