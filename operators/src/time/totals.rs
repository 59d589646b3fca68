//! The reducer of running totals.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field};
use millrun_engine::{
    Context, Counter, Operator, Outbox, Packet, Result, Saved, Share, Snapshot, StateFile, Step, counter,
};

use super::Stopwatch;
use super::archive::{Archive, Keyed, files_of_blocks, files_of_table};
use super::refold::{Progress, Refold, Scope};
use super::shelf::Shelf;
use crate::BATCH_ROWS;
use crate::batch::{append_column, append_field, conform};
use crate::fold::{Fold, Table};
use crate::keys::hash_rows;
use crate::sort::{ASCENDING, SortPlan, Sorter};

/// Gives, at each watermark, the totals of the keys that have changed since the last.
///
/// Once the totals outgrow memory, they live on a shelf, which each watermark reads through.
pub struct TotalsReducer {
    table: Table,
    is_changed: Vec<bool>,
    changed: Vec<u32>,
    shelf: Shelf,
    archive: Archive,
    /// The files of the table in the last checkpoint, if no key of it was changed then or has been since.
    saved_table: Option<Vec<StateFile>>,
    /// The rows that the shelf had when each key was last on it about once.
    compact_rows: usize,
    firing: Option<Firing>,
    /// Without a key there is one total, even for no rows. It belongs to the first lane.
    owes_a_row: bool,
    share: Share,
    stopwatch: Stopwatch,
    context: Context,
    groups: Counter,
}

enum Firing {
    Table,
    Shelf(Box<Refold>),
}

impl TotalsReducer {
    /// The reducer of the lane that `stopwatch` is for.
    pub fn new(fold: &Arc<Fold>, share: Share, stopwatch: Stopwatch, context: &Context) -> Result<TotalsReducer> {
        Ok(TotalsReducer {
            table: Table::new(fold)?,
            is_changed: Vec::new(),
            changed: Vec::new(),
            shelf: Shelf::new(context),
            archive: Archive::default(),
            saved_table: None,
            compact_rows: 0,
            firing: None,
            owes_a_row: fold.keys == 0 && stopwatch.lane == 0,
            share,
            stopwatch,
            context: context.clone(),
            groups: context.counter(counter::REDUCE_GROUPS),
        })
    }

    fn table_budget(&self) -> usize {
        self.share.bytes() / 4 * 3
    }

    fn shelf_budget(&self) -> usize {
        self.share.bytes() / 4
    }

    fn shelve(&mut self) -> Result<()> {
        let (mut table, mut next) = (self.table.take()?, 0);
        while let Some(groups) = table.slice(&mut next) {
            let (new, old): (Vec<u32>, Vec<u32>) = groups.iter().partition(|&&group| self.is_changed[group as usize]);
            for (groups, is_new) in [(old, false), (new, true)].into_iter().filter(|(groups, _)| !groups.is_empty()) {
                self.shelf.put(table.export(&groups)?, 0..=0, is_new, self.shelf_budget())?;
            }
        }
        (self.is_changed, self.changed, self.saved_table) = (Vec::new(), Vec::new(), None);
        Ok(())
    }

    /// Adds rows or state, whose keys are to be given at the next watermark if they are `new`.
    fn add(&mut self, batch: &RecordBatch, new: bool) -> Result<()> {
        self.owes_a_row &= batch.num_rows() == 0;
        self.saved_table = None;
        for &group in self.table.add(batch)? {
            if group as usize >= self.is_changed.len() {
                self.is_changed.resize(group as usize + BATCH_ROWS, false);
            }
            if new && !std::mem::replace(&mut self.is_changed[group as usize], true) {
                self.changed.push(group);
            }
        }
        if self.table.is_full(self.table_budget()) { self.shelve() } else { Ok(()) }
    }

    fn shelved_rows(&self) -> usize {
        self.shelf.items().iter().map(|item| item.rows).sum()
    }

