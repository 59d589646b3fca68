//! Where a job's results go.
//!
//! An `encode` actor on each lane turns batches into bytes, and one `sink` actor writes them. Every file is a header,
//! any number of encoded pieces, and a footer, so pieces from all lanes can share it.

mod cells;
mod columnar;
mod encode;
mod folder;
mod frame;
mod handover;
#[cfg(feature = "kafka")]
mod kafka;
mod lines;
mod objects;
mod parquet;
mod partition;
mod parts;
mod quoting;
mod resumable;
mod rolling;
mod scalars;
mod single;
mod staging;
mod table;
mod target;
#[cfg(test)]
mod tests;
mod topic;
mod totals;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use arrow::datatypes::SchemaRef;
use millrun_engine::{Context, Error, Graph, Placement, Result, Route, Share, Sink, Stage, StageId, counter};

use self::columnar::{ArrowEncoder, Conformer};
use self::encode::{Encode, EncodeOperator, Unchanged};
use self::folder::{FolderSink, PartFiles};
use self::frame::Layout;
pub use self::handover::{Depot, Handover};
use self::lines::LineEncoder;
use self::objects::ObjectSink;
use self::parquet::ParquetEncoder;
use self::partition::Partitioner;
use self::parts::PartNames;
pub use self::parts::REJECTED;
use self::resumable::{Remembered, ResumableSink};
use self::rolling::RollingSink;
use self::single::{Device, DeviceSink, FileSink};
use self::table::TableSink;
use self::target::{Kind, Target};
use self::totals::TotalsSink;
pub use self::totals::TotalsTable;
use crate::kafka::KafkaSettings;
use crate::{Codec, Format};

/// The weight of the memory that an encoder holds rows in.
const ENCODER_WEIGHT: usize = 1;

const NEEDS_END: &str = "an output file appears only when complete, and a stream may never end; \
                         give -o a folder, or redirect standard output";

