//! Finds a file's separator and header from its first rows.

use std::cmp::Reverse;

use memchr::{memchr, memmem};
use millrun_engine::{Error, Result};

use super::Sheet;
use super::dialect::{Dialect, unquote};
use super::headless::{is_typed, is_year, looks_like_data, seen};
use crate::input::count_line_ends;
use crate::records::layout::{Head, line_end};
use crate::records::names::distinct;
use crate::records::number::Numeral;
use crate::records::options::Options;
use crate::records::seen::{AMONG_COMMAS, COMMA, Facts, IN_DOUBT, POINT, Seen};
use crate::records::value::{escape_bytes, excerpt};

/// The most columns that a file may have.
const MOST_COLUMNS: usize = 100_000;
/// The rows that are looked at.
const SAMPLE_ROWS: usize = 100;
/// The most rows above a header.
const MOST_TITLE_ROWS: usize = 30;
/// Of separators that explain a file equally well, the first is taken.
const DELIMITERS: &[u8] = b"\t;,|";

/// The sheet that `head` begins, and the offset of its body.
pub fn sniff(tabs: bool, name: &str, head: &[u8], extent: Head, options: &Options) -> Result<Option<(Sheet, usize)>> {
    let whole = extent == Head::Whole;
    let is_json = matches!(head.trim_ascii_start(), [b'{', ..])
        || head.trim_ascii_start().strip_prefix(b"[").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"{"));
    if is_json && options.delimiter.is_none() && options.columns.is_none() {
        return Err(Error::Usage(format!("{name} looks like JSON; pass --format jsonl, or --delimiter if it is not")));
    }
    // An LF may be about to follow a last CR.
    let head = if whole { head } else { head.strip_suffix(b"\r").unwrap_or(head) };
    let (announced, start) = match line_end(head, 0) {
        (5, next) if head[..4].eq_ignore_ascii_case(b"sep=") && head[4].is_ascii() && head[4] != b'"' => {
            (Some(head[4]), next)
        }
        _ => (None, 0),
    };
    let guess = |&delimiter: &u8| Guess::new(head, start, whole, delimiter, options);
    let guess = match options.delimiter.or(announced) {
        Some(delimiter) => guess(&delimiter),
        None => {
            let usual = if tabs {
                b'\t'
            } else if options.decimal_comma {
                b';'
            } else {
                b','
            };
            let tried = DELIMITERS.iter().rev().filter(|&&other| other == usual || memchr(other, head).is_some());
            let mut guesses: Vec<Guess> = tried.map(guess).collect();
            let usual = guesses.iter().position(|guess| guess.dialect.delimiter == usual).unwrap_or(0);
            let is_plausible =
                |other: &Guess| other.width > 1 && (!tabs || (guesses[usual].width == 1 && other.header == 0));
            let best =
                (0..guesses.len()).filter(|&at| is_plausible(&guesses[at])).max_by_key(|&at| guesses[at].merit());
            let best = best.filter(|&best| options.columns.is_none() || guesses[best].agreeing() > 0);
            guesses.swap_remove(best.unwrap_or(usual))
        }
    };
    if !whole && !guess.is_decided(options, extent) {
        return Ok(None);
    }

    let header = guess.rows.get(guess.header).filter(|_| options.columns.is_none());
    if let Some(header) = header {
        let problem = if header.flawed {
            "the header has a quote that is never closed".to_string()
        } else if head[header.start..header.end].contains(&0) {
            "this is not text in UTF-8; pass --format or --encoding".to_string()
        } else if guess.width > MOST_COLUMNS {
            format!("there are more than {MOST_COLUMNS} columns")
        } else {
            String::new()
        };
        if !problem.is_empty() {
            return Err(Error::Data(format!("{name}, line {}: {problem}", 1 + count_line_ends(&head[..header.start]))));
        }
    }
    let names = |header: &Row| distinct(header.fields[..guess.width].iter().map(String::as_str).collect());
    let (body, body_start) = (guess.body(), header.map_or(start, |header| header.next));
    // A row of text such as `a,b` under the same header may well be data.
    let is_no_data =
        |header: &&Row| guess.typed_beneath(guess.header) || (guess.width > 1 && header.end - header.start > 8);
    let is_doubtful =
        |header: &&Row| !options.has_header && looks_like_data(&header.fields, body.iter().map(|row| &row.fields[..]));
    let doubt = |header: &Row| {
        format!(
            "{name}, line {}: '{}' looks like a row of data, not a header; name the columns with --columns a,b,… or, \
             if it is the header, pass --header",
            1 + count_line_ends(&head[..header.start]),
            excerpt(&head[header.start..header.end])
        )
    };
    let sheet = Sheet {
        doubt: header.filter(is_doubtful).map(doubt),
        dialect: guess.dialect,
        columns: options.columns.clone().or(header.map(names)).unwrap_or_default(),
        habit: habit(body, guess.dialect.delimiter),
        quotes_all: !body.is_empty() && guess.rows[guess.header..].iter().all(|row| row.quoted),
        header: header.filter(is_no_data).map(|header| head[header.start..header.end].to_vec()),
        totals: whole.then(|| totals(head, body_start, guess.dialect)).flatten(),
    };
    Ok(Some((sheet, body_start)))
}

