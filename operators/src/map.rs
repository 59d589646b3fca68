//! The map operator.

use arrow::array::RecordBatch;
use millrun_engine::{Context, Counter, Operator, Outbox, Packet, Result, counter};

/// Turns each batch into another, at the same position.
pub struct Map<F> {
    function: F,
    counters: Option<[Counter; 2]>,
}

impl<F: FnMut(&Packet) -> Result<RecordBatch> + Send> Map<F> {
    /// A map that only reshapes rows, and so counts nothing.
    pub fn new(function: F) -> Self {
        Map { function, counters: None }
    }

    /// Counts its rows as the job's map input and output.
    pub fn counted(self, context: &Context) -> Self {
        Map { counters: Some([counter::MAP_INPUT, counter::MAP_OUTPUT].map(|name| context.counter(name))), ..self }
    }
}

impl<F: FnMut(&Packet) -> Result<RecordBatch> + Send> Operator for Map<F> {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let batch = (self.function)(&packet)?;
        if let Some([input, output]) = &self.counters {
            input.add(packet.batch.num_rows());
            output.add(batch.num_rows());
        }
        out.send(Packet { batch, ..packet });
        Ok(())
    }
}
