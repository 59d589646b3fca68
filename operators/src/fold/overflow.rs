//! The state of a fold that did not fit in memory.
//!
//! State is sorted by a hash of its key, which brings each key's pieces together more cheaply than the key would.
//! An aggregate that keeps its values, such as a median, spills them in pieces into a sort of their own,
//! and leaves only their count in the state. Both sorts order keys alike, so the counts tell whose values come next.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeListArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{cast, concat_batches, take_arrays};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, UInt64Type};
use millrun_engine::{Context, Error, Result, Share, unpin_batch};

use super::Table;
use crate::aggregate::{Cutter, Joiner, SortedValues};
use crate::batch::{conform, make_batch};
use crate::keys::{Grouper, hash_rows};
use crate::sort::{ASCENDING, Cursor, KeyChanges, SortPlan, Sorter};

/// An aggregate that keeps its values: its index, and that of its list in the state.
#[derive(Clone, Copy)]
struct Ranked {
    call: usize,
    column: usize,
}

pub(super) struct Overflow {
    keys: usize,
    seed: u64,
    states: Sorter,
    values: Vec<(Ranked, Cutter, Sorter)>,
}

/// The hash of each row's key, then `columns`, of which the first `keys` are that key.
fn with_hash(columns: Vec<ArrayRef>, rows: usize, keys: usize, seed: u64) -> Result<RecordBatch> {
    let hashes: ArrayRef = Arc::new(UInt64Array::from(hash_rows(&columns[..keys], rows, seed)?));
    let columns: Vec<ArrayRef> = std::iter::once(hashes).chain(columns).collect();
    let field =
        |(index, column): (usize, &ArrayRef)| Field::new(index.to_string(), column.data_type().clone(), index > 0);
    make_batch(Arc::new(Schema::new(columns.iter().enumerate().map(field).collect::<Vec<_>>())), columns, rows)
}

impl Overflow {
    pub fn new(table: &Table, share: &Share, context: &Context) -> Result<Overflow> {
        let fold = table.fold();
        let calls = fold.calls.iter().zip(table.spans()).enumerate();
        let ranked: Vec<Ranked> = calls
            .filter_map(|(index, (call, span))| {
                call.function.by_rank().map(|_| Ranked { call: index, column: span.start })
            })
            .collect();
        let memory = share.bytes() / 2 / (1 + ranked.len());
        let sorter = |columns, order: usize| {
            let plan = SortPlan::new(
                with_hash(columns, 0, fold.keys, 0)?.schema(),
                (0..=order).map(|key| (key, ASCENDING)).collect(),
            );
            Sorter::new(plan, Share::fixed(memory), context)
        };
        let empty = RecordBatch::new_empty(table.state_schema().clone());
        let values = ranked.iter().map(|&ranked| {
            let lists = empty.column(ranked.column);
            let columns = [&empty.columns()[..fold.keys], &[lists.as_list::<i64>().values().clone(), lists.clone()]];
            Ok((ranked, Cutter::new(memory), sorter(columns.concat(), fold.keys + 1)?))
        });
        Ok(Overflow {
            keys: fold.keys,
            seed: foldhash::fast::RandomState::default().hash_one(0),
            states: sorter(with_counts(&empty, ranked.iter()), if ranked.is_empty() { 0 } else { fold.keys })?,
            values: values.collect::<Result<_>>()?,
        })
    }

    pub fn add(&mut self, mut table: Table) -> Result<()> {
        let mut next = 0;
        self.values.iter_mut().for_each(|(_, cutter, _)| cutter.start_run());
        while let Some(groups) = table.slice(&mut next) {
            self.add_state(&table.export(&groups)?)?;
        }
        self.values.iter_mut().for_each(|(_, cutter, _)| cutter.end_run());
        Ok(())
    }

    pub fn add_state(&mut self, state: &RecordBatch) -> Result<()> {
        for (ranked, cutter, sorter) in &mut self.values {
            cutter.cut(state.column(ranked.column).as_list(), |rows, pieces| {
                let mut columns = take_arrays(&state.columns()[..self.keys], rows, None)?;
                columns.extend(pieces);
                sorter.push(with_hash(columns, rows.len(), self.keys, self.seed)?)
            })?;
        }
        let columns = with_counts(state, self.values.iter().map(|(ranked, ..)| ranked));
        self.states.push(with_hash(columns, state.num_rows(), self.keys, self.seed)?)?;
        Ok(())
    }

    /// Takes the `last` table, which has the widest types, and starts to merge.
    pub fn replay(mut self, last: Table) -> Result<Replay> {
        let table = last.fresh()?;
        self.add(last)?;
        let values = self.values.into_iter().map(|(ranked, _, mut sorter)| {
            let empty = RecordBatch::new_empty(table.state_schema().clone());
            let rest = empty.column(ranked.column).as_list::<i64>().values().clone();
            let (keys, joiner) = (KeyChanges::new(0..=self.keys), Joiner::default());
            Ok((ranked, Values { cursor: sorter.take_cursor()?, keys, joiner, rest }))
        });
        Ok(Replay { values: values.collect::<Result<_>>()?, states: self.states.take_cursor()?, held: None, table })
    }
}

/// The columns of `state`, with each list of values replaced by its length.
fn with_counts<'a>(state: &RecordBatch, ranked: impl Iterator<Item = &'a Ranked>) -> Vec<ArrayRef> {
    let mut columns = state.columns().to_vec();
    for Ranked { column, .. } in ranked {
        let lengths = state.column(*column).as_list::<i64>().offsets().lengths();
        columns[*column] = Arc::new(UInt64Array::from_iter_values(lengths.map(|len| len as u64)));
    }
    columns
}

