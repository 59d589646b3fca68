//! Where tasks run: their folders, the files in them, their programs and their environment.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use millrun_connectors::Staging;
use millrun_engine::{Context, Error, IoContext, Result};
use millrun_operators::process::{Failure, Program, TaskCounters};
use tempfile::TempDir;

use super::Refusal;
use super::listing::{local_path, uri};
use super::spec::{Reducer, Spec};
use super::splits::Split;
use crate::pipe::Ends;

/// A file or folder that every task finds in its directory.
pub struct Shipped {
    path: PathBuf,
    name: String,
}

impl Shipped {
    /// Reads paths, each perhaps followed by `#` and another name.
    pub fn list<'a>(given: impl Iterator<Item = &'a str>) -> Result<Vec<Shipped>, Refusal> {
        let mut files: Vec<Shipped> = Vec::new();
        for text in given.filter(|text| !text.is_empty()) {
            let text = local_path(text).map_err(Refusal::missing_file)?;
            let (path, alias) = text.rsplit_once('#').filter(|_| !Path::new(text).exists()).unwrap_or((text, ""));
            let name = if alias.is_empty() { Path::new(path).file_name().unwrap_or_default() } else { alias.as_ref() };
            if Path::new(name).file_name() != Some(name) {
                return Err(Refusal::invalid(format!(
                    "{text} needs a plain name in the task's folder, as in path#name"
                )));
            }
            let path = fs::canonicalize(path).at(format_args!("shipping {path}")).map_err(Refusal::missing_file)?;
            match files.iter().find(|other| *other.name == *name) {
                Some(other) if other.path == path => {}
                Some(other) => return Err(Refusal::invalid(format!("two shipped files are called {}", other.name))),
                None => files.push(Shipped { path, name: name.to_string_lossy().into() }),
            }
        }
        Ok(files)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Mapper,
    Combiner,
    Reducer,
}

/// A job's private folder, which goes when this does, and its programs.
pub struct Workspace {
    spec: Arc<Spec>,
    context: Context,
    folder: Staging,
    /// What follows `job_` in its id.
    id: String,
    programs: Vec<(Role, Program, Option<String>)>,
}

impl Workspace {
    pub fn new(spec: &Arc<Spec>, context: &Context) -> Result<Workspace> {
        let folder = Staging::private_folder(context.temp_dir()).map_err(|cause| context.temp_error(cause))?;
        let id =
            format!("{}_{:04}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis(), std::process::id());
        let mut workspace =
            Workspace { spec: spec.clone(), context: context.clone(), folder, id, programs: Vec::new() };
        fs::create_dir(workspace.shipped("")).map_err(|cause| context.temp_error(cause))?;
        for Shipped { path, name } in &spec.files {
            workspace.copy(path, &workspace.shipped(name)).at(format_args!("shipping {}", path.display()))?;
        }
        let reducer = if let Reducer::Command(command) = &spec.reducer { Some(command) } else { None };
        let commands = [
            (Role::Mapper, "mapper", spec.mapper.as_ref()),
            (Role::Combiner, "combiner", spec.combiner.as_ref()),
            (Role::Reducer, "reducer", reducer),
        ];
        for (role, title, command) in commands {
            let Some(command) = command else { continue };
            let words = split_command(command);
            let (name, arguments) = words.split_first().ok_or_else(|| Error::Usage(format!("the {title} is empty")))?;
            let properties = &spec.properties;
            let program = Program::new(workspace.locate(name, title)?)
                .args(arguments)
                .shown_as(format!("the {title} `{command}`"))
                .timeout(spec.timeout)
                .ignore_status(!properties.flag("stream.non.zero.exit.is.failure", true))
                .may_leave_input(
                    role == Role::Mapper && properties.get("stream.minRecWrittenToEnableSkip_") == Some("0"),
                )
                .reporter_prefix(properties.get("stream.stderr.reporter.prefix").unwrap_or("reporter:"));
            let is_left_behind = |word: &&&str| Path::new(word).is_file() && !workspace.shipped(word).exists();
            let unshipped = arguments.iter().find(is_left_behind).map(|word| word.to_string());
            workspace.programs.push((role, program, unshipped));
        }
        Ok(workspace)
    }

    fn shipped(&self, name: &str) -> PathBuf {
        self.folder.path().join("files").join(name)
    }

    /// Tasks get copies that they can read and run, as on a cluster, so the user's own files never change.
    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.context.check_cancelled().map_err(io::Error::other)?;
        if !from.is_dir() {
            if !fs::metadata(from)?.is_file() {
                return Err(io::Error::other(format!("{} is not a file", from.display())));
            }
            return fs::copy(from, to).and_then(|_| fs::set_permissions(to, Permissions::from_mode(0o500)));
        }
        fs::create_dir(to)?;
        let mut names = fs::read_dir(from)?.map(|entry| entry.map(|entry| entry.file_name()));
        names.try_for_each(|name| match name? {
            name if self.folder.path().file_name() == Some(&name) => Ok(()),
            name => self.copy(&from.join(&name), &to.join(&name)),
        })
    }

