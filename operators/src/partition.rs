//! Partitioners: they pick a lane for each key, and an output part for each row.
//!
//! Lanes and parts are independent, so a job with one part still reduces on every core.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use arrow::row::{RowConverter, SortField};
use millrun_engine::{Error, Operator, Outbox, Packet, Result, TEXT, highest};

use crate::batch::{append_column, take_rows};
use crate::keys::{canonical, hash_rows};

/// The most parts that a job can have.
pub const MAX_PARTS: usize = 100_000;
/// Up to this many parts, a pass for each is quicker than one in which each row waits for the one before.
const FEW_PARTS: usize = 3;

/// Assigns rows to output parts, a batch at a time.
pub trait Partition: Send + Sync {
    /// The number of parts.
    fn parts(&self) -> usize;

    /// The part of each row of `batch`, whose `keys` are given too.
    fn assign(&self, keys: &[ArrayRef], batch: &RecordBatch) -> Result<Vec<u32>>;
}

/// Spreads keys evenly over this many parts, by a hash that never changes.
#[derive(Clone, Copy, Debug)]
pub struct Hash(pub usize);

impl Partition for Hash {
    fn parts(&self) -> usize {
        self.0
    }

    fn assign(&self, keys: &[ArrayRef], batch: &RecordBatch) -> Result<Vec<u32>> {
        if keys.is_empty() || self.0 == 1 {
            return Ok(vec![0; batch.num_rows()]);
        }
        let hashes = hash_rows(keys, batch.num_rows(), 0)?;
        Ok(hashes.iter().map(|hash| (((hash >> 32) * self.0 as u64) >> 32) as u32).collect())
    }
}

/// One part for each range of first letters, in either case, and a last part for all other keys.
#[derive(Clone, Debug)]
pub struct FirstLetter(Vec<RangeInclusive<char>>);

impl FirstLetter {
    /// A key goes to the first range that holds its first letter.
    pub fn ranges(ranges: impl IntoIterator<Item = RangeInclusive<char>>) -> FirstLetter {
        FirstLetter(ranges.into_iter().map(|range| lower(*range.start())..=lower(*range.end())).collect())
    }
}

fn lower(letter: char) -> char {
    letter.to_lowercase().next().unwrap_or(letter)
}

impl std::str::FromStr for FirstLetter {
    type Err = Error;

    /// Reads ranges such as `a-f,g-l,z`.
    fn from_str(text: &str) -> Result<FirstLetter> {
        let mut ranges: Vec<RangeInclusive<char>> = Vec::new();
        for piece in text.split(',') {
            let range = match piece.trim().chars().map(lower).collect::<Vec<_>>()[..] {
                [only] => only..=only,
                [first, '-', last] if first <= last => first..=last,
                _ => return Err(Error::Usage(format!("'{piece}' is not a range of letters, such as a-l"))),
            };
            if ranges.iter().any(|other| other.start() <= range.end() && range.start() <= other.end()) {
                return Err(Error::Usage(format!("'{piece}' overlaps an earlier range")));
            }
            ranges.push(range);
        }
        Ok(FirstLetter(ranges))
    }
}

impl Partition for FirstLetter {
    fn parts(&self) -> usize {
        self.0.len() + 1
    }

    fn assign(&self, keys: &[ArrayRef], _: &RecordBatch) -> Result<Vec<u32>> {
        let first = keys.first().ok_or_else(|| Error::Usage("partitioning by first letter needs a key".into()))?;
        let part = |key: Option<&str>| {
            let letter = key.and_then(|key| key.chars().next()).map(lower);
            letter.and_then(|letter| self.0.iter().position(|range| range.contains(&letter))).unwrap_or(self.0.len())
        };
        Ok(cast(first, &TEXT)?.as_string_view().iter().map(|key| part(key) as u32).collect())
    }
}

/// Parts in key order: each bound is the first key of the next part.
#[derive(Clone, Debug)]
pub struct KeyRanges {
    bounds: Vec<ArrayRef>,
}

impl KeyRanges {
    /// `bounds` has a column for each of the leading key columns, and a row for each bound.
    pub fn new(bounds: Vec<ArrayRef>) -> KeyRanges {
        KeyRanges { bounds }
    }
}

impl Partition for KeyRanges {
    fn parts(&self) -> usize {
        self.bounds.first().map_or(0, |column| column.len()) + 1
    }

