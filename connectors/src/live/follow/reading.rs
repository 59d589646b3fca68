//! The task of the reader thread that reads followed files.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrun_engine::{Counter, Error, Event, Origin, Packet, Result, counter, micros};
use parking_lot::Mutex;

use super::ledger::{Change, Ledger, Moment};
use super::names::originals;
use super::tail::{Outcome, Record, Standing, Tail};
use super::{FILES, Followed, save};
use crate::input::block_bytes;
use crate::live::intake::{Content, Rules};
use crate::live::queue::{Item, Note};
use crate::live::silence::Silence;
use crate::live::station::{FIRST_PAUSE, Station, TICK};

/// Looks at the files are this many times as far apart as one takes, but no further than the longest wait.
const LOOK_SPACING: u32 = 150;
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A writer may go on with a file for a moment after it was rotated. After this long, its last line counts.
const LINGER: Duration = Duration::from_secs(5);

/// Further files are opened for each read, and so can't be read to their end once they are removed.
const MOST_OPEN_FILES: usize = 128;

/// The reads in which what had been written is taken in after the job was stopped.
const READS_AFTER_STOP: usize = 64;

/// A file that has been announced as an input, and has not ended.
struct Watch<'a> {
    /// `None` until its first read.
    tail: Option<Tail<'a>>,
    silence: Silence,
    is_behind: bool,
    /// When it last grew, moved or was lost.
    stirred: i64,
    standing: (Standing, bool),
    has_failed: bool,
}

impl Watch<'_> {
    fn is_open(&self) -> bool {
        self.tail.as_ref().is_some_and(|tail| tail.bytes.is_some())
    }
}

pub(in crate::live) struct Follower<'a> {
    station: &'a Station,
    rules: &'a Rules,
    ledger: Arc<Mutex<Ledger>>,
    watches: BTreeMap<usize, Watch<'a>>,
    /// The inputs that are to be read in turn, each with the bytes that it may give. So a file that is written faster
    /// than it is read keeps no other waiting for ever.
    round: VecDeque<(usize, u64)>,
    items: Vec<Item>,
    /// The inputs that have ended with those items.
    ended: Vec<Origin>,
    bytes_read: Counter,
}

