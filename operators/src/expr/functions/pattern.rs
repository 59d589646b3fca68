//! Regular expressions, each compiled once.

use arrow::datatypes::DataType;
use millrun_engine::{REGEX_NESTING, TEXT};
use regex::{Regex, RegexBuilder};

use super::runs::{Edges, Runs};
use super::setting;
use crate::expr::node::Node;
use crate::expr::rows::{self, Outcome, excerpt, texts};

/// `pattern` with `\d`, `\w`, `\s` and `\b` narrowed to ASCII, which is what they mean in DuckDB.
fn ascii_classes(pattern: &str) -> String {
    let mut narrowed = String::new();
    let mut characters = pattern.chars();
    while let Some(c) = characters.next() {
        match if c == '\\' { characters.next() } else { None } {
            Some('d') => narrowed.push_str("[0-9]"),
            Some('D') => narrowed.push_str("[^0-9]"),
            Some('w') => narrowed.push_str("[0-9A-Za-z_]"),
            Some('W') => narrowed.push_str("[^0-9A-Za-z_]"),
            Some('s') => narrowed.push_str(r"[\t\n\f\r ]"),
            Some('S') => narrowed.push_str(r"[^\t\n\f\r ]"),
            Some('b') => narrowed.push_str(r"(?-u:\b)"),
            Some(bracket @ ('<' | '>')) => narrowed.push(bracket),
            escaped => narrowed.extend([c].into_iter().chain(escaped)),
        }
    }
    narrowed
}

fn options(arguments: &[Node], index: usize) -> Outcome<&str> {
    arguments.get(index).map_or(Ok(""), |options| setting(options, "options"))
}

fn compile(pattern: &Node, options: &str, whole: bool) -> Outcome<Regex> {
    let pattern = setting(pattern, "pattern")?;
    if let Some(unknown) = options.chars().find(|option| !"cilsg".contains(*option)) {
        return Err(format!("there is no option {unknown:?}; the options are c, i, l, s and g"));
    }
    let source = if options.contains('l') { regex::escape(pattern) } else { ascii_classes(pattern) };
    let flag = |is_on, flag| if is_on { flag } else { "" };
    let flags = [flag(options.rfind('i') > options.rfind('c'), "(?i)"), flag(options.contains('s'), "(?s)")].concat();
    let source = flags + &if whole { format!("^(?:{source})$") } else { source };
    RegexBuilder::new(&source).nest_limit(REGEX_NESTING).build().map_err(|error| {
        let report = error.to_string();
        let cause = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("'{}' is not a regular expression: {cause}", excerpt(pattern))
    })
}

pub(super) fn matches(arguments: Vec<Node>, whole: bool) -> Outcome<Node> {
    let regex = compile(&arguments[1], options(&arguments, 2)?, whole)?;
    Ok(Node::kernel(DataType::Boolean, arguments, move |arguments| {
        let texts = texts(&arguments[0]);
        Ok(rows::test(arguments, |row| regex.is_match(texts.at(row))))
    }))
}

/// A group of the first match; empty text if there is none.
pub(super) fn extract(arguments: Vec<Node>) -> Outcome<Node> {
    let regex = compile(&arguments[1], options(&arguments, 3)?, false)?;
    let group = arguments.get(2).map_or(Some(0), |group| usize::try_from(group.as_int()?).ok());
    let group = group.ok_or("the group must be a constant number, 0 or more")?;
    let runs = Runs::new(regex.as_str());
    Ok(Node::kernel(TEXT, arguments, move |arguments| {
        let (mut groups, mut edges) = (regex.capture_locations(), Edges::default());
        rows::slice(arguments, |_, text| {
            let span = match &runs {
                Some(runs) if runs.suits(text) => runs.find(text, 0, group, &mut edges),
                _ if group == 0 => regex.find(text).map(|found| found.range()),
                _ => regex
                    .captures_read(&mut groups, text)
                    .and_then(|_| groups.get(group))
                    .map(|(start, end)| start..end),
            };
            span.map_or("", |span| &text[span])
        })
    }))
}

/// Replaces the first match, or all with the option `g`. In the replacement, `\1` stands for a group.
pub(super) fn replace(arguments: Vec<Node>) -> Outcome<Node> {
    let options = options(&arguments, 3)?;
    let (regex, all) = (compile(&arguments[1], options, false)?, options.contains('g'));
    let runs = Runs::new(regex.as_str());
    let is_plain = arguments[2].as_text().is_some_and(|replacement| !replacement.contains('\\'));
    Ok(Node::kernel(TEXT, arguments, move |arguments| {
        let (subjects, replacements) = (texts(&arguments[0]), texts(&arguments[2]));
        let (mut groups, mut edges) = (regex.capture_locations(), Edges::default());
        rows::write(arguments, |row, out| {
            let (text, mut copied) = (subjects.at(row), 0);
            let (runs, mut matches) = (runs.as_ref().filter(|runs| runs.suits(text)), None);
            let mut next = |from| match runs {
                Some(runs) => runs.find(text, from, 0, &mut edges),
                None => matches.get_or_insert_with(|| regex.find_iter(text)).next().map(|found| found.range()),
            };
            for _ in 0..if all { usize::MAX } else { 1 } {
                let Some(found) = next(copied) else { break };
                out.push_str(&text[copied..found.start]);
                copied = found.end;
                let mut rest = replacements.at(row);
                if is_plain || !rest.contains('\\') {
                    out.push_str(rest);
                    continue;
                }
                regex.captures_read_at(&mut groups, text, found.start);
                while let Some((plain, escaped)) = rest.split_once('\\') {
                    out.push_str(plain);
                    match escaped.as_bytes().first() {
                        Some(digit @ b'0'..=b'9') => {
                            out.extend(groups.get(usize::from(digit - b'0')).map(|(start, end)| &text[start..end]));
                        }
                        Some(b'\\') => out.push('\\'),
                        _ => return Err("in a replacement, a backslash comes before a digit or a backslash".into()),
                    }
                    rest = &escaped[1..];
                }
                out.push_str(rest);
            }
            out.push_str(&text[copied..]);
            Ok(())
        })
    }))
}
