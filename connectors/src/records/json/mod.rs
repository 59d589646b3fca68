//! JSON Lines, and JSON files that hold an array or a series of objects.

mod keys;
mod syntax;

use memchr::memchr3;

use super::layout::{Head, line_end};
use super::table::{Cell, Fault, Table};
use super::value::excerpt;
use keys::{Keys, MOST_FIELDS};
use syntax::{Json, MOST_DEPTH, Refusal, Scanned, broken};

/// How records are set apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Framing {
    /// One a line.
    Lines,
    /// By their braces: the items of one array, or objects spread over lines.
    Documents,
}

/// The framing of the JSON that `head` begins, and the offset of its first record.
pub(super) fn sniff(head: &[u8], extent: Head) -> Option<(Framing, usize)> {
    let mut json = Json { bytes: head, multiline: true, escapes: false };
    let start = json.spaces(0);
    let inside = json.spaces(start + 1);
    if inside >= head.len() && extent != Head::Whole {
        return None;
    }
    let first_line_end = line_end(head, start).0;
    Some(match (json.byte(start), json.byte(inside)) {
        (b'[', b'{' | b']') => (Framing::Documents, start + 1),
        (b'{', b'"') if inside > first_line_end => (Framing::Documents, 0),
        (b'{', _) if json.value(start, 0).is_ok_and(|end| end > first_line_end) => (Framing::Documents, 0),
        _ => (Framing::Lines, 0),
    })
}

/// The end of the last whole document of `bytes`.
pub(super) fn cut_documents(bytes: &[u8]) -> Option<usize> {
    std::iter::successors(document_end(bytes, 0), |&end| document_end(bytes, end)).last()
}

/// The offset after the brace that closes the first one from `at`, whether or not what is between is valid.
fn document_end(bytes: &[u8], mut at: usize) -> Option<usize> {
    let mut depth = 0_usize;
    loop {
        at += memchr3(b'"', b'{', b'}', bytes.get(at..)?)? + 1;
        match bytes[at - 1] {
            b'{' => depth += 1,
            b'}' if depth <= 1 => return Some(at),
            b'}' => depth -= 1,
            // A string that lacks its closing quote ends with its line, so that it spoils only one record.
            _ => loop {
                at += memchr3(b'"', b'\\', b'\n', bytes.get(at..)?)? + 1;
                if bytes[at - 1] != b'\\' {
                    break;
                }
                at += 1;
            },
        }
    }
}

#[derive(Debug)]
pub(super) struct Splitter {
    framing: Framing,
    keys: Keys,
}

impl Splitter {
    pub fn new(framing: Framing) -> Splitter {
        Splitter { framing, keys: Keys::new() }
    }

    pub fn split(&mut self, bytes: &[u8], table: &mut Table) {
        let documents = self.framing == Framing::Documents;
        // A nested value that spans lines has to be rewritten, as does a string with an escape.
        let mut json = Json { bytes, multiline: documents, escapes: documents };
        let mut start = 0;
        while start < bytes.len() {
            match bytes[start] {
                b'\n' | b'\r' | b' ' | b'\t' => start += 1,
                b',' | b']' | b'[' if documents => start += 1,
                // The byte-order mark of a file that was joined on.
                0xef if bytes[start..].starts_with("\u{feff}".as_bytes()) => start += 3,
                _ => {
                    let names = table.names.len();
                    start = match self.record(&mut json, start, table) {
                        Ok(end) => {
                            table.records.push(Cell::new(start, end));
                            end + usize::from(!documents)
                        }
                        Err(refusal) => {
                            self.keys.undo(table, names);
                            let fault = self.fault(bytes, start, refusal);
                            let end = fault.record.end as usize;
                            table.faults.push(fault);
                            end
                        }
                    };
                }
            }
        }
        table.escapes = json.escapes;
    }

    #[inline(always)]
    fn record(&mut self, json: &mut Json, start: usize, table: &mut Table) -> Scanned {
        if json.byte(start) != b'{' {
            return Err(broken(start));
        }
        let end = self.keys.record(json, start, table)?;
        if json.multiline {
            return Ok(end);
        }
        let end = json.spaces(end);
        if matches!(json.bytes.get(end), None | Some(b'\n' | b'\r')) { Ok(end) } else { Err(broken(end)) }
    }

    #[cold]
    fn fault(&self, bytes: &[u8], start: usize, refusal: Refusal) -> Fault {
        let end = match self.framing {
            Framing::Lines => line_end(bytes, start).0,
            Framing::Documents if bytes[start] == b'{' => document_end(bytes, start).unwrap_or(bytes.len()),
            Framing::Documents => memchr::memchr(b'{', &bytes[start..]).map_or(bytes.len(), |len| start + len),
        };
        let reason = match refusal {
            Refusal::Syntax(at) => match at as usize {
                at if at == start => format!("'{}' is not a JSON object", excerpt(&bytes[start..end])),
                at if at >= end => "the JSON object is cut off".to_string(),
                at => format!(
                    "the JSON is not valid at byte {} of the record: '{}'",
                    at - start + 1,
                    excerpt(&bytes[at..end])
                ),
            },
            Refusal::TooDeep => format!("the JSON is nested more than {MOST_DEPTH} deep"),
            Refusal::TooManyFields | Refusal::Again => {
                format!("the records have more than {MOST_FIELDS} different fields; name those wanted with --select")
            }
        };
        Fault { record: Cell::new(start, end), reason }
    }
}
