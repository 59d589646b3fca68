//! CSV and TSV.

mod dialect;
mod headless;
mod index;
mod sniff;

use std::sync::Arc;

pub(super) use dialect::unquote;
pub(crate) use sniff::has_totals_label;
pub(super) use sniff::sniff;

use super::seen::Facts;
use super::table::{Cell, Fault, Table, word};
use super::value::excerpt;
use dialect::{Dialect, Flaw};
use index::Index;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What the first rows of a file show of all its rows.
#[derive(Clone, Debug)]
pub(super) struct Sheet {
    pub dialect: Dialect,
    pub columns: Vec<String>,
    /// The error to give, if the header looks like a row of data and the job names none of its columns.
    pub doubt: Option<String>,
    /// What the other columns suggest of any column's decimal mark.
    pub habit: Facts,
    /// Whether every field is in quotes, so that `""` is the only way to write null.
    quotes_all: bool,
    /// The header, if a row just like it is the header of another file that was joined on, and not data.
    header: Option<Vec<u8>>,
    /// A last row that sums up the others.
    totals: Option<Vec<u8>>,
}

/// What to make of a line.
enum Verdict {
    Row,
    /// A row with `""` in every field, which is how a row of nulls is told from a blank one.
    Nulls,
    Skip,
    Bad(String),
}

#[derive(Debug)]
pub(super) struct Splitter {
    sheet: Arc<Sheet>,
    /// The position and slot of each wanted column.
    wanted: Vec<(usize, usize)>,
    index: Index,
    /// The number in the index of each row's first field.
    firsts: Vec<u32>,
    /// The rows that are [`Verdict::Nulls`].
    null_rows: Vec<usize>,
    /// The first bytes that call for a closer look at a line.
    suspects: Box<[bool; 256]>,
    /// Likewise, the mask and value of the first eight bytes of the header.
    header: (u64, u64),
}

impl Splitter {
    pub fn new(sheet: Arc<Sheet>, table: &mut Table) -> Splitter {
        let mut suspects = Box::new([false; 256]);
        let totals = sheet.totals.iter().filter_map(|totals| totals.first().copied());
        for byte in [sheet.dialect.delimiter, b' ', b'\t', BYTE_ORDER_MARK[0]].into_iter().chain(totals) {
            suspects[usize::from(byte)] = true;
        }
        let header = sheet
            .header
            .as_ref()
            .map_or((0, 1), |header| (word(&[0xff; 8][..header.len().min(8)], 0), word(header, 0)));
        let wanted = table.add_header(&sheet.columns);
        Splitter { sheet, wanted, index: Index::default(), firsts: Vec::new(), null_rows: Vec::new(), suspects, header }
    }

    pub fn split(&mut self, bytes: &[u8], table: &mut Table) {
        self.index.build(bytes, self.sheet.dialect);
        table.escapes = self.index.escapes;
        let (starts, width) = (self.index.starts(), self.sheet.columns.len());
        let regular = self.take_regular_rows(bytes, &mut table.records);
        if !regular {
            (self.firsts, self.null_rows) = self.judge_rows(bytes, table);
        }
        for &(position, slot) in &self.wanted {
            let (cells, ends) = (&mut table.columns[slot], starts.get(1..).unwrap_or_default());
            if regular {
                let rows = starts.chunks_exact(width).zip(ends.chunks_exact(width));
                cells.extend(rows.map(move |(starts, ends)| Cell { start: starts[position], end: ends[position] - 1 }));
            } else {
                let fields = self.firsts.iter().map(|&first| first as usize + position);
                cells.extend(fields.map(|field| Cell { start: starts[field], end: ends[field] - 1 }));
            }
            if position + 1 == width && self.index.returns {
                // The CR of a CRLF is no part of the last field.
                cells.iter_mut().zip(&table.records).for_each(|(cell, record)| cell.end = cell.end.min(record.end));
            }
            if self.sheet.dialect.padded || self.sheet.quotes_all {
                cells.iter_mut().for_each(|cell| *cell = self.sheet.tidy(bytes, *cell));
            }
            if !regular {
                self.null_rows.iter().for_each(|&row| cells[row] = Cell::default());
            }
        }
    }

    /// Whether a line that starts with these bytes may be blank, nulls, a header or totals.
    #[inline(always)]
    fn is_suspect(&self, start: u64) -> bool {
        self.suspects[usize::from(start as u8)]
            | (start & self.header.0 == self.header.1)
            | (start as u16 == u16::from_le_bytes(*b"\"\""))
    }

