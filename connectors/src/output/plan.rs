//! Picks the encoder and the sink for an [`Output`], and adds them to a graph.

use std::io::IsTerminal;

use arrow::datatypes::SchemaRef;
use millrun_engine::{Context, Error, Graph, Placement, Result, Route, Share, Sink, Stage, StageId, counter};

use super::columnar::{ArrowEncoder, Conformer};
use super::encode::{self, Deal, Encode, EncodeDealt, EncodeOperator, Unchanged};
use super::folder::{FolderSink, PartFiles};
use super::frame::Layout;
use super::lines::LineEncoder;
use super::objects::ObjectSink;
use super::parquet::ParquetEncoder;
use super::partition::{self, Partitioner};
use super::parts::PartNames;
use super::resumable::{self, Remembered, ResumableSink};
use super::rolling::RollingSink;
use super::single::{Device, DeviceSink, FileSink};
use super::table::TableSink;
use super::target::{Kind, Target};
use super::totals::{TotalsSink, TotalsTable};
use super::{Handover, NEEDS_END, Output};
use crate::Format;

/// The weight of the memory that an encoder holds rows in.
const ENCODER_WEIGHT: usize = 1;
/// About what a job takes for each column that it writes, and what it has beyond its limit.
const COLUMN_BYTES: usize = 24 << 10;
const PLAIN_COLUMN_BYTES: usize = 6 << 10;
const SPARE_BYTES: usize = 64 << 20;

/// What an [`Output`] is about to be given.
#[derive(Clone, Debug)]
pub struct Results {
    /// The columns.
    pub schema: SchemaRef,
    /// The number of parts. Every packet's part is less.
    pub parts: usize,
    /// Whether no reduce came before, which names the parts `part-m-…`.
    pub map_only: bool,
    /// Whether packets are to be written in the order of their sequence numbers.
    pub ordered: bool,
    /// The format to use if neither the user nor an extension names one.
    pub default_format: Format,
    /// Whether the job may never end, so that results must show as they come.
    pub stream: bool,
    /// If each row replaces the last one with its key: how a terminal shows them.
    pub running_totals: Option<TotalsTable>,
}

impl Output {
    /// Adds the stages that encode and write what `input` gives.
    #[doc(hidden)]
    pub fn plan(&self, graph: &mut Graph, input: StageId, results: &Results) -> Result<()> {
        #[cfg(feature = "kafka")]
        if self.kind == Kind::Kafka {
            return super::kafka::plan(self, &self.checked_topic()?, graph, input, results);
        }
        let target = self.checked_target()?;
        if matches!(target, Target::Device(Device::Stdout)) && self.suits_a_table(results) {
            return plan_table(graph, input, results);
        }
        let format = self.resolved_format(results.default_format);
        let codec = self.checked_codec(format)?;
        let visible = encode::without_twins(&results.schema)?;
        let (keys, schema) = partition::split_schema(&visible, &self.partition_by)?;
        check_fits(schema.fields().len(), results.map_only && !format.is_columnar(), graph.context())?;
        let rolls = results.stream && matches!(target, Target::Folder(_));
        let layout = match format {
            Format::Parquet => Layout::parquet(&schema, graph.context())?,
            // Only the stream format can be read before its end.
            Format::Arrow => Layout::arrow(&schema, self.names_arrow_stream() || results.stream && !rolls)?,
            _ => Layout::lines(&schema, format, codec)?,
        };
        let holds_rows = format == Format::Parquet || !keys.is_empty();
        let share = if holds_rows { graph.share(ENCODER_WEIGHT) } else { Share::fixed(0) };
        let placement = if matches!(target, Target::Device(_)) { Placement::Detached } else { Placement::Single };
        let seal = resumable::seal_of(&target).filter(|_| !results.stream);
        let mut sink = self.sink(target, layout, results, &share, graph.context())?;
        if let Some((seal, checkpoints)) = seal.zip(graph.context().checkpoints().cloned()) {
            sink = Box::new(Remembered { sink, seal, checkpoints });
        }

        let encoder = || -> Box<dyn Encode> {
            let conformer = || Conformer::new(&schema, format, rolls);
            match format {
                Format::Parquet => Box::new(ParquetEncoder::new(conformer(), share.clone())),
                Format::Arrow => Box::new(ArrowEncoder(conformer())),
                _ => Box::new(LineEncoder::new(&schema, format, codec, placement != Placement::Detached)),
            }
        };
        let by_folder = |next| -> Box<dyn Encode> {
            if keys.is_empty() { next } else { Box::new(Partitioner::new(keys.clone(), next, share.clone())) }
        };
        let detail =
            codec.map_or(format.name().to_string(), |codec| format!("{}.{}", format.name(), codec.extension()));
        let (encode, route) = if results.ordered && !keys.is_empty() && format.is_columnar() {
            // Cut by sequence number and again by folder, row groups would be tiny. So one actor spans the numbers, and
            // each folder's rows go on to one lane, in order.
            let lanes = graph.context().lanes();
            let (folders, _) =
                add_encoders(graph, input, "folders", results, true, || by_folder(Box::new(Deal(lanes))))?;
            let stage = Stage::new("encode", detail).after(folders, Route::Shuffle);
            (graph.operator(stage, |_| Ok(EncodeDealt(encoder())))?, Route::Gather)
        } else {
            add_encoders(graph, input, &detail, results, false, || by_folder(encoder()))?
        };
        let place =
            if self.kind == Kind::Stdout { Device::Stdout.to_string() } else { self.path.display().to_string() };
        graph.sink(Stage::new("sink", place).placed(placement).after(encode, route), sink);
        Ok(())
    }

