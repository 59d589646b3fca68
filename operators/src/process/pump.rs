//! Serves a program's three pipes from one thread. None of them ever blocks it, so it can't deadlock.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use arrow::buffer::Buffer;
use millrun_engine::{Error, IoContext, Result};

use super::child::{Family, prepare_pipe};
use super::messages::{Messages, TaskCounters, log};
use super::{Failure, Program};

/// The size of the pieces that are best given to a program, and in which its output comes.
pub const CHUNK_BYTES: usize = 64 << 10;

/// Hadoop buffers this much input, and so never notices if a program leaves it unread.
const UNNOTICED_BYTES: usize = 128 << 10;

/// How often to see whether the job is still running and the program still alive.
const TICK: Duration = Duration::from_millis(50);

/// The pause after a round that moved little. Most programs read and write 4 KiB at a time, and would else spend much
/// of their time on waking us; the pipes hold what the fastest of them moves meanwhile.
const NAP: Duration = Duration::from_micros(100);

/// How long to wait in silence for what a program left in the background, before saying so.
const PATIENCE: Duration = Duration::from_secs(2);

/// Our side of a program's standard input and output.
pub trait Pipes {
    /// The next bytes for it to read, until there are none.
    fn input(&mut self) -> Result<Option<Buffer>>;

    /// Takes the next bytes that it wrote, cut anywhere.
    fn output(&mut self, bytes: &[u8]) -> Result<()>;

    /// Fails if the job has ended, which kills the program.
    fn check_running(&mut self) -> Result<()>;
}

pub(super) fn run(program: &Program, pipes: &mut dyn Pipes) -> Result<TaskCounters, Failure> {
    let mut family = Family::start(program).map_err(|cause| {
        let has_bad_header = cause.kind() == ErrorKind::NotFound && program.path.is_file();
        let hint = if has_bad_header { ", whose #! line names no interpreter or ends in CR" } else { "" };
        Error::Io { place: format!("starting {program}{hint}"), cause }
    })?;
    let child = &mut family.child;
    let open = |pipe: Option<OwnedFd>| pipe.map(|pipe| prepare_pipe(&pipe).map(|()| File::from(pipe))).transpose();
    let mut pump = Pump {
        program,
        pipes,
        stdin: open(child.stdin.take().map(Into::into)).at(program)?,
        stdout: open(child.stdout.take().map(Into::into)).at(program)?,
        stderr: open(child.stderr.take().map(Into::into)).at(program)?,
        unwritten: Buffer::default(),
        input_bytes: 0,
        has_left_input: false,
        output: vec![0; CHUNK_BYTES],
        output_bytes: 0,
        round_bytes: 0,
        messages: Messages::new(&program.reporter_prefix),
    };
    let status = pump.until_exit(&mut family)?;
    drop(family);
    // All that the program said is in the pipe by now. The bound is for a writer that has left its process group.
    for _ in 0..16 {
        if !pump.read_messages()? {
            break;
        }
    }
    pump.messages.end_line()?;
    let Some(fault) = pump.fault(status)? else { return Ok(pump.messages.counters) };
    let status = pump.messages.status.map_or(String::new(), |status| format!(" (last report: {status})"));
    Err(Failure::Program { cause: format!("{program} {fault}{status}"), last_words: pump.messages.last_lines.into() })
}

struct Pump<'a> {
    program: &'a Program,
    pipes: &'a mut dyn Pipes,
    stdin: Option<File>,
    stdout: Option<File>,
    stderr: Option<File>,
    unwritten: Buffer,
    input_bytes: usize,
    has_left_input: bool,
    output: Vec<u8>,
    output_bytes: usize,
    /// What has gone through the pipes since the last wait. The end of a chunk counts as a whole one.
    round_bytes: usize,
    messages: Messages<'a>,
}

