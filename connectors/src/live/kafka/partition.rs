//! The task that reads one partition.

use std::sync::Arc;
use std::time::Duration;

use millrun_engine::{Context, Error, Event, Origin, Result, counter};
use rdkafka::Message;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio::sync::{Notify, watch};

use super::Offsets;
use super::messages::{Chunks, Grammar};
use super::probe::Probe;
use crate::kafka::Observer;
use crate::live::queue::Item;
use crate::live::silence::Silence;
use crate::live::station::Station;

/// The counter of messages that have no value, and so hold no row.
const TOMBSTONES: &str = "tombstones";

/// What a message counts for beside its bytes, so that a run of empty ones ends too.
const MESSAGE_OVERHEAD: usize = 8;

/// After these, librdkafka fetches the same offset again. After some others, it would skip messages.
const PASSING: [Code; 7] = [
    Code::BrokerTransportFailure,
    Code::OperationTimedOut,
    Code::RequestTimedOut,
    Code::NetworkException,
    Code::ThrottlingQuotaExceeded,
    Code::FetchSessionIdNotFound,
    Code::InvalidFetchSessionEpoch,
];

pub(super) struct Partition<'a> {
    number: usize,
    queue: PartitionQueue<Observer>,
    arrivals: Arc<Notify>,
    observer: &'a Observer,
    offsets: &'a Offsets,
    origin: Origin,
    silence: Silence,
    /// Whether the last that the queue gave was the end of the partition.
    is_at_end: bool,
    /// The time of the last probe, and the end that it found.
    probed: (i64, Option<i64>),
}

impl<'a> Partition<'a> {
    pub fn new(
        (number, mut queue): (usize, PartitionQueue<Observer>),
        observer: &'a Observer,
        offsets: &'a Offsets,
        (origin, silence): (Origin, Silence),
    ) -> Partition<'a> {
        let arrivals = Arc::new(Notify::new());
        let shared = arrivals.clone();
        queue.set_nonempty_callback(move || shared.notify_one());
        Partition { number, queue, arrivals, observer, offsets, origin, silence, is_at_end: false, probed: (0, None) }
    }

    /// Reads until it fails. It may be dropped at any wait, since its offset and the queue agree there.
    pub async fn read(
        mut self,
        station: &Station,
        grammar: &Grammar,
        mut probes: watch::Receiver<Probe>,
    ) -> Result<()> {
        loop {
            let (place, _) = station.turn(self.origin.input).await;
            let (mut items, has_more) = self.take(grammar, &station.context)?;
            items.iter_mut().for_each(|item| item.note.voice = Some(self.silence.voice()));
            place.fill(items);
            self.weigh(&probes.borrow_and_update(), station);
            if has_more {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                () = self.arrivals.notified() => {}
                Ok(()) = probes.changed() => {}
            }
        }
    }

    /// Takes up to a chunk of what has been fetched, moves the offset past it, and says whether there may be more.
    fn take(&mut self, grammar: &Grammar, context: &Context) -> Result<(Vec<Item>, bool)> {
        let (mut chunks, mut next) = (Chunks::new(grammar, &self.origin), self.offsets.lock()[self.number]);
        let (mut bytes, mut messages, mut tombstones) = (0, 0, 0);
        let has_more = loop {
            if bytes + messages * MESSAGE_OVERHEAD >= grammar.chunk_bytes {
                break true;
            }
            match self.queue.poll(Duration::ZERO) {
                None => break false,
                Some(Ok(message)) => {
                    (next, self.is_at_end) = (message.offset() + 1, false);
                    (bytes, messages) = (bytes + message.payload_len(), messages + 1);
                    match message.payload() {
                        Some(value) => chunks.push(message.offset() as u64, value)?,
                        None => tombstones += 1,
                    }
                }
                Some(Err(KafkaError::PartitionEOF(_))) => self.is_at_end = true,
                Some(Err(KafkaError::MessageConsumption(code))) if PASSING.contains(&code) => self.is_at_end = false,
                Some(Err(error)) => return Err(self.failure(&error, next)),
            }
        };
        self.offsets.lock()[self.number] = next;
        context.counter(counter::INPUT_BYTES).add(bytes);
        if tombstones > 0 {
            context.counter(TOMBSTONES).add(tombstones);
        }
        Ok((chunks.finish()?, has_more))
    }

    fn failure(&self, error: &KafkaError, offset: i64) -> Error {
        let cause = match error.rdkafka_error_code() {
            Some(Code::AutoOffsetReset) => "the brokers no longer have it, so rows would be lost; \
                --kafka auto.offset.reset=earliest goes on with the oldest that they have"
                .into(),
            _ => self.observer.explain(error),
        };
        self.observer.failure(format!("partition {}, offset {offset}: {cause}", self.number))
    }

    /// Decides from a probe whether the partition is silent, behind, or cut off.
    fn weigh(&mut self, probe: &Probe, station: &Station) {
        if probe.time == self.probed.0 {
            return;
        }
        let end = probe.ends.as_ref().and_then(|ends| ends.get(self.number).copied());
        let (_, earlier_end) = std::mem::replace(&mut self.probed, (probe.time, end));
        match end {
            None => {
                if earlier_end.is_some() {
                    station.queue.tell_now(Event::Interrupted, &self.origin);
                }
                self.silence = Silence::new(station.idle, station.now());
            }
            // The last offsets may be those of a transaction's markers, which are never given as messages.
            Some(last) if last <= self.offsets.lock()[self.number] || self.is_at_end && end == earlier_end => {
                if self.silence.begins(probe.time) {
                    station.queue.tell_now(Event::Silent, &self.origin);
                }
            }
            Some(_) => self.silence.restart(station.now()),
        }
    }
}
