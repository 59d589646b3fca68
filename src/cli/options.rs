//! The flags that all commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use millrun::{Begin, Checkpoint, Format, Input, KafkaSettings, Output, Settings};

use super::kafka::{KafkaOptions, settings_file};

#[derive(Args)]
pub struct InputOptions {
    /// Files, folders, globs, - for standard input, tcp://HOST:PORT to connect, listen://HOST:PORT for clients,
    /// kafka://BROKERS/TOPIC or s3://BUCKET/PATH
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    pub reading: Reading,
    #[command(flatten)]
    kafka: KafkaOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct Reading {
    /// text, csv, tsv, jsonl, parquet or arrow [default: by extension]
    #[arg(long)]
    format: Option<Format>,
    /// The text's encoding, such as latin1 [default: UTF-8, or by its byte-order mark]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
    /// The CSV separator [default: whichever of , ; tab and | fits]
    #[arg(long, value_name = "CHAR", value_parser = delimiter)]
    delimiter: Option<u8>,
    /// The names of the columns, for input without a header row
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    columns: Option<Vec<String>>,
    /// Take the first row for the header even if it looks like data
    #[arg(long, conflicts_with = "columns")]
    header: bool,
    /// Column types, such as 'id:text,amount:decimal' [default: inferred]
    #[arg(long)]
    types: Option<String>,
    /// Read 1.234,5 as 1234.5
    #[arg(long)]
    decimal_comma: bool,
    /// A spelling of null, beside the empty field
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    null: Vec<String>,
    /// A regular expression whose named groups make columns of each line
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pub pattern: Option<String>,
    /// Set bad rows aside in this file, with the reason, and go on
    #[arg(long, value_name = "FILE")]
    bad_rows: Option<PathBuf>,
    /// Connect to a tcp:// server again whenever it closes or is not there
    #[arg(long)]
    reconnect: bool,
    /// Keep reading files as they grow, are rotated or appear
    #[arg(long)]
    follow: bool,
    /// Where --follow and Kafka begin, unless the job resumes from a checkpoint
    #[arg(long, value_enum, value_name = "PLACE", default_value_t)]
    from: Place,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Place {
    #[default]
    Start,
    End,
}

fn delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] => Ok(byte),
        _ => Err("give one ASCII character, or 'tab'".into()),
    }
}

/// Applies `method` to `builder` if the flag was given.
pub fn with<B, T>(builder: B, flag: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match flag {
        Some(value) => method(builder, value),
        None => builder,
    }
}

impl InputOptions {
    /// Whether any input is remote or live.
    fn may_wait(&self) -> bool {
        let is_file = |input: &PathBuf| input != "-" && !input.to_string_lossy().contains("://");
        self.reading.follow || !self.inputs.iter().all(is_file)
    }

