//! `approx_count_distinct`, by HyperLogLog, with a standard error of about 1.2%.
//!
//! A sketch depends only on the set of values that went into it, so the order of merges can't change a result.
//! The hash is fixed, since sketches travel in checkpoints and between machines.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, LargeBinaryBuilder};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use millrun_engine::{Result, Usage};

use super::distinct::equality_codec;
use super::key::{Bytes, Codec, Form, Key, float_of};
use super::slots::Slots;
use super::{Accumulator, Aggregate};

const INDEX_BITS: u32 = 13;
const REGISTERS: usize = 1 << INDEX_BITS;
const RANK_BITS: u32 = 6;
const RANK_MASK: u32 = (1 << RANK_BITS) - 1;
/// The low bits of a hash, which give its rank. A token keeps the others.
const RANKED_BITS: u32 = 32 + RANK_BITS;
const INLINE_SLOTS: usize = 4;
/// Up to here tokens are kept and counted, which is all but exact. They take fewer bytes than registers do,
/// and that tells the two apart in exported state.
const MOST_TOKENS: usize = 768;

pub(super) struct ApproxCountDistinct;

impl Aggregate for ApproxCountDistinct {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let codec = equality_codec("approx_count_distinct", arguments)?;
        Ok(Box::new(Sketches { codec, slots: Slots::new(Sketch::Few(0, [0; INLINE_SLOTS])), heap: 0 }))
    }

    fn usage(&self, _index: usize) -> Usage {
        Usage::Kept
    }
}

/// The finalizer of SplitMix64.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

fn hash_integer(value: i128) -> u64 {
    i64::try_from(value).map_or_else(|_| mix(mix((value >> 64) as u64) ^ value as u64), |value| mix(value as u64))
}

/// A whole float hashes as the integer does, so that a column may widen midway.
fn hash_float(value: f64) -> u64 {
    let whole = value as i64;
    if whole as f64 == value { mix(whole as u64) } else { mix(mix(value.to_bits())) }
}

fn hash_bytes(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<8>();
    let hash = words.iter().fold(mix(bytes.len() as u64), |hash, word| mix(hash ^ u64::from_le_bytes(*word)));
    mix(hash ^ rest.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)))
}

/// The top bits of `hash`, which start with its register's index, followed by its rank. It is never 0.
fn token(hash: u64) -> u32 {
    ((hash >> RANKED_BITS) as u32) << RANK_BITS | (hash.trailing_zeros().min(RANKED_BITS) + 1)
}

/// A small sketch is a count and a hash set of tokens, in which 0 is a free slot. At most three slots in four are used.
#[derive(Clone)]
enum Sketch {
    Few(u16, [u32; INLINE_SLOTS]),
    Many(u16, Box<[u32]>),
    Registers(Box<[u8; REGISTERS]>),
}

/// The slot that holds `token`, or the free one where it belongs.
#[inline]
fn slot_of(slots: &mut [u32], token: u32) -> &mut u32 {
    let mask = slots.len() - 1;
    let mut index = (token >> RANK_BITS) as usize & mask;
    while slots[index] != token && slots[index] != 0 {
        index = (index + 1) & mask;
    }
    &mut slots[index]
}

fn raise(registers: &mut [u8; REGISTERS], token: u32) {
    let register = &mut registers[(token >> (u32::BITS - INDEX_BITS)) as usize];
    *register = (*register).max((token & RANK_MASK) as u8);
}

impl Sketch {
    fn tokens(&self) -> impl Iterator<Item = u32> {
        let slots: &[u32] = match self {
            Sketch::Few(_, slots) => slots,
            Sketch::Many(_, slots) => slots,
            Sketch::Registers(_) => &[],
        };
        slots.iter().copied().filter(|&token| token != 0)
    }

    fn heap(&self) -> usize {
        match self {
            Sketch::Few(..) => 0,
            Sketch::Many(_, slots) => size_of_val(&**slots),
            Sketch::Registers(_) => REGISTERS,
        }
    }

    /// Adds `token`, and to `heap` the bytes that this takes.
    #[inline]
    fn insert(&mut self, token: u32, heap: &mut usize) {
        let (count, slots): (_, &mut [u32]) = match self {
            Sketch::Few(count, slots) => (count, slots),
            Sketch::Many(count, slots) => (count, slots),
            Sketch::Registers(registers) => return raise(registers, token),
        };
        let size = slots.len();
        *count += u16::from(std::mem::replace(slot_of(slots, token), token) != token);
        let count = *count;
        if usize::from(count) > size / 4 * 3 {
            *heap -= self.heap();
            self.grow(count, size * 4);
            *heap += self.heap();
        }
    }