    /// Finds a program: among the shipped files, on the `PATH`, or in the folder that we were started from.
    fn locate(&self, name: &str, title: &str) -> Result<PathBuf> {
        let is_runnable =
            |path: &Path| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 > 0);
        let real = fs::canonicalize(name).ok().filter(|path| path.is_file());
        let under_its_name = Path::new(name).is_relative().then(|| self.shipped(name));
        let under_another = self.spec.files.iter().find(|file| Some(&file.path) == real.as_ref());
        let own_path = self.spec.environment.iter().filter(|(name, _)| name == "PATH").map(|(_, list)| list.into());
        let lists = std::env::var_os("PATH").into_iter().chain(own_path).filter(|_| !name.contains('/'));
        let folders = lists.flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>());
        let mut places = under_its_name
            .into_iter()
            .chain(under_another.map(|file| self.shipped(&file.name)))
            .chain(folders.map(|folder| folder.join(name)))
            .chain([name.into()]);
        if let Some(found) = places.find(|path| is_runnable(path)) {
            return std::path::absolute(found).at(name);
        }
        if let Some(real) = real {
            let copy = self.folder.path().join(title).join(real.file_name().unwrap_or_default());
            fs::create_dir(self.folder.path().join(title)).and_then(|()| self.copy(&real, &copy)).at(name)?;
            return Ok(copy);
        }
        let class = name.rsplit('.').next().filter(|last| last.len() > 1 && last.starts_with(char::is_uppercase));
        if class.is_some() && !name.contains('/') {
            return Err(Error::Usage(format!("the {title} {name} is no program, and a Java class is not supported")));
        }
        let cause = io::Error::new(ErrorKind::NotFound, "not found in -files, on the PATH or in this folder");
        Err(cause).at(format_args!("the {title} {name}"))
    }

    /// Prepares attempt `number` at a `task`, which is a map task if it has a `split`.
    pub fn attempt(&self, task: usize, number: usize, split: Option<&Split>) -> Result<Attempt<'_>> {
        let task_id = format!("{}_{}_{task:06}", self.id, if split.is_some() { 'm' } else { 'r' });
        let mut properties = self.spec.properties.clone();
        properties.set("mapreduce.job.id", format!("job_{}", self.id));
        properties.set("mapreduce.task.id", format!("task_{task_id}"));
        properties.set("mapreduce.task.attempt.id", format!("attempt_{task_id}_{number}"));
        properties.set("mapreduce.task.partition", task.to_string());
        properties.set("mapreduce.task.ismap", split.is_some().to_string());
        if let Some(split) = split {
            properties.set("mapreduce.map.input.file", uri(&split.file.path));
            properties.set("mapreduce.map.input.start", split.start.to_string());
            properties.set("mapreduce.map.input.length", split.length.to_string());
        }
        let variables = properties.variables().map(|(name, value)| (name, value.to_string()));
        let variables = variables.chain(self.spec.environment.iter().cloned()).collect();

        let make_folder = || {
            let folder = tempfile::tempdir_in(self.folder.path())?;
            ["work", "tmp"].iter().try_for_each(|name| fs::create_dir(folder.path().join(name)))?;
            for Shipped { name, .. } in &self.spec.files {
                symlink(self.shipped(name), folder.path().join("work").join(name))?;
            }
            Ok(folder)
        };
        let folder = make_folder().map_err(|cause| self.context.temp_error(cause))?;
        Ok(Attempt { workspace: self, folder, variables })
    }
}

/// The folder and the environment of one attempt at a task.
pub struct Attempt<'a> {
    workspace: &'a Workspace,
    folder: TempDir,
    variables: Vec<(String, String)>,
}

impl Attempt<'_> {
    pub fn run(&self, role: Role, ends: Ends) -> Result<TaskCounters, Failure> {
        let found = self.workspace.programs.iter().find(|(own, ..)| *own == role);
        let (_, program, unshipped) = found.ok_or_else(|| Error::Usage("the job has no such program".into()))?;
        let work = self.folder.path().join("work");
        let program = self.variables.iter().fold(program.clone(), |program, (name, value)| program.env(name, value));
        let program = program.env("TMPDIR", self.folder.path().join("tmp")).env("PWD", &work).current_dir(work);
        let mut outcome = ends.run(&program, &self.workspace.context);
        if let (Err(Failure::Program { cause, .. }), Some(file)) = (&mut outcome, unshipped) {
            *cause = format!("{cause} (a task has {file} only if -files names it)");
        }
        outcome
    }
}

/// Cuts a command at spaces outside quotes, and at every quote that opens or closes.
fn split_command(command: &str) -> Vec<&str> {
    let mut quote = None;
    let words = command.split(|c| match (c, quote) {
        ('\'' | '"', None) => quote.replace(c).is_none(),
        (_, Some(open)) => quote.take_if(|_| c == open).is_some(),
        (_, None) => c == ' ',
    });
    words.filter(|word| !word.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mutate::{fuzz, mutate_text};

    #[test]
    fn fuzzed_commands_lose_only_spaces_and_quotes() {
        let bare = |text: &str| text.replace([' ', '"', '\''], "");
        let check = |command: &String| assert_eq!(bare(&split_command(command).concat()), bare(command));
        fuzz(1000, |random| mutate_text(r#"awk -F',' '{print "a b"}' "it's""#, random), check);
    }

    #[test]
    fn commands_break_at_spaces_and_at_every_quote() {
        assert_eq!(
            split_command(r#" awk  -F',' '{print "a b"}' "" "it's"x\ y|z"#),
            ["awk", "-F", ",", r#"{print "a b"}"#, "it's", r"x\", "y|z"]
        );
    }
}