/// A line that is not blank.
#[derive(Debug, Default)]
struct Row {
    start: usize,
    end: usize,
    next: usize,
    /// Without quotes and outer spaces.
    fields: Vec<String>,
    after_blank: bool,
    /// Whether all its fields are in quotes.
    quoted: bool,
    /// Whether a space is beside each separator.
    padded: bool,
    flawed: bool,
}

impl Row {
    fn read(bytes: &[u8], start: usize, dialect: Dialect) -> Row {
        let mut row = Row { start, next: start, quoted: true, padded: true, ..Row::default() };
        loop {
            let (end, flaw) = dialect.field_end(bytes, row.next);
            let raw = &bytes[row.next..end];
            let field = raw.strip_suffix(b"\r").unwrap_or(raw);
            row.end = row.next + field.len();
            row.quoted &= field.starts_with(b"\"");
            row.padded &= row.fields.is_empty()
                || matches!(field, [] | [b' ' | b'"', ..])
                || bytes[..row.next - 1].ends_with(b" ");
            row.flawed |= flaw.is_some();
            row.fields.push(unquote(escape_bytes(field).trim_start()).trim().to_string());
            row.next = bytes.len().min(end + 1);
            if bytes.get(end) != Some(&dialect.delimiter) || row.fields.len() > MOST_COLUMNS {
                row.padded = row.padded && has_padding(&bytes[start..row.end], dialect.delimiter);
                return row;
            }
        }
    }

    fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.is_empty()).count()
    }

    /// The number of fields up to the last that is filled.
    fn extent(&self) -> usize {
        self.fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1)
    }

    fn is_comment(&self) -> bool {
        let first = &self.fields[0];
        first.starts_with("# ") || first.starts_with("```") || (first.starts_with('#') && self.fields.len() == 1)
    }

    /// Whether its fields could be names. Years are names only where a blank line sets the row off.
    fn could_be_header(&self) -> bool {
        self.fields.iter().all(|field| !is_typed(field) || (self.after_blank && is_year(field)))
    }
}

fn has_padding(text: &[u8], delimiter: u8) -> bool {
    [[delimiter, b' '], [b' ', delimiter]].iter().any(|pair| memmem::find(text, pair).is_some())
}

fn rows(bytes: &[u8], mut start: usize, dialect: Dialect) -> impl Iterator<Item = Row> {
    std::iter::from_fn(move || {
        let mut after_blank = false;
        while start < bytes.len() {
            let row = Row::read(bytes, start, dialect);
            start = row.next;
            if row.filled() > 0 {
                return Some(Row { after_blank, ..row });
            }
            after_blank = true;
        }
        None
    })
}