/// A place for results, and the form that they take there.
///
/// A batch job's files appear whole or not at all, and existing output is refused unless [`Output::overwrite`] is set.
#[derive(Clone, Debug)]
pub struct Output {
    path: PathBuf,
    kind: Kind,
    format: Option<Format>,
    codec: Option<Codec>,
    overwrite: bool,
    partition_by: Vec<String>,
    part_prefix: Option<String>,
    lazy: bool,
    /// Whether it is the folder of a stream that resumes.
    is_resumed: bool,
    handover: Option<Handover>,
    kafka: KafkaSettings,
    key_columns: Option<usize>,
}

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
    fn new(path: &Path, kind: Kind) -> Output {
        Output {
            path: path.to_path_buf(),
            kind,
            format: None,
            codec: Codec::of_path(path),
            overwrite: false,
            partition_by: Vec::new(),
            part_prefix: None,
            lazy: false,
            is_resumed: false,
            handover: None,
            kafka: KafkaSettings::default(),
            key_columns: None,
        }
    }

    /// Standard output. A terminal gets an aligned table, unless a format is chosen or the results are lines.
    pub fn stdout() -> Output {
        Output::new(Path::new(""), Kind::Stdout)
    }

    /// One file, or a device or pipe. Its extension gives the format and the codec.
    pub fn file(path: impl AsRef<Path>) -> Output {
        Output::new(path.as_ref(), Kind::File)
    }

    /// A folder with a file for each part, and then `_SUCCESS`.
    pub fn dir(path: impl AsRef<Path>) -> Output {
        Output::new(path.as_ref(), Kind::Folder)
    }

    /// What `-o` means: standard output for `-`, a file if the extension names a [`Format`] or a [`Codec`], else a
    /// folder. A path that exists stays what it is, and one that ends in `/` is a folder. `kafka://BROKERS/TOPIC`
    /// gets a message for each row.
    pub fn path(path: impl AsRef<Path>) -> Output {
        Output::new(path.as_ref(), Kind::of(path.as_ref()))
    }

    /// Chooses the format, whatever the extension says.
    pub fn format(mut self, format: Format) -> Output {
        self.format = Some(format);
        self
    }

    /// Compresses each file. Parquet and Arrow files take no codec.
    pub fn codec(mut self, codec: Codec) -> Output {
        self.codec = Some(codec);
        self
    }

    /// Compresses nothing, whatever the extension says.
    pub fn uncompressed(mut self) -> Output {
        self.codec = None;
        self
    }

    /// Replaces existing output once the job has succeeded. A folder is replaced only if it holds nothing but parts.
    pub fn overwrite(mut self) -> Output {
        self.overwrite = true;
        self
    }

    /// Writes the parts under `key=value` folders, one level for each column. The files leave these columns out.
    pub fn partition_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Output {
        self.partition_by = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Starts the names of parts with `prefix`, in place of `part-r-` or `part-m-`.
    pub fn part_prefix(mut self, prefix: impl Into<String>) -> Output {
        self.part_prefix = Some(prefix.into());
        self
    }

    /// Writes no file for a part without rows.
    pub fn lazy(mut self) -> Output {
        self.lazy = true;
        self
    }

    /// This output as a job that takes checkpoints sees it: what an earlier run of that job wrote is not in its way.
    #[doc(hidden)]
    pub fn for_job(&self, context: &Context) -> Result<Output> {
        let Some(checkpoints) = context.checkpoints() else { return Ok(self.clone()) };
        context.identify("the output", if self.kind == Kind::Folder { "a folder" } else { "no folder" })?;
        self.format.iter().try_for_each(|format| context.identify("--output-format", format.name()))?;
        if !self.partition_by.is_empty() {
            context.identify("--partition-by", self.partition_by.join(","))?;
        }
        let Ok(target) = Target::resolve(&self.path, self.kind) else { return Ok(self.clone()) };
        if let (Target::Folder(folder), Ok(own)) = (&target, checkpoints.folder().canonicalize())
            && own.starts_with(&folder.place.real)
        {
            let place = checkpoints.folder().display();
            return Err(Error::Usage(format!(
                "the checkpoint folder {place} is in the output folder; put it beside that"
            )));
        }
        let seal = resumable::seal_of(&target);
        let was_written = seal.map_or(Ok(false), |seal| resumable::was_written(&seal, checkpoints))?;
        let is_resumed =
            matches!(&target, Target::Folder(folder) if resumable::is_resumed(&folder.place.real, checkpoints));
        Ok(Output { overwrite: self.overwrite || was_written, is_resumed, ..self.clone() })
    }

    /// Refuses existing output, and settings that don't go together, before any work is done.
    pub fn check(&self) -> Result<()> {
        if self.kind == Kind::Kafka { self.checked_topic().map(drop) } else { self.checked_target().map(drop) }
    }

    /// The chosen format, else the one that the extension names, else `default`.
    pub fn resolved_format(&self, default: Format) -> Format {
        self.named_format().unwrap_or(default)
    }

    /// Whether even a batch job's rows can't be taken back once written, as on standard output, a pipe or a device.
    pub fn is_visible_early(&self) -> bool {
        self.kind == Kind::Kafka || matches!(Target::resolve(&self.path, self.kind), Ok(Target::Device(_)))
    }

    /// Why it can't take a stream, if it can't.
    pub fn refuses_streams(&self) -> Option<&'static str> {
        matches!(Target::resolve(&self.path, self.kind), Ok(Target::File(_))).then_some(NEEDS_END)
    }

    /// The folder that parts are written to, if the output is one.
    pub fn folder(&self) -> Option<&Path> {
        (self.kind == Kind::Folder).then_some(&self.path)
    }

    /// Adds the stages that encode and write what `input` gives.
    pub fn plan(&self, graph: &mut Graph, input: StageId, results: &Results) -> Result<()> {
        #[cfg(feature = "kafka")]
        if self.kind == Kind::Kafka {
            return kafka::plan(self, &self.checked_topic()?, graph, input, results);
        }
        let target = self.checked_target()?;
        if matches!(target, Target::Device(Device::Stdout)) && self.suits_a_table(results) {
            return plan_table(graph, input, results);
        }
        let format = self.resolved_format(results.default_format);
        let codec = self.checked_codec(format)?;
        let visible = encode::without_twins(&results.schema)?;
        let (keys, schema) = partition::split_schema(&visible, &self.partition_by)?;
        let rolls = results.stream && matches!(target, Target::Folder(_));
        let layout = match format {
            Format::Parquet => Layout::parquet(&schema)?,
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
            let encoder: Box<dyn Encode> = match format {
                Format::Parquet => Box::new(ParquetEncoder::new(conformer(), share.clone())),
                Format::Arrow => Box::new(ArrowEncoder(conformer())),
                _ => Box::new(LineEncoder::new(&schema, format, codec, placement != Placement::Detached)),
            };
            if keys.is_empty() { encoder } else { Box::new(Partitioner::new(keys.clone(), encoder, share.clone())) }
        };
        // Cut by sequence number and again by folder, row groups would be tiny; one encoder can span the numbers.
        let single = results.ordered && !keys.is_empty() && format.is_columnar();
        let detail =
            codec.map_or(format.name().to_string(), |codec| format!("{}.{}", format.name(), codec.extension()));
        let (encode, route) = add_encoders(graph, input, &detail, results, single, encoder)?;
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

    fn checked_target(&self) -> Result<Target> {
        let mut target = Target::resolve(&self.path, self.kind)?;
        if !self.partition_by.is_empty() && self.kind != Kind::Folder {
            return Err(Error::Usage("--partition-by writes folders; give -o a folder".into()));
        }
        if let Some(prefix) = &self.part_prefix {
            parts::check_prefix(prefix)?;
        }
        self.checked_codec(self.resolved_format(Format::Text))?;
        match &mut target {
            Target::Device(_) => {}
            Target::Objects(objects) => {
                objects.own_prefix.clone_from(&self.part_prefix);
                (objects.overwrite, objects.empty_parts) = (self.overwrite, !self.lazy && self.partition_by.is_empty());
                objects.handover.clone_from(&self.handover);
                objects.check()?;
            }
            Target::File(file) => file.check(self.overwrite)?,
            Target::Folder(folder) => {
                folder.own_prefix.clone_from(&self.part_prefix);
                if !self.is_resumed {
                    folder.check(self.overwrite)?;
                }
            }
        }
        Ok(target)
    }

    fn checked_codec(&self, format: Format) -> Result<Option<Codec>> {
        match self.codec {
            Some(codec) if format.is_columnar() => Err(Error::Usage(format!(
                "other programs can't read {} files that are packed as .{}; leave the compression out",
                format.name(),
                codec.extension()
            ))),
            codec => Ok(codec),
        }
    }

    fn named_format(&self) -> Option<Format> {
        self.format.or_else(|| if self.kind == Kind::Kafka { Some(Format::Jsonl) } else { Format::of_path(&self.path) })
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
fn add_encoders(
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
