//! Runs a pipeline: to its end, or in the background.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use futures::FutureExt;
use futures::channel::oneshot;
use millrun_connectors::{Format, Output, REJECTED, Results};
use millrun_engine::{
    Checkpoint, Context, Error, IoContext, Misfit, Packet, Rest, Result, Settings, Sink, Stage, Stats,
};
use millrun_operators::coalesce::Coalescer;
use millrun_operators::sort::Trim;
use parking_lot::Mutex;

use crate::plan::{Planner, Wants};
use crate::sinks::{UserSink, WriteFn, add_sink};
use crate::time::carried;
use crate::{Pipeline, Spark, sort};

type WholePlan = Box<dyn FnMut(&mut Planner) -> Result<()> + Send>;

/// A pipeline with an output, ready to run. It gives a `T`: its counters, or [`Collected`] rows too.
#[must_use]
pub struct Job<T = Stats> {
    plan: WholePlan,
    conclude: Box<dyn FnOnce(Stats) -> T + Send>,
    settings: Settings,
    spark: Option<Spark>,
}

/// The results of a job that gathers them in memory.
#[derive(Debug)]
pub struct Collected<R> {
    /// The batches or records, in their order if they have one.
    pub rows: Vec<R>,
    /// The columns.
    pub schema: SchemaRef,
    /// The job's counters.
    pub stats: Stats,
}

impl Job {
    fn new(plan: impl FnMut(&mut Planner) -> Result<()> + Send + 'static) -> Job {
        Job { plan: Box::new(plan), conclude: Box::new(|stats| stats), settings: Settings::default(), spark: None }
    }

    pub(crate) fn writing(mut pipeline: Pipeline, output: Output) -> Job {
        Job::new(move |planner| {
            // A plan that is only shown leaves the checkpoint shut, and so can't tell whose the output is.
            let output = if planner.may_resume { output.clone().overwrite() } else { output.clone() };
            let output = output.for_job(&planner.context())?;
            let output = planner.cluster.as_ref().map_or(Ok(output.clone()), |cluster| cluster.output(&output))?;
            output.check()?;
            let format = output.resolved_format(Format::Csv);
            let mut wants = Wants::everything(if output.is_visible_early() { Misfit::Widen } else { Misfit::Restart });
            wants.row_groups = format == Format::Parquet;
            if !format.is_columnar() {
                wants.demand.rest = Rest::Spelled { kinds: format == Format::Jsonl };
                wants.shows_types = false;
            }
            planner.ahead.needs_end = output.refuses_streams();
            planner.rejects_folder = output.folder().map(|folder| folder.join(REJECTED));
            let mut flow = carried::strip((pipeline.plan)(wants.clone(), planner)?, planner)?;
            if wants.row_groups && flow.ordered && !flow.row_groups {
                if flow.stream.is_none() && planner.graph.width(flow.stage) > 1 {
                    flow =
                        planner.then(flow, Stage::new("coalescer", "small batches"), |_| Ok(Coalescer::default()))?;
                }
                flow = sort::sequence(flow, Trim::new(None, None), true, planner, |sequencer| sequencer)?;
            }
            let results = Results {
                schema: flow.schema.clone(),
                parts: flow.parts,
                map_only: !flow.reduced,
                ordered: flow.ordered,
                default_format: if flow.plain { Format::Text } else { Format::Csv },
                stream: flow.stream.is_some(),
                running_totals: flow.running_totals(),
            };
            let output = flow.result_keys().into_iter().fold(output.clone(), Output::key_columns);
            output.plan(&mut planner.graph, flow.stage, &results)
        })
    }

    /// The same job, with a result that is made of its counters.
    pub(crate) fn giving<T>(self, conclude: impl FnOnce(Stats) -> T + Send + 'static) -> Job<T> {
        Job { plan: self.plan, conclude: Box::new(conclude), settings: self.settings, spark: self.spark }
    }

    pub(crate) fn sinking(mut pipeline: Pipeline, sink: Box<dyn Sink>) -> Job {
        let unused = Arc::new(Mutex::new(Some(sink)));
        Job::new(move |planner| {
            let flow = carried::strip((pipeline.plan)(Wants::everything(Misfit::Widen), planner)?, planner)?;
            let flow = planner.drop_twins(flow)?;
            add_sink(&flow, "the user's", UserSink::new(&unused), planner);
            Ok(())
        })
    }

    pub(crate) fn collecting<R: Send + 'static>(
        mut pipeline: Pipeline,
        wants: Wants,
        convert: impl FnMut(&RecordBatch) -> Result<Vec<R>> + Clone + Send + 'static,
    ) -> Job<Collected<R>> {
        let gathered = Arc::new(Mutex::new((Vec::new(), Arc::new(Schema::empty()))));
        let results = gathered.clone();
        let plan = move |planner: &mut Planner| {
            let flow = carried::strip((pipeline.plan)(wants.clone(), planner)?, planner)?;
            let flow = if wants.shows_types { planner.drop_twins(flow)? } else { flow };
            *gathered.lock() = (Vec::new(), flow.schema.clone());
            let (gathered, mut convert) = (gathered.clone(), convert.clone());
            let gather = move |packet: Packet| convert(&packet.batch).map(|rows| gathered.lock().0.extend(rows));
            add_sink(&flow, "memory", WriteFn(gather), planner);
            Ok(())
        };
        let conclude = move |stats| {
            let (rows, schema) = &mut *results.lock();
            Collected { rows: std::mem::take(rows), schema: schema.clone(), stats }
        };
        Job { plan: Box::new(plan), conclude: Box::new(conclude), settings: Settings::default(), spark: None }
    }
}

