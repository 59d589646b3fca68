//! One firing: folds shelved state into the results of the windows that are due, and of those that have changed.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{BooleanArray, Int64Array, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field};
use millrun_engine::{Context, Outbox, Result, Share};

use super::shelf::Shelved;
use super::{Grid, integers, with_column};
use crate::BATCH_ROWS;
use crate::aggregate::count;
use crate::batch::{append_column, take_rows};
use crate::fold::{Call, Fold, Folder, Results, Table};
use crate::keys::hash_rows;

const SIEVE_BITS_PER_ROW: usize = 64;

/// The windows that a firing is about.
#[derive(Clone)]
pub(super) struct Scope {
    /// `None` for running totals, which are one window, number 0, and have no pane among their keys.
    pub grid: Option<Grid>,
    /// Windows of which only the keys that have new state are given.
    pub revisable: Range<i64>,
    /// Windows of which all keys are given. They follow the revisable ones.
    pub due: Range<i64>,
}

impl Scope {
    fn windows_of(&self, item: &Shelved) -> Range<i64> {
        self.grid.map_or(0..1, |grid| grid.windows(item.panes.clone()))
    }
}

fn overlap(a: &Range<i64>, b: &Range<i64>) -> Range<i64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// A set of (window, key) of a fixed size, which may hold more than was put in.
struct Sieve {
    words: Vec<u64>,
    seed: u64,
}

