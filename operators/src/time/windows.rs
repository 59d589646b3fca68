//! The reducer of tumbling and sliding windows.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use millrun_engine::{Context, Counter, Operator, Outbox, Packet, Result, Share, Step, counter};

use super::refold::{Progress, Refold, Scope};
use super::shelf::Shelf;
use super::{Grid, Stopwatch, WindowState, integers, with_states};
use crate::batch::{make_batch, take_rows, unpin};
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

    /// Empties the table onto the shelf. A block's panes are the closer together, the nearer they are to `focus`, so
    /// that a few wild times don't make every firing read it.
    fn shelve(&mut self, focus: i64) -> Result<()> {
        let band = |pane: i64| (pane >= focus, (pane.abs_diff(focus) + 1).ilog2());
        let (mut table, mut next) = (self.table.take()?, 0);
        while let Some(groups) = table.slice(&mut next) {
            let state = table.export(&groups)?;
            let panes = integers(&state, 0);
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
                let block = if rows.len() == panes.len() { state.clone() } else { copy_rows(&state, rows)? };
                self.shelf.put(block, range, true, self.budget())?;
            }
        }
        self.earliest = None;
        Ok(())
    }

    fn fire(&mut self, watermark: i64, state: WindowState) -> Result<()> {
        let (started, grid, grace) = (Instant::now(), self.grid, self.grace.unwrap_or(0));
        let expired = |watermark: i64| grid.first(watermark.saturating_sub(grace));
        let due = grid.first(self.watermark)..grid.first(watermark);
        if self.earliest.is_some_and(|pane| grid.windows(pane..=pane).start < due.end) {
            self.shelve(2 * due.end)?;
        }
        let scope = Scope { grid: Some(grid), revisable: expired(self.watermark)..due.start, due };
        let firing = Refold::new(self.table.fold(), scope, self.shelf.items(), self.budget(), &self.context)?;
        self.firing = firing.map(|firing| (firing, state));
        self.watermark = watermark;
        let (expired, open) = (expired(watermark), grid.first(watermark));
        self.shelf.age(|item| grid.windows(item.panes.clone()).end > expired);
        self.shelf.spill(FIRED_BYTES, |item| grid.windows(item.panes.clone()).end <= open)?;
        self.stopwatch.step(started, self.firing.is_none());
        Ok(())
    }
}

fn copy_rows(batch: &RecordBatch, rows: Vec<u32>) -> Result<RecordBatch> {
    let taken = take_rows(batch, rows)?;
    make_batch(taken.schema(), taken.columns().iter().cloned().map(unpin).collect::<Result<_>>()?, taken.num_rows())
}

impl Operator for WindowReducer {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        self.table.add(&packet.batch)?;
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
