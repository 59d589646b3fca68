//! Makes the actors of a graph restore their state when they start, and save it at each barrier.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use super::{Checkpoints, Occasion, Saved, Snapshot};
use crate::{Error, Graph, IoContext, Operator, Outbox, Packet, Result, Sink, Step};

/// It tells the name of a stage's state, as in `reducer #1`, from the names that sources and others choose.
const STAGE_MARK: &str = " #";

type Sinks = Vec<Box<dyn Sink>>;

/// Lets `run` run `graph` while checkpoints are written, and takes a closing one for the output of the job's end.
pub(crate) fn run_saving(
    mut graph: Graph,
    checkpoints: &Arc<Checkpoints>,
    run: impl FnOnce(Graph) -> Result<Sinks>,
) -> Result<Sinks> {
    checkpoints.identity.lock().check_complete().map_err(|difference| checkpoints.other_job(&difference))?;
    wrap_operators(&mut graph, checkpoints)?;
    std::mem::take(&mut *checkpoints.at_start.lock()).into_iter().try_for_each(|task| task())?;
    let context = graph.context().clone();
    checkpoints.update(|progress| progress.has_ended = false);
    let sinks = std::thread::scope(|scope| {
        let write = || {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| checkpoints.keep_writing()));
            let panicked = |_| Err(Error::Panic { actor: "checkpoint".into(), message: "see standard error".into() });
            outcome.unwrap_or_else(panicked).inspect_err(|_| context.cancel())
        };
        let writer = std::thread::Builder::new().name("millrun-save".into()).spawn_scoped(scope, write);
        let writer = writer.at("starting a thread")?;
        let outcome = run(graph);
        checkpoints.update(|progress| progress.has_ended = true);
        writer.join().unwrap_or(Err(Error::Cancelled)).and(outcome)
    })?;
    if checkpoints.occasion() != Occasion::Stop {
        checkpoints.write(Instant::now(), checkpoints.take_gathered()?)?;
    }
    Ok(sinks)
}

fn wrap_operators(graph: &mut Graph, checkpoints: &Arc<Checkpoints>) -> Result<()> {
    let is_sink = Vec::from_iter((0..graph.stages.len()).map(|stage| graph.output_of(stage).is_none()));
    let (sinks, mut names) = (is_sink.iter().filter(|is_sink| **is_sink).count(), HashSet::new());
    for ((stage, operators), is_sink) in graph.stages.iter_mut().zip(is_sink) {
        let mut candidates = (1..).map(|number| format!("{}{STAGE_MARK}{number}", stage.role));
        let name = candidates.find(|name| names.insert(name.clone())).unwrap_or_default();
        let (parts, lanes) = (checkpoints.resumed.1.get(&name).cloned().unwrap_or_default(), operators.len());
        let wrap = |(lane, inner)| {
            Box::new(Saving {
                inner,
                saved: Some(Saved::new(checkpoints.folder(), &name, parts.clone(), (lane, lanes))),
                name: name.clone(),
                lane: (lane, lanes),
                sinks: is_sink.then_some(sinks),
                is_at_barrier: false,
                checkpoints: checkpoints.clone(),
            }) as Box<dyn Operator>
        };
        *operators = std::mem::take(operators).into_iter().enumerate().map(wrap).collect();
    }
    match checkpoints.resumed.1.keys().find(|name| name.contains(STAGE_MARK) && !names.contains(*name)) {
        Some(name) => Err(checkpoints.other_job(&format!("it has the state of a {name}, and this job has none"))),
        None => Ok(()),
    }
}

struct Saving {
    inner: Box<dyn Operator>,
    /// What is yet to be restored.
    saved: Option<Saved>,
    name: String,
    lane: (usize, usize),
    /// If this is a sink: how many the job has.
    sinks: Option<usize>,
    is_at_barrier: bool,
    checkpoints: Arc<Checkpoints>,
}

impl Operator for Saving {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        self.inner.push(packet, out)
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        if let Some(saved) = self.saved.take() {
            self.inner.restore(&saved)?;
        }
        let step = self.inner.resume(out)?;
        if step == Step::Done && std::mem::take(&mut self.is_at_barrier) {
            let mut snapshot = Snapshot::default();
            self.inner.save(&mut snapshot)?;
            self.checkpoints.gather(&self.name, self.lane, snapshot);
            self.sinks.map_or(Ok(()), |sinks| self.checkpoints.pass_sink(sinks))?;
        }
        Ok(step)
    }

    fn passed(&mut self, sequence: u64, out: &mut Outbox) -> Result<()> {
        self.inner.passed(sequence, out)
    }

    fn watermark(&mut self, time: i64, out: &mut Outbox) -> Result<()> {
        self.inner.watermark(time, out)
    }

    fn barrier(&mut self, id: u64, out: &mut Outbox) -> Result<()> {
        self.is_at_barrier = true;
        self.inner.barrier(id, out)
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        let is_suspended = self.checkpoints.occasion() == Occasion::Stop;
        if !is_suspended || self.sinks.is_some() {
            self.inner.end(out)?;
        }
        if let Some(sink) = out.prepared.as_mut().filter(|_| !is_suspended) {
            let mut snapshot = Snapshot::default();
            sink.save(&mut snapshot)?;
            self.checkpoints.gather(&self.name, self.lane, snapshot);
        }
        Ok(())
    }
}
