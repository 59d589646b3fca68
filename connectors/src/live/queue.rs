//! The small queue between a stream's reader thread and the lanes.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use arrow::array::RecordBatch;
use millrun_engine::{Arrival, Clock, Context, Error, Event, Origin, Packet, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::intake::Content;
use super::silence::Voice;
use crate::input::Waiters;

/// Enough that no lane waits for the reader, and few enough that chunks are still in the cache when they are decoded.
const PLACES_PER_LANE: usize = 2;

/// A packet, and what its decoder must know besides.
pub(super) struct Item {
    pub packet: Packet,
    pub note: Note,
}

/// What a packet's bytes are, and whom to tell if they hold rows.
#[derive(Default)]
pub(super) struct Note {
    pub content: Content,
    pub voice: Option<Voice>,
}

/// Packets in the order of their arrival.
pub(super) struct Queue {
    state: Mutex<State>,
    /// It serves the inputs in the order in which they asked, so none can crowd out another.
    places: Semaphore,
    waiters: Waiters,
    clock: Clock,
    /// The batch that events carry.
    empty: RecordBatch,
}

struct State {
    /// Each with whether it holds a place.
    items: VecDeque<(Item, bool)>,
    time: i64,
    next_sequence: u64,
    end: End,
    /// A checkpoint's barrier, and how many of the items are behind it.
    barrier: Option<(u64, usize)>,
}

/// What is at the front of the queue.
pub(super) enum Next {
    Item(Item),
    /// It stays there until it is [lifted](Queue::lift).
    Barrier(u64),
    End,
}

enum End {
    Open,
    Reached,
    /// The error goes to one lane. The others wait for the job to fail, as their end would look like success.
    Failed(Option<Error>),
}

/// The right to add what one read brings.
pub(super) struct Place<'a>(&'a Queue);

impl Queue {
    pub fn new(context: &Context, empty: RecordBatch) -> Queue {
        Queue {
            state: Mutex::new(State {
                items: VecDeque::new(),
                time: i64::MIN,
                next_sequence: 0,
                end: End::Open,
                barrier: None,
            }),
            places: Semaphore::new(PLACES_PER_LANE * context.lanes()),
            waiters: Waiters::default(),
            clock: context.clock().clone(),
            empty,
        }
    }

    /// Waits until there is room.
    pub async fn place(&self) -> Place<'_> {
        // The semaphore is never closed.
        if let Ok(permit) = self.places.acquire().await {
            permit.forget();
        }
        Place(self)
    }

    /// Adds an event without waiting for room. It is for events that can't repeat before something else has waited.
    pub fn tell_now(&self, event: Event, origin: &Origin) {
        self.add(
            event,
            Packet { origin: Some(origin.clone()), ..Packet::new(self.empty.clone()) },
            Note::default(),
            false,
        );
    }

    /// Adds an event when there is room.
    pub async fn tell(&self, event: Event, origin: Option<&Origin>) {
        std::mem::forget(self.place().await);
        self.add(event, Packet { origin: origin.cloned(), ..Packet::new(self.empty.clone()) }, Note::default(), true);
    }

    fn add(&self, event: Event, mut packet: Packet, note: Note, holds_place: bool) {
        let mut state = self.state.lock();
        // The system's clock can be set back.
        state.time = state.time.max(self.clock.now());
        packet.arrival = Some(Arrival { event, time: state.time });
        state.items.push_back((Item { packet, note }, holds_place));
        state.barrier.iter_mut().for_each(|(_, behind)| *behind += 1);
        drop(state);
        self.waiters.wake();
    }

    /// Says that nothing more will come, and why.
    pub fn end(&self, outcome: Result<()>) {
        self.state.lock().end = outcome.map_or_else(|error| End::Failed(Some(error)), |()| End::Reached);
        self.waiters.wake();
    }

    /// Puts a barrier behind all that was added so far. The one before it must have passed.
    pub fn bar(&self, barrier: u64) {
        self.state.lock().barrier = Some((barrier, 0));
        self.waiters.wake();
    }

    /// Lets the lanes past `barrier`.
    pub fn lift(&self, barrier: u64) {
        self.state.lock().barrier.take_if(|(known, _)| *known == barrier);
    }

    /// The next item, or `None` at the end, before the lanes start. The only barrier that early is the last.
    pub fn take(&self, waker: &Waker) -> Poll<Result<Option<Item>>> {
        self.next(waker).map_ok(|next| if let Next::Item(item) = next { Some(item) } else { None })
    }

    /// Takes the next item, and numbers it.
    pub fn next(&self, waker: &Waker) -> Poll<Result<Next>> {
        let mut state = self.state.lock();
        if let Some((barrier, _)) = state.barrier.filter(|&(_, behind)| behind == state.items.len()) {
            return Poll::Ready(Ok(Next::Barrier(barrier)));
        }
        let Some((mut item, held_place)) = state.items.pop_front() else {
            if let End::Failed(error) = &mut state.end
                && let Some(error) = error.take()
            {
                return Poll::Ready(Err(error));
            }
            if matches!(state.end, End::Reached) {
                return Poll::Ready(Ok(Next::End));
            }
            self.waiters.add(waker);
            return Poll::Pending;
        };
        item.packet.sequence = state.next_sequence;
        state.next_sequence += 1;
        drop(state);
        self.places.add_permits(usize::from(held_place));
        Poll::Ready(Ok(Next::Item(item)))
    }

    /// Returns `items` to the front, and numbers from 0 again. It is for before the lanes start.
    pub fn put_back(&self, items: Vec<Item>) {
        let mut state = self.state.lock();
        state.next_sequence = 0;
        items.into_iter().rev().for_each(|item| state.items.push_front((item, false)));
    }
}

impl Place<'_> {
    /// Adds `items` as [`Event::Rows`]. The last of them holds the place.
    pub fn fill(self, items: Vec<Item>) {
        let (queue, count) = (self.0, items.len());
        if count > 0 {
            std::mem::forget(self);
        }
        for (index, Item { packet, note }) in items.into_iter().enumerate() {
            queue.add(Event::Rows, packet, note, index + 1 == count);
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.places.add_permits(1);
    }
}
