//! The actor that hosts an operator.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Handler};
use futures::channel::mpsc::UnboundedSender;

use crate::job::{Halt, Report};
use crate::link::Permit;
use crate::packet::{Message, Watermark};
use crate::{Activity, Error, Operator, Outbox, Packet, Result, Step};

/// A message in a mailbox, with the credit that it holds.
pub(crate) struct Delivery {
    pub inlet: usize,
    pub message: Message,
    pub permit: Permit,
}

impl actix::Message for Delivery {
    type Result = ();
}

/// The receiving end of a link.
struct Inlet {
    queue: VecDeque<(Message, Permit)>,
    watermark: Watermark,
    ended: bool,
}

pub(crate) struct Host {
    name: String,
    operator: Box<dyn Operator>,
    outbox: Outbox,
    inlets: Vec<Inlet>,
    /// The sequence number to take next, if the input is ordered.
    next_sequence: Option<u64>,
    /// The inlet to try first, so that none is starved.
    turn: usize,
    watermark: Watermark,
    /// Whether the operator may have output pending.
    resuming: bool,
    /// What to pass on after that output.
    then: Option<Message>,
    ending: bool,
    halt: Arc<Halt>,
    reports: UnboundedSender<Report>,
}

impl Host {
    pub fn new(
        name: String,
        operator: Box<dyn Operator>,
        outbox: Outbox,
        (inlets, ordered): (usize, bool),
        halt: Arc<Halt>,
        reports: UnboundedSender<Report>,
    ) -> Host {
        let inlet = |_| Inlet { queue: VecDeque::new(), watermark: Watermark::NONE, ended: false };
        Host {
            name,
            operator,
            outbox,
            inlets: (0..inlets).map(inlet).collect(),
            next_sequence: ordered.then_some(0),
            turn: 0,
            watermark: Watermark::NONE,
            resuming: true,
            then: None,
            ending: false,
            halt,
            reports,
        }
    }

    /// Works until the actor must wait, has done one piece of work, or has ended, and says which.
    fn advance(&mut self, waker: &Waker) -> Result<Activity> {
        self.outbox.waker.clone_from(waker);
        let mut worked = false;
        loop {
            self.outbox.check_running()?;
            if !self.outbox.deliver(waker) {
                return Ok(Activity::Blocked);
            }
            if !self.resuming {
                if let Some(message) = self.then.take() {
                    self.outbox.broadcast(message);
                    continue;
                }
                if self.ending {
                    return Ok(Activity::Done);
                }
            }
            if !self.outbox.has_room(waker) {
                return Ok(Activity::Blocked);
            }
            if worked {
                // The other actors of this lane get their turn.
                waker.wake_by_ref();
                return Ok(Activity::Idle);
            }
            if self.resuming {
                match self.operator.resume(&mut self.outbox)? {
                    Step::More => worked = true,
                    Step::Done => self.resuming = false,
                    Step::Wait => {
                        self.outbox.deliver(waker);
                        return Ok(Activity::Idle);
                    }
                }
            } else if let Some(was_batch) = self.take_input()? {
                self.resuming = true;
                worked = was_batch;
            } else {
                return Ok(Activity::Idle);
            }
        }
    }

    /// Gives the operator its next input, if there is one, and says whether that was a batch.
    fn take_input(&mut self) -> Result<Option<bool>> {
        if self.advance_watermark()? {
            return Ok(Some(false));
        }
        let count = self.inlets.len();
        let ready = (0..count).map(|step| (self.turn + step) % count).find(|&index| self.may_take(index));
        let Some((index, (message, _permit))) = ready.and_then(|i| Some((i, self.inlets[i].queue.pop_front()?))) else {
            return Ok(self.align()?.then_some(false));
        };
        self.turn = index + 1;
        match message {
            Message::Batch(packet) => {
                self.outbox.meter.took(&packet);
                return self.operator.push(packet, &mut self.outbox).map(|()| Some(true));
            }
            Message::Passed(sequence) => {
                self.next_sequence = self.next_sequence.map(|next| next + 1);
                self.operator.passed(sequence, &mut self.outbox)?;
            }
            Message::Watermark(watermark) => self.inlets[index].watermark = watermark,
            Message::End => self.inlets[index].ended = true,
            Message::Barrier(_) => unreachable!("barriers are taken together"),
        }
        Ok(Some(false))
    }

