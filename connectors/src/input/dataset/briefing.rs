//! A dataset on a cluster. One process lists and samples it, and briefs the tasks, so that all agree on its types.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use millrun_engine::{Context, Demand, Error, Origin, Result, counter, printable};
use serde::{Deserialize, Serialize};

use super::super::listing::Found;
use super::super::span::Span;
use super::super::table::{Knowledge, adapt};
use super::super::{Entry, Input, folders};
use super::{Dataset, Split, Study};
use crate::records::{Evidence, Rejects};
use crate::s3;

/// The files of a dataset, and what is known of their columns.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Briefing {
    files: Vec<Listed>,
    lessons: Vec<Lesson>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Listed {
    path: OsString,
    size: u64,
    object: Option<s3::Object>,
}

/// The [`Knowledge`] for one demand.
#[derive(Clone, Serialize, Deserialize)]
struct Lesson {
    topic: Topic,
    /// A schema, in Arrow's IPC format.
    typed: Option<Vec<u8>>,
    evidence: Option<Evidence>,
    is_whole: bool,
}

/// The columns that were asked for, and the files that were ruled out.
type Topic = (String, Vec<usize>);

/// What one task has seen of the types in its split.
#[derive(Serialize, Deserialize)]
pub struct Findings(Option<Evidence>);

/// The studies that a dataset keeps: its surveys, or all of them if tasks will need them.
#[derive(Default)]
pub(super) struct Lessons {
    learned: Vec<Lesson>,
    pub are_for_tasks: bool,
    /// In a task, the files that it reads.
    own: Option<Vec<usize>>,
}

impl Input {
    /// As [`Input::open`], for a job whose tasks will be given a [`Dataset::briefing`].
    #[doc(hidden)]
    pub fn open_to_brief(&self, context: &Context) -> Result<Dataset> {
        let refusal = |what: &str| {
            let advice = "save it to a shared file system or S3 first, or leave out --spark";
            Err(Error::Usage(format!("--spark runs batch jobs on files, and can't read {what}; {advice}")))
        };
        if self.is_stream() {
            return refusal("a stream");
        }
        let dataset = self.open(context)?;
        match dataset.entries.iter().find(|entry| entry.size().is_none()) {
            Some(pipe) => refusal(&pipe.name),
            None => Ok(Dataset { lessons: Lessons { are_for_tasks: true, ..Lessons::default() }, ..dataset }),
        }
    }

    /// Opens one task's `split`. If the input sets bad rows aside, they go to `bad_rows`, a new `.jsonl` file.
    #[doc(hidden)]
    pub fn open_briefed(&self, briefing: &Briefing, split: &Split, bad_rows: &Path, job: &Context) -> Result<Dataset> {
        let encoding = self.resolved_encoding()?;
        let entry = |(index, file): (usize, &Listed)| {
            let is_own = split.files.contains(&index);
            let found = file.find(is_own)?;
            let (format, span): (_, Option<Span>) = (self.format_of(&found.path)?, split.span.filter(|_| is_own));
            Ok(Arc::new(Entry { span, ..Entry::new(index, found, format, encoding, job) }))
        };
        let entries = briefing.files.iter().enumerate().map(entry).collect::<Result<_>>()?;
        let rejects = match self.bad_rows {
            Some(_) => Rejects::file_if_needed(bad_rows, job.counter(counter::BAD_ROWS))?,
            None => Rejects::fail(),
        };
        let dataset = Dataset::new(entries, self.format_of(Path::new("the input"))?, self.options()?, rejects, job)?;
        let lessons =
            Lessons { learned: briefing.lessons.clone(), are_for_tasks: false, own: Some(split.files.clone()) };
        Ok(Dataset { lessons, ..dataset })
    }

    /// Whether [`Input::bad_rows`] was called.
    #[doc(hidden)]
    pub fn sets_rows_aside(&self) -> bool {
        self.bad_rows.is_some()
    }
}

impl Listed {
    /// Checks, if this task `reads` it, that it is the file that was listed.
    fn find(&self, reads: bool) -> Result<Found> {
        let path = PathBuf::from(&self.path);
        if let (Some(object), Some(location)) = (&self.object, s3::Location::parse(&path)?) {
            return Ok(Found::in_s3(s3::Stored::new(&location, object.clone())));
        }
        let problem = match reads.then(|| fs::metadata(&path)) {
            Some(Err(cause)) => cause.to_string(),
            Some(Ok(found)) if found.len() != self.size => format!("it has {} bytes, not {}", found.len(), self.size),
            _ => return Ok(Found::local(path, Some(self.size))),
        };
        let advice = "put it in S3, or on a file system that every machine mounts at the same path";
        Err(Error::User(format!("an executor can't see {} ({problem}); {advice}", path.display()).into()))
    }
}

