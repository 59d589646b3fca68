//! How each input of one run is read and decoded.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{Field, Schema, SchemaRef};
use millrun_engine::{Context, Demand, Graph, Result, Stage, StageId, TEXT, counter, find_column};

use super::assemble::Assembly;
use super::columnar::{Columnar, Request};
use super::cut::{Framing, LineFraming, WordFraming};
use super::decode::Decoding;
use super::entry::Entry;
use super::lines::LINE;
use super::scan::{Preamble, Scan};
use super::source::{LaneSource, Reading, Work};

/// Words take several times the room of their text, and all of it should stay in the L2 cache.
const WORD_BLOCK_BYTES: usize = 64 << 10;
const BLOCK_BYTES: usize = 256 << 10;

static LINES: LazyLock<Schema> =
    LazyLock::new(|| Schema::new([LINE, Demand::RECORD].map(|name| Field::new(name, TEXT, true)).to_vec()));

/// What a look at an input has shown it to hold.
#[derive(Clone)]
pub(super) enum Content {
    Lines,
    Columns(Arc<Columnar>),
}

pub(super) struct Plan {
    /// The inputs to read, in order.
    pub inputs: Vec<(Arc<Entry>, Content)>,
    pub demand: Demand,
    pub schema: SchemaRef,
    pub context: Context,
}

impl Plan {
    /// Adds the stage that reads the inputs.
    pub fn add_source(self: &Arc<Plan>, graph: &mut Graph) -> Result<StageId> {
        let sizes = self.inputs.iter().map(|(entry, _)| entry.size());
        self.context.expected_bytes().set(sizes.sum::<Option<u64>>().unwrap_or(0));
        let plan = self.clone();
        let readings = (0..self.inputs.len()).map(move |index| plan.reading(&plan.inputs[index]));
        let work = Work::new(Box::new(readings), if self.demand.ordered { 1 } else { self.context.lanes() });
        let detail = match self.inputs.as_slice() {
            [] => "no files".to_string(),
            [(only, _)] => only.name.to_string(),
            [(first, _), rest @ ..] => format!("{} and {} more", first.name, rest.len()),
        };
        graph.source(Stage::new("source", detail), |_| Ok(LaneSource::new(&work)))
    }

    fn reading(&self, (entry, content): &(Arc<Entry>, Content)) -> Result<Reading> {
        let context = &self.context;
        let scan = |framing: Arc<dyn Framing>, block_bytes| Scan {
            entry: entry.clone(),
            framing,
            preamble: Preamble::default(),
            block_bytes: context.batch_bytes().unwrap_or(block_bytes),
            max_record_bytes: context.max_record_bytes(),
            keep: false,
            byte_counter: context.counter(counter::INPUT_BYTES),
            line_counter: context.counter(counter::INPUT_ROWS),
        };
        match content {
            Content::Lines if self.demand.words_only => scan(Arc::new(WordFraming), WORD_BLOCK_BYTES).start(),
            Content::Lines => scan(Arc::new(LineFraming), BLOCK_BYTES).start(),
            Content::Columns(file) => Ok(file.clone().start(self.request(&self.assembly(&file.schema)))),
        }
    }

    fn request(&self, assembly: &Assembly) -> Request {
        let constraints = self.demand.constraints.iter().filter_map(|constraint| {
            let place = find_column(&self.schema, &constraint.column).ok()?;
            Some((assembly.source_of(place)?, self.schema.field(place).data_type().clone(), constraint.clone()))
        });
        Request {
            columns: assembly.columns(),
            constraints: constraints.collect(),
            lanes: self.context.lanes().div_ceil(self.inputs.len()),
            context: self.context.clone(),
        }
    }

    fn assembly(&self, file: &Schema) -> Assembly {
        Assembly::new(&self.schema, file, vec![None; self.schema.fields().len()], &self.demand)
    }

    /// What decodes the input whose [`Entry::index`] is `input`.
    pub fn decoding(&self, input: usize) -> Result<Decoding> {
        let (_, content) = &self.inputs[self.inputs.partition_point(|(entry, _)| entry.index < input)];
        Ok(match content {
            Content::Lines => Decoding::Lines { assembly: self.assembly(&LINES), words_only: self.demand.words_only },
            Content::Columns(file) => Decoding::Columns(self.assembly(&file.schema)),
        })
    }
}
