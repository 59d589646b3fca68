//! Functions of text. Positions and lengths count characters, from 1.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{DataType, Int64Type};
use memchr::memmem::Finder;
use millrun_engine::TEXT;

use super::search::{is_ascii, places};
use super::{Kind, coerce};
use crate::expr::node::Node;
use crate::expr::rows::{self, Outcome, texts, values};

/// The most characters that `lpad` and `rpad` make.
const MAX_PADDED: i64 = 1 << 20;

pub(super) fn characters(text: &str) -> usize {
    if is_ascii(text) { text.len() } else { text.chars().count() }
}

/// The characters from `start` up to `end`, counted from 0, as far as `text` has them.
#[inline(always)]
fn cut(text: &str, start: i64, end: i64) -> &str {
    let [start, end] = [start.min(end), end].map(|position| position.clamp(0, text.len() as i64) as usize);
    if is_ascii(text) {
        return &text[start..end];
    }
    let offset = |position| text.char_indices().nth(position).map_or(text.len(), |(offset, _)| offset);
    &text[offset(start)..offset(end)]
}

/// Whether `c` is one of Unicode's space separators; tabs and line ends are not.
fn is_space(c: char) -> bool {
    c.is_whitespace() && !c.is_control() && !matches!(c, '\u{2028}' | '\u{2029}')
}

pub(super) fn trim(arguments: Vec<Node>, start: bool, end: bool) -> Node {
    Node::kernel(TEXT, arguments, move |arguments| {
        let sets = arguments.get(1).map(texts);
        rows::slice(arguments, |row, text| {
            let unwanted = |c| sets.as_ref().map_or_else(|| is_space(c), |sets| sets.at(row).contains(c));
            let text = if start { text.trim_start_matches(unwanted) } else { text };
            if end { text.trim_end_matches(unwanted) } else { text }
        })
    })
}

pub(super) fn measure(arguments: Vec<Node>, size: fn(&str) -> usize) -> Node {
    Node::kernel(DataType::Int64, arguments, move |arguments| {
        let texts = texts(&arguments[0]);
        Ok(Arc::new(rows::map::<Int64Type>(arguments, |row| Ok(size(texts.at(row)) as i64))?))
    })
}

/// A negative start counts from the end, and a negative length takes what comes before the start.
pub(super) fn substring(arguments: Vec<Node>) -> Node {
    Node::kernel(TEXT, arguments, |arguments| {
        let starts = values::<Int64Type>(&arguments[1]);
        let lengths = arguments.get(2).map(values::<Int64Type>);
        rows::slice(arguments, |row, text| {
            let start = starts.at(row) + if starts.at(row) < 0 { characters(text) as i64 } else { -1 };
            let other = lengths.as_ref().map_or(i64::MAX, |lengths| start.saturating_add(lengths.at(row)));
            cut(text, start.min(other), start.max(other))
        })
    })
}

/// Some characters at the left or right end. A negative count leaves out that many at the other end.
pub(super) fn end(arguments: Vec<Node>, left: bool) -> Node {
    Node::kernel(TEXT, arguments, move |arguments| {
        let counts = values::<Int64Type>(&arguments[1]);
        rows::slice(arguments, |row, text| {
            let (count, length) = (counts.at(row), characters(text) as i64);
            let kept = if count < 0 { (length + count).max(0) } else { count };
            if left { cut(text, 0, kept) } else { cut(text, length - kept, length) }
        })
    })
}

pub(super) fn pad(arguments: Vec<Node>, left: bool) -> Node {
    Node::kernel(TEXT, arguments, move |arguments| {
        let (subjects, widths, fills) =
            (texts(&arguments[0]), values::<Int64Type>(&arguments[1]), texts(&arguments[2]));
        rows::write(arguments, |row, out| {
            let width = widths.at(row).max(0);
            if width > MAX_PADDED {
                return Err(format!("the width {width} is more than {MAX_PADDED}"));
            }
            let text = cut(subjects.at(row), 0, width);
            let missing = width as usize - characters(text);
            if missing > 0 && fills.at(row).is_empty() {
                return Err("the text to pad with is empty".to_string());
            }
            out.push_str(if left { "" } else { text });
            out.extend(fills.at(row).chars().cycle().take(missing));
            out.push_str(if left { text } else { "" });
            Ok(())
        })
    })
}

