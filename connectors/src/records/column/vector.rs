//! Reads short numbers eight at a time, on processors with AVX-512.
//!
//! A lane holds the eight bytes that end where a cell does, so that its digits are already aligned to the right.

#[cfg(not(target_arch = "x86_64"))]
pub(super) use scalar::{floats, integers};
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{floats, integers};

/// `read` gives a group's values, and a bit for each that is right.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn by_groups<T: Copy + Default, const LANES: usize>(
    cells: &[crate::records::table::Cell],
    read: impl Fn(&[crate::records::table::Cell; LANES]) -> ([T; LANES], u8),
) -> super::Partial<T> {
    let (groups, mut left) = (cells.as_chunks().0, Vec::new());
    let mut values: Vec<[T; LANES]> = Vec::with_capacity(groups.len() + 1);
    for (index, (slot, group)) in values.spare_capacity_mut().iter_mut().zip(groups).enumerate() {
        let (group, right) = read(group);
        let mut wrong = !right & (u8::MAX >> (8 - LANES));
        while wrong != 0 {
            super::note(&mut left, index * LANES + wrong.trailing_zeros() as usize);
            wrong &= wrong - 1;
        }
        slot.write(group);
    }
    // SAFETY: the loop wrote each group.
    unsafe { values.set_len(groups.len()) };
    let mut values = values.into_flattened();
    left.extend(values.len()..cells.len());
    values.resize(cells.len(), T::default());
    super::Partial { values, left }
}

#[cfg(not(target_arch = "x86_64"))]
mod scalar {
    use crate::records::column::Partial;
    use crate::records::table::Cell;

    pub fn integers(_: &[u8], _: &[Cell]) -> Option<Partial<i64>> {
        None
    }