impl<'a> Follower<'a> {
    /// Announces the files that are there.
    pub fn new(followed: Followed, station: &'a Station, rules: &'a Rules) -> Result<Follower<'a>> {
        let Followed { ledger, mut changes, .. } = followed;
        let shared = ledger.clone();
        station.positions.report(FILES, move |snapshot| save(&shared.lock(), snapshot));
        changes.extend(ledger.lock().records.keys().map(|&input| Change::Grew(input)));
        let (watches, round, items, ended) = Default::default();
        let bytes_read = station.context.counter(counter::INPUT_BYTES);
        let mut follower =
            Follower { station, rules, ledger: ledger.clone(), watches, round, items, ended, bytes_read };
        follower.apply(changes, &ledger.lock())?;
        Ok(follower)
    }

    /// Reads until the job is stopped.
    pub async fn run(mut self) -> Result<()> {
        let (station, ledger) = (self.station, self.ledger.clone());
        let (mut next_look, mut pause, mut reads_left) = (Instant::now() + TICK, FIRST_PAUSE, None);
        loop {
            // From here until the place is filled nothing is awaited, so no checkpoint sees a bookmark run ahead.
            let place = station.queue.place().await;
            let has_read = {
                let (ledger, is_stopping) = (&mut *ledger.lock(), station.context.is_stopping());
                if Instant::now() >= next_look || is_stopping && reads_left.is_none() {
                    let started = Instant::now();
                    self.look(ledger)?;
                    next_look = Instant::now() + (started.elapsed() * LOOK_SPACING).clamp(TICK, LONGEST_WAIT);
                }
                reads_left = is_stopping.then(|| reads_left.map_or(READS_AFTER_STOP, |left: usize| left - 1));
                let has_read = reads_left != Some(0) && self.read_next(ledger)?;
                if is_stopping && !has_read {
                    self.leave(ledger)?;
                }
                has_read
            };
            place.fill(std::mem::take(&mut self.items));
            self.ended.drain(..).for_each(|origin| station.queue.tell_now(Event::Closed, &origin));
            if has_read {
                pause = FIRST_PAUSE;
                tokio::task::yield_now().await;
                continue;
            } else if reads_left.is_some() {
                return Ok(());
            }
            let is_paused = self.watches.values().any(|watch| watch.is_behind);
            let wake = if is_paused { next_look.min(Instant::now() + pause) } else { next_look };
            pause = TICK.min(pause * 2);
            tokio::select! {
                () = tokio::time::sleep_until(wake.into()) => {}
                () = station.stopped() => {}
            }
        }
    }

    fn apply(&mut self, changes: Vec<Change>, ledger: &Ledger) -> Result<()> {
        let (station, now) = (self.station, self.station.now());
        for change in changes {
            match change {
                Change::Refused(path, error) => self.items.push(complaint(&path, &error)?),
                Change::Replaced(input) => {
                    self.watches.get_mut(&input).and_then(|watch| watch.tail.as_mut()?.bytes.take());
                }
                Change::Grew(input) => {
                    let Some(record) = ledger.records.get(&input).filter(|record| !record.is_done) else { continue };
                    let watch = self.watches.entry(input).or_insert_with(|| {
                        station.queue.tell_now(Event::Opened, &record.origin());
                        let (silence, standing) = (Silence::new(station.idle, now), (record.standing, false));
                        Watch { tail: None, silence, is_behind: true, stirred: now, standing, has_failed: false }
                    });
                    watch.is_behind = true;
                }
            }
        }
        Ok(())
    }

    /// Looks at the files, and does what the passing of time calls for.
    fn look(&mut self, ledger: &mut Ledger) -> Result<()> {
        let (station, now) = (self.station, self.station.now());
        let changes = ledger.update(if station.context.is_stopping() { Moment::Last } else { Moment::Running }, now);
        self.apply(changes, ledger)?;
        let mut lingered = Vec::new();
        for (input, watch) in &mut self.watches {
            let Some(record) = ledger.records.get_mut(input) else { continue };
            let standing = (record.standing, is_retired(record));
            if std::mem::replace(&mut watch.standing, standing) != standing {
                watch.stirred = now;
            }
            if watch.is_behind {
                watch.silence.restart(now);
                continue;
            }
            if let Some(tail) = watch.tail.as_mut().filter(|tail| tail.intake.is_waiting()) {
                tail.intake.tick().and_then(|()| tail.intake.watch_quote(now, watch.stirred == now))?;
                self.items.extend(tail.take(record, &watch.silence));
            }
            if standing.1 && now - watch.stirred >= micros(LINGER) && !watch.has_failed {
                lingered.push(*input);
            }
            // Only its descriptor can tell whether a file that is gone has grown.
            watch.is_behind = watch.has_failed || record.standing == Standing::Gone && watch.is_open();
            station.check_silence(&mut watch.silence, &record.origin());
        }
        lingered.into_iter().try_for_each(|input| self.end(input, false, ledger))
    }

    /// Reads one block of the file whose turn it is, and says whether any file was behind.
    fn read_next(&mut self, ledger: &mut Ledger) -> Result<bool> {
        let is_due = |input: &usize, watch: &Watch| watch.is_behind && !self.station.is_paused(*input);
        while self
            .round
            .front()
            .is_some_and(|(input, _)| !self.watches.get(input).is_some_and(|watch| is_due(input, watch)))
        {
            self.round.pop_front();
        }
        if self.round.is_empty() {
            let due = self.watches.iter().filter(|(input, watch)| is_due(input, watch));
            let allowed = |record: &Record| if record.is_packed() { u64::MAX } else { record.unread() };
            self.round = due.filter_map(|(input, _)| Some((*input, allowed(ledger.records.get(input)?)))).collect();
        }
        let Some((input, allowed)) = self.round.pop_front() else { return Ok(false) };
        let (Some(watch), Some(record)) = (self.watches.get_mut(&input), ledger.records.get_mut(&input)) else {
            return Ok(true);
        };
        let (was_open, now) = (watch.is_open(), self.station.now());
        let outcome = read(watch, record, self.rules, block_bytes(self.rules.words_only, &self.station.context));
        self.items.extend(watch.tail.iter_mut().flat_map(|tail| tail.take(record, &watch.silence)));
        watch.is_behind = matches!(outcome, Ok(Outcome::Read(_)));
        let had_failed = std::mem::take(&mut watch.has_failed);
        match outcome {
            Ok(Outcome::Read(count)) => {
                self.bytes_read.add(count);
                watch.stirred = now;
                if let Some(left @ 1..) = allowed.checked_sub(count as u64) {
                    self.round.push_front((input, left));
                }
            }
            Ok(Outcome::CaughtUp) => {}
            // The next look finds out what became of it, and it is tried again if it has only moved.
            Ok(Outcome::Changed) => watch.has_failed = record.standing == Standing::Present,
            Ok(Outcome::Ended) => self.end(input, true, ledger)?,
            Err(error @ Error::Io { .. }) => {
                // A file that the system refuses may be readable later, but a damaged one stays damaged.
                watch.has_failed = matches!(&error, Error::Io { cause, .. } if cause.raw_os_error().is_some());
                watch.tail.iter_mut().for_each(|tail| tail.bytes = None);
                if !had_failed {
                    self.items.push(complaint(&record.path, &error)?);
                }
            }
            Err(error) => return Err(error),
        }
        if !was_open {
            self.spare_descriptors(ledger);
        }
        Ok(true)
    }

    fn spare_descriptors(&mut self, ledger: &Ledger) {
        let is_present = |input| ledger.records.get(input).is_some_and(|record| record.standing == Standing::Present);
        let open = self.watches.iter_mut().filter(|(input, watch)| watch.is_open() && is_present(*input));
        let open = Vec::from_iter(open.map(|(_, watch)| watch));
        if open.len() > MOST_OPEN_FILES {
            let stalest = open.into_iter().min_by_key(|watch| (watch.is_behind, watch.stirred));
            stalest.and_then(|watch| watch.tail.as_mut()?.bytes.take());
        }
    }

    /// Ends an input. It is announced again if its file grows after all.
    fn end(&mut self, input: usize, is_whole: bool, ledger: &mut Ledger) -> Result<()> {
        let (Some(watch), Some(record)) = (self.watches.remove(&input), ledger.records.get_mut(&input)) else {
            return Ok(());
        };
        if let Some(mut tail) = watch.tail {
            match record.standing {
                Standing::Truncated => tail.intake.break_off("the file was truncated")?,
                _ if record.is_packed() && !is_whole => tail.intake.break_off("the file is cut off")?,
                _ if record.unread() > 0 => tail.intake.break_off("the file was removed")?,
                _ => tail.close(record)?,
            }
            self.items.extend(tail.take(record, &watch.silence));
        }
        if record.standing != Standing::Present && record.unread() > 0 && record.position >= record.skipped {
            let cause = format!("it was removed or truncated with {} bytes still to be read", record.unread());
            self.items.push(complaint(&record.first_path, &Error::Data(cause))?);
        }
        record.is_done = true;
        self.ended.push(record.origin());
        Ok(())
    }

    /// The job was stopped. A half-written line is left for its next run, if it has one and can read that line again.
    fn leave(&mut self, ledger: &mut Ledger) -> Result<()> {
        let resumes = self.station.context.checkpoints().is_some();
        for input in Vec::from_iter(self.watches.keys().copied()) {
            let (Some(watch), Some(record)) = (self.watches.get_mut(&input), ledger.records.get_mut(&input)) else {
                continue;
            };
            let Some(tail) = watch.tail.as_mut().filter(|_| !watch.is_behind) else { continue };
            if record.standing != Standing::Present || !resumes && is_retired(record) {
                self.end(input, false, ledger)?;
            } else if !resumes {
                tail.intake.break_off("the job was stopped")?;
                self.items.extend(tail.take(record, &watch.silence));
            }
        }
        // To say that they have ended would close windows that are only partial.
        self.ended.clear();
        Ok(())
    }
}

fn read<'a>(watch: &mut Watch<'a>, record: &mut Record, rules: &'a Rules, most: usize) -> Result<Outcome> {
    if record.standing != Standing::Present && !watch.is_open() {
        return Ok(Outcome::CaughtUp);
    }
    if watch.tail.is_none() {
        watch.tail = Tail::open(record, rules)?;
    }
    watch.tail.as_mut().map_or(Ok(Outcome::Changed), |tail| tail.read(record, most))
}

/// Whether nobody is expected to write to the file any more.
fn is_retired(record: &Record) -> bool {
    record.standing != Standing::Present
        || record.path != record.first_path
        || record.is_packed()
        || originals(&record.path).iter().any(|original| original.is_file())
}

/// A bad row that tells of a file which can't be read.
fn complaint(path: &Path, error: &Error) -> Result<Item> {
    let origin = Origin { name: path.to_string_lossy().into(), input: 0, offset: 0, line: 1 };
    let packet = Packet { origin: Some(origin), ..Packet::new(Packet::batch_of_bytes(Vec::new())?) };
    Ok(Item { packet, note: Note { content: Content::Bad(format!("the file can't be read: {error}")), voice: None } })
}
