//! What a job's flags and properties come to.

use std::time::Duration;

use millrun_connectors::{Codec, Format, Output};
use millrun_engine::Error;
use millrun_operators::partition::MAX_PARTS;
use millrun_operators::process::Program;

use super::fields::{KeyFields, Partitioner};
use super::listing::{self, Subfolders, local_path};
use super::properties::{INPUT_FORMAT, OUTPUT_FORMAT, PARTITIONER, Properties, REDUCES, is_class};
use super::splits::{self, Keys, Records, Split};
use super::text::{Cut, Join};
use super::workspace::Shipped;
use super::{Refusal, Streaming};

/// Properties that would change the result in ways that we can't follow.
const UNSUPPORTED: &[&str] = &[
    "aggregate.max.num.unique.values",
    "mapreduce.input.linerecordreader.line.maxlength",
    "mapreduce.input.pathFilter.class",
    "mapreduce.job.cache.archives",
    "mapreduce.job.combine.class",
    "mapreduce.job.inputformat.class",
    "mapreduce.job.map.class",
    "mapreduce.job.outputformat.class",
    "mapreduce.job.partitioner.class",
    "mapreduce.job.reduce.class",
    "stream.io.identifier.resolver.class",
    "stream.recordreader.class",
];

const TIMEOUT: &str = "mapreduce.task.timeout";
const MAPS: &str = "mapreduce.job.maps";

pub enum Reducer {
    Identity,
    Aggregate,
    Command(String),
}

pub struct Spec {
    pub splits: Vec<Split>,
    pub records: Records,
    /// Without a command, the records are the map's output.
    pub mapper: Option<String>,
    pub combiner: Option<String>,
    pub reducer: Reducer,
    /// The number of reduce tasks, which may be none.
    pub parts: usize,
    pub map_input: Join,
    pub map_output: Cut,
    pub reduce_input: Join,
    pub reduce_output: Cut,
    pub partitioner: Partitioner,
    pub order: KeyFields,
    pub output: Output,
    pub output_separator: Vec<u8>,
    pub map_attempts: usize,
    pub reduce_attempts: usize,
    pub timeout: Option<Duration>,
    pub files: Vec<Shipped>,
    pub environment: Vec<(String, String)>,
    pub properties: Properties,
}

#[derive(Clone, Copy, PartialEq)]
enum InputFormat {
    Text,
    KeyValue,
    NLine,
}

impl Spec {
    pub fn new(job: Streaming) -> Result<Spec, Refusal> {
        let Streaming { inputs, mut properties, environment, .. } = job;
        check_supported(&properties)?;
        let command = |flag: Option<String>, property: &str, identity: &str| {
            flag.or_else(|| properties.get(property).map(String::from)).filter(|name| !is_class(name, identity))
        };
        let mapper = command(job.mapper, "mapred.mapper.class", "IdentityMapper");
        let combiner = command(job.combiner, "mapred.combiner.class", "IdentityReducer");
        let reducer = command(job.reducer, "mapred.reducer.class", "IdentityReducer");
        let parts = if reducer.as_deref() == Some("NONE") { 0 } else { properties.number(REDUCES)?.unwrap_or(1) };
        let reducer = match reducer.filter(|_| parts > 0) {
            Some(name) if name.eq_ignore_ascii_case("aggregate") || is_class(&name, "ValueAggregatorReducer") => {
                Reducer::Aggregate
            }
            command => command.map_or(Reducer::Identity, Reducer::Command),
        };

        let formats = [
            ("TextInputFormat", InputFormat::Text),
            ("KeyValueTextInputFormat", InputFormat::KeyValue),
            ("NLineInputFormat", InputFormat::NLine),
        ];
        let format = properties.class(INPUT_FORMAT, &formats)?.unwrap_or(InputFormat::Text);
        let records = records(&properties, format);
        let mut map_input = join(&properties, "map")?;
        if properties.flag("stream.map.input.ignoreKey", format == InputFormat::Text) {
            map_input = Join::Value;
        }
        let map_output = if mapper.is_some() { cut(&properties, "map")? } else { records.identity_cut() };
        let (partitioner, order) = shuffle(&properties, mapper.is_none() && records.keys == Keys::Offsets)?;
        let (reduce_input, reduce_output) = (join(&properties, "reduce")?, cut(&properties, "reduce")?);
        let cached = properties.get("mapreduce.job.cache.files").into_iter().flat_map(|list| list.split(','));
        let files = Shipped::list(job.files.iter().map(String::as_str).chain(cached))?;

        let mut output = output(&job.output, &mut properties)?;
        let splits = split_input(&inputs, format, &records, &mut properties)?;
        if job.lazy_output || parts + splits.len() == 0 {
            output = output.lazy();
        }
        if parts > MAX_PARTS || parts == 0 && splits.len() > MAX_PARTS {
            return Err(Refusal::invalid(format!("a job can write at most {MAX_PARTS} parts")));
        }
        properties.set(REDUCES, parts.to_string());
        properties.set(MAPS, splits.len().to_string());
        properties.set_default("mapreduce.job.name", "streamjob");
        properties.set_default(TIMEOUT, Program::TIMEOUT.as_millis().to_string());
        let attempts = |name| Ok(properties.number(name)?.unwrap_or(Program::ATTEMPTS).max(1));
        let millis = properties.number::<i64>(TIMEOUT)?.filter(|&millis| millis > 0);
        Ok(Spec {
            combiner: combiner.filter(|_| parts > 0 && !matches!(reducer, Reducer::Aggregate)),
            output_separator: properties.separator("mapreduce.output.textoutputformat.separator"),
            map_attempts: attempts("mapreduce.map.maxattempts")?,
            reduce_attempts: attempts("mapreduce.reduce.maxattempts")?,
            timeout: millis.map(|millis| Duration::from_millis(millis as u64)),
            splits,
            records,
            mapper,
            reducer,
            parts,
            map_input,
            map_output,
            reduce_input,
            reduce_output,
            partitioner,
            order,
            output,
            files,
            environment,
            properties,
        })
    }

