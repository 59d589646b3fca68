//! The one hash table: it numbers byte strings, given as Arrow views, in the order in which they first appear.
//!
//! A slot has the layout of a view, with the key's number in the spare bits of its length:
//!
//! ```text
//! bits    0..4      4..32     32..64    64..96    96..128
//! short   length    number    the key's bytes, padded with zeros
//! long    LONG      number    hash      length    offset in the arena
//! ```
//!
//! So one load and one comparison settle a short key, which most are. A search counts up by exclusive or, not by
//! addition, so its first four slots share a cache line.

use std::hash::BuildHasher;
use std::hint::select_unpredictable;

use arrow::array::{BinaryViewArray, make_view};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use foldhash::fast::RandomState;

use super::stride::{self, Hashes, INLINE, NO_HASHES, NUMBER, Rows, STRIDE};
use crate::cpu::{large_table, prefetch};

const LONG: u128 = 13;
const NULL: u128 = 14;
const EMPTY: u128 = 15;
const TAG: u128 = 0xf;
const OFFSET: u128 = 0xffff_ffff << 96;

/// Half of what a slot can hold, so that the batch that crosses these limits still fits.
const MAX_KEYS: usize = 1 << 27;
const MAX_ARENA: usize = 1 << 31;

/// Fewer slots than this stay in cache.
const CACHED_SLOTS: usize = 1 << 16;
/// A table is made this sparse, for fewer collisions, once it has had a search for each slot that this takes.
const SPARSE_SLOTS_PER_KEY: usize = 16;
const MAX_SPARSE_SLOTS: usize = 1 << 17;
/// From this many slots, a collision costs less than the memory that would avoid it.
const DENSE_SLOTS: usize = 1 << 21;
/// If more short keys of a stride miss their first choice, it pays to look at everyone's second.
const CROWDED_MISSES: usize = STRIDE / 10;

/// A key of up to 96 bits as a view.
pub fn short_view(bits: u128) -> u128 {
    bits << 32 | u128::from(INLINE)
}

/// Keys to look up.
#[derive(Clone, Copy)]
pub struct Views<'a> {
    pub views: &'a [u128],
    pub buffers: &'a [Buffer],
    pub nulls: Option<&'a NullBuffer>,
}

impl<'a> Views<'a> {
    fn long_bytes(&self, view: u128) -> &'a [u8] {
        &self.buffers[(view >> 64) as u32 as usize][(view >> 96) as usize..][..view as u32 as usize]
    }
}

pub struct Interner {
    slots: Vec<u128>,
    /// Each key's slot value, by number.
    keys: Vec<u128>,
    arena: Vec<u8>,
    /// Seeded anew for each table, since sockets bring hostile keys.
    hasher: RandomState,
    seed: u128,
    searches: usize,
}

