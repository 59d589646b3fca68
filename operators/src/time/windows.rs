//! The reducer of tumbling and sliding windows.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use millrun_engine::{
    Context, Counter, Operator, Outbox, Packet, Result, Saved, Share, Snapshot, StateFile, Step, counter,
};

use super::archive::{Archive, Keyed, files_of_table};
use super::refold::{Progress, Refold, Scope};
use super::shelf::Shelf;
use super::{Grid, Stopwatch, WindowState, integers, with_states};
use crate::batch::copy_rows;
use crate::fold::{Fold, Table};

/// Windows that have fired are seldom read again, so only this much of them stays in memory, whatever the limit.
const FIRED_BYTES: usize = 2 << 20;
/// A pane with this many rows gets a block of its own.
const MIN_BLOCK_ROWS: usize = 512;

/// Folds rows or state whose first key is a pane, and gives the results of each window when the watermark reaches its
/// end. The table holds only what came lately. Older state is on a shelf until its grace ends.
pub struct WindowReducer {
    grid: Grid,
    /// `None` for a bounded input, whose results have no `window_state`.
    grace: Option<i64>,
    table: Table,
    /// The least pane in the table.
    earliest: Option<i64>,
    shelf: Shelf,
    archive: Archive,
    /// The table as the last checkpoint has it, until it changes.
    saved_table: Option<Vec<StateFile>>,
    watermark: i64,
    firing: Option<(Refold, WindowState)>,
    share: Share,
    stopwatch: Stopwatch,
    context: Context,
    groups: Counter,
}

impl WindowReducer {
    /// The reducer of a stream whose windows have this `grace`, or of a bounded input.
    pub fn new(
        fold: &Arc<Fold>,
        grid: Grid,
        grace: Option<i64>,
        share: Share,
        stopwatch: Stopwatch,
        context: &Context,
    ) -> Result<WindowReducer> {
        Ok(WindowReducer {
            grid,
            grace,
            table: Table::new(fold)?,
            earliest: None,
            shelf: Shelf::new(context),
            archive: Archive::default(),
            saved_table: None,
            watermark: i64::MIN,
            firing: None,
            share,
            stopwatch,
            context: context.clone(),
            groups: context.counter(counter::REDUCE_GROUPS),
        })
    }

    /// What the table and the firing may each use, though never at once, beside as much for the shelf.
    fn budget(&self) -> usize {
        self.share.bytes() / 2
    }

    /// Empties the table onto the shelf.
    fn shelve(&mut self, focus: i64) -> Result<()> {
        let (mut table, mut next) = (self.table.take()?, 0);
        while let Some(groups) = table.slice(&mut next) {
            self.shelve_state(&table.export(&groups)?, focus, true)?;
        }
        (self.earliest, self.saved_table) = (None, None);
        Ok(())
    }

    /// A block's panes are the closer together, the nearer they are to `focus`, so that a few wild times don't make
    /// every firing read it.
    fn shelve_state(&mut self, state: &RecordBatch, focus: i64, is_new: bool) -> Result<()> {
        let band = |pane: i64| (pane >= focus, (pane.abs_diff(focus) + 1).ilog2());
        let panes = integers(state, 0);
        let mut order = Vec::from_iter(0..panes.len() as u32);
        order.sort_by_key(|&row| panes[row as usize]);
        let mut pieces: Vec<Vec<u32>> = Vec::new();
        let pane_of = |row: &u32| panes[*row as usize];
        for run in order.chunk_by(|a, b| pane_of(a) == pane_of(b)) {
            let joins = |piece: &Vec<u32>| {
                piece.len().max(run.len()) < MIN_BLOCK_ROWS && band(pane_of(&piece[0])) == band(pane_of(&run[0]))
            };
            match pieces.last_mut().filter(|piece| joins(piece)) {
                Some(piece) => piece.extend(run),
                None => pieces.push(run.to_vec()),
            }
        }
        for rows in pieces {
            let range = pane_of(&rows[0])..=pane_of(&rows[rows.len() - 1]);
            let block = if rows.len() == panes.len() { state.clone() } else { copy_rows(state, rows)? };
            self.shelf.put(block, range, is_new, self.budget())?;
        }
        Ok(())
    }

