//! Writes each row as a message to a Kafka topic, at least once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray, RecordBatch};
use arrow::buffer::{Buffer, OffsetBuffer};
use millrun_engine::{Context, Error, Graph, Outbox, Packet, Placement, Result, Sink, Snapshot, Stage, StageId};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseRecord, Producer, ThreadedProducer};

use super::encode::Encode;
use super::plan::add_encoders;
use super::{Output, Results, lines};
use crate::Format;
use crate::input::interruptible;
use crate::kafka::{Address, Cluster, Observer, warn};

/// Messages that the brokers have yet to confirm may take this fraction of the job's memory, between these sizes.
const QUEUE_SHARE: usize = 16;
const QUEUE_BYTES: (usize, usize) = (2 << 20, 64 << 20);

const POLL_PERIOD: Duration = Duration::from_millis(1);

/// The user is told of a longer wait.
const QUIET_WAIT: Duration = Duration::from_secs(3);

/// Adds the stages that encode what `input` gives, and send it to `address`.
pub(super) fn plan(
    output: &Output,
    address: &Address,
    graph: &mut Graph,
    input: StageId,
    results: &Results,
) -> Result<()> {
    let (context, format) = (graph.context().clone(), output.resolved_format(Format::Jsonl));
    let (cluster, job) = (Cluster::new(address, &output.kafka)?, context.clone());
    // Wrong brokers or logins fail the job now. A missing topic does not, as the first message may have it made.
    interruptible(&context, move || cluster.insist(false, &job, |timeout| cluster.partitions(timeout).map(drop)))?;

    let queue_bytes = (context.memory() / QUEUE_SHARE).clamp(QUEUE_BYTES.0, QUEUE_BYTES.1);
    let defaults = [
        // All replicas confirm, and a retry neither repeats a message nor lets a later one overtake it.
        ("enable.idempotence", "true"),
        // Java's clients pick the same partition for a key.
        ("partitioner", "murmur2_random"),
        ("compression.codec", "lz4"),
        ("queue.buffering.max.kbytes", &(queue_bytes >> 10).to_string()),
        ("reconnect.backoff.max.ms", "1000"),
    ];
    let producer = Observer::new(address, &output.kafka).client(&defaults, &[])?;
    let encoder = || Box::new(MessageEncoder { format, keys: output.key_columns }) as Box<dyn Encode>;
    let (encode, route) = add_encoders(graph, input, format.name(), results, false, encoder)?;
    let stage = Stage::new("sink", address.to_string()).placed(Placement::Detached).after(encode, route);
    graph.sink(stage, Box::new(KafkaSink { producer, context }));
    Ok(())
}

/// Makes a column of values, and one of keys if there are any.
struct MessageEncoder {
    format: Format,
    keys: Option<usize>,
}

impl Encode for MessageEncoder {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let mut columns = vec![("value", texts(&packet.batch, self.format)?)];
        if let Some(keys) = self.keys {
            columns.push(("key", texts(&packet.batch.project(&Vec::from_iter(0..keys))?, Format::Jsonl)?));
        }
        out.send(packet.with(RecordBatch::try_from_iter(columns)?));
        Ok(())
    }
}

/// Each row of `batch` as text, without a line end.
fn texts(batch: &RecordBatch, format: Format) -> Result<ArrayRef> {
    let (mut text, mut ends) = (Vec::new(), vec![0]);
    lines::put_rows(batch, format, true, &mut text, |text| ends.push(text.len() as i64))?;
    Ok(Arc::new(LargeBinaryArray::try_new(OffsetBuffer::new(ends.into()), Buffer::from_vec(text), None)?))
}

struct KafkaSink {
    producer: ThreadedProducer<Observer>,
    context: Context,
}

impl KafkaSink {
    fn observer(&self) -> &Observer {
        self.producer.context()
    }

    fn check(&self) -> Result<()> {
        self.observer().undelivered().map_or(Ok(()), |error| Err(self.failure(&error)))
    }

    fn failure(&self, error: &KafkaError) -> Error {
        let cause = match error.rdkafka_error_code() {
            Some(Code::MessageSizeTooLarge) => {
                "it is larger than the client's message.max.bytes, or the topic's".into()
            }
            Some(Code::MessageTimedOut) => {
                format!("it was not confirmed within message.timeout.ms: {}", self.observer().explain(error))
            }
            Some(Code::Fatal) | None => self.observer().explain(error),
            Some(code) => code.to_string(),
        };
        self.observer().failure(format!("a message could not be delivered: {cause}"))
    }

    fn wait_until(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut since = None;
        let mut is_told = false;
        while !is_done()? {
            self.check()?;
            self.context.check_cancelled()?;
            if since.get_or_insert_with(Instant::now).elapsed() > QUIET_WAIT && !std::mem::replace(&mut is_told, true) {
                warn(self.observer().address(), "they have not confirmed the output");
            }
            std::thread::sleep(POLL_PERIOD);
        }
        Ok(())
    }

    /// Waits until the brokers have confirmed every message.
    fn deliver(&self) -> Result<()> {
        self.wait_until(|| Ok(self.producer.in_flight_count() == 0))?;
        self.check()
    }
}

impl Sink for KafkaSink {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.check()?;
        let column = |index: usize| packet.batch.columns().get(index).map(|column| column.as_binary::<i64>());
        let (topic, keys) = (&self.observer().address().topic, column(1));
        for (row, value) in column(0).into_iter().flatten().enumerate() {
            self.wait_until(|| {
                let record =
                    BaseRecord { payload: value, key: keys.map(|keys| keys.value(row)), ..BaseRecord::to(topic) };
                match self.producer.send(record) {
                    Ok(()) => Ok(true),
                    // An empty queue that has no room for a message never will.
                    Err((KafkaError::MessageProduction(Code::QueueFull), record))
                        if self.producer.in_flight_count() == 0 =>
                    {
                        self.producer.send(record).map(|()| true).map_err(|(error, _)| self.failure(&error))
                    }
                    Err((KafkaError::MessageProduction(Code::QueueFull), _)) => Ok(false),
                    Err((error, _)) => Err(self.failure(&error)),
                }
            })?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.check()
    }

    fn save(&mut self, _: &mut Snapshot) -> Result<()> {
        self.deliver()
    }

    fn prepare(&mut self) -> Result<()> {
        self.deliver()
    }
}
