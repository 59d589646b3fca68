//! `min`, `max`, `arg_min` and `arg_max`. The state of each is its best row, so a merge is an update.

use std::cmp::Ordering;

use arrow::array::ArrayRef;
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use millrun_engine::Result;

use super::key::{Bytes, Codec, Form, Key, with_key};
use super::numbers::plain_types;
use super::slots::Slots;
use super::{Accumulator, Aggregate};

/// The end of the order that a function looks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Min,
    Max,
}

impl End {
    pub fn name(self) -> &'static str {
        if self == End::Min { "min" } else { "max" }
    }

    /// Compares so that the value nearer to this end is the greater.
    #[inline]
    pub fn compare<T: Ord + ?Sized>(self, a: &T, b: &T) -> Ordering {
        if self == End::Min { b.cmp(a) } else { a.cmp(b) }
    }

    /// Whether `a` is nearer to this end than `b`.
    #[inline]
    pub fn prefers<T: Ord + ?Sized>(self, a: &T, b: &T) -> bool {
        if self == End::Min { a < b } else { a > b }
    }
}

/// `min(x)` or `max(x)`.
pub(super) struct Extreme(pub End);

impl Aggregate for Extreme {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let end = self.0;
        let [argument] = plain_types(end.name(), arguments)?;
        let codec = Codec::new(end.name(), argument)?;
        Ok(match codec.form {
            Form::Word => {
                let flip = if end == End::Min { !0 } else { 0 };
                Box::new(WordExtremes { codec, flip, slots: Slots::new(i64::MIN), saw_least: Slots::new(false) })
            }
            Form::Wide => Box::new(Extremes::<i128> { codec, end, slots: Slots::new(None), heap: 0 }),
            Form::Bytes => Box::new(Extremes::<Bytes> { codec, end, slots: Slots::new(None), heap: 0 }),
        })
    }
}

/// The common case, in 8 bytes a group and with no branch that is hard to predict.
struct WordExtremes {
    codec: Codec,
    /// Keys are stored exclusive-ored with this, so that the best is always the greatest.
    flip: i64,
    slots: Slots<i64>,
    /// Tells an empty group from one whose best key is `i64::MIN`. Not allocated until there is such a key.
    saw_least: Slots<bool>,
}

#[cold]
fn mark(marks: &mut Slots<bool>, group: u32) {
    *marks.entry(group) = true;
}

impl Accumulator for WordExtremes {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let (keys, nulls) = self.codec.read::<i64>(&arguments[0])?;
        let (keys, flip, saw_least) = (&keys[..groups.len()], self.flip, &mut self.saw_least);
        self.slots.fold(groups, group_count, nulls.as_ref(), move |best, row| {
            let key = keys[row] ^ flip;
            *best = key.max(*best);
            if key == i64::MIN {
                mark(saw_least, groups[row]);
            }
        });
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        self.update(groups, group_count, state)
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.finish(groups)?])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        let is_valid = |&group: &u32| *self.slots.get(group) != i64::MIN || *self.saw_least.get(group);
        let nulls = (!groups.iter().all(is_valid)).then(|| groups.iter().map(is_valid).collect());
        i64::decode(&self.codec, self.slots.select(groups).map(|best| best ^ self.flip).collect(), nulls)
    }

    fn memory(&self) -> usize {
        self.slots.memory() + self.saw_least.memory()
    }
}

struct Extremes<K> {
    codec: Codec,
    end: End,
    slots: Slots<Option<K>>,
    heap: usize,
}

impl<K: Key> Accumulator for Extremes<K> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let (keys, nulls) = self.codec.read::<K>(&arguments[0])?;
        self.slots.fold(groups, group_count, nulls.as_ref(), |best, row| {
            let key = K::at(&keys, row);
            if best.as_ref().is_none_or(|best| self.end.prefers(key, best.view())) {
                self.heap -= best.as_ref().map_or(0, K::heap);
                self.heap += best.insert(K::new(key)).heap();
            }
        });
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        self.update(groups, group_count, state)
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.finish(groups)?])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        self.codec.write(self.slots.select(groups).map(Option::as_ref))
    }

    fn memory(&self) -> usize {
        self.slots.memory() + self.heap
    }
}

/// `arg_min(x, by)` or `arg_max(x, by)`. Rows with a null in either are skipped, and the least `x` wins a tie.
pub(super) struct ArgExtreme(pub End);

impl Aggregate for ArgExtreme {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let (end, name) = (self.0, format!("arg_{}", self.0.name()));
        let [value, by] = plain_types(&name, arguments)?;
        let (value, by) = (Codec::new(&name, value)?, Codec::new(&name, by)?.with_one_zero());
        Ok(with_key!(value, V => with_key!(by, K => {
            Box::new(ArgExtremes::<V, K> { value, by, end, slots: Slots::new(None), heap: 0 })
        })))
    }
}

struct ArgExtremes<V, K> {
    value: Codec,
    by: Codec,
    end: End,
    slots: Slots<Option<(V, K)>>,
    heap: usize,
}

impl<V: Key, K: Key> Accumulator for ArgExtremes<V, K> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let (values, null_values) = self.value.read::<V>(&arguments[0])?;
        let (keys, null_keys) = self.by.read::<K>(&arguments[1])?;
        let nulls = NullBuffer::union(null_values.as_ref(), null_keys.as_ref());
        let heap = |(value, key): &(V, K)| value.heap() + key.heap();
        self.slots.fold(groups, group_count, nulls.as_ref(), |best, row| {
            let (value, key) = (|| V::at(&values, row), K::at(&keys, row));
            let beats = |(best_value, best_key): &(V, K)| {
                self.end.compare(key, best_key.view()).then_with(|| best_value.view().cmp(value())).is_gt()
            };
            if best.as_ref().is_none_or(beats) {
                self.heap -= best.as_ref().map_or(0, heap);
                self.heap += heap(best.insert((V::new(value()), K::new(key))));
            }
        });
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        self.update(groups, group_count, state)
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        let keys = self.by.write(self.slots.select(groups).map(|best| best.as_ref().map(|(_, key)| key)))?;
        Ok(vec![self.finish(groups)?, keys])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        self.value.write(self.slots.select(groups).map(|best| best.as_ref().map(|(value, _)| value)))
    }

    fn memory(&self) -> usize {
        self.slots.memory() + self.heap
    }
}
