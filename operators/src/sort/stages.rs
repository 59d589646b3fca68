//! The operators of a sort.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::{RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field};
use millrun_engine::{Context, Counter, Error, Operator, Outbox, Packet, Result, Share, Step};
use parking_lot::Mutex;

use super::merge::{Cursor, KeyRange, Merged, Run, Slicer};
use super::{SortPlan, Sorter};
use crate::batch::append_column;

/// Numbers rows in their input's order. As the last key, that number makes a sort stable.
#[derive(Clone, Debug, Default)]
pub struct Positions {
    sequence: u64,
    next_row: u64,
    /// The sequence numbers that a stream's earlier runs used, and those that all runs have so far.
    used: Option<(u64, Arc<AtomicU64>)>,
}

impl Positions {
    /// Positions that go on from those in the state that a stream resumes.
    pub fn resumed(context: &Context) -> Result<Positions> {
        let Some(checkpoints) = context.checkpoints() else { return Ok(Positions::default()) };
        let name = checkpoints.new_name("row-order");
        let before = checkpoints.saved(&name).get("used")?.unwrap_or(0);
        let used = Arc::new(AtomicU64::new(before));
        let positions = Positions { used: Some((before, used.clone())), ..Positions::default() };
        checkpoints.enlist(&name, move |snapshot| snapshot.set("used", used.load(Relaxed)));
        Ok(positions)
    }

    /// The column that [`Positions::append`] adds.
    pub fn field() -> Field {
        Field::new("\0position", DataType::UInt64, false)
    }

    /// The rows of `packet`, with their positions as a last column.
    pub fn append(&mut self, packet: &Packet) -> Result<RecordBatch> {
        if packet.sequence != self.sequence {
            (self.sequence, self.next_row) = (packet.sequence, 0);
        }
        let mut sequence = self.sequence;
        if let Some((before, used)) = self.used.as_ref().filter(|_| sequence != Packet::LAST) {
            sequence += before;
            used.fetch_max(sequence + 1, Relaxed);
        }
        let start = sequence.wrapping_shl(32).wrapping_add(self.next_row);
        self.next_row += packet.batch.num_rows() as u64;
        let positions = (0..packet.batch.num_rows() as u64).map(|row| start.wrapping_add(row));
        append_column(&packet.batch, Self::field(), Arc::new(UInt64Array::from_iter_values(positions)))
    }
}

/// Where the lanes of a sort hand their runs to the merge. The links between them carry only the end.
pub struct Exchange {
    plan: SortPlan,
    share: Share,
    rows: Counter,
    state: Mutex<Runs>,
}

#[derive(Default)]
struct Runs {
    by_part: BTreeMap<usize, Vec<Run>>,
    merging: Option<(usize, Slicer)>,
    next_sequence: u64,
    /// How many lanes have made runs.
    lanes: usize,
    /// The parts to reduce, if others reduce the rest.
    own_parts: Option<Range<usize>>,
}

impl Exchange {
    /// An exchange for a sort in which each lane may use `share`, first to sort and then to merge.
    pub fn new(plan: SortPlan, share: Share) -> Arc<Exchange> {
        Arc::new(Exchange { plan, share, rows: Counter::default(), state: Mutex::default() })
    }

    /// The number of rows in all runs, which is final once merging has begun.
    pub fn rows(&self) -> Counter {
        self.rows.clone()
    }

    /// Leaves all but these `parts` to others.
    pub fn keep_to(&self, parts: Range<usize>) {
        self.state.lock().own_parts = Some(parts);
    }

    /// The next range of any part, with its sequence number and its part.
    fn next_range(&self, large: bool) -> Result<Option<(u64, usize, KeyRange)>> {
        let state = &mut *self.state.lock();
        loop {
            if let Some((part, slicer)) = &mut state.merging
                && let Some(range) = slicer.next()?
            {
                state.next_sequence += 1;
                return Ok(Some((state.next_sequence - 1, *part, range)));
            }
            state.merging = None;
            let Some((part, runs)) = state.by_part.pop_first() else { return Ok(None) };
            state.merging = Some((part, self.plan.slicer(runs, &self.share, large)?));
        }
    }

    /// The next part, empty or not, with its sequence number.
    fn next_part(&self) -> Result<Option<(u64, usize, Cursor)>> {
        let mut state = self.state.lock();
        let (sequence, mut parts) = (state.next_sequence, state.own_parts.clone().unwrap_or(0..self.plan.parts));
        // Lanes that get no part lend their core and their share.
        let threads = state.lanes / parts.len().max(1);
        let Some(part) = parts.nth(sequence as usize) else { return Ok(None) };
        state.next_sequence += 1;
        let runs = state.by_part.remove(&part).unwrap_or_default();
        drop(state);
        let cursor = Cursor::new(self.plan.slicer(runs, &self.share, false)?, self.plan.shown);
        Ok(Some((sequence, part, cursor.on_threads(threads))))
    }
}

/// Sorts one lane's rows into runs.
pub struct MakeRuns {
    sorter: Sorter,
    exchange: Arc<Exchange>,
    sorters_per_merge: usize,
}

