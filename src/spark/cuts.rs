//! Cuts a plan into stages, wherever rows must meet rows that other tasks have. Off a cluster, nothing is cut.

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::UInt32Array;
use arrow::datatypes::{DataType, Field, Schema};
use millrun_connectors::{Dataset, Handover, Input, Output};
use millrun_engine::{Counter, Demand, Error, Graph, Misfit, Placement, Result, Route, Sink, Stage, StageId};
use millrun_operators::batch::{append_field, make_batch};
use millrun_operators::sort::{ASCENDING, Positions, SortKey, SortPlan, Trim};

use super::inbox::Receive;
use super::outlet::owner;
use super::task::Task;
use crate::plan::{Flow, Planner};
use crate::sort;

/// The single actors that either need only their task's rows, or follow a cut that gives them all.
const SINGLE_ROLES: [&str; 3] = ["encode", "presenter", "sequencer"];

/// How the rows of one stage are divided among the tasks of the next.
#[derive(Clone, Debug)]
pub(super) enum Cut {
    /// By the hash of these columns.
    Keys(Range<usize>),
    /// By ranges in this order.
    Ranges(Vec<SortKey>),
    /// By the part that a column gives.
    Parts { column: usize, parts: usize },
    /// All go to one task, in no order.
    Gather,
    /// All go to one task, in order.
    InOrder,
    /// Encoded output goes to the task that writes its part, or to the client.
    Output,
}

/// What a [`Planner`] keeps for a job on a cluster.
#[derive(Default)]
pub(crate) struct Cluster {
    /// The client has none.
    task: Option<Arc<Task>>,
    pub(super) handover: Handover,
    pub(super) receive: Receive,
    pub(super) cuts: Vec<Cut>,
    pub(super) outline: String,
    pub(super) sets_rows_aside: bool,
    /// The stage that this task runs, once it is planned.
    own: Option<Graph>,
    /// The sources and shuffles of the latest stage that are known to work on a task's share of the rows.
    sources: usize,
    shuffles: usize,
    /// Whether a sort is being planned that is only of a task's own rows.
    is_within_task: bool,
}

impl Cluster {
    pub(super) fn of_task(task: &Arc<Task>) -> Cluster {
        let (handover, receive) = (task.handover.clone(), task.receive.clone());
        Cluster { task: Some(task.clone()), handover, receive, ..Cluster::default() }
    }

    /// One for a plan that will not be run.
    pub fn for_trial(&self) -> Cluster {
        Cluster { task: self.task.clone(), sets_rows_aside: self.sets_rows_aside, ..Cluster::default() }
    }

    pub fn output(&self, output: &Output) -> Result<Output> {
        output.shared(&self.handover)
    }

    /// Notes that a source reads `input`. No output shows before all tasks are done, so the job can always start again.
    pub fn reads(&mut self, input: &Input, demand: &mut Demand) {
        demand.misfit = Misfit::Restart;
        self.sources += 1;
        self.sets_rows_aside |= input.sets_rows_aside();
    }

    /// The task, if the stage that is being planned is its own.
    fn running(&self) -> Option<&Task> {
        self.task.as_deref().filter(|task| task.order.stage == self.cuts.len())
    }

    /// If tasks sort ranges: how many rows come before this one's, and how many there are in all.
    pub fn rows_around(&self) -> Option<(u64, Counter)> {
        let task = self.running().filter(|_| matches!(self.cuts.last(), Some(Cut::Ranges(_))))?;
        let ((before, rows), counter) = (task.receive.inbox.get()?.rows_around(), Counter::default());
        counter.set(rows);
        Some((before, counter))
    }

    /// If tasks sort whole parts: those of this one.
    pub fn own_parts(&self) -> Option<Range<usize>> {
        let (task, &Cut::Parts { parts, .. }) = (self.running()?, self.cuts.last()?) else { return None };
        let tasks = task.order.widths[task.order.stage];
        let first_of = |task: usize| (0..parts).find(|&part| owner(part, parts, tasks) >= task).unwrap_or(parts);
        Some(first_of(task.index)..first_of(task.index + 1))
    }

    /// Fails if `graph` has actors that would have to see the rows of other tasks, and would so give wrong results.
    fn vet(&self, graph: &Graph) -> Result<()> {
        let refuse = |what: &str| Err(Error::Usage(format!("--spark can't run a job with {what}; run it without")));
        let (mut sources, mut shuffles, mut links) = (0, 0, 0);
        for (role, placement, routes) in graph.outline() {
            let is_single = matches!(placement, Placement::Single | Placement::Detached);
            sources += usize::from(routes.is_empty());
            shuffles += routes.iter().filter(|&&route| route == Route::Shuffle).count();
            links += routes.len();
            if shuffles > self.shuffles || is_single && !routes.is_empty() && !SINGLE_ROLES.contains(&role) {
                return refuse(&format!("this kind of {role}"));
            }
        }
        if sources > self.sources {
            refuse("a source that is not a file")
        } else if links + 1 < graph.outline().count() || !self.cuts.is_empty() && sources > 1 {
            refuse("a union that follows a reduce")
        } else {
            Ok(())
        }
    }

    /// Ends a stage, whose last actors are `last`, and gives the first actors of the next.
    fn cut(&mut self, graph: &mut Graph, (last, route): (StageId, Route), cut: Cut) -> Result<StageId> {
        self.vet(graph)?;
        let next = Graph::new(graph.context());
        let mut ended = std::mem::replace(graph, next);
        if let Some(task) = self.running() {
            let route = if matches!(cut, Cut::InOrder | Cut::Output) { route } else { Route::Gather };
            let sink: Box<dyn Sink> = task.sender(&cut);
            ended.sink(Stage::new("sink", "Spark").after(last, route), sink);
            self.own = Some(ended);
        }
        self.cuts.push(cut);
        (self.sources, self.shuffles) = (1, 0);
        graph.source(Stage::new("source", "Spark"), |_| Ok(self.receive.clone()))
    }

