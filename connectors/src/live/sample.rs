//! Settles the columns of a stream from its first good rows.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, AsArray};
use millrun_engine::{
    Arrival, Context, Counter, Demand, Error, Event, Packet, Rest, Result, Usage, find_column, micros,
};

use super::intake::Content;
use super::judge::{Judge, check_header};
use super::queue::{Item, Queue};
use crate::input::origin_of;
use crate::records::{Evidence, Layout, MOST_FIRST_BAD_ROWS, Options, Rejects, Shape};

/// How long the first good rows wait for a value in a column whose type depends on one, and how many may wait.
const PATIENCE: Duration = Duration::from_millis(500);
const MOST_WAITING_ROWS: usize = 1000;
const MOST_WAITING_BYTES: usize = 1 << 20;

/// The columns of a stream.
pub(super) struct Table {
    pub shape: Shape,
    /// The names of which a header must have at least one.
    pub names: Vec<String>,
    /// What the shape follows from, unless it is a guess for want of any row.
    evidence: Option<Evidence>,
}

impl Table {
    /// The columns that `sample` settles or, since state must keep its types, those that the job's checkpoint has.
    pub fn settle(sample: Sample, queue: &Queue, context: &Context) -> Result<Table> {
        let Some(checkpoints) = context.checkpoints() else { return sample.settle(queue) };
        let name = checkpoints.new_name("columns");
        if let Some((evidence, names)) = checkpoints.saved(&name).get("table")? {
            let evidence = Evidence::decode(evidence);
            return Ok(Table {
                shape: evidence.shape(sample.demand, sample.options)?,
                names,
                evidence: Some(evidence),
            });
        }
        let table = sample.settle(queue)?;
        if let Some(settled) = table.evidence.as_ref().map(|evidence| (evidence.encode(), table.names.clone())) {
            checkpoints.enlist(&name, move |snapshot| snapshot.set("table", &settled));
        }
        Ok(table)
    }
}

/// What has come of a stream before its columns are known.
pub(super) struct Sample<'a> {
    demand: &'a Demand,
    options: &'a Options,
    judge: Judge,
    /// Whether anyone may connect. Then no header can fail the job.
    is_public: bool,
    /// Whether there is only one input. Then a wrong header fails the job at once.
    is_alone: bool,
    /// The events and the chunks with good rows, for the lanes.
    held: Vec<Item>,
    good: Option<Good>,
    bad_rows: usize,
    /// The columns of all headers, for a stream that ends with no row.
    headers: Evidence,
    /// Why the latest input that was of no use was not.
    refusal: Option<Error>,
    /// Whether the inputs are files, and when the first tick after a refusal came.
    of_files: Option<Option<i64>>,
}

/// What the good rows have shown.
struct Good {
    evidence: Evidence,
    names: Vec<String>,
    /// The columns whose types are guesses, for want of any value.
    blank: Vec<String>,
    since: i64,
    rows: usize,
    bytes: usize,
}