impl MakeRuns {
    /// `by_part` says that [`ReduceParts`] follows, so that a single lane will merge the runs of all.
    pub fn new(exchange: &Arc<Exchange>, context: &Context, by_part: bool) -> Result<MakeRuns> {
        let sorter = Sorter::new(exchange.plan.clone(), exchange.share.clone(), context)?;
        let sorters_per_merge = if by_part { context.lanes().min(exchange.plan.parts) } else { 1 };
        Ok(MakeRuns { sorter, exchange: exchange.clone(), sorters_per_merge })
    }
}

impl Operator for MakeRuns {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        self.sorter.push(packet.batch)
    }

    fn passed(&mut self, _: u64, _: &mut Outbox) -> Result<()> {
        Ok(())
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        for (part, runs) in self.sorter.take_runs(self.sorters_per_merge)? {
            self.exchange.rows.add(runs.iter().map(|run| run.rows).sum());
            self.exchange.state.lock().by_part.entry(part).or_default().extend(runs);
        }
        self.exchange.state.lock().lanes += 1;
        Ok(())
    }
}

fn no_rows_expected() -> Result<()> {
    Err(Error::Usage("a merge takes its rows from an exchange, not from a link".into()))
}

/// Merges ranges of keys, and numbers them so that an ordered link puts them in order.
pub struct MergeRanges {
    exchange: Arc<Exchange>,
    large: bool,
    ended: bool,
    range: Option<(u64, usize, Merged)>,
}

impl MergeRanges {
    /// With `large`, each range is as large as memory allows, to make a good Parquet row group.
    pub fn new(exchange: &Arc<Exchange>, large: bool) -> MergeRanges {
        MergeRanges { exchange: exchange.clone(), large, ended: false, range: None }
    }
}

impl Operator for MergeRanges {
    fn push(&mut self, _: Packet, _: &mut Outbox) -> Result<()> {
        no_rows_expected()
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        self.ended = true;
        Ok(())
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        if self.ended && self.range.is_none() {
            let Some((sequence, part, range)) = self.exchange.next_range(self.large)? else { return Ok(Step::Done) };
            self.range = Some((sequence, part, range.sort(self.exchange.plan.shown)?));
        }
        let Some((sequence, part, merged)) = &mut self.range else { return Ok(Step::Done) };
        match merged.next()? {
            Some(batch) => out.send(Packet { sequence: *sequence, part: *part, ..Packet::new(batch) }),
            None => {
                out.pass(*sequence);
                self.range = None;
            }
        }
        Ok(Step::More)
    }
}

/// Consumes the sorted rows of a part in one call, and so needs a thread of its own.
pub trait PartReducer: Send {
    /// Reads `rows`, and gives its output to `send`, which waits for room.
    fn reduce(&mut self, part: usize, rows: Cursor, send: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()>;
}

fn reduce_part(
    reducer: &mut impl PartReducer,
    part: usize,
    rows: Cursor,
    sequence: u64,
    out: &mut Outbox,
) -> Result<()> {
    reducer.reduce(part, rows, &mut |batch| {
        out.send(Packet { sequence, part, ..Packet::new(batch) });
        out.wait_for_room()
    })?;
    out.pass(sequence);
    Ok(())
}

/// Gives whole parts to a reducer, each numbered by its part.
pub struct ReduceParts<R> {
    exchange: Arc<Exchange>,
    reducer: R,
    ended: bool,
}

impl<R> ReduceParts<R> {
    /// One of the actors that share the parts of `exchange`.
    pub fn new(exchange: &Arc<Exchange>, reducer: R) -> Self {
        ReduceParts { exchange: exchange.clone(), reducer, ended: false }
    }
}

impl<R: PartReducer> Operator for ReduceParts<R> {
    fn push(&mut self, _: Packet, _: &mut Outbox) -> Result<()> {
        no_rows_expected()
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        self.ended = true;
        Ok(())
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let next = if self.ended { self.exchange.next_part()? } else { None };
        let Some((sequence, part, rows)) = next else { return Ok(Step::Done) };
        reduce_part(&mut self.reducer, part, rows, sequence, out)?;
        Ok(Step::More)
    }
}

/// The sort of a stream, as a single actor: at each watermark, it reduces the rows that came since the last one.
pub struct SortEach<R> {
    sorter: Sorter,
    reducer: R,
    next_sequence: u64,
}

impl<R: PartReducer> SortEach<R> {
    /// Gives what `sorter` has sorted to `reducer`.
    pub fn new(sorter: Sorter, reducer: R) -> Self {
        SortEach { sorter, reducer, next_sequence: 0 }
    }
}

impl<R: PartReducer> Operator for SortEach<R> {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        self.sorter.push(packet.batch)
    }

    fn passed(&mut self, _: u64, _: &mut Outbox) -> Result<()> {
        Ok(())
    }

    fn watermark(&mut self, _: i64, out: &mut Outbox) -> Result<()> {
        self.end(out)
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        for (part, rows) in self.sorter.take_cursors()? {
            reduce_part(&mut self.reducer, part, rows, self.next_sequence, out)?;
            self.next_sequence += 1;
        }
        Ok(())
    }
}
