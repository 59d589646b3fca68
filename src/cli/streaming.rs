//! `millrun streaming`, which keeps the flags and the exit codes of Hadoop Streaming.

use std::io::Write;
use std::process::ExitCode;

use clap::{Args, Parser};
use millrun::{Error, Refusal, Result};

use super::options::{Resources, with};

const USAGE: &str = "millrun streaming [GENERIC OPTIONS] -input PATH -output DIR [OPTIONS]";

const FLAGS: &str = r"Generic options, which come first:
  -D NAME=VALUE         Set a property, under its old or current name
  -files A,B#ALIAS      Place files in each task's directory

Options:
  -input PATH...        Files, folders and globs
  -output DIR           A new folder for the parts
  -mapper COMMAND       Cut at spaces and quotes; no shell reads it
  -combiner COMMAND     Run on each map task's sorted output
  -reducer COMMAND      Or aggregate, or NONE
  -numReduceTasks N     The number of parts [default: 1]
  -file PATH...         As -files
  -cmdenv NAME=VALUE    Set an environment variable
  -jobconf NAME=VALUE   As -D
  -inputformat CLASS    TextInputFormat, KeyValueTextInputFormat or NLineInputFormat
  -partitioner CLASS    HashPartitioner or KeyFieldBasedPartitioner
  -io KIND              text or keyonlytext
  -lazyOutput           Write no empty parts

Anywhere:
  --threads N           The number of tasks at once [default: all cores]
  --memory SIZE         Spill beyond this, such as 256MiB; the programs' own memory is extra
  --temp-dir DIR        The folder for spill files and tasks' directories
  --status HOST:PORT    Serve a live page of the job
  --explain             Print the actors and their links, and run nothing

Examples:
  millrun streaming -files map.py,sum.py -input books -output counts \
      -mapper map.py -reducer sum.py";

const GENERIC: [&str; 8] = ["D", "conf", "fs", "jt", "files", "libjars", "archives", "tokenCacheFile"];
const INTERRUPTED: u8 = 6;

/// Run a Hadoop Streaming job, with the flags of `hadoop jar hadoop-streaming.jar`
#[derive(Args)]
#[command(disable_help_flag = true, override_usage = USAGE, after_help = FLAGS)]
pub struct Streaming {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

/// Our own flags, once they are picked out from among Hadoop's.
#[derive(Parser)]
#[command(no_binary_name = true, override_usage = USAGE, args_override_self = true)]
struct OwnFlags {
    #[command(flatten)]
    resources: Resources,
    #[arg(long)]
    explain: bool,
    #[arg(long)]
    status: Option<String>,
}

/// Each of Hadoop's flags with one value, in order. A switch has an empty one.
struct Flags<'a>(Vec<(&'a str, &'a str)>);

impl Streaming {
    pub fn run(&self) -> ExitCode {
        match self.try_run() {
            Ok(()) => ExitCode::SUCCESS,
            Err(Refusal { status, cause }) => {
                super::report(&cause);
                ExitCode::from(status)
            }
        }
    }

    fn try_run(&self) -> Result<(), Refusal> {
        let failed = |cause| Refusal { status: if matches!(cause, Error::Cancelled) { INTERRUPTED } else { 1 }, cause };
        let (flags, own) = self.flags().map_err(failed)?;
        if ["help", "h", "info"].iter().any(|name| flags.first(name).is_some()) {
            return super::print(format!("Usage: {USAGE}\n\n{FLAGS}\n").as_bytes()).map_err(failed);
        }
        let job = flags.job().map_err(failed)?.job()?.settings(own.resources.settings());
        if own.explain {
            return job.explain().and_then(|plan| super::print(plan.as_bytes())).map_err(failed);
        }
        let counters = super::run::supervise(job, false, own.status.as_deref()).map_err(failed)?;
        let _ = write!(std::io::stderr(), "{counters}");
        Ok(())
    }

