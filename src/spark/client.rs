//! The user's process: it plans the stages and their tasks, has Spark run them, and commits what they give.

use std::collections::HashMap;
use std::ffi::OsString;

use millrun_connectors::{Extent, Findings, Split};
use millrun_engine::{Context, Error, Graph, Result, Settings};
use parking_lot::Mutex;

use super::cuts::{Cluster, Cut};
use super::inbox::Inbox;
use super::ranges::{self, Sample};
use super::session::Session;
use super::wire::{Duty, Kind, Order, Report, failure};
use super::{Plan, Spark, task};
use crate::plan::{Cleanups, Opened, Planner};

/// A smaller split is not worth a task, and a larger one takes long to do again.
const SPLIT_BYTES: std::ops::RangeInclusive<u64> = 8 << 20..=256 << 20;

/// Each task sends at least a block to each task of the next stage.
const MOST_RECEIVERS: usize = 2000;
const MOST_SPLITS: u64 = 1_000_000;

/// Combined rows take less room than the input that they come from.
const SPLITS_PER_REDUCE_TASK: usize = 4;

const SAMPLED_KEYS_PER_TASK: usize = 256;

/// How often a job starts again because attempts at a task got mixed.
const MOST_RESTARTS: usize = 3;

/// The arguments with which this process has started tasks.
static USED_ARGUMENTS: Mutex<Vec<Vec<OsString>>> = Mutex::new(Vec::new());

pub(super) fn run(spark: &Spark, plan: Plan, settings: &Settings, context: &Context) -> Result<()> {
    let mut inputs = Vec::new();
    let mut planned = Planned::new(plan, &mut inputs, context)?;
    claim(&spark.arguments)?;
    let session = Session::start(spark, settings.memory.unwrap_or(task::DEFAULT_MEMORY), context)?;
    let mut client = Client::new(spark, session, inputs, context)?;
    if planned.cluster.sets_rows_aside {
        client.measure(&planned)?;
    }
    let (mut surveyed, mut restarts) = (false, 0);
    let inbox = loop {
        match client.run_stages(&planned) {
            Ok(Some(inbox)) => break inbox,
            Ok(None) if restarts < MOST_RESTARTS => restarts += 1,
            Ok(None) => return Err(failure("the job lost executors in each of several runs; see Spark's log")),
            Err(Error::Misfit(_)) if !surveyed => {
                surveyed = true;
                client.measure(&planned)?;
                client.survey(&planned)?;
                drop(planned);
                planned = Planned::new(plan, &mut client.inputs, context)?;
            }
            // The row may be sound and its split begin within quotes. If not, the error now gets its line.
            Err(Error::Data(_)) if client.splits.iter().flatten().any(Split::is_guess) => client.measure(&planned)?,
            Err(error) => return Err(error),
        }
    };
    client.session.release();
    client.take_notes(&inbox)?;
    planned.cluster.receive.inbox.get_or_init(|| inbox);
    planned.cleanups.run_after(planned.graph)
}

/// Fails if tasks with these `arguments` would serve an earlier job.
fn claim(arguments: &[OsString]) -> Result<()> {
    let mut used = USED_ARGUMENTS.lock();
    if used.iter().any(|earlier| earlier == arguments) {
        let advice = "give each job the arguments that lead straight to it, with Spark::arguments";
        return Err(Error::Usage(format!(
            "this program has run a job on Spark, which its tasks would run again; {advice}"
        )));
    }
    used.push(arguments.to_vec());
    Ok(())
}

/// A job that has been cut into stages. What is left for the client is the sink.
struct Planned {
    cluster: Cluster,
    graph: Graph,
    cleanups: Cleanups,
}

impl Planned {
    fn new(plan: Plan, inputs: &mut Vec<Opened>, context: &Context) -> Result<Planned> {
        let mut planner =
            Planner { cluster: Some(Cluster::default()), ..Planner::new(context, std::mem::take(inputs)) };
        plan(&mut planner)?;
        *inputs = planner.inputs;
        let mut cluster = planner.cluster.unwrap_or_default();
        Ok(Planned { graph: cluster.finish(planner.graph)?, cluster, cleanups: planner.cleanups })
    }
}

