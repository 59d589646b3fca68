//! Where rows go that a job can't use.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use millrun_engine::{Context, Counter, Error, IoContext, Origin, Result, printable};
use parking_lot::Mutex;

use super::spool::{Destination, Spool};
use super::value::escape_bytes;
use crate::{Codec, Format};

/// A stream fails if this many rows are bad before any is good.
pub(crate) const MOST_FIRST_BAD_ROWS: usize = 1000;

/// A row's line number, its whole record, and why it is refused.
type Row<'a> = (u64, &'a [u8], &'a str);

/// What becomes of bad rows. Clones share one destination, and each row reaches it before the call returns,
/// unless it is [checkpointed](Rejects::checkpointed).
///
/// A file gets the columns `source`, `line`, `reason` and `record`, as JSON Lines or TSV if its name says so, and else
/// as CSV. In a record that is not UTF-8, the stray bytes are written as `\xHH` and backslashes are doubled.
#[derive(Clone, Debug, Default)]
pub struct Rejects {
    target: Target,
    counter: Counter,
    second_counter: Counter,
    watch: Option<Arc<Watch>>,
}

#[derive(Clone, Debug, Default)]
enum Target {
    #[default]
    Fail,
    Nowhere,
    Stderr,
    File(Arc<Mutex<Log>>),
}

#[derive(Debug, Default)]
struct Watch {
    any_good: AtomicBool,
    bad: AtomicUsize,
}

impl Rejects {
    /// The first bad row fails the job.
    pub fn fail() -> Rejects {
        Rejects::default()
    }

    /// Rows are only counted, for a trial.
    pub fn nowhere(counter: Counter) -> Rejects {
        Rejects { target: Target::Nowhere, counter, ..Rejects::default() }
    }

    /// Rows go to standard error.
    pub fn stderr(counter: Counter) -> Rejects {
        Rejects { target: Target::Stderr, counter, ..Rejects::default() }
    }

    /// Rows go to the file at `path`, which is made now. A file of rows set aside earlier is added to, unless
    /// `overwrite` has it emptied, by the first row or [`Rejects::restart`]. Any other file is refused, so that a slip
    /// of the hand destroys no data.
    pub fn file(path: &Path, overwrite: bool, counter: Counter) -> Result<Rejects> {
        let mut log = Log::new(path)?;
        if overwrite {
            (log.kept, log.stale) = (0, true);
        }
        log.open()?;
        Ok(Rejects { target: Target::File(Arc::new(Mutex::new(log))), counter, ..Rejects::default() })
    }

    /// Like [`Rejects::file`], but the file and its folders are made only when a row comes.
    pub fn file_if_needed(path: &Path, counter: Counter) -> Result<Rejects> {
        Ok(Rejects { target: Target::File(Arc::new(Mutex::new(Log::new(path)?))), counter, ..Rejects::default() })
    }

    /// Where a stream's rows go unless the user says: to a file in `folder`, or else to standard error.
    pub fn of_stream(folder: Option<&Path>, counter: Counter) -> Result<Rejects> {
        match folder {
            Some(folder) => Rejects::file_if_needed(&folder.join("bad-rows.csv"), counter),
            None => Ok(Rejects::stderr(counter)),
        }
    }

    /// If the job takes checkpoints, has each row reach a file exactly once, with the checkpoint that covers it.
    /// `kind` tells this file from the job's others.
    pub fn checkpointed(self, kind: &str, context: &Context) -> Result<Rejects> {
        let (Some(checkpoints), Target::File(shared)) = (context.checkpoints(), &self.target) else { return Ok(self) };
        let mut log = shared.lock();
        if fs::metadata(&log.path).is_ok_and(|about| !about.is_file()) {
            return Ok(self.clone());
        }
        let (name, destination) =
            (checkpoints.new_name(kind), Destination { path: log.path.clone(), header: log.header() });
        (log.file, log.spool) = (None, Some(Spool::open(&name, destination, checkpoints)?));
        let (shared, context, is_resumed) = (shared.clone(), context.clone(), checkpoints.resumed_from() > 0);
        checkpoints.enlist(&name, move |snapshot| {
            let Log { spool, stale, .. } = &mut *shared.lock();
            // What a stream that resumes finds in the file is its own.
            let is_stale = std::mem::take(stale) && !(is_resumed && context.is_stream());
            spool.as_mut().map_or(Ok(()), |spool| spool.save(is_stale, snapshot))
        });
        Ok(self.clone())
    }

