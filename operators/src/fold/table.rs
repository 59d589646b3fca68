//! Groups and their accumulators, in memory.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use millrun_engine::{Error, Result};

use super::Fold;
use crate::aggregate::Accumulator;
use crate::batch::{make_batch, rows_within};
use crate::keys::{Grouper, canonical};

/// Marks a schema as state. Its value has a digit for each column of the rows: 1 if it is of floats.
const STATE: &str = "millrun.state";
const SLICE_BYTES: usize = 1 << 20;

/// The state of a [`Fold`] for some keys.
pub struct Table {
    fold: Arc<Fold>,
    /// The types of the rows' columns, as far as they have widened.
    types: Vec<DataType>,
    grouper: Grouper,
    accumulators: Vec<Box<dyn Accumulator>>,
    state: SchemaRef,
    /// Where each aggregate's columns are in the state.
    spans: Vec<Range<usize>>,
    groups: Vec<u32>,
}

impl Table {
    /// An empty table.
    pub fn new(fold: &Arc<Fold>) -> Result<Table> {
        Table::with_types(fold, fold.input.fields().iter().map(|field| field.data_type().clone()).collect())
    }

    fn with_types(fold: &Arc<Fold>, types: Vec<DataType>) -> Result<Table> {
        let mut fields: Vec<FieldRef> = fold.input.fields()[..fold.keys].to_vec();
        let (mut accumulators, mut spans) = (Vec::new(), Vec::new());
        for call in &fold.calls {
            let arguments: Vec<DataType> = call.arguments.iter().map(|&column| types[column].clone()).collect();
            let mut accumulator = call.function.accumulator(&arguments).map_err(|error| match error {
                Error::Usage(cause) => Error::Usage(format!("{}: {cause}", call.name)),
                other => other,
            })?;
            let start = fields.len();
            for column in accumulator.export(&[])? {
                fields.push(Arc::new(Field::new(format!("state {}", fields.len()), column.data_type().clone(), true)));
            }
            spans.push(start..fields.len());
            accumulators.push(accumulator);
        }
        let floats = types.iter().map(|data_type| if *data_type == DataType::Float64 { '1' } else { '0' }).collect();
        let state =
            Arc::new(Schema::new_with_metadata(fields, HashMap::<String, String>::from([(STATE.into(), floats)])));
        let grouper = Grouper::new(&types[..fold.keys])?;
        Ok(Table { fold: fold.clone(), types, grouper, accumulators, state, spans, groups: Vec::new() })
    }

    /// An empty table of the same types.
    pub fn fresh(&self) -> Result<Table> {
        Table::with_types(&self.fold, self.types.clone())
    }

    /// Takes the contents, and leaves the table empty.
    pub fn take(&mut self) -> Result<Table> {
        let fresh = self.fresh()?;
        Ok(std::mem::replace(self, fresh))
    }

    /// The number of groups.
    pub fn count(&self) -> usize {
        self.grouper.count()
    }

    /// The size of its largest hash table: that of the groups, or an aggregate's own.
    pub(super) fn entries(&self) -> usize {
        self.accumulators.iter().map(|accumulator| accumulator.entries()).fold(self.count(), usize::max)
    }

    /// The most values that one of its aggregates keeps whole.
    pub(super) fn kept_values(&self) -> usize {
        self.accumulators.iter().map(|accumulator| accumulator.kept_values()).max().unwrap_or(0)
    }

    /// The bytes that it holds.
    pub fn memory(&self) -> usize {
        self.grouper.memory().saturating_add(self.accumulators.iter().map(|accumulator| accumulator.memory()).sum())
    }

    /// Whether it should grow no further within `budget`, given that growing doubles it.
    pub fn is_full(&self, budget: usize) -> bool {
        self.memory() > budget / 2
    }

    pub(crate) fn fold(&self) -> &Arc<Fold> {
        &self.fold
    }

    pub(crate) fn state_schema(&self) -> &SchemaRef {
        &self.state
    }

    /// Whether `schema` is that of state that this table can take, and then of some `further` columns.
    pub(crate) fn fits(&self, schema: &Schema, further: usize) -> bool {
        let (own, floats) = (self.state.fields(), schema.metadata().get(STATE));
        let fixed = if floats == self.state.metadata().get(STATE) { own.len() } else { self.fold.keys };
        floats.is_some_and(|floats| floats.len() == self.types.len())
            && schema.fields().len() == own.len() + further
            && own.iter().zip(schema.fields()).take(fixed).all(|(own, theirs)| own.data_type() == theirs.data_type())
    }

    pub(super) fn spans(&self) -> &[Range<usize>] {
        &self.spans
    }

    /// Adds a batch of rows or of state, and gives the group of each of its rows.
    pub fn add(&mut self, batch: &RecordBatch) -> Result<&[u32]> {
        let mut groups = std::mem::take(&mut self.groups);
        self.grouper.group(&batch.columns()[..self.fold.keys], batch.num_rows(), &mut groups)?;
        self.accumulate(batch, &groups, self.count())?;
        self.groups = groups;
        Ok(&self.groups)
    }

