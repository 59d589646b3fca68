//! Runs a batch job on a Spark cluster.
//!
//! The *client* is the user's process. It plans the job, and commits its output. Each *task* is the same program with
//! the same arguments, started by Spark on an executor: it plans the same job, and runs only one *stage* of it, the
//! actors between two shuffles. `driver.py` joins the stages, and sees only opaque blocks.

mod client;
mod cuts;
mod inbox;
mod outlet;
mod ranges;
mod session;
mod task;
mod wire;

use std::ffi::OsString;
use std::path::PathBuf;

use millrun_engine::{Context, Error, Result, Settings};

pub(crate) use self::cuts::{Cluster, before_limit, before_reduce, before_sort, open};
use crate::plan::Planner;

/// The counter of the bytes that tasks sent each other through Spark.
pub const SHUFFLED_BYTES: &str = "shuffled bytes";

/// Plans a whole job.
type Plan<'a> = &'a mut dyn FnMut(&mut Planner) -> Result<()>;

/// A Spark cluster, for [`Job::spark`](crate::Job::spark).
///
/// Spark runs this program again for each task, so all that it does before it runs the job happens there too, and must
/// lead to the same job. The task's process exits when its work is done, and never returns from the job.
///
/// ```no_run
/// use millrun::{Input, Output, Pipeline, Spark, Words, count};
///
/// let words = Pipeline::read(Input::text("/shared/books")).map(Words::lowercase());
/// let job = words.key_by("word").aggregate([count()]).write(Output::dir("/shared/counts"));
/// job.spark(Spark::new("yarn").conf("spark.executor.instances", "20")).run()?;
/// # Ok::<(), millrun::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Spark {
    master: String,
    conf: Vec<(String, String)>,
    split_bytes: Option<u64>,
    log: Option<PathBuf>,
    arguments: Vec<OsString>,
}

impl Spark {
    /// The cluster at `master`, as `spark-submit --master` takes it.
    pub fn new(master: impl Into<String>) -> Spark {
        let arguments = std::env::args_os().skip(1).collect();
        Spark { master: master.into(), conf: Vec::new(), split_bytes: None, log: None, arguments }
    }

    /// Passes a setting on to Spark.
    pub fn conf(mut self, key: impl Into<String>, value: impl Into<String>) -> Spark {
        self.conf.push((key.into(), value.into()));
        self
    }

    /// Gives each task about this much input. By default, that is one core's share, from 8 to 256 MiB.
    pub fn split_bytes(self, bytes: u64) -> Spark {
        Spark { split_bytes: Some(bytes.max(1)), ..self }
    }

    /// Adds Spark's own log to this file. By default, it is kept only if Spark fails.
    pub fn log(self, path: impl Into<PathBuf>) -> Spark {
        Spark { log: Some(path.into()), ..self }
    }

    /// Starts tasks with these arguments, in place of this process's own.
    ///
    /// A task serves the first job on Spark that it comes to, so a program with several gives each the arguments that
    /// lead straight to it.
    pub fn arguments(self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Spark {
        Spark { arguments: arguments.into_iter().map(Into::into).collect(), ..self }
    }

    /// Whether this process is a task, which may skip what only the user's own process should do.
    pub fn is_task() -> bool {
        std::env::var_os(task::VARIABLE).is_some()
    }

    pub(crate) fn execute(&self, plan: Plan, settings: &Settings, context: &Context) -> Result<()> {
        if settings.checkpoint.is_some() {
            return Err(Error::Usage("--spark takes no --checkpoint: Spark runs a failed task again by itself".into()));
        }
        if Spark::is_task() { task::serve(plan, settings) } else { client::run(self, plan, settings, context) }
    }
}