    /// Makes the job fail if its first 1,000 rows are all bad, as a stream in the wrong format should.
    pub fn watchful(self) -> Rejects {
        Rejects { watch: Some(Arc::default()), ..self }
    }

    /// The same destination, for rows that `counter` counts, such as late ones.
    pub fn with_counter(self, counter: Counter) -> Rejects {
        Rejects { counter, ..self }
    }

    /// The same destination, for rows that `second_counter` counts as well.
    pub(crate) fn also_counted(self, second_counter: Counter) -> Rejects {
        Rejects { second_counter, ..self }
    }

    /// Whether the job goes on after a bad row.
    pub fn sets_aside(&self) -> bool {
        !matches!(self.target, Target::Fail)
    }

    /// Fails if `input` is the file that rows go to.
    pub fn refuse_input(&self, input: &Path) -> Result<()> {
        let Target::File(log) = &self.target else { return Ok(()) };
        match (fs::canonicalize(input), fs::canonicalize(&log.lock().path)) {
            (Ok(read), Ok(written)) if read == written && read.is_file() => {
                Err(Error::Usage(format!("{} is an input, so rows can't be set aside in it", input.display())))
            }
            _ => Ok(()),
        }
    }

    /// Takes back the rows in the file and their count, for a job that starts again.
    pub fn restart(&self) -> Result<()> {
        self.counter.set(0);
        if let Target::File(log) = &self.target { log.lock().rewind() } else { Ok(()) }
    }

    /// Sets aside the `record` at `line` of `origin`, or fails the job with `reason`.
    pub fn reject(&self, origin: &Origin, line: u64, record: &[u8], reason: &str) -> Result<()> {
        self.reject_all(origin, &[(line, record, reason)])
    }

    /// Like [`Rejects::reject`] for each line, record and reason, with one write.
    pub fn reject_all(&self, origin: &Origin, rows: &[(u64, &[u8], &str)]) -> Result<()> {
        let Some(first) = rows.first() else { return Ok(()) };
        let describe = |(line, _, reason): &Row| format!("{}, line {line}: {reason}", printable(&origin.name));
        match &self.target {
            Target::Fail => {
                return Err(Error::Data(format!("{}; --bad-rows FILE sets such rows aside", describe(first))));
            }
            Target::Nowhere => {}
            Target::Stderr => {
                let report = |row: &Row| format!("set aside {}: {}\n", describe(row), printable(&escape_bytes(row.1)));
                io::stderr().write_all(rows.iter().map(report).collect::<String>().as_bytes()).at("standard error")?;
            }
            Target::File(log) => log.lock().append(&origin.name, rows)?,
        }
        self.counter.add(rows.len());
        self.second_counter.add(rows.len());
        if let Some(watch) = &self.watch
            && !watch.any_good.load(Relaxed)
            && watch.bad.fetch_add(rows.len(), Relaxed) + rows.len() >= MOST_FIRST_BAD_ROWS
        {
            return Err(Error::Data(format!("the first 1,000 rows are all bad, such as {}", describe(first))));
        }
        Ok(())
    }

    /// Tells a [watchful](Rejects::watchful) one that not all rows are bad.
    pub fn note_good_row(&self) {
        if let Some(watch) = self.watch.as_ref().filter(|watch| !watch.any_good.load(Relaxed)) {
            watch.any_good.store(true, Relaxed);
        }
    }
}

/// A file of rows that were set aside.
#[derive(Debug)]
struct Log {
    path: PathBuf,
    /// The separator of its fields, unless it is JSON Lines.
    separator: Option<&'static str>,
    file: Option<File>,
    /// The bytes that it held before this job.
    kept: u64,
    /// Whether it still has rows that are to be overwritten.
    stale: bool,
    /// Where the rows wait, in a job that takes checkpoints.
    spool: Option<Spool>,
}

impl Log {
    const COLUMNS: [&str; 4] = ["source", "line", "reason", "record"];