impl Interner {
    pub fn new() -> Interner {
        let hasher = RandomState::default();
        let seed = u128::from(hasher.hash_one(0)) << 64 | u128::from(hasher.hash_one(1));
        Interner { slots: vec![EMPTY; 128], keys: Vec::new(), arena: Vec::new(), hasher, seed, searches: 0 }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn memory(&self) -> usize {
        if self.len() > MAX_KEYS || self.arena.len() > MAX_ARENA {
            // More than any budget, so that the owner spills; and small enough to add up.
            return usize::MAX >> 8;
        }
        (self.slots.len() + self.keys.capacity()) * size_of::<u128>() + self.arena.capacity()
    }

    /// Writes the number of each key to `numbers`.
    pub fn intern(&mut self, keys: Views<'_>, numbers: &mut [u32]) {
        let nulls = keys.nulls.filter(|nulls| nulls.null_count() > 0);
        self.searches = self.searches.saturating_add(numbers.len());
        let sparse = (self.len() * SPARSE_SLOTS_PER_KEY).next_power_of_two().min(MAX_SPARSE_SLOTS);
        if sparse > self.slots.len() && self.searches > sparse {
            self.refill(sparse);
        }
        let (mut hashes, mut looks_twice) = (NO_HASHES, false);
        for (index, (views, numbers)) in keys.views.chunks(STRIDE).zip(numbers.chunks_mut(STRIDE)).enumerate() {
            let nulls = nulls.map(|nulls| nulls.slice(index * STRIDE, views.len()));
            let is_valid = |row: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
            let long = stride::hash(views, self.seed, &mut hashes);
            long.for_each(|row| {
                if is_valid(row) {
                    hashes[row] = (self.hasher.hash_one(keys.long_bytes(views[row])) >> 32) as u32;
                }
            });
            let mut missed = long.clone();
            stride::probe(&self.slots, views, &hashes, looks_twice, numbers, &mut missed);
            looks_twice |= missed.count() - long.count() > CROWDED_MISSES;
            nulls.iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| missed.add(row, true)));
            self.fetch(&missed, &long, 0, &hashes);
            for block in 0..views.len().div_ceil(64) {
                self.fetch(&missed, &long, block + 1, &hashes);
                missed.for_each_in(block, |row| {
                    numbers[row] = match views[row] {
                        _ if !is_valid(row) => self.short(NULL, self.short_hash(NULL)),
                        view if view as u32 <= INLINE => self.short(view, hashes[row]),
                        view => self.long(keys.long_bytes(view), hashes[row]),
                    };
                });
            }
        }
    }

    /// Starts to load what a search for these rows needs next: later slots, and the bytes of a long key.
    #[inline(always)]
    fn fetch(&self, missed: &Rows, long: &Rows, block: usize, hashes: &Hashes) {
        if self.slots.len() < CACHED_SLOTS {
            return;
        }
        missed.for_each_in(block, |row| prefetch(self.slots.as_ptr().wrapping_add(self.first_choice(hashes[row]) ^ 4)));
        long.for_each_in(block, |row| {
            let [first, second] = [0, 1].map(|step| self.slots[self.first_choice(hashes[row]) ^ step]);
            let slot = select_unpredictable((second >> 32) as u32 == hashes[row], second, first);
            let place = select_unpredictable((slot >> 32) as u32 == hashes[row], (slot >> 64) as u64, 0);
            let (start, length) = (self.arena.as_ptr().wrapping_add((place >> 32) as usize), place as u32 as usize);
            [0, length].into_iter().for_each(|at| prefetch(start.wrapping_add(at)));
        });
    }

    #[inline(always)]
    fn short_hash(&self, view: u128) -> u32 {
        stride::short_hash(view, self.seed)
    }

    #[inline(always)]
    fn first_choice(&self, hash: u32) -> usize {
        hash as usize & (self.slots.len() - 1)
    }

    /// The number in the first slot that `matches`, or else the index of the empty slot that ends the search.
    #[inline(always)]
    fn probe(&self, hash: u32, matches: impl Fn(u128) -> bool) -> Result<u32, usize> {
        let (first, mut step) = (self.first_choice(hash), 0);
        loop {
            match self.slots[first ^ step] {
                slot if matches(slot) => return Ok(slot as u32 >> 4),
                EMPTY => return Err(first ^ step),
                _ => step += 1,
            }
        }
    }

    #[inline(always)]
    fn short(&mut self, view: u128, hash: u32) -> u32 {
        self.probe(hash, |slot| slot & !NUMBER == view).unwrap_or_else(|index| self.insert(index, view))
    }

    #[inline(always)]
    fn long(&mut self, bytes: &[u8], hash: u32) -> u32 {
        let head = LONG | u128::from(hash) << 32 | (bytes.len() as u128) << 64;
        let found = self.probe(hash, |slot| slot & !(NUMBER | OFFSET) == head && same(self.long_bytes(slot), bytes));
        found.unwrap_or_else(|index| {
            let offset = self.arena.len() as u128;
            self.arena.extend_from_slice(bytes);
            self.insert(index, head | offset << 96)
        })
    }

    fn long_bytes(&self, slot: u128) -> &[u8] {
        &self.arena[(slot >> 96) as usize..][..(slot >> 64) as u32 as usize]
    }

    #[inline]
    fn insert(&mut self, index: usize, key: u128) -> u32 {
        let number = self.keys.len() as u32;
        let slot = key | u128::from(number) << 4;
        self.slots[index] = slot;
        self.keys.push(slot);
        let eighths = if self.slots.len() < DENSE_SLOTS { 4 } else { 5 };
        if self.keys.len() > self.slots.len() / 8 * eighths {
            self.grow();
        }
        number
    }

    /// Makes `slots` slots. Keys that came early get their first choice, and they tend to be the frequent ones.
    fn refill(&mut self, slots: usize) {
        self.slots = vec![EMPTY; slots];
        let keys = std::mem::take(&mut self.keys);
        keys.chunks(STRIDE).for_each(|keys| self.place(keys));
        self.keys = keys;
    }

    /// In a large table, keys move in the order of their slots, so memory is read and written in order too, and those
    /// that had their first choice keep it.
    #[cold]
    fn grow(&mut self) {
        if self.slots.len() < CACHED_SLOTS {
            return self.refill(CACHED_SLOTS.min(self.slots.len() * 4));
        }
        let (larger, mut keys) = (large_table(self.slots.len() * 2, EMPTY), [0; STRIDE]);
        for slots in std::mem::replace(&mut self.slots, larger).chunks(STRIDE) {
            let mut count = 0;
            for &slot in slots {
                keys[count % STRIDE] = slot;
                count += usize::from(slot as u32 != EMPTY as u32);
            }
            self.place(&keys[..count]);
        }
    }

    /// Gives a slot to each of up to a stride of `keys`.
    fn place(&mut self, keys: &[u128]) {
        let mut hashes = NO_HASHES;
        stride::hash(&Vec::from_iter(keys.iter().map(|key| key & !NUMBER)), self.seed, &mut hashes);
        for (&key, &hash) in keys.iter().zip(&hashes) {
            if let Err(index) = self.probe(if key & TAG == LONG { (key >> 32) as u32 } else { hash }, |_| false) {
                self.slots[index] = key;
            }
        }
    }

    /// The bits that [`short_view`] was given for this key.
    pub fn short_bits(&self, number: u32) -> u128 {
        self.keys[number as usize] >> 32
    }

    /// Which of these keys are not null, if any is.
    pub fn nulls(&self, numbers: &[u32]) -> Option<NullBuffer> {
        let null = self.probe(self.short_hash(NULL), |slot| slot & TAG == NULL).ok()?;
        Some(BooleanBuffer::collect_bool(numbers.len(), |row| numbers[row] != null).into())
    }

    /// A copy of these keys.
    pub fn bytes(&self, numbers: &[u32]) -> BinaryViewArray {
        let mut data = Vec::new();
        let view = |&number: &u32| match self.keys[number as usize] {
            key if key & TAG == NULL => 0,
            key if key & TAG == LONG => {
                let offset = data.len() as u32;
                data.extend_from_slice(self.long_bytes(key));
                make_view(self.long_bytes(key), 0, offset)
            }
            key => key & !NUMBER,
        };
        let views: Vec<u128> = numbers.iter().map(view).collect();
        assert!(u32::try_from(data.len()).is_ok(), "a batch has 4 GiB of keys");
        // SAFETY: a short key is the valid view that it came as, and `make_view` made the others, over `data`, which is
        // short enough for their offsets.
        unsafe {
            BinaryViewArray::new_unchecked(views.into(), vec![Buffer::from_vec(data)].into(), self.nulls(numbers))
        }
    }
}

/// Compares keys of one length, of more than 12 bytes, without a call for the usual ones.
#[inline(always)]
fn same(a: &[u8], b: &[u8]) -> bool {
    let word = |bytes: &[u8], at: usize| bytes[at..].first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
    let differs = |at| word(a, at) ^ word(b, at);
    let last = a.len() - 8;
    if a.len() > 32 { a == b } else { differs(0) | differs(last.min(8)) | differs(last.min(16)) | differs(last) == 0 }
}
