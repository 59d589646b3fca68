//! Passes rows through another program, as lines.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::buffer::Buffer;
use arrow::compute::cast;
use arrow::datatypes::{Field, Schema, SchemaRef};
use millrun_connectors::{Block, Chunk, Cutter, LINE, LineFraming, split_lines};
use millrun_engine::{
    Context, Error, Operator, Origin, Outbox, Packet, Placement, Rest, Result, Route, Share, Stage, TEXT,
};
use millrun_operators::process::{Failure, Pipes, Program, Spool, TaskCounters, retry};

use crate::Pipeline;
use crate::plan::{Flow, Wants};

/// The input of one process. It is fixed, so that the number of lanes can't change what a program sees.
const TASK_BYTES: usize = 4 << 20;

/// The weight of a [`Spool`]'s claim on memory.
pub(crate) const SPOOL_WEIGHT: usize = 1;

impl Pipeline {
    /// Maps rows through a `program`, which reads a line for each, with tabs between the columns. The lines that it
    /// prints are the new column `line`, in order. The input can't be a stream. A line break within a value fails the
    /// job, and so does a tab if there are several columns.
    ///
    /// Each 4 MiB of lines gets a process of its own, and up to four attempts. For a program that is to combine or
    /// reduce, see [`Streaming`](crate::Streaming).
    ///
    /// ```
    /// use millrun::{Input, Pipeline, Program};
    ///
    /// let shouted = Pipeline::read(Input::text("LICENSE-MIT")).pipe(Program::new("tr").args(["a-z", "A-Z"]));
    /// assert_eq!(shouted.filter("line like 'PERMISSION IS %'").collect()?[0].num_rows(), 1);
    /// # Ok::<(), millrun::Error>(())
    /// ```
    pub fn pipe(self, program: Program) -> Pipeline {
        self.then(move |input, wants, planner| {
            let mut spelled = Wants { shows_types: false, ..Wants::everything(wants.demand.misfit) };
            spelled.demand.rest = Rest::Spelled { kinds: false };
            let flow = input(spelled, planner)?;
            if flow.stream.is_some() {
                return Err(Error::Usage(format!("{program} can't map a stream: its lines would lose their times")));
            }
            let stage = Stage::new("splitter", "lines for each process").placed(Placement::Single);
            let splitter = planner.graph.operator(stage.after(flow.stage, flow.gather()), |_| {
                Ok(MakeTasks { columns: flow.shown_columns(), text: Vec::new(), tasks: 0 })
            })?;
            let (context, share) = (planner.context(), planner.graph.share(SPOOL_WEIGHT));
            let schema = Arc::new(Schema::new(vec![Field::new(LINE, TEXT, false)]));
            let stage = Stage::new("map", program.to_string()).placed(Placement::Threads);
            let stage = planner.graph.operator(stage.after(splitter, Route::Spread), |_| {
                let (program, schema) = (program.clone(), schema.clone());
                Ok(RunTasks { program, schema, share: share.clone(), context: context.clone() })
            })?;
            Ok(Flow {
                stage,
                schema,
                parts: 1,
                ordered: true,
                row_groups: false,
                plain: true,
                whole_lines: false,
                ..flow
            })
        })
    }
}

struct MakeTasks {
    columns: Vec<usize>,
    text: Vec<u8>,
    tasks: u64,
}

impl Operator for MakeTasks {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let columns = self.columns.iter().map(|&column| cast(packet.batch.column(column), &TEXT));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let columns: Vec<_> = columns.iter().map(|column| column.as_string_view()).collect();
        let separator = if columns.len() > 1 { b'\t' } else { b'\n' };
        for row in 0..packet.batch.num_rows() {
            for (index, column) in columns.iter().enumerate() {
                self.text.extend((index > 0).then_some(b'\t'));
                let value = if column.is_valid(row) { column.value(row).as_bytes() } else { b"" };
                if memchr::memchr2(b'\n', separator, value).is_some() {
                    let name = packet.batch.schema_ref().field(self.columns[index]).name();
                    return Err(Error::Data(format!(
                        "column '{name}' holds a tab or a line break, which the program would take for the end of \
                         the value; select it with those replaced"
                    )));
                }
                self.text.extend_from_slice(value);
            }
            self.text.push(b'\n');
            if self.text.len() >= TASK_BYTES {
                self.end(out)?;
            }
        }
        Ok(())
    }

    fn passed(&mut self, _: u64, _: &mut Outbox) -> Result<()> {
        Ok(())
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        if !self.text.is_empty() {
            self.text.shrink_to_fit();
            let text = Packet::batch_of_bytes(std::mem::take(&mut self.text))?;
            out.send(Packet { sequence: self.tasks, ..Packet::new(text) });
            out.pass(self.tasks);
            self.tasks += 1;
        }
        Ok(())
    }
}

struct RunTasks {
    program: Program,
    schema: SchemaRef,
    share: Share,
    context: Context,
}

impl Operator for RunTasks {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let (spool, counters) = retry(&format!("task {}", packet.sequence), Program::ATTEMPTS, |_| {
            let (mut text, mut spool) = (Some(packet.bytes()?), Spool::new(&self.share, &self.context));
            let ends = Ends {
                input: &mut || Ok(text.take()),
                output: &mut |chunk| spool.push(0, chunk.bytes),
                running: &mut || out.check_running(),
            };
            ends.run(&self.program, &self.context).map(|counters| (spool, counters))
        })?;
        for (group, name, amount) in counters.iter() {
            self.context.counter(&format!("{group}: {name}")).add(amount as usize);
        }
        spool.drain(|_, chunk| {
            let not_text = |_| Error::Data(format!("{} printed a line that is not UTF-8", self.program));
            let lines = split_lines(chunk)?.to_string_view().map_err(not_text)?;
            out.send(packet.with(RecordBatch::try_new(self.schema.clone(), vec![Arc::new(lines)])?));
            out.wait_for_room()
        })
    }
}

/// What one attempt of a program reads, and what takes the lines that it prints.
pub(crate) struct Ends<'a> {
    pub input: &'a mut dyn FnMut() -> Result<Option<Buffer>>,
    pub output: &'a mut dyn FnMut(Chunk) -> Result<()>,
    /// Fails once the job has ended.
    pub running: &'a mut dyn FnMut() -> Result<()>,
}

impl Ends<'_> {
    pub fn run(self, program: &Program, context: &Context) -> Result<TaskCounters, Failure> {
        let origin = Origin { name: format!("the output of {program}").into(), input: 0, offset: 0, line: 1 };
        let cutter = Cutter::new(Arc::new(LineFraming), origin, context.max_record_bytes());
        let mut pipes = LinePipes { ends: self, cutter };
        let counters = program.run(&mut pipes)?;
        pipes.cut(&[], true)?;
        Ok(counters)
    }
}

struct LinePipes<'a> {
    ends: Ends<'a>,
    cutter: Cutter,
}

impl LinePipes<'_> {
    fn cut(&mut self, bytes: &[u8], last: bool) -> Result<()> {
        self.cutter.push(Block::copy_of(bytes), last)?.map_or(Ok(()), &mut self.ends.output)
    }
}

impl Pipes for LinePipes<'_> {
    fn input(&mut self) -> Result<Option<Buffer>> {
        (self.ends.input)()
    }

    fn output(&mut self, bytes: &[u8]) -> Result<()> {
        self.cut(bytes, false)
    }

    fn check_running(&mut self) -> Result<()> {
        (self.ends.running)()
    }
}
