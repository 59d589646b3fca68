//! How the values that an aggregate keeps go through a sort: in short sorted pieces, which cost far less than a row each.
//!
//! A piece is its first value, which it is sorted by, and a list of the others. Once a piece has been read, no later one
//! has a value below its first, so all values up to there can be given in order.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, LargeListArray, UInt32Array, make_comparator};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat, filter, take};
use arrow::datatypes::DataType;
use millrun_engine::{Result, raw};

use super::key::{Codec, Form, Key, with_key};
use super::lists::{list_of, windows};
use crate::BATCH_ROWS;
use crate::batch::unpin;

const PIECE_BYTES: usize = 512;
const MAX_SORTED_VALUES: usize = 1 << 20;

/// Cuts lists into pieces.
///
/// A merge holds up to a piece of every run, which is what was sorted together. So runs draw on an allowance, and when
/// that is used up, a piece is one value.
pub(crate) struct Cutter {
    allowance: usize,
    piece_bytes: usize,
    sorted_values: usize,
}

impl Cutter {
    /// A cutter for a sort that has this much `memory`.
    pub fn new(memory: usize) -> Cutter {
        let sorted_values = (memory / 64).clamp(BATCH_ROWS, MAX_SORTED_VALUES);
        Cutter { allowance: memory / 4, piece_bytes: 0, sorted_values }
    }

    /// Says that no key has two lists from now until [`Cutter::end_run`].
    pub fn start_run(&mut self) {
        self.piece_bytes = PIECE_BYTES.min(self.allowance / 64);
        self.allowance -= self.piece_bytes;
    }

    pub fn end_run(&mut self) {
        self.piece_bytes = 0;
    }

    /// Gives `keep` the pieces of `lists`, a batch at a time: the row of each one's list, and its two columns.
    pub fn cut(
        &mut self,
        lists: &LargeListArray,
        mut keep: impl FnMut(&UInt32Array, [ArrayRef; 2]) -> Result<()>,
    ) -> Result<()> {
        for (index, (mut values, parts)) in windows(lists, self.sorted_values).enumerate() {
            if index > 0 && self.piece_bytes > 0 {
                self.start_run();
            }
            let piece = 1 + longest(&values).map_or(0, |bytes| self.piece_bytes / bytes);
            if piece > 1 {
                values = sorted(&values, (0..values.len() as u32).collect(), parts.iter().map(|part| part.1))?;
            }
            let mut pieces = parts.iter().flat_map(|&(row, length)| {
                (0..length).step_by(piece).map(move |start| (row as u32, piece.min(length - start)))
            });
            let mut start = 0;
            while start < values.len() {
                let (mut rows, mut firsts, mut ends, mut count) = (Vec::new(), Vec::new(), vec![0], 0);
                while count < BATCH_ROWS
                    && let Some((row, length)) = pieces.next()
                {
                    rows.push(row);
                    firsts.push(count as u32);
                    count += length;
                    ends.push((count - rows.len()) as i64);
                }
                let (batch, mut is_later) = (values.slice(start, count), vec![true; count]);
                firsts.iter().for_each(|&first| is_later[first as usize] = false);
                let later = unpin(filter(&batch, &BooleanArray::from(is_later))?)?;
                let firsts = unpin(take(&batch, &UInt32Array::from(firsts), None)?)?;
                keep(&rows.into(), [firsts, Arc::new(list_of(OffsetBuffer::new(ends.into()), later)?)])?;
                start += count;
            }
        }
        Ok(())
    }
}

/// The bytes of the longest of `values`, if they are of a type that goes in pieces.
fn longest(values: &ArrayRef) -> Option<usize> {
    match values.data_type() {
        DataType::Utf8View | DataType::BinaryView => {
            raw::<u128>(values).iter().map(|&view| size_of::<u128>() + view as u32 as usize).max()
        }
        DataType::Interval(_) => None,
        other => other.primitive_width().filter(|&width| width <= size_of::<i128>()),
    }
}

/// These `rows` of `values`, sorted within consecutive groups of these `lengths`.
fn sorted(values: &ArrayRef, mut rows: Vec<u32>, lengths: impl Iterator<Item = usize>) -> Result<ArrayRef> {
    let codec = Codec::new("a spill", values.data_type().clone())?;
    let groups = lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end));
    if codec.form == Form::Word {
        let (column, _) = codec.read::<i64>(values)?;
        let mut keys = Vec::from_iter(rows.iter().map(|&row| column[row as usize]));
        groups.for_each(|group| keys[group].sort_unstable());
        return i64::decode(&codec, keys, None);
    }
    with_key!(codec, K => {
        let (column, _) = codec.read::<K>(values)?;
        groups.for_each(|group| rows[group].sort_unstable_by_key(|&row| K::at(&column, row as usize)));
    });
    Ok(take(values, &UInt32Array::from(rows), None)?)
}

/// Puts the values of sorted pieces in order.
#[derive(Default)]
pub(crate) struct Joiner {
    /// The last group's values that a later piece may have to come before.
    held: Option<ArrayRef>,
}

impl Joiner {
    /// The values that are settled by the next pieces. `starts` gives the rows of those at which groups start.
    pub fn join(
        &mut self,
        [firsts, later]: &[ArrayRef; 2],
        starts: impl FnOnce() -> Result<Vec<usize>>,
    ) -> Result<ArrayRef> {
        let (later, pieces) = (later.as_list::<i64>(), firsts.len());
        let offsets = later.value_offsets();
        if self.held.is_none() && offsets[0] == offsets[pieces] {
            return Ok(firsts.clone());
        }
        let held = self.held.take().unwrap_or_else(|| firsts.slice(0, 0));
        let values = concat(&[&held, firsts, later.values()])?;
        let (mut rows, mut lengths) = (Vec::with_capacity(values.len()), Vec::new());
        rows.extend(0..held.len() as u32);
        let (mut start, mut before) = (0, 0);
        for end in starts()?.into_iter().chain([pieces]) {
            rows.extend((held.len() + start) as u32..(held.len() + end) as u32);
            let at = |piece: usize| (held.len() + pieces) as u32 + offsets[piece] as u32;
            rows.extend(at(start)..at(end));
            lengths.push(rows.len() - before);
            (start, before) = (end, rows.len());
        }
        let values = sorted(&values, rows, lengths.iter().copied())?;
        let (compare, mut settled) = (make_comparator(&values, firsts, Default::default())?, values.len());
        // The last first value is among them, so this stops within the last group.
        while compare(settled - 1, pieces - 1).is_gt() {
            settled -= 1;
        }
        if settled < values.len() {
            self.held = Some(unpin(values.slice(settled, values.len() - settled))?);
        }
        Ok(values.slice(0, settled))
    }

    /// The values that are left after the last piece.
    pub fn finish(&mut self) -> Option<ArrayRef> {
        self.held.take()
    }
}
