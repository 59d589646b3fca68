//! How text is made safe inside CSV and JSON.

use std::io::Write;

use wide::u8x16;

const BLOCK: usize = 16;

/// Whether `special` marks any of `bytes`. It must not mark letters.
#[inline(always)]
fn holds(bytes: &[u8], special: impl Fn(u8x16) -> u8x16) -> bool {
    let marks = |block: &[u8; BLOCK]| special((*block).into());
    let Some(last) = bytes.last_chunk() else {
        return marks(&std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(b'a'))).any();
    };
    bytes.as_chunks().0.iter().fold(marks(last), |found, block| found | marks(block)).any()
}

/// As [`holds`], for the `length` bytes within a `view`.
#[inline(always)]
pub(super) fn view_holds(view: &u128, length: usize, special: impl Fn(u8x16) -> u8x16) -> bool {
    special(view.to_le_bytes().into()).to_bitmask() >> 4 & !(u32::MAX << length) != 0
}

#[inline(always)]
fn any_of<const N: usize>(block: u8x16, bytes: [u8; N]) -> u8x16 {
    bytes.into_iter().fold(u8x16::splat(0), |found, byte| found | block.simd_eq(u8x16::splat(byte)))
}

#[inline(always)]
pub(super) fn breaks_field(block: u8x16, separator: u8) -> u8x16 {
    any_of(block, [separator, b'"', b'\n', b'\r'])
}

#[inline(always)]
pub(super) fn breaks_json(block: u8x16) -> u8x16 {
    block.min(u8x16::splat(b' ' - 1)).simd_eq(block) | any_of(block, *b"\"\\")
}

/// A CSV field. Empty text is quoted, as an empty field is null.
pub(super) fn put_field(text: &[u8], separator: u8, out: &mut Vec<u8>) {
    if text.is_empty() || holds(text, |block| breaks_field(block, separator)) {
        put_quoted(text, out);
    } else {
        out.extend_from_slice(text);
    }
}

/// A field that a reader could take for a blank row, or for a sign of another separator or format: a column's name, or
/// the only field of its row.
pub(super) fn put_telling_field(text: &[u8], out: &mut Vec<u8>) {
    let misleads = |block| breaks_field(block, b',') | any_of(block, *b";\t|");
    let opens_otherwise = text.starts_with(b"{") || text.starts_with("\u{feff}".as_bytes());
    if text.trim_ascii().is_empty() || opens_otherwise || holds(text, misleads) {
        put_quoted(text, out);
    } else {
        out.extend_from_slice(text);
    }
}

fn put_quoted(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    let mut start = 0;
    if holds(text, |block| any_of(block, [b'"'])) {
        for quote in memchr::memchr_iter(b'"', text) {
            // The next stretch starts at this quote, and so doubles it.
            out.extend_from_slice(&text[start..=quote]);
            start = quote;
        }
    }
    out.extend_from_slice(&text[start..]);
    out.push(b'"');
}

pub(super) fn put_json_string(text: &[u8], out: &mut Vec<u8>) {
    if holds(text, breaks_json) {
        // Writing to a vector can't fail.
        let _ = serde_json::to_writer(out, &String::from_utf8_lossy(text));
    } else {
        out.push(b'"');
        out.extend_from_slice(text);
        out.push(b'"');
    }
}

