//! Finds the record and the line that a decoded row came from, so that a later stage can set it aside.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ByteView, RecordBatch, StringViewArray, StringViewBuilder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use millrun_engine::{Demand, INLINE, Origin, Packet, Result, make_batch};

use crate::LINE;
use crate::input::count_line_ends;

/// What stands before and after the number of a record that carries its own.
const MARK: char = '\0';

fn numbered<'a>(rows: impl ExactSizeIterator<Item = (u64, &'a str)>) -> ArrayRef {
    let (mut records, mut record) = (StringViewBuilder::with_capacity(rows.len()), String::from(MARK));
    for (number, text) in rows {
        record.truncate(1);
        record.push_str(itoa::Buffer::new().format(number));
        record.push(MARK);
        record.push_str(text);
        records.append_value(&record);
    }
    Arc::new(records.finish())
}

/// The records of `rows` rows of a Parquet or Arrow file: only their numbers, which a filter would otherwise lose.
pub(crate) fn numbered_records(origin: &Origin, rows: usize) -> ArrayRef {
    numbered((0..rows).map(|row| (origin.line + row as u64, "")))
}

/// The rows of `packet`, with records that keep their line even if they are then repeated.
pub fn with_numbered_records(packet: &Packet) -> Result<RecordBatch> {
    let (batch, mut columns) = (&packet.batch, packet.batch.columns().to_vec());
    if let Ok(place) = batch.schema_ref().index_of(Demand::RECORD) {
        let whole = whole_rows(packet, &Vec::from_iter(0..batch.num_rows()))?;
        columns[place] = numbered(whole.iter().map(|(line, text)| (*line, text.as_str())));
    }
    make_batch(batch.schema(), columns, batch.num_rows())
}

/// The line number and the text of each of these ascending `rows` of `packet`.
///
/// The text is the row's [`Demand::RECORD`]. A row that has none is spelled out, column by column.
pub fn whole_rows(packet: &Packet, rows: &[usize]) -> Result<Vec<(u64, String)>> {
    let (batch, first_line) = (&packet.batch, packet.origin.as_ref().map_or(1, |origin| origin.line));
    let Some(records) = batch.column_by_name(Demand::RECORD).and_then(|column| column.as_string_view_opt()) else {
        return Ok(rows.iter().map(|&row| first_line + row as u64).zip(spell(batch, rows)?).collect());
    };
    let number = |&row: &usize| {
        let (number, text) = records.value(row).strip_prefix(MARK)?.split_once(MARK)?;
        Some((number.parse().ok()?, text))
    };
    if let Some(numbered) = rows.iter().map(number).collect::<Option<Vec<_>>>() {
        let whole =
            |((number, text), spelled): ((u64, &str), _)| (number, if text.is_empty() { spelled } else { text.into() });
        return Ok(numbered.into_iter().zip(spell(batch, rows)?).map(whole).collect());
    }
    let chunk = records.data_buffers().first().map_or(&[][..], |buffer| buffer.as_slice());
    let (mut lines, mut counted) = (0, 0);
    let whole = rows.iter().zip(offsets(records, chunk, rows)).map(|(&row, offset)| {
        lines += count_line_ends(chunk.get(counted..offset).unwrap_or_default());
        counted = counted.max(offset);
        (first_line + lines.max(row as u64), records.value(row).to_string())
    });
    Ok(whole.collect())
}

/// Where each of `rows` starts in `chunk`. A short record is looked for from the last long one on.
fn offsets(records: &StringViewArray, chunk: &[u8], rows: &[usize]) -> Vec<usize> {
    // A short view holds its bytes itself, and so tells no offset.
    let offset = |row: usize| Some(ByteView::from(records.views()[row])).filter(|view| view.length as usize > INLINE);
    let is_edge = |at: Option<usize>| at.and_then(|at| chunk.get(at)).is_none_or(|byte| b"\r\n".contains(byte));
    let (mut next, mut start, mut end) = (0, 0, 0);
    let find = |&wanted: &usize| {
        let from = (next..=wanted).rfind(|&row| offset(row).is_some()).unwrap_or(next);
        for row in from..=wanted {
            let record = records.value(row).as_bytes();
            let mut found = memchr::memmem::find_iter(chunk.get(end..).unwrap_or_default(), record).map(|at| end + at);
            let is_line = |at: &usize| is_edge(at.checked_sub(1)) && is_edge(Some(at + record.len()));
            start = offset(row).map(|view| view.offset as usize).or_else(|| found.find(is_line)).unwrap_or(end);
            end = start + record.len();
        }
        next = wanted + 1;
        start
    };
    rows.iter().map(find).collect()
}

fn spell(batch: &RecordBatch, rows: &[usize]) -> Result<Vec<String>> {
    let (options, mut columns) = (FormatOptions::new().with_null("null"), Vec::new());
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        if !field.name().starts_with('\0') {
            columns.push((field.name(), ArrayFormatter::try_new(column as &dyn Array, &options)?));
        }
    }
    let spell = |&row: &usize| match &columns[..] {
        [(name, lines)] if *name == LINE => Ok(lines.value(row).try_to_string()?),
        _ => {
            let pair =
                |(name, values): &(_, ArrayFormatter)| Ok(format!("{name}={}", values.value(row).try_to_string()?));
            Ok(columns.iter().map(pair).collect::<Result<Vec<_>>>()?.join(", "))
        }
    };
    rows.iter().map(spell).collect()
}