    /// How the part files spell the records that `cut` makes.
    pub fn output_of(&self, cut: &Cut) -> Join {
        if *cut == Cut::KeyOnly { Join::Key } else { Join::Both(self.output_separator.clone()) }
    }
}

fn check_supported(properties: &Properties) -> Result<(), Refusal> {
    if let Some(name) = UNSUPPORTED.iter().find(|name| properties.get(name).is_some()) {
        let value = properties.get(name).unwrap_or_default();
        return Err(Refusal::unsupported(format!("{name}={value} is not supported, and would change the result")));
    }
    match properties.get("fs.defaultFS") {
        Some(system) if system != "local" && !system.starts_with("file:") => {
            Err(Refusal::unsupported(format!("the file system {system} is not supported; paths must be local")))
        }
        _ => properties.class(OUTPUT_FORMAT, &[("TextOutputFormat", ())]).map(drop),
    }
}

fn records(properties: &Properties, format: InputFormat) -> Records {
    let keys = match format {
        InputFormat::KeyValue => {
            let separator = properties.separator("mapreduce.input.keyvaluelinerecordreader.key.value.separator");
            Keys::Before(separator.first().copied().unwrap_or(b'\t'))
        }
        _ => Keys::Offsets,
    };
    // Hadoop's other formats never look at this property.
    let delimiter = properties.get("textinputformat.record.delimiter").filter(|_| format == InputFormat::Text);
    Records { keys, delimiter: delimiter.filter(|text| !text.is_empty()).map(|text| text.as_bytes().into()) }
}

fn is_key_only(properties: &Properties, name: &str) -> Result<bool, Refusal> {
    match properties.get(name).unwrap_or("text") {
        kind if kind.eq_ignore_ascii_case("text") => Ok(false),
        kind if kind.eq_ignore_ascii_case("keyonlytext") => Ok(true),
        kind => Err(Refusal::unsupported(format!("{kind} (-io, {name}) is not supported; text and keyonlytext are"))),
    }
}

fn join(properties: &Properties, phase: &str) -> Result<Join, Refusal> {
    let separator = properties.separator(&format!("stream.{phase}.input.field.separator"));
    Ok(if is_key_only(properties, &format!("stream.{phase}.input"))? { Join::Key } else { Join::Both(separator) })
}

fn cut(properties: &Properties, phase: &str) -> Result<Cut, Refusal> {
    let separator = properties.separator(&format!("stream.{phase}.output.field.separator"));
    let fields = properties.number(&format!("stream.num.{phase}.output.key.fields"))?.unwrap_or(1);
    let is_key_only = is_key_only(properties, &format!("stream.{phase}.output"))?;
    Ok(if is_key_only { Cut::KeyOnly } else { Cut::After { separator, fields } })
}

