//! Hadoop Streaming jobs: programs as mapper, combiner and reducer, under Hadoop's rules for keys and files.
//!
//! ```text
//! map task (split → mapper → tally → combiner) → sorter ⇉ reduce task (merge → reducer) → encode → sink
//! ```

mod aggregate;
mod fields;
mod listing;
mod map;
mod properties;
mod reduce;
mod shuffle;
mod spec;
mod splits;
mod text;
mod workspace;

use std::fmt;
use std::sync::Arc;

use millrun_engine::{Context, Error, Placement, Result, Route, Stage, counter};
use millrun_operators::process::TaskCounters;
use millrun_operators::sort::ReduceParts;
use parking_lot::Mutex;

use self::map::MapTasks;
use self::properties::Properties;
use self::reduce::ReduceTasks;
use self::spec::Spec;
use self::workspace::Workspace;
use crate::pipe::SPOOL_WEIGHT;
use crate::plan::{Flow, Planner};
use crate::{Job, Pipeline, sort};

/// The groups of Hadoop's own counters.
const FRAMEWORK: &str = "Map-Reduce Framework";
const JOB: &str = "Job Counters";

/// The counters that show even if nothing adds to them.
const ALWAYS_SHOWN: [&str; 4] =
    ["Map input records", "Map output records", "Combine input records", "Combine output records"];

/// A Hadoop Streaming job. Each method does what the flag of its name does, and takes what that takes.
///
/// ```
/// let folder = tempfile::tempdir()?;
/// let counts = folder.path().join("counts");
/// let job = millrun::Streaming::new("LICENSE-MIT", counts.to_string_lossy());
/// let counters = job.mapper(r"tr -s ' ' '\n'").reducer("uniq -c").job()?.run()?;
/// assert!(std::fs::read_to_string(counts.join("part-00000"))?.contains("1 MERCHANTABILITY,"));
/// assert!(counters.get("Map-Reduce Framework", "Reduce input groups") > 90);
/// # Ok::<(), millrun::BoxError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Streaming {
    inputs: Vec<String>,
    output: String,
    mapper: Option<String>,
    combiner: Option<String>,
    reducer: Option<String>,
    files: Vec<String>,
    environment: Vec<(String, String)>,
    properties: Properties,
    lazy_output: bool,
}

impl Streaming {
    /// A job from `input`, a list of files, folders and globs with commas between, to the new folder `output`.
    pub fn new(input: impl Into<String>, output: impl Into<String>) -> Streaming {
        Streaming { output: output.into(), ..Streaming::default() }.input(input)
    }

    /// Adds more input.
    pub fn input(mut self, paths: impl Into<String>) -> Streaming {
        self.inputs.push(paths.into());
        self
    }

    /// The command that maps. It is cut into words at spaces and quotes; no shell reads it.
    pub fn mapper(self, command: impl Into<String>) -> Streaming {
        Streaming { mapper: Some(command.into()), ..self }
    }

    /// The command that reduces each map task's sorted output, part by part.
    pub fn combiner(self, command: impl Into<String>) -> Streaming {
        Streaming { combiner: Some(command.into()), ..self }
    }

    /// The command that reduces, or `aggregate`, or `NONE` for a job that only maps.
    pub fn reducer(self, command: impl Into<String>) -> Streaming {
        Streaming { reducer: Some(command.into()), ..self }
    }

    /// The number of reduce tasks, and so of parts.
    pub fn reduce_tasks(self, count: usize) -> Streaming {
        self.property(properties::REDUCES, count.to_string())
    }

    /// Places a file or folder in every task's directory. `path#alias` gives it another name there.
    pub fn file(mut self, path: impl Into<String>) -> Streaming {
        self.files.push(path.into());
        self
    }

    /// Sets an environment variable of the tasks.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Streaming {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Sets a property, under its old or its current name.
    pub fn property(mut self, name: &str, value: impl Into<String>) -> Streaming {
        self.properties.set(name, value);
        self
    }

    /// The Java class, by name, whose way of reading to follow.
    pub fn input_format(self, class: impl Into<String>) -> Streaming {
        self.property(properties::INPUT_FORMAT, class)
    }

