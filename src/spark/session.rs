//! `spark-submit`, and the socket to the driver that it starts.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use millrun_connectors::has_used_s3;
use millrun_engine::{Context, Error, IoContext, Result, counter};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::Spark;
use super::inbox::Inbox;
use super::wire::{Fault, Order, failure, from_json, key, read_frame, to_json, write_frame};

const DRIVER: &str = include_str!("driver.py");
const SUBMIT: &str = "spark-submit";

/// How often a wait is broken off to look for a cancellation.
const TICK: Duration = Duration::from_millis(20);
/// How long Spark has to end its application.
const GRACE: Duration = Duration::from_secs(30);

/// The path of a socket is limited to about a hundred bytes.
const MOST_FOLDER_BYTES: usize = 64;

const MOST_SHOWN_CHARACTERS: usize = 600;

/// The `AWS_*` variables that speak of this machine alone.
const LOCAL_VARIABLES: [&str; 3] = ["AWS_CONTAINER_", "AWS_ROLE_", "AWS_WEB_IDENTITY_"];

/// Ends Spark when it is dropped.
struct Submit {
    process: Child,
    log: PathBuf,
    keeps_log: bool,
    /// Whether the driver has been told to end, and is idle.
    is_released: bool,
    /// It holds the driver and its socket, and only this user may enter it.
    _folder: TempDir,
}

pub(super) struct Session {
    socket: UnixStream,
    submit: Submit,
    context: Context,
    /// The number of tasks that Spark expects to run at once.
    pub cores: usize,
    /// The tasks of the first stage, and the bytes that they read.
    reading: (usize, u64),
}

impl Session {
    /// `memory` is that of a task. If planning has touched S3, tasks get this process's settings for it.
    pub fn start(spark: &Spark, memory: usize, context: &Context) -> Result<Session> {
        let (mut submit, listener) = Submit::start(spark)?;
        let socket = loop {
            context.check_cancelled()?;
            match listener.accept() {
                Ok((socket, _)) => break socket,
                Err(_) if matches!(submit.process.try_wait(), Ok(None)) => std::thread::sleep(TICK),
                Err(_) => return Err(submit.failed(None)),
            }
        };
        socket.set_nonblocking(false).and_then(|()| socket.set_read_timeout(Some(TICK))).at(SUBMIT)?;
        let mut session = Session { socket, submit, context: context.clone(), cores: 1, reading: (1, 0) };

        let bytes = |text: &OsStr| text.as_bytes().to_vec();
        let is_shared =
            |name: &str| name.starts_with("AWS_") && !LOCAL_VARIABLES.iter().any(|own| name.starts_with(own));
        let variables = std::env::vars_os().filter(|(name, _)| has_used_s3() && name.to_str().is_some_and(is_shared));
        let launch = serde_json::json!({
            "program": bytes(std::env::current_exe().at("finding this program")?.as_os_str()),
            "arguments": Vec::from_iter(spark.arguments.iter().map(|argument| bytes(argument))),
            "folder": bytes(std::env::current_dir().unwrap_or_default().as_os_str()),
            "variables": Vec::from_iter(variables.map(|(name, value)| [bytes(&name), bytes(&value)])),
            "memory": memory,
        });
        session.send(key::READY, &[&to_json(&launch)?])?;
        session.cores = from_json::<usize>(&session.receive()?.1)?.max(1);
        Ok(session)
    }

    /// Forgets all stages, and begins with one of `tasks` tasks, which read `bytes` of input.
    pub fn start_stages(&mut self, tasks: usize, bytes: u64) -> Result<()> {
        self.reading = (tasks, bytes);
        self.send(key::START, &[&(tasks as u32).to_le_bytes()])
    }

    /// Says that the latest stage carries out `order`, and that one of `receivers` tasks follows. Nothing runs yet.
    pub fn shuffle(&mut self, order: &Order, receivers: usize) -> Result<()> {
        self.send(key::SHUFFLE, &[&(receivers as u32).to_le_bytes(), &to_json(order)?])
    }

    /// Has the first `tasks` tasks of the latest stage carry out `order`, and gives their blocks. They are of no use if
    /// a task had to be done again while they were fetched.
    pub fn pull(&mut self, order: &Order, tasks: usize) -> Result<Option<Inbox>> {
        self.send(key::PULL, &[&(tasks as u32).to_le_bytes(), &to_json(order)?])?;
        let mut inbox = Inbox::new(&self.context)?;
        while let (0.., block) = self.receive()? {
            inbox.add(&block)?;
        }
        Ok(inbox.close(tasks).then_some(inbox))
    }

    /// Lets Spark end, while the job commits.
    pub fn release(&mut self) {
        self.submit.is_released = self.socket.shutdown(Shutdown::Both).is_ok();
    }

    fn send(&mut self, key: i32, pieces: &[&[u8]]) -> Result<()> {
        write_frame(&mut self.socket, key, pieces).map_err(|_| self.submit.failed(None))
    }

    fn receive(&mut self) -> Result<(i32, Vec<u8>)> {
        loop {
            let frame = read_frame(&mut Patient(self));
            self.context.check_cancelled()?;
            match frame {
                Ok((key::PROGRESS, done)) => {
                    let (done, (tasks, bytes)) = (from_json::<usize>(&done)?, self.reading);
                    self.context
                        .counter(counter::INPUT_BYTES)
                        .set(bytes - bytes / tasks as u64 * tasks.saturating_sub(done) as u64);
                }
                Ok((key::FAULT, fault)) => return Err(from_json::<Fault>(&fault)?.into()),
                Ok((key::FAILED, trace)) => return Err(self.submit.failed(Some(&String::from_utf8_lossy(&trace)))),
                Ok(frame) => return Ok(frame),
                Err(_) => return Err(self.submit.failed(None)),
            }
        }
    }
}

