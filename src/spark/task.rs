//! One attempt at one task: it takes an order and blocks from the driver's code, and gives blocks or a fault.

use std::fs::{File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::PathBuf;
use std::sync::Arc;

use millrun_connectors::{Dataset, Handover, Input, Split};
use millrun_engine::{Context, Error, IoContext, Packet, Result, Settings, Sink};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::cuts::{Cluster, Cut};
use super::inbox::{Inbox, Receive};
use super::outlet::{BLOCK_BYTES, ByHash, ByPart, Outlet, SendByKey, SendInOrder};
use super::ranges::{ByRange, Sampler};
use super::wire::{Duty, Fault, Kind, Order, Report, failure, key, read_frame, to_json, write_frame};
use super::{Plan, wire};
use crate::plan::Planner;

/// Holds the task's index, its number of cores, and the descriptors that it reads from and writes to.
pub(super) const VARIABLE: &str = "MILLRUN_TASK";

/// Several tasks share a machine, so the default for a whole job would be too much.
pub(super) const DEFAULT_MEMORY: usize = 1 << 30;

const FROM_SPARK: &str = "reading from Spark";

pub(super) struct Task {
    pub index: usize,
    pub order: Order,
    pub handover: Handover,
    pub receive: Receive,
    outlet: Arc<Mutex<Outlet>>,
    context: Context,
    /// Where bad rows wait.
    scratch: TempDir,
}

/// Does the task's work, and ends the process.
pub(super) fn serve(plan: Plan, settings: &Settings) -> ! {
    if let Err(cause) = attempt(plan, settings) {
        eprintln!("millrun: {VARIABLE} is set, but Spark can't be reached through it: {cause}");
        std::process::exit(1);
    }
    std::process::exit(0)
}

fn attempt(plan: Plan, settings: &Settings) -> std::io::Result<()> {
    let variable = std::env::var(VARIABLE).unwrap_or_default();
    let numbers: Vec<usize> = variable.split(',').filter_map(|number| number.parse().ok()).collect();
    let &[index, cores, from, to] = &numbers[..] else { return Err(ErrorKind::InvalidInput.into()) };
    let (threads, memory) = (settings.threads.or(Some(cores)), settings.memory.or(Some(DEFAULT_MEMORY)));
    let settings = Settings { threads, memory, ..settings.clone() };
    let from = File::open(format!("/dev/fd/{from}"))?;
    let mut to = OpenOptions::new().write(true).open(format!("/dev/fd/{to}"))?;
    match Task::new(index, &settings, from, to.try_clone()?).and_then(|task| task.run(plan)) {
        Ok(()) => write_frame(&mut to, key::DONE, &[]),
        Err(error) => write_frame(&mut to, key::FAULT, &[&to_json(&Fault::from(error)).unwrap_or_default()]),
    }
}

impl Task {
    fn new(index: usize, settings: &Settings, mut from: File, to: File) -> Result<Arc<Task>> {
        let context = Context::new(settings)?;
        let order: Order = wire::from_json(&read_frame(&mut from).at(FROM_SPARK)?.1)?;
        let mut inbox = Inbox::new(&context)?;
        while let (0.., block) = read_frame(&mut from).at(FROM_SPARK)? {
            inbox.add(&block)?;
        }
        if !inbox.close(order.stage.checked_sub(1).map_or(0, |stage| order.widths[stage])) {
            return Err(failure("Spark gave a task only some of the blocks that were sent to it"));
        }
        let orphaned = context.clone();
        // The pipe stays open for as long as anybody wants the result.
        let watch = move || {
            let _ = from.read(&mut [0]);
            orphaned.cancel();
        };
        std::thread::Builder::new().spawn(watch).at("starting a thread")?;

        let attempt = RandomState::new().hash_one(index);
        let receivers = order.widths.get(order.stage + 1).filter(|_| order.duty == Duty::Run).map_or(1, |&tasks| tasks);
        let outlet = Arc::new(Mutex::new(Outlet::new(to, (index, attempt), receivers, &context)));
        let (handover, receive) = (Handover::of_task(order.depot.clone(), attempt), Receive::default());
        receive.inbox.get_or_init(|| inbox);
        let scratch = tempfile::tempdir_in(context.temp_dir()).map_err(|cause| context.temp_error(cause))?;
        Ok(Arc::new(Task { index, order, handover, receive, outlet, context, scratch }))
    }

    /// Whether it ends in the job's own sink.
    pub fn writes(&self) -> bool {
        let Order { duty, stage, widths, depot, .. } = &self.order;
        *duty == Duty::Run && stage + 1 == widths.len() && depot.is_written_by_tasks()
    }

    /// The input that it reads, and its split of that.
    fn split(&self) -> Option<&(usize, Split)> {
        self.order.splits.get(self.index).filter(|_| self.order.stage == 0)
    }

    /// Opens its share of the job's input numbered `index`.
    pub fn open(&self, input: &Input, index: usize) -> Result<Dataset> {
        let split = self.split().filter(|split| split.0 == index).map(|split| split.1.clone()).unwrap_or_default();
        let briefing = self.order.briefings.get(index).ok_or_else(other_job)?;
        input.open_briefed(briefing, &split, &self.bad_rows(index), &self.context)
    }

    fn bad_rows(&self, input: usize) -> PathBuf {
        self.scratch.path().join(format!("{input}.jsonl"))
    }

    /// The sink of a stage that ends at `cut`.
    pub fn sender(&self, cut: &Cut) -> Box<dyn Sink> {
        let (outlet, job, tasks) = (self.outlet.clone(), &self.context, self.outlet.lock().receivers());
        match (cut.clone(), self.order.duty) {
            (Cut::Ranges(keys), Duty::Sample(most_keys)) => Box::new(Sampler::new(&outlet, keys, most_keys)),
            (Cut::Ranges(keys), _) => Box::new(SendByKey::new(
                &outlet,
                Box::new(ByRange { keys, bounds: self.order.bounds.clone() }),
                0..0,
                job,
            )),
            (Cut::Keys(keys), _) => Box::new(SendByKey::new(&outlet, Box::new(ByHash(tasks)), keys, job)),
            (Cut::Gather, _) => Box::new(SendByKey::new(&outlet, Box::new(ByHash(1)), 0..0, job)),
            (Cut::Parts { column, parts }, _) => Box::new(SendByKey::new(
                &outlet,
                Box::new(ByPart { output_parts: parts, tasks }),
                column..column + 1,
                job,
            )),
            (Cut::InOrder, _) => Box::new(SendInOrder { outlet, parts: None, is_output: false }),
            (Cut::Output, _) => Box::new(SendInOrder { outlet, parts: self.order.depot.parts, is_output: true }),
        }
    }

    fn run(self: Arc<Self>, plan: Plan) -> Result<()> {
        let mut planner = Planner { cluster: Some(Cluster::of_task(&self)), ..Planner::new(&self.context, Vec::new()) };
        plan(&mut planner)?;
        let Planner { graph, mut inputs, cleanups, cluster, .. } = planner;
        let mut cluster = cluster.filter(|cluster| cluster.outline == self.order.outline).ok_or_else(other_job)?;
        let input = self.split().and_then(|split| inputs.get_mut(split.0));
        match (self.order.duty, input) {
            (Duty::Measure, Some(input)) => self.answer(&input.dataset.measure(&input.demand)?)?,
            (Duty::Survey, Some(input)) => self.answer(&input.dataset.findings(&input.demand)?)?,
            _ => cleanups.run_after(cluster.finish(graph)?)?,
        }
        if self.order.duty == Duty::Run {
            inputs.iter_mut().try_for_each(|input| input.dataset.finish())?;
            self.report()?;
        }
        self.outlet.lock().close()
    }

    fn answer(&self, answer: &impl serde::Serialize) -> Result<()> {
        self.outlet.lock().pass_on(Kind::Answer, &to_json(answer)?)
    }

    /// Sends all that is for the client: its own and that of the tasks before it.
    fn report(&self) -> Result<()> {
        let (outlet, stats) = (&mut *self.outlet.lock(), self.context.counters().stats());
        if self.writes() {
            outlet.send_rows(0, &Packet::new(Packet::batch_of_bytes(self.handover.receipt())?), None)?;
        }
        let Some(inbox) = self.receive.inbox.get() else { return Ok(()) };
        for block in inbox.blocks.iter().filter(|block| matches!(block.head.kind, Kind::Report | Kind::BadRows { .. }))
        {
            outlet.pass_on(block.head.kind.clone(), &inbox.body(block)?)?;
        }
        for input in (0..self.order.briefings.len()).filter(|&input| self.bad_rows(input).exists()) {
            let failed = |cause| self.context.temp_error(cause);
            let (mut rows, mut block) = (BufReader::new(File::open(self.bad_rows(input)).map_err(failed)?), Vec::new());
            while rows.read_until(b'\n', &mut block).map_err(failed)? > 0 {
                if block.len() >= BLOCK_BYTES || rows.fill_buf().map_err(failed)?.is_empty() {
                    outlet.pass_on(Kind::BadRows { input }, &std::mem::take(&mut block))?;
                }
            }
        }
        let counters = stats.iter().map(|(name, count)| (name.to_string(), count)).collect();
        outlet.pass_on(Kind::Report, &to_json(&Report { stage: self.order.stage, heard: inbox.heard(), counters })?)
    }
}

fn other_job() -> Error {
    let advice = "its arguments alone must lead to the job; see Spark::arguments";
    Error::Usage(format!("on an executor, the program planned another job than here; {advice}"))
}
