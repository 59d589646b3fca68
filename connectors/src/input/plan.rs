//! How each input of one run is read and decoded.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{Field, Schema};
use millrun_engine::{Context, Counter, Demand, Graph, Result, Stage, StageId, TEXT, counter, find_column};

use super::assemble::Assembly;
use super::columnar::{Columnar, Request};
use super::cut::{Framing, HEADROOM, LineFraming, WordFraming};
use super::decode::Decoding;
use super::entry::Entry;
use super::lines::LINE;
use super::scan::{Preamble, Scan};
use super::source::{LaneSource, Work};
use super::table::Table;
use crate::records::{Layout, Rejects};

/// Words take several times the room of their text, and all of it should stay in the L2 cache.
const WORD_BLOCK_BYTES: usize = 128 << 10;
/// With its headroom, a block is a size that allocators don't round up.
const BLOCK_BYTES: usize = (256 << 10) - HEADROOM;

/// How much text to read at a time.
pub(crate) fn block_bytes(words_only: bool, context: &Context) -> usize {
    context.batch_bytes().unwrap_or(if words_only { WORD_BLOCK_BYTES } else { BLOCK_BYTES })
}

/// A line is its own record.
static LINES: LazyLock<Schema> =
    LazyLock::new(|| Schema::new([LINE, Demand::RECORD].map(|name| Field::new(name, TEXT, true)).to_vec()));

/// What a look at an input has shown it to hold.
#[derive(Clone)]
pub(super) enum Content {
    Lines,
    Records(Arc<Layout>),
    Columns(Arc<Columnar>),
}

impl Framing for Layout {
    fn cut(&self, bytes: &[u8]) -> usize {
        Layout::cut(self, bytes).unwrap_or(0)
    }

    fn check_end(&self, last: &[u8]) -> Result<(), &'static str> {
        if self.is_cut_off(last) { Err("the JSON array is not closed, so the input is cut off") } else { Ok(()) }
    }

    fn advice(&self) -> &'static str {
        "look for a quote that is not closed, or allow more with --memory"
    }
}

/// What the source of one run reads.
pub(super) struct Reads {
    /// The inputs, in order.
    pub inputs: Vec<(Arc<Entry>, Content)>,
    pub demand: Demand,
    /// Whether a pipe may have to be read again.
    pub keep: bool,
    pub context: Context,
}

impl Reads {
    /// The input whose [`Entry::index`] is `index`.
    pub fn input(&self, index: usize) -> &(Arc<Entry>, Content) {
        &self.inputs[self.inputs.partition_point(|(entry, _)| entry.index < index)]
    }

    /// Adds the stage that reads the inputs. `request` says what is wanted of a columnar one.
    pub fn add_source(
        self: &Arc<Reads>,
        graph: &mut Graph,
        request: impl Fn(&Entry, &Schema) -> Result<Option<Request>> + Send + 'static,
    ) -> Result<StageId> {
        let sizes = self.inputs.iter().map(|(entry, _)| entry.size());
        self.context.expected_bytes().set(sizes.sum::<Option<u64>>().unwrap_or(0));
        let reads = self.clone();
        let readings = self.inputs.clone().into_iter().filter_map(move |(entry, content)| match content {
            Content::Lines => Some(reads.lines(entry).start()),
            Content::Records(layout) => Some(reads.records(entry, layout).start()),
            Content::Columns(file) => {
                Some(request(&entry, &file.schema).transpose()?.map(|request| file.start(request)))
            }
        });
        let work = Work::new(Box::new(readings), if self.demand.ordered { 1 } else { self.context.lanes() });
        let detail = match self.inputs.as_slice() {
            [] => "no files".to_string(),
            [(only, _)] => only.name.to_string(),
            [(first, _), rest @ ..] => format!("{} and {} more", first.name, rest.len()),
        };
        graph.source(Stage::new("source", detail), |_| Ok(LaneSource::new(&work)))
    }

    fn lines(&self, entry: Arc<Entry>) -> Scan {
        let scan = match self.demand.words_only {
            true => self.scan(entry, Arc::new(WordFraming), true),
            false => self.scan(entry, Arc::new(LineFraming), false),
        };
        Scan { line_counter: self.context.counter(counter::INPUT_ROWS), ..scan }
    }

    fn records(&self, entry: Arc<Entry>, layout: Arc<Layout>) -> Scan {
        let preamble = Preamble { bytes: layout.body_start() as u64, lines: layout.body_line() - 1 };
        Scan { preamble, ..self.scan(entry, layout, false) }
    }

    fn scan(&self, entry: Arc<Entry>, framing: Arc<dyn Framing>, words_only: bool) -> Scan {
        Scan {
            entry,
            framing,
            preamble: Preamble::default(),
            block_bytes: block_bytes(words_only, &self.context),
            max_record_bytes: self.context.max_record_bytes(),
            keep: self.keep,
            byte_counter: self.context.counter(counter::INPUT_BYTES),
            line_counter: Counter::default(),
        }
    }
}

/// What a run reads, and the table that it makes of that.
pub(super) struct Plan {
    pub reads: Arc<Reads>,
    pub table: Table,
    pub rejects: Rejects,
}

impl Plan {
    /// Adds the stage that reads the inputs.
    pub fn add_source(self: &Arc<Plan>, graph: &mut Graph) -> Result<StageId> {
        let plan = self.clone();
        self.reads.add_source(graph, move |entry, file| plan.request(entry, file).map(Some))
    }

    fn request(&self, entry: &Entry, file: &Schema) -> Result<Request> {
        let (assembly, schema) = (self.assembly(entry, file)?, &self.table.schema);
        let Reads { inputs, demand, context, .. } = &*self.reads;
        let constraints = demand.constraints.iter().filter_map(|constraint| {
            let place = find_column(schema, &constraint.column).ok()?;
            // The filter reads a marked column in a way of its own.
            let (field, mut constraint) = (schema.field(place), constraint.clone());
            constraint.sieve.take_if(|_| !field.metadata().is_empty());
            Some((assembly.source_of(place)?, field.data_type().clone(), constraint))
        });
        let (columns, lanes) = (assembly.columns(), context.lanes().div_ceil(inputs.len()));
        Ok(Request {
            columns,
            constraints: constraints.collect(),
            lanes,
            is_ordered: demand.ordered,
            context: context.clone(),
        })
    }

    fn assembly(&self, entry: &Entry, file: &Schema) -> Result<Assembly> {
        let Table { schema, shape } = &self.table;
        let constants = schema.fields().iter().map(|field| entry.folders.typed(field, shape).transpose());
        Assembly::new(schema, (&entry.name, file), constants.collect::<Result<_>>()?, &self.reads.demand)
    }

    /// What decodes the input whose [`Entry::index`] is `input`.
    pub fn decoding(&self, input: usize) -> Result<Decoding> {
        let (entry, content) = self.reads.input(input);
        Ok(match content {
            Content::Lines => Decoding::Lines(self.assembly(entry, &LINES)?),
            Content::Columns(file) => Decoding::Columns(self.assembly(entry, &file.schema)?),
            Content::Records(layout) => {
                Decoding::Records(Box::new(layout.decoder(&self.table.shape).with_constants(&entry.folders.0)))
            }
        })
    }
}