/// Finishes spilled state, a few keys at a time.
pub(super) struct Replay {
    table: Table,
    states: Cursor,
    /// The last batch that was read. The next one may have more rows of its last hash.
    held: Option<RecordBatch>,
    values: Vec<(Ranked, Values)>,
}

impl Replay {
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let whole_keys = loop {
            let Some(next) = self.states.next_batch()? else { break self.held.take() };
            let Some(held) = self.held.replace(next.clone()) else { continue };
            let whole = hashes(&held).partition_point(|hash| *hash != hashes(&next)[0]);
            if whole < held.num_rows() {
                let tail = unpin_batch(&held.slice(whole, held.num_rows() - whole))?;
                self.held = Some(concat_batches(next.schema_ref(), [&tail, &next])?);
            }
            if whole > 0 {
                break Some(held.slice(0, whole));
            }
        };
        whole_keys.map(|batch| self.finish(&batch)).transpose()
    }

    fn finish(&mut self, spilled: &RecordBatch) -> Result<RecordBatch> {
        let (rows, mut table) = (spilled.num_rows(), self.table.fresh()?);
        let schema = table.state_schema().clone();
        let mut columns = spilled.columns()[1..].to_vec();
        for (ranked, values) in &self.values {
            let DataType::LargeList(item) = schema.field(ranked.column).data_type() else { continue };
            let no_values = OffsetBuffer::new_zeroed(rows);
            columns[ranked.column] =
                Arc::new(LargeListArray::try_new(item.clone(), no_values, values.rest.slice(0, 0), None)?);
        }
        let state = conform(&loosely(columns, rows)?, &schema)?;
        let keys = &state.columns()[..table.fold().keys];
        let (groups, firsts) = group_by_hash(hashes(spilled), keys)?;
        table.accumulate(&state, &groups, firsts.len())?;
        let keys = if firsts.len() == rows { keys.to_vec() } else { take_arrays(keys, &firsts, None)? };
        let results = table.finish_as(keys, &Vec::from_iter(0..firsts.len() as u32))?;

        let mut columns = results.columns().to_vec();
        for (ranked, values) in &mut self.values {
            let mut counts = vec![0; firsts.len()];
            let lengths = spilled.column(1 + ranked.column).as_primitive::<UInt64Type>().values();
            groups.iter().zip(lengths).for_each(|(&group, len)| counts[group as usize] += len);
            if let Some(by_rank) = table.fold().calls[ranked.call].function.by_rank() {
                columns[table.fold().keys + ranked.call] = by_rank.finish(&counts, values)?;
            }
        }
        make_batch(results.schema(), columns, results.num_rows())
    }
}

fn hashes(spilled: &RecordBatch) -> &[u64] {
    spilled.column(0).as_primitive::<UInt64Type>().values()
}

/// The group of each row, and the first row of each group, for rows in the order of the `hashes` of their `keys`.
fn group_by_hash(hashes: &[u64], keys: &[ArrayRef]) -> Result<(Vec<u32>, UInt32Array)> {
    let (mut groups, mut repeats, mut group) = (Vec::with_capacity(hashes.len()), Vec::new(), 0);
    for (row, hash) in hashes.iter().enumerate() {
        match row.checked_sub(1).map(|before| hashes[before] == *hash) {
            Some(true) => repeats.push(row as u32),
            Some(false) => group += 1,
            None => {}
        }
        groups.push(group);
    }
    let (befores, repeats) =
        (UInt32Array::from_iter_values(repeats.iter().map(|row| row - 1)), UInt32Array::from(repeats));
    if take_arrays(keys, &befores, None)? != take_arrays(keys, &repeats, None)? {
        // Two keys have one hash.
        Grouper::new(keys.iter().map(|key| key.data_type()))?.group(keys, hashes.len(), &mut groups)?;
    }
    let mut firsts = Vec::with_capacity(groups.len());
    for (row, &group) in groups.iter().enumerate() {
        if group as usize == firsts.len() {
            firsts.push(row as u32);
        }
    }
    Ok((groups, firsts.into()))
}

/// `columns` as a batch, whatever their types.
fn loosely(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields: Vec<FieldRef> =
        columns.iter().map(|column| Field::new("", column.data_type().clone(), true).into()).collect();
    make_batch(SchemaRef::new(Schema::new(fields)), columns, rows)
}

struct Values {
    cursor: Cursor,
    keys: KeyChanges,
    joiner: Joiner,
    /// What is left of the last batch.
    rest: ArrayRef,
}

impl SortedValues for Values {
    fn data_type(&self) -> &DataType {
        self.rest.data_type()
    }

    fn next(&mut self, most: usize) -> Result<ArrayRef> {
        if self.rest.is_empty() {
            let values = match self.cursor.next_batch()? {
                Some(batch) => {
                    let pieces = batch.columns().last_chunk();
                    pieces.map(|pieces| self.joiner.join(pieces, || self.keys.starts(&batch))).transpose()?
                }
                None => self.joiner.finish(),
            };
            let values = values.ok_or_else(|| Error::Data("a spill has fewer values than were counted".into()))?;
            self.rest = cast(&values, self.rest.data_type())?;
        }
        let len = most.min(self.rest.len());
        let values = self.rest.slice(0, len);
        self.rest = self.rest.slice(len, self.rest.len() - len);
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn keys_that_share_a_hash_stay_apart() {
        let group = |keys: Vec<i64>| group_by_hash(&[1, 2, 2, 2, 3], &[Arc::new(Int64Array::from(keys))]).unwrap();
        assert_eq!(group(vec![5, 6, 6, 6, 7]), (vec![0, 1, 1, 1, 2], vec![0, 1, 4].into()));
        assert_eq!(group(vec![5, 6, 8, 6, 7]), (vec![0, 1, 2, 1, 3], vec![0, 1, 2, 4].into()));
    }
}
