//! The source on each lane, and the list of work that the lanes share.

use std::collections::VecDeque;
use std::iter;
use std::sync::Arc;
use std::task::{Poll, Waker};

use arrow::array::RecordBatch;
use millrun_engine::{Origin, Outbox, Packet, Result, Source, Step};
use parking_lot::Mutex;

use super::feed::{Feed, Waiters};

/// A chunk of bytes, or rows of a columnar file.
pub(super) type Piece = (RecordBatch, Origin);

/// What one lane reads under one sequence number. The lane asks for the first piece as soon as it takes the split.
pub(super) type Split = Box<dyn Iterator<Item = Result<Piece>> + Send>;

/// How an input is read.
pub(super) enum Reading {
    /// By the lanes, each taking the next split. Making a split is quick; reading it does the work.
    Lanes(Box<dyn Iterator<Item = Split> + Send>),
    /// By a thread of its own.
    Thread(Split),
}

/// The inputs of a job, each opened when its turn comes.
pub(super) type Readings = Box<dyn Iterator<Item = Result<Reading>> + Send>;

/// What is left to read.
pub(super) struct Work {
    readings: Readings,
    splits: Box<dyn Iterator<Item = Split> + Send>,
    feeds: VecDeque<Feed<Piece>>,
    /// No input is opened while this many threads read. With one, the splits are in the order of the input.
    most_feeds: usize,
    waiters: Waiters,
    next_sequence: u64,
    failed: bool,
}

impl Work {
    pub fn new(readings: Readings, most_feeds: usize) -> Arc<Mutex<Work>> {
        Arc::new(Mutex::new(Work {
            readings,
            splits: Box::new(iter::empty()),
            feeds: VecDeque::new(),
            most_feeds,
            waiters: Waiters::default(),
            next_sequence: 0,
            failed: false,
        }))
    }

    fn take(&mut self, waker: &Waker) -> Result<Poll<Option<(u64, Split)>>> {
        let mut split = self.next_split()?;
        if split.is_pending() {
            self.waiters.add(waker);
            split = self.next_split()?;
        }
        let sequence = self.next_sequence;
        self.next_sequence += u64::from(matches!(split, Poll::Ready(Some(_))));
        Ok(split.map(|split| split.map(|split| (sequence, split))))
    }

    fn next_split(&mut self) -> Result<Poll<Option<Split>>> {
        loop {
            if let Some(piece) = self.poll_feeds()? {
                return Ok(Poll::Ready(Some(Box::new(iter::once(Ok(piece))))));
            }
            if let Some(split) = self.splits.next() {
                return Ok(Poll::Ready(Some(split)));
            }
            let reading = if self.feeds.len() < self.most_feeds { self.readings.next().transpose()? } else { None };
            match reading {
                Some(Reading::Lanes(splits)) => self.splits = splits,
                Some(Reading::Thread(pieces)) => self.feeds.push_back(Feed::start(pieces, &self.waiters)?),
                None if self.feeds.is_empty() => return Ok(Poll::Ready(None)),
                None => return Ok(Poll::Pending),
            }
        }
    }

    fn poll_feeds(&mut self) -> Result<Option<Piece>> {
        for _ in 0..self.feeds.len() {
            let Some(feed) = self.feeds.pop_front() else { break };
            match feed.poll()? {
                Poll::Ready(None) => {}
                Poll::Pending => self.feeds.push_back(feed),
                Poll::Ready(piece) => {
                    self.feeds.push_back(feed);
                    return Ok(piece);
                }
            }
        }
        Ok(None)
    }
}

/// One lane's source.
pub(super) struct LaneSource {
    work: Arc<Mutex<Work>>,
    current: Option<(u64, Split)>,
}

impl LaneSource {
    pub fn new(work: &Arc<Mutex<Work>>) -> LaneSource {
        LaneSource { work: work.clone(), current: None }
    }

    fn send_next(&mut self, out: &mut Outbox) -> Result<bool> {
        let Some((sequence, split)) = &mut self.current else { return Ok(false) };
        let Some((batch, origin)) = split.next().transpose()? else {
            out.pass(*sequence);
            self.current = None;
            return Ok(false);
        };
        out.send(Packet { batch, sequence: *sequence, part: 0, origin: Some(origin), arrival: None });
        Ok(true)
    }
}

impl Source for LaneSource {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        if self.send_next(out)? {
            return Ok(Step::More);
        }
        let mut work = self.work.lock();
        // The lane that met the error reports it, and the job ends. Ending here would look like the end of the input.
        if work.failed {
            return Ok(Step::Wait);
        }
        let taken = work.take(out.waker()).inspect_err(|_| work.failed = true)?;
        drop(work);
        match taken {
            Poll::Pending => Ok(Step::Wait),
            Poll::Ready(None) => Ok(Step::Done),
            Poll::Ready(split) => {
                self.current = split;
                self.send_next(out).map(|_| Step::More)
            }
        }
    }
}
