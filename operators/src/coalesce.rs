//! Joins the small batches that a filter leaves, since each one that goes to another thread has to wake it.

use arrow::compute::concat_batches;
use millrun_engine::{Operator, Outbox, Packet, Result, batch_bytes};

use crate::BATCH_ROWS;

/// A batch of this size, or with half of the usual rows, is worth its way.
const ENOUGH_BYTES: usize = 128 << 10;

/// Joins neighbouring packets of one sequence number. It is not for streams, whose rows must not wait.
#[derive(Default)]
pub struct Coalescer {
    held: Vec<Packet>,
    rows: usize,
    bytes: usize,
}

impl Operator for Coalescer {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let (rows, bytes) = (packet.batch.num_rows(), batch_bytes(&packet.batch));
        let is_enough = |rows, bytes| rows >= BATCH_ROWS / 2 || bytes >= ENOUGH_BYTES;
        let differs = |held: &Packet| {
            (held.sequence, held.part, held.batch.schema_ref())
                != (packet.sequence, packet.part, packet.batch.schema_ref())
        };
        if is_enough(rows, bytes) || self.held.first().is_some_and(differs) {
            self.end(out)?;
        }
        self.held.push(packet);
        (self.rows, self.bytes) = (self.rows + rows, self.bytes + bytes);
        if is_enough(self.rows, self.bytes) { self.end(out) } else { Ok(()) }
    }

    fn passed(&mut self, sequence: u64, out: &mut Outbox) -> Result<()> {
        self.end(out).map(|()| out.pass(sequence))
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        match &std::mem::take(self).held[..] {
            [] => {}
            [only] => out.send(only.clone()),
            all @ [first, ..] => {
                out.send(first.with(concat_batches(first.batch.schema_ref(), all.iter().map(|packet| &packet.batch))?));
            }
        }
        Ok(())
    }
}