    pub fn input(&self) -> Input {
        let reading = &self.reading;
        let mut input = self.inputs[1..].iter().fold(Input::new(&self.inputs[0]), Input::and);
        input = input.kafka_settings(self.kafka.settings());
        input = with(input, reading.format, Input::format);
        input = with(input, reading.encoding.clone(), Input::encoding);
        input = with(input, reading.delimiter, Input::delimiter);
        input = with(input, reading.columns.clone(), Input::columns);
        input = with(input, reading.types.as_deref(), Input::types);
        input = with(input, reading.pattern.clone(), Input::pattern);
        input = with(input, reading.bad_rows.clone(), Input::bad_rows);
        input = reading.null.iter().fold(input, Input::null);
        input = if reading.header { input.header() } else { input };
        input = if reading.reconnect { input.reconnect() } else { input };
        input = if reading.follow { input.follow() } else { input };
        input = input.begin(if reading.from == Place::End { Begin::End } else { Begin::Start });
        if reading.decimal_comma { input.decimal_comma() } else { input }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputOptions {
    /// A file, by its extension, kafka://BROKERS/TOPIC, or else a folder of parts [default: standard output]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// text, csv, tsv, jsonl, parquet or arrow [default: by extension]
    #[arg(long, value_name = "FORMAT")]
    output_format: Option<Format>,
    /// Replace earlier output, once the job has succeeded
    #[arg(long)]
    pub overwrite: bool,
    /// Write key=value folders for these columns
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    partition_by: Option<Vec<String>>,
    /// The number of parts; it does not limit parallelism
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub reducers: usize,
    /// The settings for -o, in place of all the others, where that is another cluster
    #[arg(long, value_name = "FILE", value_parser = settings_file(), help_heading = "Kafka")]
    output_kafka_config: Option<KafkaSettings>,
}

impl OutputOptions {
    pub fn output(&self) -> Output {
        let mut output = self.output.as_ref().map_or_else(Output::stdout, Output::path);
        output = with(output, self.output_format, Output::format);
        output = with(output, self.partition_by.clone(), Output::partition_by);
        if self.overwrite { output.overwrite() } else { output }
    }

    pub fn is_stdout(&self) -> bool {
        self.output.is_none()
    }
}

#[derive(Args)]
#[command(next_help_heading = "Resources")]
pub struct Resources {
    /// The number of lanes [default: all cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Spill beyond this, such as 256MiB [default: half of the machine's or container's memory]
    #[arg(long, value_name = "SIZE")]
    memory: Option<bytesize::ByteSize>,
    /// The folder for spill files [default: $TMPDIR, else /var/tmp]
    #[arg(long, value_name = "DIR")]
    temp_dir: Option<PathBuf>,
}

impl Resources {
    pub fn settings(&self) -> Settings {
        let memory = self.memory.map(|size| usize::try_from(size.as_u64()).unwrap_or(usize::MAX));
        Settings { threads: self.threads, memory, temp_dir: self.temp_dir.clone(), ..Settings::default() }
    }
}

#[derive(Args)]
pub struct JobOptions {
    #[command(flatten)]
    pub input: InputOptions,
    #[command(flatten)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub resources: Resources,
    /// Save a stream's state and positions in this folder, and resume from them
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    checkpoint: Option<PathBuf>,
    /// How often to do so; parts and set-aside rows appear with each checkpoint [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = super::time::duration)]
    #[arg(requires = "checkpoint", help_heading = "Checkpoints")]
    checkpoint_every: Option<Duration>,
    #[command(flatten)]
    pub cluster: super::spark::SparkOptions,
    /// Print the counters to standard error
    #[arg(long, help_heading = "Seeing")]
    pub stats: bool,
    /// Print the actors and their links, and run nothing
    #[arg(long, help_heading = "Seeing")]
    pub explain: bool,
    /// Serve a live page of the job, and Prometheus metrics at /metrics
    #[arg(long, value_name = "HOST:PORT", help_heading = "Seeing")]
    pub status: Option<String>,
}

impl JobOptions {
    pub fn settings(&self) -> Settings {
        let checkpoint = |folder| with(Checkpoint::new(folder), self.checkpoint_every, Checkpoint::every);
        let mut settings =
            Settings { checkpoint: self.checkpoint.as_ref().map(checkpoint), ..self.resources.settings() };
        // Lanes beyond the cores help only while others wait, and each has tables of its own to fill and merge.
        if let (Ok(cores), false) = (std::thread::available_parallelism(), self.input.may_wait()) {
            settings.threads = settings.threads.map(|threads| threads.min(cores.into()));
        }
        settings
    }

    pub fn output(&self) -> Output {
        let kafka = self.output.output_kafka_config.clone().unwrap_or_else(|| self.input.kafka.settings());
        self.output.output().kafka_settings(kafka)
    }

    pub fn input(&self) -> Input {
        if self.output.overwrite { self.input.input().overwrite_bad_rows() } else { self.input.input() }
    }
}
