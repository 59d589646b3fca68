//! Holds the rows of each window and key as lists, for a reducer that wants to see them all.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeListArray, RecordBatch, new_empty_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat, interleave};
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use millrun_engine::Result;

use crate::aggregate::{Accumulator, Aggregate};
use crate::batch::{make_batch, take_rows, unpin};

const NO_VALUE: usize = usize::MAX;

/// The list of a group's values, nulls too. The lists of several columns have their rows in the same order.
pub fn collect() -> Arc<dyn Aggregate> {
    Arc::new(Collect)
}

/// One row for each value in the `lists` columns, which [`collect`] made, with the other columns repeated.
pub fn explode(batch: &RecordBatch, lists: Range<usize>) -> Result<RecordBatch> {
    let lengths = batch.column(lists.start).as_list::<i64>().offsets().lengths();
    let owners = Vec::from_iter(lengths.enumerate().flat_map(|(row, length)| std::iter::repeat_n(row as u32, length)));
    let rows = owners.len();
    let others = batch.project(&Vec::from_iter((0..batch.num_columns()).filter(|column| !lists.contains(column))))?;
    let mut columns = take_rows(&others, owners)?.columns().to_vec();
    columns.splice(lists.start..lists.start, batch.columns()[lists].iter().map(values_of));
    let fields = batch.schema_ref().fields().iter().zip(&columns);
    let fields = fields.map(|(field, column)| Field::clone(field).with_data_type(column.data_type().clone()));
    make_batch(Arc::new(Schema::new(Vec::from_iter(fields))), columns, rows)
}

fn values_of(lists: &ArrayRef) -> ArrayRef {
    let lists = lists.as_list::<i64>();
    let (start, end) = (lists.offsets()[0] as usize, lists.offsets()[lists.len()] as usize);
    lists.values().slice(start, end - start)
}

struct Collect;

impl Aggregate for Collect {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let item = Arc::new(Field::new_list_field(arguments.first().cloned().unwrap_or(DataType::Null), true));
        let chunks = vec![new_empty_array(item.data_type())];
        Ok(Box::new(Lists { item, chunks, starts: vec![0], chunk_bytes: 0, before: Vec::new(), last: Vec::new() }))
    }
}

/// All values in the order that they came, each linked to the one before it in its group.
struct Lists {
    item: FieldRef,
    chunks: Vec<ArrayRef>,
    /// The number of each chunk's first value.
    starts: Vec<usize>,
    chunk_bytes: usize,
    before: Vec<usize>,
    last: Vec<usize>,
}

impl Lists {
    fn append(&mut self, groups: impl Iterator<Item = u32>, group_count: usize, values: &ArrayRef) -> Result<()> {
        // Joining two pieces copies them, which lets go of the buffers that a slice shares.
        let values = unpin(concat(&[values, &self.chunks[0]])?)?;
        self.chunk_bytes += values.get_array_memory_size();
        self.chunks.push(values);
        self.starts.push(self.before.len());
        self.last.resize(group_count, NO_VALUE);
        for group in groups {
            let value = self.before.len();
            self.before.push(std::mem::replace(&mut self.last[group as usize], value));
        }
        Ok(())
    }
}

impl Accumulator for Lists {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        self.append(groups.iter().copied(), group_count, &arguments[0])
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        let lengths = groups.iter().zip(state[0].as_list::<i64>().offsets().lengths());
        self.append(
            lengths.flat_map(|(&group, len)| std::iter::repeat_n(group, len)),
            group_count,
            &values_of(&state[0]),
        )
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.finish(groups)?])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        let (mut places, mut lengths) = (Vec::new(), Vec::with_capacity(groups.len()));
        for &group in groups {
            let (start, mut value) = (places.len(), self.last.get(group as usize).copied().unwrap_or(NO_VALUE));
            while value != NO_VALUE {
                let chunk = self.starts.partition_point(|&start| start <= value) - 1;
                places.push((chunk, value - self.starts[chunk]));
                value = self.before[value];
            }
            places[start..].reverse();
            lengths.push(places.len() - start);
        }
        let values = unpin(interleave(&Vec::from_iter(self.chunks.iter().map(AsRef::as_ref)), &places)?)?;
        Ok(Arc::new(LargeListArray::try_new(self.item.clone(), OffsetBuffer::from_lengths(lengths), values, None)?))
    }

    fn memory(&self) -> usize {
        self.chunk_bytes + (self.before.capacity() + self.last.capacity()) * size_of::<usize>()
    }
}