/// Joins the arguments that are not null, with the first between the others if `separated`. The result is null where
/// one of the first `strict` arguments is.
fn join(arguments: &[ArrayRef], strict: usize, separated: bool) -> Outcome {
    let rows = rows::count(arguments);
    let nulls = arguments[..strict].iter().map(|argument| rows::present(argument, rows)).reduce(|a, b| &a & &b);
    let parts: Vec<_> = arguments[usize::from(separated)..].iter().map(|part| (part, texts(part))).collect();
    let separators = separated.then(|| texts(&arguments[0]));
    rows::write_rows(rows, nulls.map(Into::into), |row, out| {
        let present = parts.iter().filter(|(part, _)| part.is_valid(row.min(part.len() - 1)));
        for (index, (_, part)) in present.enumerate() {
            out.push_str(separators.as_ref().filter(|_| index > 0).map_or("", |separators| separators.at(row)));
            out.push_str(part.at(row));
        }
        Ok(())
    })
}

/// The operator `||`.
pub(in crate::expr) fn concatenate(operands: Vec<Node>) -> Outcome<Node> {
    let operands: Vec<Node> = operands.into_iter().map(|node| coerce(node, Kind::Text)).collect::<Outcome<_>>()?;
    Ok(Node::kernel(TEXT, operands, |arguments| join(arguments, arguments.len(), false)))
}

pub(super) fn concat(arguments: Vec<Node>) -> Node {
    Node::kernel(TEXT, arguments, |arguments| join(arguments, 0, false))
}

pub(super) fn concat_with(arguments: Vec<Node>) -> Node {
    Node::kernel(TEXT, arguments, |arguments| join(arguments, 1, true))
}

/// What finds the second argument, if that is constant. It is too costly to make for each row.
fn finder(arguments: &[Node]) -> Option<Finder<'static>> {
    arguments[1].as_text().map(|text| Finder::new(text).into_owned())
}

pub(super) fn replace(arguments: Vec<Node>) -> Node {
    let finder = finder(&arguments);
    Node::kernel(TEXT, arguments, move |arguments| {
        let [subjects, olds, news] = [0, 1, 2].map(|index| texts(&arguments[index]));
        rows::write(arguments, |row, out| {
            let (text, old, new, mut copied) = (subjects.at(row), olds.at(row), news.at(row), 0);
            if !old.is_empty() {
                for at in places(text.as_bytes(), old.as_bytes(), finder.as_ref()) {
                    out.push_str(&text[copied..at]);
                    if !new.is_empty() {
                        out.push_str(new);
                    }
                    copied = at + old.len();
                }
            }
            out.push_str(&text[copied..]);
            Ok(())
        })
    })
}

/// A negative number counts from the end. An empty separator splits the text into characters.
pub(super) fn split_part(arguments: Vec<Node>) -> Node {
    let finder = finder(&arguments);
    Node::kernel(TEXT, arguments, move |arguments| {
        let (separators, numbers) = (texts(&arguments[1]), values::<Int64Type>(&arguments[2]));
        rows::slice(arguments, |row, text| {
            let (separator, number) = (separators.at(row), numbers.at(row));
            if separator.is_empty() {
                let index = number + if number < 0 { characters(text) as i64 } else { -1 };
                return cut(text, index, index + 1);
            }
            let mut places = places(text.as_bytes(), separator.as_bytes(), finder.as_ref());
            let start = match number + if number < 0 { places.clone().count() as i64 + 1 } else { -1 } {
                ..0 => None,
                0 => Some(0),
                index => places.nth(index as usize - 1).map(|at| at + separator.len()),
            };
            start.map_or("", |start| &text[start..places.next().unwrap_or(text.len())])
        })
    })
}

pub(super) fn position(arguments: Vec<Node>) -> Node {
    Node::kernel(DataType::Int64, arguments, |arguments| {
        let (subjects, parts) = (texts(&arguments[0]), texts(&arguments[1]));
        Ok(Arc::new(rows::map::<Int64Type>(arguments, |row| {
            let text = subjects.at(row);
            Ok(text.find(parts.at(row)).map_or(0, |offset| characters(&text[..offset]) as i64 + 1))
        })?))
    })
}

pub(super) fn test(arguments: Vec<Node>, holds: impl Fn(&str, &str) -> bool + Send + Sync + 'static) -> Node {
    Node::kernel(DataType::Boolean, arguments, move |arguments| {
        let (subjects, parts) = (texts(&arguments[0]), texts(&arguments[1]));
        Ok(rows::test(arguments, |row| holds(subjects.at(row), parts.at(row))))
    })
}
