//! The credit that bounds a mailbox.
//!
//! An actix mailbox has no bound that can be relied on, so a sender takes credit first, and the credit comes back
//! when the receiver is done with the message.

use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;

use crate::Mailbox;

/// Watermarks and the like are small, but a stalled receiver must not collect them without end.
const MAX_SIGNALS: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub batches: usize,
    pub bytes: usize,
    pub signals: usize,
}

impl Load {
    pub const SIGNAL: Load = Load { batches: 0, bytes: 0, signals: 1 };

    pub fn batch(bytes: usize) -> Load {
        Load { batches: 1, bytes, signals: 0 }
    }
}

#[derive(Debug)]
pub(crate) struct Credit {
    max_batches: usize,
    max_bytes: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    held: Load,
    sender: Option<Waker>,
}

impl Credit {
    pub fn new(max_batches: usize, max_bytes: usize) -> Arc<Credit> {
        Arc::new(Credit { max_batches, max_bytes, state: Mutex::default() })
    }

    /// Takes credit for `load`, or arranges to wake `sender` when some comes back. An empty link admits any batch.
    pub fn take(self: &Arc<Self>, load: Load, sender: &Waker) -> Option<Permit> {
        let mut state = self.state.lock();
        let held = &mut state.held;
        let fits = held.batches + load.batches <= self.max_batches
            && held.signals + load.signals <= MAX_SIGNALS
            && (load.batches == 0 || held.batches == 0 || held.bytes + load.bytes <= self.max_bytes);
        if !fits {
            state.sender = Some(sender.clone());
            return None;
        }
        held.batches += load.batches;
        held.bytes += load.bytes;
        held.signals += load.signals;
        Some(Permit { credit: self.clone(), load })
    }

    /// Whether another batch could be sent; if not, `sender` is woken when that may have changed.
    pub fn has_room(&self, sender: &Waker) -> bool {
        let mut state = self.state.lock();
        let room =
            state.held.batches == 0 || state.held.batches < self.max_batches && state.held.bytes < self.max_bytes;
        if !room {
            state.sender = Some(sender.clone());
        }
        room
    }

    /// Counts what this link holds into its receiver's `mailbox`.
    pub fn add_to(&self, mailbox: &mut Mailbox) {
        let held = self.state.lock().held;
        mailbox.batches += held.batches;
        mailbox.bytes += held.bytes;
        for (held, most) in
            [(held.batches, self.max_batches), (held.bytes, self.max_bytes), (held.signals, MAX_SIGNALS)]
        {
            mailbox.fill = mailbox.fill.max((held as f64 / most.max(1) as f64).min(1.0));
        }
    }
}

/// Credit that is given back on drop.
#[derive(Debug)]
pub(crate) struct Permit {
    credit: Arc<Credit>,
    load: Load,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let sender = {
            let mut state = self.credit.state.lock();
            state.held.batches -= self.load.batches;
            state.held.bytes -= self.load.bytes;
            state.held.signals -= self.load.signals;
            state.sender.take()
        };
        if let Some(sender) = sender {
            sender.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_bounded_in_batches_and_in_bytes_but_admits_one_large_batch() {
        let credit = Credit::new(2, 100);
        let take = |bytes| credit.take(Load::batch(bytes), Waker::noop());
        let large = take(1000);
        assert!(large.is_some() && take(1).is_none());
        drop(large);
        let first = take(60);
        assert!(take(60).is_none());
        let second = take(1);
        assert!(first.is_some() && second.is_some() && take(1).is_none());
    }
}
