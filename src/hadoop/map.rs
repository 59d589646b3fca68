//! Map tasks: each runs the mapper over one split, and then the combiner over what that printed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{Array, BinaryViewArray, RecordBatch};
use arrow::buffer::Buffer;
use millrun_connectors::split_lines;
use millrun_engine::{Graph, Outbox, Packet, Result, Share, Source, Step, counter};
use millrun_operators::process::{Failure, Spool, TaskCounters, retry};
use millrun_operators::sort::Sorter;

use super::shuffle::{Feed, Tally, encode, sort_plan};
use super::splits::Split;
use super::text::{Join, Rows};
use super::workspace::{Attempt, Role};
use super::{FRAMEWORK, JOB, Shared};
use crate::pipe::Ends;

const TALLY_WEIGHT: usize = 4;
const COMBINER_SORT_WEIGHT: usize = 2;

/// One of the actors that take the job's map tasks in turn.
pub struct MapTasks {
    job: Arc<Shared>,
    next_task: Arc<AtomicUsize>,
    spool: Share,
    tally_share: Share,
    combiner_share: Share,
    /// Without a combiner, lines are counted across this actor's tasks.
    tally: Option<Tally>,
}

/// The output of a successful attempt.
enum Mapped {
    /// The records of the split, unchanged. Nothing can fail and be retried there, so they need not wait.
    Identity,
    Lines(Spool),
    Combined(Spool),
}

impl MapTasks {
    /// Gives what makes each lane's actor.
    pub fn plan(job: &Arc<Shared>, spool: &Share, graph: &mut Graph) -> impl Fn(usize) -> Result<MapTasks> + use<> {
        let mut share = |weight, is_used| if is_used { graph.share(weight) } else { Share::fixed(0) };
        let tally_share = share(TALLY_WEIGHT, job.spec.parts > 0);
        let combiner_share = share(COMBINER_SORT_WEIGHT, job.spec.combiner.is_some());
        let (job, spool, next_task) = (job.clone(), spool.clone(), Arc::<AtomicUsize>::default());
        move |_| {
            let has_tally = job.spec.parts > 0 && job.spec.combiner.is_none();
            Ok(MapTasks {
                tally: has_tally.then(|| Tally::new(&job.spec, &tally_share, &job.context)).transpose()?,
                job: job.clone(),
                next_task: next_task.clone(),
                spool: spool.clone(),
                tally_share: tally_share.clone(),
                combiner_share: combiner_share.clone(),
            })
        }
    }

    fn run(&mut self, task: usize, split: &Split, out: &mut Outbox) -> Result<()> {
        let (job, spec) = (self.job.clone(), self.job.spec.clone());
        let (mapped, mut counters) = retry(&format!("map task {task} on {split}"), spec.map_attempts, |number| {
            job.count(JOB, "Launched map tasks", 1)?;
            job.count(JOB, "Failed map tasks", u64::from(number > 0))?;
            let mut counters = TaskCounters::default();
            let attempt = job.workspace.attempt(task, number, Some(split))?;
            let mut mapped = Mapped::Identity;
            if spec.mapper.is_some() {
                mapped = Mapped::Lines(self.map(split, &attempt, &mut counters, out)?);
            }
            if spec.combiner.is_some() {
                mapped = Mapped::Combined(self.combine(split, mapped, &attempt, &mut counters, out)?);
            }
            Ok((mapped, counters))
        })?;

        let output = spec.output_of(&spec.map_output);
        match mapped {
            Mapped::Combined(spool) => {
                spool.drain(|part, chunk| send(encode(&spec, &split_lines(chunk)?, None, Some(part))?.0, 0, out))?;
            }
            mapped => each_batch(&job, split, mapped, &mut counters, |lines| match &mut self.tally {
                Some(tally) => tally.push(Some(lines), |rows| send(rows, 0, out)).and_then(|()| out.check_running()),
                None => send(spec.map_output.rejoin(&lines, &output)?, task, out),
            })?,
        }
        job.context.counter(counter::INPUT_BYTES).add(split.length as usize);
        job.context.counter(counter::INPUT_ROWS).add(counters.get(FRAMEWORK, "Map input records") as usize);
        job.totals.lock().merge(&counters)
    }

