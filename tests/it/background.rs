//! A command that runs while a test changes its files.

use std::io::Write;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use crate::common::Scratch;

/// A test that waits this long has failed.
const TIMEOUT: Duration = Duration::from_secs(30);

/// It is killed when dropped.
pub struct Background<'a> {
    scratch: &'a Scratch,
    child: Child,
}

impl Scratch {
    /// Starts `millrun` with these `arguments`. It adds to the files `.stdout` and `.stderr`.
    pub fn start(&self, arguments: &str) -> Background<'_> {
        self.append(".stdout", "");
        let child = self.command(&format!("exec millrun {arguments} >> .stdout 2>> .stderr")).spawn().unwrap();
        Background { scratch: self, child }
    }

    pub fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let file = std::fs::File::options().append(true).create(true).open(self.path(name));
        file.unwrap().write_all(bytes.as_ref()).unwrap();
    }

    /// The number of the last checkpoint in the folder `ck`.
    pub fn checkpoints_taken(&self) -> u64 {
        let manifest = std::fs::read_to_string(self.path("ck/checkpoint.json")).unwrap_or_default();
        let number = manifest.split_once("\"number\":").and_then(|(_, rest)| rest.split_once(','));
        number.map_or(0, |(digits, _)| digits.parse().unwrap())
    }

    /// Runs a job whose checkpoints are in `ck` until it has read what its small files hold, and stops it.
    #[track_caller]
    pub fn catch_up(&self, arguments: &str) {
        let before = self.checkpoints_taken();
        let mut job = self.start(&format!("{arguments} --checkpoint ck --checkpoint-every 10ms"));
        job.until(|| self.checkpoints_taken() > before);
        job.stop();
    }
}

impl Background<'_> {
    #[track_caller]
    pub fn until(&mut self, condition: impl Fn() -> bool) {
        let start = Instant::now();
        while !condition() {
            let is_running = self.child.try_wait().unwrap().is_none();
            assert!(
                is_running && start.elapsed() < TIMEOUT,
                "{}{}",
                self.scratch.read(".stdout"),
                self.scratch.read(".stderr")
            );
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn prints(&mut self, text: &str) {
        let scratch = self.scratch;
        self.until(|| scratch.read(".stdout").contains(text));
    }

    /// Sends SIGINT, and gives all that was printed in this folder.
    #[track_caller]
    pub fn stop(mut self) -> String {
        Command::new("bash").args(["-c", &format!("kill -INT {}", self.child.id())]).status().unwrap();
        assert!(self.child.wait().unwrap().success(), "{}", self.scratch.read(".stderr"));
        self.scratch.read(".stdout")
    }

    /// Sends SIGKILL to a job that must still be running.
    #[track_caller]
    pub fn kill(mut self) {
        assert!(self.child.try_wait().unwrap().is_none(), "{}", self.scratch.read(".stderr"));
    }
}

impl Drop for Background<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}
