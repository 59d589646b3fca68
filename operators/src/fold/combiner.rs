//! Folds a lane's rows before they are shuffled.

use std::sync::Arc;

use millrun_engine::{Context, Counter, Operator, Outbox, Packet, Result, Share, Step, counter};

use super::bypass::Bypass;
use super::{Fold, Table};

/// A larger table would cost more in cache misses than it saves in the shuffle.
const MAX_BYTES: usize = 256 << 20;
/// From this many groups or distinct values on, the combiner checks that they repeat.
const TRIAL_ENTRIES: usize = 200_000;

/// Gives state for the rows that it takes. When keys hardly repeat, it steps aside and gives the rows.
pub struct Combiner {
    table: Table,
    share: Share,
    bypass: Bypass,
    /// The next group to give, while the table is being emptied.
    flushing: Option<usize>,
    input_rows: Counter,
    output_rows: Counter,
}

impl Combiner {
    /// An empty combiner.
    pub fn new(fold: &Arc<Fold>, share: Share, context: &Context) -> Result<Combiner> {
        Ok(Combiner {
            table: Table::new(fold)?,
            share,
            bypass: Bypass::default(),
            flushing: None,
            input_rows: context.counter(counter::COMBINE_INPUT),
            output_rows: context.counter(counter::COMBINE_OUTPUT),
        })
    }
}

impl Operator for Combiner {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let rows = packet.batch.num_rows();
        self.input_rows.add(rows);
        if self.bypass.passes(rows) {
            self.output_rows.add(rows);
            out.send(packet);
            return Ok(());
        }
        self.table.add(&packet.batch)?;
        let is_full = self.table.is_full(self.share.bytes().min(MAX_BYTES));
        if is_full {
            self.bypass.judge(self.table.entries().max(self.table.kept_values()));
        } else if self.table.entries() >= TRIAL_ENTRIES {
            self.bypass.judge(self.table.entries());
        }
        if is_full || self.bypass.is_open() { self.end(out) } else { Ok(()) }
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let Some(next) = &mut self.flushing else { return Ok(Step::Done) };
        let Some(groups) = self.table.slice(next) else {
            (self.table, self.flushing) = (self.table.fresh()?, None);
            self.bypass.table_emptied();
            return Ok(Step::Done);
        };
        self.output_rows.add(groups.len());
        out.send(Packet::new(self.table.export(&groups)?));
        Ok(Step::More)
    }

    fn watermark(&mut self, _: i64, out: &mut Outbox) -> Result<()> {
        self.end(out)
    }

    fn barrier(&mut self, _: u64, out: &mut Outbox) -> Result<()> {
        self.end(out)
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        self.flushing = (self.table.count() > 0).then_some(0);
        Ok(())
    }
}
