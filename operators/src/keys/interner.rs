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
//! So one load and one comparison settle a short key, which most are.

use std::hash::BuildHasher;

use arrow::array::{BinaryViewArray, make_view};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use foldhash::fast::RandomState;

use super::hash::mix;
use crate::cpu::{large_table, prefetch};

const INLINE: u32 = 12;
const LONG: u128 = 13;
const NULL: u128 = 14;
const EMPTY: u128 = 15;
const TAG: u128 = 0xf;
const NUMBER: u128 = 0xffff_fff0;
const OFFSET: u128 = 0xffff_ffff << 96;

/// Half of what a slot can hold, so that the batch that crosses these limits still fits.
const MAX_KEYS: usize = 1 << 27;
const MAX_ARENA: usize = 1 << 31;

/// Up to this many slots stay in cache, and so are kept sparse, for fewer collisions.
const SPARSE_SLOTS: usize = 1 << 16;
const PREFETCH_DISTANCE: usize = 24;
/// The rows that are hashed, and then probed, together.
const STRIDE: usize = 1024;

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
    seeds: [u64; 2],
}

impl Interner {
    pub fn new() -> Interner {
        let hasher = RandomState::default();
        let seeds = [hasher.hash_one(0), hasher.hash_one(1)];
        Interner { slots: vec![EMPTY; 64], keys: Vec::new(), arena: Vec::new(), hasher, seeds }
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
        let mut hashes = [0; STRIDE + PREFETCH_DISTANCE];
        let mut rows = [0; STRIDE];
        for (stride, (views, numbers)) in keys.views.chunks(STRIDE).zip(numbers.chunks_mut(STRIDE)).enumerate() {
            let is_null = |row: usize| nulls.is_some_and(|nulls| nulls.is_null(stride * STRIDE + row));

            // The first two passes have no branch that depends on the data. They list the rows that need more.
            let mut long = 0;
            for (row, (&view, hash)) in views.iter().zip(&mut hashes).enumerate() {
                *hash = self.short_hash(view);
                rows[long % STRIDE] = row as u16;
                long += usize::from(view as u32 > INLINE);
            }
            for row in rows[..long].iter().map(|&row| usize::from(row)).filter(|&row| !is_null(row)) {
                hashes[row] = (self.hasher.hash_one(keys.long_bytes(views[row])) >> 32) as u32;
            }
            let mut missed = 0;
            let (slots, mask) = (self.slots.as_slice(), self.slots.len() - 1);
            for (row, (&view, number)) in views.iter().zip(numbers.iter_mut()).enumerate() {
                prefetch(slots.as_ptr().wrapping_add(hashes[row + PREFETCH_DISTANCE] as usize & mask));
                let slot = slots[hashes[row] as usize & mask];
                *number = slot as u32 >> 4;
                rows[missed % STRIDE] = row as u16;
                missed += usize::from((slot & !NUMBER != view) | (view as u32 > INLINE) | is_null(row));
            }

            for row in rows[..missed].iter().map(|&row| usize::from(row)) {
                numbers[row] = match views[row] {
                    _ if is_null(row) => self.short(NULL, self.short_hash(NULL)),
                    view if view as u32 <= INLINE => self.short(view, hashes[row]),
                    view => self.long(keys.long_bytes(view), hashes[row]),
                };
            }
        }
    }

    #[inline(always)]
    fn short_hash(&self, view: u128) -> u32 {
        let mixed = mix(view as u64 ^ self.seeds[0], (view >> 64) as u64 ^ self.seeds[1]);
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
    }

    /// The number in the first slot that `matches`, or else the index of the empty slot that ends the search.
    #[inline(always)]
    fn probe(&self, hash: u32, matches: impl Fn(u128) -> bool) -> Result<u32, usize> {
        let mask = self.slots.len() - 1;
        let mut index = hash as usize & mask;
        loop {
            match self.slots[index] {
                slot if matches(slot) => return Ok(slot as u32 >> 4),
                EMPTY => return Err(index),
                _ => index = (index + 1) & mask,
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
        if self.keys.len() * if self.slots.len() < SPARSE_SLOTS { 8 } else { 2 } > self.slots.len() {
            self.grow();
        }
        number
    }

    /// Keys go back in their first order, so the frequent ones, which came early, keep their first choice of slot.
    #[cold]
    fn grow(&mut self) {
        let len = self.slots.len() * 2;
        self.slots = Vec::new();
        self.slots = large_table(len, EMPTY);
        let mut hashes = [0; 32];
        for start in (0..self.keys.len()).step_by(hashes.len()) {
            for (&key, hash) in self.keys[start..].iter().zip(&mut hashes) {
                *hash = if key & TAG == LONG { (key >> 32) as u32 } else { self.short_hash(key & !NUMBER) };
                prefetch(&self.slots[*hash as usize & (len - 1)]);
            }
            for (&key, hash) in self.keys[start..].iter().zip(hashes) {
                if let Err(index) = self.probe(hash, |_| false) {
                    self.slots[index] = key;
                }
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
        // SAFETY: a short key is the valid view that it came as, and `make_view` made the others, over `data`.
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
