//! The passes of a look-up that treat all keys alike. No branch depends on a key, so the loads of slots overlap.

use crate::cpu::prefetch;

/// The rows that are hashed, and then probed, together.
pub const STRIDE: usize = 1024;
/// The longest key that a view or a slot holds itself.
pub const INLINE: u32 = arrow::array::MAX_INLINE_VIEW_LEN;
/// The bits of a slot that hold its key's number.
pub const NUMBER: u128 = 0xffff_fff0;

const PREFETCH_DISTANCE: usize = 96;
const ODD: u32 = 0x9e37_79b1;

/// The hashes of a stride, and room to look ahead past its end.
pub type Hashes = [u32; STRIDE + PREFETCH_DISTANCE];
pub const NO_HASHES: Hashes = [0; STRIDE + PREFETCH_DISTANCE];

/// Some of the rows of a stride, as bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows([u8; STRIDE / 8]);

impl Rows {
    const NONE: Rows = Rows([0; STRIDE / 8]);

    pub fn add(&mut self, row: usize, is_member: bool) {
        self.0[row / 8] |= u8::from(is_member) << (row % 8);
    }

    pub fn count(&self) -> usize {
        self.0.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word).count_ones() as usize).sum()
    }

    /// Visits those of the 64 rows of a `block`. There are none past the stride.
    #[inline(always)]
    pub fn for_each_in(&self, block: usize, mut visit: impl FnMut(usize)) {
        let mut rest = self.0.as_chunks().0.get(block).map_or(0, |word| u64::from_le_bytes(*word));
        while rest != 0 {
            visit(block * 64 + rest.trailing_zeros() as usize);
            rest &= rest - 1;
        }
    }

    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(usize)) {
        (0..STRIDE / 64).for_each(|block| self.for_each_in(block, &mut visit));
    }
}

/// The sum of two products of seeded words, which no choice of keys makes collide, stirred.
#[inline(always)]
pub fn short_hash(view: u128, seed: u128) -> u32 {
    let word = |index: u32| u64::from(((view >> (32 * index)) as u32).wrapping_add((seed >> (32 * index)) as u32));
    let sum = (word(0) * word(1)).wrapping_add(word(2) * word(3));
    let stirred = (sum as u32 ^ (sum >> 32) as u32).wrapping_mul(ODD);
    stirred ^ stirred >> 15
}

/// Hashes each of `views` as a short key, and gives the rows that are long.
pub fn hash(views: &[u128], seed: u128, hashes: &mut Hashes) -> Rows {
    let (mut long, mut done) = (Rows::NONE, 0);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has this feature.
        done = unsafe { avx2::hash(views, seed, hashes, &mut long) };
    }
    for row in done..views.len() {
        hashes[row] = short_hash(views[row], seed);
        long.add(row, views[row] as u32 > INLINE);
    }
    long
}

/// Gives each row the number in its first choice of `slots` or, if it looks `twice`, its second, or adds it to `missed`. A
/// long key must be there already.
pub fn probe(slots: &[u128], views: &[u128], hashes: &Hashes, twice: bool, numbers: &mut [u32], missed: &mut Rows) {
    let (mask, mut done) = (slots.len() - 1, 0);
    let fetch = |row: usize| prefetch(slots.as_ptr().wrapping_add(hashes[row] as usize & mask));
    (0..PREFETCH_DISTANCE).for_each(fetch);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let probe = if twice { avx2::probe::<true> } else { avx2::probe::<false> };
        // SAFETY: the processor has this feature.
        done = unsafe { probe(slots, views, hashes, numbers, missed) };
    }
    for row in done..views.len() {
        fetch(row + PREFETCH_DISTANCE);
        let [first, second] =
            [0, usize::from(twice)].map(|step| slots[hashes[row] as usize & mask ^ step] ^ views[row]);
        let difference = if first & !NUMBER == 0 { first } else { second };
        numbers[row] = difference as u32 >> 4;
        missed.add(row, difference & !NUMBER != 0);
    }
}

