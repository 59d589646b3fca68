//! A quick test for text that is in NFC already, as most is in any script.

use std::sync::LazyLock;

use unicode_normalization::char::canonical_combining_class;
use unicode_normalization::{IsNormalized, is_nfc_quick};

/// Characters that start with a lower byte neither change nor combine.
const FIRST_COMBINING_BYTE: u8 = 0xcc;
const FIRST_OF_FOUR_BYTES: u8 = 0xf0;

/// For any two bytes, whether they may start a character that changes or combines.
static DOUBTFUL: LazyLock<Box<[bool; 1 << 16]>> = LazyLock::new(|| {
    let mut doubtful = Box::new([false; 1 << 16]);
    doubtful[usize::from(FIRST_OF_FOUR_BYTES) << 8..].fill(true);
    let is_inert = |c| canonical_combining_class(c) == 0 && is_nfc_quick(std::iter::once(c)) == IsNormalized::Yes;
    for c in ('\u{300}'..='\u{ffff}').filter(|&c| !is_inert(c)) {
        doubtful[index(c.encode_utf8(&mut [0; 4]).as_bytes())] = true;
    }
    doubtful
});

#[inline(always)]
fn index(pair: &[u8]) -> usize {
    usize::from(u16::from_be_bytes([pair[0], pair[1]]))
}

/// If this is false, `text` may be in NFC all the same.
#[inline(always)]
pub(super) fn is_surely_composed(text: &[u8]) -> bool {
    let is_doubtful = |doubtful: &[bool; 1 << 16]| text.windows(2).any(|pair| doubtful[index(pair)]);
    text.iter().all(|&byte| byte < FIRST_COMBINING_BYTE) || !is_doubtful(&DOUBTFUL)
}

#[cfg(test)]
mod tests {
    use unicode_normalization::is_nfc;

    use super::*;

    #[test]
    fn common_scripts_pass_and_nothing_that_would_change_does() {
        assert!(is_surely_composed("Любовь, 中文, 한국어, café".as_bytes()));
        for c in '\0'..='\u{2ffff}' {
            let text = format!("e{c}и{c}가{c}");
            assert!(!is_surely_composed(text.as_bytes()) || is_nfc(&text), "{c:?}");
        }
    }
}