/// The first rows as one separator divides them.
struct Guess {
    dialect: Dialect,
    rows: Vec<Row>,
    /// The index of the header, if there is one, and that of the first row of data.
    header: usize,
    first: usize,
    width: usize,
}

impl Guess {
    fn new(head: &[u8], start: usize, whole: bool, delimiter: u8, options: &Options) -> Guess {
        // Padding is allowed for at first, and kept if the header shows it.
        if has_padding(head, delimiter) {
            let guess = Guess::with(head, start, whole, Dialect::new(delimiter, delimiter != b' '), options);
            if guess.rows.get(guess.header).is_some_and(|row| row.padded) {
                return guess;
            }
        }
        Guess::with(head, start, whole, Dialect::new(delimiter, false), options)
    }

    fn with(head: &[u8], start: usize, whole: bool, dialect: Dialect, options: &Options) -> Guess {
        let end = if whole { head.len() } else { start + dialect.cut(&head[start..]).unwrap_or(0) };
        let rows = rows(&head[..end], start, dialect).take(SAMPLE_ROWS).collect();
        let mut guess = Guess { dialect, rows, header: 0, first: 0, width: 0 };
        if let Some(columns) = &options.columns {
            guess.width = columns.len();
        } else if !guess.rows.is_empty() {
            guess.header = guess.find_header().unwrap_or(0);
            guess.first = guess.header + 1;
            // Nameless columns at the end count only if there is something in them.
            let (header, fields) = (&guess.rows[guess.header], guess.rows[guess.header].fields.len());
            let extents = guess.body().iter().filter(|row| row.fields.len() == fields).map(Row::extent);
            guess.width = extents.fold(header.extent(), usize::max);
        }
        guess
    }

    fn body(&self) -> &[Row] {
        &self.rows[self.first..]
    }

    fn agreeing(&self) -> usize {
        self.body().iter().filter(|row| (row.extent()..=row.fields.len()).contains(&self.width)).count()
    }

    fn merit(&self) -> impl Ord + use<> {
        (self.agreeing(), Reverse(self.body().len() - self.agreeing()), self.width)
    }

    /// Whether enough has come. A line that could be a title needs the next line to tell.
    fn is_decided(&self, options: &Options, extent: Head) -> bool {
        let mut rows = self.rows.iter().filter(|row| options.columns.is_some() || !row.is_comment());
        let is_enough = |first: &Row| options.columns.is_some() || (extent == Head::Live && first.filled() > 1);
        rows.next().is_some_and(is_enough) || rows.next().is_some() || self.rows.len() > MOST_TITLE_ROWS
    }

    /// Whether some column has a name in the row at `index`, and mostly numbers or times beneath it.
    fn typed_beneath(&self, index: usize) -> bool {
        let beneath = &self.rows[index + 1..self.rows.len().min(index + 11)];
        self.rows[index].fields.iter().enumerate().any(|(column, name)| {
            let typed = beneath.iter().filter(|row| row.fields.get(column).is_some_and(|field| is_typed(field)));
            !is_typed(name) && typed.count() * 2 > beneath.len()
        })
    }

    /// The header, if it has titles above it. Rows are passed over only on good evidence, as they might be data.
    fn find_header(&self) -> Option<usize> {
        let tabular = || self.rows.iter().filter(|row| row.fields.len() > 1 && !row.is_comment());
        let alike = |count: usize| tabular().filter(move |row| row.fields.len() == count);
        let usual = tabular().map(|row| row.fields.len()).max_by_key(|&count| alike(count).count()).unwrap_or(1);
        let extent = alike(usual).map(Row::extent).max().unwrap_or(1);
        let first = |fits: &dyn Fn(&Row) -> bool| {
            self.rows.iter().take(MOST_TITLE_ROWS + 1).position(|row| !row.is_comment() && fits(row))
        };
        // A table's first column often has no name.
        let full = first(&|row| row.extent() == extent && row.fields[1..extent].iter().all(|field| !field.is_empty()));
        let gapped = first(&|row| row.fields.len() == usual && row.filled() > 1);
        let is_set_off = |&index: &usize| {
            extent == 1 && self.rows.get(index).is_some_and(|row| row.after_blank && self.typed_beneath(index))
        };
        let under_title = full.map(|title| title + 1).filter(is_set_off);
        [under_title, full, gapped].into_iter().flatten().find(|&index| index == 0 || self.follows_titles(index))
    }

