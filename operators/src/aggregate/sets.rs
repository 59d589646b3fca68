//! A hash set of values for each group. A set is as small as its group, so most stay in one or two cache lines.

use std::hash::BuildHasher;

use arrow::array::ArrayRef;
use foldhash::quality::RandomState;
use millrun_engine::Result;

use super::key::{Bytes, Codec, Key};
use super::slots::Slots;
use crate::cpu::prefetch;

/// A slot is fetched this many rows before it is needed, and its set twice as many.
const AHEAD: usize = 16;
const FIRST_SLOTS: usize = 8;
/// Below this many slots, growing costs more than spare room does.
const FEW_SLOTS: usize = 64;

type View<S> = <<S as Store>::Key as Key>::View;

/// How values become the words that sets hold.
pub(super) trait Store: Default + Send + 'static {
    type Key: Key;
    /// The bits of a word that are the same for equal values.
    const COMPARED: u64;

    /// Those bits.
    fn word(&self, value: &View<Self>) -> u64;
    /// Whether a word that agrees with `value` in those bits stands for it.
    fn is_same(&self, word: u64, value: &View<Self>) -> bool;
    /// Keeps a new value, and gives the other bits of its word.
    fn keep(&mut self, value: &View<Self>) -> u64;
    fn values(&self, codec: &Codec, words: Vec<u64>) -> Result<ArrayRef>;
    fn memory(&self) -> usize;
}

/// Values that are their own words.
#[derive(Default)]
pub(super) struct Words;

impl Store for Words {
    type Key = i64;
    const COMPARED: u64 = u64::MAX;

    fn word(&self, value: &i64) -> u64 {
        *value as u64
    }

    fn is_same(&self, _: u64, _: &i64) -> bool {
        true
    }

    fn keep(&mut self, _: &i64) -> u64 {
        0
    }

    fn values(&self, codec: &Codec, words: Vec<u64>) -> Result<ArrayRef> {
        i64::decode(codec, words.into_iter().map(|word| word as i64).collect(), None)
    }

    fn memory(&self) -> usize {
        0
    }
}

/// The size of a string's length, and the unit of its offset.
const UNIT: usize = size_of::<u32>();
const PAGE_BYTES: usize = UNIT << u16::BITS;
/// Half of what a word can tell apart, so that the batch that crosses this limit still fits.
const MAX_PAGES: usize = 1 << 15;

/// Copies of strings, each after its length. A word has 32 bits of a string's hash, then its page and its offset.
#[derive(Default)]
pub(super) struct Strings {
    hasher: foldhash::fast::RandomState,
    pages: Vec<Vec<u8>>,
    page: Vec<u8>,
    filled_bytes: usize,
}

impl Strings {
    fn get(&self, word: u64) -> &[u8] {
        let page = self.pages.get(usize::from((word >> 16) as u16)).unwrap_or(&self.page);
        let stored = page[usize::from(word as u16) * UNIT..].split_first_chunk();
        stored.map_or(&[], |(length, bytes)| &bytes[..u32::from_ne_bytes(*length) as usize])
    }
}

impl Store for Strings {
    type Key = Bytes;
    const COMPARED: u64 = u64::MAX << 32;

    #[inline]
    fn word(&self, value: &[u8]) -> u64 {
        self.hasher.hash_one(value) & Self::COMPARED | 1 << 32
    }

    #[inline]
    fn is_same(&self, word: u64, value: &[u8]) -> bool {
        self.get(word) == value
    }

    #[inline]
    fn keep(&mut self, value: &[u8]) -> u64 {
        let size = UNIT + value.len().next_multiple_of(UNIT);
        if self.page.len() + size > PAGE_BYTES {
            assert!(self.pages.len() < usize::from(u16::MAX), "a table was not spilled when it was full");
            self.filled_bytes += self.page.capacity();
            self.pages.push(std::mem::replace(&mut self.page, Vec::with_capacity(size.max(PAGE_BYTES))));
        }
        let start = self.page.len();
        self.page.extend_from_slice(&(value.len() as u32).to_ne_bytes());
        self.page.extend_from_slice(value);
        self.page.extend_from_slice(&[0; UNIT][..size - UNIT - value.len()]);
        (self.pages.len() << 16 | (start / UNIT)) as u64
    }

    fn values(&self, codec: &Codec, words: Vec<u64>) -> Result<ArrayRef> {
        codec.write_bytes(words.iter().map(|&word| Some(self.get(word))))
    }

    fn memory(&self) -> usize {
        // More than any budget, so that the owner spills; and small enough to add up.
        if self.pages.len() > MAX_PAGES { usize::MAX >> 16 } else { self.filled_bytes + self.page.capacity() }
    }
}

/// Words in a table with linear probing, where 0 marks an empty slot.
#[derive(Clone, Default)]
struct Set {
    slots: Box<[u64]>,
    filled: usize,
    has_zero: bool,
}

