//! Event time, watermarks, windows and running totals. All times are microseconds since 1970.
//!
//! The rows of a stream pass one [`Timekeeper`], in order, which judges each against the watermark. Reducers then fire
//! when a watermark reaches them: [`WindowReducer`], [`SessionReducer`] or [`TotalsReducer`]. A [`Presenter`] orders
//! what they gave and picks what is shown. A file takes the same reducers and no timekeeper, so they fire at its end.

mod archive;
mod collect;
mod grid;
mod inputs;
mod keeper;
mod present;
mod refold;
mod scale;
mod session_index;
mod sessions;
mod shelf;
#[cfg(test)]
mod tests;
mod totals;
mod windows;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type, Schema, SchemaRef, TimeUnit};
use millrun_engine::{Packet, Result, TEXT};

pub use self::collect::{collect, explode};
pub use self::grid::Grid;
pub use self::keeper::{Disorder, Timekeeper, Trigger};
pub use self::present::{Presentation, Presenter};
pub use self::scale::{NO_TIME, TimeScale};
pub use self::sessions::SessionReducer;
pub use self::totals::TotalsReducer;
pub use self::windows::WindowReducer;
use crate::batch::{append_column, append_field, make_batch};
pub use chrono_tz::Tz;

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;

/// Where the time operators put what they can't use.
pub trait Journal: Send + Sync {
    /// For each of these `rows` of `packet`, a text that holds all that [`Journal::late`] needs to know of it.
    fn describe(&self, packet: &Packet, rows: &[usize]) -> Result<Vec<String>>;

    /// Sets aside rows that no window takes.
    fn late(&self, described: &[&str]) -> Result<()>;

    /// Tells the user of something that does not stop the job.
    fn warn(&self, message: &str);
}

/// Lets reducers whose firing is slow, as when they have spilled, space out the watermarks that can wait.
#[derive(Clone, Debug)]
pub struct Backoff(Arc<[AtomicU64]>);

impl Backoff {
    /// A firing that is quicker than this holds nothing back.
    const NEGLIGIBLE: Duration = Duration::from_millis(20);
    /// Watermarks come this many firings apart, which leaves most of the time for the input.
    const FACTOR: u32 = 4;

    /// For the reducers of this many lanes.
    pub fn new(lanes: usize) -> Backoff {
        Backoff((0..lanes).map(|_| AtomicU64::new(0)).collect())
    }

    /// One for as many lanes that no timekeeper listens to.
    pub fn unheard(&self) -> Backoff {
        Backoff::new(self.0.len())
    }

    /// What the reducer of one `lane` reports through.
    pub fn stopwatch(&self, lane: usize) -> Stopwatch {
        Stopwatch { backoff: self.clone(), lane, spent: Duration::ZERO }
    }

    fn allows(&self, last: Instant) -> bool {
        let slowest = Duration::from_micros(self.0.iter().map(|cost| cost.load(Relaxed)).max().unwrap_or(0));
        slowest < Self::NEGLIGIBLE || last.elapsed() >= slowest * Self::FACTOR
    }
}

/// Times the firings of one reducer for a [`Backoff`].
#[derive(Debug)]
pub struct Stopwatch {
    backoff: Backoff,
    lane: usize,
    spent: Duration,
}

impl Stopwatch {
    /// Counts one step of a firing.
    fn step(&mut self, started: Instant, is_last: bool) {
        self.spent += started.elapsed();
        if is_last {
            self.backoff.0[self.lane].store(std::mem::take(&mut self.spent).as_micros() as u64, Relaxed);
        }
    }
}

/// What a windowed result of a stream is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowState {
    /// The watermark has reached the window's end.
    Closed,
    /// A late row has changed it since, and this replaces the earlier result.
    Revised,
    /// The job was stopped before it closed.
    Partial,
}

impl WindowState {
    /// How the [`WINDOW_STATE`] column spells it.
    pub fn name(self) -> &'static str {
        match self {
            WindowState::Closed => "closed",
            WindowState::Revised => "revised",
            WindowState::Partial => "partial",
        }
    }

    /// The state that is spelled `name`.
    pub fn named(name: &str) -> Option<WindowState> {
        [WindowState::Closed, WindowState::Revised, WindowState::Partial].into_iter().find(|state| state.name() == name)
    }
}

/// The names of the first two columns of windowed results.
pub const WINDOW_BOUNDS: [&str; 2] = ["window_start", "window_end"];

/// The name of the last column of a stream's windowed results.
pub const WINDOW_STATE: &str = "window_state";

fn state_field() -> Field {
    Field::new(WINDOW_STATE, TEXT, false)
}

fn with_states(results: &RecordBatch, states: impl Iterator<Item = WindowState>) -> Result<RecordBatch> {
    let names = states.map(WindowState::name);
    append_column(results, state_field(), Arc::new(StringViewArray::from_iter_values(names)))
}

/// The schema of windowed results, given the `fields` of their keys and aggregates.
pub fn windowed_schema(fields: &[FieldRef], stream: bool) -> SchemaRef {
    let bound =
        |name| Arc::new(Field::new(name, DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())), false));
    let bounds = WINDOW_BOUNDS.map(bound);
    let schema = Schema::new(bounds.into_iter().chain(fields.iter().cloned()).collect::<Vec<_>>());
    if stream { append_field(&schema, state_field()) } else { Arc::new(schema) }
}

/// The bounds of each row's window, and then the columns of `results` from `first` on.
fn with_bounds(results: &RecordBatch, first: usize, bounds: (Vec<i64>, Vec<i64>)) -> Result<RecordBatch> {
    let times = |times: Vec<i64>| Arc::new(TimestampMicrosecondArray::from(times).with_timezone("UTC")) as ArrayRef;
    let columns = [times(bounds.0), times(bounds.1)].into_iter().chain(results.columns()[first..].iter().cloned());
    make_batch(windowed_schema(&results.schema_ref().fields()[first..], false), columns.collect(), results.num_rows())
}

fn integers(batch: &RecordBatch, column: usize) -> &[i64] {
    batch.column(column).as_primitive::<Int64Type>().values()
}

fn with_column(batch: &RecordBatch, index: usize, column: ArrayRef) -> Result<RecordBatch> {
    let mut columns = batch.columns().to_vec();
    columns[index] = column;
    make_batch(batch.schema(), columns, batch.num_rows())
}