    /// Merges the pieces of each key, which every period adds to, by sorting them on its hash.
    fn compact(&mut self) -> Result<()> {
        let (schema, keys) = (self.table.state_schema().clone(), self.table.fold().keys);
        let (hash, seed) =
            (Field::new("hash", DataType::UInt64, false), foldhash::fast::RandomState::default().hash_one(0));
        let plan = SortPlan::new(append_field(&schema, hash.clone()), vec![(schema.fields().len(), ASCENDING)]);
        let mut sorter = Sorter::new(plan, Share::fixed(self.table_budget()), &self.context)?;
        for item in std::mem::replace(&mut self.shelf, Shelf::new(&self.context)).items() {
            let state = conform(&item.block.load()?, &schema)?;
            let hashes = UInt64Array::from(hash_rows(&state.columns()[..keys], state.num_rows(), seed)?);
            sorter.push(append_column(&state, hash.clone(), Arc::new(hashes))?)?;
        }
        let mut sorted = sorter.take_cursor()?;
        while let Some(pieces) = sorted.next_batch()? {
            let mut table = self.table.fresh()?;
            table.add(&conform(&pieces, &schema)?)?;
            self.shelf.put(
                table.export(&Vec::from_iter(0..table.count() as u32))?,
                0..=0,
                false,
                self.shelf_budget(),
            )?;
        }
        (self.compact_rows, self.archive) = (self.shelved_rows(), Archive::default());
        Ok(())
    }

    fn fire(&mut self) -> Result<()> {
        if self.shelf.items().is_empty() {
            self.firing = (!self.changed.is_empty()).then_some(Firing::Table);
            return Ok(());
        }
        self.shelve()?;
        let scope = Scope { grid: None, revisable: 0..1, due: 1..1 };
        let firing = Refold::new(self.table.fold(), scope, self.shelf.items(), self.table_budget(), &self.context)?;
        self.firing = firing.map(|firing| Firing::Shelf(Box::new(firing)));
        self.shelf.age(|_| true);
        Ok(())
    }
}

impl Operator for TotalsReducer {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        let started = Instant::now();
        // Here, and not after a firing, so that a job that has ended is spared it.
        if self.changed.is_empty() && !self.shelf.items().iter().any(|item| item.is_new) {
            if self.compact_rows == 0 {
                self.compact_rows = self.shelved_rows();
            } else if self.shelved_rows() / 2 > self.compact_rows {
                self.compact()?;
                self.stopwatch.step(started, false);
            }
        }
        self.add(&packet.batch, true)
    }

    fn watermark(&mut self, _: i64, _: &mut Outbox) -> Result<()> {
        self.fire()
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let (items, is_changed) = (self.shelf.items(), |group: u32| self.is_changed[group as usize]);
        self.archive.save("totals", items.iter().filter(|item| !item.is_new), snapshot);
        let unchanged = self.saved_table.take();
        let unchanged = unchanged.map_or_else(|| files_of_table(&mut self.table, |group| !is_changed(group)), Ok)?;
        unchanged.iter().for_each(|file| snapshot.add("totals", file));
        let mut changed =
            files_of_blocks(items.iter().filter(|item| item.is_new).map(|item| (*item.block).clone()).collect());
        if self.changed.is_empty() {
            self.saved_table = Some(unchanged);
        } else {
            changed.extend(files_of_table(&mut self.table, is_changed)?);
        }
        changed.iter().for_each(|file| snapshot.add("changed", file));
        Ok(())
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        let keyed = Keyed { model: self.table.fresh()?, keys: 0..self.table.fold().keys, further: 0 };
        keyed.load(saved, "totals", |state| self.add(&state, false))?;
        keyed.load(saved, "changed", |state| self.add(&state, true))
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        if self.owes_a_row {
            let empty = self.table.fresh()?.export(&[0])?;
            self.push(Packet::new(empty), out)?;
        }
        self.fire()
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let started = Instant::now();
        let progress = match &mut self.firing {
            None => return Ok(Step::Done),
            Some(Firing::Shelf(firing)) => firing.step(out)?,
            Some(Firing::Table) if self.changed.is_empty() => Progress::Done,
            Some(Firing::Table) => {
                let rows = self.table.slice(&mut 0).map_or(1, |groups| groups.len());
                let groups = self.changed.split_off(self.changed.len().saturating_sub(rows));
                groups.iter().for_each(|&group| self.is_changed[group as usize] = false);
                Progress::Results(self.table.finish(&groups)?)
            }
        };
        match progress {
            Progress::Working => {}
            Progress::Done => self.firing = None,
            Progress::Results(batch) => {
                self.groups.add(batch.num_rows());
                out.send(Packet::new(batch));
            }
        }
        self.stopwatch.step(started, self.firing.is_none());
        Ok(Step::More)
    }
}