impl Sieve {
    fn place(&self, window: i64, key: u64) -> (usize, u64) {
        let bit = key.wrapping_add((window as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        ((bit >> 6) as usize & (self.words.len() - 1), 1 << (bit & 63))
    }
}

/// What one step of a firing gave.
pub(super) enum Progress {
    Working,
    /// Results, with a pane of their window in the place of the pane.
    Results(RecordBatch),
    Done,
}

/// The sieve spares the folding of most keys that have not changed. A count of each key's new rows, as one more
/// aggregate, then tells exactly which have, in whatever memory there is.
pub(super) struct Refold {
    scope: Scope,
    keys: usize,
    sieve: Option<Sieve>,
    to_sieve: Vec<Shelved>,
    to_fold: std::vec::IntoIter<Shelved>,
    folder: Folder,
    results: Option<Results>,
}

impl Refold {
    /// The firing of `scope`, if any of `items` has a part in it.
    pub fn new(
        fold: &Arc<Fold>,
        scope: Scope,
        items: &[Shelved],
        budget: usize,
        context: &Context,
    ) -> Result<Option<Refold>> {
        let touches = |item: &Shelved, windows: &Range<i64>| !overlap(&scope.windows_of(item), windows).is_empty();
        let to_sieve =
            Vec::from_iter(items.iter().filter(|item| item.is_new && touches(item, &scope.revisable)).cloned());
        let mut wanted = Vec::from_iter(to_sieve.iter().map(|item| overlap(&scope.windows_of(item), &scope.revisable)));
        wanted.dedup();
        wanted.push(scope.due.clone());
        let to_fold =
            Vec::from_iter(items.iter().filter(|item| wanted.iter().any(|range| touches(item, range))).cloned());
        if to_fold.is_empty() {
            return Ok(None);
        }
        let (mut fold, mut sieve) = (Fold::clone(fold), None);
        if !to_sieve.is_empty() {
            fold.calls.push(Call { function: count(), arguments: Vec::new(), name: "new rows".into() });
            let windows = scope.grid.map_or(1, |grid| grid.windows(0..=0).count());
            let bits =
                to_sieve.iter().map(|item| item.rows).sum::<usize>().saturating_mul(windows * SIEVE_BITS_PER_ROW);
            let words = vec![0; (bits / 64).min(budget / 64).next_power_of_two()];
            sieve = Some(Sieve { words, seed: foldhash::fast::RandomState::default().hash_one(0) });
        }
        let (keys, folder) = (fold.keys, Folder::new(Table::new(&Arc::new(fold))?, Share::fixed(budget), context));
        Ok(Some(Refold { scope, keys, sieve, to_sieve, to_fold: to_fold.into_iter(), folder, results: None }))
    }

    /// The firing of a `table` whose groups are already those of the windows that are due.
    pub fn of_windows(table: Table, scope: Scope, budget: usize, context: &Context) -> Refold {
        let (keys, folder) = (table.fold().keys, Folder::new(table, Share::fixed(budget), context));
        Refold { scope, keys, sieve: None, to_sieve: Vec::new(), to_fold: Default::default(), folder, results: None }
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    pub fn step(&mut self, out: &Outbox) -> Result<Progress> {
        if let Some(item) = self.to_sieve.pop() {
            self.sift(&item.block.load()?)?;
        } else if let Some(item) = self.to_fold.next() {
            self.fold(&item, out)?;
        } else {
            let results = match &mut self.results {
                Some(results) => results,
                none => none.insert(self.folder.finish()?),
            };
            return results
                .next_batch()?
                .map_or(Ok(Progress::Done), |batch| self.changed(batch).map(Progress::Results));
        }
        Ok(Progress::Working)
    }

    fn key_hashes(&self, state: &RecordBatch) -> Result<Vec<u64>> {
        let keys = &state.columns()[usize::from(self.scope.grid.is_some())..self.keys];
        self.sieve.as_ref().map_or(Ok(Vec::new()), |sieve| hash_rows(keys, state.num_rows(), sieve.seed))
    }

    fn sift(&mut self, state: &RecordBatch) -> Result<()> {
        let hashes = self.key_hashes(state)?;
        let Some(sieve) = &mut self.sieve else { return Ok(()) };
        for (windows, hash) in windows_by_row(self.scope.grid, state).zip(hashes) {
            for window in overlap(&windows, &self.scope.revisable) {
                let (word, bit) = sieve.place(window, hash);
                sieve.words[word] |= bit;
            }
        }
        Ok(())
    }

    fn fold(&mut self, item: &Shelved, out: &Outbox) -> Result<()> {
        let mut state = item.block.load()?;
        let hashes = self.key_hashes(&state)?;
        if self.sieve.is_some() {
            let new_rows = Int64Array::from_value(i64::from(item.is_new), state.num_rows());
            state = append_column(&state, Field::new("new rows", DataType::Int64, false), Arc::new(new_rows))?;
        }
        let Scope { grid, revisable, due } = &self.scope;
        let (mut rows, mut panes) = (Vec::new(), Vec::new());
        let mut flush = |rows: &mut Vec<u32>, panes: &mut Vec<i64>| {
            out.check_running()?;
            let is_whole = rows.iter().copied().eq(0..state.num_rows() as u32);
            let (rows, panes) = (std::mem::take(rows), Int64Array::from(std::mem::take(panes)));
            let chosen = if is_whole { state.clone() } else { take_rows(&state, rows)? };
            self.folder.add(&if grid.is_some() { with_column(&chosen, 0, Arc::new(panes))? } else { chosen })
        };
        for (row, windows) in windows_by_row(*grid, &state).enumerate() {
            let mut choose = |window: i64| {
                rows.push(row as u32);
                panes.push(2 * window + 1);
            };
            if let Some(sieve) = &self.sieve {
                let is_sifted = |&window: &i64| {
                    let (word, bit) = sieve.place(window, hashes[row]);
                    sieve.words[word] & bit != 0
                };
                overlap(&windows, revisable).filter(is_sifted).for_each(&mut choose);
            }
            overlap(&windows, due).for_each(choose);
            if rows.len() >= BATCH_ROWS {
                flush(&mut rows, &mut panes)?;
            }
        }
        if rows.is_empty() { Ok(()) } else { flush(&mut rows, &mut panes) }
    }

    /// Drops the results that passed the sieve by chance.
    fn changed(&self, mut results: RecordBatch) -> Result<RecordBatch> {
        if self.sieve.is_none() {
            return Ok(results);
        }
        let last = results.num_columns() - 1;
        let rows = windows_by_row(self.scope.grid, &results).zip(integers(&results, last));
        let is_wanted = rows.map(|(windows, &new_rows)| new_rows > 0 || self.scope.due.contains(&(windows.end - 1)));
        let wanted = BooleanArray::from(Vec::from_iter(is_wanted));
        results.remove_column(last);
        Ok(filter_record_batch(&results, &wanted)?)
    }
}

fn windows_by_row(grid: Option<Grid>, state: &RecordBatch) -> impl Iterator<Item = Range<i64>> {
    let panes = grid.map(|grid| (grid, integers(state, 0)));
    (0..state.num_rows()).map(move |row| panes.map_or(0..1, |(grid, panes)| grid.windows(panes[row]..=panes[row])))
}
