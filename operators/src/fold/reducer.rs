//! Folds rows and state to their results, in bounded memory.

use std::sync::Arc;

use arrow::array::RecordBatch;
use millrun_engine::{Context, Counter, Operator, Outbox, Packet, Result, Share, Step, counter};

use super::bypass::Bypass;
use super::overflow::{Overflow, Replay};
use super::{Fold, Table};

/// A table that spills through the sort when it outgrows its share.
pub struct Folder {
    table: Table,
    share: Share,
    context: Context,
    overflow: Option<Overflow>,
    /// Leads straight to the overflow.
    bypass: Bypass,
    /// The spills of all lanes that it has joined or let pass.
    spills: usize,
}

impl Folder {
    /// Starts from `table`.
    pub fn new(table: Table, share: Share, context: &Context) -> Folder {
        Folder { table, share, context: context.clone(), overflow: None, bypass: Bypass::default(), spills: 0 }
    }

    /// Adds a batch of rows or of state.
    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        if self.bypass.passes(batch.num_rows())
            && let Some(overflow) = &mut self.overflow
        {
            return overflow.add_state(&self.table.state_of_each(batch)?);
        }
        self.table.add(batch)?;
        // A lane that spills takes no rows, and so holds up all others. They had better spill at the same time.
        let is_joining = self.share.spills() > self.spills;
        self.spills = self.share.spills();
        if !self.table.is_full(self.share.bytes() / if is_joining { 3 } else { 1 }) {
            return Ok(());
        }
        self.spills += usize::from(!is_joining);
        self.share.note_spill(self.spills);
        let overflow = match &mut self.overflow {
            Some(overflow) => overflow,
            none => none.insert(Overflow::new(&self.table, &self.share, &self.context)?),
        };
        self.bypass.judge(self.table.count());
        self.bypass.table_emptied();
        overflow.add(self.table.take()?)
    }

    #[cfg(test)]
    pub(super) fn has_spilled(&self) -> bool {
        self.overflow.is_some()
    }

    /// The results of all that was added. The folder is then empty again.
    pub fn finish(&mut self) -> Result<Results> {
        let table = self.table.take()?;
        self.bypass = Bypass::default();
        Ok(Results(match self.overflow.take() {
            None => Source::Table(Box::new(table), 0),
            Some(overflow) => Source::Spilled(Box::new(overflow.replay(table)?)),
        }))
    }
}

/// The results of a [`Folder`], a batch at a time.
pub struct Results(Source);

enum Source {
    Table(Box<Table>, usize),
    Spilled(Box<Replay>),
}

impl Results {
    /// The next batch.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        match &mut self.0 {
            Source::Table(table, next) => table.slice(next).map(|groups| table.finish(&groups)).transpose(),
            Source::Spilled(replay) => replay.next_batch(),
        }
    }
}

/// Gives the result of each of its lane's keys when the input ends.
pub struct Reducer {
    folder: Folder,
    results: Option<Results>,
    owes_a_row: bool,
    groups: Counter,
}

impl Reducer {
    /// An empty reducer.
    pub fn new(fold: &Arc<Fold>, share: Share, context: &Context) -> Result<Reducer> {
        let folder = Folder::new(Table::new(fold)?, share, context);
        Ok(Reducer { folder, results: None, owes_a_row: false, groups: Counter::default() })
    }

    /// Makes it the job's reduce, on this `lane`: it counts its groups, and follows SQL in that a fold without a key
    /// has one group, even for no rows.
    pub fn of_job(self, lane: usize) -> Reducer {
        let owes_a_row = self.folder.table.fold().keys == 0 && lane == 0;
        Reducer { owes_a_row, groups: self.folder.context.counter(counter::REDUCE_GROUPS), ..self }
    }
}

impl Operator for Reducer {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        self.folder.add(&packet.batch)
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        if self.owes_a_row {
            let empty = self.folder.table.fresh()?.export(&[0])?;
            self.folder.add(&empty)?;
        }
        self.results = Some(self.folder.finish()?);
        Ok(())
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let Some(batch) = self.results.as_mut().map(Results::next_batch).transpose()?.flatten() else {
            self.results = None;
            return Ok(Step::Done);
        };
        self.groups.add(batch.num_rows());
        out.send(Packet::new(batch));
        Ok(Step::More)
    }
}
