//! Finds where the fields of a chunk start, 64 bytes at a time.
//!
//! Each block becomes bit masks of its separators, quotes and line ends. A running XOR over the quotes gives the bytes
//! that are inside them. That is right as long as every quote opens a field, closes one or is doubled, which the masks
//! also show; any other chunk is read again by [`Dialect::field_end`].

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::dialect::{Dialect, Flaw};

const BLOCK: usize = 64;

/// The instructions that a scan uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Kernel {
    /// Those that this processor has, the fastest first.
    pub fn available() -> impl Iterator<Item = Kernel> {
        #[cfg(target_arch = "x86_64")]
        let vector = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("bmi1") && has!("popcnt");
            let avx512 = avx2 && has!("avx512bw") && has!("avx512vbmi2");
            [avx512.then_some(Kernel::Avx512), avx2.then_some(Kernel::Avx2)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let vector: [Option<Kernel>; 0] = [];
        vector.into_iter().flatten().chain([Kernel::Portable])
    }
}

/// The fields of a chunk.
#[derive(Debug, Default)]
pub(super) struct Index {
    /// Its first `fields + 1` items are in use. It never shrinks, so it is not cleared for each chunk.
    starts: Vec<u32>,
    fields: usize,
    pub lines: usize,
    /// See [`Table::escapes`](crate::records::table::Table::escapes).
    pub escapes: bool,
    /// Whether a line may end with a CR.
    pub returns: bool,
    /// The fields with bad quotes, in order.
    pub flaws: Vec<(usize, Flaw)>,
}

impl Index {
    /// The offset of each field, and one more. Before each is a separator or a line end, real or, at the end, implied.
    pub fn starts(&self) -> &[u32] {
        &self.starts[..=self.fields]
    }

    pub fn build(&mut self, bytes: &[u8], dialect: Dialect) {
        if !self.scan(bytes, dialect.delimiter, Kernel::available().next().unwrap_or(Kernel::Portable)) {
            self.walk(bytes, dialect);
        }
    }

    fn reset(&mut self, bytes: &[u8]) {
        let most = bytes.len() + 2 + BLOCK;
        if self.starts.len() < most {
            self.starts = vec![0; most + most / 4];
        }
        (self.fields, self.lines, self.escapes, self.returns) = (0, 0, true, true);
        self.flaws.clear();
    }

    /// Indexes any chunk.
    pub fn walk(&mut self, bytes: &[u8], dialect: Dialect) {
        self.reset(bytes);
        let (mut start, mut in_line) = (0, false);
        while start < bytes.len() || in_line {
            let (end, flaw) = dialect.field_end(bytes, start);
            self.flaws.extend(flaw.map(|flaw| (self.fields, flaw)));
            in_line = bytes.get(end) == Some(&dialect.delimiter);
            start = end + 1;
            self.fields += 1;
            self.lines += usize::from(!in_line);
            self.starts[self.fields] = start as u32;
        }
    }

