//! Regular expressions that are a row of runs, such as `/([a-z]+)-[0-9]+`, matched in one pass with their groups.
//!
//! On short text, the `regex` crate's three passes (to a match's end, back to its start, and again for the groups) take
//! several times as long.

use std::ops::Range;

use regex_syntax::hir::{Class, Hir, HirKind, Look};
use wide::u8x16;

use super::search::marks;

/// Each start is tried afresh, so the time can grow with the square of the length. Longer text is not for this.
const MAX_TEXT_BYTES: usize = 128;
const MAX_RUNS: usize = 31;

/// Where each run of a match starts, and then where the last one ends.
pub(super) type Edges = [usize; MAX_RUNS + 1];

/// As many bytes of a set as there are, within limits.
struct Run {
    set: [bool; 256],
    /// The same set: the first byte of each range, and how many more it has.
    ranges: Vec<[u8x16; 2]>,
    least: usize,
    most: usize,
}

/// A pattern that matches no empty text, and in which no run could gain by leaving a byte to the next.
#[derive(Default)]
pub(super) struct Runs {
    runs: Vec<Run>,
    /// The runs of each group.
    groups: Vec<Range<usize>>,
    at_start: bool,
    at_end: bool,
}

impl Run {
    fn of_set(set: [bool; 256], least: usize, most: usize) -> Run {
        let (bytes, mut ranges) = (Vec::from_iter((0..=u8::MAX).filter(|&byte| set[usize::from(byte)])), Vec::new());
        for range in bytes.chunk_by(|a, b| a + 1 == *b) {
            ranges.push([range[0], (range.len() - 1) as u8].map(u8x16::splat));
        }
        Run { set, ranges, least, most }
    }

    fn of_byte(byte: u8, least: usize, most: usize) -> Run {
        Run::of_set(std::array::from_fn(|own| own == usize::from(byte)), least, most)
    }

    /// The first place from `at` on whose byte is in the set, or is not; or else the end.
    #[inline(always)]
    fn seek(&self, text: &[u8], mut at: usize, is_in: bool) -> usize {
        let test = |block: u8x16| {
            let within = |&[first, more]: &[u8x16; 2]| (block - first).min(more).simd_eq(block - first);
            let found = self.ranges.iter().fold(u8x16::splat(0), |found, range| found | within(range));
            if is_in { found } else { !found }
        };
        while at < text.len() {
            match marks(text, at, test) {
                0 => at += size_of::<u8x16>(),
                found => return at + found.trailing_zeros() as usize,
            }
        }
        text.len()
    }

    fn new(part: &Hir, least: usize, most: usize) -> Option<Run> {
        let ranges = match part.kind() {
            HirKind::Literal(literal) if literal.0.len() == 1 => return Some(Run::of_byte(literal.0[0], least, most)),
            HirKind::Class(Class::Unicode(class)) => class.ranges(),
            _ => return None,
        };
        // Bytes can stand for wider characters only if all of those are in the set, and they are not counted.
        let last = ranges.last()?;
        let has_all = last.start() <= '\u{80}' && last.end() == char::MAX && least <= 1 && most == usize::MAX;
        let has = |byte| ranges.iter().any(|range| (range.start()..=range.end()).contains(&char::from(byte as u8)));
        (last.end().is_ascii() || has_all).then(|| Run::of_set(std::array::from_fn(has), least, most))
    }
}

impl Runs {
    pub(super) fn new(pattern: &str) -> Option<Runs> {
        let mut all = Runs::default();
        all.add_group(0, &regex_syntax::parse(pattern).ok()?)?;
        for (index, run) in all.runs.iter().enumerate().filter(|(_, run)| run.least < run.most) {
            let later = &all.runs[index + 1..];
            let mut neighbours = later.iter().take(1 + later.iter().take_while(|next| next.least == 0).count());
            if neighbours.any(|next| run.set.iter().zip(next.set).any(|(&own, other)| own && other)) {
                return None;
            }
        }
        all.runs.iter().any(|run| run.least > 0).then_some(all)
    }