impl Pump<'_> {
    /// Works until the program has ended and its output is whole, or else gives `None` once it has timed out.
    fn until_exit(&mut self, family: &mut Family) -> Result<Option<ExitStatus>> {
        let (mut moved, mut checked, mut has_warned) = (Instant::now(), Instant::now(), false);
        loop {
            // A program closes its output just before it can be waited for.
            let pause = if self.stdout.is_none() { moved.elapsed().min(TICK) } else { TICK };
            self.round_bytes = 0;
            let [stdin, stdout, stderr] = self.wait(pause).at(self.program)?;
            if (stdin && self.write_input()?) | (stdout && self.read_output()?) | (stderr && self.read_messages()?) {
                moved = Instant::now();
            }
            if (1..CHUNK_BYTES / 4).contains(&self.round_bytes) {
                std::thread::sleep(NAP);
            }
            if checked.elapsed() >= TICK {
                self.pipes.check_running()?;
                checked = Instant::now();
            } else if self.stdout.is_some() {
                continue;
            }
            match family.child.try_wait().at(self.program)? {
                Some(status) if self.stdout.is_none() || !(status.success() || self.program.may_fail) => {
                    return Ok(Some(status));
                }
                Some(_) if moved.elapsed() > PATIENCE && !std::mem::replace(&mut has_warned, true) => {
                    log(&format!(
                        "millrun: {} has ended, but a process of its own holds its output open",
                        self.program
                    ));
                }
                _ if self.program.timeout.is_some_and(|timeout| moved.elapsed() > timeout) => return Ok(None),
                _ => {}
            }
        }
    }

    /// Which of the pipes are ready, or closed, within `pause`.
    fn wait(&self, pause: Duration) -> io::Result<[bool; 3]> {
        let pipes = [(&self.stdin, libc::POLLOUT), (&self.stdout, libc::POLLIN), (&self.stderr, libc::POLLIN)];
        let mut pipes = pipes.map(|(pipe, events)| libc::pollfd {
            fd: pipe.as_ref().map_or(-1, File::as_raw_fd),
            events,
            revents: 0,
        });
        // SAFETY: `pipes` has the three entries that the call is told of. It skips negative descriptors.
        if unsafe { libc::poll(pipes.as_mut_ptr(), 3, pause.as_millis().max(1) as libc::c_int) } < 0 {
            unless_busy::<()>(Err(io::Error::last_os_error()))?;
        }
        Ok(pipes.map(|pipe| pipe.revents != 0))
    }

    fn write_input(&mut self) -> Result<bool> {
        if self.unwritten.is_empty() && !self.fetch_input()? {
            self.stdin = None;
            return Ok(true);
        }
        let Some(stdin) = &mut self.stdin else { return Ok(false) };
        match unless_busy(stdin.write(&self.unwritten)) {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => (self.stdin, self.has_left_input) = (None, true),
            written => match written.at(self.program)? {
                Some(count) => {
                    self.unwritten.advance(count);
                    self.round_bytes += if self.unwritten.is_empty() { CHUNK_BYTES } else { count };
                }
                None => return Ok(false),
            },
        }
        Ok(true)
    }

    fn fetch_input(&mut self) -> Result<bool> {
        let Some(bytes) = self.pipes.input()? else { return Ok(false) };
        self.input_bytes += bytes.len();
        self.unwritten = bytes;
        Ok(true)
    }

    fn read_output(&mut self) -> Result<bool> {
        let count = read(&mut self.stdout, &mut self.output[self.output_bytes..]).at(self.program)?;
        self.output_bytes += count;
        self.round_bytes += count;
        if self.output_bytes == self.output.len() || self.stdout.is_none() {
            self.round_bytes += CHUNK_BYTES;
            self.pipes.output(&self.output[..std::mem::take(&mut self.output_bytes)])?;
        }
        Ok(count > 0 || self.stdout.is_none())
    }

    fn read_messages(&mut self) -> Result<bool> {
        let mut bytes = [0; 32 << 10];
        let count = read(&mut self.stderr, &mut bytes).at(self.program)?;
        self.round_bytes += count;
        self.messages.push(&bytes[..count]).map(|()| count > 0)
    }

    /// What the program did wrong, if anything.
    fn fault(&mut self, status: Option<ExitStatus>) -> Result<Option<String>> {
        let Some(status) = status else {
            let seconds = self.program.timeout.unwrap_or_default().as_secs_f64();
            return Ok(Some(format!("timed out: it neither read nor wrote for {seconds} s")));
        };
        if !status.success() && !self.program.may_fail {
            return Ok(Some(match status.signal() {
                Some(signal) => format!("was killed by signal {signal}"),
                None => format!("exited with status {}", status.code().unwrap_or(-1)),
            }));
        }
        if self.stdin.is_some() {
            self.has_left_input = !self.unwritten.is_empty() || self.fetch_input()?;
        }
        while self.has_left_input && self.input_bytes <= UNNOTICED_BYTES && self.fetch_input()? {}
        let is_noticed = self.has_left_input && self.input_bytes > UNNOTICED_BYTES && !self.program.may_leave_input;
        Ok(is_noticed.then(|| "ended before it had read all of its input (broken pipe)".into()))
    }
}

/// Reads what is there, and closes the pipe at its end.
fn read(pipe: &mut Option<File>, buffer: &mut [u8]) -> io::Result<usize> {
    let count = pipe.as_mut().map_or(Ok(None), |pipe| unless_busy(pipe.read(buffer)))?;
    if count == Some(0) {
        *pipe = None;
    }
    Ok(count.unwrap_or(0))
}

fn unless_busy<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        outcome => outcome.map(Some),
    }
}
