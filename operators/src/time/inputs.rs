//! The watermark of each input, and of the job.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use millrun_engine::{Arrival, Event, InputWatermark, MAX_SHOWN_INPUTS, Origin, Result, Saved, Snapshot, Watermarks};

use super::{Disorder, SECOND};

/// An input keeps this many seconds of its future times, the nearest ones.
const MAX_FUTURE_SECONDS: usize = 4096;

pub(super) struct Input {
    pub name: Arc<str>,
    /// The largest time that it has shown, the future aside.
    pub latest: i64,
    /// The largest time of each second that the clock has yet to reach.
    future: BTreeMap<i64, i64>,
    pub was_reported: bool,
    is_silent: bool,
    /// The rows that it has given since it got far ahead of the watermark.
    rows_ahead: usize,
}

impl Input {
    /// Notes a time that is to count once the clock gets there.
    pub fn defer(&mut self, time: i64) {
        let largest = self.future.entry(time / SECOND).or_insert(time);
        *largest = time.max(*largest);
        if self.future.len() > MAX_FUTURE_SECONDS {
            self.future.pop_last();
        }
    }
}

/// An input's index, name, largest time and future times.
type Remembered = (usize, String, i64, Vec<i64>);

pub(super) struct Inputs {
    disorder: Disorder,
    open: BTreeMap<usize, Input>,
    /// The inputs of the checkpoint that the job resumed, until rows come.
    remembered: Vec<Remembered>,
    /// The largest watermark that any input has had.
    highest: i64,
    /// When an input last gave rows or closed, and where time goes on from if all are silent after that.
    last_heard: (i64, i64),
    pub watermark: i64,
}

impl Inputs {
    pub fn new(disorder: Disorder) -> Inputs {
        Inputs {
            disorder,
            open: BTreeMap::new(),
            remembered: Vec::new(),
            highest: i64::MIN,
            last_heard: (0, i64::MIN),
            watermark: i64::MIN,
        }
    }

    pub fn save(&self, snapshot: &mut Snapshot) -> Result<()> {
        let open = self.open.iter().filter(|(_, input)| input.latest > i64::MIN || !input.future.is_empty());
        let open = open.map(|(&index, input)| {
            (index, input.name.to_string(), input.latest, input.future.values().copied().collect())
        });
        snapshot.set("inputs", Vec::from_iter(open.chain(self.remembered.iter().cloned())))?;
        snapshot.set("watermark", (self.watermark, self.highest))
    }

    /// The time in which the job was down is no silence.
    pub fn restore(&mut self, saved: &Saved, now: i64) -> Result<()> {
        self.remembered = saved.get("inputs")?.unwrap_or_default();
        (self.watermark, self.highest) = saved.get("watermark")?.unwrap_or((i64::MIN, i64::MIN));
        self.last_heard = (now, self.highest.max(self.watermark));
        Ok(())
    }

    /// Gives the inputs that are back the times that they had shown. It must wait until all have been announced, or
    /// the first would move the watermark alone.
    fn recall(&mut self) {
        self.remembered.retain(|(index, name, latest, future)| {
            let Some(input) = self.open.get_mut(index).filter(|input| *input.name == **name) else { return true };
            input.latest = input.latest.max(*latest);
            future.iter().for_each(|&time| input.defer(time));
            false
        });
    }

    /// As [`Inputs::recall`], when rows come. An input that is not back by then starts anew.
    pub fn stop_remembering(&mut self) {
        self.recall();
        self.remembered.clear();
    }

    /// Takes an input out while its rows are read. [`Inputs::put_back`] must follow.
    pub fn take(&mut self, origin: &Origin) -> Input {
        let name = origin.name.clone();
        let new = Input {
            name,
            latest: i64::MIN,
            future: BTreeMap::new(),
            was_reported: false,
            is_silent: false,
            rows_ahead: 0,
        };
        Input { is_silent: false, ..self.open.remove(&origin.input).unwrap_or(new) }
    }

    /// Takes back an input that has given `rows` rows. It is far ahead if it leads the watermark by over `lead`.
    pub fn put_back(&mut self, index: usize, mut input: Input, rows: usize, lead: i64, now: i64) {
        let own = self.watermark_of(&input);
        input.rows_ahead = if own.saturating_sub(lead) > self.watermark { input.rows_ahead + rows } else { 0 };
        self.open.insert(index, input);
        self.highest = self.highest.max(own);
        self.last_heard = (now, self.highest.max(self.watermark));
    }

    fn watermark_of(&self, input: &Input) -> i64 {
        input.latest.saturating_sub(self.disorder.delay)
    }

    fn slowest(&self) -> Option<&Input> {
        self.open.values().filter(|input| !input.is_silent).min_by_key(|input| input.latest)
    }

    /// How far the inputs let the watermark go, if any holds it.
    pub fn limit(&self) -> Option<i64> {
        self.slowest().map(|input| self.watermark_of(input))
    }

    /// Takes any event but rows.
    pub fn note(&mut self, Arrival { event, time: now }: Arrival, origin: Option<&Origin>) {
        match (event, origin) {
            (Event::Opened | Event::Interrupted | Event::Silent, Some(origin)) => {
                let input = Input { is_silent: event == Event::Silent, ..self.take(origin) };
                self.open.insert(origin.input, input);
            }
            (Event::Closed, Some(origin)) => {
                if self.open.remove(&origin.input).is_some_and(|input| !input.is_silent && input.latest > i64::MIN) {
                    self.last_heard = (now, self.highest.max(self.watermark));
                }
            }
            _ => self.reach(now),
        }
        let (heard, from) = self.last_heard;
        let silence = now.saturating_sub(heard);
        let drifted = self.disorder.idle.filter(|&idle| silence >= idle && from > i64::MIN).map(|_| from + silence);
        self.watermark = self.watermark.max(self.limit().or(drifted).unwrap_or(i64::MIN));
    }

    /// Counts the times that the clock has reached.
    fn reach(&mut self, now: i64) {
        self.recall();
        for input in self.open.values_mut() {
            while let Some(entry) = input.future.first_entry().filter(|entry| *entry.get() <= now) {
                input.latest = input.latest.max(entry.remove());
                self.highest = self.highest.max(input.latest - self.disorder.delay);
            }
        }
    }

    /// The inputs that lead by over `lead`, and have given more than `rows` rows since they did.
    pub fn far_ahead(&self, lead: i64, rows: usize) -> HashSet<usize> {
        let leads = |input: &Input| self.watermark_of(input).saturating_sub(lead) > self.watermark;
        self.open.iter().filter(|(_, input)| input.rows_ahead > rows && leads(input)).map(|(index, _)| *index).collect()
    }

    /// The watermarks, for whoever watches the job.
    pub fn shown(&self) -> Watermarks {
        let known = |time: i64| (time > i64::MIN).then_some(time);
        let show = |(&index, input): (&usize, &Input)| InputWatermark {
            index,
            name: input.name.clone(),
            time: known(self.watermark_of(input)),
            is_silent: input.is_silent,
        };
        let mut inputs = Vec::from_iter(self.open.iter().map(show));
        inputs.sort_by_key(|input| (input.is_silent, input.time));
        inputs.truncate(MAX_SHOWN_INPUTS);
        Watermarks { job: known(self.watermark), open: self.open.len(), inputs }
    }

    /// The input that holds the watermark, if another has got to `next`.
    pub fn holder(&self, next: i64) -> Option<Arc<str>> {
        self.slowest().filter(|_| self.highest >= next).map(|input| input.name.clone())
    }
}
