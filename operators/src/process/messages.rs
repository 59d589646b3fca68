//! A program's standard error: its counters, its status and its log.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::Write;

use millrun_engine::{Error, Result, printable};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 16 << 10;
const LAST_LINES: usize = 20;
const MAX_COUNTERS: usize = 10_000;

/// Counts by group and name. It prints each group's name, and under it a `Name=value` line for each counter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskCounters(BTreeMap<String, BTreeMap<String, i64>>);

impl TaskCounters {
    /// Adds to one count. It fails past 10,000 counters.
    pub fn add(&mut self, group: &str, name: &str, amount: i64) -> Result<()> {
        if let Some(count) = self.0.get_mut(group).and_then(|names| names.get_mut(name)) {
            *count = count.wrapping_add(amount);
        } else if self.0.values().map(BTreeMap::len).sum::<usize>() < MAX_COUNTERS {
            self.0.entry(group.into()).or_default().insert(name.into(), amount);
        } else {
            return Err(Error::Data(format!("the counter '{group},{name}' is past the limit of {MAX_COUNTERS}")));
        }
        Ok(())
    }

    /// Adds all the counts of `other`.
    pub fn merge(&mut self, other: &TaskCounters) -> Result<()> {
        other.iter().try_for_each(|(group, name, amount)| self.add(group, name, amount))
    }

    /// One count, or zero if there is no such counter.
    pub fn get(&self, group: &str, name: &str) -> i64 {
        self.0.get(group).and_then(|names| names.get(name)).copied().unwrap_or(0)
    }

    /// Every group, name and count.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, i64)> {
        self.0.iter().flat_map(|(group, names)| names.iter().map(move |(name, count)| (&**group, &**name, *count)))
    }
}

impl fmt::Display for TaskCounters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(group, names)| {
            writeln!(f, "[{}]", printable(group))?;
            names.iter().try_for_each(|(name, count)| writeln!(f, "{}={count}", printable(name)))
        })
    }
}

/// Writes one line to standard error, as plain text with tabs.
pub fn log(line: &str) {
    let line = line.split('\t').map(printable).collect::<Vec<_>>().join("\t") + "\n";
    // With standard error closed, there is nobody left to tell.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

#[derive(Default)]
pub(super) struct Messages<'a> {
    reporter_prefix: &'a str,
    line: Vec<u8>,
    pub counters: TaskCounters,
    pub status: Option<String>,
    pub last_lines: VecDeque<String>,
}

impl<'a> Messages<'a> {
    pub fn new(reporter_prefix: &'a str) -> Self {
        Messages { reporter_prefix, ..Messages::default() }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            self.line.extend_from_slice(piece);
            if self.line.pop_if(|byte| matches!(byte, b'\n' | b'\r')).is_some() || self.line.len() > MAX_LINE_BYTES {
                self.end_line()?;
            }
        }
        Ok(())
    }

    pub fn end_line(&mut self) -> Result<()> {
        let line = String::from_utf8_lossy(&self.line);
        if let Some(report) = line.strip_prefix(self.reporter_prefix) {
            if let Some((group, name, amount)) = report.strip_prefix("counter:").and_then(parse_counter) {
                self.counters.add(group, name, amount)?;
            } else if let Some(status) = report.strip_prefix("status:") {
                self.status = Some(status.trim().into());
            } else {
                log(&format!("millrun: this is not a counter or a status: {line}"));
            }
        } else if !line.is_empty() {
            log(&line);
            if self.last_lines.len() == LAST_LINES {
                self.last_lines.pop_front();
            }
            self.last_lines.push_back(line.into_owned());
        }
        self.line.clear();
        Ok(())
    }
}

fn parse_counter(report: &str) -> Option<(&str, &str, i64)> {
    let (group, rest) = report.trim().trim_end_matches(',').split_once(',')?;
    let (name, amount) = rest.split_once(',')?;
    Some((group, name, amount.parse().ok()?))
}
