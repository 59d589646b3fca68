//! Keeps track of which file is which, as they are renamed, truncated, copied and packed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use millrun_engine::{Error, Result, micros};

use super::mark::{Bytes, FileId, Mark, Stamp, WINDOW, folder_id};
use super::names::{kin_of, originals};
use super::survey::{Siblings, Sighting, Survey};
use super::tail::{Record, Standing};
use crate::{Codec, Format};

/// Files are numbered apart from a job's other inputs, since their numbers last from run to run.
const FIRST_INPUT: usize = 1 << 30;

/// How many files that are gone can be recognised if they come back.
const MOST_GONE: usize = 1000;

/// Two files that start with so many of the same bytes are not alike by chance.
const TELLING_BYTES: u64 = 1 << 10;

/// A file that may be a copy in the making is judged once it has not changed for this long.
const SETTLE: Duration = Duration::from_secs(1);

/// The format in which a new file is to be read, or why it can't be.
pub(crate) type FormatOf = Box<dyn Fn(&Path) -> Result<Format> + Send>;

/// What a look at the files has shown.
pub(super) enum Change {
    /// This input may have more to read.
    Grew(usize),
    /// The file that this input has open is no longer the one to read.
    Replaced(usize),
    /// A file can't be read.
    Refused(PathBuf, Error),
}

/// When the files are looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Moment {
    /// At the very start of the job, and whether it passes over what is there.
    Start {
        skips: bool,
    },
    /// When the job has been down.
    Return,
    Running,
    /// When it has been stopped, so that there is no later look to wait for.
    Last,
}

/// A file that is not followed, or not yet.
struct Stranger {
    stamp: Stamp,
    /// When it was first seen with that stamp.
    since: i64,
    /// The input that it is a copy of the start of.
    copy_of: Option<usize>,
    is_refused: bool,
    is_own: bool,
}

enum Verdict {
    New,
    /// It has the text of this input, or a shorter one with this mark.
    Continues(usize, Option<Mark>),
    CopyOf(usize),
    Wait,
}

/// How a file compares with a mark.
enum Likeness {
    Holds,
    /// It ends before the mark does, and this is its own.
    Shorter(Mark),
    Differs,
}

fn compare(path: &Path, mark: &Mark) -> io::Result<Likeness> {
    let mut bytes = Bytes::open(path)?;
    Ok(if !mark.begins(&bytes.take(WINDOW.min(mark.length as usize))?) {
        Likeness::Differs
    } else if !bytes.skip_to(mark.length)? {
        Likeness::Shorter(Mark::of_whole(path)?)
    } else if mark.length == 0 || bytes.ends_like(mark) {
        Likeness::Holds
    } else {
        Likeness::Differs
    })
}

fn holds(path: &Path, mark: &Mark) -> bool {
    matches!(compare(path, mark), Ok(Likeness::Holds))
}

fn is_packed(path: &Path) -> bool {
    Codec::of_path(path).is_some()
}

pub(super) struct Ledger {
    pub records: BTreeMap<usize, Record>,
    pub format_of: FormatOf,
    survey: Survey,
    strangers: HashMap<FileId, Stranger>,
    next_input: usize,
    changes: Vec<Change>,
}

impl Ledger {
    pub fn new(records: Vec<Record>, survey: Survey, format_of: FormatOf) -> Ledger {
        let next_input = records.iter().map(|record| record.input + 1).max().unwrap_or(FIRST_INPUT);
        let records = records.into_iter().map(|record| (record.input, record)).collect();
        Ledger { records, format_of, survey, strangers: HashMap::new(), next_input, changes: Vec::new() }
    }

    /// Looks at the files, and brings the records up to date.
    pub fn update(&mut self, moment: Moment, now: i64) -> Vec<Change> {
        let sightings = self.survey.look(self.records.values().map(|record| record.first_path.as_path()));
        let mut unclaimed: HashMap<FileId, Sighting> = sightings.into_iter().map(|seen| (seen.id, seen)).collect();
        let present = self.records.values().filter(|record| record.standing == Standing::Present);
        let (mut lost, mut siblings) = (Vec::new(), Siblings::default());
        for input in Vec::from_iter(present.map(|record| record.input)) {
            if !self.check(input, &mut unclaimed, &mut siblings) {
                lost.push(input);
            }
        }
        // A copy of a file that was just lost may lie beside it, under a name that the user's paths don't lead to.
        let mut others = HashMap::new();
        for record in lost.iter().map(|input| &self.records[input]) {
            let is_kin = kin_of(&record.path);
            let kin = siblings.of(&record.path).iter().filter(|(path, _)| is_kin(path));
            others.extend(kin.filter_map(|(path, _)| Sighting::of(path, false)).map(|seen| (seen.id, seen)));
        }
        let present = self.records.values().filter(|record| record.standing == Standing::Present);
        let taken: HashSet<FileId> = present.map(|record| record.id).chain(unclaimed.keys().copied()).collect();
        others.retain(|id, _| !taken.contains(id));

        self.strangers.retain(|id, _| unclaimed.contains_key(id));
        let candidates = unclaimed.into_values().map(|seen| (seen, true));
        let mut candidates = Vec::from_iter(candidates.chain(others.into_values().map(|seen| (seen, false))));
        // The oldest first, so that rotations are read in order. An original comes before its packed copy.
        let plain: HashSet<PathBuf> = candidates.iter().map(|(seen, _)| seen.path.clone()).collect();
        candidates.sort_by_cached_key(|(seen, _)| {
            let is_copy = is_packed(&seen.path) && plain.contains(&seen.path.with_extension(""));
            (is_copy, seen.stamp.modified, originals(&seen.path).is_empty(), seen.path.clone())
        });
        for (seen, may_be_new) in candidates {
            self.consider(&seen, may_be_new, &lost, moment, now);
        }
        self.forget_the_oldest();
        std::mem::take(&mut self.changes)
    }