    /// Fills `records` if every line is a row with just the right number of fields, as in most chunks.
    #[inline(never)]
    fn take_regular_rows(&self, bytes: &[u8], records: &mut Vec<Cell>) -> bool {
        let (starts, width, delimiter) = (self.index.starts(), self.sheet.columns.len(), self.sheet.dialect.delimiter);
        if starts.len() - 1 != self.index.lines * width || !self.index.flaws.is_empty() || width == 0 {
            return false;
        }
        records.resize(self.index.lines, Cell::default());
        let (mut start, returns) = (0, self.index.returns);
        for (row, (record, ends)) in records.iter_mut().zip(starts[1..].chunks_exact(width)).enumerate() {
            let next = ends[width - 1];
            let is_row = || matches!(self.judge(bytes, row * width, (row + 1) * width, false), Verdict::Row);
            let is_suspect = self.is_suspect(word(bytes, start as usize));
            if bytes.get(next as usize - 1) == Some(&delimiter) || (is_suspect && !is_row()) {
                records.clear();
                return false;
            }
            (*record, start) = (if returns { line(bytes, start, next) } else { Cell { start, end: next - 1 } }, next);
        }
        true
    }

    /// Fills the table's records and faults, and returns the first field of each record, and the rows of nulls.
    fn judge_rows(&self, bytes: &[u8], table: &mut Table) -> (Vec<u32>, Vec<usize>) {
        let (starts, delimiter) = (self.index.starts(), self.sheet.dialect.delimiter);
        let (mut firsts, mut null_rows, mut first) = (Vec::with_capacity(self.index.lines), Vec::new(), 0);
        for next in (1..starts.len()).filter(|&next| bytes.get(starts[next] as usize - 1) != Some(&delimiter)) {
            let record = line(bytes, starts[first], starts[next]);
            let is_usual = next - first == self.sheet.columns.len()
                && self.index.flaws.is_empty()
                && !self.is_suspect(word(bytes, record.start as usize));
            match if is_usual { Verdict::Row } else { self.judge(bytes, first, next, table.wanted.all) } {
                verdict @ (Verdict::Row | Verdict::Nulls) => {
                    null_rows.extend(matches!(verdict, Verdict::Nulls).then_some(firsts.len()));
                    table.records.push(record);
                    firsts.push(first as u32);
                }
                Verdict::Skip => {}
                Verdict::Bad(reason) => table.faults.push(Fault { record, reason }),
            }
            first = next;
        }
        (firsts, null_rows)
    }

    /// Judges the line that has the fields from `first` up to `next`. A row of totals is harmless if it is `copied`.
    #[inline(never)]
    fn judge(&self, bytes: &[u8], first: usize, next: usize, copied: bool) -> Verdict {
        let (sheet, starts, flaws) = (&*self.sheet, self.index.starts(), &self.index.flaws);
        let (record, width) = (line(bytes, starts[first], starts[next]).of(bytes), sheet.columns.len());
        let bad = |cause: &str| Verdict::Bad(format!("'{}' {cause}", excerpt(record)));
        match flaws.get(flaws.partition_point(|&(field, _)| field < first)).filter(|&&(field, _)| field < next) {
            Some((_, Flaw::Unclosed)) => return bad("has a quote that is never closed"),
            Some((_, Flaw::Runaway)) => return bad("has a quote that is not closed until a later line, in mid-field"),
            None => {}
        }
        let field = |number: usize| bytes[starts[number] as usize..starts[number + 1] as usize - 1].trim_ascii();
        // With one column, an empty line is the only way to write null.
        let is_null = width == 1 && record.is_empty();
        let is_blank = (first..next).map(field).all(|field| field.is_empty() || (sheet.quotes_all && field == b"\"\""));
        let unmarked = record.strip_prefix(BYTE_ORDER_MARK).unwrap_or(record);
        if (is_blank && !is_null) || sheet.header.as_deref() == Some(unmarked) {
            return Verdict::Skip;
        }
        if !copied && sheet.totals.as_deref() == Some(record) {
            return bad("is a row of totals, which would count everything twice");
        }
        let count = next - first;
        if count == width && width > 1 && (first..next).map(field).all(|field| field == b"\"\"") {
            return Verdict::Nulls;
        }
        if count >= width && (first + width..next).map(field).all(|field| matches!(field, b"" | b"\"\"")) {
            return Verdict::Row;
        }
        let hint = match sheet.dialect.delimiter {
            b',' if count > width => "quote any field that holds a comma, or pass --delimiter",
            _ => "if the separator or header was misjudged, pass --delimiter or --columns",
        };
        bad(&format!("has {count} field{}, not {width}; {hint}", if count == 1 { "" } else { "s" }))
    }
}

impl Sheet {
    fn tidy(&self, bytes: &[u8], mut cell: Cell) -> Cell {
        if self.dialect.padded {
            cell.start += cell.of(bytes).iter().take_while(|&&byte| byte == b' ').count() as u32;
            cell.end -= cell.of(bytes).iter().rev().take_while(|&&byte| byte == b' ').count() as u32;
        }
        if self.quotes_all && cell.of(bytes) == b"\"\"" { Cell::default() } else { cell }
    }
}

/// The line at `start`, without the line end before `next`.
#[inline(always)]
fn line(bytes: &[u8], start: u32, next: u32) -> Cell {
    let end = next - 1;
    let crlf = (end > start) & (bytes.get((end as usize).wrapping_sub(1)) == Some(&b'\r'));
    Cell { start, end: end - u32::from(crlf) }
}
