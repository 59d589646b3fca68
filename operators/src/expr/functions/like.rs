//! `like` and `ilike`. Arrow's kernel always takes a backslash as an escape, and compiles its pattern for each batch.

use arrow::datatypes::DataType;
use memchr::memmem::Finder;
use regex::{Regex, RegexBuilder};

use super::search::places;
use super::{Kind, coerce};
use crate::expr::node::Node;
use crate::expr::rows::{self, Outcome, excerpt, texts};

enum Matcher {
    Exact(String),
    /// Pieces of text with a `%` between each two.
    Pieces {
        first: String,
        middle: Vec<Finder<'static>>,
        last: String,
    },
    Regex(Regex),
}

impl Matcher {
    fn new(pattern: &str, ignore_case: bool, escape: Option<char>) -> Outcome<Matcher> {
        let (mut pieces, mut piece, mut regex) = (Vec::new(), String::new(), String::new());
        let mut plain = !ignore_case;
        let mut characters = pattern.chars();
        while let Some(c) = characters.next() {
            let literal = match c {
                _ if Some(c) == escape => characters
                    .next()
                    .ok_or_else(|| format!("the pattern '{}' ends with its escape", excerpt(pattern)))?,
                '%' => {
                    pieces.push(std::mem::take(&mut piece));
                    regex.push_str(".*");
                    continue;
                }
                '_' => {
                    plain = false;
                    regex.push('.');
                    continue;
                }
                _ => c,
            };
            piece.push(literal);
            regex.push_str(&regex::escape(literal.encode_utf8(&mut [0; 4])));
        }
        Ok(match pieces.split_first() {
            _ if !plain => {
                // Open ends let the search skip ahead to a literal. A `*` that is text has a backslash before it.
                let (inner, anchor) =
                    (regex.trim_start_matches(".*").trim_end_matches(".*"), |open, at| if open { "" } else { at });
                let (start, end) = (anchor(regex.starts_with(".*"), "^"), anchor(regex.ends_with(".*"), "$"));
                let regex =
                    RegexBuilder::new(&format!("(?s){start}{inner}{end}")).case_insensitive(ignore_case).build();
                Matcher::Regex(regex.map_err(|error| format!("the pattern '{}': {error}", excerpt(pattern)))?)
            }
            None => Matcher::Exact(piece),
            Some((first, middle)) => {
                let middle = middle.iter().filter(|piece| !piece.is_empty());
                let middle = middle.map(|piece| Finder::new(piece).into_owned()).collect();
                Matcher::Pieces { first: first.clone(), middle, last: piece }
            }
        })
    }

    #[inline(always)]
    fn matches(&self, text: &str) -> bool {
        match self {
            Matcher::Exact(whole) => text == whole,
            Matcher::Regex(regex) => regex.is_match(text),
            Matcher::Pieces { first, middle, last } => {
                // Comparing with nothing would still cost a call.
                let rest = if first.is_empty() { Some(text) } else { text.strip_prefix(first) };
                let Some(rest) =
                    rest.and_then(|rest| if last.is_empty() { Some(rest) } else { rest.strip_suffix(last) })
                else {
                    return false;
                };
                let mut rest = rest.as_bytes();
                middle.iter().all(|piece| {
                    let found = places(rest, piece.needle(), Some(piece)).next();
                    found.map(|at| rest = &rest[at + piece.needle().len()..]).is_some()
                })
            }
        }
    }
}

pub(in crate::expr) fn like(operands: Vec<Node>, ignore_case: bool, escape: Option<char>) -> Outcome<Node> {
    let operands: Vec<Node> = operands.into_iter().map(|node| coerce(node, Kind::Text)).collect::<Outcome<_>>()?;
    if let Some(pattern) = operands[1].as_text() {
        let matcher = Matcher::new(pattern, ignore_case, escape)?;
        return Ok(Node::kernel(DataType::Boolean, operands, move |arguments| {
            let subjects = texts(&arguments[0]);
            Ok(rows::test(arguments, |row| matcher.matches(subjects.at(row))))
        }));
    }
    Ok(Node::kernel(DataType::Boolean, operands, move |arguments| {
        let (subjects, patterns) = (texts(&arguments[0]), texts(&arguments[1]));
        let (mut matchers, mut failure) = (hashbrown::HashMap::new(), None);
        let results = rows::test(arguments, |row| {
            let pattern = patterns.at(row);
            match matchers.entry(pattern).or_insert_with(|| Matcher::new(pattern, ignore_case, escape)) {
                Ok(matcher) => matcher.matches(subjects.at(row)),
                Err(cause) => {
                    failure.get_or_insert_with(|| cause.clone());
                    false
                }
            }
        });
        failure.map_or(Ok(results), Err)
    }))
}