    /// Finds the file of a present input, and says whether it is still there with its text.
    fn check(&mut self, input: usize, unclaimed: &mut HashMap<FileId, Sighting>, siblings: &mut Siblings) -> bool {
        let Some(record) = self.records.get_mut(&input) else { return true };
        let at = |path: &Path| Sighting::of(path, false).filter(|seen| seen.id == record.id);
        let found = unclaimed.get(&record.id).cloned().or_else(|| at(&record.path));
        let renamed = || {
            siblings.of(&record.path).iter().filter(|(_, inode)| *inode == record.id.1).find_map(|(path, _)| at(path))
        };
        let Some(seen) = found.or_else(renamed) else {
            record.standing = Standing::Gone;
            return false;
        };
        record.path = seen.path;
        if seen.stamp != record.stamp {
            match compare(&record.path, &record.mark) {
                Ok(Likeness::Holds) => {
                    (record.stamp, record.is_done) = (seen.stamp, record.is_ignored());
                    self.changes.push(Change::Grew(input));
                }
                Ok(_) => {
                    record.standing = Standing::Truncated;
                    self.changes.push(Change::Replaced(input));
                    return false;
                }
                // It was moved just now, or can't be opened. A descriptor that is open may still serve.
                Err(_) => self.changes.push(Change::Grew(input)),
            }
        }
        unclaimed.remove(&record.id);
        true
    }

