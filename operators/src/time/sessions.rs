//! The reducer of session windows.
//!
//! Sessions that outgrow memory go to a log, which is a sort by the hash of the key. A stream's later rows follow them
//! there, each with the watermark that it saw. A firing then replays the log through an index, a few keys at a time,
//! which gives the results that memory would have, and logs the sessions that are still open.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringViewArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use millrun_engine::{Context, Counter, Operator, Outbox, Packet, Result, Saved, Share, Snapshot, Step, counter};

use super::archive::{Keyed, files_of_blocks};
use super::session_index::{Pieces, SessionIndex};
use super::{Journal, Stopwatch, WindowState, integers, with_states};
use crate::batch::{append_column, conform, data_bytes, make_batch};
use crate::fold::{Fold, Table};
use crate::keys::{canonical, hash_rows};
use crate::sort::{ASCENDING, Cursor, SortPlan, Sorter};
use crate::spill::{Block, Spiller};

/// A smaller index is not worth rebuilding for the slots that it has lost.
const MIN_REBUILT_BYTES: usize = 1 << 20;
/// A log's rows have these columns before the state: hash, order, start, end, the watermark seen, and the text.
const LOG_COLUMNS: usize = 6;
/// A log returns to memory when it is this many times smaller than the index may be.
const RETURN_FACTOR: usize = 16;

/// Folds each key's rows into sessions, and gives a session's result once the watermark has passed its end.
///
/// After the columns of the fold, rows have their time and, on a stream, the
/// [`session_fields`](super::Timekeeper::session_fields). A stream's rows must come in order.
pub struct SessionReducer {
    gap: i64,
    /// `None` for a bounded input, which has no late rows and no `window_state`.
    journal: Option<Arc<dyn Journal>>,
    index: SessionIndex,
    log: Option<Log>,
    /// The watermark that the last row saw.
    seen: i64,
    firing: Option<Firing>,
    share: Share,
    stopwatch: Stopwatch,
    context: Context,
    groups: Counter,
}

struct Firing {
    watermark: i64,
    state: WindowState,
    /// The log that is being replayed, and the last hash that was read from it.
    replay: Option<(Cursor, u64)>,
}

struct Log {
    sorter: Option<Sorter>,
    seed: u64,
    rows: i64,
    bytes: usize,
    earliest_end: i64,
}

impl SessionReducer {
    /// The reducer of a stream whose late rows go to `journal`, or of a bounded input.
    pub fn new(
        fold: &Arc<Fold>,
        gap: i64,
        journal: Option<Arc<dyn Journal>>,
        share: Share,
        stopwatch: Stopwatch,
        context: &Context,
    ) -> Result<SessionReducer> {
        Ok(SessionReducer {
            gap,
            journal,
            index: SessionIndex::new(Table::new(fold)?)?,
            log: None,
            seen: i64::MIN,
            firing: None,
            share,
            stopwatch,
            context: context.clone(),
            groups: context.counter(counter::REDUCE_GROUPS),
        })
    }

    /// What the index may use, and the log that is written. While one is replayed, the index is small.
    fn budget(&self) -> usize {
        self.share.bytes() / 2
    }

    fn add(&mut self, pieces: &Pieces) -> Result<()> {
        let late = self.index.add(pieces)?;
        self.journal.as_ref().filter(|_| !late.is_empty()).map_or(Ok(()), |journal| journal.late(&late))
    }

    fn add_within_budget(&mut self, pieces: &Pieces) -> Result<()> {
        self.add(pieces)?;
        // Growing doubles the index.
        if self.index.memory() > self.budget() / 2 { self.drain(Self::write) } else { Ok(()) }
    }

