//! The grammar of JSON: each function checks one piece of it and returns the offset of its end.
//!
//! `NaN`, `Infinity` and `-Infinity` are taken as numbers, since Python and others write them.

use crate::records::number::non_digits;
use crate::records::table::{window, word};

/// How deep objects and arrays may be nested.
pub(super) const MOST_DEPTH: usize = 256;

const ONES: u64 = 0x0101_0101_0101_0101;

/// Why a record is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// The grammar is broken at this offset.
    Syntax(u32),
    TooDeep,
    TooManyFields,
    /// It has to be read again, since a column was divided in two.
    Again,
}

pub(super) type Scanned = Result<usize, Refusal>;

#[cold]
pub(super) fn broken(at: usize) -> Refusal {
    Refusal::Syntax(at as u32)
}

/// Some JSON text.
pub(super) struct Json<'a> {
    pub bytes: &'a [u8],
    /// Whether a value may span lines.
    pub multiline: bool,
    /// Whether any string so far had an escape.
    pub escapes: bool,
}

impl Json<'_> {
    /// The byte at `at`, or zero, which is valid nowhere.
    #[inline(always)]
    pub fn byte(&self, at: usize) -> u8 {
        self.bytes.get(at).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn spaces(&self, mut at: usize) -> usize {
        loop {
            match self.byte(at) {
                b' ' | b'\t' => at += 1,
                b'\n' | b'\r' if self.multiline => at += 1,
                _ => return at,
            }
        }
    }

    /// Any value that lies within `depth` others.
    #[inline(always)]
    pub fn value(&mut self, at: usize, depth: usize) -> Scanned {
        match self.byte(at) {
            b'"' => self.string(at),
            b'0'..=b'9' => self.number(at),
            b'-' if self.byte(at + 1) != b'I' => self.number(at + 1),
            b'{' | b'[' => self.nested(at, depth),
            _ => self.literal(at),
        }
    }

    /// A key and its colon. Returns the end of the key and the start of the value.
    pub fn key(&mut self, at: usize) -> Result<(usize, usize), Refusal> {
        if self.byte(at) != b'"' {
            return Err(broken(at));
        }
        let end = self.string(at)?;
        let colon = self.spaces(end);
        if self.byte(colon) == b':' { Ok((end, self.spaces(colon + 1))) } else { Err(broken(colon)) }
    }

    #[inline(always)]
    fn string(&mut self, start: usize) -> Scanned {
        let mut at = start + 1;
        loop {
            // The lowest bit set is that of the first quote, backslash or control character.
            let word = word(self.bytes, at);
            let quote_or_control = (word ^ (0x02 * ONES)).wrapping_sub(0x21 * ONES);
            let backslash = (word ^ (0x5c * ONES)).wrapping_sub(ONES);
            let stops = (quote_or_control | backslash) & !word & (0x80 * ONES);
            if stops == 0 {
                at += 8;
                continue;
            }
            at += stops.trailing_zeros() as usize / 8;
            if self.byte(at) == b'"' {
                return Ok(at + 1);
            }
            at = self.escape(at)?;
        }
    }

    fn escape(&mut self, at: usize) -> Scanned {
        self.escapes = true;
        match window::<6>(self.bytes, at) {
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => Ok(at + 2),
            [b'\\', b'u', digits @ ..] if digits.iter().all(u8::is_ascii_hexdigit) => Ok(at + 6),
            _ => Err(broken(at)),
        }
    }

    /// One digit or more.
    #[inline(always)]
    fn digits(&self, start: usize) -> Scanned {
        let mut at = start;
        loop {
            let stops = non_digits(word(self.bytes, at));
            if stops != 0 {
                at += stops.trailing_zeros() as usize / 8;
                return if at > start { Ok(at) } else { Err(broken(at)) };
            }
            at += 8;
        }
    }

    /// A number, after any sign.
    #[inline(always)]
    fn number(&self, first: usize) -> Scanned {
        let mut at = self.digits(first)?;
        if (self.byte(first) == b'0') & (at > first + 1) {
            return Err(broken(first + 1));
        }
        if self.byte(at) == b'.' {
            at = self.digits(at + 1)?;
        }
        if self.byte(at) | 0x20 == b'e' {
            at = self.digits(at + 1 + usize::from(matches!(self.byte(at + 1), b'+' | b'-')))?;
        }
        Ok(at)
    }

    fn literal(&self, at: usize) -> Scanned {
        let rest = self.bytes.get(at..).unwrap_or_default();
        let literals: [&[u8]; 6] = [b"null", b"true", b"false", b"NaN", b"Infinity", b"-Infinity"];
        literals
            .iter()
            .find(|literal| rest.starts_with(literal))
            .map(|literal| at + literal.len())
            .ok_or_else(|| broken(at))
    }

    #[inline(never)]
    fn nested(&mut self, start: usize, depth: usize) -> Scanned {
        if depth >= MOST_DEPTH {
            return Err(Refusal::TooDeep);
        }
        let close = if self.byte(start) == b'{' { b'}' } else { b']' };
        let mut at = self.spaces(start + 1);
        if self.byte(at) == close {
            return Ok(at + 1);
        }
        loop {
            if close == b'}' {
                at = self.key(at)?.1;
            }
            at = self.value(at, depth + 1)?;
            at = self.spaces(at);
            match self.byte(at) {
                b',' => at = self.spaces(at + 1),
                byte if byte == close => return Ok(at + 1),
                _ => return Err(broken(at)),
            }
        }
    }
}