    fn sink(
        &self,
        target: Target,
        layout: Layout,
        results: &Results,
        share: &Share,
        context: &Context,
    ) -> Result<Box<dyn Sink>> {
        Ok(match target {
            Target::Device(device) => Box::new(DeviceSink::new(device, layout)?),
            Target::Objects(objects) => {
                Box::new(ObjectSink::new(objects, self.part_names(results)?, layout, results, context)?)
            }
            Target::File(_) if results.stream => return Err(Error::Usage(NEEDS_END.into())),
            Target::File(file) => {
                let sink = FileSink::new(file, layout, self.overwrite)?;
                self.adopting(sink.staged().into(), sink, None)?
            }
            Target::Folder(folder) => {
                let files = PartFiles::new(&folder, layout, self.part_names(results)?, results.parts);
                if let Some(checkpoints) = context.checkpoints().filter(|_| results.stream) {
                    Box::new(ResumableSink::new(folder, files, self.overwrite, checkpoints)?)
                } else if results.stream {
                    Box::new(RollingSink::new(folder, files, self.overwrite)?)
                } else {
                    let sink = FolderSink::new(folder, files, self.overwrite)?;
                    let sink = if self.partition_by.is_empty() {
                        sink.with_empty_parts(!self.lazy)
                    } else {
                        sink.within(share.clone())
                    };
                    self.adopting(sink.staged().into(), sink, Some(results.parts.max(1)))?
                }
            }
        })
    }

    fn part_names(&self, results: &Results) -> Result<PartNames> {
        let format = self.resolved_format(results.default_format);
        let usual_prefix = if results.map_only { "part-m-" } else { "part-r-" };
        Ok(PartNames::new(self.part_prefix.as_deref().unwrap_or(usual_prefix), format, self.checked_codec(format)?))
    }

    fn names_arrow_stream(&self) -> bool {
        self.kind == Kind::File && self.path.extension().is_some_and(|name| name.eq_ignore_ascii_case("arrows"))
    }

    fn suits_a_table(&self, results: &Results) -> bool {
        let is_table = results.default_format != Format::Text || results.running_totals.is_some();
        let is_terminal = self.handover.as_ref().map_or_else(|| std::io::stdout().is_terminal(), Handover::is_terminal);
        is_table && self.named_format().is_none() && self.codec.is_none() && is_terminal
    }
}

/// Each column takes memory, however few the rows: more if they are reduced, or written in a columnar format.
fn check_fits(columns: usize, is_plain: bool, context: &Context) -> Result<()> {
    let most = context.memory().saturating_add(SPARE_BYTES) / if is_plain { PLAIN_COLUMN_BYTES } else { COLUMN_BYTES };
    if columns <= most {
        return Ok(());
    }
    Err(Error::Usage(format!("--memory has room to write {most} columns, not {columns}; raise it")))
}

fn plan_table(graph: &mut Graph, input: StageId, results: &Results) -> Result<()> {
    let schema = encode::without_twins(&results.schema)?;
    let screen = Device::Stdout.open()?;
    // An input of unknown size is a pipe, whose next rows may be long in coming.
    let may_trickle = results.map_only && graph.context().expected_bytes().get() == 0;
    let sink: Box<dyn Sink> = match results.running_totals {
        Some(table) => Box::new(TotalsSink::new(&schema, table, screen)),
        None => Box::new(TableSink::new(&schema, results.stream || may_trickle, screen)),
    };
    let (encode, route) = add_encoders(graph, input, "table", results, false, || Box::new(Unchanged))?;
    graph.sink(Stage::new("sink", "the terminal").placed(Placement::Detached).after(encode, route), sink);
    Ok(())
}

/// Adds the `encode` stage, on the lanes or as a `single` actor that takes its input in order, and gives the route
/// from there to the sink.
pub(super) fn add_encoders(
    graph: &mut Graph,
    input: StageId,
    detail: &str,
    results: &Results,
    single: bool,
    encoder: impl Fn() -> Box<dyn Encode>,
) -> Result<(StageId, Route)> {
    let stage = Stage::new("encode", detail);
    let stage = if single {
        stage.placed(Placement::Single).after(input, Route::Ordered)
    } else {
        // On a stream, a key's last row is its answer, so rows must not overtake each other on different lanes.
        let spreads = graph.width(input) < graph.context().lanes() && (results.ordered || !results.stream);
        stage.after(input, if spreads { Route::Spread } else { Route::Lane })
    };
    let sequenced = results.ordered && !single;
    let rows = graph.context().counter(counter::OUTPUT_ROWS);
    let encode = graph.operator(stage, |_| Ok(EncodeOperator::new(encoder(), sequenced, rows.clone())))?;
    Ok((encode, if sequenced { Route::Ordered } else { Route::Gather }))
}