    /// Indexes a chunk, and returns whether its quotes allowed that. `kernel` is one that is available.
    pub fn scan(&mut self, bytes: &[u8], delimiter: u8, kernel: Kernel) -> bool {
        self.reset(bytes);
        match kernel {
            // SAFETY: `Kernel::available` found the features that it needs.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx512 => unsafe { self.scan_avx512(bytes, delimiter) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx2 => unsafe { self.scan_avx2(bytes, delimiter) },
            Kernel::Portable => self.scan_with(bytes, delimiter, matches, flatten),
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,bmi1,popcnt")]
    fn scan_avx2(&mut self, bytes: &[u8], delimiter: u8) -> bool {
        let matches = |block: &[u8; BLOCK], byte: u8| {
            // SAFETY: the types have one size, and any bits are valid in both.
            let halves: [__m256i; 2] = unsafe { std::mem::transmute(*block) };
            let mask = |half| _mm256_movemask_epi8(_mm256_cmpeq_epi8(half, _mm256_set1_epi8(byte as i8))) as u32;
            u64::from(mask(halves[0])) | u64::from(mask(halves[1])) << 32
        };
        self.scan_with(bytes, delimiter, matches, flatten)
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi2,bmi1,popcnt")]
    fn scan_avx512(&mut self, bytes: &[u8], delimiter: u8) -> bool {
        // SAFETY: the types have one size, and any bits are valid in both.
        let vector = |block: [u8; BLOCK]| unsafe { std::mem::transmute::<[u8; BLOCK], __m512i>(block) };
        let matches =
            |block: &[u8; BLOCK], byte: u8| _mm512_cmpeq_epi8_mask(vector(*block), _mm512_set1_epi8(byte as i8));
        let positions = vector(std::array::from_fn(|position| position as u8));
        let flatten = |bits: u64, base: u32, out: &mut [u32; BLOCK]| {
            let mut packed = _mm512_maskz_compress_epi8(bits, positions);
            for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                let offsets = _mm512_cvtepu8_epi32(_mm512_castsi512_si128(packed));
                let offsets = _mm512_add_epi32(offsets, _mm512_set1_epi32(base as i32));
                // SAFETY: the types have one size, and any bits are valid in both.
                *out = unsafe { std::mem::transmute::<__m512i, [u32; 16]>(offsets) };
                if bits.count_ones() as usize <= 16 * (group + 1) {
                    break;
                }
                packed = _mm512_alignr_epi32::<4>(packed, packed);
            }
        };
        self.scan_with(bytes, delimiter, matches, flatten)
    }

    #[inline(always)]
    fn scan_with(
        &mut self,
        bytes: &[u8],
        delimiter: u8,
        matches: impl Fn(&[u8; BLOCK], u8) -> u64,
        flatten: impl Fn(u64, u32, &mut [u32; BLOCK]),
    ) -> bool {
        let (blocks, rest) = bytes.as_chunks::<BLOCK>();
        let mut last = [0; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        if bytes.last().is_some_and(|byte| !matches!(byte, b'\n' | b'\r')) {
            last[rest.len()] = b'\n';
        }
        let (starts, mut fields, mut lines) = (&mut self.starts[1..], 0, 0);
        // Of the last byte of the block before: whether it is inside quotes (in all bits), closes them, ends a field.
        let (mut was_inside, mut was_close, mut was_end) = (0, 0, 1);
        let (mut irregular, mut doubled, mut returns) = (0, 0, false);
        for number in 0..=blocks.len() {
            let (block, base) = (blocks.get(number).unwrap_or(&last), number * BLOCK);
            let (quotes, crs, mut line_ends) = (matches(block, b'"'), matches(block, b'\r'), matches(block, b'\n'));
            if crs != 0 {
                let lf_follows = line_ends >> 1 | u64::from(bytes.get(base + BLOCK) == Some(&b'\n')) << 63;
                line_ends |= crs & !lf_follows;
                returns = true;
            }
            let mut ends = line_ends | matches(block, delimiter);
            if quotes | was_inside | was_close != 0 {
                let inside = running_xor(quotes) ^ was_inside;
                let (opens, closes) = (quotes & inside, quotes & !inside);
                ends &= !inside;
                let (after_close, after_end) = (closes << 1 | was_close, ends << 1 | was_end);
                irregular |= opens & !(after_end | after_close) | after_close & !(ends | quotes | crs);
                doubled |= opens & after_close;
                (was_inside, was_close) = ((inside as i64 >> 63) as u64, closes >> 63);
            }
            was_end = ends >> 63;
            let Some(out) = starts[fields..].first_chunk_mut() else { return false };
            flatten(ends, base as u32 + 1, out);
            fields += ends.count_ones() as usize;
            lines += (line_ends & ends).count_ones() as usize;
        }
        (self.fields, self.lines, self.escapes, self.returns) = (fields, lines, doubled != 0, returns);
        irregular | was_inside == 0
    }
}

/// Each bit becomes the XOR of itself and all below it.
#[inline(always)]
fn running_xor(bits: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(bits, |bits, shift| bits ^ bits << shift)
}

/// A bit for each byte of `block` that is `byte`.
#[inline(always)]
fn matches(block: &[u8; BLOCK], byte: u8) -> u64 {
    // The comparison vectorizes on any processor, and the product gathers the low bits of eight bytes.
    let equal = block.map(|other| u8::from(other == byte));
    let gather = |bytes: &[u8; 8]| u64::from_le_bytes(*bytes).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    equal.as_chunks().0.iter().rev().fold(0, |mask, bytes| mask << 8 | gather(bytes))
}

/// Writes `base` plus the position of each set bit. Going by fours, past the last bit, spares most branches.
#[inline(always)]
fn flatten(mut bits: u64, base: u32, out: &mut [u32; BLOCK]) {
    for (index, four) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        for offset in four {
            *offset = base + bits.trailing_zeros();
            bits &= bits.wrapping_sub(1);
        }
        if index > 0 && bits == 0 {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(random: &mut fastrand::Rng) -> Vec<u8> {
        let tidy = ["ab", "", "\"x,\ny\"", "\"\"", "\"a\"\"b\"", "0123456789012345678901234567890"];
        let untidy = ["\"", "a\"", "\"a\"b", " \"a,b\""];
        let mut text = String::new();
        let untidiness = random.usize(..3);
        for _ in 0..random.usize(..70) {
            let fields: &[&str] = if random.usize(..30) < untidiness { &untidy } else { &tidy };
            text += fields[random.usize(..fields.len())];
            text += [",", ",", ",", "\n", "\r\n", "\r"][random.usize(..6)];
        }
        text.truncate(text.len().saturating_sub(random.usize(..3)));
        text.into_bytes()
    }

    #[test]
    fn every_kernel_agrees_with_the_walk() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut walked, mut scanned, mut regular) = (Index::default(), Index::default(), 0);
        for round in 0..3000 {
            let bytes = if round < 140 { vec![b','; round] } else { noise(&mut random) };
            walked.walk(&bytes, Dialect::new(b',', random.bool()));
            for kernel in Kernel::available() {
                if scanned.scan(&bytes, b',', kernel) {
                    assert_eq!((scanned.starts(), scanned.lines), (walked.starts(), walked.lines), "{kernel:?}");
                    assert!(walked.flaws.is_empty());
                    regular += 1;
                }
            }
        }
        assert!(regular > 1000);
    }

    #[test]
    fn a_cut_is_the_last_record_end_that_the_walk_finds() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut index = Index::default();
        for _ in 0..5000 {
            let (bytes, dialect) = (noise(&mut random), Dialect::new(b',', random.bool()));
            index.walk(&bytes, dialect);
            let unclosed = index.flaws.iter().find(|(_, flaw)| *flaw == Flaw::Unclosed);
            let starts = &index.starts()[1..=unclosed.map_or(index.fields, |(field, _)| *field)];
            let ends_line = |&start: &usize| matches!(bytes.get(start - 1), Some(b'\n' | b'\r'));
            let expected = starts.iter().map(|&start| start as usize).rfind(ends_line);
            assert_eq!(dialect.cut(&bytes), expected, "{:?}", String::from_utf8_lossy(&bytes));
        }
    }
}