    fn may_take(&self, inlet: usize) -> bool {
        let is_at_end = |inlet: &Inlet| match inlet.queue.front() {
            Some((Message::Batch(packet), _)) => packet.sequence == Packet::LAST,
            Some((message, _)) => matches!(message, Message::End | Message::Barrier(_)),
            None => inlet.ended,
        };
        let is_next = |sequence| match self.next_sequence {
            Some(_) if sequence == Packet::LAST => self.inlets.iter().all(is_at_end),
            next => next.is_none_or(|next| next == sequence),
        };
        match self.inlets[inlet].queue.front() {
            // An input that is ahead waits, so that an operator sees each row on the right side of each watermark.
            _ if self.inlets[inlet].watermark > self.watermark => false,
            None | Some((Message::Barrier(_), _)) => false,
            Some((Message::Batch(packet), _)) => is_next(packet.sequence),
            Some((Message::Passed(sequence), _)) => is_next(*sequence),
            Some((Message::Watermark(_) | Message::End, _)) => true,
        }
    }

    fn advance_watermark(&mut self) -> Result<bool> {
        let least = self.inlets.iter().filter(|inlet| !inlet.ended).map(|inlet| inlet.watermark).min();
        let Some(least) = least.filter(|&least| least > self.watermark) else { return Ok(false) };
        self.watermark = least;
        self.operator.watermark(least.time, &mut self.outbox)?;
        self.then = Some(Message::Watermark(least));
        Ok(true)
    }

    /// Acts once every open inlet is held at a barrier, or all have ended.
    fn align(&mut self) -> Result<bool> {
        let mut barrier = None;
        for inlet in self.inlets.iter().filter(|inlet| !inlet.ended) {
            let Some((Message::Barrier(id), _)) = inlet.queue.front() else { return Ok(false) };
            barrier = Some(*id);
        }
        if let Some(id) = barrier {
            self.inlets.iter_mut().for_each(|inlet| drop(inlet.queue.pop_front()));
            self.operator.barrier(id, &mut self.outbox)?;
        } else {
            self.ending = true;
            self.operator.end(&mut self.outbox)?;
        }
        self.then = Some(barrier.map_or(Message::End, Message::Barrier));
        Ok(true)
    }
}

impl Actor for Host {
    type Context = actix::Context<Host>;

    fn started(&mut self, context: &mut Self::Context) {
        context.spawn(Drive);
    }
}

impl Handler<Delivery> for Host {
    type Result = ();

    fn handle(&mut self, delivery: Delivery, _: &mut Self::Context) {
        self.inlets[delivery.inlet].queue.push_back((delivery.message, delivery.permit));
    }
}

/// The host's work, as a future that actix polls after every delivery and every return of credit.
struct Drive;

impl ActorFuture<Host> for Drive {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        host: &mut Host,
        context: &mut actix::Context<Host>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        host.outbox.meter.enter(Activity::Busy);
        let outcome = catch_unwind(AssertUnwindSafe(|| host.advance(task.waker())))
            .unwrap_or_else(|panic| Err(Error::of_panic(&host.name, &*panic)));
        host.outbox.meter.enter(*outcome.as_ref().unwrap_or(&Activity::Done));
        let report = match outcome {
            Ok(Activity::Done) => Ok(host.outbox.prepared.take()),
            Ok(_) => return Poll::Pending,
            Err(error) => Err(error),
        };
        let failed = report.is_err();
        // The cause goes first, ahead of the actors that merely notice the halt. Nobody listens after the first.
        let _ = host.reports.unbounded_send(report);
        if failed {
            host.halt.raise();
        }
        context.stop();
        Poll::Ready(())
    }
}