    /// Logs `pieces` of state.
    fn write(&mut self, pieces: &Pieces) -> Result<()> {
        let (rows, budget, keys) = (pieces.batch.num_rows(), self.budget(), self.index.table().fold().keys);
        let log = self.log.get_or_insert_with(|| {
            let seed = foldhash::fast::RandomState::default().hash_one(0);
            Log { sorter: None, seed, rows: 0, bytes: 0, earliest_end: i64::MAX }
        });
        let column = |values: &[i64]| Arc::new(Int64Array::from(values.to_vec())) as ArrayRef;
        // Where no row is late, the order of time serves better than that of arrival: sessions fire as they are read.
        let arrivals = Vec::from_iter(log.rows..log.rows + rows as i64);
        let mut columns: Vec<ArrayRef> = vec![
            Arc::new(UInt64Array::from(hash_rows(&pieces.batch.columns()[..keys], rows, log.seed)?)),
            column(if self.journal.is_some() { &arrivals } else { pieces.starts }),
            column(pieces.starts),
            column(pieces.ends),
            column(pieces.seen),
            Arc::new(pieces.described.clone()),
        ];
        columns.extend_from_slice(pieces.batch.columns());
        let field =
            |(at, column): (usize, &ArrayRef)| Field::new(at.to_string(), DataType::clone(column.data_type()), at > 1);
        let batch =
            make_batch(Arc::new(Schema::new(Vec::from_iter(columns.iter().enumerate().map(field)))), columns, rows)?;
        log.rows += rows as i64;
        log.bytes += data_bytes(&batch);
        log.earliest_end = pieces.ends.iter().copied().fold(log.earliest_end, i64::min);
        let sorter = match &mut log.sorter {
            Some(sorter) => sorter,
            none => {
                let plan = SortPlan::new(batch.schema(), vec![(0, ASCENDING), (1, ASCENDING)]);
                none.insert(Sorter::new(plan, Share::fixed(budget), &self.context)?)
            }
        };
        sorter.push(batch)
    }

    /// Empties the index into `keep`, which is [`SessionReducer::write`] or [`SessionReducer::add`].
    fn drain(&mut self, keep: fn(&mut Self, &Pieces) -> Result<()>) -> Result<()> {
        self.index.take()?.export_all(|state, starts, ends| {
            let (seen, described) = (vec![self.seen; starts.len()], StringViewArray::new_null(starts.len()));
            keep(self, &Pieces { batch: &state, starts: &starts, ends: &ends, seen: &seen, described: &described })
        })
    }

    /// Logs each of these rows as state of its own.
    fn write_rows(&mut self, rows: &Pieces) -> Result<()> {
        let (mut table, each) = (self.index.table().fresh()?, Vec::from_iter(0..rows.batch.num_rows() as u32));
        table.accumulate(rows.batch, &each, each.len())?;
        let keys = rows.batch.columns()[..table.fold().keys].iter().map(canonical).collect::<Result<_>>()?;
        let state = table.export_as(keys, &each)?;
        // The empty index remembers how far the types have widened.
        self.index = SessionIndex::new(table.fresh()?)?;
        self.write(&Pieces { batch: &state, ..*rows })
    }

    /// Gives `keep` the pieces of state that were `logged`.
    fn read(&mut self, logged: &RecordBatch, mut keep: impl FnMut(&mut Self, &Pieces) -> Result<()>) -> Result<()> {
        if logged.num_rows() == 0 {
            return Ok(());
        }
        let state = logged.project(&Vec::from_iter(LOG_COLUMNS..logged.num_columns()))?;
        let batch = &conform(&state, self.index.table().state_schema())?;
        let [starts, ends, seen] = [2, 3, 4].map(|column| integers(logged, column));
        keep(self, &Pieces { batch, starts, ends, seen, described: logged.column(5).as_string_view() })
    }

    fn take_log(&mut self) -> Result<Option<Cursor>> {
        self.log.take().and_then(|log| log.sorter).map(|mut sorter| sorter.take_cursor()).transpose()
    }

    fn fire(&mut self, watermark: i64, state: WindowState) -> Result<()> {
        let mut replay = None;
        if let Some(log) = &self.log {
            if log.earliest_end >= watermark {
                return Ok(());
            }
            self.drain(Self::write)?;
            replay = self.take_log()?.map(|cursor| (cursor, 0));
        }
        self.firing = Some(Firing { watermark, state, replay });
        Ok(())
    }

    /// Gives a batch of the sessions that end before `watermark`, and says whether there was one.
    fn give(&mut self, watermark: i64, state: WindowState, out: &mut Outbox) -> Result<bool> {
        let Some(mut batch) = self.index.fire(watermark)? else { return Ok(false) };
        if self.journal.is_some() {
            batch = with_states(&batch, std::iter::repeat_n(state, batch.num_rows()))?;
        }
        self.groups.add(batch.num_rows());
        out.send(Packet::new(batch));
        Ok(true)
    }

