//! The operator of the `encode` stage.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use foldhash::fast::FixedState;
use millrun_engine::{Counter, Error, Operator, Origin, Outbox, Packet, Result, Spelling, Step, unpin_batch};

/// Turns rows into the pieces that a sink writes.
pub(super) trait Encode: Send {
    /// Takes at least one row. The pieces that it leads to keep the packet's [`Address`].
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()>;

    /// Sends on all the rows that are held, now or in the calls to [`Encode::resume`] that follow.
    fn flush(&mut self, _out: &mut Outbox) -> Result<()> {
        Ok(())
    }

    /// Sends the next piece that is due.
    fn resume(&mut self, _out: &mut Outbox) -> Result<Step> {
        Ok(Step::Done)
    }

    /// Sends on all the rows that are held, whether or not the link has room.
    fn flush_at_once(&mut self, out: &mut Outbox) -> Result<()> {
        self.flush(out)?;
        while self.resume(out)? == Step::More {}
        Ok(())
    }
}

/// For a sink that lays out the rows itself.
pub(super) struct Unchanged;

impl Encode for Unchanged {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        out.send(packet);
        Ok(())
    }
}

/// Sends the rows of each file to the same one of this many lanes, for an [`EncodeDealt`].
pub(super) struct Deal(pub usize);

impl Encode for Deal {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let hash = FixedState::default().hash_one(Address::of(&packet));
        // Views that pinned the rows of all files would fill the link, and keep the other lanes waiting.
        out.send_to(hash as usize % self.0, packet.with(unpin_batch(&packet.batch)?));
        Ok(())
    }
}

/// Encodes rows that have their [`Address`] already.
pub(super) struct EncodeDealt(pub Box<dyn Encode>);

impl Operator for EncodeDealt {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        self.0.push(packet, out)
    }

    fn watermark(&mut self, _: i64, out: &mut Outbox) -> Result<()> {
        self.0.flush_at_once(out)
    }

    fn barrier(&mut self, _: u64, out: &mut Outbox) -> Result<()> {
        self.0.flush_at_once(out)
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        self.0.flush_at_once(out)
    }
}

/// The file that a packet belongs in. From the `encode` stage on, a packet's origin names its `key=value` folder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub folder: Option<Arc<str>>,
    pub part: usize,
}

impl Address {
    pub fn of(packet: &Packet) -> Address {
        Address { folder: packet.origin.as_ref().map(|origin| origin.name.clone()), part: packet.part }
    }

    pub fn packet(self, sequence: u64, batch: arrow::array::RecordBatch) -> Packet {
        let origin = self.folder.map(|name| Origin { name, input: 0, offset: 0, line: 0 });
        Packet { batch, sequence, part: self.part, origin, arrival: None }
    }
}

pub(super) struct EncodeOperator {
    encoder: Box<dyn Encode>,
    /// Whether the sink goes by sequence numbers, so that no piece may span two.
    sequenced: bool,
    sequence: u64,
    /// The number to pass once its rows are sent.
    passing: Option<u64>,
    rows: Counter,
}

impl EncodeOperator {
    pub fn new(encoder: Box<dyn Encode>, sequenced: bool, rows: Counter) -> Self {
        EncodeOperator { encoder, sequenced, sequence: 0, passing: None, rows }
    }
}

impl Operator for EncodeOperator {
    fn push(&mut self, mut packet: Packet, out: &mut Outbox) -> Result<()> {
        if packet.batch.num_rows() == 0 {
            return Ok(());
        }
        if self.sequenced && std::mem::replace(&mut self.sequence, packet.sequence) != packet.sequence {
            self.encoder.flush_at_once(out)?;
        }
        let written = written_columns(packet.batch.schema_ref());
        if written.len() < packet.batch.num_columns() {
            packet.batch = packet.batch.project(&written)?;
        }
        packet.origin = None;
        self.rows.add(packet.batch.num_rows());
        self.encoder.push(packet, out)
    }

    fn passed(&mut self, sequence: u64, out: &mut Outbox) -> Result<()> {
        if !self.sequenced {
            return Ok(());
        }
        self.passing = Some(sequence);
        self.encoder.flush(out)
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let step = self.encoder.resume(out)?;
        if let Some(sequence) = self.passing.take_if(|_| step == Step::Done) {
            out.pass(sequence);
        }
        Ok(step)
    }

    fn watermark(&mut self, _: i64, out: &mut Outbox) -> Result<()> {
        self.encoder.flush(out)
    }

    fn barrier(&mut self, _: u64, out: &mut Outbox) -> Result<()> {
        self.encoder.flush(out)
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        self.encoder.flush(out)
    }
}

fn written_columns(schema: &Schema) -> Vec<usize> {
    (0..schema.fields().len()).filter(|&index| Spelling::of(schema.field(index)) != Some(Spelling::Twin)).collect()
}

/// The columns of `schema` that are written.
pub(super) fn without_twins(schema: &Schema) -> Result<SchemaRef> {
    Ok(Arc::new(schema.project(&written_columns(schema))?))
}

/// Fails if a batch does not have the columns that the header names.
pub(super) fn check_width(planned: usize, packet: &Packet) -> Result<()> {
    match packet.batch.num_columns() {
        found if found == planned => Ok(()),
        found => Err(Error::Data(format!("the output has {planned} columns, but was given rows with {found}"))),
    }
}
