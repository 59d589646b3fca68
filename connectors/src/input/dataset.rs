//! The files of an input, and the stages that read them.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use millrun_engine::{
    Context, Demand, Error, Graph, Operator, Origin, Outbox, Packet, Result, Route, Stage, StageId, TEXT, counter,
    find_column,
};

use super::Input;
use super::cut::{Framing, LineFraming, WordFraming};
use super::entry::Entry;
use super::lines::{LINE, Utf8};
use super::scan::{Preamble, Scan};
use super::source::{LaneSource, Work};
use crate::Format;

/// Words take several times the room of their text, and all of it should stay in the L2 cache.
const WORD_BLOCK_BYTES: usize = 64 << 10;
const BLOCK_BYTES: usize = 256 << 10;

/// An [`Input`] whose files have been listed.
pub struct Dataset {
    entries: Vec<Arc<Entry>>,
    context: Context,
}

impl Dataset {
    pub(super) fn new(input: &Input, entries: Vec<Arc<Entry>>, context: &Context) -> Result<Dataset> {
        let Input { delimiter, columns, types, decimal_comma, null, pattern, bad_rows, .. } = input;
        let for_tables = delimiter.is_some() || columns.is_some() || types.is_some() || *decimal_comma;
        let for_rows = null.is_some() || pattern.is_some() || bad_rows.is_some();
        if for_tables || for_rows || entries.iter().any(|entry| entry.format != Format::Text) {
            return Err(Error::Usage("only plain text can be read".into()));
        }
        Ok(Dataset { entries, context: context.clone() })
    }

    /// The format of the files: a columnar one, if any is.
    pub fn format(&self) -> Format {
        Format::Text
    }

    /// Whether some input can be read only once.
    pub fn is_pipe(&self) -> bool {
        self.entries.iter().any(|entry| entry.size().is_none())
    }

    /// Adds a source and a decoder on each lane, and gives the decoders' stage and the schema of their rows.
    pub fn plan(&mut self, demand: &Demand, graph: &mut Graph) -> Result<(StageId, SchemaRef)> {
        let schema = Arc::new(Schema::new(vec![Field::new(LINE, TEXT, true)]));
        demand.columns.iter().try_for_each(|(name, _)| find_column(&schema, name).map(drop))?;
        let (context, words_only) = (self.context.clone(), demand.words_only);
        let framing: Arc<dyn Framing> = if words_only { Arc::new(WordFraming) } else { Arc::new(LineFraming) };
        let block_bytes = context.batch_bytes().unwrap_or(if words_only { WORD_BLOCK_BYTES } else { BLOCK_BYTES });
        context.expected_bytes().set(self.entries.iter().map(|entry| entry.size()).sum::<Option<u64>>().unwrap_or(0));
        let readings = self.entries.clone().into_iter().map(move |entry| {
            let scan = Scan {
                entry,
                framing: framing.clone(),
                preamble: Preamble::default(),
                block_bytes,
                max_record_bytes: context.max_record_bytes(),
                keep: false,
                byte_counter: context.counter(counter::INPUT_BYTES),
                line_counter: context.counter(counter::INPUT_ROWS),
            };
            scan.start()
        });
        let work = Work::new(Box::new(readings), if demand.ordered { 1 } else { self.context.lanes() });
        let files = format!("{} files", self.entries.len());
        let source = graph.source(Stage::new("source", files), |_| Ok(LaneSource::new(&work)))?;
        let stage = Stage::new("decode", "text").after(source, Route::Lane);
        Ok((graph.operator(stage, |_| Ok(DecodeText { schema: schema.clone(), words_only }))?, schema))
    }

    /// Whether the types of the demanded columns hold for all the input, so that no [`Error::Misfit`] can happen.
    pub fn is_settled(&mut self, _demand: &Demand) -> Result<bool> {
        Ok(true)
    }

    /// Reads all the input to settle the types of the demanded columns.
    pub fn survey(&mut self, _demand: &Demand) -> Result<()> {
        Ok(())
    }

    /// Publishes the file of bad rows, once the job has succeeded.
    pub fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

struct DecodeText {
    schema: SchemaRef,
    words_only: bool,
}

impl Operator for DecodeText {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let origin = packet.origin.clone().ok_or_else(|| Error::Data("a chunk has no origin".into()))?;
        let take = |text: Utf8, origin| {
            let lines = if self.words_only { text.whole() } else { text.lines() };
            let batch = RecordBatch::try_new(self.schema.clone(), vec![Arc::new(lines)])?;
            out.send(Packet { batch, sequence: packet.sequence, part: 0, origin: Some(origin) });
            Ok(())
        };
        let refuse = |_: &[u8], Origin { name, line, .. }: &Origin| {
            Err(Error::Data(format!("{name}, line {line}: the text is not UTF-8; name its encoding with --encoding")))
        };
        Utf8::runs(packet.bytes()?, origin, take, refuse)
    }
}
