//! Reads a Kafka topic. Each partition is an input of its own, with its own watermark and its own queue.
//!
//! The job takes all the partitions itself and keeps their offsets in its checkpoint, so it joins no consumer group.

mod messages;
mod partition;
mod probe;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use millrun_engine::{Context, Origin, Result, Snapshot};
use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Offset, TopicPartitionList};

use self::messages::Grammar;
use self::partition::Partition;
use self::probe::Prober;
use super::endpoint::{Endpoint, Transport};
use super::intake::Rules;
use super::positions::Positions;
use super::silence::Silence;
use super::station::Station;
use crate::input::interruptible;
use crate::kafka::{Address, Cluster, KafkaSettings, Observer};
use crate::{Begin, Format};

/// A fetch asks for this fraction of the job's memory. It grows several times over as it is unpacked.
const FETCH_SHARE: usize = 128;
const FETCH_BYTES: std::ops::RangeInclusive<usize> = 16 << 10..=1 << 20;

/// The offset of the next message of each partition.
type Offsets = Arc<Mutex<Vec<i64>>>;

/// A topic that has answered, and where to start in it.
pub(crate) struct Topic {
    cluster: Cluster,
    consumer: Arc<BaseConsumer<Observer>>,
    /// What a checkpoint calls it.
    key: String,
    starts: Vec<i64>,
}

impl Endpoint {
    /// Opens a topic. If it is to `reconnect`, the brokers need not be there yet.
    pub fn topic(
        (address, settings): (Address, KafkaSettings),
        format: Format,
        (begin, reconnect): (Begin, bool),
        context: &Context,
    ) -> Result<Endpoint> {
        let (name, job) = (address.to_string().into(), context.clone());
        let topic = interruptible(context, move || Topic::open(&address, &settings, (begin, reconnect), &job))?;
        Ok(Endpoint { name, format, transport: Transport::Kafka(topic) })
    }
}

impl Topic {
    /// Finds the partitions. They start where the checkpoint left them, or else at one end.
    fn open(
        address: &Address,
        settings: &KafkaSettings,
        (begin, patient): (Begin, bool),
        context: &Context,
    ) -> Result<Topic> {
        let cluster = Cluster::new(address, settings)?;
        let offsets = |edge| cluster.insist(patient, context, |timeout| cluster.offsets(edge, timeout));
        let mut starts = offsets(Offset::Beginning)?;
        // Offsets mean nothing in another cluster, while the addresses of one may change.
        let place = format!("{} in cluster {}", address.topic, cluster.id());
        context.identify("the Kafka topic", &place)?;
        let key = format!("kafka {place}");

        let mut saved: Option<Vec<i64>> = Positions::saved(context).map_or(Ok(None), |saved| saved.get(&key))?;
        if let (None, Some(checkpoints)) = (&saved, context.checkpoints()) {
            saved = checkpoints.saved(&key).get(&key)?;
        }
        match saved {
            Some(saved) if saved.len() > starts.len() => {
                let cause = format!("the checkpoint has {} partitions, and the topic {}", saved.len(), starts.len());
                return Err(cluster.observer().failure(cause));
            }
            Some(saved) => starts[..saved.len()].copy_from_slice(&saved),
            None => {
                if begin == Begin::End {
                    starts = offsets(Offset::End)?;
                }
                // A crash before the first checkpoint must not move the start.
                if let Some(checkpoints) = context.checkpoints() {
                    let mut snapshot = Snapshot::default();
                    snapshot.set(&key, &starts)?;
                    checkpoints.record(&key, snapshot)?;
                }
            }
        }
        let consumer = Arc::new(consumer(Observer::new(address, settings), starts.len(), context)?);
        Ok(Topic { cluster, consumer, key, starts })
    }

    /// Reads until the job is stopped. It `announces` all partitions before its first wait.
    pub(super) async fn read(
        self,
        (station, rules, format): (&Station, &Rules, Format),
        announce: impl Fn(Arc<str>) -> (Origin, Silence),
    ) -> Result<()> {
        let Topic { cluster, consumer, key, starts } = self;
        let (observer, offsets) = (consumer.context(), Offsets::new(starts.clone().into()));
        let grammar = Grammar::new(format, rules, observer.address(), &station.context)?;
        let (shared, name) = (offsets.clone(), key.clone());
        station.positions.report(&key, move |snapshot| snapshot.set(&name, &*shared.lock()));

        let prober = Prober::start(cluster, station)?;
        let open = |number: usize, start: i64| -> Result<_> {
            let topic = &observer.address().topic;
            // The queue is split off first, so that no message can go to the common one.
            let queue = consumer.split_partition_queue(topic, number as i32);
            let queue = queue.ok_or_else(|| observer.failure(format!("partition {number} can't be read")))?;
            let input = announce(format!("{topic} partition {number}").into());
            let partition = Partition::new((number, queue), observer, &offsets, input);
            let mut list = TopicPartitionList::new();
            list.add_partition_offset(topic, number as i32, Offset::Offset(start))
                .and_then(|()| consumer.incremental_assign(&list))
                .map_err(|cause| observer.failure(cause))?;
            Ok(partition.read(station, &grammar, prober.probes()))
        };
        let partitions = starts.iter().enumerate().map(|(number, &start)| open(number, start));
        let mut partitions = partitions.collect::<Result<FuturesUnordered<_>>>()?;
        // The partitions of any other topic are announced meanwhile.
        tokio::task::yield_now().await;

        let mut probes = prober.probes();
        loop {
            tokio::select! {
                biased;
                () = station.stopped() => return Ok(()),
                Ok(()) = probes.changed() => {}
                Some(outcome) = partitions.next() => outcome?,
            }
            let (known, found) = (offsets.lock().len(), probes.borrow().ends.as_ref().map_or(0, Vec::len));
            for number in known..found {
                offsets.lock().push(0);
                partitions.push(open(number, 0)?);
            }
            while let Some(event) = consumer.poll(Duration::ZERO) {
                match event {
                    Err(error @ KafkaError::MessageConsumptionFatal(_)) => {
                        return Err(observer.failure(observer.explain(&error)));
                    }
                    // librdkafka mends the other errors of this queue by itself.
                    Err(_) => {}
                    Ok(_) => return Err(observer.failure("a message came outside its partition's queue")),
                }
            }
        }
    }
}

fn consumer(observer: Observer, partitions: usize, context: &Context) -> Result<BaseConsumer<Observer>> {
    let fetch = (context.memory() / FETCH_SHARE / partitions).clamp(*FETCH_BYTES.start(), *FETCH_BYTES.end());
    let defaults = [
        // librdkafka wants the name of a group, even if it joins none.
        ("group.id", "millrun"),
        // Its own default would skip, in silence, what the brokers have deleted.
        ("auto.offset.reset", "error"),
        ("check.crcs", "true"),
        ("fetch.message.max.bytes", &fetch.to_string()),
        ("queued.max.messages.kbytes", &((2 * fetch) >> 10).to_string()),
        // With queues this short, its own pauses would starve a partition that is behind.
        ("fetch.queue.backoff.ms", "10"),
        ("fetch.wait.max.ms", "100"),
        ("reconnect.backoff.max.ms", "1000"),
    ];
    observer.client(&defaults, &[("enable.auto.commit", "false"), ("enable.partition.eof", "true")])
}
