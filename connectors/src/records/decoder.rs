//! From chunks of records to record batches.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::compute::filter_record_batch;
use millrun_engine::{Error, Misfit, Origin, Result, make_batch, printable, same_name};

use super::column::{self, Chunk, Problem};
use super::evidence::{Shape, schema_of};
use super::layout::{Layout, Splitter};
use super::rejects::Rejects;
use super::table::{Cell, Fault, Table};
use crate::input::count_line_ends;

/// Decodes the chunks of one file or connection, in any order. It keeps its buffers from chunk to chunk.
#[derive(Debug)]
pub struct Decoder {
    shape: Shape,
    splitter: Splitter,
    table: Table,
    /// For each column of the shape, the value that it has in all rows, if it is not read from them.
    constants: Vec<Option<Option<String>>>,
}

impl Decoder {
    pub(super) fn new(layout: &Layout, shape: &Shape) -> Decoder {
        let mut table = Table::new(shape.names.clone(), shape.wanted.clone());
        let splitter = layout.splitter(&mut table);
        Decoder { shape: shape.clone(), splitter, table, constants: vec![None; shape.outputs.len()] }
    }

    /// Gives some columns one value in all rows, as `key=value` folders do.
    pub fn with_constants(mut self, constants: &[(String, Option<String>)]) -> Decoder {
        for (constant, output) in self.constants.iter_mut().zip(&self.shape.outputs) {
            let given = constants.iter().rfind(|(name, _)| same_name(name, &output.column.name));
            *constant = given.map(|(_, value)| value.clone());
        }
        self
    }

    /// Decodes whole records, the last of which may lack its line end. Bad rows go to `rejects`, and columns that
    /// this input lacks are null. Under [`Misfit::Widen`] the schema may differ from that of the batch before.
    pub fn decode(&mut self, buffer: Buffer, origin: &Origin, rejects: &Rejects) -> Result<RecordBatch> {
        let Decoder { shape, splitter, table, constants } = self;
        splitter.split(&buffer, table)?;
        let (chunk, rows) = (Chunk::new(&buffer, splitter.syntax(), table.escapes), table.records.len());
        let misfit = |problem: Problem, records: &[Cell]| {
            let line = origin.line + count_line_ends(&buffer[..records[problem.row].start as usize]);
            Error::Misfit(format!("{}, line {line}: {}", printable(&origin.name), problem.reason))
        };

        let mut problems = if shape.wanted.all { unforeseen_fields(table, shape.names.len()) } else { Vec::new() };
        if shape.misfit == Misfit::Restart && !problems.is_empty() {
            return Err(misfit(problems.swap_remove(0), &table.records));
        }
        let mut arrays = Vec::with_capacity(shape.schema.fields().len());
        for (output, constant) in shape.outputs.iter_mut().zip(constants) {
            let cells = &mut table.columns[output.slot];
            cells.resize(rows, Cell::default());
            arrays.push(match constant {
                Some(text) => output.repeat(text.as_deref(), rows)?,
                None => (output.column.decode(&chunk, &buffer, cells, &mut problems))
                    .map_err(|problem| misfit(problem, &table.records))?,
            });
        }
        if arrays.iter().zip(shape.schema.fields()).any(|(array, field)| array.data_type() != field.data_type()) {
            shape.schema = schema_of(&shape.outputs, shape.records);
        }
        if shape.records {
            arrays.push(column::records(&chunk, &buffer, &table.records));
        }
        let batch = make_batch(Arc::clone(&shape.schema), arrays, rows)?;
        if problems.is_empty() && table.faults.is_empty() {
            if rows > 0 {
                rejects.note_good_row();
            }
            return Ok(batch);
        }

        let mut good = vec![true; rows];
        for Problem { row, reason } in problems {
            if std::mem::replace(&mut good[row], false) {
                table.faults.push(Fault { record: table.records[row], reason });
            }
        }
        let first_good = good.iter().position(|&good| good).map(|row| table.records[row].start);
        set_aside(&mut table.faults, first_good, &buffer, origin, rejects)?;
        Ok(filter_record_batch(&batch, &BooleanArray::from(good))?)
    }
}

/// The values in columns past the first `known`, for which the output has no place.
fn unforeseen_fields(table: &Table, known: usize) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (slot, cells) in table.columns.iter().enumerate().skip(known) {
        let name = printable(table.names.name(slot));
        problems.extend(cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()).map(|(row, _)| Problem {
            row,
            reason: format!(
                "column '{name}' first appears after the output's columns were fixed; name them with --select"
            ),
        }));
    }
    problems
}

/// Hands `faults` over in the input's order, with their line numbers.
fn set_aside(
    faults: &mut [Fault],
    first_good: Option<u32>,
    bytes: &[u8],
    origin: &Origin,
    rejects: &Rejects,
) -> Result<()> {
    faults.sort_by_key(|fault| fault.record.start);
    let (mut line, mut counted) = (origin.line, 0);
    let rows: Vec<_> = (faults.iter())
        .map(|Fault { record, reason }| {
            line += count_line_ends(&bytes[counted..record.start as usize]);
            counted = record.start as usize;
            (line, record.of(bytes), reason.as_str())
        })
        .collect();
    let (before, after) =
        rows.split_at(faults.partition_point(|fault| first_good.is_none_or(|good| fault.record.start < good)));
    rejects.reject_all(origin, before)?;
    if first_good.is_some() {
        rejects.note_good_row();
    }
    rejects.reject_all(origin, after)
}