    #[cold]
    fn grow(&mut self, count: u16, size: usize) {
        if usize::from(count) > MOST_TOKENS {
            return self.change_registers(|_| {});
        }
        let mut slots = vec![0; size];
        self.tokens().for_each(|token| *slot_of(&mut slots, token) = token);
        *self = Sketch::Many(count, slots.into());
    }

    /// Turns the tokens, if it still has those, into registers, and applies `change`.
    fn change_registers(&mut self, change: impl FnOnce(&mut [u8; REGISTERS])) {
        if let Sketch::Registers(registers) = self {
            return change(registers);
        }
        let mut registers = Box::new([0; REGISTERS]);
        self.tokens().for_each(|token| raise(&mut registers, token));
        change(&mut registers);
        *self = Sketch::Registers(registers);
    }

    fn merge(&mut self, exported: &[u8], heap: &mut usize) {
        if exported.len() == REGISTERS {
            *heap += REGISTERS - self.heap();
            self.change_registers(|own| own.iter_mut().zip(exported).for_each(|(own, &rank)| *own = rank.max(*own)));
        } else {
            exported.as_chunks().0.iter().for_each(|&token| self.insert(u32::from_le_bytes(token), heap));
        }
    }

    /// For registers this is Otmar Ertl's improved estimator, which needs no table of biases.
    fn estimate(&self) -> i64 {
        let registers = match self {
            Sketch::Few(count, _) | Sketch::Many(count, _) => return i64::from(*count),
            Sketch::Registers(registers) => registers,
        };
        let mut histogram = [0_u32; 1 << RANK_BITS];
        registers.iter().for_each(|&rank| histogram[usize::from(rank) & RANK_MASK as usize] += 1);
        let size = REGISTERS as f64;
        let raised = histogram[1..].iter().rev().fold(0.0, |sum, &count| (sum + f64::from(count)) / 2.0);
        // The share of the untouched registers: x + x^2 + 2x^4 + 4x^8 + ..., whose later terms vanish.
        let mut power = f64::from(histogram[0]) / size;
        let mut untouched = power;
        for step in 0..20 {
            power *= power;
            untouched += power * f64::from(1 << step);
        }
        (size * size / (2.0 * std::f64::consts::LN_2 * (raised + size * untouched))).round() as i64
    }
}

struct Sketches {
    codec: Codec,
    slots: Slots<Sketch>,
    heap: usize,
}

impl Sketches {
    fn tokens<K: Key>(
        &self,
        array: &ArrayRef,
        hash: impl Fn(&K::View) -> u64,
    ) -> Result<(Vec<u32>, Option<NullBuffer>)> {
        let (keys, nulls) = self.codec.read::<K>(array)?;
        Ok(((0..array.len()).map(|row| token(hash(K::at(&keys, row)))).collect(), nulls))
    }
}

impl Accumulator for Sketches {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let array = &arguments[0];
        let (tokens, nulls) = match self.codec.form {
            Form::Word if self.codec.data_type.is_floating() => {
                self.tokens::<i64>(array, |&key| hash_float(float_of(key)))?
            }
            Form::Word => self.tokens::<i64>(array, |&key| hash_integer(key.into()))?,
            Form::Wide => self.tokens::<i128>(array, |&key| hash_integer(key))?,
            Form::Bytes => self.tokens::<Bytes>(array, hash_bytes)?,
        };
        let sketches = self.slots.grown(group_count);
        for (row, (&group, token)) in groups.iter().zip(tokens).enumerate() {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                sketches[group as usize].insert(token, &mut self.heap);
            }
        }
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        let sketches = self.slots.grown(group_count);
        for (&group, exported) in groups.iter().zip(state[0].as_binary::<i64>()) {
            sketches[group as usize].merge(exported.unwrap_or_default(), &mut self.heap);
        }
        Ok(())
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        let mut state = LargeBinaryBuilder::with_capacity(groups.len(), 0);
        let mut bytes = Vec::new();
        for sketch in self.slots.select(groups) {
            if let Sketch::Registers(registers) = sketch {
                state.append_value(&registers[..]);
            } else {
                bytes.clear();
                bytes.extend(sketch.tokens().flat_map(u32::to_le_bytes));
                state.append_value(&bytes);
            }
        }
        Ok(vec![Arc::new(state.finish())])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(self.slots.select(groups).map(Sketch::estimate))))
    }

    fn memory(&self) -> usize {
        self.slots.memory() + self.heap
    }
}