    /// Cuts the whole plan once more, before its sink, and gives the graph that this process runs.
    pub(super) fn finish(&mut self, mut graph: Graph) -> Result<Graph> {
        let writes = self.running().is_some_and(|task| task.writes());
        let Some(sink) = graph.detach_last() else { return Ok(graph) };
        let (mut last, mut route) = sink.input();
        if !writes {
            (last, route) = (self.cut(&mut graph, (last, route), Cut::Output)?, Route::Ordered);
        }
        graph.attach(sink, last, route);
        Ok(self.own.take().unwrap_or(graph))
    }
}

/// Opens the next input of a job.
pub(crate) fn open(input: &Input, planner: &mut Planner) -> Result<Dataset> {
    match planner.cluster.as_ref().map(|cluster| &cluster.task) {
        None => input.open(planner.graph.context()),
        Some(None) => input.open_to_brief(planner.graph.context()),
        Some(Some(task)) => task.open(input, planner.inputs.len()),
    }
}

/// Cuts after `flow`, ahead of `shuffles` shuffles among the lanes of each task.
fn cut(flow: Flow, cut: Cut, shuffles: usize, planner: &mut Planner) -> Result<Flow> {
    let Some(cluster) = &mut planner.cluster else { return Ok(flow) };
    let columns = flow.schema.fields().iter().map(|field| (field.name(), field.data_type()));
    let _ = write!(cluster.outline, "{:?} {cut:?};", Vec::from_iter(columns));
    let ordered = matches!(cut, Cut::InOrder);
    let stage = cluster.cut(&mut planner.graph, (flow.stage, flow.gather()), cut)?;
    cluster.shuffles = shuffles;
    Ok(Flow { stage, ordered, row_groups: false, whole_lines: false, ..flow })
}

/// Brings together the rows, or the state, whose columns `keys` are equal.
pub(crate) fn before_reduce(flow: Flow, keys: Range<usize>, planner: &mut Planner) -> Result<Flow> {
    cut(flow, if keys.is_empty() { Cut::Gather } else { Cut::Keys(keys) }, 1, planner)
}

/// Brings together the first `rows` rows of each task, in order.
pub(crate) fn before_limit(flow: Flow, rows: usize, planner: &mut Planner) -> Result<Flow> {
    if planner.cluster.is_none() {
        return Ok(flow);
    }
    let flow = sort::sequence(flow, Trim::new(None, Some(rows)), false, planner, |sequencer| sequencer)?;
    cut(flow, Cut::InOrder, 0, planner)
}

/// Gives each task rows that it can sort alone, such that the order of the tasks is that of the whole. With `by_part`,
/// a part must not be divided.
pub(crate) fn before_sort(
    flow: Flow,
    plan: SortPlan,
    by_part: bool,
    planner: &mut Planner,
) -> Result<(Flow, SortPlan)> {
    let Some(cluster) = &mut planner.cluster else { return Ok((flow, plan)) };
    if std::mem::take(&mut cluster.is_within_task) {
        cluster.shuffles += 1;
        return Ok((flow, plan));
    }
    let task = cluster.task.as_ref().map_or(0, |task| task.index);
    let is_position = |key: &SortKey| *plan.schema.field(key.0) == Positions::field();
    // Equal keys stay together, since positions differ between the attempts at a task.
    let keys: Vec<SortKey> = plan.keys.iter().copied().filter(|key| !is_position(key)).collect();
    let (mut flow, plan) =
        if keys.len() < plan.keys.len() { with_task(flow, plan, task, planner)? } else { (flow, plan) };
    if plan.limit.is_some() {
        planner.cluster.iter_mut().for_each(|cluster| cluster.is_within_task = true);
        flow = sort::merge(flow, SortPlan { shown: plan.schema.fields().len(), ..plan.clone() }, 1, false, planner)?;
    }
    let how = match plan.parts {
        2.. => Cut::Parts { column: plan.schema.fields().len(), parts: plan.parts },
        _ if by_part || plan.limit.is_some() || keys.is_empty() => Cut::Gather,
        _ => Cut::Ranges(keys),
    };
    Ok((cut(flow, how, 1, planner)?, plan))
}

/// Makes a sort that is stable by positions within a task stable across tasks, by adding the `task` as a column.
fn with_task(flow: Flow, mut plan: SortPlan, task: usize, planner: &mut Planner) -> Result<(Flow, SortPlan)> {
    let (column, field) = (plan.schema.fields().len(), Field::new("task", DataType::UInt32, false));
    plan.schema = append_field(&plan.schema, field.clone());
    plan.keys.insert(plan.keys.len() - 1, (column, ASCENDING));
    let flow = planner.map(flow, "task numbers", plan.schema.clone(), move |packet| {
        let (batch, rows) = (&packet.batch, packet.batch.num_rows());
        let (mut fields, mut columns) = (batch.schema_ref().fields().to_vec(), batch.columns().to_vec());
        // A column of parts stays the last.
        fields.insert(column, field.clone().into());
        columns.insert(column, Arc::new(UInt32Array::from_value(task as u32, rows)));
        make_batch(Arc::new(Schema::new(fields)), columns, rows)
    })?;
    Ok((flow, plan))
}