struct Client {
    session: Session,
    context: Context,
    inputs: Vec<Opened>,
    input_bytes: u64,
    split_bytes: u64,
    /// Those of each input.
    splits: Vec<Vec<Split>>,
}

impl Client {
    fn new(spark: &Spark, session: Session, mut inputs: Vec<Opened>, context: &Context) -> Result<Client> {
        let input_bytes =
            inputs.iter_mut().map(|input| input.dataset.bytes_to_read(&input.demand)).sum::<Result<u64>>()?;
        let share = input_bytes.div_ceil(session.cores as u64).clamp(*SPLIT_BYTES.start(), *SPLIT_BYTES.end());
        let split_bytes = spark.split_bytes.unwrap_or(share);
        if input_bytes / split_bytes > MOST_SPLITS {
            return Err(Error::Usage(format!("that makes more than {MOST_SPLITS} tasks; give a larger --split-size")));
        }
        let splits = inputs.iter_mut().map(|input| input.dataset.splits(&input.demand, split_bytes));
        let splits = splits.collect::<Result<_>>()?;
        context.expected_bytes().set(input_bytes);
        Ok(Client { session, context: context.clone(), inputs, input_bytes, split_bytes, splits })
    }

    fn all_splits(&self) -> impl Iterator<Item = (usize, Split)> {
        self.splits
            .iter()
            .enumerate()
            .flat_map(|(input, splits)| splits.iter().map(move |split| (input, split.clone())))
    }

    /// Begins at a first stage that reads `splits`. Without any, a task still gives the results of no rows.
    fn start(&mut self, planned: &Planned, duty: Duty, splits: Vec<(usize, Split)>) -> Result<Order> {
        let tasks = splits.len().max(1);
        self.session.start_stages(tasks, self.input_bytes)?;
        Ok(Order {
            duty,
            widths: vec![tasks],
            outline: planned.cluster.outline.clone(),
            briefings: self.inputs.iter().map(|input| input.dataset.briefing()).collect(),
            splits,
            depot: planned.cluster.handover.depot(),
            ..Order::default()
        })
    }

    /// What the first `tasks` tasks of a stage answer to `order`.
    fn ask<T: serde::de::DeserializeOwned>(&mut self, order: &Order, tasks: usize) -> Result<Vec<T>> {
        for _ in 0..=MOST_RESTARTS {
            if let Some(inbox) = self.session.pull(order, tasks)? {
                return inbox.parsed(|kind| matches!(kind, Kind::Answer));
            }
        }
        Err(failure("the answers of tasks were lost several times; see Spark's log"))
    }

    /// Finds where the records of guessed splits really end, and which lines they are on.
    fn measure(&mut self, planned: &Planned) -> Result<()> {
        let mut extents: Vec<Vec<Option<Extent>>> = self.splits.iter().map(|splits| vec![None; splits.len()]).collect();
        loop {
            let all = self.all_splits().zip(extents.iter_mut().flatten());
            let (splits, due): (Vec<_>, Vec<_>) =
                all.filter(|(split, extent)| split.1.is_guess() && extent.is_none()).unzip();
            if splits.is_empty() {
                return Ok(());
            }
            let order = self.start(planned, Duty::Measure, splits)?;
            let measured = self.ask::<Extent>(&order, due.len())?;
            due.into_iter().zip(measured).for_each(|(extent, measured)| *extent = Some(measured));
            for ((input, splits), extents) in self.inputs.iter().zip(&mut self.splits).zip(&mut extents) {
                input.dataset.align(splits, extents);
            }
        }
    }

    /// Settles the types by all the input.
    fn survey(&mut self, planned: &Planned) -> Result<()> {
        for index in 0..self.inputs.len() {
            let Opened { dataset, demand } = &mut self.inputs[index];
            if !dataset.is_settled(demand)? && !self.splits[index].is_empty() {
                let splits = self.all_splits().filter(|split| split.0 == index).collect();
                let order = self.start(planned, Duty::Survey, splits)?;
                let findings = self.ask::<Findings>(&order, order.splits.len())?;
                let Opened { dataset, demand } = &mut self.inputs[index];
                dataset.learn(demand, findings);
            }
        }
        Ok(())
    }