    fn consider(&mut self, seen: &Sighting, may_be_new: bool, lost: &[usize], moment: Moment, now: i64) {
        let known = self.strangers.remove(&seen.id).filter(|known| known.stamp == seen.stamp);
        // A packed file can only be read from its start, so it is left alone while it grows.
        let is_growing = known.is_none() && moment == Moment::Running && is_packed(&seen.path) && may_be_new;
        let mut stranger = known.unwrap_or_else(|| Stranger {
            stamp: seen.stamp,
            since: now,
            copy_of: None,
            is_refused: false,
            is_own: self.survey.is_own(seen),
        });
        let age = SystemTime::UNIX_EPOCH.elapsed().map_or(0, micros).saturating_sub(seen.stamp.modified_micros());
        let is_settled =
            age.max(now - stranger.since) >= micros(SETTLE) || !matches!(moment, Moment::Running | Moment::Last);
        let original = stranger.copy_of.and_then(|input| self.records.get(&input));
        let verdict = match original {
            Some(original) if original.standing == Standing::Present => Ok(Verdict::CopyOf(original.input)),
            Some(original) => Mark::of_whole(&seen.path).map(|mark| {
                Verdict::Continues(original.input, Some(mark).filter(|mark| mark.length < original.mark.length))
            }),
            None if is_growing || stranger.is_own => Ok(Verdict::Wait),
            None => self.judge(seen, is_settled, lost, moment),
        };
        let refusal = match verdict {
            Ok(Verdict::Continues(input, shorter)) => return self.continue_with(input, seen, shorter),
            Ok(Verdict::New) if may_be_new => match self.admit(seen, moment) {
                Ok(()) => return,
                Err(error) => Some(error),
            },
            Ok(Verdict::CopyOf(input)) => {
                stranger.copy_of = Some(input);
                None
            }
            Ok(_) => None,
            Err(cause) => Some(Codec::read_error(Codec::of_path(&seen.path), &seen.path.to_string_lossy(), cause)),
        };
        let has_moved = matches!(&refusal, Some(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound);
        if let Some(error) = refusal.filter(|_| is_settled && seen.is_named && !has_moved && !stranger.is_refused) {
            stranger.is_refused = true;
            self.changes.push(Change::Refused(seen.path.clone(), error));
        }
        self.strangers.insert(seen.id, stranger);
    }

    fn judge(&self, seen: &Sighting, is_settled: bool, lost: &[usize], moment: Moment) -> io::Result<Verdict> {
        let (path, head) = (&seen.path, Bytes::open(&seen.path)?.take(WINDOW)?);
        if head.is_empty() {
            // It may yet become a copy.
            return Ok(if matches!(moment, Moment::Start { .. }) && seen.is_named {
                Verdict::New
            } else {
                Verdict::Wait
            });
        }
        let mut may_be_coming_back = false;
        for record in self.records.values().rev().filter(|record| record.standing != Standing::Present) {
            let was_truncated = record.standing == Standing::Truncated;
            let is_same_file = record.id == seen.id && !was_truncated;
            let is_successor = *path == record.first_path || *path == record.path;
            let is_renamed = !is_successor && (kin_of(&record.first_path)(path) || kin_of(&record.path)(path));
            may_be_coming_back |= is_renamed && head.len() < WINDOW && (head.len() as u64) < record.mark.length;
            // Short files may well be alike by chance, so more must speak for them.
            let is_kin = match is_successor {
                _ if record.mark.length == 0 => false,
                true if was_truncated => false,
                true => {
                    record.mark.length >= TELLING_BYTES
                        || lost.contains(&record.input) && record.folder != folder_id(path)
                }
                false => {
                    record.mark.length >= TELLING_BYTES
                        || is_renamed
                        || was_truncated
                        || record.stamp.modified == seen.stamp.modified
                        || is_packed(path) && !is_packed(&record.path)
                }
            };
            if (is_kin || is_same_file) && record.mark.begins(&head) {
                match compare(path, &record.mark)? {
                    Likeness::Holds => return Ok(Verdict::Continues(record.input, None)),
                    Likeness::Shorter(_) if !is_settled => return Ok(Verdict::Wait),
                    // The original grew between the copy and its end.
                    Likeness::Shorter(mark) if is_renamed => return Ok(Verdict::Continues(record.input, Some(mark))),
                    _ => {}
                }
            }
        }
        let (mut whole, originals) = (None, originals(path));
        for record in self.records.values().filter(|record| record.standing == Standing::Present) {
            let (own, other) = (path.as_os_str(), record.path.as_os_str());
            let is_unpacked = other.len() > own.len()
                && other.as_encoded_bytes().starts_with(own.as_encoded_bytes())
                && is_packed(&record.path)
                && record.path.with_extension("") == *path;
            let is_named_as_copy = is_unpacked || originals.iter().any(|original| original.as_os_str() == other);
            let may_be_copy = !is_settled && record.mark.length > 0 && record.mark.begins(&head);
            if (is_named_as_copy || may_be_copy)
                && *path != record.first_path
                && holds(&record.path, whole.insert(whole.map_or_else(|| Mark::of_whole(path), Ok)?))
            {
                return Ok(if is_named_as_copy { Verdict::CopyOf(record.input) } else { Verdict::Wait });
            }
        }
        Ok(if may_be_coming_back && !is_settled { Verdict::Wait } else { Verdict::New })
    }

    fn continue_with(&mut self, input: usize, seen: &Sighting, shorter: Option<Mark>) {
        let Some(record) = self.records.get_mut(&input) else { return };
        (record.path, record.id, record.stamp) = (seen.path.clone(), seen.id, seen.stamp);
        (record.standing, record.is_done) = (Standing::Present, record.is_ignored());
        (record.mark, record.folder) = (shorter.unwrap_or(record.mark), folder_id(&seen.path));
        self.changes.extend([Change::Replaced(input), Change::Grew(input)]);
    }

    fn admit(&mut self, seen: &Sighting, moment: Moment) -> Result<()> {
        let (path, is_packed) = (&seen.path, is_packed(&seen.path));
        let format = (self.format_of)(path)?;
        let mark = if is_packed { Mark::of_head(path) } else { Mark::of_whole(path) };
        let mark = mark.map_err(|cause| Codec::read_error(Codec::of_path(path), &path.to_string_lossy(), cause))?;
        let skipped = match moment {
            // It is known only so that it is not taken for new when it is rotated on.
            Moment::Start { skips } if !seen.is_named || skips && is_packed => Record::IGNORED,
            Moment::Start { skips: true } => mark.length,
            _ => 0,
        };
        let input = self.next_input;
        self.next_input += 1;
        self.records.insert(input, Record::new(input, seen, format, mark, skipped));
        self.changes.push(Change::Grew(input));
        Ok(())
    }

    fn forget_the_oldest(&mut self) {
        let gone = self.records.values().filter(|record| record.standing != Standing::Present);
        let mut gone = Vec::from_iter(gone.map(|record| (!record.is_done, record.stamp.modified, record.input)));
        if let Some(excess) = gone.len().checked_sub(MOST_GONE) {
            gone.sort_unstable();
            let ended = gone[..excess].iter().filter(|(is_still_read, ..)| !is_still_read);
            ended.for_each(|(.., input)| _ = self.records.remove(input));
        }
    }
}
