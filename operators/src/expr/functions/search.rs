//! Searches short text in vectors. A call of `memchr` costs more than such a search, and a loop over bytes mispredicts.

use memchr::memmem::{self, Finder};
use wide::u8x16;

/// The longest text that is searched whole, without a branch.
const SHORT: usize = u64::BITS as usize;
const BLOCK: usize = 16;

/// A bit for each of the 16 bytes from `at` that `text` has, which is set if `test` sets the byte's highest.
#[inline(always)]
pub(super) fn marks(text: &[u8], at: usize, test: impl Fn(u8x16) -> u8x16) -> u64 {
    let marks = |block: [u8; BLOCK]| u64::from(test(block.into()).to_bitmask());
    match text.len().checked_sub(BLOCK).map(|last| last.min(at)) {
        Some(start) => marks(text[start..start + BLOCK].as_chunks().0[0]) >> (at - start).min(BLOCK),
        None => (marks(padded(text)) & !(u64::MAX << text.len())) >> at.min(BLOCK),
    }
}

/// Fewer than 16 bytes, and zeros.
#[inline(always)]
fn padded(text: &[u8]) -> [u8; BLOCK] {
    let number = match (text.first_chunk(), text.last_chunk()) {
        (Some(first), Some(last)) => {
            u128::from(u64::from_le_bytes(*first)) | u128::from(u64::from_le_bytes(*last)) << (8 * (text.len() - 8))
        }
        _ => text.iter().rfold(0_u64, |high, &byte| high << 8 | u64::from(byte)).into(),
    };
    number.to_le_bytes()
}

/// As [`marks`], for all of a short text.
#[inline(always)]
fn all_marks(text: &[u8], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let Some(last) = text.len().checked_sub(BLOCK) else { return marks(text, 0, test) };
    let block = |at: usize| u64::from(test(text[at..at + BLOCK].as_chunks().0[0].into()).to_bitmask()) << at;
    block(0) | block(last.min(BLOCK)) | block(last.min(2 * BLOCK)) | block(last.min(3 * BLOCK))
}

#[inline(always)]
pub(super) fn is_ascii(text: &str) -> bool {
    if text.len() <= SHORT { all_marks(text.as_bytes(), |block| block) == 0 } else { text.is_ascii() }
}

/// Where `needle`, which has bytes, starts in `text`, without overlaps. `finder`, if there is one, is that of `needle`.
#[inline(always)]
pub(super) fn places(text: &[u8], needle: &[u8], finder: Option<&Finder>) -> impl Iterator<Item = usize> + Clone {
    let equal = |byte: u8| all_marks(text, |block| block.simd_eq(u8x16::splat(byte)));
    let mut likely = match *needle {
        _ if text.len() > SHORT || needle.len() > text.len() => 0,
        [first, .., last] => equal(first) & equal(last) >> (needle.len() - 1),
        _ => equal(needle[0]),
    };
    let mut from = 0;
    std::iter::from_fn(
        #[inline(always)]
        move || {
            while likely != 0 {
                let at = likely.trailing_zeros() as usize;
                likely &= likely - 1;
                if needle.len() == 1 || at >= from && text[at..].iter().zip(needle).all(|(a, b)| a == b) {
                    from = at + needle.len();
                    return Some(at);
                }
            }
            let rest = Some(&text[from..]).filter(|_| text.len() > SHORT)?;
            let at = from + finder.map_or_else(|| memmem::find(rest, needle), |finder| finder.find(rest))?;
            from = at + needle.len();
            Some(at)
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searches_agree_with_those_of_the_standard_library() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..20_000 {
            let letters = &['a', '\0', 'b', 'я'][..random.usize(1..=4)];
            let mut word =
                |lengths| String::from_iter((0..random.usize(lengths)).map(|_| *random.choice(letters).unwrap()));
            let (text, needle) = (word(0..80), word(1..5));
            let expected = Vec::from_iter(text.match_indices(&needle).map(|found| found.0));
            for finder in [None, Some(&Finder::new(&needle))] {
                assert_eq!(Vec::from_iter(places(text.as_bytes(), needle.as_bytes(), finder)), expected);
            }
            assert_eq!(is_ascii(&text), text.is_ascii());
            let at = random.usize(..=text.len());
            let zeros = text.bytes().skip(at).take(BLOCK).rfold(0, |high, byte| high << 1 | u64::from(byte == 0));
            assert_eq!(marks(text.as_bytes(), at, |block| block.simd_eq(u8x16::splat(0))), zeros);
        }
    }
}
