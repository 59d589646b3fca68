//! Whole inputs, read as a job reads them.

mod layouts;
mod peers;
mod types;

use arrow::array::{Array, RecordBatch};
use arrow::buffer::Buffer;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use millrun_engine::{Counter, Demand, Error, Origin, Rest, Result, Usage};

use super::*;
use crate::Format;

/// A reader's settings.
#[derive(Clone)]
struct Job {
    format: Format,
    demand: Demand,
    options: Options,
    rejects: Rejects,
    /// How many more bytes arrive at a time. The first chunk is the sample.
    step: usize,
}

impl Job {
    fn new(format: Format, rest: Rest, columns: &[(&str, Usage)]) -> Job {
        let columns = columns.iter().map(|&(name, usage)| (name.to_string(), usage)).collect();
        let demand = Demand { columns, rest, ..Demand::default() };
        Job { format, demand, options: Options::default(), rejects: Rejects::fail(), step: usize::MAX / 2 }
    }

    fn csv(columns: &[(&str, Usage)]) -> Job {
        Job::new(Format::Csv, Rest::Dropped, columns)
    }

    fn json(columns: &[(&str, Usage)]) -> Job {
        Job::new(Format::Jsonl, Rest::Dropped, columns)
    }

    fn spelled(format: Format) -> Job {
        Job::new(format, Rest::Spelled { kinds: false }, &[])
    }

    fn with(mut self, change: impl FnOnce(&mut Job)) -> Job {
        change(&mut self);
        self
    }

    /// Decodes `input`, surveying all of it and starting again after a misfit.
    fn batches(&self, input: &[u8]) -> Result<Vec<RecordBatch>> {
        let layout = Layout::sniff(self.format, "in", input, Head::Whole, &self.options)?.unwrap();
        let (mut start, mut end, mut chunks) = (layout.body_start(), layout.body_start(), Vec::new());
        while end < input.len() {
            end += self.step;
            let cut = input.get(start..end).map_or(Some(0), |bytes| layout.cut(bytes));
            chunks.extend(cut.filter(|_| end < input.len()).map(|len| start..start + len));
            start = chunks.last().map_or(start, |chunk| chunk.end);
        }
        chunks.push(start..input.len());
        let attempt = |sampled: usize| {
            let mut evidence = Evidence::default();
            for chunk in chunks.iter().take(sampled) {
                let mut more = Evidence::default();
                layout.observe(&input[chunk.clone()], &self.demand, &mut more)?;
                evidence.merge(&more);
            }
            let restarts = self.demand.misfit == millrun_engine::Misfit::Restart;
            if sampled == 1 && restarts && evidence.is_unsettled(&self.demand, &self.options) {
                return Err(Error::Misfit(String::new()));
            }
            self.rejects.restart()?;
            let mut decoder = layout.decoder(&evidence.shape(&self.demand, &self.options)?);
            let decode = |chunk: &std::ops::Range<usize>| {
                let line = layout.body_line() + crate::input::count_line_ends(&input[layout.body_start()..chunk.start]);
                let origin = Origin { name: "in".into(), input: 0, offset: 0, line };
                let batch = decoder.decode(Buffer::from(&input[chunk.clone()]), &origin, &self.rejects)?;
                batch.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
                Ok(batch)
            };
            chunks.iter().map(decode).collect()
        };
        match attempt(1) {
            Err(Error::Misfit(_)) => attempt(usize::MAX),
            result => result,
        }
    }

    /// The column names and then the rows, as `a|b / 1|∅`, or else the error.
    fn read(&self, input: impl AsRef<[u8]>) -> String {
        self.batches(input.as_ref()).map_or_else(
            |error| error.to_string(),
            |batches| {
                let names = batches[0].schema_ref().fields().iter().map(|field| field.name().clone()).collect();
                let lines: Vec<String> = [names].into_iter().chain(rows(&batches)).map(|row| row.join("|")).collect();
                lines.join(" / ")
            },
        )
    }

    /// The first column's last type and its values, as `Int64: 1 2`, or else the error.
    fn column(&self, input: impl AsRef<[u8]>) -> String {
        self.batches(input.as_ref()).map_or_else(
            |error| error.to_string(),
            |batches| {
                let values: Vec<String> = rows(&batches).into_iter().map(|mut row| row.remove(0)).collect();
                format!("{}: {}", batches.last().unwrap().column(0).data_type(), values.join(" "))
            },
        )
    }

    /// The good rows, and the line and record of each bad one.
    fn sift(&self, input: &[u8]) -> (Vec<Vec<String>>, Vec<(u64, String)>) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("bad.jsonl");
        let job = Job { rejects: Rejects::file(&path, false, Counter::default()).unwrap(), ..self.clone() };
        let good = rows(&job.batches(input).unwrap());
        let parse = |line: &str| {
            let row: serde_json::Value = serde_json::from_str(line).unwrap();
            (row["line"].as_u64().unwrap(), row["record"].as_str().unwrap().to_string())
        };
        (good, std::fs::read_to_string(path).unwrap().lines().map(parse).collect())
    }
}

fn rows(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("∅");
    let mut rows = Vec::new();
    for batch in batches {
        let columns: Vec<_> =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        rows.extend(
            (0..batch.num_rows()).map(|row| columns.iter().map(|column| column.value(row).to_string()).collect()),
        );
    }
    rows
}

#[track_caller]
fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
