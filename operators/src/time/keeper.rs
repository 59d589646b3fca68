//! The one actor that sees all the rows of a stream in order, and makes its watermarks.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{AsArray, BooleanArray, BooleanBufferBuilder, Int64Array, RecordBatch, StringViewBuilder};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field};
use chrono::DateTime;
use millrun_engine::{
    Arrival, Context, Error, Event, Occasion, Operator, Outbox, Packet, Result, Saved, Snapshot, TEXT, printable,
};

use super::inputs::{Input, Inputs};
use super::{Backoff, Grid, Journal, SECOND, integers, with_column};
use crate::batch::append_column;

/// A time further ahead of the clock than this does not move the watermark yet.
const MAX_SKEW: i64 = 60 * SECOND;
/// Watermarks flush the output too, so they come at least this often.
const HEARTBEAT: i64 = SECOND;
/// While rows pour in, revisions are gathered for this long.
const REVISE_EVERY: i64 = SECOND / 10;
/// An input is far ahead when it leads by this many windows.
const LEAD_WINDOWS: i64 = 4;
/// From then on it may give a row for every this many bytes of the job's memory, up to a limit, before it is paused.
const BYTES_PER_ROW_AHEAD: usize = 512;
const MAX_ROWS_AHEAD: usize = 1 << 20;
const FUTURE_ROWS: &str = "future rows";

/// What the reducers of a stream wait for.
#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    /// A period of the clock.
    Every(i64),
    /// The ends of windows, which can be revised for `grace` after that.
    #[allow(missing_docs)]
    Windows { grid: Grid, grace: i64 },
    /// The ends of sessions that have this gap.
    Sessions(i64),
}

/// How the watermark follows event time.
#[derive(Clone, Copy, Debug)]
pub struct Disorder {
    /// How far it stays behind.
    pub delay: i64,
    /// The silence after which it goes on by the clock.
    pub idle: Option<i64>,
}

/// Passes a stream's packets on, numbered anew, with watermarks between them.
///
/// In event time, the last two columns are whether the row passed the filter, and its time. A row that is too late is set
/// aside and its flag cleared. Whether a row is too late for a session is only known at its reducer, so sessions get
/// two more columns: [`Timekeeper::session_fields`].
pub struct Timekeeper {
    trigger: Trigger,
    /// `None` for arrival time.
    disorder: Option<Disorder>,
    inputs: Inputs,
    journal: Arc<dyn Journal>,
    backoff: Backoff,
    context: Context,
    sequence: u64,
    /// The last watermark that was sent, and when, by the job's clock and by the machine's.
    sent: i64,
    sent_at: Option<i64>,
    sent_instant: Instant,
    owes_revisions: bool,
    any_paused: bool,
}

impl Timekeeper {
    /// Keeps event time, or, without a `disorder`, goes by each packet's arrival and leaves its rows as they are.
    pub fn new(
        trigger: Trigger,
        disorder: Option<Disorder>,
        journal: Arc<dyn Journal>,
        backoff: Backoff,
        context: &Context,
    ) -> Timekeeper {
        Timekeeper {
            trigger,
            disorder,
            inputs: Inputs::new(disorder.unwrap_or(Disorder { delay: 0, idle: None })),
            journal,
            backoff,
            context: context.clone(),
            sequence: 0,
            sent: i64::MIN,
            sent_at: None,
            sent_instant: Instant::now(),
            owes_revisions: false,
            any_paused: false,
        }
    }

    /// The names of the [`Timekeeper::session_fields`].
    pub const SESSION_COLUMNS: [&str; 2] = ["\0seen", "\0described"];

    /// The watermark that the row saw, and its [`Journal::describe`] if that may be too late.
    pub fn session_fields() -> [Field; 2] {
        let [seen, described] = Self::SESSION_COLUMNS;
        [Field::new(seen, DataType::Int64, false), Field::new(described, TEXT, true)]
    }

    fn send(&mut self, packet: &Packet, batch: RecordBatch, out: &mut Outbox) {
        if batch.num_rows() > 0 {
            out.send(Packet { sequence: self.sequence, ..packet.with(batch) });
            out.pass(self.sequence);
            self.sequence += 1;
        }
    }

    fn send_watermark(&mut self, time: i64, now: i64, out: &mut Outbox) {
        out.watermark(time);
        (self.sent, self.sent_at, self.sent_instant, self.owes_revisions) = (time, Some(now), Instant::now(), false);
    }

    fn lead(&self) -> i64 {
        let length = match self.trigger {
            Trigger::Windows { grid, .. } => grid.size(),
            Trigger::Every(length) | Trigger::Sessions(length) => length,
        };
        length.max(SECOND).saturating_mul(LEAD_WINDOWS)
    }