/// The partitioner and the order of keys, which are `offsets` or else text.
fn shuffle(properties: &Properties, offsets: bool) -> Result<(Partitioner, KeyFields), Refusal> {
    let separator = properties.separator("mapreduce.map.output.key.field.separator");
    let parse = |name: &str, options: &str| {
        KeyFields::parse(options, &separator).map_err(|cause| Refusal::invalid(format!("{name}={options}: {cause}")))
    };
    let fields_of = |name: &str| parse(name, properties.get(name).unwrap_or_default());

    let partitioners = [("HashPartitioner", false), ("KeyFieldBasedPartitioner", true)];
    let partitioner = match properties.class(PARTITIONER, &partitioners)? {
        Some(true) => Partitioner::Fields(match properties.number::<usize>("num.key.fields.for.partition")? {
            Some(0) => KeyFields::default(),
            Some(count) => parse("num.key.fields.for.partition", &format!("-k1,{count}"))?,
            None => fields_of("mapreduce.partition.keypartitioner.options")?,
        }),
        _ if offsets => Partitioner::Long,
        _ => Partitioner::Text,
    };
    let comparators = [("KeyFieldBasedComparator", true), ("Text$Comparator", false)];
    // A program is given every key as it was, so how keys are grouped makes no difference.
    properties.class("mapreduce.job.output.group.comparator.class", &comparators)?;
    let order = match properties.class("mapreduce.job.output.key.comparator.class", &comparators)? {
        Some(true) => fields_of("mapreduce.partition.keycomparator.options")?,
        _ if offsets => parse("the order of offsets", "-n")?,
        _ => KeyFields::default(),
    };
    Ok((partitioner, order))
}

fn output(given: &str, properties: &mut Properties) -> Result<Output, Refusal> {
    let path = local_path(given).map_err(Refusal::launch)?;
    if std::fs::symlink_metadata(path).is_ok() {
        return Err(Refusal::output_exists(path));
    }
    let mut output = Output::dir(path).format(Format::Text).part_prefix("part-").uncompressed();
    if properties.flag("mapreduce.output.fileoutputformat.compress", false) {
        let codecs = [
            ("DefaultCodec", Codec::Deflate),
            ("DeflateCodec", Codec::Deflate),
            ("GzipCodec", Codec::Gzip),
            ("BZip2Codec", Codec::Bzip2),
            ("ZStandardCodec", Codec::Zstd),
        ];
        let codec = properties.class("mapreduce.output.fileoutputformat.compress.codec", &codecs)?;
        output = output.codec(codec.unwrap_or(Codec::Deflate));
    }
    output.check().map_err(Refusal::launch)?;
    properties.set("mapreduce.output.fileoutputformat.outputdir", listing::uri(path.as_ref()));
    Ok(output)
}

fn split_input(
    inputs: &[String],
    format: InputFormat,
    records: &Records,
    properties: &mut Properties,
) -> Result<Vec<Split>, Refusal> {
    let subfolders = if properties.flag("mapreduce.input.fileinputformat.input.dir.recursive", false) {
        Subfolders::Read
    } else if properties.flag("mapreduce.input.fileinputformat.input.dir.nonrecursive.ignore.subdirs", false) {
        Subfolders::Skipped
    } else {
        Subfolders::Refused
    };
    let paths = inputs.iter().flat_map(|list| listing::split_list(list)).map(local_path);
    let paths = paths.collect::<Result<Vec<_>, Error>>().map_err(Refusal::launch)?;
    let uris: Vec<String> = paths.iter().map(|path| listing::uri(path.as_ref())).collect();
    // Linux starts no program that has a variable of 128 KiB.
    if uris.iter().map(String::len).sum::<usize>() < 64 << 10 {
        properties.set("mapreduce.input.fileinputformat.inputdir", uris.join(","));
    }
    let files = listing::list(&paths, subfolders).map_err(Refusal::launch)?;
    if format == InputFormat::NLine {
        let lines = properties.number("mapreduce.input.lineinputformat.linespermap")?.unwrap_or(1);
        return splits::by_lines(&files, lines).map_err(Refusal::launch);
    }
    let least = properties.number("mapreduce.input.fileinputformat.split.minsize")?.unwrap_or(1);
    // Only a reading from the start can tell where a delimiter such as two line feeds falls.
    let maps = if records.delimiter.is_some() { Some(1) } else { properties.number(MAPS)? };
    Ok(splits::by_size(&files, maps, least))
}
