//! What travels on a link.

use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;

use crate::{Arrival, Error, Result};

/// Where in the input a packet's rows come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The file's path or the connection's address.
    pub name: Arc<str>,
    /// The index of the file or connection among the job's inputs.
    pub input: usize,
    /// The byte offset of the chunk, after unpacking.
    pub offset: u64,
    /// The number of the chunk's first line or row, from 1.
    pub line: u64,
}

/// A record batch and its position.
#[derive(Clone, Debug)]
pub struct Packet {
    /// The rows.
    pub batch: RecordBatch,
    /// Its place in the order of the stage that numbered it. Several packets may share a number.
    pub sequence: u64,
    /// The output part that its rows belong to.
    pub part: usize,
    /// Where its rows were read, until a reduce mixes them.
    pub origin: Option<Origin>,
    /// What a live source saw, and when.
    pub arrival: Option<Arrival>,
}

static BYTES: LazyLock<SchemaRef> =
    LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("bytes", DataType::LargeBinary, false)])));

impl Packet {
    /// The sequence number of rows that an operator gives at its end, or at a barrier. An ordered link takes them after
    /// all others that come before that.
    pub const LAST: u64 = u64::MAX;

    /// A packet with no position.
    pub fn new(batch: RecordBatch) -> Self {
        Packet { batch, sequence: 0, part: 0, origin: None, arrival: None }
    }

    /// Other rows at the same position.
    pub fn with(&self, batch: RecordBatch) -> Self {
        Packet { batch, sequence: self.sequence, part: self.part, origin: self.origin.clone(), arrival: self.arrival }
    }

    /// Undecoded input or encoded output as a batch of one value, without a copy.
    pub fn batch_of_bytes(bytes: impl Into<Bytes>) -> Result<RecordBatch> {
        Packet::batch_of_buffer(Buffer::from(bytes.into()))
    }

    /// As [`Packet::batch_of_bytes`], for a buffer, which knows what memory it pins.
    pub fn batch_of_buffer(bytes: Buffer) -> Result<RecordBatch> {
        let value = LargeBinaryArray::try_new(OffsetBuffer::from_lengths([bytes.len()]), bytes, None)?;
        Ok(RecordBatch::try_new(BYTES.clone(), vec![Arc::new(value)])?)
    }

    /// The number of bytes, if this is a [`Packet::batch_of_bytes`].
    pub(crate) fn byte_count(&self) -> Option<usize> {
        Arc::ptr_eq(self.batch.schema_ref(), &BYTES).then(|| self.batch.column(0).as_binary::<i64>().values().len())
    }

    /// The bytes that [`Packet::batch_of_bytes`] wrapped.
    pub fn bytes(&self) -> Result<Buffer> {
        let column = self.batch.columns().first().and_then(|column| column.as_binary_opt::<i64>());
        column.map(|column| column.values().clone()).ok_or_else(|| Error::Data("expected a packet of bytes".into()))
    }
}

/// A time, and a count that tells repeats of one time apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Watermark {
    pub time: i64,
    pub round: u64,
}

impl Watermark {
    pub const NONE: Watermark = Watermark { time: i64::MIN, round: 0 };
}

/// One thing on a link. Everything but a batch applies after all that was sent before it.
#[derive(Clone, Debug)]
pub(crate) enum Message {
    Batch(Packet),
    /// No further packet has this sequence number.
    Passed(u64),
    Watermark(Watermark),
    Barrier(u64),
    End,
}
