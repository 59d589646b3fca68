//! Brings records to a user's reducer by window, or as a stream's running totals.
//!
//! The reducers of the built-in aggregates keep the state: each key's combined value or, without a combiner, the list
//! of its records. What they fire is turned back into records, and sorted for the user's reducer.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{Field, Schema, SchemaRef, TimestampMicrosecondType};
use millrun_engine::{Error, Packet, Result};
use millrun_operators::aggregate::Aggregate;
use millrun_operators::batch::make_batch;
use millrun_operators::fold::{Call, Fold};
use millrun_operators::sort::Positions;
use millrun_operators::time::{WINDOW_BOUNDS, WINDOW_STATE, WindowState, collect, explode};

use super::shuffle::DerivedKey;
use crate::plan::{Flow, Planner};
use crate::time::{Reduce, carried};

/// The window that a reducer is called for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSpan {
    /// Its first microsecond, since 1970.
    pub start: i64,
    /// The first microsecond after it.
    pub end: i64,
    /// Whether this is its first result, a revision, or what a stopped job had. A file's windows are all closed.
    pub state: WindowState,
}

impl WindowSpan {
    /// The window of a `row` of carried columns, if they tell one.
    pub(super) fn of(columns: &RecordBatch, row: usize) -> Option<WindowSpan> {
        let [start, end, state] = carried::WINDOW.map(|name| columns.column_by_name(name));
        let time = |column: &ArrayRef| column.as_primitive::<TimestampMicrosecondType>().value(row);
        let state = state.and_then(|states| WindowState::named(states.as_string_view().value(row)));
        Some(WindowSpan { start: time(start?), end: time(end?), state: state.unwrap_or(WindowState::Closed) })
    }
}

/// What is to be folded.
pub(super) struct Gather {
    pub records: SchemaRef,
    pub key_columns: usize,
    /// Whether the rows have their part as a last column.
    pub has_parts: bool,
    pub group_key: Option<DerivedKey>,
    pub combiner: Option<Arc<dyn Aggregate>>,
}

impl Gather {
    /// Gives the records of each key that `reduce` fires. After a record's columns come its part, if it has one, its
    /// position, unless it was combined, and the carried columns.
    pub fn plan(self, flow: Flow, reduce: Reduce, planner: &mut Planner) -> Result<Flow> {
        let Gather { records, key_columns, has_parts, group_key, combiner } = self;
        if group_key.is_some() && combiner.is_some() {
            return Err(Error::Usage("in a window or on a stream, combine can't go with group_by_key".into()));
        }
        // The fold's rows: what is grouped by, the part, the rest of the record, and the position.
        let (width, own_keys) = (records.fields().len(), if group_key.is_some() { 0 } else { key_columns });
        let keys = group_key.as_ref().map_or(own_keys, |key| key.columns.len()) + usize::from(has_parts);
        let (is_combined, mut positions) = (combiner.is_some(), Positions::resumed(&planner.context())?);
        let values = keys..keys + width - own_keys + usize::from(!is_combined);
        let times = if reduce.is_windowed() { carried::columns(&flow.schema) } else { Vec::new() };
        let mut arrange = move |packet: &Packet| {
            let all = packet.batch.columns();
            let mut columns =
                group_key.as_ref().map_or(Ok(all[..own_keys].to_vec()), |key| (key.compute)(&packet.batch))?;
            columns.extend(all.last().filter(|_| has_parts).cloned());
            columns.extend_from_slice(&all[own_keys..width]);
            if !is_combined {
                columns.extend(positions.append(packet)?.columns().last().cloned());
            }
            let named = times.iter().map(|&at| (packet.batch.schema_ref().field(at).name().clone(), all[at].clone()));
            batch_of(numbered(columns).chain(named), packet.batch.num_rows())
        };
        let rows = arrange(&Packet::new(RecordBatch::new_empty(flow.schema.clone())))?.schema();
        let input = Arc::new(rows.project(&Vec::from_iter(0..values.end))?);
        let call = |function, arguments, name: &str| Call { function, arguments, name: name.into() };
        let calls = match combiner {
            Some(function) => vec![call(function, values.collect(), "combine")],
            None => values.map(|column| call(collect(), vec![column], "collect")).collect(),
        };
        let first = if reduce.is_windowed() { WINDOW_BOUNDS.len() } else { 0 };
        let results = first + keys..first + keys + calls.len();
        let flow = planner.map(flow, "keys and values", rows, arrange)?;
        let flow = reduce.fold(flow, &Arc::new(Fold { input, keys, calls }), planner)?;

        let restore = move |Packet { batch, .. }: &Packet| {
            let batch = &if is_combined { batch.clone() } else { explode(batch, results.clone())? };
            let (all, mut values) = (batch.columns(), values_of(batch, results.clone(), is_combined));
            let position = if is_combined { None } else { values.pop() };
            let part = has_parts.then(|| all[results.start - 1].clone());
            let columns = all[first..first + own_keys].iter().cloned().chain(values).chain(part).chain(position);
            batch_of(numbered(columns).chain(window_columns(batch, reduce)), batch.num_rows())
        };
        let schema = restore(&Packet::new(RecordBatch::new_empty(flow.schema.clone())))?.schema();
        planner.map(flow, "fired records", schema, restore)
    }
}

