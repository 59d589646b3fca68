//! From a field as it stands in the input to the text that it means.

use std::borrow::Cow;
use std::fmt::Write;

use millrun_engine::printable;

use super::csv;

const MOST_CHARACTERS_SHOWN: usize = 60;

/// How fields are quoted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syntax {
    Csv,
    Json,
    /// They are not.
    Plain,
}

/// What a field's syntax says of its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Nothing: it is no JSON.
    Open,
    JsonString,
    /// A number, `true` or `false`.
    JsonScalar,
    /// An object or array.
    JsonNested,
}

/// A field that is not null.
#[derive(Debug)]
pub(super) struct Value<'a> {
    /// Without quotes and escapes.
    pub text: Cow<'a, str>,
    pub kind: Kind,
}

impl<'a> Value<'a> {
    /// Reads a field, or says what is wrong with it.
    pub fn new(field: &'a [u8], syntax: Syntax) -> Result<Value<'a>, &'static str> {
        let text = str::from_utf8(field)
            .map_err(|_| "is not UTF-8; name the input's encoding, as in --encoding windows-1252")?;
        let (text, kind) = match (syntax, field) {
            (Syntax::Plain, _) => (text.into(), Kind::Open),
            (Syntax::Csv, _) => (csv::unquote(text), Kind::Open),
            (Syntax::Json, [b'"', inner @ .., b'"']) if !inner.contains(&b'\\') => {
                (text[1..text.len() - 1].into(), Kind::JsonString)
            }
            (Syntax::Json, [b'"', ..]) => {
                let text: String = serde_json::from_str(text).map_err(|_| "has half of a \\u surrogate pair")?;
                (text.into(), Kind::JsonString)
            }
            (Syntax::Json, [b'{' | b'[', ..]) => (on_one_line(text), Kind::JsonNested),
            (Syntax::Json, _) => (text.into(), Kind::JsonScalar),
        };
        Ok(Value { text, kind })
    }

    /// The text without the spaces around it.
    pub fn trimmed(&self) -> &str {
        self.text.trim()
    }

    pub fn boolean(&self) -> Option<bool> {
        let is = |spelling| self.trimmed().eq_ignore_ascii_case(spelling);
        (is("true") || is("false")).then(|| is("true"))
    }
}

/// JSON without its line breaks and indents. No string holds a bare line break, so none changes.
fn on_one_line(json: &str) -> Cow<'_, str> {
    if memchr::memchr2(b'\n', b'\r', json.as_bytes()).is_none() {
        return json.into();
    }
    json.split(['\n', '\r']).map(str::trim_ascii).collect()
}

/// `bytes` as text, with `\xHH` for each byte that is not UTF-8. If there are any, backslashes are doubled, so that
/// the bytes can be recovered.
pub(super) fn escape_bytes(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::new();
    for piece in bytes.utf8_chunks() {
        text.push_str(&piece.valid().replace('\\', "\\\\"));
        for byte in piece.invalid() {
            let _ = write!(text, "\\x{byte:02X}");
        }
    }
    text.into()
}

/// The start of `bytes`, fit for a message.
pub(super) fn excerpt(bytes: &[u8]) -> String {
    let text = escape_bytes(bytes);
    match text.char_indices().nth(MOST_CHARACTERS_SHOWN) {
        Some((end, _)) => format!("{}…", printable(&text[..end])),
        None => printable(&text).into_owned(),
    }
}