    fn fire(&mut self, watermark: i64, state: WindowState) -> Result<()> {
        let (started, grid, grace) = (Instant::now(), self.grid, self.grace.unwrap_or(0));
        let expired = |watermark: i64| grid.first(watermark.saturating_sub(grace));
        let due = grid.first(self.watermark)..grid.first(watermark);
        // The one firing of a bounded input need not fold again what is already by window.
        let is_only_firing = self.grace.is_none() && (self.watermark, watermark) == (i64::MIN, i64::MAX);
        let is_folded = is_only_firing && grid.is_tumbling() && self.shelf.items().is_empty();
        if !is_folded && self.earliest.is_some_and(|pane| grid.windows(pane..=pane).start < due.end) {
            self.shelve(2 * due.end)?;
        }
        let scope = Scope { grid: Some(grid), revisable: expired(self.watermark)..due.start, due };
        let firing = match is_folded {
            true => Some(Refold::of_windows(self.table.take()?, scope, self.budget(), &self.context)),
            false => Refold::new(self.table.fold(), scope, self.shelf.items(), self.budget(), &self.context)?,
        };
        self.firing = firing.map(|firing| (firing, state));
        self.watermark = watermark;
        let (expired, open) = (expired(watermark), grid.first(watermark));
        self.shelf.age(|item| grid.windows(item.panes.clone()).end > expired);
        self.shelf.spill(FIRED_BYTES, |item| grid.windows(item.panes.clone()).end <= open)?;
        self.stopwatch.step(started, self.firing.is_none());
        Ok(())
    }
}

impl Operator for WindowReducer {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        self.table.add(&packet.batch)?;
        self.saved_table = None;
        self.earliest = integers(&packet.batch, 0).iter().copied().chain(self.earliest).min();
        if self.table.is_full(self.budget()) {
            let known = (self.watermark > i64::MIN).then(|| 2 * self.grid.first(self.watermark));
            self.shelve(known.or(self.earliest).unwrap_or(0))?;
        }
        Ok(())
    }

    fn watermark(&mut self, time: i64, _: &mut Outbox) -> Result<()> {
        self.fire(time, WindowState::Closed)
    }

    // A watermark comes just before each barrier, so no revision is owed.
    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.archive.save("panes", self.shelf.items().iter(), snapshot);
        let files = self.saved_table.take().map_or_else(|| files_of_table(&mut self.table, |_| true), Ok)?;
        self.saved_table.insert(files).iter().for_each(|file| snapshot.add("panes", file));
        snapshot.set("watermark", self.watermark)
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.watermark = saved.get("watermark")?.unwrap_or(i64::MIN);
        let focus = (self.watermark > i64::MIN).then(|| 2 * self.grid.first(self.watermark));
        let keyed = Keyed { model: self.table.fresh()?, keys: 1..self.table.fold().keys, further: 0 };
        keyed.load(saved, "panes", |state| self.shelve_state(&state, focus.unwrap_or(integers(&state, 0)[0]), false))
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        self.fire(i64::MAX, WindowState::Partial)
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let Some((firing, state)) = &mut self.firing else { return Ok(Step::Done) };
        let started = Instant::now();
        match firing.step(out)? {
            Progress::Working => {}
            Progress::Done => self.firing = None,
            Progress::Results(results) => {
                let mut batch = self.grid.label(&results)?;
                if self.grace.is_some() {
                    let due = &firing.scope().due;
                    let state = |pane: &i64| if due.contains(&(pane >> 1)) { *state } else { WindowState::Revised };
                    batch = with_states(&batch, integers(&results, 0).iter().map(state))?;
                }
                self.groups.add(batch.num_rows());
                out.send(Packet::new(batch));
            }
        }
        self.stopwatch.step(started, self.firing.is_none());
        Ok(Step::More)
    }
}
