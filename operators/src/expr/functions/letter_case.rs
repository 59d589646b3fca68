//! `lower` and `upper`. Each character maps to one character, as in DuckDB.

use std::sync::OnceLock;

use millrun_engine::TEXT;

use crate::expr::node::Node;
use crate::expr::rows::{self, texts};

/// No character after this has a case.
const LAST_CASED: char = '\u{1ffff}';

/// Marks two bytes that start a character which may change in more than them. No change sets a byte's top bit.
const UNUSUAL: u16 = 0x80;

pub(super) struct Case {
    ascii: fn(&mut str),
    other: fn(char) -> char,
    /// For any two bytes of text, the bits to flip in them for the sake of the character that starts at the first.
    flips: OnceLock<Box<[u16; 1 << 16]>>,
}

pub(super) static LOWER: Case =
    Case { ascii: str::make_ascii_lowercase, other: |c| c.to_lowercase().next().unwrap_or(c), flips: OnceLock::new() };

pub(super) static UPPER: Case = Case {
    ascii: str::make_ascii_uppercase,
    other: |c| match c.to_uppercase() {
        _ if c == 'ß' => 'ẞ',
        mut upper if upper.len() == 1 => upper.next().unwrap_or(c),
        _ => c,
    },
    flips: OnceLock::new(),
};

impl Case {
    pub(super) fn bind(&'static self, arguments: Vec<Node>) -> Node {
        Node::kernel(TEXT, arguments, |arguments| {
            let texts = texts(&arguments[0]);
            rows::write(arguments, |row, out| {
                self.write(texts.at(row), out);
                Ok(())
            })
        })
    }

    fn flips(&self) -> Box<[u16; 1 << 16]> {
        let start = |c: char| {
            let mut bytes = [0; 4];
            c.encode_utf8(&mut bytes);
            u16::from_le_bytes([bytes[0], bytes[1]])
        };
        let mut flips = Box::new([0; 1 << 16]);
        for (old, new) in ('\0'..=LAST_CASED).map(|c| (c, (self.other)(c))).filter(|(old, new)| old != new) {
            let (at, flip) = (usize::from(start(old)), start(old) ^ start(new));
            match (old.len_utf8(), new.len_utf8()) {
                (1, 1) => flips[at..].iter_mut().step_by(1 << 8).for_each(|slot| *slot = flip),
                (2, 2) => flips[at] = flip,
                _ => flips[at] = UNUSUAL,
            }
        }
        flips
    }

    fn write(&self, text: &str, out: &mut String) {
        let start = out.len();
        out.push_str(text);
        if text.is_ascii() {
            return (self.ascii)(&mut out[start..]);
        }
        let flips = self.flips.get_or_init(|| self.flips());
        // Going by bytes takes no branch on the length of a character, which changes at every space.
        let (mut carried, mut seen) = (0, 0);
        // SAFETY: flips turn a whole character into another of its length. After any other, the bytes are taken back.
        let bytes = unsafe { out.as_mut_vec() };
        let Some((last, others)) = bytes[start..].split_last_mut() else { return };
        for (byte, pair) in others.iter_mut().zip(text.as_bytes().windows(2)) {
            let flip = flips[usize::from(u16::from_le_bytes([pair[0], pair[1]]))];
            *byte = pair[0] ^ flip as u8 ^ carried;
            (carried, seen) = ((flip >> 8) as u8, seen | flip);
        }
        *last ^= flips[usize::from(*last)] as u8 ^ carried;
        if seen & UNUSUAL != 0 {
            bytes.truncate(start);
            out.extend(text.chars().map(self.other));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_change_as_their_characters_do() {
        for case in [&LOWER, &UPPER] {
            assert!((LAST_CASED..=char::MAX).all(|c| (case.other)(c) == c));
            for c in
                ('\0'..=LAST_CASED).filter(|&c| c < '\u{3000}' || (case.other)(c) != c || (c as u32).is_multiple_of(61))
            {
                let (text, mut out) = (format!("{c}Яz{c}é中{c}"), String::from("aZ"));
                case.write(&text, &mut out);
                assert_eq!(
                    out.as_bytes(),
                    String::from_iter("aZ".chars().chain(text.chars().map(case.other))).as_bytes()
                );
            }
        }
    }
}
