//! A chunk split into rows and fields: what every format's splitter makes, and the typed loops read.

use millrun_engine::{Demand, Rest, same_name};

use super::names::{Names, fold};

/// A range of a chunk's bytes. As a field it includes any quotes, and an empty one is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Cell {
    pub start: u32,
    pub end: u32,
}

impl Cell {
    #[inline(always)]
    pub fn new(start: usize, end: usize) -> Cell {
        Cell { start: start as u32, end: end as u32 }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.end.wrapping_sub(self.start) as usize
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    #[inline(always)]
    pub fn of(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.start as usize..self.end as usize]
    }

    /// The start and the end of each of `cells`.
    pub fn spans(cells: &[Cell]) -> &[[u32; 2]] {
        // SAFETY: a cell is laid out as these two numbers.
        unsafe { std::slice::from_raw_parts(cells.as_ptr().cast(), cells.len()) }
    }
}

/// The `N` bytes from `at`, with zeros for those past the end.
#[inline(always)]
pub(super) fn window<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    #[cold]
    fn padded<const N: usize>(rest: &[u8]) -> [u8; N] {
        std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0))
    }
    match bytes.get(at..at + N).and_then(|bytes| bytes.first_chunk()) {
        Some(window) => *window,
        None => padded(bytes.get(at..).unwrap_or_default()),
    }
}

/// The eight bytes from `at`, the first in the lowest bits.
#[inline(always)]
pub(super) fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(window(bytes, at))
}

/// A bad row.
#[derive(Debug)]
pub(super) struct Fault {
    pub record: Cell,
    pub reason: String,
}

/// The columns whose fields a splitter is to find.
#[derive(Clone, Debug)]
pub(super) struct Wanted {
    pub all: bool,
    named: Vec<String>,
}

impl Wanted {
    pub fn new(demand: &Demand) -> Wanted {
        Wanted { all: demand.rest != Rest::Dropped, named: demand.columns.iter().map(|(name, _)| fold(name)).collect() }
    }

    pub fn names(&self, column: &str) -> bool {
        self.named.iter().any(|name| same_name(name, column))
    }

    pub fn includes(&self, column: &str) -> bool {
        self.all || self.names(column)
    }

    /// Whether it names a field nested in the one at `path`.
    pub fn looks_into(&self, path: &str) -> bool {
        let path = fold(path);
        self.named.iter().any(|name| name.strip_prefix(&path).is_some_and(|rest| rest.starts_with('.')))
    }
}

/// The rows of one chunk. Its buffers serve chunk after chunk.
#[derive(Debug)]
pub(super) struct Table {
    pub wanted: Wanted,
    /// The columns known so far. A splitter adds those that it meets.
    pub names: Names,
    /// Each well-formed row, without its line end.
    pub records: Vec<Cell>,
    /// The fields of the wanted slots. Where a column is shorter than `records`, the rest is null.
    pub columns: Vec<Vec<Cell>>,
    /// The malformed rows.
    pub faults: Vec<Fault>,
    /// Whether a quoted field may be anything but its text between two quotes.
    pub escapes: bool,
}

impl Table {
    pub fn new(names: Names, wanted: Wanted) -> Table {
        Table { wanted, names, records: Vec::new(), columns: Vec::new(), faults: Vec::new(), escapes: false }
    }

    pub fn clear(&mut self) {
        self.records.clear();
        self.faults.clear();
        self.columns.iter_mut().for_each(Vec::clear);
        self.escapes = false;
        self.fit_columns();
    }

    /// Gives every name a column.
    pub fn fit_columns(&mut self) {
        self.columns.resize_with(self.names.len(), Vec::new);
    }

    /// Adds a header's names, and returns the position and slot of each wanted one.
    pub fn add_header(&mut self, header: &[String]) -> Vec<(usize, usize)> {
        let slots = header.iter().map(|name| self.names.find_or_add(name, true));
        slots.enumerate().filter(|&(position, _)| self.wanted.includes(&header[position])).collect()
    }
}