impl Set {
    /// It goes by the hash's high bits, so that growing reads and writes memory in order.
    #[inline(always)]
    fn first_choice(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    /// The first slot that is empty or that `matches`.
    #[inline(always)]
    fn probe(&mut self, hash: u64, matches: impl Fn(u64) -> bool) -> &mut u64 {
        let mut index = self.first_choice(hash);
        while self.slots[index] != 0 && !matches(self.slots[index]) {
            index = (index + 1) & (self.slots.len() - 1);
        }
        &mut self.slots[index]
    }

    fn room(&self) -> usize {
        self.slots.len() / 4 * 3
    }

    /// Makes room for `words` in all, and gives the number of slots that it added.
    #[inline(never)]
    fn grow(&mut self, words: usize, hash: impl Fn(u64) -> u64) -> usize {
        let least = if self.slots.len() < FEW_SLOTS { self.slots.len() * 4 } else { 0 };
        let size = (words.div_ceil(3) * 4).next_power_of_two().max(least).max(FIRST_SLOTS);
        let mut old = std::mem::replace(&mut self.slots, vec![0; size].into());
        let count = compact(&mut old);
        old[..count].iter().for_each(|&word| *self.probe(hash(word), |_| false) = word);
        size - old.len()
    }
}

/// Moves the words that are not 0 to the front, without a branch, and counts them.
fn compact(slots: &mut [u64]) -> usize {
    (0..slots.len()).fold(0, |count, index| {
        slots[count] = slots[index];
        count + usize::from(slots[index] != 0)
    })
}

pub(super) struct Sets<S> {
    /// Seeded at random, as the input may be hostile.
    hasher: RandomState,
    sets: Slots<Set>,
    store: S,
    slots: usize,
    /// The number of values in all sets, but for zeros.
    pub filled: usize,
}

/// The group goes into the hash, or else one set's words would crowd together on their way into another.
#[inline(always)]
fn hash<S: Store>(hasher: &RandomState, group: u32, word: u64) -> u64 {
    hasher.hash_one((word & S::COMPARED, group))
}

impl<S: Store> Sets<S> {
    pub fn new() -> Self {
        let (hasher, store) = Default::default();
        Sets { hasher, sets: Slots::new(Set::default()), store, slots: 0, filled: 0 }
    }

    /// Makes room for `group` to have this many values in all.
    pub fn reserve(&mut self, group: u32, values: usize) {
        let set = self.sets.entry(group);
        if values > set.room() {
            self.slots += set.grow(values, |word| hash::<S>(&self.hasher, group, word));
        }
    }

    /// Adds each row of `array` that is not null to its group.
    pub fn insert(&mut self, codec: &Codec, groups: &[u32], group_count: usize, array: &ArrayRef) -> Result<()> {
        let (values, nulls) = codec.read::<S::Key>(array)?;
        let (sets, store, hasher) = (self.sets.grown(group_count), &mut self.store, &self.hasher);
        let prepare = |row: usize| {
            let word = store.word(S::Key::at(&values, row));
            (hash::<S>(hasher, groups[row], word), word, groups[row], row as u32)
        };
        let rows: Vec<_> = match nulls {
            Some(nulls) => nulls.valid_indices().map(prepare).collect(),
            None => (0..groups.len()).map(prepare).collect(),
        };
        for (at, &(row_hash, word, group, row)) in rows.iter().enumerate() {
            if let Some(&[(hash, _, near, _), .., (_, _, far, _)]) = rows.get(at + AHEAD..at + 2 * AHEAD) {
                prefetch(sets.as_ptr().wrapping_add(far as usize));
                let set = &sets[near as usize];
                prefetch(set.slots.as_ptr().wrapping_add(set.first_choice(hash)));
            }
            let (set, value) = (&mut sets[group as usize], S::Key::at(&values, row as usize));
            if word == 0 {
                set.has_zero = true;
                continue;
            }
            if set.filled == set.room() {
                self.slots += set.grow(set.filled + 1, |word| hash::<S>(hasher, group, word));
            }
            let slot = set.probe(row_hash, |known| known & S::COMPARED == word && store.is_same(known, value));
            if *slot == 0 {
                *slot = word | store.keep(value);
                set.filled += 1;
                self.filled += 1;
            }
        }
        Ok(())
    }

    /// The number of values in each of `groups`.
    pub fn counts(&self, groups: &[u32]) -> impl Iterator<Item = usize> {
        self.sets.select(groups).map(|set| set.filled + usize::from(set.has_zero))
    }

    /// The values of `groups`, one group after another.
    pub fn values(&self, codec: &Codec, groups: &[u32]) -> Result<ArrayRef> {
        const CHUNK: usize = 256;
        let mut words = Vec::with_capacity(self.counts(groups).sum::<usize>() + CHUNK);
        for set in self.sets.select(groups) {
            for slots in set.slots.chunks(CHUNK) {
                let start = words.len();
                words.extend_from_slice(slots);
                let count = compact(&mut words[start..]);
                words.truncate(start + count);
            }
            words.extend(set.has_zero.then_some(0));
        }
        self.store.values(codec, words)
    }

    pub fn memory(&self) -> usize {
        self.sets.memory() + self.slots * size_of::<u64>() + self.store.memory()
    }
}
