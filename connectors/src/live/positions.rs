//! How far the inputs of a stream have been read, and the barriers that tie this to the job's state.

use std::collections::BTreeMap;
use std::task::Waker;

use millrun_engine::{Barriers, Context, Occasion, Result, Saved, Snapshot};
use parking_lot::Mutex;

use super::queue::Queue;

/// The name under which a checkpoint holds the positions of all inputs.
pub(super) const POSITIONS: &str = "positions";

type Save = Box<dyn FnMut(&mut Snapshot) -> Result<()> + Send>;

/// The reader thread's part in checkpoints.
///
/// An input that can be read again starts from [`Positions::saved`], and calls [`Positions::report`] once. One that
/// can't, such as a socket, does neither.
#[derive(Default)]
pub(super) struct Positions {
    barriers: Option<Barriers>,
    reporters: Mutex<BTreeMap<String, Save>>,
}

impl Positions {
    pub fn new(context: &Context) -> Result<Positions> {
        let barriers = context.checkpoints().map(|checkpoints| checkpoints.barriers()).transpose()?;
        Ok(Positions { barriers, reporters: Mutex::default() })
    }

    /// What the inputs put in the checkpoint that the job resumes, if it takes checkpoints.
    pub fn saved(context: &Context) -> Option<Saved> {
        context.checkpoints().map(|checkpoints| checkpoints.saved(POSITIONS))
    }

    /// Has `save` called for each checkpoint, to set values under keys that start with `name`.
    ///
    /// It is called on the reader thread, while all tasks are at an `await`, and once more after they have ended. It
    /// must give the position just after what is in the queue, so a task must not wait between moving its position
    /// and [filling](super::queue::Place::fill) its place. An input must report before its first `await`, and
    /// must save again what it has not yet come to read: a snapshot replaces the last.
    pub fn report(&self, name: &str, save: impl FnMut(&mut Snapshot) -> Result<()> + Send + 'static) {
        self.reporters.lock().insert(name.to_string(), Box::new(save));
    }

    /// Runs `read`, and takes checkpoints meanwhile and at its end.
    pub async fn checkpoint(
        &self,
        read: impl Future<Output = Result<()>>,
        queue: &Queue,
        context: &Context,
    ) -> Result<()> {
        let Some(barriers) = &self.barriers else { return read.await };
        let begin = |occasion: Occasion| -> Result<()> {
            let mut snapshot = Snapshot::default();
            self.reporters.lock().values_mut().try_for_each(|save| save(&mut snapshot))?;
            queue.bar(barriers.begin(POSITIONS, snapshot, occasion));
            Ok(())
        };
        let mut read = std::pin::pin!(read);
        loop {
            tokio::select! {
                biased;
                outcome = &mut read => break outcome?,
                () = barriers.due() => begin(Occasion::Due)?,
            }
        }
        barriers.ready().await;
        begin(if context.is_stopping() { Occasion::Stop } else { Occasion::End })
    }

    pub fn has_passed(&self, barrier: u64, waker: &Waker) -> bool {
        self.barriers.as_ref().is_none_or(|barriers| barriers.has_passed(barrier, waker))
    }
}
