//! Output, tested through whole graphs.

mod commit;
mod formats;
mod screens;
mod streams;

use std::collections::VecDeque;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray};
use millrun_engine::{
    Context, Graph, MIN_MEMORY, Outbox, Packet, Placement, Result, Settings, Source, Stage, Stats, Step,
};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::{Format, Output, Results};

type Action = Box<dyn FnOnce(&mut Outbox) -> Result<()> + Send>;

/// A source that does one thing each time that it is polled.
struct Script(VecDeque<Action>);

impl Source for Script {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        self.0.pop_front().map_or(Ok(Step::Done), |action| action(out).map(|()| Step::More))
    }
}

struct Job {
    results: Results,
    script: VecDeque<Action>,
    sequence: u64,
}

impl Job {
    /// An ordered job with one part, whose columns are those of `like`.
    fn like(like: &RecordBatch) -> Job {
        let results = Results {
            schema: like.schema(),
            parts: 1,
            map_only: false,
            ordered: true,
            default_format: Format::Text,
            stream: false,
            running_totals: None,
        };
        Job { results, script: VecDeque::new(), sequence: 0 }
    }

    fn of(batch: &RecordBatch) -> Job {
        Job::like(batch).send(0, batch)
    }

    fn with(mut self, change: impl FnOnce(&mut Results)) -> Job {
        change(&mut self.results);
        self
    }

    fn send(mut self, part: usize, batch: &RecordBatch) -> Job {
        let (sequence, batch) = (self.sequence, batch.clone());
        self.sequence += 1;
        self.then(move |out| {
            out.send(Packet { sequence, part, ..Packet::new(batch) });
            out.pass(sequence);
            Ok(())
        })
    }

    fn then(mut self, action: impl FnOnce(&mut Outbox) -> Result<()> + Send + 'static) -> Job {
        self.script.push_back(Box::new(action));
        self
    }

    fn run(mut self, output: &Output) -> Result<Stats> {
        let context = Context::new(&Settings { threads: Some(2), memory: Some(MIN_MEMORY), ..Settings::default() })?;
        let mut graph = Graph::new(&context);
        let stage = Stage::new("source", "a script").placed(Placement::Single);
        let source = graph.source(stage, |_| Ok(Script(std::mem::take(&mut self.script))))?;
        output.plan(&mut graph, source, &self.results)?;
        millrun_engine::run(graph)?;
        Ok(context.counters().stats())
    }

    /// What it writes to a file called `name`.
    fn text(self, name: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        self.run(&Output::path(folder.path().join(name))).unwrap();
        read(folder.path().join(name))
    }

    fn refusal(self, output: &Output) -> String {
        self.run(output).unwrap_err().to_string()
    }
}

fn table<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, column)| (name, column, true))).unwrap()
}

fn counts(rows: &[(&str, i64)]) -> RecordBatch {
    let words = StringViewArray::from_iter_values(rows.iter().map(|row| row.0));
    table([("word", Arc::new(words)), ("n", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1))))])
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn read_parquet(path: impl AsRef<Path>) -> RecordBatch {
    let reader = ParquetRecordBatchReaderBuilder::try_new(fs::File::open(path).unwrap()).unwrap();
    let schema = reader.schema().clone();
    let batches: Vec<_> = reader.build().unwrap().map(Result::unwrap).collect();
    arrow::compute::concat_batches(&schema, &batches).unwrap()
}

/// Every file and empty folder beneath `folder`, hidden or not.
fn listing(folder: &Path) -> Vec<String> {
    let entries = walkdir::WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter().map(Result::unwrap);
    let leaves = entries.filter(|entry| fs::read_dir(entry.path()).map_or(true, |mut inside| inside.next().is_none()));
    leaves.map(|entry| entry.path().strip_prefix(folder).unwrap().display().to_string()).collect()
}

fn ints(batch: &RecordBatch, column: usize) -> Vec<i64> {
    batch.column(column).as_any().downcast_ref::<Int64Array>().unwrap().values().to_vec()
}