    fn follows_titles(&self, index: usize) -> bool {
        let (titles, header, body) = (&self.rows[..index], &self.rows[index], &self.rows[index + 1..]);
        let commented = titles.iter().all(Row::is_comment);
        let agreeing = body.iter().filter(|row| row.fields.len() >= header.extent()).count();
        let heads_table = agreeing * 2 > body.len() || (body.is_empty() && index == 1 && header.after_blank);
        // Otherwise the first line may be the header of one column, whose values happen to hold the separator.
        let reads_as_title = |row: &Row| {
            row.filled() == 1 && (row.fields[0].contains(' ') || (self.dialect.delimiter == b',' && !header.padded))
        };
        let stands_out = header.after_blank || self.typed_beneath(index) || titles.iter().all(reads_as_title);
        header.could_be_header() && (commented || (heads_table && stands_out))
    }
}

/// What a file suggests of its decimal mark.
fn habit(body: &[Row], delimiter: u8) -> Facts {
    if delimiter == b',' {
        return 0;
    }
    let all = body.iter().flat_map(|row| &row.fields).fold(Seen::default(), |all, field| all.and(seen(field)));
    match (delimiter == b';', all.has(POINT), all.has(COMMA)) {
        (_, true, false) | (false, true, _) | (false, _, false) => 0,
        (true, false, true) => AMONG_COMMAS,
        _ => IN_DOUBT,
    }
}

fn is_totals_label(field: &str) -> bool {
    ["total", "totals", "grand total", "sum"].contains(&field.trim_end_matches(':').to_lowercase().as_str())
}

/// Whether the last line of `tail` that has any text starts as a row of totals does, whatever its separator.
pub(crate) fn has_totals_label(tail: &[u8]) -> bool {
    let last = tail.rsplit(|byte| b"\r\n".contains(byte)).find(|line| line.iter().any(u8::is_ascii_alphanumeric));
    let first = last.and_then(|line| line.split(|byte| DELIMITERS.contains(byte)).next()).unwrap_or_default();
    is_totals_label(unquote(String::from_utf8_lossy(first).trim()).trim())
}

/// The last row of a whole file, if it is labelled as a total and has the sum of a column.
fn totals(bytes: &[u8], body_start: usize, dialect: Dialect) -> Option<Vec<u8>> {
    let is_filling = |byte: &u8| byte.is_ascii_whitespace() || *byte == b'"' || *byte == dialect.delimiter;
    let last_text = body_start + bytes[body_start..].iter().rposition(|byte| !is_filling(byte))?;
    let last = Row::read(bytes, memchr::memrchr2(b'\n', b'\r', &bytes[..last_text])? + 1, dialect);
    if !is_totals_label(&last.fields[0]) {
        return None;
    }
    let number = |field: &String| Numeral::new(field, '.').or_else(|| Numeral::new(field, ','))?.float();
    let (mut sums, mut count) = (vec![0.0; last.fields.len()], 0);
    for row in rows(&bytes[..last.start], body_start, dialect) {
        sums.iter_mut().zip(&row.fields).for_each(|(sum, field)| *sum += number(field).unwrap_or(0.0));
        count += 1;
    }
    let adds_up = |(sum, field): (&f64, _)| number(field).is_some_and(|total| (total - sum).abs() < total.abs() * 1e-6);
    (count > 1 && sums.iter().zip(&last.fields).any(adds_up)).then(|| bytes[last.start..last.end].to_vec())
}
