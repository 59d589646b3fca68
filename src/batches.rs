//! Mappers of whole Arrow batches.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use millrun_connectors::LINE;
use millrun_engine::{
    BoxError, Context, Counter, Demand, Error, Operator, Outbox, Packet, Result, Stage, Usage, counter, find_column,
};
use millrun_operators::words::Tokenizer;

use crate::plan::{Flow, Plan, Planner, Wants};
use crate::time::carried;

/// Turns each batch into another. Every lane gets a clone, for which it calls `setup`, then `map`, then `cleanup`.
pub trait BatchMapper: Clone + Send + 'static {
    /// The columns that it reads, in the order in which it gets them, and how it uses them. By default it gets all.
    fn columns(&self) -> Option<Vec<(String, Usage)>> {
        None
    }

    /// The schema of its results. By default, it is that of what a clone makes of an empty batch.
    fn schema(&self, input: &SchemaRef) -> Result<SchemaRef, BoxError> {
        Ok(self.clone().map(&RecordBatch::new_empty(input.clone()))?.schema())
    }

    /// Whether it only looks at words. Plain text then comes in rows of many lines, or of part of a very long one.
    fn reads_only_words(&self) -> bool {
        false
    }

    /// Whether it gives each row that it makes the columns after its own [`columns`](BatchMapper::columns), of the row
    /// that it came from. Only then can it come between an event time and its window.
    fn repeats_further_columns(&self) -> bool {
        false
    }

    /// What a checkpoint knows it by, if anything. One that was taken with another text is refused.
    fn identity(&self) -> Option<String> {
        None
    }

    /// Runs before the first batch.
    fn setup(&mut self, _context: &Context) -> Result<(), BoxError> {
        Ok(())
    }

    /// Maps one batch.
    fn map(&mut self, batch: &RecordBatch) -> Result<RecordBatch, BoxError>;

    /// Runs after the last batch.
    fn cleanup(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct MapFn<F>(pub F);

impl<F: FnMut(&RecordBatch) -> Result<RecordBatch, BoxError> + Clone + Send + 'static> BatchMapper for MapFn<F> {
    fn map(&mut self, batch: &RecordBatch) -> Result<RecordBatch, BoxError> {
        self.0(batch)
    }
}

/// Splits text into one column, `word`, in Unicode normal form C.
#[derive(Clone)]
pub struct Words {
    column: String,
    lowercase: bool,
    is_unicode: bool,
    tokenizer: Tokenizer,
}

impl Words {
    fn new(lowercase: bool) -> Words {
        Words { column: LINE.into(), lowercase, is_unicode: false, tokenizer: Tokenizer::new(lowercase, false) }
    }

    /// The words between Unicode white space, lower-cased as by [`str::to_lowercase`].
    pub fn lowercase() -> Words {
        Words::new(true)
    }

    /// The words between Unicode white space, in the case that they have.
    pub fn keep_case() -> Words {
        Words::new(false)
    }

    /// Splits at the word boundaries of UAX #29 instead, and drops punctuation.
    pub fn unicode(self) -> Words {
        Words { is_unicode: true, tokenizer: Tokenizer::new(self.lowercase, true), ..self }
    }

    /// Splits this column of a table, not the lines of a text.
    pub fn of_column(self, name: impl Into<String>) -> Words {
        Words { column: name.into(), ..self }
    }
}

impl BatchMapper for Words {
    fn identity(&self) -> Option<String> {
        let case = if self.lowercase { "in lower case" } else { "in their own case" };
        let rule = if self.is_unicode { "by UAX #29" } else { "between white space" };
        Some(format!("the words of {} {rule}, {case}", self.column))
    }

    fn columns(&self) -> Option<Vec<(String, Usage)>> {
        Some(vec![(self.column.clone(), Usage::Text)])
    }

    fn reads_only_words(&self) -> bool {
        true
    }

    fn repeats_further_columns(&self) -> bool {
        true
    }

    fn map(&mut self, batch: &RecordBatch) -> Result<RecordBatch, BoxError> {
        Ok(self.tokenizer.apply(batch)?)
    }
}

pub(crate) fn plan<M: BatchMapper>(mapper: &M, input: &mut Plan, wants: Wants, planner: &mut Planner) -> Result<Flow> {
    let (columns, words_only) = (mapper.columns(), mapper.reads_only_words());
    let mut upstream = Wants::everything(wants.demand.misfit);
    if let Some(columns) = &columns {
        upstream.demand = Demand { words_only, misfit: wants.demand.misfit, ..Demand::default() };
        columns.iter().for_each(|(name, usage)| upstream.demand.add(name, *usage));
    }
    upstream.demand.ordered = wants.demand.ordered;
    mapper.identity().iter().try_for_each(|text| planner.context().identify("a map of", text))?;
    let flow = input(upstream, planner)?;
    let mut read: Vec<usize> = match columns {
        Some(columns) => columns.iter().map(|(name, _)| find_column(&flow.schema, name)).collect::<Result<_>>()?,
        None => flow.shown_columns(),
    };
    if mapper.repeats_further_columns() {
        read.extend(carried::columns(&flow.schema));
    } else if flow.schema.index_of(carried::TIME).is_ok() {
        return Err(Error::Usage("a mapper of batches would lose each row's time; call event_time after it".into()));
    }
    let schema = mapper.schema(&Arc::new(flow.schema.project(&read)?))?;
    let context = planner.context();
    // Where a row is not a line, the source's count of lines stands for the rows that go in.
    let counts_input = !(words_only && flow.whole_lines);
    let stage = Stage::new("map", if words_only { "words" } else { "batches" });
    planner.then(Flow { schema, plain: words_only, row_groups: false, ..flow }, stage, |_| {
        let [input_rows, output_rows] = [counter::MAP_INPUT, counter::MAP_OUTPUT].map(|name| context.counter(name));
        let (mapper, read, context) = (mapper.clone(), read.clone(), context.clone());
        Ok(MapBatches { mapper, read, context, is_set_up: false, counts_input, input_rows, output_rows })
    })
}

struct MapBatches<M> {
    mapper: M,
    read: Vec<usize>,
    context: Context,
    is_set_up: bool,
    counts_input: bool,
    input_rows: Counter,
    output_rows: Counter,
}

impl<M: BatchMapper> MapBatches<M> {
    fn set_up(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_set_up, true) {
            self.mapper.setup(&self.context)?;
        }
        Ok(())
    }
}

impl<M: BatchMapper> Operator for MapBatches<M> {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        self.set_up()?;
        let batch = self.mapper.map(&packet.batch.project(&self.read)?)?;
        self.input_rows.add(if self.counts_input { packet.batch.num_rows() } else { 0 });
        self.output_rows.add(batch.num_rows());
        out.send(Packet { batch, ..packet });
        Ok(())
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        self.set_up()?;
        if !self.counts_input {
            self.input_rows.set(self.context.counter(counter::INPUT_ROWS).get());
        }
        Ok(self.mapper.cleanup()?)
    }
}
