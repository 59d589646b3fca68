//! Reads integers of up to sixteen digits, such as times since 1970, in one vector each.

use super::Partial;
use crate::records::table::Cell;

/// The positive integers in their plain spelling, or `None` if another way is quicker.
#[cfg(target_arch = "x86_64")]
pub(super) fn integers(bytes: &[u8], cells: &[Cell]) -> Option<Partial<i64>> {
    let pays = cells.first().is_some_and(|cell| (9..=16).contains(&cell.len()) && cell.of(bytes)[0].is_ascii_digit());
    // SAFETY: the processor has the feature.
    (pays && std::arch::is_x86_feature_detected!("sse4.1")).then(|| unsafe { read(bytes, cells) })
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn integers(_: &[u8], _: &[Cell]) -> Option<Partial<i64>> {
    None
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.1")]
fn read(bytes: &[u8], cells: &[Cell]) -> Partial<i64> {
    use std::arch::x86_64::*;

    // SAFETY: the types have one size, and any bits are valid in both.
    let vector = |bytes: [u8; 16]| unsafe { std::mem::transmute::<[u8; 16], __m128i>(bytes) };
    // For each length from 1, the bytes at the end of a vector that a cell takes.
    let masks: [__m128i; 16] = std::array::from_fn(|less| vector((u128::MAX << (8 * (15 - less))).to_le_bytes()));
    let (mut values, mut left) = (vec![0; cells.len()], Vec::new());
    for (row, (cell, value)) in cells.iter().zip(&mut values).enumerate() {
        let text = bytes.get(..cell.end as usize).and_then(|bytes| bytes.last_chunk::<16>());
        let (Some(text), len @ 1..=16) = (text, cell.len()) else {
            left.push(row);
            continue;
        };
        let digits = _mm_and_si128(_mm_xor_si128(vector(*text), _mm_set1_epi8(b'0' as i8)), masks[len - 1]);
        let others = _mm_subs_epu8(digits, _mm_set1_epi8(9));
        if _mm_testz_si128(others, others) == 0 || text[16 - len] == b'0' {
            left.push(row);
            continue;
        }
        let pairs = _mm_maddubs_epi16(digits, _mm_set1_epi16(10 | 1 << 8));
        let fours = _mm_madd_epi16(pairs, _mm_set1_epi32(100 | 1 << 16));
        let eights =
            _mm_cvtsi128_si64(_mm_madd_epi16(_mm_packus_epi32(fours, fours), _mm_set1_epi32(10_000 | 1 << 16)));
        *value = (eights & 0xffff_ffff) * 100_000_000 + (eights >> 32);
    }
    Partial { values, left }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::number::plain_integer;

    #[test]
    fn the_vector_agrees_with_the_scalar_reader() {
        let mut random = fastrand::Rng::with_seed(11);
        let alphabet = b"0123456789012345678901234567890123456789012345678901234567890999-./:\xb5";
        let mut bytes = b"1704067200000".to_vec();
        bytes.extend((0..5000).map(|_| alphabet[random.usize(..alphabet.len())]));
        let mut cells = vec![Cell::new(0, 13)];
        for _ in 0..20_000 {
            let start = random.usize(..=bytes.len());
            cells.push(Cell::new(start, bytes.len().min(start + random.usize(..19))));
        }
        let Some(found) = integers(&bytes, &cells) else { return };
        let read = Vec::from_iter((0..cells.len()).filter(|row| found.left.binary_search(row).is_err()));
        assert!((1..=16).all(|len| read.iter().any(|&row| cells[row].len() == len)));
        read.iter().for_each(|&row| assert_eq!(Some(found.values[row]), plain_integer(&bytes, cells[row])));
    }
}
