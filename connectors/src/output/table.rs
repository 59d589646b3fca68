//! Results as an aligned table, for a person at a terminal.

use std::io::Write;

use arrow::datatypes::{DataType, Field, Schema};
use comfy_table::{CellAlignment, ColumnConstraint, ContentLineStyle, LineStyle, Table, TableStyle, Width};
use millrun_engine::{Packet, Result, Sink, Spelling, printable};

use super::cells::{Cells, Dialect};
use super::lines::cells_of;
use super::single::Device;

/// The rows that are laid out together. A later page widens a column only if it must.
const PAGE_ROWS: usize = 1000;
const PAGE_BYTES: usize = 1 << 20;

/// Longer values wrap within their column.
const MOST_WIDTH: u16 = 100;

/// The text of a value beyond this many characters is not shown.
const MOST_CHARACTERS: usize = 10_000;

const STYLE: TableStyle = TableStyle::new()
    .header_lines(ContentLineStyle::none().junction('│'))
    .header_separator(LineStyle::none().fill('─').junction('┼'))
    .content_lines(ContentLineStyle::none().junction('│'));

/// The columns of a table that is drawn more than once.
pub(super) struct Grid {
    names: Vec<String>,
    numeric: Vec<bool>,
    widths: Vec<u16>,
}

impl Grid {
    pub fn new(schema: &Schema) -> Grid {
        let is_numeric = |field: &Field| match field.data_type() {
            DataType::Dictionary(_, values) => values.is_numeric(),
            other => other.is_numeric() || matches!(Spelling::of(field), Some(Spelling::Scalar | Spelling::Key)),
        };
        let fields = schema.fields();
        Grid {
            names: fields.iter().map(|field| printable(field.name()).into_owned()).collect(),
            numeric: fields.iter().map(|field| is_numeric(field)).collect(),
            widths: vec![1; fields.len()],
        }
    }

    /// The lines that show `rows`.
    pub fn draw(&mut self, rows: impl IntoIterator<Item = Vec<String>>, header: bool) -> Vec<String> {
        let mut table = Table::new();
        table.load_style(STYLE);
        if header {
            table.set_header(self.names.clone());
        }
        table.add_rows(rows);
        let needed = table.column_max_content_widths();
        for (((column, needed), width), numeric) in
            table.column_iter_mut().zip(needed).zip(&mut self.widths).zip(&self.numeric)
        {
            *width = needed.min(MOST_WIDTH).max(*width);
            column.set_constraint(ColumnConstraint::Absolute(Width::Fixed(*width + column.padding_width())));
            column.set_cell_alignment(if *numeric { CellAlignment::Right } else { CellAlignment::Left });
        }
        table.lines().map(|line| line.trim_end().to_string()).collect()
    }
}

/// A row's values as text that a terminal shows and does not obey.
pub(super) fn shown(columns: &[Cells], row: usize) -> Vec<String> {
    let mut bytes = Vec::new();
    let values = columns.iter().map(|cells| {
        bytes.clear();
        cells.put(row, &mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        match text.char_indices().nth(MOST_CHARACTERS) {
            Some((end, _)) => format!("{}…", printable(&text[..end])),
            None => printable(&text).into_owned(),
        }
    });
    values.collect()
}

pub(super) struct TableSink<W> {
    screen: W,
    grid: Grid,
    /// Whether rows are shown as they come, at the cost of columns that widen.
    eager: bool,
    page: Vec<Vec<String>>,
    page_bytes: usize,
    begun: bool,
}

impl<W: Write> TableSink<W> {
    pub fn new(schema: &Schema, eager: bool, screen: W) -> Self {
        TableSink { screen, grid: Grid::new(schema), eager, page: Vec::new(), page_bytes: 0, begun: false }
    }

    fn show_page(&mut self) -> Result<()> {
        let lines = self.grid.draw(self.page.drain(..), !self.begun);
        (self.begun, self.page_bytes) = (true, 0);
        let text: String = lines.into_iter().map(|line| line + "\n").collect();
        self.screen.write_all(text.as_bytes()).map_err(|cause| Device::Stdout.failed(cause))
    }
}

impl<W: Write + Send> Sink for TableSink<W> {
    fn write(&mut self, packet: Packet) -> Result<()> {
        let columns = cells_of(&packet.batch, Dialect::Plain)?;
        for row in 0..packet.batch.num_rows() {
            let values = shown(&columns, row);
            self.page_bytes += values.iter().map(String::len).sum::<usize>();
            self.page.push(values);
            if self.page.len() == PAGE_ROWS || self.page_bytes >= PAGE_BYTES {
                self.show_page()?;
            }
        }
        if self.eager { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.page.is_empty() { Ok(()) } else { self.show_page() }
    }

    fn prepare(&mut self) -> Result<()> {
        if self.begun { self.flush() } else { self.show_page() }
    }
}
