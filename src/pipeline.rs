//! The builder of a job, at the level of columns.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use millrun_connectors::{Input, Output, conform_batch};
use millrun_engine::{BoxError, Misfit, Outbox, Packet, Placement, Result, Sink, Source, Stage, Step, counter};
use millrun_operators::batch::engine_schema;
use millrun_operators::sort::Trim;

use crate::batches::{self, BatchMapper, MapFn};
use crate::plan::{Flow, Plan, Planner, Wants};
use crate::{Collected, Grouped, Job, Sort, lookup, read, select, sort};

/// A table on its way from an input to an output. Nothing is read, and no SQL is parsed, until a [`Job`] runs.
#[must_use]
pub struct Pipeline {
    pub(crate) plan: Plan,
    /// Where a filter that comes next is to put its condition, if the last step applies that itself.
    pub(crate) next_filter: Option<std::sync::Arc<std::sync::OnceLock<String>>>,
}

impl Pipeline {
    pub(crate) fn new(plan: impl FnMut(Wants, &mut Planner) -> Result<Flow> + Send + 'static) -> Pipeline {
        Pipeline { plan: Box::new(plan), next_filter: None }
    }

    /// Adds a step, which is given the pipeline before it.
    pub(crate) fn then(
        mut self,
        mut step: impl FnMut(&mut Plan, Wants, &mut Planner) -> Result<Flow> + Send + 'static,
    ) -> Pipeline {
        Pipeline::new(move |wants, planner| step(&mut self.plan, wants, planner))
    }

    /// Starts from files, a pipe or sockets.
    pub fn read(input: Input) -> Pipeline {
        Pipeline::new(move |wants, planner| read::plan(&input, wants, planner))
    }

