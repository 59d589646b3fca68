//! Hadoop's hashes, and the `-k` options of its key-field partitioner and comparator.

use std::ops::Range;

use super::text::find;

/// Ends a string in a sort key. It and [`ESCAPE`] are written as `ESCAPE`, then the byte plus one.
pub const END: u8 = 0;
pub const ESCAPE: u8 = 1;

/// How keys are spread over reduce tasks.
pub enum Partitioner {
    /// By the hash of a `Text`.
    Text,
    /// By the hash of a `LongWritable`.
    Long,
    Fields(KeyFields),
}

impl Partitioner {
    pub fn part(&self, key: &[u8], parts: u32) -> u32 {
        let hash = match self {
            Partitioner::Text => hash(1, key),
            Partitioner::Long => String::from_utf8_lossy(key).parse::<i64>().unwrap_or(0) as i32,
            Partitioner::Fields(fields) => {
                // Hadoop's class goes by way of a Java string.
                let key = String::from_utf8_lossy(key);
                if fields.specs.is_empty() {
                    key.encode_utf16().fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
                } else {
                    let ranges = fields.specs.iter().filter_map(|spec| fields.select(spec, key.as_bytes()));
                    ranges.filter_map(|range| key.as_bytes().get(range)).fold(0, hash)
                }
            }
        };
        (hash & i32::MAX) as u32 % parts
    }
}

fn hash(start: i32, bytes: &[u8]) -> i32 {
    bytes.iter().fold(start, |hash, &byte| hash.wrapping_mul(31).wrapping_add((byte as i8).into()))
}

/// A field, from 1, and a byte in it, from 1.
#[derive(Clone, Copy)]
struct Position {
    field: usize,
    byte: usize,
}

#[derive(Clone, Copy)]
struct KeySpec {
    start: Position,
    /// Field 0 is the end of the key, and byte 0 the end of the field.
    end: Position,
    numeric: bool,
    reverse: bool,
}

/// Pieces of a key. With none, the key is taken as it is.
#[derive(Default)]
pub struct KeyFields {
    specs: Vec<KeySpec>,
    separator: Vec<u8>,
}

impl KeyFields {
    pub fn parse(options: &str, separator: &[u8]) -> Result<KeyFields, String> {
        if separator.is_empty() {
            return Err("the separator of key fields is empty".into());
        }
        let (start, end) = (Position { field: 1, byte: 1 }, Position { field: 0, byte: 0 });
        let (mut whole, mut specs) = (KeySpec { start, end, numeric: false, reverse: false }, Vec::new());
        let mut words = options.split_ascii_whitespace();
        while let Some(word) = words.next() {
            whole.numeric |= matches!(word, "-n" | "-nr");
            whole.reverse |= matches!(word, "-r" | "-nr");
            if let Some(text) = if word == "-k" { words.next() } else { word.strip_prefix("-k") } {
                specs.push(parse_spec(text).ok_or_else(|| format!("'{text}' is not F[.C][nr][,F[.C][nr]], from 1"))?);
            }
        }
        for spec in specs.iter_mut().filter(|spec| !spec.numeric && !spec.reverse) {
            (spec.numeric, spec.reverse) = (whole.numeric, whole.reverse);
        }
        specs.extend((specs.is_empty() && !options.is_empty()).then_some(whole));
        Ok(KeyFields { specs, separator: separator.into() })
    }

    /// Where Hadoop takes field `number` of `key` to be. It looks for a separator from the second byte of the last,
    /// yet adds the whole of each to its count, so those of several bytes shift the later fields. We do the same.
    fn field(&self, key: &[u8], number: usize) -> Option<Range<usize>> {
        let (mut searched, mut start) = (0, 0);
        for _ in 1..number {
            let length = find(&key[searched..], &self.separator)?;
            searched += length + 1;
            start += length + self.separator.len();
        }
        Some(start..start + find(&key[searched..], &self.separator).unwrap_or(key.len() - searched))
    }

    /// The bytes of `key` that `spec` means, unless they would start past its end. They may end before they start.
    fn select(&self, spec: &KeySpec, key: &[u8]) -> Option<Range<usize>> {
        let start = self.field(key, spec.start.field)?.start + spec.start.byte - 1;
        let end = match (spec.end.field > 0).then(|| self.field(key, spec.end.field)).flatten() {
            Some(field) if spec.end.byte == 0 => field.end,
            Some(field) => field.start + spec.end.byte,
            None => key.len(),
        };
        (start < key.len()).then(|| start..end.min(key.len()))
    }

