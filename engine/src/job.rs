//! Starts a graph's actors, and sees them to a commit or a failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;

use actix::dev::channel::channel;
use actix::{Addr, Arbiter, System};
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver};

use crate::checkpoint::run_saving;
use crate::host::Host;
use crate::link::Credit;
use crate::outbox::Outlet;
use crate::{Context, Error, Graph, IoContext, Outbox, Placement, Result, Route, Sink, memory};

/// Between threads, a deep link lets the sender work on while the receiver is busy.
const BATCHES_BETWEEN_THREADS: usize = 256;
const BYTES_BETWEEN_THREADS: usize = 32 << 20;
const BRISK_BYTES: usize = 4 << 20;

/// How an actor ended; a sink's actor hands in its prepared sink.
pub(crate) type Report = Result<Option<Box<dyn Sink>>>;

/// Tells every actor that the job has failed. It bypasses the mailboxes, which may be full.
#[derive(Default)]
pub(crate) struct Halt(AtomicBool);

impl Halt {
    pub fn raise(&self) {
        self.0.store(true, SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(SeqCst)
    }
}

/// Runs `graph` to its end and commits its sinks. It blocks, and may be called from any thread.
pub fn run(graph: Graph) -> Result<()> {
    run_then(graph, || Ok(()))
}

/// As [`run`], but the sinks commit only if `last_step` succeeds, once all actors have.
pub fn run_then(graph: Graph, last_step: impl FnOnce() -> Result<()>) -> Result<()> {
    let context = graph.context().clone();
    let run = |graph| {
        // An actix system can't start on a thread that already runs Tokio.
        let supervisor = std::thread::Builder::new().name("millrun".into()).spawn(|| supervise(graph));
        let sinks =
            supervisor.at("starting a thread")?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        catch_unwind(AssertUnwindSafe(last_step)).map_err(|panic| Error::of_panic("clean-up", &*panic))??;
        context.check_cancelled().map(|()| sinks)
    };
    let sinks = match context.checkpoints() {
        Some(checkpoints) => run_saving(graph, checkpoints, run)?,
        None => run(graph)?,
    };
    sinks.into_iter().try_for_each(|sink| sink.commit())
}

fn supervise(graph: Graph) -> Result<Vec<Box<dyn Sink>>> {
    let context = graph.context().clone();
    let halt = Arc::new(Halt::default());
    let system = System::new();
    let (outcome, arbiters) = system.block_on(async {
        let actors = graph.stages.iter().map(|(_, operators)| operators.len()).sum();
        let (reports, arbiters) = start(graph, &halt);
        (collect_reports(reports, actors, &context).await, arbiters)
    });
    halt.raise();
    for (arbiter, _) in &arbiters {
        arbiter.stop();
    }
    for (arbiter, placement) in arbiters {
        if placement != Placement::Detached {
            // Actors catch their own panics, so all that is left to fail here is a destructor.
            let _ = arbiter.join();
        }
    }
    outcome
}

async fn collect_reports(
    mut reports: UnboundedReceiver<Report>,
    actors: usize,
    context: &Context,
) -> Result<Vec<Box<dyn Sink>>> {
    let mut sinks = Vec::new();
    for _ in 0..actors {
        let report = std::future::poll_fn(|task| {
            context.watch(task.waker());
            match context.check_cancelled() {
                Ok(()) => reports.poll_next_unpin(task),
                Err(error) => Poll::Ready(Some(Err(error))),
            }
        });
        sinks.extend(report.await.unwrap_or(Err(Error::Cancelled))?);
    }
    Ok(sinks)
}

/// The pairs of actors that `route` links, between stages of `senders` and `receivers` actors.
fn pairs(route: Route, senders: usize, receivers: usize) -> Vec<(usize, usize)> {
    match route {
        Route::Lane => (0..senders).map(|lane| (lane, lane % receivers)).collect(),
        _ => (0..senders).flat_map(|sender| (0..receivers).map(move |receiver| (sender, receiver))).collect(),
    }
}

/// Whether the sequence numbers of `stage` are what an ordered link further on goes by.
fn is_sequenced(graph: &Graph, stage: usize) -> bool {
    match graph.output_of(stage) {
        Some((_, Route::Ordered)) => true,
        Some((next, Route::Lane | Route::Spread)) => is_sequenced(graph, next),
        _ => false,
    }
}

fn start(graph: Graph, halt: &Arc<Halt>) -> (UnboundedReceiver<Report>, Vec<(Arbiter, Placement)>) {
    let widths: Vec<usize> = graph.stages.iter().map(|(_, operators)| operators.len()).collect();
    let (addresses, mailboxes): (Vec<Vec<_>>, Vec<Vec<_>>) = widths
        .iter()
        .map(|&width| (0..width).map(|_| channel(0)).map(|(sender, mailbox)| (Addr::new(sender), mailbox)).unzip())
        .unzip();
    let links =
        |stage| graph.output_of(stage).map(|(next, route)| (next, route, pairs(route, widths[stage], widths[next])));
    let between_threads = (0..widths.len()).filter_map(links).filter(|link| link.1 != Route::Lane);
    let link_count = between_threads.map(|link| link.2.len()).sum();
    let link_bytes = memory::link_bytes(graph.context().memory(), link_count).min(BYTES_BETWEEN_THREADS);

    let meters = graph.context().gauges().wire(&graph);
    let mut inlets: Vec<Vec<usize>> = widths.iter().map(|&width| vec![0; width]).collect();
    let mut outboxes = Vec::new();
    for (stage, &width) in widths.iter().enumerate() {
        let mut outlets: Vec<Vec<Outlet>> = (0..width).map(|_| Vec::new()).collect();
        let (next, route, pairs) = links(stage).unwrap_or((stage, Route::Lane, Vec::new()));
        let is_brisk = [stage, next].iter().any(|&end| graph.stages[end].0.is_brisk);
        let link_bytes = if is_brisk { link_bytes.min(BRISK_BYTES) } else { link_bytes };
        for (sender, receiver) in pairs {
            let credit = Credit::new(if route == Route::Lane { 1 } else { BATCHES_BETWEEN_THREADS }, link_bytes);
            meters[next][receiver].add_inlet(&credit);
            let inlet = inlets[next][receiver];
            inlets[next][receiver] += 1;
            outlets[sender].push(Outlet { receiver: addresses[next][receiver].clone(), inlet, credit });
        }
        let sequenced = is_sequenced(&graph, stage);
        let outbox = move |(outlets, meter)| Outbox::new(route, outlets, sequenced, halt.clone(), meter);
        outboxes.push(outlets.into_iter().zip(meters[stage].clone()).map(outbox));
    }

    let (reporter, reports) = mpsc::unbounded();
    let mut arbiters: Vec<_> = (0..graph.context().lanes()).map(|_| (Arbiter::new(), Placement::Lanes)).collect();
    for ((arbiter, _), move_thread) in arbiters.iter().zip(crate::cpu::moves_to_own_cores()) {
        arbiter.spawn_fn(move_thread);
    }
    for ((((stage, operators), outboxes), mailboxes), inlets) in
        graph.stages.into_iter().zip(outboxes).zip(mailboxes).zip(inlets)
    {
        let ordered = stage.inputs.iter().any(|(_, route)| *route == Route::Ordered);
        for (lane, ((operator, outbox), mailbox)) in operators.into_iter().zip(outboxes).zip(mailboxes).enumerate() {
            let mut arbiter = lane;
            if !stage.placement.is_on_lanes() {
                arbiter = arbiters.len();
                arbiters.push((Arbiter::new(), stage.placement));
            }
            let input = (inlets[lane], ordered);
            let host = Host::new(stage.role.to_string(), operator, outbox, input, halt.clone(), reporter.clone());
            arbiters[arbiter].0.spawn_fn(move || drop(actix::Context::with_receiver(mailbox).run(host)));
        }
    }
    (reports, arbiters)
}