    /// Adds a batch of rows or of state to groups that the caller has numbered.
    pub(crate) fn accumulate(&mut self, batch: &RecordBatch, groups: &[u32], count: usize) -> Result<()> {
        let floats = batch.schema_ref().metadata().get(STATE);
        let has_widened = |&column: &usize| {
            self.types[column] != DataType::Float64
                && match floats {
                    Some(floats) => floats.as_bytes().get(column) == Some(&b'1'),
                    None => *batch.column(column).data_type() == DataType::Float64,
                }
        };
        let widened: Vec<usize> = (self.fold.keys..self.types.len()).filter(has_widened).collect();
        if !widened.is_empty() {
            self.widen(&widened, count)?;
        }
        for ((call, accumulator), span) in self.fold.calls.iter().zip(&mut self.accumulators).zip(&self.spans) {
            if floats.is_some() {
                let state = columns_as(span.clone().map(|at| (batch.column(at), self.state.field(at).data_type())))?;
                accumulator.merge(groups, count, &state)?;
            } else {
                let arguments = columns_as(call.arguments.iter().map(|&at| (batch.column(at), &self.types[at])))?;
                accumulator.update(groups, count, &arguments)?;
            }
        }
        Ok(())
    }

    /// Moves the state into accumulators that take floats in `columns`.
    fn widen(&mut self, columns: &[usize], count: usize) -> Result<()> {
        let mut types = self.types.clone();
        columns.iter().for_each(|&column| types[column] = DataType::Float64);
        let mut wide = Table::with_types(&self.fold, types)?;
        let groups: Vec<u32> = (0..count as u32).collect();
        for ((narrow, accumulator), span) in self.accumulators.iter_mut().zip(&mut wide.accumulators).zip(&wide.spans) {
            let state = narrow.export(&groups)?;
            let types = wide.state.fields()[span.clone()].iter().map(|field| field.data_type());
            accumulator.merge(&groups, count, &columns_as(state.iter().zip(types))?)?;
        }
        std::mem::swap(&mut wide.grouper, &mut self.grouper);
        *self = wide;
        Ok(())
    }

    /// A batch of rows as state, with each row a group of its own. That spares numbering keys that hardly repeat.
    pub(super) fn state_of_each(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (mut table, groups) = (self.fresh()?, Vec::from_iter(0..batch.num_rows() as u32));
        table.accumulate(batch, &groups, groups.len())?;
        if table.types != self.types {
            self.widen(
                &Vec::from_iter((0..self.types.len()).filter(|&at| table.types[at] != self.types[at])),
                self.count(),
            )?;
        }
        let keys = batch.columns()[..self.fold.keys].iter().map(canonical).collect::<Result<Vec<_>>>()?;
        table.export_as(columns_as(keys.iter().zip(&self.types))?, &groups)
    }

    /// The groups from `*next` on that make one batch of a good size. It moves `next` past them.
    pub fn slice(&self, next: &mut usize) -> Option<Vec<u32>> {
        let start = *next;
        *next = self.count().min(start + rows_within(SLICE_BYTES, self.count(), self.memory().min(1 << 40)));
        (start < *next).then(|| (start as u32..*next as u32).collect())
    }

    /// The state of `groups`.
    pub fn export(&mut self, groups: &[u32]) -> Result<RecordBatch> {
        self.export_as(self.grouper.keys(groups)?, groups)
    }

    /// The state of `groups`, under these keys.
    pub(crate) fn export_as(&mut self, mut columns: Vec<ArrayRef>, groups: &[u32]) -> Result<RecordBatch> {
        for accumulator in &mut self.accumulators {
            columns.extend(accumulator.export(groups)?);
        }
        make_batch(self.state.clone(), columns, groups.len())
    }

    /// The keys and results of `groups`.
    pub fn finish(&mut self, groups: &[u32]) -> Result<RecordBatch> {
        self.finish_as(self.grouper.keys(groups)?, groups)
    }

    /// The results of `groups`, under these keys.
    pub(crate) fn finish_as(&mut self, mut columns: Vec<ArrayRef>, groups: &[u32]) -> Result<RecordBatch> {
        let mut fields: Vec<FieldRef> = self.fold.input.fields()[..self.fold.keys].to_vec();
        for (call, accumulator) in self.fold.calls.iter().zip(&mut self.accumulators) {
            let results = accumulator.finish(groups)?;
            fields.push(Arc::new(Field::new(&call.name, results.data_type().clone(), true)));
            columns.push(results);
        }
        make_batch(Arc::new(Schema::new(fields)), columns, groups.len())
    }
}

fn columns_as<'a>(columns: impl Iterator<Item = (&'a ArrayRef, &'a DataType)>) -> Result<Vec<ArrayRef>> {
    let convert = |(column, data_type): (&ArrayRef, &DataType)| {
        if column.data_type() == data_type { Ok(column.clone()) } else { Ok(cast(column, data_type)?) }
    };
    columns.map(convert).collect()
}
