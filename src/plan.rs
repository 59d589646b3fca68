//! How a pipeline becomes a graph.
//!
//! Planning starts at the output. Each step turns what is wanted of it into what it wants of its input, plans that
//! input, and then adds its own stages.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use millrun_connectors::Dataset;
use millrun_connectors::records::Rejects;
use millrun_engine::{Context, Demand, Graph, Misfit, Operator, Packet, Rest, Result, Route, Spelling, Stage, StageId};
use millrun_operators::map::Map;

use crate::spark::Cluster;
use crate::time::{Ahead, Stream, carried};

/// What to call once a job's actors have ended.
#[derive(Default)]
pub(crate) struct Cleanups(Vec<Box<dyn FnOnce() -> Result<()> + Send>>);

impl Cleanups {
    pub fn push(&mut self, cleanup: impl FnOnce() -> Result<()> + Send + 'static) {
        self.0.push(Box::new(cleanup));
    }

    /// Runs `graph`, and then these, before any sink commits.
    pub fn run_after(self, graph: Graph) -> Result<()> {
        millrun_engine::run_then(graph, move || self.0.into_iter().try_for_each(|cleanup| cleanup()))
    }
}

/// A pipeline up to some step. It may be planned again, when a job starts again with wider types.
pub(crate) type Plan = Box<dyn FnMut(Wants, &mut Planner) -> Result<Flow> + Send>;

/// What the later steps need of a step's output.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wants {
    pub demand: Demand,
    /// If `demand.rest` is only meant for some columns: their names.
    pub passed: Option<Vec<String>>,
    /// Whether a column's type can show in the output, so that it must not change midway.
    pub shows_types: bool,
    /// Whether the rows of each sequence number will be a Parquet row group, and so should be many.
    pub row_groups: bool,
}

impl Wants {
    /// Every column, with its type, in order.
    pub fn everything(misfit: Misfit) -> Wants {
        let demand = Demand { rest: Rest::Typed, ordered: true, misfit, ..Demand::default() };
        Wants { demand, shows_types: true, ..Wants::default() }
    }

    /// How to read columns that pass through a step that drops the typed twins of spelled ones.
    pub fn rest_without_twins(&self) -> Rest {
        match self.demand.rest {
            Rest::Spelled { .. } if !self.demand.columns.is_empty() => Rest::Typed,
            rest => rest,
        }
    }
}

/// The output of a planned step.
#[derive(Clone, Debug)]
pub(crate) struct Flow {
    pub stage: StageId,
    pub schema: SchemaRef,
    /// Whether the sequence numbers give an order that is to be kept.
    pub ordered: bool,
    /// Whether each sequence number has enough rows for a Parquet row group.
    pub row_groups: bool,
    pub parts: usize,
    pub reduced: bool,
    /// Whether it is written as plain lines, not CSV, unless the user says otherwise.
    pub plain: bool,
    /// Whether the batches are the lines of a text, just as they were read.
    pub whole_lines: bool,
    /// What is known of it, if it may never end.
    pub stream: Option<Stream>,
    /// Where its bad rows go.
    pub rejects: Rejects,
}

impl Flow {
    /// The output of a source.
    pub fn new(stage: StageId, schema: SchemaRef) -> Flow {
        Flow {
            stage,
            schema,
            ordered: true,
            row_groups: false,
            parts: 1,
            reduced: false,
            plain: false,
            whole_lines: false,
            stream: None,
            rejects: Rejects::fail(),
        }
    }

    /// The indexes of the columns that are data, not twins or hidden ones.
    pub fn shown_columns(&self) -> Vec<usize> {
        let is_shown = |&index: &usize| Spelling::of(self.schema.field(index)) != Some(Spelling::Twin);
        let is_hidden = |index: usize| carried::is_hidden(self.schema.field(index).name());
        (0..self.schema.fields().len()).filter(is_shown).filter(|&index| !is_hidden(index)).collect()
    }

    /// The route to a single actor.
    pub fn gather(&self) -> Route {
        if self.ordered { Route::Ordered } else { Route::Gather }
    }
}

/// An input that has been opened, and what was last asked of it.
pub(crate) struct Opened {
    pub dataset: Dataset,
    pub demand: Demand,
}

