//! Sends rows around a table that hardly shrinks them.

/// Counts the rows that go into a table, and those that are to go around it before it is tried again.
#[derive(Default)]
pub(super) struct Bypass {
    rows_in_table: usize,
    rows_to_pass: usize,
}

impl Bypass {
    /// Whether the next rows go around the table.
    pub fn is_open(&self) -> bool {
        self.rows_to_pass > 0
    }

    /// Counts a batch of `rows`, and tells whether it goes around the table.
    pub fn passes(&mut self, rows: usize) -> bool {
        let passes = self.is_open();
        match passes {
            true => self.rows_to_pass = self.rows_to_pass.saturating_sub(rows),
            false => self.rows_in_table += rows,
        }
        passes
    }

    /// Opens if the table's rows came to nearly as many `groups`.
    pub fn judge(&mut self, groups: usize) {
        self.rows_to_pass = if groups > self.rows_in_table / 4 * 3 { self.rows_in_table * 32 } else { 0 };
    }

    /// Notes that the table is empty again.
    pub fn table_emptied(&mut self) {
        self.rows_in_table = 0;
    }
}