    pub fn floats(_: &[u8], _: &[Cell], _: u8) -> Option<Partial<f64>> {
        None
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::by_groups;
    use crate::records::column::Partial;
    use crate::records::table::Cell;

    const LANES: usize = 8;

    /// Whether the processor can, and the column's first cells are short enough to make it pay.
    fn pays(cells: &[Cell], longest: usize) -> bool {
        let available = has!("avx512f") && has!("avx512bw") && has!("avx512cd") && has!("avx512dq");
        available && cells.iter().take(LANES).all(|cell| cell.len() <= longest)
    }

    /// The short integers in their plain spelling, or `None` if another way is quicker.
    pub fn integers(bytes: &[u8], cells: &[Cell]) -> Option<Partial<i64>> {
        // SAFETY: `pays` found the features.
        let wide = pays(cells, 8).then(|| unsafe { read_integers(bytes, cells) });
        wide.or_else(|| crate::records::column::narrow::integers(bytes, cells))
    }

    /// Likewise, those of up to eight bytes, with or without `mark` and up to seven more digits.
    pub fn floats(bytes: &[u8], cells: &[Cell], mark: u8) -> Option<Partial<f64>> {
        // SAFETY: `pays` found the features.
        pays(cells, 16).then(|| unsafe { read_floats(bytes, cells, mark) })
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq")]
    fn read_integers(bytes: &[u8], cells: &[Cell]) -> Partial<i64> {
        by_groups(cells, |group| {
            let (end, len) = bounds(group);
            let digits = Digits::before(bytes, end, len);
            let (whole, negative) = digits.fill(len);
            let minus_zero = negative & _mm512_testn_epi64_mask(digits.value, digits.value);
            let values = _mm512_mask_sub_epi64(digits.value, negative, all(0), digits.value);
            // SAFETY: the types have one size, and any bits are valid in both.
            (unsafe { transmute::<__m512i, [i64; LANES]>(values) }, whole & !minus_zero)
        })
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq")]
    fn read_floats(bytes: &[u8], cells: &[Cell], mark: u8) -> Partial<f64> {
        let powers = _mm512_setr_epi64(1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000);
        by_groups(cells, |group| {
            let (end, len) = bounds(group);
            let fraction = Digits::before(bytes, end, len);
            let marked = _mm512_cmpeq_epi64_mask(fraction.previous, all(mark.into()))
                & _mm512_cmplt_epu64_mask(fraction.count, len)
                & _mm512_test_epi64_mask(fraction.count, fraction.count);
            let taken = _mm512_maskz_add_epi64(marked, fraction.count, all(1));
            let len = _mm512_sub_epi64(len, taken);
            let digits = Digits::before(bytes, _mm512_sub_epi64(end, taken), len);
            let (whole, negative) = digits.fill(len);
            let power = _mm512_mask_permutexvar_epi64(all(1), marked, fraction.count, powers);
            let scaled = _mm512_mul_epu32(digits.value, power);
            let scaled = _mm512_mask_add_epi64(scaled, marked, scaled, fraction.value);
            // Both operands are exact, so the quotient is correctly rounded.
            let size = _mm512_div_pd(_mm512_cvtepi64_pd(scaled), _mm512_cvtepi64_pd(power));
            let values = _mm512_mask_or_pd(size, negative, size, _mm512_set1_pd(-0.0));
            // SAFETY: the types have one size, and any bits are valid in both.
            (unsafe { transmute::<__m512d, [f64; LANES]>(values) }, whole)
        })
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn all(value: i64) -> __m512i {
        _mm512_set1_epi64(value)
    }

    /// The end and the length of each cell.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn bounds(group: &[Cell; LANES]) -> (__m512i, __m512i) {
        // SAFETY: the types have one size, `Cell` has no padding, and any bits are valid in both.
        let cells = unsafe { transmute::<[Cell; LANES], __m512i>(*group) };
        let end = _mm512_srli_epi64::<32>(cells);
        (end, _mm512_sub_epi64(end, _mm512_and_si512(cells, all(u32::MAX.into()))))
    }

    /// In each lane, a run of up to eight digits.
    struct Digits {
        count: __m512i,
        value: __m512i,
        /// The value of its first digit.
        first: __m512i,
        /// The byte before it, or zero if it has eight digits.
        previous: __m512i,
    }

    impl Digits {
        /// The last digits of the `len` bytes before `end`. Within eight bytes of the start there are none.
        #[inline]
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq")]
        fn before(bytes: &[u8], end: __m512i, len: __m512i) -> Digits {
            let within = _mm512_cmpge_epi64_mask(end, all(8)) & _mm512_cmple_epi64_mask(end, all(bytes.len() as i64));
            let offsets = _mm512_sub_epi64(end, all(8));
            // SAFETY: only lanes whose eight bytes lie within `bytes` are loaded.
            let text = unsafe { _mm512_mask_i64gather_epi64::<1>(all(0), within, offsets, bytes.as_ptr().cast()) };
            let digits = _mm512_xor_si512(text, _mm512_set1_epi8(b'0' as i8));
            let others = _mm512_subs_epu8(digits, _mm512_set1_epi8(9));
            let count = _mm512_min_epu64(_mm512_srli_epi64::<3>(_mm512_lzcnt_epi64(others)), len);
            let shift = _mm512_sub_epi64(all(64), _mm512_slli_epi64::<3>(count));
            let lowered = _mm512_srlv_epi64(digits, shift);
            let pairs = _mm512_maddubs_epi16(_mm512_sllv_epi64(lowered, shift), _mm512_set1_epi16(10 | 1 << 8));
            let fours = _mm512_madd_epi16(pairs, _mm512_set1_epi32(100 | 1 << 16));
            Digits {
                count,
                value: _mm512_add_epi64(_mm512_mul_epu32(fours, all(10_000)), _mm512_srli_epi64::<32>(fours)),
                first: _mm512_and_si512(lowered, all(0xff)),
                previous: _mm512_and_si512(_mm512_srlv_epi64(text, _mm512_sub_epi64(shift, all(8))), all(0xff)),
            }
        }

        /// The lanes where these digits, with no leading zero, are all of `len` bytes but a minus; those with a minus.
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn fill(&self, len: __m512i) -> (u8, u8) {
            let negative = _mm512_cmpeq_epi64_mask(self.previous, all(b'-'.into()))
                & _mm512_cmpeq_epi64_mask(_mm512_add_epi64(self.count, all(1)), len);
            let plain = _mm512_test_epi64_mask(self.first, self.first) | _mm512_cmpeq_epi64_mask(self.count, all(1));
            ((_mm512_cmpeq_epi64_mask(self.count, len) | negative) & plain, negative)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::number::{Short, plain_integer};
    use crate::records::table::Cell;

    #[test]
    fn vectors_agree_with_the_scalar_readers() {
        let mut random = fastrand::Rng::with_seed(7);
        let alphabet = b"01234567890123456789012345678900...--,/:e\xb5";
        let bytes: Vec<u8> = (0..5000).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
        let cell = |row: usize| {
            let start = random.usize(..=bytes.len());
            Cell::new(start, bytes.len().min(start + random.usize(..row.clamp(1, 19))))
        };
        let cells: Vec<Cell> = (0..50_003).map(cell).collect();
        let read = |left: &[usize]| {
            let rows: Vec<usize> = (0..cells.len()).filter(|row| left.binary_search(row).is_err()).collect();
            assert!(rows.len() > 5000);
            rows
        };
        if let Some(found) = integers(&bytes, &cells) {
            for row in read(&found.left) {
                assert_eq!(Some(found.values[row]), plain_integer(&bytes, cells[row]));
            }
        }
        if let Some(found) = floats(&bytes, &cells, b'.') {
            for row in read(&found.left) {
                let expected = Short::new(&bytes, cells[row], b'.').map(|short| short.float().to_bits());
                assert_eq!(Some(found.values[row].to_bits()), expected);
            }
        }
    }
}
