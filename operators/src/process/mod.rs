//! Other programs as steps of a job, through their standard input and output.
//!
//! A *task* is one run of a [`Program`] over some input. Its output waits in a [`Spool`] until the program has
//! succeeded, so a failed attempt leaves nothing behind and [`retry`] can make another.

mod child;
mod messages;
mod pump;
mod spool;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use millrun_engine::{Error, Result};

pub use self::messages::{TaskCounters, log};
pub use self::pump::{CHUNK_BYTES, Pipes};
pub use self::spool::Spool;

/// A program, its arguments and the rules for its failure. No shell reads any of it.
///
/// Its standard error is passed on, but for lines of the form `reporter:counter:GROUP,NAME,AMOUNT` and
/// `reporter:status:TEXT`. Whatever it has started is killed when it ends, and when this process does.
#[derive(Clone, Debug)]
#[must_use]
pub struct Program {
    path: PathBuf,
    arguments: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    folder: Option<PathBuf>,
    shown: Option<String>,
    timeout: Option<Duration>,
    may_fail: bool,
    may_leave_input: bool,
    reporter_prefix: String,
}

impl Program {
    /// How long a program may by default neither read nor write.
    pub const TIMEOUT: Duration = Duration::from_secs(600);

    /// How many attempts a task gets by default.
    pub const ATTEMPTS: usize = 4;

    /// The program at `path`. A bare name is sought on the `PATH`.
    pub fn new(path: impl Into<PathBuf>) -> Program {
        Program {
            path: path.into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            folder: None,
            shown: None,
            timeout: Some(Program::TIMEOUT),
            may_fail: false,
            may_leave_input: false,
            reporter_prefix: "reporter:".into(),
        }
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Program {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable, beside those of this process.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Program {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Runs it in this folder.
    pub fn current_dir(self, folder: impl Into<PathBuf>) -> Program {
        Program { folder: Some(folder.into()), ..self }
    }

    /// What messages call it, in place of its path and arguments.
    pub fn shown_as(self, name: impl Into<String>) -> Program {
        Program { shown: Some(name.into()), ..self }
    }

    /// How long it may neither read nor write before its attempt fails. `None` means for ever.
    pub fn timeout(self, timeout: Option<Duration>) -> Program {
        Program { timeout, ..self }
    }

    /// Whether any exit status is a success, as suits `grep`.
    pub fn ignore_status(self, may_fail: bool) -> Program {
        Program { may_fail, ..self }
    }

    /// Whether it may stop reading early, as `head` does. Otherwise that fails it, unless its input is 128 KiB or less.
    pub fn may_leave_input(self, may_leave_input: bool) -> Program {
        Program { may_leave_input, ..self }
    }

    /// What starts its reports on standard error, in place of `reporter:`.
    pub fn reporter_prefix(self, prefix: impl Into<String>) -> Program {
        Program { reporter_prefix: prefix.into(), ..self }
    }

    /// Makes one attempt, and gives the counters that the program reported. It blocks.
    pub fn run(&self, pipes: &mut dyn Pipes) -> Result<TaskCounters, Failure> {
        pump::run(self, pipes)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(shown) = &self.shown {
            return f.write_str(shown);
        }
        write!(f, "`{}", self.path.display())?;
        self.arguments.iter().try_for_each(|argument| write!(f, " {}", argument.display()))?;
        f.write_str("`")
    }
}

/// Why an attempt did not succeed.
#[derive(Debug)]
pub enum Failure {
    /// The program failed, and might not the next time.
    Program {
        /// The program, and what it did.
        cause: String,
        /// The end of its standard error.
        last_words: Vec<String>,
    },
    /// Another attempt would fare no better.
    Job(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Job(error)
    }
}

/// Calls `attempt` with its number, from 0, until it succeeds or has had its `attempts` at the `task`.
pub fn retry<T>(task: &str, attempts: usize, mut attempt: impl FnMut(usize) -> Result<T, Failure>) -> Result<T> {
    let mut made = 0;
    loop {
        let (cause, last_words) = match attempt(made) {
            Ok(outcome) => return Ok(outcome),
            Err(Failure::Job(error)) => return Err(error),
            Err(Failure::Program { cause, last_words }) => (cause, last_words),
        };
        made += 1;
        let mut message = format!("{task}, attempt {made} of {attempts}: {cause}");
        if made >= attempts {
            if !last_words.is_empty() {
                message = format!("{message}; its standard error ends:\n{}", last_words.join("\n"));
            }
            return Err(Error::Data(message));
        }
        log(&format!("millrun: {message}"));
    }
}
