//! Plans the reducers of windows, sessions and running totals, and what shows their results.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef, TimestampMicrosecondType};
use millrun_connectors::TotalsTable;
use millrun_engine::{Error, Packet, Placement, Result, Route, Stage};
use millrun_operators::batch::{append_column, make_batch};
use millrun_operators::fold::{Call, Fold};
use millrun_operators::partition::{Deliver, Hash, Partitioner};
use millrun_operators::time::{
    Backoff, Grid, Journal, Presentation, Presenter, SessionReducer, Timekeeper, TotalsReducer, Trigger, WindowReducer,
    windowed_schema,
};

use super::{Stream, Time, carried};
use crate::group::{REDUCER_WEIGHT, plan_shuffle};
use crate::plan::{Flow, Planner};
use crate::spark;

/// The weight of the claim on memory of the sort that orders each watermark's results.
pub(crate) const ORDER_WEIGHT: usize = 2;

/// A reduce that has windows, or reads a stream.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduce {
    trigger: Trigger,
    /// What fires the reduce after this one, if there is one.
    next: Option<Trigger>,
    is_stream: bool,
}

impl Reduce {
    /// Checks that `input` suits it.
    pub(super) fn new(trigger: Trigger, next: Option<Trigger>, input: &Flow) -> Result<Reduce> {
        let reduce = Reduce { trigger, next, is_stream: input.stream.is_some() };
        let by_arrival = input.stream.as_ref().is_some_and(|stream| stream.time == Time::Arrival);
        if input.stream.as_ref().is_some_and(|stream| stream.is_totals) {
            let reason = "running totals replace their earlier rows, so they can't feed another reduce";
            return Err(Error::Usage(format!("{reason}; give the first reduce a window")));
        }
        if reduce.is_windowed() && !by_arrival && input.schema.index_of(carried::TIME).is_err() {
            return Err(Error::Usage("windows over files need each row's time; name it with --time".into()));
        }
        Ok(reduce)
    }

    /// Whether its results start with the bounds of their window.
    pub fn is_windowed(&self) -> bool {
        !matches!(self.trigger, Trigger::Every(_))
    }

    pub fn is_stream(&self) -> bool {
        self.is_stream
    }

    /// Whether the user is to see the state of each window, which is the last column of [`Reduce::fold`].
    pub fn shows_state(&self) -> bool {
        self.is_stream && self.is_windowed() && self.next.is_none()
    }

    /// For how long after a window's end a result may replace another.
    pub fn grace(&self) -> i64 {
        match self.trigger {
            Trigger::Windows { grace, .. } if self.is_stream => grace,
            Trigger::Every(_) => i64::MAX,
            _ => 0,
        }
    }

    /// The time of each of its `results`, which start with their window's bounds, if a windowed reduce follows.
    pub fn times_of(&self, results: &RecordBatch) -> Option<ArrayRef> {
        let before_end = match (self.trigger, self.next?) {
            (Trigger::Every(_), _) | (_, Trigger::Every(_)) => return None,
            (Trigger::Windows { .. }, _) => 1,
            // A session fires only once the watermark has passed its end, so any earlier time could be late.
            (Trigger::Sessions(_), _) => 0,
        };
        let ends = results.column(1).as_primitive::<TimestampMicrosecondType>().values();
        Some(carried::time_column(ends.iter().map(|end| end - before_end).collect()))
    }

    /// Adds all from the combiner to the reducer. `flow` has the columns of `fold`, and then any carried ones.
    pub fn fold(&self, flow: Flow, fold: &Arc<Fold>, planner: &mut Planner) -> Result<Flow> {
        let (context, share, results) = (planner.context(), planner.graph.share(REDUCER_WEIGHT), fold.output()?);
        let backoff = flow.stream.as_ref().map_or_else(|| Backoff::new(context.lanes()), |own| own.backoff.clone());
        let after = |flow: &Flow, detail: &str| Stage::new("reducer", detail).after(flow.stage, Route::Shuffle);
        let (stage, flow) = match self.trigger {
            Trigger::Every(_) => {
                let flow = plan_shuffle(carried::strip(flow, planner)?, fold, 0, planner)?;
                let make = |lane| TotalsReducer::new(fold, share.clone(), backoff.stopwatch(lane), &context);
                (planner.graph.operator(after(&flow, "running totals"), make)?, flow)
            }
            Trigger::Windows { grid, grace } => {
                let (flow, fold) = add_panes(flow, fold, grid, planner)?;
                let (flow, grace) = (plan_shuffle(flow, &fold, 1, planner)?, self.is_stream.then_some(grace));
                let make =
                    |lane| WindowReducer::new(&fold, grid, grace, share.clone(), backoff.stopwatch(lane), &context);
                (planner.graph.operator(after(&flow, "windows"), make)?, flow)
            }
            Trigger::Sessions(gap) => {
                let flow = shuffle_for_sessions(flow, fold, planner)?;
                let journal = flow.stream.as_ref().map(|stream| stream.late_rows.clone() as Arc<dyn Journal>);
                let make = |lane| {
                    SessionReducer::new(fold, gap, journal.clone(), share.clone(), backoff.stopwatch(lane), &context)
                };
                (planner.graph.operator(after(&flow, "sessions"), make)?, flow)
            }
        };
        let schema = if self.is_windowed() { windowed_schema(results.fields(), self.is_stream) } else { results };
        let flow = Flow { stage, schema, ordered: false, row_groups: false, parts: 1, reduced: true, ..flow };
        Ok(self.concluded(flow, fold.keys))
    }

