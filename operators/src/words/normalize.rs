//! Lower-cases text beyond ASCII in place, and finds the words that need more than that.

use unicode_normalization::char::{canonical_combining_class, compose};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

// A rule's low three bytes are the character's replacement, in UTF-8.
const KNOWN: u32 = 1 << 24;
/// Its word must go through [`Normalizer::word`].
const COMPLEX: u32 = 1 << 25;
/// A combining mark, which may have to change places with one before it.
const MARK: u32 = 1 << 26;
/// It may compose with the character just before it.
const JOINER: u32 = 1 << 27;

/// Knows what to do with each character, from the first time that it sees it.
#[derive(Clone)]
pub struct Normalizer {
    lowercase: bool,
    rules: Vec<u32>,
    /// For any two bytes, whether they are known to be a character that stays as it is.
    stays: Box<[bool; 1 << 16]>,
}

impl Normalizer {
    pub fn new(lowercase: bool) -> Normalizer {
        Normalizer { lowercase, rules: Vec::new(), stays: Box::new([false; 1 << 16]) }
    }

    /// The exact form of one word.
    pub fn word(&self, word: &str) -> String {
        if self.lowercase { word.to_lowercase().nfc().collect() } else { word.nfc().collect() }
    }

    /// Appends `piece` to `text`, with its ASCII letters lowered.
    #[inline(always)]
    pub fn append(&self, piece: &str, text: &mut Vec<u8>) {
        if self.lowercase {
            text.extend(piece.bytes().map(|byte| byte.to_ascii_lowercase()))
        } else {
            text.extend_from_slice(piece.as_bytes())
        }
    }

    /// Lowers the other letters of valid, padded UTF-8 `text`, and makes white space ASCII, each in its own place.
    /// Gives the offsets of the characters whose words need more.
    #[inline(always)]
    pub fn simplify(&mut self, text: &mut [u8]) -> Vec<u32> {
        let (mut complex, mut mark_end) = (Vec::new(), 0);
        for index in 0..text.len() / 64 {
            let block = &text.as_chunks().0[index];
            let mut leads = if block.iter().fold(0, |bits, byte| bits | byte) < 0x80 { 0 } else { lead_bytes(block) };
            while leads != 0 {
                let at = index * 64 + leads.trailing_zeros() as usize;
                leads &= leads - 1;
                if self.stays[usize::from(u16::from_le_bytes(text[at..at + 2].as_chunks().0[0]))] {
                    continue;
                }
                let (rule, len) = self.rule_at(text, at);
                text[at..at + 2].copy_from_slice(&(rule as u16).to_le_bytes());
                if len > 2 {
                    text[at + 2] = (rule >> 16) as u8;
                }
                if rule & (COMPLEX | MARK | JOINER) != 0 {
                    let reorders = rule & MARK != 0 && mark_end == at;
                    if rule & COMPLEX != 0 || reorders || rule & JOINER != 0 && composes(text, at, len) {
                        complex.push(at as u32);
                    }
                    if rule & MARK != 0 {
                        mark_end = at + len;
                    }
                }
            }
        }
        complex
    }

    #[inline(always)]
    fn rule_at(&mut self, text: &[u8], at: usize) -> (u32, usize) {
        let [first, second, third] = [text[at], text[at + 1], text[at + 2]].map(u32::from);
        let (code, len) = match first {
            ..0xe0 => ((first & 0x1f) << 6 | second & 0x3f, 2),
            0xe0..0xf0 => ((first & 0x0f) << 12 | (second & 0x3f) << 6 | third & 0x3f, 3),
            _ => return (first | second << 8 | third << 16 | COMPLEX, 4),
        };
        match self.rules.get(code as usize) {
            Some(&rule) if rule != 0 => (rule, len),
            _ => (self.learn(code), len),
        }
    }

    #[cold]
    fn learn(&mut self, code: u32) -> u32 {
        let original = char::from_u32(code).unwrap_or_default();
        let mut lowered = original.to_lowercase();
        let (replacement, is_simple) = match (self.lowercase, lowered.next(), lowered.next()) {
            (false, ..) => (original, true),
            // The lower case of a sigma depends on its place in the word.
            (true, Some(lower), None) if lower.len_utf8() == original.len_utf8() && original != 'Σ' => (lower, true),
            _ => (original, false),
        };
        let is_mark = canonical_combining_class(replacement) != 0;
        let flags = match is_nfc_quick(std::iter::once(replacement)) {
            IsNormalized::Yes if is_simple => u32::from(is_mark) * MARK,
            IsNormalized::Maybe if is_simple && !is_mark => JOINER,
            _ => COMPLEX,
        };
        let mut bytes = [0; 4];
        replacement.encode_utf8(&mut bytes);
        let rule = KNOWN | if original.is_whitespace() { 0x20_2020 } else { u32::from_le_bytes(bytes) | flags };
        if self.rules.len() <= code as usize {
            self.rules.resize(code as usize + 1, 0);
        }
        self.rules[code as usize] = rule;
        if original.len_utf8() == 2 && replacement == original && rule == KNOWN | u32::from_le_bytes(bytes) {
            self.stays[usize::from(rule as u16)] = true;
        }
        rule
    }
}

/// A bit for each byte that starts a character of two or more bytes.
fn lead_bytes(block: &[u8; 64]) -> u64 {
    block.as_chunks::<8>().0.iter().enumerate().fold(0, |mask, (index, eight)| {
        let bytes = u64::from_le_bytes(*eight);
        let leads = (bytes & bytes << 1) >> 7 & 0x0101_0101_0101_0101;
        mask | (leads.wrapping_mul(0x0102_0408_1020_4080) >> 56) << (8 * index)
    })
}

/// Whether the character at `at` composes with the one before it.
fn composes(text: &[u8], at: usize, len: usize) -> bool {
    let start = (0..at).rev().find(|&index| text[index] & 0xc0 != 0x80).unwrap_or(0);
    let mut pair = std::str::from_utf8(&text[start..at + len]).unwrap_or_default().chars();
    pair.next().zip(pair.next()).is_none_or(|(before, joiner)| compose(before, joiner).is_some())
}
