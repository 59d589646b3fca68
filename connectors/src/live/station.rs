//! The one thread that reads all the inputs of a stream, and what its tasks share.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use arrow::array::RecordBatch;
use millrun_engine::{Context, Error, Event, IoContext, Origin, Result, micros};
use tokio::sync::Notify;

use super::positions::Positions;
use super::queue::{Place, Queue};
use super::silence::Silence;

/// The time between two ticks.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// How soon a paused input first looks whether it may go on. The wait doubles, up to a tick.
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// What the tasks of a reader thread share.
pub(super) struct Station {
    pub context: Context,
    pub queue: Queue,
    pub positions: Positions,
    pub idle: Option<Duration>,
    /// One timer serves all inputs, so that idle clients cost nothing.
    ticks: Notify,
    stop: Notify,
    abandon: Notify,
}

/// A running reader thread. Dropping this ends it.
pub(super) struct Reader {
    pub station: Arc<Station>,
    thread: Option<JoinHandle<()>>,
}

impl Station {
    /// `empty` is the batch that events carry.
    pub fn new(context: &Context, idle: Option<Duration>, empty: RecordBatch) -> Station {
        let (positions, ticks, stop, abandon) = Default::default();
        Station { context: context.clone(), queue: Queue::new(context, empty), positions, idle, ticks, stop, abandon }
    }

    /// Runs `read` on a new thread. The queue ends when it does.
    pub fn start(mut self, read: impl AsyncFnOnce(&Station) -> Result<()> + Send + 'static) -> Result<Reader> {
        self.positions = Positions::new(&self.context)?;
        let station = Arc::new(self);
        let shared = station.clone();
        let run = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| block_on(shared.supervise(read(&shared)))?));
            shared.queue.end(outcome.unwrap_or_else(|panic| Err(Error::of_panic("source", &*panic))));
        };
        let thread = std::thread::Builder::new().name("millrun-live".into()).spawn(run).at("starting a thread")?;
        Ok(Reader { station, thread: Some(thread) })
    }

    async fn supervise(&self, read: impl Future<Output = Result<()>>) -> Result<()> {
        let relay_stop = async {
            until(&self.context, || self.context.is_stopping()).await;
            self.stop.notify_waiters();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = self.abandon.notified() => Err(Error::Cancelled),
            () = until(&self.context, || self.context.check_cancelled().is_err()) => Err(Error::Cancelled),
            never = relay_stop => never,
            never = self.keep_time() => never,
            outcome = self.positions.checkpoint(read, &self.queue, &self.context) => outcome,
        }
    }

    async fn keep_time(&self) -> Result<()> {
        loop {
            tokio::time::sleep(TICK).await;
            self.queue.tell(Event::Tick, None).await;
            self.ticks.notify_waiters();
        }
    }

    pub fn now(&self) -> i64 {
        self.context.clock().now()
    }

    /// Waits for the next tick.
    pub async fn tick(&self) {
        self.ticks.notified().await;
    }

    /// Waits until the job is asked to stop.
    pub async fn stopped(&self) {
        let stop = self.stop.notified();
        if !self.context.is_stopping() {
            stop.await;
        }
    }

    /// Announces it if the input at `origin` has just fallen silent.
    pub fn check_silence(&self, silence: &mut Silence, origin: &Origin) {
        let now = self.now();
        if self.is_paused(origin.input) {
            silence.restart(now);
        } else if silence.begins(now) {
            self.queue.tell_now(Event::Silent, origin);
        }
    }

    /// Whether `input` is too far ahead to be read.
    pub fn is_paused(&self, input: usize) -> bool {
        self.context.pace().is_paused(input) && !self.context.is_stopping()
    }

    /// Waits until `input` may be read and there is room for what it gives, and says whether that held it up.
    pub async fn turn(&self, input: usize) -> (Place<'_>, bool) {
        let (asked, mut wait) = (self.now(), FIRST_PAUSE);
        while self.is_paused(input) {
            tokio::time::sleep(wait).await;
            wait = TICK.min(wait * 2);
        }
        let place = self.queue.place().await;
        (place, wait > FIRST_PAUSE || self.now() - asked >= micros(TICK))
    }
}

impl Reader {
    /// Lets the thread end by itself, for one that runs a user's code and so may block.
    pub fn detached(mut self) -> Reader {
        self.thread = None;
        self
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.station.abandon.notify_one();
        // Waiting means that the port is free by the time the job returns. The thread catches its own panics.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Waits for a `condition` that comes true when the job is stopped or cancelled.
pub(super) async fn until(context: &Context, condition: impl Fn() -> bool) {
    poll_fn(|task| {
        context.watch(task.waker());
        if condition() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Runs `work` on this thread, which must not be one of Tokio's own.
pub(super) fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().at("starting to read a stream")?;
    // All inputs are one task, in which each gives way after every read.
    let outcome = runtime.block_on(tokio::task::coop::unconstrained(work));
    // The look-up of a host name can't be interrupted.
    runtime.shutdown_background();
    Ok(outcome)
}