/// A combined tuple is one column of structs.
fn values_of(batch: &RecordBatch, results: Range<usize>, is_combined: bool) -> Vec<ArrayRef> {
    let tuple = batch.column(results.start).as_struct_opt().filter(|_| is_combined);
    tuple.map_or(&batch.columns()[results], |tuple| tuple.columns()).to_vec()
}

/// The carried columns of the `results` of a fold.
fn window_columns(results: &RecordBatch, reduce: Reduce) -> impl Iterator<Item = (String, ArrayRef)> {
    let all = results.columns();
    let bounds = if reduce.is_windowed() { &all[..WINDOW_BOUNDS.len()] } else { &[] };
    let state = results.column_by_name(WINDOW_STATE).filter(|_| reduce.shows_state());
    let window = carried::WINDOW.into_iter().zip(bounds.iter().chain(state).cloned());
    window
        .chain(reduce.times_of(results).map(|times| (carried::TIME, times)))
        .map(|(name, column)| (name.into(), column))
}

fn numbered(columns: impl IntoIterator<Item = ArrayRef>) -> impl Iterator<Item = (String, ArrayRef)> {
    columns.into_iter().enumerate().map(|(index, column)| (index.to_string(), column))
}

fn batch_of(columns: impl Iterator<Item = (String, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let (fields, columns): (Vec<_>, Vec<_>) =
        columns.map(|(name, column)| (Field::new(name, column.data_type().clone(), true), column)).unzip();
    make_batch(Arc::new(Schema::new(fields)), columns, rows)
}

/// Shows the window that records were reduced in, as that of an aggregate is shown.
pub(super) fn show_window(flow: Flow, planner: &mut Planner) -> Result<Flow> {
    let [Some(start), Some(end), state] = carried::WINDOW.map(|name| flow.schema.index_of(name).ok()) else {
        return Ok(flow);
    };
    let time = flow.schema.index_of(carried::TIME).ok();
    let order = Vec::from_iter([start, end].into_iter().chain(flow.shown_columns()).chain(state).chain(time));
    let show = |&column: &usize| {
        let field = flow.schema.field(column).clone();
        let name = field.name().strip_prefix('\0').filter(|_| Some(column) != time).map(str::to_string);
        name.into_iter().fold(field, Field::with_name)
    };
    let schema = Arc::new(Schema::new(Vec::from_iter(order.iter().map(show))));
    planner.map(flow, "windows", schema.clone(), move |Packet { batch, .. }| {
        make_batch(schema.clone(), batch.project(&order)?.columns().to_vec(), batch.num_rows())
    })
}
