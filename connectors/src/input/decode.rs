//! The second actor of each lane, which turns what the source read into rows of the table.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::ArrayRef;
use millrun_engine::{Error, Operator, Origin, Outbox, Packet, Result};

use super::assemble::Assembly;
use super::lines::Utf8;
use super::plan::Plan;

/// What decodes the packets of one input.
pub(super) enum Decoding {
    Lines { assembly: Assembly, words_only: bool },
    Columns(Assembly),
}

pub(super) struct Decode {
    plan: Arc<Plan>,
    /// The latest inputs, since the packets of several may alternate.
    recent: VecDeque<(usize, Decoding)>,
}

impl Decode {
    pub fn new(plan: &Arc<Plan>) -> Decode {
        Decode { plan: plan.clone(), recent: VecDeque::new() }
    }

    fn decoding(&mut self, input: usize) -> Result<&mut Decoding> {
        if let Some(index) = self.recent.iter().position(|(known, _)| *known == input) {
            return Ok(&mut self.recent[index].1);
        }
        self.recent.truncate(self.plan.context.lanes());
        self.recent.push_front((input, self.plan.decoding(input)?));
        Ok(&mut self.recent[0].1)
    }
}

pub(super) fn origin_of(packet: &Packet) -> Result<&Origin> {
    packet.origin.as_ref().ok_or_else(|| Error::Data("a chunk has no origin".into()))
}

impl Operator for Decode {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let origin = origin_of(&packet)?;
        match self.decoding(origin.input)? {
            Decoding::Columns(assembly) => {
                out.send(packet.with(assembly.assemble(
                    packet.batch.columns(),
                    packet.batch.num_rows(),
                    &origin.name,
                )?));
                Ok(())
            }
            Decoding::Lines { assembly, words_only } => {
                let take = |text: Utf8, origin: Origin| {
                    let lines: ArrayRef = Arc::new(if *words_only { text.whole() } else { text.lines() });
                    // A line is its own record too.
                    let batch = assembly.assemble(&[lines.clone(), lines.clone()], lines.len(), &origin.name)?;
                    out.send(Packet { origin: Some(origin), ..packet.with(batch) });
                    Ok(())
                };
                let refuse = |_: &[u8], Origin { name, line, .. }: &Origin| {
                    let reason = "the text is not UTF-8; name its encoding with --encoding";
                    Err(Error::Data(format!("{name}, line {line}: {reason}")))
                };
                Utf8::runs(packet.bytes()?, origin.clone(), take, refuse)
            }
        }
    }
}
