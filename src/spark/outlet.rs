//! The blocks that a task sends.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Schema, UInt32Type};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use millrun_engine::{Context, Counter, IoContext, Packet, Result, Sink, batch_bytes};
use millrun_operators::batch::{conform, make_batch, unpin};
use millrun_operators::keys::hash_rows;
use millrun_operators::partition::{Partition, split};
use parking_lot::Mutex;

use super::SHUFFLED_BYTES;
use super::wire::{Head, Kind, to_json, write_frame};

/// Spark handles few large blocks much faster than many small ones.
pub(super) const BLOCK_BYTES: usize = 2 << 20;
const BATCH_ROWS: usize = 8192;

/// Lanes and parts go by the hash that starts from zero, and must still tell a task's keys apart.
const TASK_SEED: u64 = 0x7461_736b;

/// The way to the tasks of the next stage, or to the client.
pub(super) struct Outlet {
    to: File,
    sender: usize,
    attempt: u64,
    /// The blocks and rows that each receiver has been sent.
    sent: Vec<(usize, u64)>,
    shuffled: Counter,
}

impl Outlet {
    pub fn new(to: File, (sender, attempt): (usize, u64), receivers: usize, context: &Context) -> Outlet {
        Outlet { to, sender, attempt, sent: vec![(0, 0); receivers], shuffled: context.counter(SHUFFLED_BYTES) }
    }

    pub fn receivers(&self) -> usize {
        self.sent.len()
    }

    fn send(&mut self, receiver: usize, kind: Kind, body: &[u8]) -> Result<()> {
        let head = to_json(&Head { sender: self.sender, attempt: self.attempt, serial: self.sent[receiver].0, kind })?;
        self.sent[receiver].0 += 1;
        write_frame(&mut self.to, receiver as i32, &[&head, b"\n", body]).at("sending to Spark")
    }

    /// Sends a block that is on its way to the client.
    pub fn pass_on(&mut self, kind: Kind, body: &[u8]) -> Result<()> {
        self.send(self.sender % self.receivers(), kind, body)
    }

    /// Sends `packet`, which has no dictionaries, as one block or more.
    pub fn send_rows(&mut self, receiver: usize, packet: &Packet, folder: Option<&str>) -> Result<()> {
        let (batch, mut start) = (&packet.batch, 0);
        let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME))?;
        while start < batch.num_rows() {
            let mut writer = StreamWriter::try_new_with_options(Vec::new(), batch.schema_ref(), options.clone())?;
            while start < batch.num_rows() && writer.get_ref().len() < BLOCK_BYTES {
                let rows = BATCH_ROWS.min(batch.num_rows() - start);
                let columns = batch.columns().iter().map(|column| unpin(column.slice(start, rows)));
                writer.write(&make_batch(batch.schema(), columns.collect::<Result<_>>()?, rows)?)?;
                start += rows;
            }
            let body = writer.into_inner()?;
            self.shuffled.add(body.len());
            self.send(receiver, Kind::Rows { part: packet.part, folder: folder.map(Into::into) }, &body)?;
        }
        self.sent[receiver].1 += batch.num_rows() as u64;
        Ok(())
    }

    /// Sends each receiver its last block.
    pub fn close(&mut self) -> Result<()> {
        let (mut rows_before, rows) = (0, self.sent.iter().map(|sent| sent.1).sum());
        for receiver in 0..self.receivers() {
            self.send(receiver, Kind::End { rows_before, rows }, &[])?;
            rows_before += self.sent[receiver].1;
        }
        Ok(())
    }
}

/// The task, of `tasks`, that has `part`, of `parts`. Each has a run of them, so that their order is kept.
pub(super) fn owner(part: usize, parts: usize, tasks: usize) -> usize {
    (part as u64 * tasks as u64 / parts as u64) as usize
}

/// Sends each packet as it is, to the task that has its part.
pub(super) struct SendInOrder {
    pub outlet: Arc<Mutex<Outlet>>,
    /// The number of parts, unless all go to one task.
    pub parts: Option<usize>,
    /// Whether the packets are encoded output, whose origin is their folder.
    pub is_output: bool,
}

