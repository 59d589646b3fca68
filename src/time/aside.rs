//! Sets aside the rows that are too late, and those on which an expression fails.

use std::io::Write;
use std::ops::Range;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use millrun_connectors::records::{Rejects, whole_rows};
use millrun_engine::{Demand, Error, Origin, Packet, Result};
use millrun_operators::time::Journal;

use crate::plan::{Flow, Planner};

const TOO_LATE: &str = "the row came too late for its window (see --delay and --grace)";

/// Where a stream's late rows go. A row is described by its source, line and record, with NULs between them.
#[derive(Debug)]
pub(super) struct LateRows(pub Rejects);

impl Journal for LateRows {
    fn describe(&self, packet: &Packet, rows: &[usize]) -> Result<Vec<String>> {
        let source = origin_of(packet).name;
        Ok(whole_rows(packet, rows)?.into_iter().map(|(line, record)| format!("{source}\0{line}\0{record}")).collect())
    }

    fn late(&self, described: &[&str]) -> Result<()> {
        let rows = Vec::from_iter(described.iter().map(|text| {
            let mut fields = text.splitn(3, '\0');
            [(); 3].map(|()| fields.next().unwrap_or_default())
        }));
        rows.chunk_by(|a, b| a[0] == b[0]).try_for_each(|rows| {
            let whole = rows.iter().map(|[_, line, record]| (line.parse().unwrap_or(0), record.as_bytes(), TOO_LATE));
            self.0.reject_all(&named(rows[0][0]), &Vec::from_iter(whole))
        })
    }

    fn warn(&self, message: &str) {
        // With standard error closed, there is nobody left to tell.
        let _ = writeln!(std::io::stderr(), "{message}");
    }
}

fn named(name: &str) -> Origin {
    Origin { name: name.into(), input: 0, offset: 0, line: 1 }
}

fn origin_of(packet: &Packet) -> Origin {
    packet.origin.clone().unwrap_or_else(|| named("the results"))
}

impl Flow {
    /// Where the next step sets rows aside. The first such step of a stream fails if its first rows are all bad.
    pub(super) fn next_rejects(&mut self) -> Rejects {
        let is_first = self.stream.as_mut().is_some_and(|stream| std::mem::take(&mut stream.is_whole));
        if is_first { self.rejects.clone().watchful() } else { self.rejects.clone() }
    }

    /// `function`, as a map of this flow. A row of the input on which that fails is a bad row.
    pub fn sparing<F: FnMut(&RecordBatch) -> Result<RecordBatch> + Clone + Send>(
        &mut self,
        mut function: F,
    ) -> impl FnMut(&Packet) -> Result<RecordBatch> + Clone + Send + use<F> {
        let is_traceable = self.rejects.sets_aside() || self.schema.index_of(Demand::RECORD).is_ok();
        let rejects = (self.stream.is_some() || (is_traceable && !self.reduced)).then(|| self.next_rejects());
        move |packet: &Packet| match &rejects {
            Some(rejects) => apply_to_good_rows(packet, rejects, &mut function, |_| true),
            None => function(&packet.batch).map_err(|error| match (error, &packet.origin) {
                (Error::Data(cause), Some(origin)) => {
                    Error::Data(format!("{}: {cause}; --bad-rows FILE sets such rows aside", origin.name))
                }
                (error, _) => error,
            }),
        }
    }
}

impl Planner {
    /// As [`Planner::map`], for a `function` that computes expressions, which may [fail on a row](Flow::sparing).
    pub fn compute(
        &mut self,
        mut flow: Flow,
        detail: impl Into<String>,
        schema: SchemaRef,
        function: impl FnMut(&RecordBatch) -> Result<RecordBatch> + Clone + Send + 'static,
    ) -> Result<Flow> {
        let function = flow.sparing(function);
        self.map(flow, detail, schema, function)
    }
}

/// Applies `function` to the rows that it does not fail on. Of the others, it sets aside those that `matter`.
pub(super) fn apply_to_good_rows(
    packet: &Packet,
    rejects: &Rejects,
    function: &mut impl FnMut(&RecordBatch) -> Result<RecordBatch>,
    mut matters: impl FnMut(&RecordBatch) -> bool,
) -> Result<RecordBatch> {
    let (batch, mut faults) = (&packet.batch, Vec::new());
    if let Some(results) = try_rows(batch, 0..batch.num_rows(), function, &mut faults)? {
        if batch.num_rows() > 0 {
            rejects.note_good_row();
        }
        return Ok(results);
    }
    let mut is_good = vec![true; batch.num_rows()];
    faults.iter().for_each(|(row, _)| is_good[*row] = false);
    faults.retain(|(row, _)| matters(&batch.slice(*row, 1)));
    if faults.len() < batch.num_rows() {
        rejects.note_good_row();
    }
    let whole = whole_rows(packet, &Vec::from_iter(faults.iter().map(|(row, _)| *row)))?;
    let rows = whole.iter().zip(&faults).map(|((line, record), (_, reason))| (*line, record.as_bytes(), &**reason));
    rejects.reject_all(&origin_of(packet), &Vec::from_iter(rows))?;
    function(&filter_record_batch(batch, &BooleanArray::from(is_good))?)
}

/// The results of `rows`, or else, by halving them, those that `function` fails on, each with the reason.
fn try_rows(
    batch: &RecordBatch,
    rows: Range<usize>,
    function: &mut impl FnMut(&RecordBatch) -> Result<RecordBatch>,
    faults: &mut Vec<(usize, String)>,
) -> Result<Option<RecordBatch>> {
    let is_all = rows.len() == batch.num_rows();
    match if is_all { function(batch) } else { function(&batch.slice(rows.start, rows.len())) } {
        Err(Error::Data(reason)) if rows.len() == 1 => faults.push((rows.start, reason)),
        Err(Error::Data(_)) if !rows.is_empty() => {
            let middle = rows.start + rows.len() / 2;
            try_rows(batch, rows.start..middle, function, faults)?;
            try_rows(batch, middle..rows.end, function, faults)?;
        }
        outcome => return outcome.map(Some),
    }
    Ok(None)
}