    fn take_events(&mut self, packet: &Packet, now: i64, out: &mut Outbox) -> Result<()> {
        let origin = packet.origin.as_ref().ok_or_else(|| Error::Data("a stream's rows have no origin".into()))?;
        self.inputs.stop_remembering();
        let mut walk = Walk {
            input: self.inputs.take(origin),
            delay: self.disorder.map_or(0, |disorder| disorder.delay),
            floor: self.inputs.watermark,
            ceiling: self.inputs.limit().unwrap_or(i64::MAX),
            believable: now.saturating_add(MAX_SKEW),
            future: (0, 0),
        };
        if packet.batch.num_rows() > 0 {
            match self.trigger {
                Trigger::Windows { grid, grace } => self.take_for_windows(packet, &mut walk, grid, grace, now, out)?,
                Trigger::Sessions(gap) => {
                    let seen = flags_and_times(&packet.batch).1.iter().map(|&time| walk.step(time)).collect();
                    let batch = self.for_sessions(packet, seen, gap)?;
                    self.send(packet, batch, out);
                }
                Trigger::Every(_) => self.send(packet, packet.batch.clone(), out),
            }
        }
        self.report_future(&mut walk);
        self.inputs.watermark = walk.watermark();
        self.inputs.put_back(origin.input, walk.input, packet.batch.num_rows(), self.lead(), now);
        Ok(())
    }

    fn take_for_windows(
        &mut self,
        packet: &Packet,
        walk: &mut Walk,
        grid: Grid,
        grace: i64,
        now: i64,
        out: &mut Outbox,
    ) -> Result<()> {
        let (kept, times) = flags_and_times(&packet.batch);
        let (mut late, mut unsent, mut row) = (Vec::new(), 0, 0);
        let mut plain = walk.plain_times(&grid);
        loop {
            row += walk.skim(&times[row..], &plain);
            let Some(&time) = times.get(row) else { break };
            let watermark = walk.step(time);
            if time >= plain.start {
                plain = walk.plain_times(&grid);
            } else if kept.value(row) {
                let (first, last) = (grid.first(time), grid.last(time));
                // Which of this row's windows have fired, and which have left their grace.
                let standing = |at: i64| [at, at.saturating_sub(grace)].map(|at| grid.first(at).clamp(first, last + 1));
                let [fired, expired] = standing(watermark);
                if expired > last {
                    late.push(row);
                } else if [fired, expired] != standing(self.sent) {
                    self.send_rows(packet, unsent..row, &mut late, out)?;
                    self.send_watermark(watermark, now, out);
                    unsent = row;
                }
                self.owes_revisions |= expired < fired;
            }
            row += 1;
        }
        self.send_rows(packet, unsent..times.len(), &mut late, out)
    }

    /// Sends these `rows` of `packet`, but sets the `late` ones aside.
    fn send_rows(
        &mut self,
        packet: &Packet,
        rows: Range<usize>,
        late: &mut Vec<usize>,
        out: &mut Outbox,
    ) -> Result<()> {
        let mut batch = packet.batch.slice(rows.start, rows.len());
        if !late.is_empty() {
            let described = self.journal.describe(packet, late)?;
            self.journal.late(&Vec::from_iter(described.iter().map(String::as_str)))?;
            let mut kept = BooleanBufferBuilder::new(rows.len());
            kept.append_buffer(flags_and_times(&batch).0);
            late.drain(..).for_each(|row| kept.set_bit(row - rows.start, false));
            batch = with_column(&batch, batch.num_columns() - 2, Arc::new(BooleanArray::from(kept.finish())))?;
        }
        self.send(packet, batch, out);
        Ok(())
    }

    fn for_sessions(&self, packet: &Packet, seen: Vec<i64>, gap: i64) -> Result<RecordBatch> {
        let (kept, times) = flags_and_times(&packet.batch);
        let doubtful = Vec::from_iter((0..times.len()).filter(|&row| times[row] + gap < seen[row] && kept.value(row)));
        let mut described = StringViewBuilder::with_capacity(times.len());
        let mut filled = 0;
        if !doubtful.is_empty() {
            for (&row, text) in doubtful.iter().zip(self.journal.describe(packet, &doubtful)?) {
                (filled..row).for_each(|_| described.append_null());
                described.append_value(text);
                filled = row + 1;
            }
            (filled..times.len()).for_each(|_| described.append_null());
        }
        let described =
            if filled == 0 { arrow::array::new_null_array(&TEXT, times.len()) } else { Arc::new(described.finish()) };
        let [seen_field, described_field] = Self::session_fields();
        let batch = append_column(&packet.batch, seen_field, Arc::new(Int64Array::from(seen)))?;
        append_column(&batch, described_field, described)
    }

    fn report_future(&self, walk: &mut Walk) {
        let (rows, example) = walk.future;
        if rows == 0 {
            return;
        }
        self.context.counter(FUTURE_ROWS).add(rows);
        if !std::mem::replace(&mut walk.input.was_reported, true) {
            let time = DateTime::from_timestamp_micros(example).unwrap_or_default();
            self.journal.warn(&format!(
                "{}: the time {time:?} is in the future; such rows wait in their windows and do not move the watermark",
                printable(&walk.input.name)
            ));
        }
    }

