//! A scratch folder to run the command in.

use std::path::PathBuf;
use std::process::Command;

const LONGEST_SCRIPT: &str = "5m";

pub struct Scratch(tempfile::TempDir);

/// How a script ended.
#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Scratch {
    pub fn new(files: &[(&str, &str)]) -> Scratch {
        let scratch = Scratch(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| scratch.write(name, text));
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// The names in a folder, hidden ones too, in order.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The command that runs a bash `script` here, with `millrun` on its path.
    pub fn command(&self, script: &str) -> Command {
        self.with_script(Command::new("bash"), script)
    }

    fn with_script(&self, mut bash: Command, script: &str) -> Command {
        let folder = std::path::Path::new(env!("CARGO_BIN_EXE_millrun")).parent().unwrap();
        bash.args(["-eo", "pipefail", "-c", script]).current_dir(self.0.path()).env("LC_ALL", "C");
        bash.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
        bash
    }

    /// Runs a script to its end. One that hangs is killed, with its children, and has no status.
    pub fn run(&self, script: &str) -> Ran {
        let mut bash = Command::new("timeout");
        bash.args(["--signal=KILL", LONGEST_SCRIPT, "bash"]);
        let output = self.with_script(bash, script).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ran { status: output.status.code(), stdout, stderr }
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        let ran = self.run(script);
        assert_eq!(ran.status, Some(0), "{script}: {ran:?}");
        ran.stdout
    }

    /// Checks what each script prints. In the expected text, `|` stands for a line end.
    #[track_caller]
    pub fn prints(&self, cases: &[(&str, &str)]) {
        let wrong = cases.iter().filter_map(|(script, expected)| {
            let ran = self.run(script);
            let is_right = ran.status == Some(0) && ran.stdout == expected.replace('|', "\n") + "\n";
            (!is_right).then(|| format!("{script}\n  expected {expected:?}\n  but got {ran:?}\n"))
        });
        let wrong: String = wrong.collect();
        assert!(wrong.is_empty(), "\n{wrong}");
    }

    /// Checks that a script exits with `status`, and that its error has these `words`.
    #[track_caller]
    pub fn refuses(&self, script: &str, status: i32, words: &[&str]) {
        let ran = self.run(script);
        assert!(ran.status == Some(status) && words.iter().all(|word| ran.stderr.contains(word)), "{script}: {ran:?}");
    }
}
