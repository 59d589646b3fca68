//! Where an operator puts its output.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use actix::Addr;

use crate::gauges::Meter;
use crate::host::{Delivery, Host};
use crate::job::Halt;
use crate::link::{Credit, Load};
use crate::packet::{Message, Watermark};
use crate::{Activity, Error, Packet, Result, Route, Sink, batch_bytes};

/// The sending end of a link.
pub(crate) struct Outlet {
    pub receiver: Addr<Host>,
    pub inlet: usize,
    pub credit: Arc<Credit>,
}

/// An operator's output, on its way to the next stage.
///
/// Sending never blocks: the host delivers as credit allows, and calls the operator again only after that.
pub struct Outbox {
    route: Route,
    outlets: Vec<Outlet>,
    /// Whether a later stage restores the order, and so needs to hear of finished sequence numbers.
    sequenced: bool,
    pending: VecDeque<(usize, Message)>,
    rounds: u64,
    halt: Arc<Halt>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) waker: Waker,
    pub(crate) prepared: Option<Box<dyn Sink>>,
}

impl Outbox {
    pub(crate) fn new(
        route: Route,
        outlets: Vec<Outlet>,
        sequenced: bool,
        halt: Arc<Halt>,
        meter: Arc<Meter>,
    ) -> Outbox {
        let waker = Waker::noop().clone();
        Outbox { route, outlets, sequenced, pending: VecDeque::new(), rounds: 0, halt, meter, waker, prepared: None }
    }

    /// An outbox that leads nowhere, to run an operator without actors. [`Outbox::take`] gives what it was sent.
    pub fn detached() -> Outbox {
        Outbox::new(Route::Lane, Vec::new(), false, Arc::default(), Arc::default())
    }

    /// The packets that have not been delivered, each with the lane that it is for.
    pub fn take(&mut self) -> Vec<(usize, Packet)> {
        let packets = self.pending.drain(..).filter_map(|(lane, message)| match message {
            Message::Batch(packet) => Some((lane, packet)),
            _ => None,
        });
        packets.collect()
    }

    /// Sends `packet` along the stage's route.
    pub fn send(&mut self, packet: Packet) {
        self.send_to(self.outlet_for(packet.sequence), packet);
    }

    /// Sends `packet` to one lane of a [`Route::Shuffle`].
    pub fn send_to(&mut self, lane: usize, packet: Packet) {
        self.meter.sent(&packet);
        self.pending.push_back((lane, Message::Batch(packet)));
    }

    /// Says that no further packet has this sequence number.
    pub fn pass(&mut self, sequence: u64) {
        if self.sequenced {
            self.pending.push_back((self.outlet_for(sequence), Message::Passed(sequence)));
        }
    }

    /// Says that event time has reached `time`. Saying the same time again flushes what came since.
    pub fn watermark(&mut self, time: i64) {
        self.rounds += 1;
        self.broadcast(Message::Watermark(Watermark { time, round: self.rounds }));
    }

    /// Sends barrier `id`, which every later actor aligns on.
    pub fn barrier(&mut self, id: u64) {
        self.broadcast(Message::Barrier(id));
    }

    /// What to wake after returning [`Step::Wait`](crate::Step::Wait).
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Fails if the job has failed elsewhere, or was cancelled. A long call should then return.
    pub fn check_running(&self) -> Result<()> {
        if self.halt.is_raised() { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Blocks until all that was sent is delivered. Only an operator with a thread of its own may call this.
    pub fn wait_for_room(&mut self) -> Result<()> {
        futures::executor::block_on(std::future::poll_fn(|cx| {
            // A failed job drops its actors, which returns their credit and so wakes this thread.
            let delivered = self.deliver(cx.waker());
            self.meter.enter(if delivered { Activity::Busy } else { Activity::Blocked });
            self.check_running()?;
            if delivered { Poll::Ready(Ok(())) } else { Poll::Pending }
        }))
    }

    fn outlet_for(&self, sequence: u64) -> usize {
        if self.route == Route::Spread { (sequence % self.outlets.len() as u64) as usize } else { 0 }
    }

    pub(crate) fn broadcast(&mut self, message: Message) {
        self.pending.extend((0..self.outlets.len()).map(|outlet| (outlet, message.clone())));
    }

    /// Delivers as much as credit allows, and says whether that was all.
    pub(crate) fn deliver(&mut self, waker: &Waker) -> bool {
        while let Some((index, message)) = self.pending.pop_front() {
            let Some(outlet) = self.outlets.get(index) else {
                self.pending.push_front((index, message));
                return true;
            };
            let load = match &message {
                // A link within a lane holds one batch, whatever its size.
                Message::Batch(_) if self.route == Route::Lane => Load::batch(0),
                Message::Batch(packet) => Load::batch(batch_bytes(&packet.batch)),
                _ => Load::SIGNAL,
            };
            let Some(permit) = outlet.credit.take(load, waker) else {
                self.pending.push_front((index, message));
                return false;
            };
            outlet.receiver.do_send(Delivery { inlet: outlet.inlet, message, permit });
        }
        true
    }

    /// Whether it is worth making another batch. Waiting for the only link keeps one batch in flight, in cache.
    pub(crate) fn has_room(&self, waker: &Waker) -> bool {
        match self.outlets.as_slice() {
            [only] => only.credit.has_room(waker),
            _ => true,
        }
    }
}
