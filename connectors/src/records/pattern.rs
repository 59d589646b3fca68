//! Lines that a regular expression divides into columns.

use millrun_engine::{Error, REGEX_NESTING, Result};
use regex::bytes::{CaptureLocations, Regex, RegexBuilder};

use super::layout::line_end;
use super::names::distinct;
use super::options::Options;
use super::table::{Cell, Fault, Table};
use super::value::excerpt;

#[derive(Clone, Debug)]
pub(super) struct Pattern {
    regex: Regex,
    /// The groups that are columns: the named ones, or all if none has a name.
    groups: Vec<usize>,
}

impl Pattern {
    pub fn new(pattern: &str) -> Result<Pattern> {
        let regex = RegexBuilder::new(pattern).nest_limit(REGEX_NESTING).build();
        let regex = regex.map_err(|error| Error::Usage(format!("--pattern is not valid: {error}")))?;
        let mut groups: Vec<usize> =
            regex.capture_names().enumerate().filter_map(|(group, name)| name.map(|_| group)).collect();
        if groups.is_empty() {
            groups.extend(1..regex.captures_len());
        }
        if groups.is_empty() {
            return Err(Error::Usage("--pattern needs a group for each column, as in (?<name>\\S+)".into()));
        }
        Ok(Pattern { regex, groups })
    }

    /// The names of the columns.
    pub fn columns(&self, options: &Options) -> Result<Vec<String>> {
        let names: Vec<&str> = self.regex.capture_names().flatten().collect();
        match &options.columns {
            Some(columns) if columns.len() == self.groups.len() => Ok(columns.clone()),
            None if !names.is_empty() => Ok(distinct(names)),
            _ => Err(Error::Usage(format!(
                "name the {} groups of --pattern, as in (?<name>\\S+), or give as many names to --columns",
                self.groups.len()
            ))),
        }
    }

    pub fn splitter(&self, columns: &[String], table: &mut Table) -> Splitter {
        let wanted = table.add_header(columns).into_iter().map(|(position, slot)| (self.groups[position], slot));
        // A clone has scratch space of its own, which lanes would otherwise contend for.
        Splitter { regex: self.regex.clone(), found: self.regex.capture_locations(), wanted: wanted.collect() }
    }
}

#[derive(Debug)]
pub(super) struct Splitter {
    regex: Regex,
    found: CaptureLocations,
    /// The group and slot of each wanted column.
    wanted: Vec<(usize, usize)>,
}

impl Splitter {
    pub fn split(&mut self, bytes: &[u8], table: &mut Table) {
        let mut start = 0;
        while start < bytes.len() {
            let (end, next) = line_end(bytes, start);
            let (record, line) = (Cell::new(start, end), &bytes[start..end]);
            if line.trim_ascii().is_empty() {
                // A blank line is no row.
            } else if self.matches(line) {
                table.records.push(record);
                for &(group, slot) in &self.wanted {
                    let (from, to) = self.found.get(group).unwrap_or_default();
                    table.columns[slot].push(Cell::new(start + from, start + to));
                }
            } else {
                let hint =
                    if str::from_utf8(line).is_ok() { "" } else { ", and is not UTF-8, which --encoding may mend" };
                let reason = format!("'{}' does not match --pattern{hint}", excerpt(line));
                table.faults.push(Fault { record, reason });
            }
            start = next;
        }
    }

    fn matches(&mut self, line: &[u8]) -> bool {
        if self.wanted.is_empty() {
            return self.regex.is_match(line);
        }
        self.regex.captures_read(&mut self.found, line).is_some()
    }
}