/// Reads from the driver until the job is cancelled.
struct Patient<'a>(&'a mut Session);

impl Read for Patient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.0.context.check_cancelled().map_err(io::Error::other)?;
            match self.0.socket.read(buffer) {
                Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
                outcome => return outcome,
            }
            // The driver's Python outlives a Java process that is killed.
            if self.0.submit.process.try_wait()?.is_some() {
                return Ok(0);
            }
        }
    }
}

impl Submit {
    fn start(spark: &Spark) -> Result<(Submit, UnixListener)> {
        let temp = Some(std::env::temp_dir()).filter(|temp| temp.as_os_str().len() <= MOST_FOLDER_BYTES);
        let temp = temp.unwrap_or_else(|| "/tmp".into());
        let mut names = tempfile::Builder::new();
        names.prefix("millrun-spark-");
        let folder =
            names.clone().permissions(fs::Permissions::from_mode(0o700)).tempdir_in(&temp).at(temp.display())?;
        let (driver, socket) = (folder.path().join("millrun.py"), folder.path().join("socket"));
        fs::write(&driver, DRIVER).at(driver.display())?;
        let listener = UnixListener::bind(&socket).at(socket.display())?;
        listener.set_nonblocking(true).at(socket.display())?;
        let (file, log): (File, PathBuf) = match &spark.log {
            Some(log) => (OpenOptions::new().append(true).create(true).open(log).at(log.display())?, log.clone()),
            None => names.suffix(".log").tempfile_in(&temp).and_then(|log| Ok(log.keep()?)).at(temp.display())?,
        };

        // Spark's Java does little work here, so its optimizing compiler only takes cores from the job. The user's
        // options come later, and win.
        let mut java_options = std::ffi::OsString::from("-XX:TieredStopAtLevel=1 ");
        java_options.extend(std::env::var_os("SPARK_SUBMIT_OPTS"));
        let spawn = |program: &Path| {
            let mut command = Command::new(program);
            command.args(["--master", &spark.master, "--deploy-mode", "client"]);
            command.args(spark.conf.iter().flat_map(|(key, value)| ["--conf".into(), format!("{key}={value}")]));
            command.args([&driver, &socket]).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?);
            command.env("SPARK_SUBMIT_OPTS", &java_options);
            // Ctrl-C is for this process, which ends Spark in good order.
            command.process_group(0).spawn()
        };
        let home = std::env::var_os("SPARK_HOME").filter(|home| !home.is_empty());
        let process = match (spawn(Path::new(SUBMIT)), home) {
            (Err(cause), Some(home)) if cause.kind() == ErrorKind::NotFound => {
                spawn(&Path::new(&home).join("bin").join(SUBMIT))
            }
            (spawned, _) => spawned,
        };
        let keeps_log = spark.log.is_some();
        let process = process.inspect_err(|_| drop((!keeps_log).then(|| fs::remove_file(&log))));
        let process = process.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => failure(
                "--spark needs spark-submit, which is not on the PATH; add the bin folder of your cluster's Spark, \
                 or install one with 'pip install pyspark'",
            ),
            _ => Error::Io { place: SUBMIT.into(), cause },
        })?;
        Ok((Submit { process, log, keeps_log, is_released: false, _folder: folder }, listener))
    }

    /// The error for a failure of Spark's own, of which the driver may have sent a `trace`.
    fn failed(&mut self, trace: Option<&str>) -> Error {
        self.keeps_log = true;
        let log = fs::read(&self.log).unwrap_or_default();
        let cause = cause_in(trace.unwrap_or(&String::from_utf8_lossy(&log)));
        failure(format!("Spark failed: {cause}\nits log is {}", self.log.display()))
    }

    fn signal(&self, signal: Signal) {
        // It fails only if all the processes have ended.
        let _ = kill_process_group(Pid::from_child(&self.process), signal);
    }
}

impl Drop for Submit {
    fn drop(&mut self) {
        if !self.is_released {
            self.signal(Signal::TERM);
        }
        let deadline = Instant::now() + GRACE;
        while matches!(self.process.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                self.signal(Signal::KILL);
            }
            std::thread::sleep(TICK);
        }
        if !self.keeps_log {
            let _ = fs::remove_file(&self.log);
        }
    }
}

/// The line of a log or a stack trace that best says what went wrong.
fn cause_in(text: &str) -> String {
    let is_noise = |line: &str| {
        let is_frame = line.starts_with(char::is_whitespace) || line.contains("An error occurred while calling");
        line.is_empty() || is_frame || line.contains(" INFO ") || line.contains(" WARN ")
    };
    let mut lines = text.lines().filter(|line| !is_noise(line));
    let line = lines.clone().find(|line| line.contains("Exception") || line.contains("Error")).or(lines.next_back());
    let line = line.unwrap_or("spark-submit ended early");
    let message = line.split_once("Exception: ").map_or(line, |(_, message)| message);
    message.chars().take(MOST_SHOWN_CHARACTERS).collect()
}