    /// Appends bytes that sort as `key` does by these fields. None of them is a prefix of another's.
    #[inline]
    pub fn put_order(&self, key: &[u8], out: &mut Vec<u8>) {
        for spec in &self.specs {
            let start = out.len();
            match self.select(spec, key) {
                None => out.push(0),
                // Hadoop compares the negative lengths of these.
                Some(Range { start, end }) if end < start && !spec.numeric => {
                    out.push(1);
                    out.extend((!((start - end) as u32)).to_be_bytes());
                }
                Some(range) => {
                    out.push(2);
                    let field = key.get(range).unwrap_or_default();
                    if spec.numeric { put_number(field, out) } else { put_text(field, out) }
                }
            }
            if spec.reverse {
                invert(&mut out[start..]);
            }
        }
    }
}

fn parse_spec(text: &str) -> Option<KeySpec> {
    let position = |text: &str, default_byte: u32| {
        let numbers = text.trim_end_matches(['n', 'r']);
        let (field, byte) = numbers.split_once('.').map_or((numbers, None), |(field, byte)| (field, Some(byte)));
        let byte = byte.map_or(Ok(default_byte), str::parse).ok()?;
        Some(Position { field: field.parse::<u32>().ok()? as usize, byte: byte as usize })
    };
    let (start, end) = text.split_once(',').unwrap_or((text, "0"));
    let start = position(start, 1).filter(|start| start.byte > 0)?;
    Some(KeySpec { start, end: position(end, 0)?, numeric: text.contains('n'), reverse: text.contains('r') })
}

/// Appends `text` so that it sorts by its bytes, prefixes first, whatever follows.
#[inline]
pub fn put_text(text: &[u8], out: &mut Vec<u8>) {
    if text.iter().fold(u8::MAX, |least, &byte| least.min(byte)) > ESCAPE {
        out.extend_from_slice(text);
    } else {
        text.iter().for_each(|&byte| if byte > ESCAPE { out.push(byte) } else { out.extend([ESCAPE, byte + 1]) });
    }
    out.push(END);
}

/// Appends the number that `text` starts with, or zero, so that it sorts by value at any length.
fn put_number(text: &[u8], out: &mut Vec<u8>) {
    fn digits(text: &[u8]) -> (&[u8], &[u8]) {
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
    }
    let is_negative = text.starts_with(b"-");
    let (whole, rest) = digits(&text[usize::from(is_negative)..]);
    let fraction = digits(rest.strip_prefix(b".").unwrap_or_default()).0;
    let whole = &whole[whole.iter().take_while(|&&digit| digit == b'0').count()..];
    let fraction = &fraction[..fraction.iter().rposition(|&digit| digit != b'0').map_or(0, |last| last + 1)];
    let start = out.len();
    // Zero starts with 0x80, which leaves the lower half to the inverted forms of negative numbers.
    out.push(0x80 + whole.len().min(0x7f) as u8);
    if whole.len() >= 0x7f {
        out.extend((whole.len() as u32).to_be_bytes());
    }
    out.extend_from_slice(whole);
    out.extend_from_slice(fraction);
    out.push(END);
    if is_negative && !(whole.is_empty() && fraction.is_empty()) {
        invert(&mut out[start..]);
    }
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mutate::{fuzz, mutate, mutate_text, pick};

    #[test]
    fn fuzzed_options_order_keys_with_none_a_prefix_of_another() {
        let make = |random: &mut fastrand::Rng| {
            let options = mutate_text("-r -k2,2nr -k 1.3,1.5 -k3.2n,4.0", random);
            (options, pick(random, &["\t", "..", "é"]), [(); 2].map(|()| mutate("abcdé\t-12.50\tx...\t007", random)))
        };
        fuzz(2000, make, |(options, separator, keys)| {
            let Ok(fields) = KeyFields::parse(options, separator.as_bytes()) else { return };
            let mut orders = [Vec::new(), Vec::new()];
            keys.iter().zip(&mut orders).for_each(|(key, order)| fields.put_order(key, order));
            assert!(orders[0] == orders[1] || !orders[0].starts_with(&orders[1]));
            assert!(Partitioner::Fields(fields).part(&keys[0], 7) < 7);
        });
    }
}
