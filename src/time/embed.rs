//! Async streams as a job's input, and as its results.

use std::pin::Pin;
use std::task::{Poll, ready};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::channel::{mpsc, oneshot};
use futures::executor::block_on;
use futures::{FutureExt, SinkExt, Stream, StreamExt, TryStreamExt};
use millrun_connectors::records::Rejects;
use millrun_engine::{
    BoxError, Context, Error, Outbox, Packet, Result, Settings, Sink, Snapshot, Source, Stage, Step, counter,
};
use millrun_operators::batch::engine_schema;

use super::begin_stream;
use crate::plan::Flow;
use crate::{Pipeline, Running};

impl Pipeline {
    /// Starts from a live stream of batches of this `schema`, which is asked for the next only as the job has room.
    ///
    /// It is polled on a thread of its own, inside a Tokio runtime. An error from it fails the job.
    pub fn from_stream(
        schema: SchemaRef,
        batches: impl Stream<Item = Result<RecordBatch, BoxError>> + Send + 'static,
    ) -> Pipeline {
        let (schema, mut batches) = (engine_schema(&schema), Some(batches.map_err(Error::from).boxed()));
        Pipeline::new(move |_, planner| {
            planner.expect_stream()?;
            if planner.only_names {
                let stage = planner.graph.source(Stage::new("source", "nothing"), |_| Ok(Nothing))?;
                return begin_stream(Flow::new(stage, schema.clone()), planner);
            }
            let unread = batches.take().ok_or_else(|| Error::Usage("a stream can be read only once".into()))?;
            let (idle, bad_rows) = (planner.ahead.idle(), planner.context().counter(counter::BAD_ROWS));
            let rejects = Rejects::of_stream(planner.rejects_folder.as_deref(), bad_rows)?;
            let rejects = rejects.checkpointed("bad-rows", &planner.context())?;
            let stage =
                millrun_connectors::plan_stream(&mut planner.graph, "the stream", schema.clone(), unread, idle)?;
            begin_stream(Flow { rejects, ..Flow::new(stage, schema.clone()) }, planner)
        })
    }

    /// Starts the job with the default settings, and gives its results as they come.
    pub fn stream(self) -> Result<ResultStream<RecordBatch>> {
        self.stream_with(Settings::default())
    }

    /// As [`Pipeline::stream`], with these `settings`.
    pub fn stream_with(self, settings: Settings) -> Result<ResultStream<RecordBatch>> {
        ResultStream::start(self, settings, |batch| Ok(vec![batch.clone()]))
    }
}

/// Stands for a stream in a plan that is never run.
struct Nothing;

impl Source for Nothing {
    fn poll(&mut self, _: &mut Outbox) -> Result<Step> {
        Ok(Step::Done)
    }
}

/// The results of a running job, as an async stream. It ends when the job does, with the job's error if it failed.
///
/// While it is not polled, the job waits, and reads no more of its input. Dropping it cancels the job.
#[must_use]
pub struct ResultStream<T> {
    /// `None` once its outcome has been given.
    running: Option<Running>,
    context: Context,
    batches: mpsc::Receiver<Piece<T>>,
    batch: std::vec::IntoIter<T>,
}

impl<T: Send + 'static> ResultStream<T> {
    pub(crate) fn start(
        pipeline: Pipeline,
        settings: Settings,
        convert: fn(&RecordBatch) -> Result<Vec<T>>,
    ) -> Result<Self> {
        let (sender, batches) = mpsc::channel(1);
        let running = pipeline.sink(Forward { sender, convert }).settings(settings).start()?;
        Ok(ResultStream {
            context: running.context().clone(),
            running: Some(running),
            batches,
            batch: Vec::new().into_iter(),
        })
    }

    /// A handle for the job's counters, and to [stop](Context::stop) it, after which it gives what is still open.
    pub fn context(&self) -> &Context {
        &self.context
    }
}

impl<T> Unpin for ResultStream<T> {}

impl<T> Stream for ResultStream<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut std::task::Context<'_>) -> Poll<Option<Result<T>>> {
        loop {
            if let Some(item) = self.batch.next() {
                return Poll::Ready(Some(Ok(item)));
            }
            match ready!(self.batches.poll_next_unpin(task)) {
                Some(Piece::Items(batch)) => self.batch = batch.into_iter(),
                Some(Piece::Receipt(receipt)) => _ = receipt.send(()),
                None => break,
            }
        }
        let Some(running) = &mut self.running else { return Poll::Ready(None) };
        let outcome = ready!(running.poll_unpin(task));
        self.running = None;
        Poll::Ready(outcome.err().map(Err))
    }
}

enum Piece<T> {
    Items(Vec<T>),
    /// To be answered when all before it have been taken, and the next is asked for.
    Receipt(oneshot::Sender<()>),
}

struct Forward<T> {
    sender: mpsc::Sender<Piece<T>>,
    convert: fn(&RecordBatch) -> Result<Vec<T>>,
}

impl<T: Send> Sink for Forward<T> {
    fn write(&mut self, packet: Packet) -> Result<()> {
        let items = (self.convert)(&packet.batch)?;
        block_on(self.sender.send(Piece::Items(items))).map_err(|_| Error::OutputClosed)
    }

    /// Rows that a checkpoint covers never come again, so it waits until they have been dealt with.
    fn save(&mut self, _: &mut Snapshot) -> Result<()> {
        let (receipt, answer) = oneshot::channel();
        block_on(self.sender.send(Piece::Receipt(receipt))).map_err(|_| Error::OutputClosed)?;
        block_on(answer).map_err(|_| Error::OutputClosed)
    }
}
