//! A thread that reads what may block or can't be split, and hands its chunks to the lanes.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError, sync_channel};
use std::task::{Poll, Waker};
use std::time::Duration;

use millrun_engine::{Context, Error, IoContext, Result};
use parking_lot::Mutex;

/// The items that a thread may read ahead.
const QUEUE_LENGTH: usize = 8;

const MOMENT: Duration = Duration::from_millis(50);

/// The lanes that wait for any feed.
#[derive(Clone, Default)]
pub(crate) struct Waiters(Arc<Mutex<Vec<Waker>>>);

impl Waiters {
    pub fn add(&self, waker: &Waker) {
        let mut wakers = self.0.lock();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    pub fn wake(&self) {
        let wakers = std::mem::take(&mut *self.0.lock());
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// Wakes the lanes when a thread ends, however it ends.
struct Farewell(Waiters);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.wake();
    }
}

/// The receiving end of a reader thread. Nobody waits for the thread: it ends when it finds this gone.
pub(super) struct Feed<T>(Receiver<Option<Result<T>>>);

impl<T: Send + 'static> Feed<T> {
    pub fn start(mut items: impl Iterator<Item = Result<T>> + Send + 'static, waiters: &Waiters) -> Result<Feed<T>> {
        let (sender, receiver) = sync_channel(QUEUE_LENGTH);
        let farewell = Farewell(waiters.clone());
        let read = move || {
            // In this order, the sender is dropped first.
            let farewell = farewell;
            let sender = sender;
            loop {
                let item = items.next();
                let is_last = !matches!(item, Some(Ok(_)));
                if sender.send(item).is_err() || is_last {
                    return;
                }
                farewell.0.wake();
            }
        };
        std::thread::Builder::new().name("millrun-reader".into()).spawn(read).at("starting a thread")?;
        Ok(Feed(receiver))
    }

    /// The next item, or `None` at the end.
    pub fn poll(&self) -> Result<Poll<Option<T>>> {
        match self.0.try_recv() {
            Ok(item) => item.transpose().map(Poll::Ready),
            Err(TryRecvError::Empty) => Ok(Poll::Pending),
            Err(TryRecvError::Disconnected) => Err(ended_early()),
        }
    }

    /// As [`Feed::poll`], but it waits for a moment. It fails if the job is cancelled.
    pub fn wait(&self, context: &Context) -> Result<Poll<Option<T>>> {
        context.check_cancelled()?;
        match self.0.recv_timeout(MOMENT) {
            Ok(item) => item.transpose().map(Poll::Ready),
            Err(RecvTimeoutError::Timeout) => Ok(Poll::Pending),
            Err(RecvTimeoutError::Disconnected) => Err(ended_early()),
        }
    }
}

fn ended_early() -> Error {
    Error::Panic { actor: "source".into(), message: "a reader thread ended early".into() }
}

/// Runs `work`, which may block without end, so that cancelling the job need not wait for it.
pub(crate) fn interruptible<T: Send + 'static>(
    context: &Context,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let feed = Feed::start(std::iter::once_with(work), &Waiters::default())?;
    loop {
        if let Poll::Ready(result) = feed.wait(context)? {
            return result.ok_or_else(ended_early);
        }
    }
}
