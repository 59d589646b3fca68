//! A stream's running totals as a table of the top keys, redrawn in place.

use std::cmp::Ordering;
use std::io::Write;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Schema};
use foldhash::HashMap;
use millrun_engine::{Packet, Result, Sink};

use super::cells::Dialect;
use super::lines::cells_of;
use super::single::Device;
use super::table::{Grid, shown};

const MOST_SHOWN: usize = 20;

/// Keys beyond the best this many are forgotten until they change. Counts only grow, so their top is exact; the spare
/// keys stand in when a total such as a mean falls.
const KEPT_KEYS: usize = 2000;

/// The header, its rule, and the line that the cursor rests on.
const OTHER_LINES: usize = 3;

/// Which of a stream's running totals a terminal shows: those whose first total is the largest.
#[derive(Clone, Copy, Debug)]
pub struct TotalsTable {
    /// The number of leading columns that are the key.
    pub keys: usize,
    /// The most keys that are wanted.
    pub limit: usize,
}

pub(super) struct TotalsSink<W> {
    screen: W,
    grid: Grid,
    table: TotalsTable,
    totals: HashMap<Vec<u8>, Total>,
    /// A new key below this would be forgotten at once.
    floor: f64,
    changed: bool,
    lines_drawn: usize,
}

struct Total {
    rank: f64,
    row: Vec<String>,
}

impl Total {
    /// The largest first, and ties by key.
    fn order(&self, other: &Total) -> Ordering {
        other.rank.total_cmp(&self.rank).then_with(|| self.row.cmp(&other.row))
    }
}

impl<W: Write> TotalsSink<W> {
    pub fn new(schema: &Schema, table: TotalsTable, screen: W) -> Self {
        let (grid, totals) = (Grid::new(schema), HashMap::default());
        TotalsSink { screen, grid, table, totals, floor: f64::NEG_INFINITY, changed: false, lines_drawn: 0 }
    }

    fn forget_the_least(&mut self) {
        let mut totals: Vec<_> = self.totals.drain().collect();
        let (_, (_, best_forgotten), _) = totals.select_nth_unstable_by(KEPT_KEYS, |a, b| a.1.order(&b.1));
        self.floor = best_forgotten.rank;
        self.totals.extend(totals.into_iter().take(KEPT_KEYS));
    }

    fn draw(&mut self) -> Result<()> {
        let height = rustix::termios::tcgetwinsize(std::io::stdout()).map_or(0, |size| usize::from(size.ws_row));
        let room = if height > OTHER_LINES { MOST_SHOWN.min(height - OTHER_LINES) } else { MOST_SHOWN };
        let mut top: Vec<&Total> = self.totals.values().collect();
        top.sort_unstable_by(|a, b| a.order(b));
        if top.get(MOST_SHOWN).is_some_and(|next| next.rank < self.floor) {
            self.floor = f64::NEG_INFINITY;
        }
        let mut lines =
            self.grid.draw(top.iter().take(room.min(self.table.limit)).map(|total| total.row.clone()), true);
        lines.truncate(room + OTHER_LINES - 1);
        let up = if self.lines_drawn > 0 { format!("\x1b[{}A", self.lines_drawn) } else { String::new() };
        let body: String = lines.iter().map(|line| format!("\x1b[2K{line}\n")).collect();
        (self.lines_drawn, self.changed) = (lines.len(), false);
        // Wrapping is off meanwhile, or a long line would spoil the count of lines to go up by.
        let frame = format!("\r{up}\x1b[?7l{body}\x1b[?7h\x1b[J");
        self.screen.write_all(frame.as_bytes()).map_err(|cause| Device::Stdout.failed(cause))
    }
}

impl<W: Write + Send> Sink for TotalsSink<W> {
    fn write(&mut self, packet: Packet) -> Result<()> {
        let columns = cells_of(&packet.batch, Dialect::Plain)?;
        // Keys whose totals are not numbers all tie.
        let ranks = packet.batch.columns().get(self.table.keys).and_then(|total| cast(total, &DataType::Float64).ok());
        let ranks = ranks.as_ref().map(|ranks| ranks.as_primitive::<Float64Type>());
        let mut key = Vec::new();
        for row in 0..packet.batch.num_rows() {
            let rank = ranks.filter(|ranks| ranks.is_valid(row)).map(|ranks| ranks.value(row));
            let rank = rank.filter(|rank| !rank.is_nan()).unwrap_or(f64::NEG_INFINITY);
            key.clear();
            columns.iter().take(self.table.keys).for_each(|cells| cells.put_delimited(row, &mut key));
            if rank >= self.floor || self.totals.contains_key(&key) {
                self.totals.insert(key.clone(), Total { rank, row: shown(&columns, row) });
                self.changed = true;
            }
            if self.totals.len() == 2 * KEPT_KEYS {
                self.forget_the_least();
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.changed { self.draw() } else { Ok(()) }
    }

    fn prepare(&mut self) -> Result<()> {
        if self.lines_drawn == 0 { self.draw() } else { self.flush() }
    }
}
