//! The grammar of separated values, a byte at a time.
//!
//! A quote opens a field only at its start. Anywhere else outside quotes it is a character like any other.

use std::borrow::Cow;

use memchr::{memchr, memchr2, memrchr_iter};

use crate::records::layout::{after_last_line, line_end};

/// What divides a line into fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub delimiter: u8,
    /// Whether spaces are beside each separator, and are no part of the field.
    pub padded: bool,
    /// Whether a [`Flaw::Runaway`] is taken for a quote that is never closed.
    pub ends_runaways: bool,
}

/// What is wrong with a field's quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    /// Nothing closes it. It is taken to end with its line.
    Unclosed,
    /// It spans lines, and text follows the quote that closes it: that quote was likely meant to open another.
    Runaway,
}

impl Dialect {
    pub fn new(delimiter: u8, padded: bool) -> Dialect {
        Dialect { delimiter, padded, ends_runaways: false }
    }

    /// Reads the field at `start`. Returns the offset of the separator or of the last byte of the line end.
    pub(super) fn field_end(self, bytes: &[u8], start: usize) -> (usize, Option<Flaw>) {
        let open =
            start + if self.padded { bytes[start..].iter().take_while(|&&byte| byte == b' ').count() } else { 0 };
        let unclosed = || {
            let (end, next) = line_end(bytes, open);
            (end.max(next - 1), Some(Flaw::Unclosed))
        };
        let mut unquoted = start;
        if bytes.get(open) == Some(&b'"') {
            let Some(close) = closing_quote(bytes, open) else { return unclosed() };
            unquoted = close + 1;
        }
        let ends = |&byte: &u8| byte == self.delimiter || byte == b'\n' || byte == b'\r';
        let end = bytes[unquoted..].iter().position(ends).map_or(bytes.len(), |len| unquoted + len);
        let runaway = unquoted > start
            && !bytes[unquoted..end].trim_ascii().is_empty()
            && memchr2(b'\n', b'\r', &bytes[start..unquoted]).is_some();
        if runaway && self.ends_runaways {
            return unclosed();
        }
        (end + usize::from(bytes[end..].starts_with(b"\r\n")), runaway.then_some(Flaw::Runaway))
    }

    /// The end of the last whole record of `bytes`, which start at a record.
    pub fn cut(self, bytes: &[u8]) -> Option<usize> {
        // A lone quote in mid-field either closes the field or is literal, so what follows it is outside quotes.
        // Reading can begin there, however much comes before.
        let is_landmark = |&quote: &usize| {
            let before = quote.checked_sub(1).map(|before| bytes[before]);
            before.is_some_and(|byte| byte != self.delimiter && !matches!(byte, b'"' | b'\n' | b'\r' | b' '))
                && bytes.get(quote + 1).is_some_and(|&byte| byte != b'"')
        };
        let mut end = bytes.len();
        for landmark in memrchr_iter(b'"', bytes).filter(is_landmark) {
            if let Some(cut) = self.last_record_end(&bytes[..end], landmark + 1) {
                return Some(cut);
            }
            end = landmark + 1;
        }
        self.last_record_end(&bytes[..end], 0)
    }

    /// The offset after the last line end that is not in quotes, given that `at` is not.
    fn last_record_end(self, bytes: &[u8], mut at: usize) -> Option<usize> {
        let mut last = None;
        loop {
            let quote = memchr(b'"', &bytes[at..]).map(|len| at + len);
            last = after_last_line(&bytes[at..quote.unwrap_or(bytes.len())]).map(|len| at + len).or(last);
            let Some(quote) = quote else { return last };
            let before = bytes[..quote].iter().rfind(|&&byte| !(self.padded && byte == b' '));
            let opens = before.is_none_or(|&byte| byte == self.delimiter || byte == b'\n' || byte == b'\r');
            let Some(end) = (if opens { closing_quote(bytes, quote) } else { Some(quote) }) else { return last };
            at = end + 1;
        }
    }
}

fn closing_quote(bytes: &[u8], open: usize) -> Option<usize> {
    let mut at = open + 1;
    loop {
        at += memchr(b'"', &bytes[at..])?;
        if bytes.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        at += 2;
    }
}

/// The text of a field. One that is not wholly in quotes, such as `"Hi" she said`, is as it stands.
pub fn unquote(field: &str) -> Cow<'_, str> {
    let close = field.starts_with('"').then(|| closing_quote(field.as_bytes(), 0)).flatten();
    match close.filter(|close| field[close + 1..].trim_ascii().is_empty()).map(|close| &field[1..close]) {
        Some(inner) if memchr(b'"', inner.as_bytes()).is_some() => {
            // Every quote in it is one of a pair.
            let (mut text, mut copied) = (String::with_capacity(inner.len()), 0);
            for quote in memchr::memchr_iter(b'"', inner.as_bytes()).step_by(2) {
                text.push_str(&inner[copied..quote]);
                copied = quote + 1;
            }
            (text + &inner[copied..]).into()
        }
        inner => inner.unwrap_or(field).into(),
    }
}
