//! Reduce tasks: each gives one part's sorted records to the reducer.

use std::sync::Arc;
use std::sync::mpsc::sync_channel;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use millrun_connectors::{Chunk, split_lines};
use millrun_engine::{Error, IoContext, Result, Share};
use millrun_operators::process::{CHUNK_BYTES, Failure, Spool, retry};
use millrun_operators::sort::{Cursor, PartReducer};

use super::aggregate::Group;
use super::shuffle::{Feed, Progress, Sorted};
use super::spec::Reducer;
use super::text::{Join, Rows, lines_batch, lines_schema};
use super::workspace::Role;
use super::{FRAMEWORK, JOB, Shared};
use crate::pipe::Ends;

const CHUNKS_AHEAD: usize = 32;

type Emit<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

pub struct ReduceTasks {
    pub job: Arc<Shared>,
    pub spool: Share,
}

impl PartReducer for ReduceTasks {
    fn reduce(&mut self, part: usize, rows: Cursor, send: Emit) -> Result<()> {
        let (job, spec, mut written) = (&self.job, &self.job.spec, 0);
        let send = &mut |batch: RecordBatch| {
            written += batch.num_rows() as u64;
            send(batch)
        };
        job.count(JOB, "Launched reduce tasks", 1)?;
        let read = match spec.reducer {
            Reducer::Command(_) => self.pipe(part, rows, send)?,
            Reducer::Aggregate => aggregate(rows, Writer::new(Join::Both(spec.output_separator.clone()), send))?,
            Reducer::Identity => {
                let last_cut = if spec.combiner.is_some() { &spec.reduce_output } else { &spec.map_output };
                copy(rows, Writer::new(spec.output_of(last_cut), send))?
            }
        };
        job.count(FRAMEWORK, "Reduce input groups", read.groups)?;
        job.count(FRAMEWORK, "Reduce input records", read.records)?;
        job.count(FRAMEWORK, "Reduce shuffle bytes", read.bytes)?;
        job.count(FRAMEWORK, "Reduce output records", written)
    }
}

impl ReduceTasks {
    fn pipe(&self, part: usize, rows: Cursor, send: Emit) -> Result<Progress> {
        let (job, spec) = (&self.job, &self.job.spec);
        let (spool, counters, read) = retry(&format!("reduce task {part}"), spec.reduce_attempts, |number| {
            job.count(JOB, "Launched reduce tasks", u64::from(number > 0))?;
            job.count(JOB, "Failed reduce tasks", u64::from(number > 0))?;
            let attempt = job.workspace.attempt(part, number, None)?;
            let mut feed = Feed::new(rows.duplicate(), &spec.reduce_input);
            let mut spool = Spool::new(&self.spool, &job.context);
            let counters = read_ahead(&mut feed, |input| {
                let output = &mut |chunk: Chunk| spool.push(part, chunk.bytes);
                let running = &mut || send(RecordBatch::new_empty(lines_schema()));
                attempt.run(Role::Reducer, Ends { input, output, running })
            })?;
            Ok((spool, counters, feed.sorted.read))
        })?;
        drop(rows);
        // Hadoop starts a reducer that has no input, and drops all that it says.
        if read.records > 0 {
            let output = spec.output_of(&spec.reduce_output);
            spool.drain(|_, chunk| send(spec.reduce_output.rejoin(&split_lines(chunk)?, &output)?))?;
            job.totals.lock().merge(&counters)?;
        }
        Ok(read)
    }
}

/// Merges on a thread of its own, so that the reducer need not wait while a range of keys is sorted.
fn read_ahead<T>(
    feed: &mut Feed,
    consume: impl FnOnce(&mut dyn FnMut() -> Result<Option<Buffer>>) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let (sender, chunks) = sync_channel(CHUNKS_AHEAD);
    std::thread::scope(|scope| {
        let merge = move || {
            while let Some(mut text) = feed.next()? {
                // A very long line takes as many places in the queue as it has chunks.
                while !text.is_empty() {
                    let length = text.len().min(2 * CHUNK_BYTES);
                    if sender.send(text.slice_with_length(0, length)).is_err() {
                        return Ok(());
                    }
                    text.advance(length);
                }
            }
            Ok::<(), Error>(())
        };
        let merger = std::thread::Builder::new().name("merger".into()).spawn_scoped(scope, merge);
        let merger = merger.at("starting a thread")?;
        let outcome = consume(&mut || Ok(chunks.recv().ok()));
        drop(chunks);
        merger.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        outcome
    })
}

fn copy(rows: Cursor, mut writer: Writer) -> Result<Progress> {
    let mut sorted = Sorted::new(rows);
    while let Some(record) = sorted.next()? {
        (0..record.count).try_for_each(|_| writer.write(record.key, record.value))?;
    }
    writer.flush().map(|()| sorted.read)
}

fn aggregate(rows: Cursor, mut writer: Writer) -> Result<Progress> {
    let (mut sorted, mut open) = (Sorted::new(rows), None::<Group>);
    loop {
        let record = sorted.next()?;
        if let Some(group) = open.take_if(|_| record.as_ref().is_none_or(|record| record.starts_group)) {
            writer.write(group.id(), &group.report())?;
        }
        let Some(record) = record else { return writer.flush().map(|()| sorted.read) };
        let group = match &mut open {
            Some(group) => group,
            none => none.insert(Group::new(record.key)?),
        };
        group.add(record.value, record.count)?;
    }
}

/// Gathers the output of a built-in reducer into batches.
struct Writer<'a> {
    join: Join,
    rows: Rows,
    send: Emit<'a>,
}

impl<'a> Writer<'a> {
    fn new(join: Join, send: Emit<'a>) -> Self {
        Writer { join, rows: Rows::default(), send }
    }

    fn write(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.rows.push(|out| self.join.put(key, value, out));
        if self.rows.bytes() >= 4 * CHUNK_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        (self.send)(lines_batch(std::mem::take(&mut self.rows).finish()?)?)
    }
}