    /// Runs the job up to its sink. Gives `None` if it has to be run again.
    fn run_stages(&mut self, planned: &Planned) -> Result<Option<Inbox>> {
        let cuts = &planned.cluster.cuts;
        let mut order = self.start(planned, Duty::Run, self.all_splits().collect())?;
        for (stage, cut) in cuts.iter().enumerate() {
            let (senders, before) = (order.widths[stage], stage.checked_sub(1).map(|before| &cuts[before]));
            let most = order.widths[0].min(MOST_RECEIVERS);
            let receivers = match cut {
                Cut::Keys(_) => (senders / SPLITS_PER_REDUCE_TASK).max(self.session.cores).min(most),
                Cut::Ranges(_) if most > 1 => {
                    order.bounds = self.choose_bounds(&order, matches!(before, Some(Cut::Keys(_))), most)?;
                    order.bounds.len() + 1
                }
                Cut::Parts { parts, .. } => most.min(*parts),
                Cut::Ranges(_) | Cut::Gather | Cut::InOrder => 1,
                Cut::Output => {
                    let has_whole_parts = matches!(before, Some(Cut::Parts { .. })) && order.depot.parts.is_some();
                    if senders == 1 || has_whole_parts || !order.depot.is_written_by_tasks() {
                        break;
                    }
                    most.min(order.depot.parts.unwrap_or(1))
                }
            };
            order.widths.push(receivers);
            self.session.shuffle(&order, receivers)?;
            (order.stage, order.splits, order.bounds) = (stage + 1, Vec::new(), Vec::new());
        }
        let Some(inbox) = self.session.pull(&order, order.widths[order.stage])? else { return Ok(None) };

        // A reduce may round differently, or give its rows in another order, each time. If one was done again after
        // only some tasks had read its rows, a row may have changed places between them.
        let first_reduce = cuts.iter().position(|cut| matches!(cut, Cut::Keys(_))).unwrap_or(cuts.len());
        let (reports, mut heard) = (inbox.parsed::<Report>(|kind| matches!(kind, Kind::Report))?, HashMap::new());
        let mut at_risk = reports.iter().filter(|report| report.stage > first_reduce + 1);
        Ok(at_risk.all(|report| *heard.entry(report.stage).or_insert(report.heard) == report.heard).then_some(inbox))
    }

    /// Samples the keys that a stage gives. After a hash, those of any one task are a fair sample.
    fn choose_bounds(&mut self, order: &Order, is_hashed: bool, most: usize) -> Result<Vec<Vec<u8>>> {
        let senders = order.widths[order.stage];
        let asked = if is_hashed { 1 } else { senders };
        let duty = Duty::Sample(SAMPLED_KEYS_PER_TASK * most.div_ceil(asked));
        let samples = self.ask::<Sample>(&Order { duty, ..order.clone() }, asked)?;
        let bytes = samples.iter().map(|sample| sample.bytes).sum::<u64>() * (senders / asked) as u64;
        Ok(ranges::bounds(&samples, (bytes.div_ceil(self.split_bytes) as usize).clamp(1, most)))
    }

    /// Sets the tasks' bad rows aside, and adds up their counters.
    fn take_notes(&self, inbox: &Inbox) -> Result<()> {
        for block in &inbox.blocks {
            if let Kind::BadRows { input } = block.head.kind {
                let rows = inbox.body(block)?;
                rows.split_inclusive(|&byte| byte == b'\n')
                    .try_for_each(|row| self.inputs[input].dataset.set_aside(row))?;
            }
        }
        self.context.counters().reset();
        for report in inbox.parsed::<Report>(|kind| matches!(kind, Kind::Report))? {
            report.counters.iter().for_each(|(name, count)| self.context.counter(name).add(*count as usize));
        }
        Ok(())
    }
}