    /// Does one step of a firing, and says whether more are left.
    fn step(&mut self, firing: &mut Firing, out: &mut Outbox) -> Result<bool> {
        let Firing { watermark, state, replay } = firing;
        let Some((cursor, last_hash)) = replay else {
            let gave = self.give(*watermark, *state, out)?;
            if !gave && self.index.is_sparse() && self.index.memory() > MIN_REBUILT_BYTES.min(self.budget() / 4) {
                self.drain(Self::add)?;
            }
            return Ok(gave);
        };
        let mut settle = |this: &mut Self| {
            while this.give(*watermark, *state, out)? {}
            this.drain(Self::write)
        };
        let Some(logged) = cursor.next_batch()? else {
            settle(self)?;
            if self.log.as_ref().is_some_and(|log| log.bytes < self.budget() / RETURN_FACTOR)
                && let Some(mut rest) = self.take_log()?
            {
                while let Some(logged) = rest.next_batch()? {
                    self.read(&logged, Self::add)?;
                }
            }
            return Ok(false);
        };
        let (rows, hashes) = (logged.num_rows(), logged.column(0).as_primitive::<UInt64Type>().values());
        let whole = hashes.partition_point(|hash| *hash != hashes[rows - 1]);
        if std::mem::replace(last_hash, hashes[rows - 1]) != hashes[rows - 1] {
            self.read(&logged.slice(0, whole), Self::add)?;
            settle(self)?;
        }
        self.read(&logged.slice(whole, rows - whole), Self::add)?;
        while self.journal.is_none() && self.give(integers(&logged, 2)[rows - 1], *state, out)? {}
        Ok(true)
    }
}

/// Pieces of sessions as a checkpoint has them.
fn with_times(state: &RecordBatch, starts: Vec<i64>, ends: Vec<i64>) -> Result<RecordBatch> {
    let add = |batch: &RecordBatch, name, times| {
        append_column(batch, Field::new(name, DataType::Int64, false), Arc::new(Int64Array::from(times)))
    };
    add(&add(state, "start", starts)?, "end", ends)
}

impl Operator for SessionReducer {
    fn push(&mut self, Packet { batch, .. }: Packet, _: &mut Outbox) -> Result<()> {
        let (time, rows) = (self.index.table().fold().input.fields().len(), batch.num_rows());
        let starts = integers(&batch, time);
        let ends = &Vec::from_iter(starts.iter().map(|start| start + self.gap));
        let (never, nothing);
        let (seen, described) = if self.journal.is_some() {
            (integers(&batch, time + 1), batch.column(time + 2).as_string_view())
        } else {
            (never, nothing) = (vec![i64::MIN; rows], StringViewArray::new_null(rows));
            (never.as_slice(), &nothing)
        };
        self.seen = seen.last().copied().unwrap_or(self.seen);
        let pieces = Pieces { batch: &batch, starts, ends, seen, described };
        if self.log.is_some() && self.journal.is_some() {
            return self.write_rows(&pieces);
        }
        self.add_within_budget(&pieces)
    }

    fn watermark(&mut self, time: i64, _: &mut Outbox) -> Result<()> {
        self.fire(time, WindowState::Closed)
    }

    // A watermark comes just before each barrier, so all pieces are of open sessions, and none is late.
    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let (mut blocks, mut spiller) = (Vec::new(), Spiller::new(&self.context));
        self.index.export_all(|state, starts, ends| {
            with_times(&state, starts, ends).map(|pieces| blocks.push(Block::kept(&[], pieces)))
        })?;
        if let Some(mut log) = self.take_log()? {
            while let Some(logged) = log.next_batch()? {
                self.read(&logged, |this, pieces| {
                    let saved = with_times(pieces.batch, pieces.starts.to_vec(), pieces.ends.to_vec())?;
                    blocks.push(spiller.write(&[], &saved)?);
                    this.write(pieces)
                })?;
            }
        }
        files_of_blocks(blocks).iter().for_each(|file| snapshot.add("sessions", file));
        Ok(())
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        let (model, further) = (self.index.table().fresh()?, 2);
        let (width, keys) = (model.state_schema().fields().len(), 0..model.fold().keys);
        Keyed { model, keys, further }.load(saved, "sessions", |pieces| {
            let (batch, rows) = (&pieces.project(&Vec::from_iter(0..width))?, pieces.num_rows());
            let (starts, ends) = (integers(&pieces, width), integers(&pieces, width + 1));
            let (seen, described) = (&vec![i64::MIN; rows], &StringViewArray::new_null(rows));
            self.add_within_budget(&Pieces { batch, starts, ends, seen, described })
        })?;
        // Beside a log, a stream's index is empty.
        if self.log.is_some() { self.drain(Self::write) } else { Ok(()) }
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        self.fire(i64::MAX, WindowState::Partial)
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let Some(mut firing) = self.firing.take() else { return Ok(Step::Done) };
        let started = Instant::now();
        self.firing = self.step(&mut firing, out)?.then_some(firing);
        self.stopwatch.step(started, self.firing.is_none());
        Ok(Step::More)
    }
}