    /// The Java class, by name, whose way of writing to follow.
    pub fn output_format(self, class: impl Into<String>) -> Streaming {
        self.property(properties::OUTPUT_FORMAT, class)
    }

    /// The Java class, by name, whose way of partitioning to follow.
    pub fn partitioner(self, class: impl Into<String>) -> Streaming {
        self.property(properties::PARTITIONER, class)
    }

    /// Writes no file for an empty part.
    pub fn lazy_output(self) -> Streaming {
        Streaming { lazy_output: true, ..self }
    }

    /// Checks the settings, and lists and splits the input. The job gives Hadoop's counters and those of its programs.
    pub fn job(self) -> Result<Job<TaskCounters>, Refusal> {
        let spec = Arc::new(Spec::new(self)?);
        let totals = Arc::new(Mutex::new(TaskCounters::default()));
        let (output, counters) = (spec.output.clone(), totals.clone());
        let pipeline = Pipeline::new(move |_, planner| {
            let (context, workspace) = (planner.context(), Workspace::new(&spec, planner.graph.context())?);
            plan(&Arc::new(Shared { spec: spec.clone(), workspace, totals: totals.clone(), context }), planner)
        });
        Ok(pipeline.write(output).giving(move |stats| {
            let mut counters = std::mem::take(&mut *counters.lock());
            // Only a job with as many counters as there can be goes without this one.
            let _ = counters.add(FRAMEWORK, "Spilled bytes", stats.get(counter::SPILLED_BYTES) as i64);
            counters
        }))
    }
}

/// Why a [`Streaming`] job can't start.
#[derive(Debug)]
pub struct Refusal {
    /// Hadoop's exit status for it.
    pub status: u8,
    /// What is wrong.
    pub cause: Error,
}

impl Refusal {
    fn unsupported(message: String) -> Refusal {
        Refusal { status: 1, cause: Error::Usage(message) }
    }

    fn missing_file(cause: Error) -> Refusal {
        Refusal { status: 2, cause }
    }

    fn invalid(message: String) -> Refusal {
        Refusal { status: 3, cause: Error::Usage(message) }
    }

    fn output_exists(path: &str) -> Refusal {
        Refusal { status: 4, cause: Error::Usage(format!("the output {path} already exists")) }
    }

    fn launch(cause: Error) -> Refusal {
        Refusal { status: 5, cause }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}

impl std::error::Error for Refusal {}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Error {
        refusal.cause
    }
}

/// What all the tasks of a running job have in common.
struct Shared {
    spec: Arc<Spec>,
    workspace: Workspace,
    totals: Arc<Mutex<TaskCounters>>,
    context: Context,
}

impl Shared {
    fn count(&self, group: &str, name: &str, amount: u64) -> Result<()> {
        self.totals.lock().add(group, name, amount as i64)
    }
}

fn plan(job: &Arc<Shared>, planner: &mut Planner) -> Result<Flow> {
    let spec = &job.spec;
    ALWAYS_SHOWN.iter().try_for_each(|name| job.count(FRAMEWORK, name, 0))?;
    job.context.expected_bytes().set(spec.splits.iter().map(|split| split.length).sum());
    let spool = planner.graph.share(SPOOL_WEIGHT);
    let make_tasks = MapTasks::plan(job, &spool, &mut planner.graph);
    let stage = Stage::new("map", format!("{} tasks", spec.splits.len())).placed(Placement::Threads);
    let stage = planner.graph.source(stage, make_tasks)?;
    let flow = Flow { ordered: false, plain: true, ..Flow::new(stage, text::lines_schema()) };
    if spec.parts == 0 {
        return Ok(Flow { parts: spec.splits.len().max(1), ..flow });
    }
    let (flow, exchange) = sort::make_runs(flow, shuffle::sort_plan(spec.parts), true, planner)?;
    let stage = Stage::new("reducer", format!("{} tasks", spec.parts)).placed(Placement::Threads);
    // Every map task has ended before a reduce task starts, so one share serves the spools of both.
    let stage = planner.graph.operator(stage.after(flow.stage, Route::Shuffle), |_| {
        Ok(ReduceParts::new(&exchange, ReduceTasks { job: job.clone(), spool: spool.clone() }))
    })?;
    Ok(Flow { stage, parts: spec.parts, reduced: true, ..flow })
}