    fn new(path: &Path) -> Result<Log> {
        let (format, place) = (Format::of_path(path), path.display());
        if format.is_some_and(Format::is_columnar) || Codec::of_path(path).is_some() {
            return Err(Error::Usage(format!("{place}: rows are set aside as plain text; name a .csv or .jsonl file")));
        }
        let separator = match format {
            Some(Format::Jsonl) => None,
            Some(Format::Tsv) => Some("\t"),
            _ => Some(","),
        };
        let kept = fs::metadata(path).ok().filter(|about| about.is_file()).map_or(0, |about| about.len());
        if kept > 0 {
            let mut start = Vec::new();
            File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).at(&place)?;
            let is_ours = match separator {
                Some(separator) => start.starts_with(Log::COLUMNS.join(separator).as_bytes()),
                None => start.starts_with(b"{\"source\":") && memchr::memmem::find(&start, b",\"reason\":").is_some(),
            };
            if !is_ours {
                return Err(Error::Usage(format!(
                    "{place} holds something other than rows that were set aside; remove it, or name another file"
                )));
            }
        }
        Ok(Log { path: path.to_path_buf(), separator, file: None, kept, stale: false, spool: None })
    }

    fn open(&mut self) -> Result<&File> {
        let create = |path: &Path| {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            OpenOptions::new().append(true).create(true).open(path)
        };
        let file = self.file.take().map_or_else(|| create(&self.path), Ok).at(self.path.display())?;
        Ok(self.file.insert(file))
    }

    fn header(&self) -> String {
        self.separator.map_or(String::new(), |separator| Log::COLUMNS.join(separator) + "\n")
    }

    fn rewind(&mut self) -> Result<()> {
        if let Some(spool) = &mut self.spool {
            return spool.rewind();
        }
        self.stale = false;
        let regular = self.file.as_ref().filter(|file| file.metadata().is_ok_and(|about| about.is_file()));
        regular.map_or(Ok(()), |file| file.set_len(self.kept)).at(self.path.display())
    }

    fn append(&mut self, source: &str, rows: &[Row]) -> Result<()> {
        let (separator, mut text) = (self.separator, String::new());
        let quote = |text: &str| match separator {
            Some(_) => format!("\"{}\"", text.replace('"', "\"\"")),
            None => serde_json::Value::from(text).to_string(),
        };
        let source = quote(source);
        for (line, record, reason) in rows {
            let (reason, record) = (quote(reason), quote(&escape_bytes(record)));
            text += &match separator {
                Some(between) => format!("{source}{between}{line}{between}{reason}{between}{record}\n"),
                None => format!("{{\"source\":{source},\"line\":{line},\"reason\":{reason},\"record\":{record}}}\n"),
            };
        }
        if let Some(spool) = &mut self.spool {
            return spool.append(&text);
        }
        if self.stale {
            self.rewind()?;
        }
        let (header, mut file) = (self.header(), self.open()?);
        if file.metadata().is_ok_and(|about| about.is_file() && about.len() == 0) {
            text.insert_str(0, &header);
        }
        file.write_all(text.as_bytes()).at(self.path.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin() -> Origin {
        Origin { name: "in.csv".into(), input: 0, offset: 0, line: 1 }
    }

    #[test]
    fn a_file_keeps_earlier_rows_and_a_restart_doubles_none() {
        let folder = tempfile::tempdir().unwrap();
        let (path, counter) = (folder.path().join("new/bad.csv"), Counter::default());
        let first = Rejects::file_if_needed(&path, counter.clone()).unwrap();
        assert!(!path.exists());
        first.reject(&origin(), 2, b"a,\"b\"", "one").unwrap();
        let second = Rejects::file(&path, false, counter.clone()).unwrap();
        for _ in 0..2 {
            second.restart().unwrap();
            second.reject(&origin(), 3, b"\\\xe9", "two").unwrap();
        }
        let expected = r#"source,line,reason,record
"in.csv",2,"one","a,""b"""
"in.csv",3,"two","\\\xE9"
"#;
        assert_eq!((fs::read_to_string(&path).unwrap().as_str(), counter.get()), (expected, 1));
        assert!(second.refuse_input(&path).is_err());
        let third = Rejects::file(&path, true, counter).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);
        third.restart().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"");
    }

    #[test]
    fn other_data_is_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("data.jsonl");
        fs::write(&path, "{\"a\":1}\n").unwrap();
        assert!(Rejects::file(&path, true, Counter::default()).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"{\"a\":1}\n");
    }

    #[test]
    fn a_stream_fails_only_if_it_starts_with_bad_rows() {
        let folder = tempfile::tempdir().unwrap();
        let watchful =
            || Rejects::file(&folder.path().join("bad.jsonl"), false, Counter::default()).unwrap().watchful();
        let (hopeless, mixed, rows) = (watchful(), watchful(), [(1, &b"x"[..], "why"); 999]);
        hopeless.reject_all(&origin(), &rows).unwrap();
        assert!(hopeless.reject(&origin(), 1000, b"x", "why").is_err());
        mixed.note_good_row();
        (0..2).for_each(|_| mixed.reject_all(&origin(), &rows).unwrap());
    }
}