    fn send_watermark_if_due(&mut self, Arrival { event, time: now }: Arrival, out: &mut Outbox) {
        let (watermark, last) = (self.inputs.watermark, *self.sent_at.get_or_insert(now));
        // A clock that was set back must not hold the output until it has caught up.
        let waited = if now < last { i64::MAX } else { now - last };
        let (must, may) = match self.trigger {
            Trigger::Every(period) => (false, waited >= period),
            Trigger::Windows { grid, .. } => (
                grid.first(watermark) > grid.first(self.sent),
                waited >= HEARTBEAT || self.owes_revisions && (event != Event::Rows || waited >= REVISE_EVERY),
            ),
            Trigger::Sessions(_) => (false, waited >= HEARTBEAT || watermark > self.sent),
        };
        if must || may && self.backoff.allows(self.sent_instant) {
            self.send_watermark(watermark, now, out);
            if let Trigger::Every(period) = self.trigger
                && waited / 2 < period
            {
                self.sent_at = Some(last + period);
            }
        }
    }

    fn set_pace(&mut self, event: Event) {
        let rows = (self.context.memory() / BYTES_PER_ROW_AHEAD).min(MAX_ROWS_AHEAD);
        let ahead = self.inputs.far_ahead(self.lead(), rows);
        if std::mem::replace(&mut self.any_paused, !ahead.is_empty()) || self.any_paused {
            self.context.pace().pause(ahead);
        }
        if event == Event::Tick {
            let watermark = self.inputs.watermark;
            let next = match self.trigger {
                Trigger::Windows { grid, .. } => grid.end(grid.first(watermark)),
                Trigger::Every(length) | Trigger::Sessions(length) => watermark.saturating_add(length),
            };
            self.context.pace().set_holder(self.inputs.holder(next));
            if self.context.gauges().is_watched() {
                self.context.gauges().set_watermarks(self.inputs.shown());
            }
        }
    }
}

fn flags_and_times(batch: &RecordBatch) -> (&BooleanBuffer, &[i64]) {
    (batch.column(batch.num_columns() - 2).as_boolean().values(), integers(batch, batch.num_columns() - 1))
}

impl Operator for Timekeeper {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let arrival =
            packet.arrival.unwrap_or_else(|| Arrival { event: Event::Rows, time: self.context.clock().now() });
        if self.disorder.is_none() {
            self.inputs.watermark = self.inputs.watermark.max(arrival.time);
            self.send(&packet, packet.batch.clone(), out);
        } else {
            match arrival.event {
                // What a mapper gives at its end is of no input.
                Event::Rows if packet.origin.is_none() && packet.batch.num_rows() == 0 => {}
                Event::Rows => self.take_events(&packet, arrival.time, out)?,
                // An input that a stop cuts short has not said all that it had.
                Event::Closed if self.context.is_stopping() => {}
                _ => self.inputs.note(arrival, packet.origin.as_ref()),
            }
            self.set_pace(arrival.event);
        }
        self.send_watermark_if_due(arrival, out);
        Ok(())
    }

    fn passed(&mut self, _: u64, _: &mut Outbox) -> Result<()> {
        Ok(())
    }

    // The reducers then owe nothing, and so have less to save. Running totals keep to their period, until the last.
    fn barrier(&mut self, _: u64, out: &mut Outbox) -> Result<()> {
        let is_last = self.context.checkpoints().is_some_and(|checkpoints| checkpoints.occasion() != Occasion::Due);
        if is_last || !matches!(self.trigger, Trigger::Every(_)) {
            self.send_watermark(self.inputs.watermark, self.context.clock().now(), out);
        }
        Ok(())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.inputs.save(snapshot)
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.inputs.restore(saved, self.context.clock().now())?;
        self.sent = self.inputs.watermark;
        Ok(())
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        out.watermark(if self.context.is_stopping() { self.inputs.watermark } else { i64::MAX });
        Ok(())
    }
}

/// Follows the watermark through the rows of one packet.
struct Walk {
    input: Input,
    delay: i64,
    /// The watermark before the packet, and as far as the other inputs let it go.
    floor: i64,
    ceiling: i64,
    believable: i64,
    /// How many times were beyond that, and one of them.
    future: (usize, i64),
}

impl Walk {
    fn watermark(&self) -> i64 {
        self.input.latest.saturating_sub(self.delay).min(self.ceiling).max(self.floor)
    }

    /// Takes the time of one row, and gives the watermark that the row saw.
    #[inline]
    fn step(&mut self, time: i64) -> i64 {
        let seen = self.watermark();
        if time <= self.believable {
            self.input.latest = self.input.latest.max(time);
        } else {
            self.input.defer(time);
            self.future = (self.future.0 + 1, time);
        }
        seen
    }

    /// The times that are in no window that has fired, and that fire none.
    fn plain_times(&self, grid: &Grid) -> Range<i64> {
        let open = grid.first(self.watermark());
        let firing = if self.ceiling >= grid.end(open) { grid.end(open) + self.delay } else { i64::MAX };
        grid.end(open - 1)..firing.min(self.believable)
    }

    /// Takes the leading `times` that are `plain`, and counts them.
    fn skim(&mut self, times: &[i64], plain: &Range<i64>) -> usize {
        let mut latest = self.input.latest;
        let count =
            times.iter().take_while(|time| plain.contains(time)).inspect(|&&time| latest = latest.max(time)).count();
        self.input.latest = latest;
        count
    }
}