impl<T: Send + 'static> Job<T> {
    /// Replaces all settings.
    pub fn settings(self, settings: Settings) -> Self {
        Job { settings, ..self }
    }

    /// Uses this many lanes, not one for each core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = Some(threads);
        self
    }

    /// Spills beyond this many bytes, not beyond half of the machine's memory.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.settings.memory = Some(bytes);
        self
    }

    /// Spills to this folder.
    pub fn temp_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.temp_dir = Some(folder.into());
        self
    }

    /// Saves a stream's state and positions as `checkpoint` says, and resumes from what is there.
    ///
    /// A job over files that end has nothing to resume: it runs from the start, and may replace its own output.
    pub fn checkpoint(mut self, checkpoint: Checkpoint) -> Self {
        self.settings.checkpoint = Some(checkpoint);
        self
    }

    /// Runs this batch job on a Spark cluster. The threads, memory and folder for spills are then those of each task.
    pub fn spark(self, spark: Spark) -> Self {
        Job { spark: Some(spark), ..self }
    }

    /// The actors and their links, as text. It opens the inputs, and runs nothing.
    pub fn explain(mut self) -> Result<String> {
        let mut planner = Planner::new(&Context::new(&self.settings)?, Vec::new());
        // Else a stream would be waited for, and read.
        planner.context().stop();
        (planner.only_explains, planner.may_resume) = (true, self.settings.checkpoint.is_some());
        (self.plan)(&mut planner)?;
        Ok(planner.graph.to_string())
    }

    /// Runs to the end, blocking this thread.
    pub fn run(self) -> Result<T> {
        let context = Context::new(&self.settings)?;
        self.run_in(&context)
    }

    /// Starts in the background. Await the result from async code, or [`Running::wait`] for it.
    pub fn start(self) -> Result<Running<T>> {
        let (context, (sender, outcome)) = (Context::new(&self.settings)?, oneshot::channel());
        let running = Running { context: context.clone(), outcome };
        let thread = std::thread::Builder::new().name("millrun".into());
        thread.spawn(move || drop(sender.send(self.run_in(&context)))).at("starting a thread")?;
        Ok(running)
    }

    /// As [`Job::run`], for a sink that ends the job with [`Error::OutputClosed`] once it has enough.
    pub(crate) fn run_until_closed(mut self) -> Result<T> {
        let context = Context::new(&self.settings)?;
        match self.execute(&context) {
            Ok(()) | Err(Error::OutputClosed) => Ok((self.conclude)(context.counters().stats())),
            Err(error) => Err(error),
        }
    }

    fn run_in(mut self, context: &Context) -> Result<T> {
        self.execute(context)?;
        Ok((self.conclude)(context.counters().stats()))
    }

    fn execute(&mut self, context: &Context) -> Result<()> {
        if let Some(spark) = &self.spark {
            return spark.execute(&mut self.plan, &self.settings, context);
        }
        context.with_checkpoints(self.settings.checkpoint.clone().as_ref(), || self.plan_and_run(context))
    }

    fn plan_and_run(&mut self, context: &Context) -> Result<()> {
        let (mut inputs, mut surveyed) = (Vec::new(), false);
        loop {
            let mut planner = Planner::new(context, inputs);
            match (self.plan)(&mut planner) {
                // A stream that is stopped while it waits for its server has read nothing, so nothing is open.
                Err(Error::Cancelled) if context.is_stopping() && planner.inputs.is_empty() => {
                    return context.check_cancelled();
                }
                planned => planned?,
            }
            inputs = planner.inputs;
            match planner.cleanups.run_after(planner.graph) {
                Err(Error::Misfit(_)) if !surveyed => surveyed = true,
                outcome => break outcome?,
            }
            inputs.iter_mut().try_for_each(|input| input.dataset.survey(&input.demand))?;
            context.counters().reset();
        }
        inputs.iter_mut().try_for_each(|input| input.dataset.finish())
    }
}

/// A job in the background, and a future of its result. Dropping it cancels the job.
#[must_use]
pub struct Running<T = Stats> {
    context: Context,
    outcome: oneshot::Receiver<Result<T>>,
}

impl<T> Running<T> {
    /// A handle for its live counters, and to cancel or stop it from anywhere.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Ends it with [`Error::Cancelled`] and no output.
    pub fn cancel(&self) {
        self.context.cancel();
    }

    /// Blocks until it has ended.
    pub fn wait(self) -> Result<T> {
        futures::executor::block_on(self)
    }
}

impl<T> Future for Running<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, task: &mut std::task::Context<'_>) -> Poll<Result<T>> {
        let panicked = |_| Err(Error::Panic { actor: "planning".into(), message: "see standard error".into() });
        self.outcome.poll_unpin(task).map(|outcome| outcome.unwrap_or_else(panicked))
    }
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}
