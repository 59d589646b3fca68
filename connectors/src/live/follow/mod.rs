//! Follows files as they grow, appear and are rotated.
//!
//! The [`Ledger`] looks at the files several times a second, and knows which is which. The [`Follower`] reads those
//! that are behind, the oldest first. Polling works on every file system, and costs little beside the reading.

mod ledger;
mod mark;
mod names;
mod reading;
mod survey;
mod tail;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrun_engine::{Context, Error, Result, Snapshot};
use parking_lot::Mutex;
use serde_json::Value;

use self::ledger::{Change, FormatOf, Ledger, Moment};
use self::names::originals;
pub(super) use self::reading::Follower;
use self::survey::Survey;
use self::tail::Record;
use super::positions::Positions;
use super::station::TICK;
use crate::Format;
use crate::input::{check_alike, check_exist};

/// The key of the files among the positions of a checkpoint.
const FILES: &str = "files";

/// The name under which a job that has no checkpoint yet remembers how it found the files.
const AT_START: &str = "files at the start";

/// Where a stream begins in what is there already. A job that resumes goes on from its checkpoint instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Begin {
    /// With the first row.
    #[default]
    Start,
    /// With the first row that is completed from now on.
    End,
}

/// Files that are about to be followed.
pub(crate) struct Followed {
    ledger: Arc<Mutex<Ledger>>,
    /// The format of the first file, which all must be alike with.
    pub format: Format,
    /// What the first look has shown.
    changes: Vec<Change>,
}

impl Followed {
    /// Takes a first look at `paths`, where it is to leave the job's `own` files and folders alone.
    ///
    /// If there is no file yet to tell whether they are text or tables, and no other input, this waits for one.
    pub fn open(
        (paths, own): (Vec<PathBuf>, Vec<PathBuf>),
        (begin, is_alone): (Begin, bool),
        format_of: impl Fn(&Path) -> Result<Format> + Clone + Send + 'static,
        context: &Context,
    ) -> Result<Followed> {
        // `app.jsonl.1` has the format of `app.jsonl`.
        let format_of = move |path: &Path| {
            let original = originals(path).into_iter().find(|original| Format::of_path(original).is_some());
            format_of(&original.filter(|_| Format::of_path(path).is_none()).unwrap_or_else(|| path.into()))
        };
        let (asked, fallback) = (format!("{begin:?} of {paths:?}"), format_of(&paths[0])?);
        let is_undecided = is_alone && format_of(Path::new("a.txt"))? != format_of(Path::new("a.csv"))?;
        let saved = saved_records(&asked, context)?;
        let moment = if saved.is_some() { Moment::Return } else { Moment::Start { skips: begin == Begin::End } };
        if saved.is_none() {
            check_exist(&paths, context)?;
        }
        let records = saved.unwrap_or_default();
        let first = Arc::new(Mutex::new(records.iter().find(|record| !record.is_ignored()).map(name_and_format)));
        let mut ledger = Ledger::new(records, Survey::new(paths, own), alike_with(first.clone(), format_of));
        let mut changes = ledger.update(moment, context.clock().now());
        if moment != Moment::Return {
            let refusal = changes.extract_if(.., |change| matches!(change, Change::Refused(..))).next();
            if let Some(Change::Refused(_, error)) = refusal {
                return Err(error);
            }
        }
        if let Some(checkpoints) = context.checkpoints() {
            if moment != Moment::Return {
                let mut snapshot = Snapshot::default();
                snapshot.set("asked", asked).and_then(|()| save(&ledger, &mut snapshot))?;
                checkpoints.record(AT_START, snapshot)?;
            }
            checkpoints.enlist(AT_START, |_| Ok(()));
        }
        while is_undecided && first.lock().is_none() && !context.is_stopping() {
            context.check_cancelled()?;
            std::thread::sleep(TICK);
            changes.extend(ledger.update(Moment::Running, context.clock().now()));
        }
        let format = first.lock().get_or_insert_with(|| ("the stream".into(), fallback)).1;
        Ok(Followed { ledger: Arc::new(Mutex::new(ledger)), format, changes })
    }
}

fn name_and_format(record: &Record) -> (String, Format) {
    (record.first_path.display().to_string(), record.format)
}

/// `format_of`, but it refuses a file that is not of the kind of the `first`.
fn alike_with(
    first: Arc<Mutex<Option<(String, Format)>>>,
    format_of: impl Fn(&Path) -> Result<Format> + Send + 'static,
) -> FormatOf {
    Box::new(move |path| {
        let (name, format, mut first) = (path.display().to_string(), format_of(path)?, first.lock());
        let (first_name, first_format) = first.get_or_insert_with(|| (name.clone(), format));
        check_alike([(first_name.as_str(), *first_format), (&name, format)].into_iter()).map(|()| format)
    })
}

fn save(ledger: &Ledger, snapshot: &mut Snapshot) -> Result<()> {
    snapshot.set(FILES, Value::from_iter(ledger.records.values().map(Record::encode)))
}

/// The files as the checkpoint has them or, if the job died before its first, as it found them when `asked` the same.
fn saved_records(asked: &str, context: &Context) -> Result<Option<Vec<Record>>> {
    let (Some(checkpoints), Some(mut saved)) = (context.checkpoints(), Positions::saved(context)) else {
        return Ok(None);
    };
    if checkpoints.resumed_from() == 0 {
        saved = checkpoints.saved(AT_START);
        if saved.get::<String>("asked")?.as_deref() != Some(asked) {
            return Ok(None);
        }
    }
    let decode = |record| Record::decode(record).ok_or_else(|| saved.misfit("a followed file"));
    saved
        .get::<Vec<Value>>(FILES)?
        .map(|records| records.into_iter().map(decode).collect::<Result<_, Error>>())
        .transpose()
}