/// Text that is one JSON value already. A line break in it can only be white space.
pub(super) fn put_json_value(text: &[u8], out: &mut Vec<u8>) {
    if holds(text, |block| any_of(block, *b"\n\r")) {
        out.extend(text.iter().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    } else {
        out.extend_from_slice(text);
    }
}

/// Text that spells a number or a boolean, in JSON's spelling and with all its digits. Anything else is a string.
pub(super) fn put_json_scalar(text: &[u8], out: &mut Vec<u8>) {
    let trimmed = text.trim_ascii();
    let start = out.len();
    if put_json_number(trimmed, out) {
        return;
    }
    out.truncate(start);
    match ["true", "false"].into_iter().find(|word| trimmed.eq_ignore_ascii_case(word.as_bytes())) {
        Some(word) => out.extend_from_slice(word.as_bytes()),
        None => put_json_string(text, out),
    }
}

/// Text as it is if JSON would read a number or a boolean, and otherwise as a string.
pub(super) fn put_json_key(text: &str, out: &mut Vec<u8>) {
    let start = out.len();
    put_json_scalar(text.as_bytes(), out);
    if out[start..] != *text.as_bytes() {
        out.truncate(start);
        put_json_string(text.as_bytes(), out);
    }
}

/// Writes `+07.` as `7.0` and the like, and says whether `text` was a number.
fn put_json_number(text: &[u8], out: &mut Vec<u8>) -> bool {
    fn digits(text: &[u8]) -> (&[u8], &[u8]) {
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
    }
    fn unsigned(text: &[u8]) -> &[u8] {
        if let [b'+' | b'-', rest @ ..] = text { rest } else { text }
    }
    if text.starts_with(b"-") {
        out.push(b'-');
    }
    let (whole, mut rest) = digits(unsigned(text));
    let significant = &whole[whole.iter().take_while(|&&digit| digit == b'0').count()..];
    out.extend_from_slice(if significant.is_empty() { b"0" } else { significant });
    let mut fraction: &[u8] = &[];
    if let [b'.', after @ ..] = rest {
        (fraction, rest) = digits(after);
        out.push(b'.');
        out.extend_from_slice(if fraction.is_empty() { b"0" } else { fraction });
    }
    out.extend_from_slice(rest);
    let ends_well = match rest {
        [b'e' | b'E', exponent @ ..] => matches!(digits(unsigned(exponent)), ([_, ..], [])),
        rest => rest.is_empty(),
    };
    ends_well && whole.len() + fraction.len() > 0
}

/// Bytes as DuckDB shows them: printable ASCII as it is, and the rest as `\xFF`.
pub(super) fn put_binary(bytes: &[u8], out: &mut Vec<u8>) {
    for &byte in bytes {
        if (b' '..=b'~').contains(&byte) && !matches!(byte, b'\\' | b'\'' | b'"') {
            out.push(byte);
        } else {
            // Writing to a vector can't fail.
            let _ = write!(out, "\\x{byte:02X}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_special_byte_is_found_wherever_it_stands() {
        for (length, byte) in (1..40).flat_map(|length| (0..=u8::MAX).map(move |byte| (length, byte))) {
            let mut text = vec![b'x'; length];
            text[usize::from(byte) * 7 % length] = byte;
            let expected = [b"\t\"\n\r".contains(&byte), byte < b' ' || b"\"\\".contains(&byte)];
            let (view, breaks_tsv) = (arrow::array::make_view(&text, 0, 0), |block| breaks_field(block, b'\t'));
            assert_eq!([holds(&text, breaks_tsv), holds(&text, breaks_json)], expected);
            if length <= millrun_engine::INLINE {
                assert_eq!([view_holds(&view, length, breaks_tsv), view_holds(&view, length, breaks_json)], expected);
            }
        }
    }

    #[test]
    fn spelled_scalars_become_valid_json_with_all_their_digits() {
        let cases = [
            ("1.10", "1.10"),
            ("1E5", "1E5"),
            ("-0", "-0"),
            (" +7 ", "7"),
            ("-.5", "-0.5"),
            ("007.", "7.0"),
            ("+123456789012345678901.5e-3", "123456789012345678901.5e-3"),
            ("TRUE", "true"),
            ("1e", "\"1e\""),
            ("-", "\"-\""),
            (".", "\".\""),
            ("nan", "\"nan\""),
            ("1,\"b\":2", r#""1,\"b\":2""#),
        ];
        for (text, expected) in cases {
            let mut out = Vec::new();
            put_json_scalar(text.as_bytes(), &mut out);
            assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }
}