    fn flags(&self) -> Result<(Flags<'_>, OwnFlags)> {
        let (mut flags, mut own) = (Vec::<(&str, &str)>::new(), Vec::new());
        let mut words = self.arguments.iter().map(String::as_str).peekable();
        while let Some(word) = words.next() {
            let Some(name) = word.strip_prefix("--").or(word.strip_prefix('-')) else {
                return Err(usage(format!("'{word}' follows no flag; quote a command that has spaces")));
            };
            let (name, attached) = match name.strip_prefix('D').filter(|setting| !setting.is_empty()) {
                Some(setting) => ("D", Some(setting)),
                None => name.split_once('=').map_or((name, None), |(name, value)| (name, Some(value))),
            };
            if let Some((earlier, _)) =
                flags.last().filter(|last| GENERIC.contains(&name) && !GENERIC.contains(&last.0))
            {
                return Err(usage(format!("-{name} is a generic option, and must come before -{earlier}")));
            }
            let mut value = || attached.or_else(|| words.next()).ok_or_else(|| usage(format!("{word} needs a value")));
            match name {
                "explain" => own.push("--explain".into()),
                "threads" | "memory" | "temp-dir" | "status" => own.push(format!("--{name}={}", value()?)),
                "lazyOutput" | "background" | "verbose" | "debug" | "info" | "help" | "h" => flags.push((name, "")),
                "input" | "file" => {
                    flags.push((name, value()?));
                    flags.extend(
                        std::iter::from_fn(|| words.next_if(|next| !next.starts_with('-'))).map(|more| (name, more)),
                    );
                }
                "output" | "mapper" | "combiner" | "reducer" | "numReduceTasks" | "partitioner" | "inputformat"
                | "outputformat" | "inputreader" | "io" | "cmdenv" | "mapdebug" | "reducedebug" | "jobconf"
                | "cacheFile" | "cacheArchive" | "dfs" | "additionalconfspec" => flags.push((name, value()?)),
                _ if GENERIC.contains(&name) => flags.push((name, value()?)),
                _ => return Err(usage(format!("there is no flag {word}"))),
            }
        }
        let first_line =
            |error: clap::Error| error.to_string().lines().next().unwrap_or_default().replacen("error: ", "", 1);
        Ok((Flags(flags), OwnFlags::try_parse_from(own).map_err(|error| usage(first_line(error)))?))
    }
}

impl Flags<'_> {
    /// As in Hadoop, the first of a repeated flag counts.
    fn first(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, value)| *value)
    }

    fn job(&self) -> Result<millrun::Streaming> {
        use millrun::Streaming as Job;
        let required = |name| self.first(name).ok_or_else(|| usage(format!("-{name} is required")));
        let mut job = Job::new(required("input")?, required("output")?);
        job = self.0.iter().filter(|(name, _)| *name == "input").skip(1).fold(job, |job, (_, path)| job.input(*path));
        for &(name, value) in &self.0 {
            let setting = || value.split_once('=').ok_or_else(|| usage(format!("-{name} {value} is not NAME=VALUE")));
            job = match name {
                "D" | "jobconf" => setting().map(|(name, value)| job.property(name, value))?,
                "fs" | "dfs" => job.property("fs.defaultFS", value),
                "file" => job.file(value),
                "files" | "cacheFile" => value.split(',').fold(job, Job::file),
                // Hadoop joins these with spaces, and later cuts them at every space.
                "cmdenv" => {
                    setting()?;
                    value
                        .split(' ')
                        .filter_map(|word| word.split_once('='))
                        .fold(job, |job, (name, value)| job.env(name, value))
                }
                "lazyOutput" => job.lazy_output(),
                "archives" | "cacheArchive" => {
                    return Err(unsupported(name, value, "unpack it, and give the folder to -files"));
                }
                "conf" | "additionalconfspec" => return Err(unsupported(name, value, "give its properties with -D")),
                "inputreader" => return Err(unsupported(name, value, "it is a Java class")),
                _ => job,
            };
        }
        job = with(job, self.first("mapper"), Job::mapper);
        job = with(job, self.first("combiner"), Job::combiner);
        job = with(job, self.first("reducer"), Job::reducer);
        job = with(job, self.first("inputformat"), Job::input_format);
        job = with(job, self.first("outputformat"), Job::output_format);
        job = with(job, self.first("partitioner"), Job::partitioner);
        if let Some(kind) = self.first("io") {
            let pipes = ["stream.map.input", "stream.map.output", "stream.reduce.input", "stream.reduce.output"];
            job = pipes.into_iter().fold(job, |job, name| job.property(name, kind));
        }
        let Some(count) = self.first("numReduceTasks") else { return Ok(job) };
        Ok(job.reduce_tasks(count.parse().map_err(|_| usage(format!("-numReduceTasks {count} is not 0 or more")))?))
    }
}

fn usage(message: String) -> Error {
    Error::Usage(format!("{message}; -help lists the flags"))
}

fn unsupported(flag: &str, value: &str, advice: &str) -> Error {
    Error::Usage(format!("-{flag} {value} is not supported; {advice}"))
}
