//! The source on each lane of a stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use millrun_engine::{Outbox, Result, Source, Step};
use parking_lot::Mutex;

use super::queue::{Item, Next, Note};
use super::station::Reader;

/// The notes on the packets between a lane's source and its decoder, in the packets' order.
pub(super) type Notes = Arc<Mutex<VecDeque<Note>>>;

/// Takes whatever is next in the queue. The reader ends when the last of these is gone.
pub(super) struct LiveSource {
    pub reader: Arc<Reader>,
    /// `None` if no decoder follows.
    pub notes: Option<Notes>,
    /// The last barrier that this lane has sent.
    barrier: u64,
}

impl LiveSource {
    pub fn new(reader: &Arc<Reader>, notes: Option<Notes>) -> LiveSource {
        LiveSource { reader: reader.clone(), notes, barrier: 0 }
    }

    fn meet(&mut self, barrier: u64, out: &mut Outbox) -> Step {
        let station = &self.reader.station;
        if std::mem::replace(&mut self.barrier, barrier) != barrier {
            out.barrier(barrier);
        } else if station.positions.has_passed(barrier, out.waker()) {
            station.queue.lift(barrier);
        } else {
            return Step::Wait;
        }
        Step::More
    }
}

impl Source for LiveSource {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        let Poll::Ready(next) = self.reader.station.queue.next(out.waker()) else { return Ok(Step::Wait) };
        let Item { packet, note } = match next? {
            Next::Item(item) => item,
            Next::Barrier(barrier) => return Ok(self.meet(barrier, out)),
            Next::End => return Ok(Step::Done),
        };
        if let Some(notes) = &self.notes {
            notes.lock().push_back(note);
        }
        let sequence = packet.sequence;
        out.send(packet);
        out.pass(sequence);
        Ok(Step::More)
    }
}