    /// Starts from a source of your own, of which `make` makes one for each lane, from the lane's number.
    ///
    /// A source must not block, and its batches must have this `schema`.
    pub fn from_source<S: Source + 'static>(
        schema: SchemaRef,
        mut make: impl FnMut(usize) -> S + Send + 'static,
    ) -> Pipeline {
        Pipeline::new(move |_, planner| {
            let stage = planner.graph.source(Stage::new("source", "the user's"), |lane| Ok(make(lane)))?;
            adopt(Flow { ordered: false, ..Flow::new(stage, schema.clone()) }, planner)
        })
    }

    /// Starts from batches of this `schema`, in order. They are taken on a thread of their own, which may block.
    pub fn from_batches<I>(schema: SchemaRef, batches: I) -> Pipeline
    where
        I: IntoIterator<Item = Result<RecordBatch, BoxError>, IntoIter: Send + 'static>,
    {
        let batches = std::sync::Arc::new(parking_lot::Mutex::new(Batches { batches: batches.into_iter(), taken: 0 }));
        Pipeline::new(move |_, planner| {
            if batches.lock().taken > 0 {
                let advice = "a column's type changed late in another input, and an iterator can't be read again";
                return Err(millrun_engine::Error::Data(format!("{advice}; declare the type with Input::types")));
            }
            let stage = Stage::new("source", "an iterator").placed(Placement::Detached);
            let stage = planner.graph.source(stage, |_| Ok(SharedBatches(batches.clone())))?;
            adopt(Flow::new(stage, schema.clone()), planner)
        })
    }

    /// Keeps the rows for which a SQL `condition` is true.
    pub fn filter(self, condition: impl Into<String>) -> Pipeline {
        let condition = condition.into();
        if self.next_filter.as_ref().is_some_and(|place| place.set(condition.clone()).is_ok()) {
            return self;
        }
        self.then(move |input, wants, planner| select::filter(&condition, input, wants, planner))
    }

    /// Computes a SQL select list, such as `*, price * quantity as total`.
    pub fn select(self, list: impl Into<String>) -> Pipeline {
        let list = list.into();
        self.then(move |input, wants, planner| select::select(&list, input, wants, planner))
    }

    /// Adds the columns of a smaller `table` to each row, as a left join does.
    ///
    /// `on` lists the key's columns, as in `id` or `customer = id, day`. A column whose name is taken gets the suffix
    /// `_1`.
    pub fn lookup(self, table: Input, on: impl Into<String>) -> Pipeline {
        let on = on.into();
        self.then(move |input, wants, planner| lookup::plan(&table, &on, input, wants, planner))
    }

    /// Maps whole batches, as with [`Words`](crate::Words).
    pub fn map(self, mapper: impl BatchMapper) -> Pipeline {
        self.then(move |input, wants, planner| batches::plan(&mapper, input, wants, planner))
    }

    /// Maps whole batches with a closure. It is first called with an empty batch, to learn its schema.
    pub fn map_batches(
        self,
        function: impl FnMut(&RecordBatch) -> Result<RecordBatch, BoxError> + Clone + Send + 'static,
    ) -> Pipeline {
        self.map(MapFn(function))
    }

    /// Groups by a list of SQL expressions, such as `city, date_trunc('day', time) as day`. An empty list makes one
    /// group of all rows.
    pub fn key_by(self, keys: impl Into<String>) -> Grouped {
        Grouped::new(self, keys.into())
    }

    /// Sorts, stably and within the memory limit. `order` is a [`Sort`], or a SQL order such as `day, amount desc`.
    pub fn sort(self, order: impl Into<Sort>) -> Pipeline {
        let order = order.into();
        self.then(move |input, wants, planner| order.plan(input, wants, planner))
    }

    /// Keeps the first `rows` rows. After a sort, [`Sort::limit`] does less work.
    pub fn limit(self, rows: usize) -> Pipeline {
        self.then(move |input, mut wants, planner| {
            wants.demand =
                millrun_engine::Demand { ordered: true, constraints: Vec::new(), words_only: false, ..wants.demand };
            let row_groups = wants.row_groups;
            let flow = crate::spark::before_limit(input(wants, planner)?, rows, planner)?;
            sort::sequence(flow, Trim::new(None, Some(rows)), row_groups, planner, |sequencer| sequencer)
        })
    }

    /// The job that writes the rows to `output`.
    pub fn write(self, output: Output) -> Job {
        Job::writing(self, output)
    }

    /// The job that gives the rows to a sink of your own, in order if they have one.
    pub fn sink(self, sink: impl Sink + 'static) -> Job {
        Job::sinking(self, Box::new(sink))
    }

    /// The job that gathers the rows in memory.
    pub fn to_vec(self) -> Job<Collected<RecordBatch>> {
        let keep = |batch: &RecordBatch| Ok(Vec::from_iter((batch.num_rows() > 0).then(|| batch.clone())));
        Job::collecting(self, Wants::everything(Misfit::Restart), keep)
    }

    /// Runs only until it has the first `rows` rows. Types are those that a sample of the input suggests.
    pub fn head(self, rows: usize) -> Result<Collected<RecordBatch>> {
        let mut trim = Trim::new(None, Some(rows));
        Job::collecting(self, Wants::everything(Misfit::Restart), move |batch| match trim.is_full() {
            true => Err(millrun_engine::Error::OutputClosed),
            false => Ok(vec![trim.apply(batch.clone())?]),
        })
        .run_until_closed()
    }

    /// Runs with the default settings, and gives the rows.
    pub fn collect(self) -> Result<Vec<RecordBatch>> {
        Ok(self.to_vec().run()?.rows)
    }
}

/// Casts a user's batches to the types that operators work on, and counts their rows.
fn adopt(flow: Flow, planner: &mut Planner) -> Result<Flow> {
    let (schema, rows) = (engine_schema(&flow.schema), planner.context().counter(counter::INPUT_ROWS));
    planner.map(flow, "adopt", schema.clone(), move |packet| {
        rows.add(packet.batch.num_rows());
        conform_batch(&packet.batch, &schema, "the source")
    })
}

struct Batches<I> {
    batches: I,
    taken: u64,
}

struct SharedBatches<I>(std::sync::Arc<parking_lot::Mutex<Batches<I>>>);

impl<I: Iterator<Item = Result<RecordBatch, BoxError>> + Send> Source for SharedBatches<I> {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        let mut source = self.0.lock();
        let Some(batch) = source.batches.next() else { return Ok(Step::Done) };
        out.send(Packet { sequence: source.taken, ..Packet::new(batch?) });
        out.pass(source.taken);
        source.taken += 1;
        Ok(Step::More)
    }
}
