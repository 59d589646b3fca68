//! The source on each lane of a stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use millrun_engine::{Outbox, Result, Source, Step};
use parking_lot::Mutex;

use super::queue::{Item, Note};
use super::station::Reader;

/// The notes on the packets between a lane's source and its decoder, in the packets' order.
pub(super) type Notes = Arc<Mutex<VecDeque<Note>>>;

/// Takes whatever is next in the queue. The reader ends when the last of these is gone.
pub(super) struct LiveSource {
    pub reader: Arc<Reader>,
    /// `None` if no decoder follows.
    pub notes: Option<Notes>,
}

impl Source for LiveSource {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        let Poll::Ready(next) = self.reader.station.queue.take(out.waker()) else { return Ok(Step::Wait) };
        let Some(Item { packet, note }) = next? else { return Ok(Step::Done) };
        if let Some(notes) = &self.notes {
            notes.lock().push_back(note);
        }
        let sequence = packet.sequence;
        out.send(packet);
        out.pass(sequence);
        Ok(Step::More)
    }
}