impl<'a> Sample<'a> {
    pub fn new(demand: &'a Demand, options: &'a Options, judge: Judge, is_public: bool, is_alone: bool) -> Sample<'a> {
        let (held, headers) = Default::default();
        Sample {
            demand,
            options,
            judge,
            is_public,
            is_alone,
            held,
            good: None,
            bad_rows: 0,
            headers,
            refusal: None,
            of_files: None,
        }
    }

    /// Says whether the inputs are files. One of no use then fails the job only if no other soon gives a good row.
    pub fn of_files(self, are_files: bool) -> Sample<'a> {
        if are_files { Sample { of_files: Some(None), is_public: false, is_alone: false, ..self } } else { self }
    }

    /// Takes from `queue` until the columns are known or it ends, and puts back all but the bad rows.
    fn settle(mut self, queue: &Queue) -> Result<Table> {
        let table = loop {
            let next = futures::executor::block_on(poll_fn(|task| queue.take(task.waker())))?;
            let arrival = next.as_ref().and_then(|item| item.packet.arrival);
            next.zip(arrival).map_or(Ok(()), |(item, arrival)| self.take(item, arrival))?;
            if let Some(table) = self.table(arrival.map(|arrival| arrival.time))? {
                break table;
            }
            if arrival.is_none() {
                break self.table_of_no_rows()?;
            }
        };
        queue.put_back(self.held);
        Ok(table)
    }

    fn take(&mut self, item: Item, Arrival { event, time }: Arrival) -> Result<()> {
        let packet = &item.packet;
        let input_of = |item: &Item| item.packet.origin.as_ref().map(|origin| origin.input);
        let mut same_input = self.held.iter().filter(|held| input_of(held) == input_of(&item));
        match (event, &item.note.content) {
            (Event::Tick, _) => {
                if let Some(since) = self.of_files.as_mut().filter(|_| self.refusal.is_some() && self.good.is_none())
                    && time - *since.get_or_insert(time) >= micros(PATIENCE)
                {
                    return self.refusal.take().map_or(Ok(()), Err);
                }
            }
            // Health checks may come and go for a long time before the first row.
            (Event::Closed, _) if self.is_public && !same_input.any(has_rows) => {
                self.held.retain(|held| input_of(held) != input_of(&item));
            }
            (Event::Rows, Content::Header(layout)) => self.take_header(packet, layout)?,
            (Event::Rows, Content::Records(layout)) => match check_header(layout, &self.expected()) {
                Err(error) => self.judge.refuse_lines(packet, &error.to_string())?,
                Ok(()) if self.take_records(packet, layout, time)? => self.held.push(item),
                Ok(()) => {}
            },
            (Event::Rows, content) => {
                if let Content::Unreadable(error) = content {
                    self.note_refusal(copy_of(error))?;
                }
                self.judge.refuse_if_bad(packet, content)?;
            }
            _ => self.held.push(item),
        }
        Ok(())
    }

    fn demanded(&self) -> Vec<String> {
        self.demand.columns.iter().map(|(name, _)| name.clone()).collect()
    }

    fn expected(&self) -> Vec<String> {
        self.good.as_ref().map_or_else(|| self.demanded(), |good| good.names.clone())
    }

    fn note_refusal(&mut self, error: Error) -> Result<()> {
        if self.is_alone {
            return Err(error);
        }
        self.refusal = Some(error);
        Ok(())
    }

    fn take_header(&mut self, packet: &Packet, layout: &Layout) -> Result<()> {
        if let Err(error) = check_header(layout, &self.expected()) {
            let reason = error.to_string();
            self.note_refusal(error)?;
            return self.judge.refuse_lines(packet, &reason);
        }
        if !self.is_public {
            layout.observe(&[], self.demand, &mut self.headers)?;
        }
        if self.is_alone { self.headers.shape(self.demand, self.options).map(drop) } else { Ok(()) }
    }

    /// Notes the good rows of a chunk, and says whether it has any. If not, its rows are set aside now.
    fn take_records(&mut self, packet: &Packet, layout: &Arc<Layout>, time: i64) -> Result<bool> {
        // Decoding the chunk by its own evidence tells the good rows from the bad, which must not decide any type.
        let mut trial = Demand { records: true, ..self.demand.clone() };
        trial.columns.retain(|(name, _)| layout.may_have(name));
        let (bytes, mut evidence) = (packet.bytes()?, Evidence::default());
        layout.observe(&bytes, &trial, &mut evidence)?;
        let mut decoder = match evidence.shape(&trial, self.options) {
            Ok(shape) => layout.decoder(&shape),
            Err(error) => {
                let reason = error.to_string();
                self.note_refusal(error)?;
                return self.judge.refuse_lines(packet, &reason).map(|()| false);
            }
        };
        let bad_rows = Counter::default();
        let batch = decoder.decode(bytes.clone(), origin_of(packet)?, &Rejects::nowhere(bad_rows.clone()))?;
        self.bad_rows += bad_rows.get() as usize;
        let records = batch.columns().last().and_then(|column| column.as_string_view_opt());
        let Some(records) = records.filter(|records| !records.is_empty()) else {
            return self.judge.decode(&mut decoder, packet).map(|_| false);
        };

        let (demand, names) = (self.demand, self.demanded());
        let is_inferred = |usage: &Usage| matches!(usage, Usage::Time | Usage::Any);
        let good = self.good.get_or_insert_with(|| Good {
            evidence: Evidence::default(),
            names,
            blank: demand
                .columns
                .iter()
                .filter(|(_, usage)| is_inferred(usage))
                .map(|(name, _)| name.clone())
                .collect(),
            since: time,
            rows: 0,
            bytes: 0,
        });
        let text: String = records.iter().flatten().flat_map(|record| [record, "\n"]).collect();
        layout.observe(text.as_bytes(), demand, &mut good.evidence)?;
        if !demand.columns.is_empty() || demand.rest != Rest::Dropped {
            let new = layout.columns().into_iter().flatten().filter(|name| !good.names.contains(name));
            good.names.extend(new.cloned().collect::<Vec<_>>());
        }
        let has_value = |index: usize| batch.column(index).null_count() < batch.num_rows();
        good.blank.retain(|name| !find_column(batch.schema_ref(), name).is_ok_and(has_value));
        (good.rows, good.bytes) = (good.rows + batch.num_rows(), good.bytes + bytes.len());
        Ok(true)
    }

    /// The columns, if the good rows say enough or can wait no longer. `now` is `None` at the end of the stream.
    fn table(&mut self, now: Option<i64>) -> Result<Option<Table>> {
        let Some(good) = &self.good else { return Ok(None) };
        let is_due = now.is_none_or(|now| now - good.since >= micros(PATIENCE))
            || good.rows >= MOST_WAITING_ROWS
            || good.bytes >= MOST_WAITING_BYTES;
        match good.evidence.shape(self.demand, self.options) {
            Ok(shape) => {
                // Otherwise the lane with the bad rows of a later chunk might be first, and fail the job.
                if self.bad_rows < MOST_FIRST_BAD_ROWS {
                    self.judge.rejects.note_good_row();
                }
                Ok((is_due || good.blank.is_empty()).then(|| Table {
                    shape,
                    names: good.names.clone(),
                    evidence: Some(good.evidence.clone()),
                }))
            }
            // Another input may yet have the column that is missing.
            Err(_) if !is_due => Ok(None),
            Err(error) if self.is_public => {
                self.good = None;
                for item in self.held.extract_if(.., |item| has_rows(item)) {
                    self.judge.refuse_lines(&item.packet, &error.to_string())?;
                }
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn table_of_no_rows(&mut self) -> Result<Table> {
        match self.refusal.take().filter(|_| !self.is_public) {
            Some(error) => Err(error),
            None => {
                Ok(Table { shape: self.headers.shape(self.demand, self.options)?, names: Vec::new(), evidence: None })
            }
        }
    }
}

fn has_rows(item: &Item) -> bool {
    matches!(item.note.content, Content::Records(_))
}

/// One of the two kinds of error that finding a layout can give.
fn copy_of(error: &Error) -> Error {
    if matches!(error, Error::Usage(_)) { Error::Usage(error.to_string()) } else { Error::Data(error.to_string()) }
}