    fn assign(&self, keys: &[ArrayRef], _: &RecordBatch) -> Result<Vec<u32>> {
        let keys: Vec<ArrayRef> = keys.iter().take(self.bounds.len()).map(canonical).collect::<Result<_>>()?;
        let converter = RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type().clone())).collect())?;
        let bounds = self.bounds.iter().zip(&keys).map(|(bounds, key)| canonical(&cast(bounds, key.data_type())?));
        let bounds = converter.convert_columns(&bounds.collect::<Result<Vec<_>>>()?)?;
        let mut bounds: Vec<_> = bounds.iter().collect();
        bounds.sort_unstable();
        let keys = converter.convert_columns(&keys)?;
        Ok(keys.iter().map(|key| bounds.partition_point(|bound| *bound <= key) as u32).collect())
    }
}

/// What a [`Partitioner`] does with the rows of each part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deliver {
    /// Sends them to the lane of that number.
    ToLane,
    /// Sends them as a packet of that part.
    AsPart,
    /// Leaves them together, and adds their part as a last column.
    AsColumn,
}

/// The operator that applies a [`Partition`].
#[derive(Clone)]
pub struct Partitioner {
    partition: Arc<dyn Partition>,
    keys: Range<usize>,
    deliver: Deliver,
}

impl Partitioner {
    /// A partitioner of rows whose key is the columns `keys`.
    pub fn new(partition: Arc<dyn Partition>, keys: Range<usize>, deliver: Deliver) -> Partitioner {
        Partitioner { partition, keys, deliver }
    }

    /// The column that [`Deliver::AsColumn`] adds.
    pub fn part_field() -> Field {
        Field::new("part", DataType::UInt32, false)
    }
}

impl Operator for Partitioner {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let (batch, count) = (&packet.batch, self.partition.parts());
        let parts = self.partition.assign(&batch.columns()[self.keys.clone()], batch)?;
        if parts.len() != batch.num_rows() {
            return Err(Error::Data(format!("the partitioner placed {} of {} rows", parts.len(), batch.num_rows())));
        }
        if let Some(part) = Some(highest(&parts)).filter(|&part| part as usize >= count) {
            return Err(Error::Data(format!("the partitioner chose part {part}, but there are only {count} parts")));
        }
        if self.deliver == Deliver::AsColumn {
            out.send(packet.with(append_column(batch, Self::part_field(), Arc::new(UInt32Array::from(parts)))?));
            return Ok(());
        }
        for (part, rows) in split(batch, &parts, count)? {
            match self.deliver {
                Deliver::ToLane => out.send_to(part, packet.with(rows)),
                _ => out.send(Packet { part, ..packet.with(rows) }),
            }
        }
        Ok(())
    }
}

/// The rows of each of `count` parts that has any, in their order.
pub fn split(batch: &RecordBatch, parts: &[u32], count: usize) -> Result<Vec<(usize, RecordBatch)>> {
    let mut rows: Vec<Vec<u32>> = Vec::new();
    if count <= FEW_PARTS {
        rows.extend((0..count as u32).map(|wanted| {
            let (mut rows, mut found) = (vec![0; parts.len()], 0);
            for (row, &part) in parts.iter().enumerate() {
                rows[found] = row as u32;
                found += usize::from(part == wanted);
            }
            rows.truncate(found);
            rows
        }));
    } else {
        rows.resize_with(count, || Vec::with_capacity(parts.len() / count));
        parts.iter().enumerate().for_each(|(row, &part)| rows[part as usize].push(row as u32));
    }
    let rows_of = |rows: Vec<u32>| if rows.len() == parts.len() { Ok(batch.clone()) } else { take_rows(batch, rows) };
    let filled = rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty());
    filled.map(|(part, rows)| Ok((part, rows_of(rows)?))).collect()
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int64Array, StringViewArray};

    use super::*;

    fn assign(partition: impl Partition, keys: ArrayRef) -> Vec<u32> {
        partition
            .assign(std::slice::from_ref(&keys), &RecordBatch::try_from_iter([("k", keys.clone())]).unwrap())
            .unwrap()
    }

    #[test]
    fn first_letters_ignore_case_and_the_rest_goes_last() {
        let keys = Arc::new(StringViewArray::from(vec!["Fig", "grape", "42", "", "éa"]));
        assert_eq!(assign("A-f, g".parse::<FirstLetter>().unwrap(), keys), [0, 1, 2, 2, 2]);
        assert!("a-f,c-z".parse::<FirstLetter>().is_err() && "z-a".parse::<FirstLetter>().is_err());
    }

    #[test]
    fn a_bound_starts_the_next_range() {
        let ranges = KeyRanges::new(vec![Arc::new(Int64Array::from(vec![0, 10]))]);
        assert_eq!(assign(ranges, Arc::new(Int64Array::from(vec![-1, 0, 9, 10]))), [0, 1, 1, 2]);
    }
}