    fn add_group(&mut self, index: usize, part: &Hir) -> Option<()> {
        (index == self.groups.len()).then(|| self.groups.push(self.runs.len()..0))?;
        self.add(part)?;
        self.groups[index].end = self.runs.len();
        Some(())
    }

    fn add(&mut self, part: &Hir) -> Option<()> {
        match part.kind() {
            _ if self.at_end => return None,
            HirKind::Concat(parts) => parts.iter().try_for_each(|part| self.add(part))?,
            HirKind::Capture(group) => self.add_group(group.index as usize, &group.sub)?,
            HirKind::Look(Look::Start) if self.runs.is_empty() => self.at_start = true,
            HirKind::Look(Look::End) => self.at_end = true,
            HirKind::Literal(literal) => self.runs.extend(literal.0.iter().map(|&byte| Run::of_byte(byte, 1, 1))),
            HirKind::Repetition(times) if times.greedy => {
                let most = times.max.map_or(usize::MAX, |most| most as usize);
                self.runs.push(Run::new(&times.sub, times.min as usize, most)?);
            }
            _ => self.runs.push(Run::new(part, 1, 1)?),
        }
        (self.runs.len() <= MAX_RUNS).then_some(())
    }

    pub(super) fn suits(&self, text: &str) -> bool {
        text.len() <= MAX_TEXT_BYTES
    }

    /// Where `group` lies in the first match from `from` on. `edges` is only room to work in.
    #[inline]
    pub(super) fn find(&self, text: &str, mut from: usize, group: usize, edges: &mut Edges) -> Option<Range<usize>> {
        let (text, first, group) = (text.as_bytes(), &self.runs[0], self.groups.get(group)?);
        let end = if self.at_start { text.len().min(1) } else { text.len() };
        loop {
            let start = if first.least == 0 { from } else { first.seek(text, from, true) };
            if start >= end {
                return None;
            } else if self.matches(text, start, edges) {
                return Some(edges[group.start]..edges[group.end]);
            }
            from = start + 1;
        }
    }

    #[inline]
    fn matches(&self, text: &[u8], mut at: usize, edges: &mut Edges) -> bool {
        for (run, edge) in self.runs.iter().zip(&mut *edges) {
            let has = |byte: &&u8| run.set[usize::from(**byte)];
            let length = match run.most {
                1 => usize::from(text.get(at).filter(has).is_some()),
                _ if text.get(at).filter(has).is_none() => 0,
                most => (run.seek(text, at, false) - at).min(most),
            };
            if length < run.least {
                return false;
            }
            (*edge, at) = (at, at + length);
        }
        edges[self.runs.len()] = at;
        !self.at_end || at == text.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_and_groups_are_those_of_the_regex_crate() {
        let (mut random, mut found) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..1000 {
            let mut part = || {
                let atom =
                    random.choice(["a", "/", "я", "[ab]", "[^/]", "[0-9]", ".", "(?i:k)", "(?i:b)", "(a|/b)"]).unwrap();
                let times = random.choice(["", "", "+", "+", "*", "?", "{2}", "{1,2}", "{2,}", "+?"]).unwrap();
                random
                    .choice(["@", "@", "@", "(@)", "(@)", "^@", "@$"])
                    .unwrap()
                    .replace('@', &format!("{atom}{times}"))
            };
            let pattern = [part(), part(), part()][..random.usize(1..=3)].concat();
            let Some(runs) = Runs::new(&pattern) else { continue };
            let regex = regex::Regex::new(&pattern).unwrap();
            for _ in 0..30 {
                let text = String::from_iter(
                    (0..random.usize(..30))
                        .map(|_| random.choice(["a", "a", "b", "/", "/", "1", "я", "中", "\n"]).unwrap()),
                );
                let (from, group) = (text.floor_char_boundary(random.usize(..3)), random.usize(..3));
                let expected = regex.captures_at(&text, from).and_then(|groups| Some(groups.get(group)?.range()));
                assert_eq!(runs.find(&text, from, group, &mut Edges::default()), expected, "{pattern} in {text:?}");
                found += usize::from(expected.is_some());
            }
        }
        assert!(found > 500, "{found}");
    }
}
