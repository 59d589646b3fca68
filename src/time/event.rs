//! The step that gives each row its event time.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, TimeUnit};
use arrow::util::display::array_value_to_string;
use millrun_connectors::DEFAULT_IDLE;
use millrun_connectors::records::Rejects;
use millrun_engine::{Error, Packet, Result, Usage, counter, printable};
use millrun_operators::batch::{append_column, append_field};
use millrun_operators::expr::{self, Filter, Item, Project};
use millrun_operators::time::{Disorder, NO_TIME, TimeScale, Timekeeper, Trigger};

use super::aside::{LateRows, apply_to_good_rows};
use super::window::{span, zone};
use super::{Stream, Time, carried, keep_time};
use crate::Pipeline;
use crate::plan::{Flow, Plan, Planner, Wants};

const DEFAULT_DELAY: Duration = Duration::from_secs(1);

/// Where a row's time comes from and, on a stream, how the watermark follows it.
#[derive(Clone, Debug)]
#[must_use]
pub struct EventTime {
    expression: String,
    unit: Option<TimeUnit>,
    zone: Option<String>,
    delay: Duration,
    idle: Option<Duration>,
    late_rows: Option<PathBuf>,
    overwrite: bool,
}

impl EventTime {
    /// The value of a SQL `expression`: a timestamp, a date, or a number that has a [unit](EventTime::unit).
    pub fn of(expression: impl Into<String>) -> EventTime {
        let (expression, delay, idle) = (expression.into(), DEFAULT_DELAY, Some(DEFAULT_IDLE));
        EventTime { expression, unit: None, zone: None, delay, idle, late_rows: None, overwrite: false }
    }

    /// The time is a number, which counts this `unit` since 1970.
    pub fn unit(self, unit: TimeUnit) -> EventTime {
        EventTime { unit: Some(unit), ..self }
    }

    /// The zone, such as `Europe/Rome`, of times that name none. It is UTC by default.
    pub fn time_zone(self, name: impl Into<String>) -> EventTime {
        EventTime { zone: Some(name.into()), ..self }
    }

    /// How far out of order rows may be before they are late: a second by default.
    pub fn delay(self, delay: Duration) -> EventTime {
        EventTime { delay, ..self }
    }

    /// The silence after which an input stops holding the others back: 10 seconds by default. `None` means never.
    pub fn idle(self, idle: Option<Duration>) -> EventTime {
        EventTime { idle, ..self }
    }

    /// Sets the rows that are too late for any window aside in this file, and not with the bad rows.
    pub fn late_rows(self, path: impl AsRef<Path>) -> EventTime {
        EventTime { late_rows: Some(path.as_ref().into()), ..self }
    }

    /// Empties a file of [late rows](EventTime::late_rows) that an earlier job left, which would else be added to.
    pub fn overwrite_late_rows(self) -> EventTime {
        EventTime { overwrite: true, ..self }
    }

    fn plan(&self, condition: Option<&str>, input: &mut Plan, mut wants: Wants, planner: &mut Planner) -> Result<Flow> {
        let Some(trigger @ (Trigger::Windows { .. } | Trigger::Sessions(_))) = planner.ahead.trigger else {
            return Err(Error::Usage("--time is of use only with --window or --session".into()));
        };
        if planner.ahead.event_time.is_some() {
            return Err(Error::Usage("a reduce can have only one event time".into()));
        }
        let (time, scale) =
            (expr::parse(&self.expression)?, TimeScale { unit: self.unit, zone: zone(self.zone.as_deref())? });
        let context = planner.context();
        context.identify("--time", &time)?;
        self.unit.iter().try_for_each(|unit| context.identify("--time-unit", format!("{unit:?}").to_lowercase()))?;
        self.zone.iter().try_for_each(|zone| context.identify("--time-zone", zone))?;
        time.demand(if self.unit.is_some() { Usage::Number } else { Usage::Time }, &mut wants.demand);
        let condition = condition.map(expr::parse).transpose()?;
        if let Some(condition) = &condition {
            context.identify("--where", condition)?;
            condition.demand_as_filter(&mut wants.demand);
        }
        (wants.demand.records, wants.demand.words_only) = (true, false);
        let late_rows = self.open_late_rows(planner)?;

        planner.ahead.event_time = Some(self.idle);
        let flow = input(wants, planner);
        planner.ahead.event_time = None;
        let mut flow = flow?;
        if flow.stream.as_ref().is_some_and(|stream| stream.time != Time::Undecided)
            || flow.schema.index_of(carried::TIME).is_ok()
        {
            return Err(Error::Usage("the results of a reduce have their window's time, and take no other".into()));
        }

        let (detail, rejects) = (format!("the time, {time}"), flow.next_rejects());
        let mut stamp = Stamp {
            time: Project::new(vec![Item::One(time.into())]),
            scale,
            filter: condition.map(Filter::new),
            is_stream: flow.stream.is_some(),
        };
        let schema = stamp.apply(&RecordBatch::new_empty(flow.schema.clone()))?.schema();
        let mut filter = stamp.filter.clone();
        let mut flow = planner.map(flow, detail, schema, move |packet| {
            let matters = |row: &RecordBatch| {
                filter.as_mut().and_then(|filter| filter.mask(row).ok()).is_none_or(|mask| mask.value(0))
            };
            apply_to_good_rows(packet, &rejects, &mut |rows| stamp.apply(rows), matters)
        })?;
        let Some(stream) = flow.stream.take() else { return Ok(flow) };
        let stream = Stream { time: Time::Carried, late_rows: late_rows.unwrap_or(stream.late_rows), ..stream };
        let disorder = Disorder { delay: span(self.delay), idle: self.idle.map(span) };
        drop_unwanted(keep_time(flow, stream, Some(disorder), planner)?, trigger, planner)
    }