/// Each function takes eight rows at a time, and says how many it took in all.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::array::from_fn;
    use std::mem::transmute;

    use super::*;

    /// Up to this many slots are in the cache anyway.
    const CACHED_SLOTS: usize = 1 << 13;

    #[inline]
    #[target_feature(enable = "avx2")]
    fn pair(low: &u128, high: &u128) -> __m256i {
        // SAFETY: each is 16 readable bytes.
        unsafe { _mm256_loadu2_m128i((&raw const *high).cast(), (&raw const *low).cast()) }
    }

    #[inline]
    fn numbers(vector: __m256i) -> [u32; 8] {
        // SAFETY: both are 32 bytes, of which any are valid.
        unsafe { transmute(vector) }
    }

    /// Of two vectors with 64 bits for each of the rows 0, 1, 4, 5 and 2, 3, 6, 7: the low and the high 32, by row.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn halves(a: __m256i, b: __m256i) -> (__m256i, __m256i) {
        let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
        (_mm256_castps_si256(_mm256_shuffle_ps::<0x88>(a, b)), _mm256_castps_si256(_mm256_shuffle_ps::<0xdd>(a, b)))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn signs(vector: __m256i) -> u8 {
        _mm256_movemask_ps(_mm256_castsi256_ps(vector)) as u8
    }

    #[target_feature(enable = "avx2")]
    pub fn hash(views: &[u128], seed: u128, hashes: &mut Hashes, long: &mut Rows) -> usize {
        let (seed, blocks) = (pair(&seed, &seed), views.as_chunks::<8>().0);
        for ((views, hashes), long) in blocks.iter().zip(hashes.as_chunks_mut().0).zip(&mut long.0) {
            let views: [_; 4] = from_fn(|row| pair(&views[row], &views[row + 4]));
            let sums = |a, b| {
                let [a, b] = [a, b].map(|view| _mm256_add_epi32(view, seed));
                let [a, b] = [a, b].map(|words| _mm256_mul_epu32(words, _mm256_srli_epi64::<32>(words)));
                _mm256_add_epi64(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b))
            };
            let (low, high) = halves(sums(views[0], views[1]), sums(views[2], views[3]));
            let stirred = _mm256_mullo_epi32(_mm256_xor_si256(low, high), _mm256_set1_epi32(ODD as i32));
            *hashes = numbers(_mm256_xor_si256(stirred, _mm256_srli_epi32::<15>(stirred)));
            let lengths =
                halves(_mm256_unpacklo_epi64(views[0], views[1]), _mm256_unpacklo_epi64(views[2], views[3])).0;
            *long = !signs(_mm256_cmpeq_epi32(_mm256_min_epu32(lengths, _mm256_set1_epi32(INLINE as i32)), lengths));
        }
        blocks.len() * 8
    }

    #[target_feature(enable = "avx2")]
    pub fn probe<const TWICE: bool>(
        slots: &[u128],
        views: &[u128],
        hashes: &Hashes,
        found: &mut [u32],
        missed: &mut Rows,
    ) -> usize {
        let Some(mask) = slots.len().checked_sub(1) else { return 0 };
        let slot = |hash: u32| &slots[hash as usize & mask];
        let (blocks, hashes) = (views.as_chunks::<8>().0, hashes.as_chunks::<8>().0);
        let rows = blocks.iter().zip(found.as_chunks_mut().0).zip(&mut missed.0);
        for (((views, found), missed), (hashes, ahead)) in rows.zip(hashes.iter().zip(&hashes[PREFETCH_DISTANCE / 8..]))
        {
            if slots.len() > CACHED_SLOTS {
                ahead.iter().for_each(|&hash| prefetch(slot(hash)));
            }
            // The number in each row's slot at this `step` of its search, and whether that slot has its key.
            let compare = |step: u32| {
                let [a, b, c, d] = from_fn(|row| {
                    let slots = pair(slot(hashes[row] ^ step), slot(hashes[row + 4] ^ step));
                    _mm256_xor_si256(slots, pair(&views[row], &views[row + 4]))
                });
                let (first, second) = halves(_mm256_unpacklo_epi64(a, b), _mm256_unpacklo_epi64(c, d));
                let (third, fourth) = halves(_mm256_unpackhi_epi64(a, b), _mm256_unpackhi_epi64(c, d));
                let difference = [second, third, fourth]
                    .into_iter()
                    .fold(_mm256_slli_epi32::<28>(first), |a, b| _mm256_or_si256(a, b));
                (_mm256_srli_epi32::<4>(first), _mm256_cmpeq_epi32(difference, _mm256_setzero_si256()))
            };
            let (mut number, mut is_found) = compare(0);
            if TWICE {
                let (other, is_other) = compare(1);
                (number, is_found) = (_mm256_blendv_epi8(other, number, is_found), _mm256_or_si256(is_found, is_other));
            }
            *found = numbers(number);
            *missed |= !signs(is_found);
        }
        blocks.len() * 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_taken_together_fare_as_they_do_alone() {
        let mut random = fastrand::Rng::with_seed(9);
        let (seed, mut slots) = (random.u128(..), vec![0; 1 << 14]);
        let views: Vec<u128> = (0..1021).map(|_| random.u128(..) << 32 | random.u128(..20)).collect();
        for (number, &view) in views.iter().enumerate() {
            let damage = u128::from(random.bool()) << random.u32(..128);
            slots[(short_hash(view, seed) as usize % (1 << 14)) ^ (number % 2)] =
                (view | (number as u128) << 4) ^ damage;
        }
        let look_up = |views: &[u128], twice| {
            let (mut hashes, mut numbers) = (NO_HASHES, vec![0; views.len()]);
            let mut rows = hash(views, seed, &mut hashes);
            probe(&slots, views, &hashes, twice, &mut numbers, &mut rows);
            let mut missed = vec![false; views.len()];
            rows.for_each(|row| missed[row] = true);
            hashes.into_iter().zip(numbers).zip(missed).collect::<Vec<_>>()
        };
        for twice in [false, true] {
            assert_eq!(look_up(&views, twice), Vec::from_iter(views.chunks(1).flat_map(|view| look_up(view, twice))));
        }
    }
}