impl Sink for SendInOrder {
    fn write(&mut self, packet: Packet) -> Result<()> {
        let mut outlet = self.outlet.lock();
        let receiver = self.parts.map_or(0, |parts| owner(packet.part.min(parts - 1), parts, outlet.receivers()));
        let folder = packet.origin.as_ref().filter(|_| self.is_output).map(|origin| &*origin.name);
        outlet.send_rows(receiver, &packet.with(without_dictionaries(&packet.batch)?), folder)
    }
}

/// Sends each row to the task that a [`Partition`] picks, in no order.
pub(super) struct SendByKey {
    outlet: Arc<Mutex<Outlet>>,
    partition: Box<dyn Partition>,
    keys: Range<usize>,
    held: Vec<RecordBatch>,
    held_bytes: usize,
    most_bytes: usize,
}

impl SendByKey {
    pub fn new(outlet: &Arc<Mutex<Outlet>>, partition: Box<dyn Partition>, keys: Range<usize>, job: &Context) -> Self {
        let most_bytes = (partition.parts() * 2 * BLOCK_BYTES).min(job.memory() / 16).min(1 << 30);
        SendByKey { outlet: outlet.clone(), partition, keys, held: Vec::new(), held_bytes: 0, most_bytes }
    }
}

impl Sink for SendByKey {
    fn write(&mut self, packet: Packet) -> Result<()> {
        let batch = without_dictionaries(&packet.batch)?;
        // A combiner gives rows and state in turns.
        if self.held.last().is_some_and(|held| held.schema_ref() != batch.schema_ref()) {
            self.prepare()?;
        }
        self.held_bytes += batch_bytes(&batch);
        self.held.push(batch);
        if self.held_bytes >= self.most_bytes { self.prepare() } else { Ok(()) }
    }

    fn prepare(&mut self) -> Result<()> {
        let Some(first) = self.held.first() else { return Ok(()) };
        let batch = concat_batches(first.schema_ref(), &self.held)?;
        (self.held, self.held_bytes) = (Vec::new(), 0);
        let receivers = self.partition.assign(&batch.columns()[self.keys.clone()], &batch)?;
        let mut shares = split(&batch, &receivers, self.partition.parts())?.into_iter();
        shares.try_for_each(|(receiver, rows)| self.outlet.lock().send_rows(receiver, &Packet::new(rows), None))
    }
}

/// Each block would else carry a whole dictionary.
fn without_dictionaries(batch: &RecordBatch) -> Result<RecordBatch> {
    let schema = batch.schema_ref();
    let fields = schema.fields().iter().map(|field| match field.data_type() {
        DataType::Dictionary(_, values) if **values == DataType::Utf8 => {
            Arc::new(field.as_ref().clone().with_data_type(DataType::Utf8View))
        }
        _ => field.clone(),
    });
    conform(batch, &Arc::new(Schema::new_with_metadata(Vec::from_iter(fields), schema.metadata().clone())))
}

/// Spreads keys evenly over this many tasks.
pub(super) struct ByHash(pub usize);

impl Partition for ByHash {
    fn parts(&self) -> usize {
        self.0
    }

    fn assign(&self, keys: &[ArrayRef], batch: &RecordBatch) -> Result<Vec<u32>> {
        let hashes = hash_rows(keys, batch.num_rows(), TASK_SEED)?;
        Ok(hashes.iter().map(|hash| owner((hash >> 32) as usize, 1 << 32, self.0) as u32).collect())
    }
}

/// Gives rows to the task that has their part, which is the key.
pub(super) struct ByPart {
    pub output_parts: usize,
    pub tasks: usize,
}

impl Partition for ByPart {
    fn parts(&self) -> usize {
        self.tasks
    }

    fn assign(&self, keys: &[ArrayRef], _: &RecordBatch) -> Result<Vec<u32>> {
        let parts = keys[0].as_primitive::<UInt32Type>().values();
        Ok(parts.iter().map(|&part| owner(part as usize, self.output_parts, self.tasks) as u32).collect())
    }
}
