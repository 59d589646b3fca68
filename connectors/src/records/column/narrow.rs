//! Reads integers of up to sixteen bytes four at a time, on processors with AVX2.
//!
//! A lane holds the eight bytes that end where a cell does, so that its digits are already aligned to the right.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Partial;
use super::vector::by_groups;
use crate::records::table::Cell;

const LANES: usize = 4;
/// The cells that show which length a column has.
const SAMPLE: usize = 8;

/// The integers in their plain spelling, or `None` if the processor lacks the means.
pub(super) fn integers(bytes: &[u8], cells: &[Cell]) -> Option<Partial<i64>> {
    if !is_x86_feature_detected!("avx2") {
        return None;
    }
    let is_long = cells.iter().take(SAMPLE).any(|cell| cell.len() > 8);
    // SAFETY: the processor has the feature.
    Some(unsafe { if is_long { read::<true>(bytes, cells) } else { read::<false>(bytes, cells) } })
}

/// Reads cells of up to eight bytes or, if they are `LONG`, sixteen.
#[target_feature(enable = "avx2")]
fn read<const LONG: bool>(bytes: &[u8], cells: &[Cell]) -> Partial<i64> {
    by_groups(cells, |group: &[Cell; LANES]| {
        let (reach, zero) = (if LONG { 16 } else { 8 }, all(0));
        if group.iter().any(|cell| !(reach..=bytes.len()).contains(&(cell.end as usize))) {
            return ([0; LANES], 0);
        }
        let before = |back: usize| {
            // SAFETY: each cell ends within `bytes`, and at least `back`, which is 8 or more, after their start.
            let word =
                |cell: Cell| unsafe { bytes.as_ptr().add(cell.end as usize - back).cast::<i64>().read_unaligned() };
            let [a, b, c, d] = [word(group[0]), word(group[1]), word(group[2]), word(group[3])];
            _mm256_xor_si256(_mm256_setr_epi64x(a, b, c, d), _mm256_set1_epi8(b'0' as i8))
        };
        // SAFETY: the types have one size, `Cell` has no padding, and any bits are valid in both.
        let bounds = unsafe { transmute::<[Cell; LANES], __m256i>(*group) };
        let len = _mm256_sub_epi64(_mm256_srli_epi64::<32>(bounds), _mm256_and_si256(bounds, all(u32::MAX.into())));
        let (low, high) = (before(8), if LONG { before(16) } else { zero });

        // A shift of 64 bits or more, or of less than none, gives zero.
        let unused = |len, width| _mm256_slli_epi64::<3>(_mm256_sub_epi64(all(width), len));
        let first = |len| {
            let from_low = _mm256_srlv_epi64(low, unused(len, 8));
            let from_high = if LONG { _mm256_srlv_epi64(high, unused(len, 16)) } else { zero };
            _mm256_and_si256(_mm256_or_si256(from_low, from_high), all(0xff))
        };
        let negative = _mm256_cmpeq_epi64(first(len), all((b'-' ^ b'0').into()));
        let count = _mm256_add_epi64(len, negative);
        let digits = |text, unused| _mm256_and_si256(text, _mm256_sllv_epi64(all(-1), unused));
        let low = digits(low, _mm256_max_epi32(unused(count, 8), zero));
        let high = if LONG { digits(high, unused(count, 16)) } else { zero };

        let others = _mm256_subs_epu8(_mm256_max_epu8(low, high), _mm256_set1_epi8(9));
        let padded = _mm256_and_si256(_mm256_cmpeq_epi64(first(count), zero), _mm256_cmpgt_epi64(len, all(1)));
        let wrong = _mm256_or_si256(padded, _mm256_cmpgt_epi64(len, all(reach as i64)));
        let right = _mm256_and_si256(_mm256_cmpeq_epi64(others, zero), _mm256_cmpgt_epi64(count, zero));
        let size = _mm256_add_epi64(_mm256_mul_epu32(value(high), all(100_000_000)), value(low));
        let values = _mm256_sub_epi64(_mm256_xor_si256(size, negative), negative);
        let right = _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_andnot_si256(wrong, right)));
        // SAFETY: the types have one size, and any bits are valid in both.
        (unsafe { transmute::<__m256i, [i64; LANES]>(values) }, right as u8)
    })
}

/// The value of each lane's eight digits.
#[inline]
#[target_feature(enable = "avx2")]
fn value(digits: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(10 | 1 << 8));
    let fours = _mm256_madd_epi16(pairs, _mm256_set1_epi32(100 | 1 << 16));
    _mm256_add_epi64(_mm256_mul_epu32(fours, all(10_000)), _mm256_srli_epi64::<32>(fours))
}

#[inline]
#[target_feature(enable = "avx2")]
fn all(value: i64) -> __m256i {
    _mm256_set1_epi64x(value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::number::plain_integer;

    #[test]
    fn vectors_agree_with_the_scalar_reader() {
        let mut random = fastrand::Rng::with_seed(11);
        let alphabet = b"0123456789012345678901234567890123456789012345678901234567890999---./:\xb5";
        let bytes: Vec<u8> = (0..5000).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
        for longest in [8, 16] {
            let mut cells = vec![Cell::new(100, 100 + longest); SAMPLE];
            for _ in 0..30_001 {
                let start = random.usize(..=bytes.len());
                cells.push(Cell::new(start, bytes.len().min(start + random.usize(..19))));
            }
            let Some(found) = integers(&bytes, &cells) else { return };
            let read = Vec::from_iter((0..cells.len()).filter(|row| found.left.binary_search(row).is_err()));
            assert!((2..=longest).all(|len| read.iter().any(|&row| cells[row].len() == len && found.values[row] < 0)));
            read.iter().for_each(|&row| assert_eq!(Some(found.values[row]), plain_integer(&bytes, cells[row])));
        }
    }
}