impl Dataset {
    /// What tasks need in order to plan as this process has planned.
    pub fn briefing(&self) -> Briefing {
        let listed = |entry: &Arc<Entry>| Listed {
            path: entry.path.clone().into(),
            size: entry.size().unwrap_or(0),
            object: entry.object().cloned(),
        };
        let lessons = self.lessons.learned.clone();
        Briefing { files: self.entries.iter().map(listed).collect(), lessons }
    }

    /// In a task, surveys its split.
    pub fn findings(&mut self, demand: &Demand) -> Result<Findings> {
        self.resolve(demand)?;
        self.survey(demand)?;
        Ok(Findings(self.studied.as_ref().and_then(|study| study.knowledge.evidence.clone())))
    }

    /// Settles the types of the demanded columns, by the `findings` of all splits, in order.
    pub fn learn(&mut self, demand: &Demand, findings: impl IntoIterator<Item = Findings>) {
        let topic = topic(demand, &folders::wanted(&self.entries, demand, &self.options));
        let mut lessons = self.lessons.learned.iter_mut();
        if let Some(Lesson { evidence: Some(evidence), is_whole, .. }) = lessons.find(|lesson| lesson.topic == topic) {
            findings.into_iter().filter_map(|findings| findings.0).for_each(|found| evidence.merge(&found));
            *is_whole = true;
        }
    }

    /// Sets aside the bad row that a task wrote as `json`.
    pub fn set_aside(&self, json: &[u8]) -> Result<()> {
        #[derive(Deserialize)]
        struct Row {
            source: String,
            line: u64,
            reason: String,
            record: String,
        }
        let Row { source, line, reason, record } =
            serde_json::from_slice(json).map_err(|cause| Error::User(cause.into()))?;
        let origin = Origin { name: source.into(), input: 0, offset: 0, line };
        self.rejects.reject(&origin, line, record.as_bytes(), &reason)
    }

    /// The study that an earlier one for this `demand` leads to, which may have been made by another process.
    pub(super) fn recall(&mut self, asked: &Demand) -> Result<Option<Study>> {
        let Lessons { learned: lessons, own, .. } = &self.lessons;
        if lessons.is_empty() {
            return Ok(None);
        }
        let wanted = folders::wanted(&self.entries, asked, &self.options);
        let topic = topic(asked, &wanted);
        let Some(Lesson { typed, evidence, is_whole, .. }) =
            lessons.iter().find(|lesson| lesson.topic == topic).cloned()
        else {
            let unknown = format!("a task asked for columns that its job does not read: {}", printable(&topic.0));
            return if own.is_some() { Err(Error::Usage(unknown)) } else { Ok(None) };
        };
        let typed = typed.map(|bytes| StreamReader::try_new(bytes.as_slice(), None).map(|reader| reader.schema()));
        let typed = typed.transpose()?.map(Arc::unwrap_or_clone);
        let demand = typed.as_ref().map_or_else(|| asked.clone(), |typed| adapt(asked, typed, evidence.is_some()));

        let mut inputs = Vec::new();
        for index in own.clone().unwrap_or_else(|| (0..wanted.len()).filter(|&index| wanted[index]).collect()) {
            let entry = self.entries[index].clone();
            match &self.contents[index] {
                Some(content) => inputs.push((entry, content.clone())),
                None => inputs.extend(self.sample(&[entry], &demand, &wanted)?.0),
            }
        }
        let knowledge = Knowledge { demand, typed, evidence, is_plain_text: self.is_plain_text(), is_whole };
        Ok(Some(Study { asked: asked.clone(), wanted, inputs, knowledge }))
    }

    /// Keeps what `study` has shown.
    pub(super) fn remember(&mut self, study: &Study) -> Result<()> {
        let Knowledge { typed, evidence, is_whole, .. } = &study.knowledge;
        let typed = typed.as_ref().map(|typed| StreamWriter::try_new(Vec::new(), typed)?.into_inner()).transpose()?;
        let topic = topic(&study.asked, &study.wanted);
        self.lessons.learned.retain(|lesson| lesson.topic != topic);
        self.lessons.learned.push(Lesson { topic, typed, evidence: evidence.clone(), is_whole: *is_whole });
        Ok(())
    }
}

fn topic(demand: &Demand, wanted: &[bool]) -> Topic {
    let columns = Demand { constraints: Vec::new(), ..demand.clone() };
    (format!("{columns:?}"), (0..wanted.len()).filter(|&file| !wanted[file]).collect())
}
