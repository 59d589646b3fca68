//! Parquet, encoded on every lane at once.
//!
//! A lane makes each row group as a small file of its own. The sink appends that file's pages as they are, and
//! [joins the footers](super::footers).

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use millrun_engine::{Error, Outbox, Packet, Result, Share};
use millrun_parquet::{Purpose, RowGroupWriter};

use super::columnar::Conformer;
use super::encode::{Address, Encode};

const GROUP_ROWS: usize = 1 << 20;
const LEAST_GROUP_BYTES: usize = 512 << 10;
const MOST_GROUP_BYTES: usize = 32 << 20;

/// The most parts that one lane has a row group under way for.
const MOST_OPEN_GROUPS: usize = 16;

pub(super) struct ParquetEncoder {
    conformer: Conformer,
    share: Share,
    groups: Vec<Group>,
}

struct Group {
    address: Address,
    sequence: u64,
    schema: SchemaRef,
    writer: RowGroupWriter,
}

impl ParquetEncoder {
    pub fn new(conformer: Conformer, share: Share) -> Self {
        ParquetEncoder { conformer, share, groups: Vec::new() }
    }

    fn send(&mut self, index: usize, out: &mut Outbox) -> Result<()> {
        let (Group { address, sequence, writer, .. }, mut file) = (self.groups.remove(index), Vec::new());
        writer.finish(&mut file).map_err(unwritable)?;
        out.send(address.packet(sequence, Packet::batch_of_bytes(file)?));
        Ok(())
    }

    fn open(&mut self, packet: &Packet, batch: &RecordBatch, out: &mut Outbox) -> Result<usize> {
        let address = Address::of(packet);
        match self.groups.iter().position(|group| group.address == address) {
            Some(index) if self.groups[index].schema == *batch.schema_ref() => return Ok(index),
            Some(index) => self.send(index, out)?,
            None if self.groups.len() == MOST_OPEN_GROUPS => self.send(0, out)?,
            None => {}
        }
        let writer = RowGroupWriter::new(batch, Purpose::Output).map_err(unwritable)?;
        self.groups.push(Group { address, sequence: packet.sequence, schema: batch.schema(), writer });
        Ok(self.groups.len() - 1)
    }
}

impl Encode for ParquetEncoder {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let batch = self.conformer.conform(&packet)?;
        let index = self.open(&packet, &batch, out)?;
        self.groups[index].writer.write(&batch).map_err(unwritable)?;
        if self.groups[index].writer.rows() >= GROUP_ROWS {
            return self.send(index, out);
        }
        // While a row group is put together it is there twice, and the one before may not be written yet.
        let limit = (self.share.bytes() / 3).clamp(LEAST_GROUP_BYTES, MOST_GROUP_BYTES);
        let sizes = || self.groups.iter().map(|group| group.writer.bytes());
        match sizes().enumerate().max_by_key(|(_, bytes)| *bytes) {
            Some((largest, _)) if sizes().sum::<usize>() >= limit => self.send(largest, out),
            _ => Ok(()),
        }
    }

    fn flush(&mut self, out: &mut Outbox) -> Result<()> {
        (0..self.groups.len()).try_for_each(|_| self.send(0, out))
    }
}

pub(super) fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::Data(format!("the results can't be written as Parquet: {cause}"))
}