    /// Notes that `flow` gives the results of this reduce, with `keys` key columns.
    pub fn concluded(&self, flow: Flow, keys: usize) -> Flow {
        let is_totals = !self.is_windowed();
        let table = is_totals.then(|| (TotalsTable { keys, limit: usize::MAX }, flow.schema.clone()));
        let keys = Some((keys + if self.is_windowed() { 2 } else { 0 }, flow.schema.clone()));
        let conclude = |stream: Stream| Stream {
            time: Time::Carried,
            backoff: stream.backoff.unheard(),
            is_whole: false,
            is_totals,
            table,
            keys,
            ..stream
        };
        Flow { stream: flow.stream.map(conclude), ..flow }
    }

    /// Adds the actor that orders and picks the results of each watermark.
    pub fn present(&self, flow: Flow, plan: Presentation, planner: &mut Planner) -> Result<Flow> {
        let flow = spark::before_reduce(flow, 0..0, planner)?;
        let (context, share) = (planner.context(), planner.graph.share(ORDER_WEIGHT));
        let schema = Arc::new(plan.schema.project(&Vec::from_iter(0..plan.shown))?);
        let stage = Stage::new("presenter", "each watermark's results, in order").placed(Placement::Single);
        let make = |_| Presenter::new(plan.clone(), share.clone(), &context);
        let stage = planner.graph.operator(stage.after(flow.stage, Route::Gather), make)?;
        Ok(Flow { stage, schema, ordered: true, ..flow })
    }

    /// Gives its results their [time](Reduce::times_of), if they are to have one.
    pub fn pass_time_on(self, flow: Flow, planner: &mut Planner) -> Result<Flow> {
        if self.times_of(&RecordBatch::new_empty(flow.schema.clone())).is_none() {
            return Ok(flow);
        }
        let add = move |Packet { batch, .. }: &Packet| match self.times_of(batch) {
            Some(times) => append_column(batch, carried::time_field(), times),
            None => Ok(batch.clone()),
        };
        let schema = schema_after(&flow, add)?;
        planner.map(flow, "the window's time", schema, add)
    }
}

fn schema_after(flow: &Flow, function: impl Fn(&Packet) -> Result<RecordBatch>) -> Result<SchemaRef> {
    Ok(function(&Packet::new(RecordBatch::new_empty(flow.schema.clone())))?.schema())
}

/// The time of each row of `packet`: the column at `index`, or else that of its arrival.
fn times(packet: &Packet, index: Option<usize>) -> Result<ArrayRef> {
    match (index, packet.arrival, packet.batch.num_rows()) {
        (Some(index), ..) => Ok(packet.batch.column(index).clone()),
        (None, None, 1..) => {
            Err(Error::Usage("a mapper's cleanup can't emit into a window: its rows have no time".into()))
        }
        (None, arrival, rows) => Ok(carried::time_column(vec![arrival.map_or(0, |arrival| arrival.time); rows])),
    }
}

/// Makes each row's pane its first key.
fn add_panes(flow: Flow, fold: &Fold, grid: Grid, planner: &mut Planner) -> Result<(Flow, Arc<Fold>)> {
    let (width, time) = (fold.input.fields().len(), flow.schema.index_of(carried::TIME).ok());
    let add = move |packet: &Packet| {
        let panes = grid.panes(times(packet, time)?.as_primitive::<Int64Type>().values());
        let fields =
            [&[Arc::new(Field::new("\0pane", DataType::Int64, false))], &packet.batch.schema_ref().fields()[..width]];
        let columns = [&[Arc::new(panes) as _], &packet.batch.columns()[..width]].concat();
        make_batch(Arc::new(Schema::new(fields.concat())), columns, packet.batch.num_rows())
    };
    let shift =
        |call: &Call| Call { arguments: call.arguments.iter().map(|column| column + 1).collect(), ..call.clone() };
    let fold =
        Fold { input: schema_after(&flow, add)?, keys: fold.keys + 1, calls: fold.calls.iter().map(shift).collect() };
    Ok((planner.map(flow, "panes", fold.input.clone(), add)?, Arc::new(fold)))
}

/// Sends rows to the lane of their key, with the columns that a [`SessionReducer`] takes.
fn shuffle_for_sessions(flow: Flow, fold: &Fold, planner: &mut Planner) -> Result<Flow> {
    let (width, time) = (fold.input.fields().len(), flow.schema.index_of(carried::TIME).ok());
    let (is_stream, may_be_late) =
        (flow.stream.is_some(), flow.schema.index_of(Timekeeper::SESSION_COLUMNS[0]).is_ok());
    let partitioner = Partitioner::new(Arc::new(Hash(planner.context().lanes())), 0..fold.keys, Deliver::ToLane);
    let stage = Stage::new("partitioner", "a lane for each key, by its hash");
    if may_be_late {
        // Whether a row is late depends on the rows before it, so they must keep their order.
        let stage = stage.placed(Placement::Single).brisk().after(flow.stage, Route::Ordered);
        return Ok(Flow { stage: planner.graph.operator(stage, |_| Ok(partitioner.clone()))?, ..flow });
    }
    let add = move |packet: &Packet| {
        let (rows, [seen, described]) =
            (packet.batch.project(&Vec::from_iter(0..width))?, Timekeeper::session_fields());
        let rows = append_column(&rows, carried::time_field(), times(packet, time)?)?;
        if !is_stream {
            return Ok(rows);
        }
        let nothing = new_null_array(described.data_type(), rows.num_rows());
        append_column(
            &append_column(&rows, seen, carried::time_column(vec![i64::MIN; rows.num_rows()]))?,
            described,
            nothing,
        )
    };
    let schema = schema_after(&flow, add)?;
    let flow = planner.map(flow, "times", schema, add)?;
    let flow = spark::before_reduce(flow, 0..fold.keys, planner)?;
    planner.then(flow, stage, |_| Ok(partitioner.clone()))
}
