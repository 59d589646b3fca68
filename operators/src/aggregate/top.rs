//! `min(x, n)` and `max(x, n)`: lists of the best values, the best first.

use std::sync::Arc;

use arrow::array::{ArrayRef, LargeListArray};
use arrow::buffer::{BooleanBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use millrun_engine::Result;

use super::extreme::End;
use super::key::{Codec, Key, with_key};
use super::lists::{list_of, visit_lists};
use super::numbers::plain_types;
use super::slots::Slots;
use super::{Accumulator, Aggregate};
use crate::cpu::prefetch;

/// The greatest `n`.
pub(super) const LONGEST_LIST: u32 = 1_000_000;
/// A group starts with room for this many values, and doubles it until it has `n`.
const FIRST_ROOM: u32 = 4;
/// A heap is fetched this many offers before it is needed.
const AHEAD: usize = 8;

pub(super) struct Top {
    pub end: End,
    pub length: u32,
}

impl Aggregate for Top {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let Top { end, length } = *self;
        let [argument] = plain_types(end.name(), arguments)?;
        let codec = Codec::new(end.name(), argument)?;
        Ok(with_key!(codec, K => {
            let arena = Arena { end, length, keys: Vec::new(), owned: 0 };
            Box::new(Tops::<K> { codec, heaps: Slots::new(Heap::default()), arena })
        }))
    }
}

/// Where a group's values lie in the arena, as a binary heap with the worst at its root.
#[derive(Clone, Default)]
struct Heap<K> {
    /// A copy of the root, so that most rows are turned away without a look at the arena.
    worst: K,
    start: usize,
    length: u32,
    room: u32,
}

struct Arena<K> {
    end: End,
    length: u32,
    keys: Vec<K>,
    /// The bytes that keys own.
    owned: usize,
}

impl<K: Key> Arena<K> {
    #[inline(always)]
    fn wants(&self, heap: &Heap<K>, key: &K::View) -> bool {
        (heap.length < self.length) | self.end.prefers(key, heap.worst.view())
    }

    #[inline(always)]
    fn offer(&mut self, heap: &mut Heap<K>, key: &K::View) {
        if self.wants(heap, key) {
            self.admit(heap, K::new(key));
        }
    }

    fn admit(&mut self, heap: &mut Heap<K>, key: K) {
        self.owned += key.heap();
        if heap.length < self.length {
            self.push(heap, key);
        } else {
            self.owned -= heap.worst.heap();
            self.replace_worst(heap, key);
        }
        heap.worst = self.keys[heap.start].clone();
    }

    fn push(&mut self, heap: &mut Heap<K>, key: K) {
        let mut at = heap.length as usize;
        if heap.length == heap.room {
            let start = self.keys.len();
            heap.room = (heap.room * 2).max(FIRST_ROOM).min(self.length);
            self.keys.resize(start + heap.room as usize, K::default());
            (0..at).for_each(|index| self.keys.swap(heap.start + index, start + index));
            heap.start = start;
        }
        heap.length += 1;
        let keys = &mut self.keys[heap.start..];
        while at > 0 && self.end.prefers(keys[(at - 1) / 2].view(), key.view()) {
            keys.swap(at, (at - 1) / 2);
            at = (at - 1) / 2;
        }
        keys[at] = key;
    }

    fn replace_worst(&mut self, heap: &Heap<K>, key: K) {
        let keys = &mut self.keys[heap.start..][..heap.length as usize];
        let mut at = 0;
        while let Some(left) = keys.get(2 * at + 1) {
            let right_is_worse = keys.get(2 * at + 2).is_some_and(|right| self.end.prefers(left.view(), right.view()));
            let child = 2 * at + 1 + usize::from(right_is_worse);
            if !self.end.prefers(key.view(), keys[child].view()) {
                break;
            }
            keys.swap(at, child);
            at = child;
        }
        keys[at] = key;
    }
}

struct Tops<K> {
    codec: Codec,
    heaps: Slots<Heap<K>>,
    arena: Arena<K>,
}

impl<K: Key> Tops<K> {
    fn lists(&self, groups: &[u32]) -> Result<LargeListArray> {
        let offsets = OffsetBuffer::<i64>::from_lengths(self.heaps.select(groups).map(|heap| heap.length as usize));
        let mut keys = Vec::with_capacity(offsets[groups.len()] as usize);
        for heap in self.heaps.select(groups) {
            let start = keys.len();
            keys.extend_from_slice(&self.arena.keys[heap.start..][..heap.length as usize]);
            keys[start..].sort_unstable_by(|a, b| self.arena.end.compare(b.view(), a.view()));
        }
        list_of(offsets, K::decode(&self.codec, keys, None)?)
    }
}

impl<K: Key> Accumulator for Tops<K> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let (keys, nulls) = self.codec.read::<K>(&arguments[0])?;
        // Picking the rows first takes no branch, and lets their heaps be fetched ahead.
        let (mut is_wanted, arena) = (vec![false; groups.len()], &mut self.arena);
        self.heaps.fold(groups, group_count, nulls.as_ref(), |heap, row| {
            is_wanted[row] = arena.wants(heap, K::at(&keys, row));
        });
        let rows = Vec::from_iter(BooleanBuffer::collect_bool(groups.len(), |row| is_wanted[row]).set_indices());
        let heaps = self.heaps.grown(group_count);
        for (at, &row) in rows.iter().enumerate() {
            if let Some(&later) = rows.get(at + AHEAD) {
                prefetch(arena.keys.as_ptr().wrapping_add(heaps[groups[later] as usize].start));
            }
            arena.offer(&mut heaps[groups[row] as usize], K::at(&keys, row));
        }
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        let heaps = self.heaps.grown(group_count);
        visit_lists::<K>(&self.codec, groups, &state[0], |group, keys, rows| {
            rows.for_each(|row| self.arena.offer(&mut heaps[group as usize], K::at(keys, row)));
        })
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(vec![Arc::new(self.lists(groups)?)])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        let (item, offsets, values, _) = self.lists(groups)?.into_parts();
        let nulls = offsets.lengths().map(|length| length > 0).collect();
        Ok(cast(&LargeListArray::try_new(item.clone(), offsets, values, Some(nulls))?, &DataType::List(item))?)
    }

    fn memory(&self) -> usize {
        self.heaps.memory() + self.arena.keys.capacity() * size_of::<K>() + self.arena.owned
    }
}
