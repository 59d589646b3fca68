//! Parquet's mix of run lengths and bit packing, which holds dictionary codes and definition levels.

use std::mem::MaybeUninit;

use arrow::array::BooleanBufferBuilder;
use arrow::util::bit_chunk_iterator::UnalignedBitChunk;
use bytes::{Buf, Bytes};

use super::{cut_off, varint};
use crate::Outcome;

/// Packed numbers come in groups of this many, so a group has as many bytes as a number has bits.
const GROUP: usize = 8;

/// A sequence of numbers, read from the front.
#[derive(Default)]
pub(super) struct Hybrid {
    data: Bytes,
    width: usize,
    /// How many numbers are left in the present run.
    left: usize,
    /// The number that the run repeats, or `None` if it is packed.
    repeated: Option<u32>,
    /// The rest of a group that the last read ended in.
    spare: Vec<u32>,
}

impl Hybrid {
    pub fn new(data: Bytes, width: u8) -> Outcome<Hybrid> {
        if u32::from(width) > u32::BITS {
            return Err("a page has codes of more than 32 bits".into());
        }
        Ok(Hybrid { data, width: width.into(), ..Hybrid::default() })
    }

    /// Appends the next `count` numbers of one bit to `out`, and says how many were ones. A sequence is read either
    /// in this way or by [`Hybrid::read`].
    pub fn read_bits(&mut self, mut count: usize, out: &mut BooleanBufferBuilder) -> Outcome<usize> {
        let (before, wanted) = (out.len(), count);
        while count > 0 {
            self.find_run()?;
            let taken = count.min(self.left);
            if let Some(bit) = self.repeated {
                out.append_n(taken, bit != 0);
            } else {
                // A packed run is whole bytes, so what is left of it tells the place in the first one.
                let start = self.left.wrapping_neg() % 8;
                out.append_packed_range(start..start + taken, &self.data);
                self.data.advance((start + taken) / 8);
            }
            (count, self.left) = (count - taken, self.left - taken);
        }
        Ok(UnalignedBitChunk::new(out.as_slice(), before, wanted).count_ones())
    }

    /// Appends the next `count` numbers to `out`.
    pub fn read(&mut self, count: usize, out: &mut Vec<u32>) -> Outcome<()> {
        let end = out.len() + count;
        out.reserve(count + GROUP);
        out.append(&mut self.spare);
        while out.len() < end {
            self.find_run()?;
            let start = out.len();
            if let Some(number) = self.repeated {
                out.resize(end.min(start + self.left), number);
            } else {
                let groups = self.left.min(end - start).div_ceil(GROUP);
                unpack(&self.data, self.width, out.spare_capacity_mut()[..groups * GROUP].as_chunks_mut().0);
                // SAFETY: `unpack` sets all numbers of the groups that it is given.
                unsafe { out.set_len(start + groups * GROUP) };
                self.data.advance(self.data.len().min(groups * self.width));
                out.truncate(start + self.left);
            }
            self.left -= out.len() - start;
        }
        self.spare.extend(out.drain(end..));
        Ok(())
    }

    #[inline]
    fn find_run(&mut self) -> Outcome<()> {
        while self.left == 0 {
            let (header, rest) = varint(&self.data).ok_or_else(cut_off)?;
            self.data.advance(self.data.len() - rest.len());
            let count = usize::try_from(header >> 1)?;
            (self.left, self.repeated) = if header & 1 == 0 {
                (count, Some(self.data.try_get_uint_le(self.width.div_ceil(8)).map_err(|_| cut_off())? as u32))
            } else {
                // Some writers leave out the padding of the last group.
                let stored = (self.data.len() * 8).checked_div(self.width).unwrap_or(usize::MAX);
                (count.saturating_mul(GROUP).min(stored), None)
            };
        }
        Ok(())
    }
}

type Group = [MaybeUninit<u32>; GROUP];

fn unpack(data: &[u8], width: usize, groups: &mut [Group]) {
    #[cfg(target_arch = "x86_64")]
    if width <= avx2::MAX_WIDTH && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has this feature.
        let done = unsafe { avx2::unpack(data, width, groups) };
        return unpack_portably(&data[done * width..], width, &mut groups[done..]);
    }
    unpack_portably(data, width, groups);
}

fn unpack_portably(data: &[u8], width: usize, groups: &mut [Group]) {
    for (index, number) in groups.as_flattened_mut().iter_mut().enumerate() {
        let rest = data.get(index * width / 8..).unwrap_or_default();
        let word = match rest.first_chunk() {
            Some(word) => u64::from_le_bytes(*word),
            None => rest.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)),
        };
        number.write((word >> (index * width % 8) & ((1 << width) - 1)) as u32);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    /// A wider number could span five bytes.
    pub const MAX_WIDTH: usize = 25;

    /// Unpacks the groups that are not too near the end of `data`, and says how many those were.
    #[target_feature(enable = "avx2")]
    pub fn unpack(data: &[u8], width: usize, groups: &mut [super::Group]) -> usize {
        // Each half of a vector loads its own bytes; then each number picks the four that hold it.
        let (half, all) = (width / 2, |number: usize| _mm256_set1_epi32(number as i32));
        let bits = _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), all(width));
        let bytes = _mm256_sub_epi32(_mm256_srli_epi32::<3>(bits), _mm256_blend_epi32::<0xf0>(all(0), all(half)));
        let picks = _mm256_add_epi32(_mm256_mullo_epi32(bytes, all(0x0101_0101)), all(0x0302_0100));
        let (shifts, mask) = (_mm256_and_si256(bits, all(7)), all((1 << width) - 1));
        for (index, group) in groups.iter_mut().enumerate() {
            let Some(bytes) = data.get(index * width..index * width + half + 16) else { return index };
            // SAFETY: `bytes` has 16 bytes from either start, `group` has 32, and nothing needs alignment.
            unsafe {
                let loaded = _mm256_loadu2_m128i(bytes[half..].as_ptr().cast(), bytes.as_ptr().cast());
                let numbers = _mm256_and_si256(_mm256_srlv_epi32(_mm256_shuffle_epi8(loaded, picks), shifts), mask);
                _mm256_storeu_si256(group.as_mut_ptr().cast(), numbers);
            }
        }
        groups.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_unpacking_give_the_bits_in_order() {
        let mut random = fastrand::Rng::with_seed(2);
        for width in 0..=32 {
            let data: Vec<u8> = (0..width * 40).map(|_| random.u8(..)).collect();
            let bit = |at: usize| u32::from(data[at / 8] >> (at % 8) & 1);
            let number = |index: usize| (0..width).map(|place| bit(index * width + place) << place).sum();
            let expected: Vec<u32> = (0..40 * GROUP).map(number).collect();
            for unpack in [unpack, unpack_portably] {
                let mut groups = [[MaybeUninit::new(0); GROUP]; 40];
                unpack(&data, width, &mut groups);
                // SAFETY: all were set from the start.
                assert_eq!(unsafe { groups.as_flattened().assume_init_ref() }, expected);
            }
        }
    }

    #[test]
    fn numbers_that_are_not_there_are_an_error() {
        // Two fives, then a group of three-bit numbers that has only its first byte.
        let mut numbers = Hybrid::new(Bytes::from_static(&[4, 5, 3, 0b0001_0001]), 3).unwrap();
        let mut out = Vec::new();
        numbers.read(4, &mut out).unwrap();
        assert_eq!(out, [5, 5, 1, 2]);
        assert!(numbers.read(1, &mut out).is_err());
    }
}
