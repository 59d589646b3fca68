//! Divides a dataset among the tasks of a cluster.

use std::sync::Arc;

use millrun_engine::{Demand, Result};
use serde::{Deserialize, Serialize};

use super::super::plan::Content;
use super::super::span::{self, Edge, Extent, Span};
use super::super::{Entry, Framing, LineFraming};
use super::Dataset;

/// Opening a file takes time, however small it is.
const MOST_FILES: usize = 256;

/// What one task reads: some whole files, or a span of one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Split {
    pub(super) files: Vec<usize>,
    pub(super) span: Option<Span>,
    is_text: bool,
}

impl Split {
    /// Whether it has yet to be [measured](Dataset::measure). Until then, its line numbers are wrong, and a job fails
    /// with [`Error::Misfit`](millrun_engine::Error::Misfit) if it does not end with a record.
    pub fn is_guess(&self) -> bool {
        self.is_text && self.span.is_some_and(|span| matches!(span.end, Edge::Near(_)))
    }
}

impl Dataset {
    /// The size of the files that `demand` needs.
    pub fn bytes_to_read(&mut self, demand: &Demand) -> Result<u64> {
        Ok(self.resolve(demand)?.0.to_read(|_| true).iter().filter_map(|(entry, _)| entry.size()).sum())
    }

    /// Those files, in order, in splits of about `split_bytes`.
    pub fn splits(&mut self, demand: &Demand, split_bytes: u64) -> Result<Vec<Split>> {
        let (mut splits, mut room) = (Vec::<Split>::new(), 0);
        for (entry, content) in self.resolve(demand)?.0.to_read(|_| true) {
            let size = entry.size().unwrap_or(0);
            if size > split_bytes && is_splittable(&entry, &content)? {
                let count = size.div_ceil(split_bytes);
                let edge = |index: u64| Edge::Near((u128::from(size) * u128::from(index) / u128::from(count)) as u64);
                splits.extend((0..count).map(|index| Split {
                    files: vec![entry.index],
                    span: Some(Span { start: edge(index), end: edge(index + 1), lines_before: 0 }),
                    is_text: !matches!(content, Content::Columns(_)),
                }));
                room = 0;
                continue;
            }
            match splits.last_mut().filter(|last| room > size / 2 && last.files.len() < MOST_FILES) {
                Some(last) => last.files.push(entry.index),
                None => {
                    splits.push(Split { files: vec![entry.index], ..Split::default() });
                    room = split_bytes;
                }
            }
            room = room.saturating_sub(size);
        }
        Ok(splits)
    }

    /// In a task, measures its split, if that is a span of text.
    pub fn measure(&mut self, demand: &Demand) -> Result<Option<Extent>> {
        let Some((entry, content)) = self.resolve(demand)?.0.to_read(|_| true).pop() else { return Ok(None) };
        let (framing, preamble): (Arc<dyn Framing>, _) = match content {
            Content::Lines => (Arc::new(LineFraming), 0),
            Content::Records(layout) => (layout.clone(), layout.body_start() as u64),
            Content::Columns(_) => return Ok(None),
        };
        let body = entry.utf8_start(&*entry.open()?)?.unwrap_or(0) + preamble..entry.size().unwrap_or(0);
        entry.span.map(|span| span.measure(&entry, framing, body, &self.context)).transpose()
    }

    /// Corrects the guessed `splits` by their `extents`. Those that are still guesses afterwards, and whose extent is
    /// gone, must be measured again.
    pub fn align(&self, splits: &mut [Split], mut extents: &mut [Option<Extent>]) {
        for of_file in splits.chunk_by_mut(|a, b| a.files == b.files) {
            let Some(own) = extents.split_off_mut(..of_file.len()) else { return };
            if of_file[0].is_guess() {
                let size = self.entries[of_file[0].files[0]].size().unwrap_or(0);
                span::align(&mut Vec::from_iter(of_file.iter_mut().filter_map(|split| split.span.as_mut())), own, size);
            }
        }
    }
}

fn is_splittable(entry: &Entry, content: &Content) -> Result<bool> {
    Ok(match content {
        _ if entry.codec.is_some() => false,
        Content::Columns(_) => true,
        Content::Records(layout) if layout.has_documents() => false,
        Content::Lines | Content::Records(_) => entry.utf8_start(&*entry.open()?)?.is_some(),
    })
}

#[cfg(test)]
mod tests {
    use millrun_engine::{Error, Rest};

    use super::super::super::Input;
    use super::super::super::testing::{Folder, collect, context, rows};
    use super::*;

    #[test]
    fn guessed_splits_are_right_or_fail_and_measured_ones_are_right() {
        let (mut random, job, mut misfits) = (fastrand::Rng::with_seed(1), context(1, None), 0);
        let demand = Demand { rest: Rest::Spelled { kinds: false }, ordered: true, ..Demand::default() };
        for round in 0..40 {
            let (end, name) = (["\n", "\r\n", "\r"][round % 3], ["a.csv", "a.csv", "a.csv", "a.txt"][round % 4]);
            let notes =
                ["plain", "5\" nail", "\"x,\"\"y\"\"\"", "\"two\n7,lines\"", "\"\n\n1,\"\"\n\"", &"w".repeat(200)];
            let notes = &notes[..random.usize(1..=notes.len())];
            let lines: Vec<_> = (0..30).map(|row| format!("{row},{}", notes[random.usize(..notes.len())])).collect();
            let text = format!("\u{feff}id,note{end}{}{}", lines.join(end), if random.bool() { end } else { "" });
            let folder = Folder::with(&[(name, &text)]);
            let input = Input::new(folder.path(name));
            let mut whole = input.open_to_brief(&job).unwrap();
            let expected = rows(&collect(&mut whole, &demand, &job).unwrap());

            let (mut splits, briefing) = (whole.splits(&demand, text.len() as u64 / 9).unwrap(), whole.briefing());
            let open = |split: &Split| input.open_briefed(&briefing, split, &folder.path("bad"), &job).unwrap();
            let read = |splits: &[Split]| {
                let packets = splits.iter().map(|split| collect(&mut open(split), &demand, &job));
                packets.collect::<Result<Vec<_>>>().map(|packets| packets.concat())
            };
            match read(&splits) {
                Err(Error::Misfit(_) | Error::Data(_)) => misfits += 1,
                packets => assert_eq!(rows(&packets.unwrap()), expected, "{text:?}"),
            }
            let mut extents = vec![None; splits.len()];
            while splits.iter().any(Split::is_guess) {
                for (split, extent) in splits.iter().zip(&mut extents).filter(|(_, extent)| extent.is_none()) {
                    *extent = open(split).measure(&demand).unwrap();
                }
                whole.align(&mut splits, &mut extents);
            }
            let packets = read(&splits).unwrap();
            assert_eq!(rows(&packets), expected, "{text:?}");
            for origin in packets.iter().filter_map(|packet| packet.origin.as_ref()) {
                let before = text[..origin.offset as usize].replace("\r\n", "\n");
                assert_eq!(origin.line, 1 + before.matches(['\n', '\r']).count() as u64, "{text:?}");
            }
        }
        assert!((5..35).contains(&misfits), "{misfits}");
    }
}