pub(crate) struct Planner {
    pub graph: Graph,
    /// The inputs, in the order in which planning meets them. They outlive a plan, and so keep what they surveyed.
    pub inputs: Vec<Opened>,
    pub inputs_met: usize,
    pub branches: u64,
    /// Whether the plan will be shown and not run, so that it must write nothing.
    pub only_explains: bool,
    /// Whether such a plan is of a job with checkpoints, whose output may be there from an earlier run.
    pub may_resume: bool,
    pub cleanups: Cleanups,
    pub ahead: Ahead,
    /// Whether the plan is made only to learn its columns.
    pub only_names: bool,
    pub cluster: Option<Cluster>,
    /// Where a stream's bad rows go by default, if not to standard error.
    pub rejects_folder: Option<std::path::PathBuf>,
    /// Further files that the job writes, and so must not follow.
    pub written: Vec<std::path::PathBuf>,
}

impl Planner {
    pub fn new(context: &Context, inputs: Vec<Opened>) -> Planner {
        Planner {
            graph: Graph::new(context),
            inputs,
            inputs_met: 0,
            branches: 0,
            only_explains: false,
            may_resume: false,
            cleanups: Cleanups::default(),
            ahead: Ahead::default(),
            only_names: false,
            cluster: None,
            rejects_folder: None,
            written: Vec::new(),
        }
    }

    pub fn context(&self) -> Context {
        self.graph.context().clone()
    }

    /// The names of all columns that `plan` gives. It adds nothing to the graph.
    pub fn column_names(&mut self, plan: &mut Plan) -> Result<Vec<String>> {
        let mut trial = Planner {
            inputs_met: self.inputs_met,
            ahead: self.ahead,
            only_names: true,
            cluster: self.cluster.as_ref().map(Cluster::for_trial),
            rejects_folder: self.rejects_folder.clone(),
            written: self.written.clone(),
            only_explains: self.only_explains,
            ..Planner::new(&self.context(), std::mem::take(&mut self.inputs))
        };
        let demand = Demand { rest: Rest::Spelled { kinds: false }, ..Demand::default() };
        let flow = plan(Wants { demand, ..Wants::default() }, &mut trial);
        self.inputs = trial.inputs;
        let flow = flow?;
        Ok(flow.shown_columns().into_iter().map(|index| flow.schema.field(index).name().clone()).collect())
    }

    /// Adds `stage` on the lanes, after `flow`.
    pub fn then<O: Operator + 'static>(
        &mut self,
        flow: Flow,
        stage: Stage,
        make: impl FnMut(usize) -> Result<O>,
    ) -> Result<Flow> {
        let route =
            if self.graph.width(flow.stage) < self.graph.context().lanes() { Route::Spread } else { Route::Lane };
        Ok(Flow { stage: self.graph.operator(stage.after(flow.stage, route), make)?, whole_lines: false, ..flow })
    }

    /// Adds a map that gives rows of `schema`. Each lane gets a clone of `function`.
    pub fn map(
        &mut self,
        flow: Flow,
        detail: impl Into<String>,
        schema: SchemaRef,
        function: impl FnMut(&Packet) -> Result<RecordBatch> + Clone + Send + 'static,
    ) -> Result<Flow> {
        self.then(Flow { schema, ..flow }, Stage::new("map", detail), |_| Ok(Map::new(function.clone())))
    }

    /// Leaves only the columns that are data.
    pub fn drop_twins(&mut self, flow: Flow) -> Result<Flow> {
        let shown = flow.shown_columns();
        if shown.len() == flow.schema.fields().len() {
            return Ok(flow);
        }
        let schema = flow.schema.project(&shown)?.into();
        self.map(flow, "shown columns", schema, move |packet| Ok(packet.batch.project(&shown)?))
    }

    /// As [`Planner::map`], for a map of the user's, whose rows are counted.
    pub fn counted_map(
        &mut self,
        flow: Flow,
        detail: impl Into<String>,
        schema: SchemaRef,
        function: impl FnMut(&Packet) -> Result<RecordBatch> + Clone + Send + 'static,
    ) -> Result<Flow> {
        let context = self.context();
        self.then(Flow { schema, ..flow }, Stage::new("map", detail), |_| {
            Ok(Map::new(function.clone()).counted(&context))
        })
    }
}