    fn open_late_rows(&self, planner: &mut Planner) -> Result<Option<Arc<LateRows>>> {
        // No row of a batch job is late, and the path need not make sense on an executor.
        let is_written = !planner.only_explains && !crate::Spark::is_task();
        let Some(path) = self.late_rows.as_ref().filter(|_| is_written) else { return Ok(None) };
        let rejects = Rejects::file(path, self.overwrite, planner.context().counter(counter::LATE_ROWS))?;
        let rejects = rejects.checkpointed("late-rows", &planner.context())?;
        planner.written.push(path.clone());
        rejects.restart()?;
        Ok(Some(Arc::new(LateRows(rejects))))
    }
}

impl From<&str> for EventTime {
    fn from(expression: &str) -> EventTime {
        EventTime::of(expression)
    }
}

impl Pipeline {
    /// Gives each row the time that a later [`Window`](crate::Window) goes by. `time` is an [`EventTime`], or a SQL
    /// expression. A row without a time is a bad row.
    ///
    /// Rows that a [filter](Pipeline::filter) right after this step drops still move the watermark, but are never bad
    /// or late.
    pub fn event_time(self, time: impl Into<EventTime>) -> Pipeline {
        let (time, condition) = (time.into(), Arc::new(OnceLock::<String>::new()));
        let next_filter = Some(condition.clone());
        let pipeline = self
            .then(move |input, wants, planner| time.plan(condition.get().map(String::as_str), input, wants, planner));
        Pipeline { next_filter, ..pipeline }
    }
}

/// Adds the map that drops the rows that were filtered or late, and the flag that tells them.
fn drop_unwanted(flow: Flow, trigger: Trigger, planner: &mut Planner) -> Result<Flow> {
    let (flag, mut schema) = (flow.schema.fields().len() - 2, flow.schema.clone());
    if matches!(trigger, Trigger::Sessions(_)) {
        schema = Timekeeper::session_fields().into_iter().fold(schema, |schema, field| append_field(&schema, field));
    }
    let columns = Vec::from_iter((0..schema.fields().len()).filter(|&column| column != flag));
    planner.map(
        flow,
        "rows that a window takes",
        Arc::new(schema.project(&columns)?),
        move |Packet { batch, .. }| {
            let (rows, wanted) = (batch.project(&columns)?, batch.column(flag).as_boolean());
            Ok(if wanted.true_count() == wanted.len() { rows } else { filter_record_batch(&rows, wanted)? })
        },
    )
}

/// Adds each row's time. A stream keeps the rows that are filtered, with a flag, since they move the watermark.
#[derive(Clone)]
struct Stamp {
    time: Project,
    scale: TimeScale,
    filter: Option<Filter>,
    is_stream: bool,
}

impl Stamp {
    fn apply(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let flag = |wanted: BooleanArray| {
            append_column(batch, Field::new("\0wanted", DataType::Boolean, false), Arc::new(wanted))
        };
        let rows = match (&mut self.filter, self.is_stream) {
            (Some(filter), true) => flag(filter.mask(batch)?)?,
            (None, true) => flag(BooleanBuffer::new_set(batch.num_rows()).into())?,
            (Some(filter), false) => filter.apply(batch)?,
            (None, false) => batch.clone(),
        };
        let values = self.time.apply(&rows)?;
        let times = self.scale.read(values.column(0))?;
        match times.iter().position(|&time| time == NO_TIME) {
            Some(row) => Err(no_time(values.schema_ref().field(0).name(), values.column(0), row)),
            None => append_column(&rows, carried::time_field(), carried::time_column(times)),
        }
    }
}

fn no_time(name: &str, values: &ArrayRef, row: usize) -> Error {
    let name = printable(name);
    if values.logical_nulls().is_some_and(|nulls| nulls.is_null(row)) {
        return Error::Data(format!("the time '{name}' is null"));
    }
    let value: String = array_value_to_string(values, row).unwrap_or_default().chars().take(100).collect();
    let advice = if values.data_type().is_numeric() { " (is --time-unit right?)" } else { "" };
    Error::Data(format!("in '{name}', '{}' is not a time in the years 1 to 9999{advice}", printable(&value)))
}
