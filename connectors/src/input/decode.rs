//! The second actor of each lane, which turns what the source read into rows of the table.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::ArrayRef;
use millrun_engine::{Counter, Error, Operator, Origin, Outbox, Packet, Result, counter};

use super::assemble::Assembly;
use super::lines::Utf8;
use super::plan::Plan;
use crate::records::{Decoder, Rejects};

const NOT_UTF8: &str = "the text is not UTF-8, or not in the encoding that --encoding names";

/// What decodes the packets of one input.
pub(super) enum Decoding {
    Lines(Assembly),
    Records(Box<Decoder>),
    Columns(Assembly),
}

pub(super) struct Decode {
    plan: Arc<Plan>,
    /// The latest inputs, since the packets of several may alternate.
    recent: VecDeque<(usize, Decoding)>,
    rows: Counter,
}

impl Decode {
    pub fn new(plan: &Arc<Plan>) -> Decode {
        Decode { plan: plan.clone(), recent: VecDeque::new(), rows: plan.reads.context.counter(counter::INPUT_ROWS) }
    }

    /// The place in `recent` of what decodes `input`.
    fn recall(&mut self, input: usize) -> Result<usize> {
        if let Some(index) = self.recent.iter().position(|(known, _)| *known == input) {
            return Ok(index);
        }
        self.recent.truncate(self.plan.reads.context.lanes());
        self.recent.push_front((input, self.plan.decoding(input)?));
        Ok(0)
    }
}

/// Gives `take` each run of valid lines in a chunk of plain text, and sets the other lines aside.
pub(crate) fn decode_lines(
    packet: &Packet,
    words_only: bool,
    rejects: &Rejects,
    mut take: impl FnMut(ArrayRef, Origin) -> Result<()>,
) -> Result<()> {
    let take = |text: Utf8, origin| take(Arc::new(if words_only { text.whole() } else { text.lines() }), origin);
    let refuse = |line: &[u8], origin: &Origin| rejects.reject(origin, origin.line, line, NOT_UTF8);
    Utf8::runs(packet.bytes()?, origin_of(packet)?.clone(), take, refuse)
}

pub(crate) fn origin_of(packet: &Packet) -> Result<&Origin> {
    packet.origin.as_ref().ok_or_else(|| Error::Data("a chunk has no origin".into()))
}

impl Operator for Decode {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let origin = origin_of(&packet)?;
        let (index, Plan { reads, rejects, .. }) = (self.recall(origin.input)?, &*self.plan);
        let batch = match &mut self.recent[index].1 {
            Decoding::Columns(assembly) => {
                assembly.assemble(packet.batch.columns(), packet.batch.num_rows(), origin)?
            }
            Decoding::Records(decoder) => {
                let batch = decoder.decode(packet.bytes()?, origin, rejects)?;
                self.rows.add(batch.num_rows());
                batch
            }
            Decoding::Lines(assembly) => {
                return decode_lines(&packet, reads.demand.words_only, rejects, |lines, origin| {
                    let batch = assembly.assemble(&[lines.clone(), lines.clone()], lines.len(), &origin)?;
                    out.send(Packet { origin: Some(origin), ..packet.with(batch) });
                    Ok(())
                });
            }
        };
        if batch.num_rows() > 0 {
            out.send(packet.with(batch));
        }
        Ok(())
    }
}
