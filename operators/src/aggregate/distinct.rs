//! `count(distinct x)`.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use millrun_engine::{Result, Usage};

use super::key::{Codec, Key, with_key};
use super::lists::{Lists, visit_lists, visit_runs};
use super::numbers::plain_types;
use super::slots::Slots;
use super::{Accumulator, Aggregate, ByRank, SortedValues};

pub(super) struct CountDistinct;

/// The codec under which values that SQL calls equal have one key.
pub(super) fn equality_codec(function: &str, arguments: &[DataType]) -> Result<Codec> {
    let [argument] = plain_types(function, arguments)?;
    Ok(Codec::new(function, argument)?.with_one_zero())
}

impl Aggregate for CountDistinct {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let codec = equality_codec("count(distinct)", arguments)?;
        Ok(with_key!(codec, K => Box::new(Distinct::<K> { codec, counts: Slots::new(0), sets: Sets::new() })))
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

/// The values of every group.
struct Sets<K> {
    /// Seeded at random, as the input may be hostile.
    hasher: RandomState,
    seen: HashTable<(u32, K)>,
    /// The same values by group, so that exporting some groups does not scan the table.
    lists: Lists<K>,
    /// The bytes that keys own.
    owned: usize,
}

impl<K: Key> Sets<K> {
    fn new() -> Self {
        Sets { hasher: RandomState::default(), seen: HashTable::new(), lists: Lists::new(), owned: 0 }
    }

    /// Adds `key` to `group`, and says whether it is new there.
    #[inline]
    fn insert(&mut self, group: u32, key: &K::View) -> bool {
        let hash = self.hasher.hash_one((group, key));
        let is_new = self.seen.find(hash, |known| known.0 == group && known.1.view() == key).is_none();
        if is_new {
            self.insert_new(hash, group, K::new(key));
        }
        is_new
    }

    fn insert_new(&mut self, hash: u64, group: u32, key: K) {
        self.owned += key.heap();
        self.lists.push(group, key.clone());
        self.seen.insert_unique(hash, (group, key), |(group, key)| self.hasher.hash_one((*group, key.view())));
    }
}

struct Distinct<K> {
    codec: Codec,
    counts: Slots<i64>,
    sets: Sets<K>,
}

impl<K: Key> Accumulator for Distinct<K> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let (keys, nulls) = self.codec.read::<K>(&arguments[0])?;
        self.counts.fold(groups, group_count, nulls.as_ref(), |count, row| {
            if self.sets.insert(groups[row], K::at(&keys, row)) {
                *count += 1;
            }
        });
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        let counts = self.counts.grown(group_count);
        visit_lists::<K>(&self.codec, groups, &state[0], |group, keys, rows| {
            counts[group as usize] += rows.filter(|&row| self.sets.insert(group, K::at(keys, row))).count() as i64;
        })
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.sets.lists.export(&self.codec, groups)?])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(self.counts.select(groups).copied())))
    }

    fn memory(&self) -> usize {
        self.counts.memory() + self.sets.seen.allocation_size() + self.sets.lists.memory() + self.sets.owned
    }
}
