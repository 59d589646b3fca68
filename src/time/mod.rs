//! Plans streams and windows.
//!
//! A stream has one timekeeper, which makes its watermarks. It comes right after the source or, if there is one, after
//! the [`Pipeline::event_time`](crate::Pipeline::event_time) step. A file has none, so its windows fire at its end.

mod aside;
pub(crate) mod carried;
mod embed;
mod event;
pub(crate) mod keys;
mod reduce;
mod window;

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use millrun_connectors::{DEFAULT_IDLE, TotalsTable};
use millrun_engine::{Error, Placement, Result, Route, Stage, counter, micros};
use millrun_operators::time::{Backoff, Disorder, Timekeeper, Trigger};

use self::aside::LateRows;
pub use self::embed::ResultStream;
pub use self::event::EventTime;
pub(crate) use self::reduce::{ORDER_WEIGHT, Reduce};
pub(crate) use self::window::Timing;
pub use self::window::Window;
use crate::plan::{Flow, Planner};

/// How often a stream that is not reduced is flushed.
const FLUSH_EVERY: Duration = Duration::from_millis(100);

/// What the steps that are planned already, and so come later, want of a source's time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ahead {
    /// What fires the next reduce.
    pub trigger: Option<Trigger>,
    /// If a step before that reduce keeps event time: the silence after which an input stops holding others back.
    event_time: Option<Option<Duration>>,
    /// Why they can't take a stream, if they can't.
    pub needs_end: Option<&'static str>,
}

impl Ahead {
    pub fn idle(&self) -> Option<Duration> {
        self.event_time.unwrap_or(Some(DEFAULT_IDLE))
    }
}

impl Planner {
    /// Notes that the next source is a stream, or fails if the later steps can't take one.
    pub fn expect_stream(&self) -> Result<()> {
        self.context().note_stream();
        self.ahead.needs_end.map_or(Ok(()), |reason| Err(Error::Usage(reason.into())))
    }

    /// Plans a step, and its input, which must end for this `reason`.
    pub fn bounded<T>(&mut self, reason: &'static str, plan: impl FnOnce(&mut Planner) -> T) -> T {
        let later = self.ahead.needs_end.replace(reason);
        let planned = plan(self);
        self.ahead.needs_end = later;
        planned
    }
}

/// What is known of a flow that may never end.
#[derive(Clone, Debug)]
pub(crate) struct Stream {
    time: Time,
    late_rows: Arc<LateRows>,
    backoff: Backoff,
    /// Whether its rows are all that the source gave, so that it should fail if the first ones are all bad.
    is_whole: bool,
    /// Whether each row replaces the last one with its key.
    is_totals: bool,
    /// How a terminal can show such rows, for as long as they have this schema.
    table: Option<(TotalsTable, SchemaRef)>,
    /// If these are results: how many leading columns are their window and key, and a schema that has those.
    keys: Option<(usize, SchemaRef)>,
}

/// Where the rows of a stream get their time from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Time {
    /// A later step will say. There are no watermarks yet.
    Undecided,
    Arrival,
    /// From [`carried::TIME`].
    Carried,
}

impl Flow {
    /// How a terminal can show these rows in place, if they are a stream's running totals.
    pub fn running_totals(&self) -> Option<TotalsTable> {
        let (table, schema) = self.stream.as_ref()?.table.as_ref()?;
        (*schema == self.schema).then_some(*table)
    }

    /// Notes that only `limit` running totals are wanted, and whether they are those that a terminal ranks first.
    pub fn limit_totals(&mut self, limit: usize, are_largest: bool) {
        if let Some(Stream { table, .. }) = &mut self.stream {
            *table =
                table.take().filter(|_| are_largest).map(|(table, schema)| (TotalsTable { limit, ..table }, schema));
        }
    }

    /// If these are the results of a stream's reduce: the number of leading columns that say what a row is the result of.
    pub fn result_keys(&self) -> Option<usize> {
        let (count, schema) = self.stream.as_ref()?.keys.as_ref()?;
        let [reduced, shown] =
            [schema, &self.schema].map(|schema| schema.fields().iter().take(*count).map(|field| field.name()));
        reduced.eq(shown).then_some(*count)
    }
}

/// Makes the output of a live source a stream.
pub(crate) fn begin_stream(flow: Flow, planner: &mut Planner) -> Result<Flow> {
    let context = planner.context();
    let late_rows = Arc::new(LateRows(flow.rejects.clone().with_counter(context.counter(counter::LATE_ROWS))));
    let backoff = Backoff::new(context.lanes());
    let mut stream =
        Stream { time: Time::Undecided, late_rows, backoff, is_whole: true, is_totals: false, table: None, keys: None };
    if planner.ahead.event_time.is_some() {
        return Ok(Flow { ordered: true, stream: Some(stream), ..flow });
    }
    stream.time = Time::Arrival;
    keep_time(flow, stream, None, planner)
}

/// Adds the timekeeper.
fn keep_time(flow: Flow, stream: Stream, disorder: Option<Disorder>, planner: &mut Planner) -> Result<Flow> {
    let (context, trigger) = (planner.context(), planner.ahead.trigger.unwrap_or(Trigger::Every(micros(FLUSH_EVERY))));
    let detail = if disorder.is_some() { "watermarks by event time" } else { "watermarks by the clock" };
    let stage = Stage::new("timekeeper", detail).placed(Placement::FirstLane).brisk().after(flow.stage, Route::Ordered);
    let stage = planner.graph.operator(stage, |_| {
        Ok(Timekeeper::new(trigger, disorder, stream.late_rows.clone(), stream.backoff.clone(), &context))
    })?;
    Ok(Flow { stage, ordered: true, stream: Some(stream), ..flow })
}