    fn map(
        &self,
        split: &Split,
        attempt: &Attempt,
        counters: &mut TaskCounters,
        out: &Outbox,
    ) -> Result<Spool, Failure> {
        let Shared { spec, context, .. } = &*self.job;
        let mut reader = spec.records.open(split, context)?;
        let (mut spool, mut records) = (Spool::new(&self.spool, context), 0);
        let mut input = || {
            let Some(chunk) = reader.next()? else { return Ok(None) };
            if spec.map_input == Join::Value && spec.records.are_plain_lines(&chunk) {
                records += chunk.lines;
                return Ok(Some(chunk.bytes));
            }
            let mut text = Vec::with_capacity(2 * chunk.bytes.len());
            spec.records.each(&chunk, |key, value| {
                spec.map_input.put(key, value, &mut text);
                text.push(b'\n');
                records += 1;
            });
            Ok(Some(Buffer::from_vec(text)))
        };
        let ends = Ends {
            input: &mut input,
            output: &mut |chunk| spool.push(0, chunk.bytes),
            running: &mut || out.check_running(),
        };
        counters.merge(&attempt.run(Role::Mapper, ends)?)?;
        counters.add(FRAMEWORK, "Map input records", records as i64)?;
        Ok(spool)
    }

    /// Sorts the task's output, and runs the combiner once for each part that has any.
    fn combine(
        &self,
        split: &Split,
        mapped: Mapped,
        attempt: &Attempt,
        counters: &mut TaskCounters,
        out: &Outbox,
    ) -> Result<Spool, Failure> {
        let Shared { spec, context, .. } = &*self.job;
        let mut sorter = Sorter::new(sort_plan(spec.parts), self.combiner_share.clone(), context)?;
        let mut tally = Tally::new(spec, &self.tally_share, context)?;
        each_batch(&self.job, split, mapped, counters, |lines| {
            out.check_running()?;
            tally.push(Some(lines), |rows| sorter.push(rows))
        })?;
        tally.push(None, |rows| sorter.push(rows))?;
        counters.add(FRAMEWORK, "Map output bytes", tally.bytes as i64)?;

        let mut spool = Spool::new(&self.spool, context);
        for (part, cursor) in sorter.take_cursors()? {
            out.check_running()?;
            let (mut feed, mut printed) = (Feed::new(cursor, &spec.reduce_input), 0);
            let ends = Ends {
                input: &mut || feed.next(),
                output: &mut |chunk| {
                    printed += chunk.lines;
                    spool.push(part, chunk.bytes)
                },
                running: &mut || out.check_running(),
            };
            counters.merge(&attempt.run(Role::Combiner, ends)?)?;
            counters.add(FRAMEWORK, "Combine input records", feed.sorted.read.records as i64)?;
            counters.add(FRAMEWORK, "Combine output records", printed as i64)?;
        }
        Ok(spool)
    }
}

impl Source for MapTasks {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        let (spec, task) = (self.job.spec.clone(), self.next_task.fetch_add(1, Relaxed));
        if let Some(split) = spec.splits.get(task) {
            return self.run(task, split, out).map(|()| Step::More);
        }
        if let Some(mut tally) = self.tally.take() {
            tally.push(None, |rows| send(rows, 0, out))?;
            self.job.count(FRAMEWORK, "Map output bytes", tally.bytes)?;
        }
        Ok(Step::Done)
    }
}

/// Gives `take` the lines of the map's output, and counts them.
fn each_batch(
    job: &Shared,
    split: &Split,
    mapped: Mapped,
    counters: &mut TaskCounters,
    mut take: impl FnMut(BinaryViewArray) -> Result<()>,
) -> Result<()> {
    let mut count = 0;
    let mut take = |lines: BinaryViewArray| {
        count += lines.len() as i64;
        take(lines)
    };
    if let Mapped::Lines(spool) | Mapped::Combined(spool) = mapped {
        spool.drain(|_, chunk| take(split_lines(chunk)?))?;
    } else {
        let records = &job.spec.records;
        let mut reader = records.open(split, &job.context)?;
        let join = Join::Both(vec![records.identity_separator()]);
        while let Some(chunk) = reader.next()? {
            let mut lines = Rows::default();
            records.each(&chunk, |key, value| lines.push(|out| join.put(key, value, out)));
            take(lines.finish()?)?;
        }
        counters.add(FRAMEWORK, "Map input records", count)?;
    }
    counters.add(FRAMEWORK, "Map output records", count)
}

fn send(batch: RecordBatch, part: usize, out: &mut Outbox) -> Result<()> {
    out.send(Packet { part, ..Packet::new(batch) });
    out.wait_for_room()
}
