//! Timestamps of any unit, as counts of ticks since the epoch.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::datatypes::{DataType, IntervalMonthDayNano, TimeUnit};
use chrono::{DateTime, Months, NaiveDateTime};
use millrun_engine::{raw, vectorized};

use super::coded::dictionary;
use super::node::Node;
use super::rows::{Outcome, cause};
use super::spelling::{NANOS_PER_DAY, NANOS_PER_SECOND, SECONDS_PER_DAY};
use super::types;

/// The counts of an array of timestamps, as integers. Nothing is copied.
pub(super) fn ticks(timestamps: &ArrayRef) -> Outcome {
    arrow::compute::cast(timestamps, &DataType::Int64).map_err(cause)
}

/// The reverse of [`ticks`].
pub(super) fn timestamps(ticks: Int64Array, data_type: &DataType) -> Outcome {
    arrow::compute::cast(&(Arc::new(ticks) as ArrayRef), data_type).map_err(cause)
}

/// `time`, for a function that gives one result throughout each period of `nanos`. Where a batch spans few periods,
/// it becomes a dictionary of their starts.
pub(super) fn by_period(time: Node, nanos: i64) -> Node {
    let step = nanos / Clock::of(&time.data_type).nanos_per_tick();
    if step <= 1 {
        return time;
    }
    Node::kernel(time.data_type.clone(), [time], move |arguments| match periods(&arguments[0], step) {
        Some((codes, starts)) => Ok(dictionary(codes.into(), timestamps(starts, arguments[0].data_type())?)),
        None => Ok(arguments[0].clone()),
    })
}

/// The number of each row's period of `step` ticks, and the start of each period, if they are far fewer than the rows.
fn periods(times: &ArrayRef, step: i64) -> Option<(Vec<i32>, Int64Array)> {
    let ticks = raw::<i64>(times);
    let widen = |(low, high): (i64, i64), tick: i64| (low.min(tick), high.max(tick));
    let (low, high) = match times.nulls() {
        Some(nulls) => nulls.valid_indices().map(|row| ticks[row]).fold((i64::MAX, i64::MIN), widen),
        None => vectorized(|| ticks.iter().copied().fold((i64::MAX, i64::MIN), widen)),
    };
    let first = low.checked_sub(low.rem_euclid(step))?;
    let count = usize::try_from(high.checked_sub(first)? / step).ok().filter(|&last| last < ticks.len() / 4)? + 1;
    // A product with the inverse is the quotient or one less, and far cheaper.
    let inverse = u128::from(u64::MAX / step as u64);
    let period = |tick: &i64| {
        let offset = tick.wrapping_sub(first) as u64;
        let guess = ((u128::from(offset) * inverse) >> 64) as u64;
        (guess + u64::from(offset - guess * step as u64 >= step as u64)) as i32
    };
    let mut codes = if count == 1 { vec![0; ticks.len()] } else { ticks.iter().map(period).collect() };
    times.nulls().iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| codes[row] = count as i32));
    let starts = (0..count as i64).map(|period| Some(first + period * step));
    Some((codes, starts.chain(times.nulls().map(|_| None)).collect()))
}

/// The length of an interval in nanoseconds, with months of 30 days.
pub(super) fn length(interval: IntervalMonthDayNano) -> i128 {
    (i128::from(interval.months) * 30 + i128::from(interval.days)) * i128::from(NANOS_PER_DAY)
        + i128::from(interval.nanoseconds)
}

/// The unit of one timestamp type.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub(super) per_second: i64,
}

impl Clock {
    pub(super) fn of(data_type: &DataType) -> Clock {
        let per_second = match types::unit(data_type) {
            TimeUnit::Second => 1,
            TimeUnit::Millisecond => 1_000,
            TimeUnit::Microsecond => 1_000_000,
            TimeUnit::Nanosecond => NANOS_PER_SECOND,
        };
        Clock { per_second }
    }

    pub(super) fn per_day(self) -> i64 {
        self.per_second * SECONDS_PER_DAY
    }

    pub(super) fn nanos_per_tick(self) -> i64 {
        NANOS_PER_SECOND / self.per_second
    }

    pub(super) fn read(self, ticks: i64) -> Outcome<NaiveDateTime> {
        let (seconds, rest) = (ticks.div_euclid(self.per_second), ticks.rem_euclid(self.per_second));
        match DateTime::from_timestamp(seconds, (rest * self.nanos_per_tick()) as u32) {
            Some(instant) => Ok(instant.naive_utc()),
            None => Err(format!("the time {seconds} seconds from 1970 is out of range")),
        }
    }

    pub(super) fn count(self, instant: NaiveDateTime) -> Outcome<i64> {
        let instant = instant.and_utc();
        let rest = i64::from(instant.timestamp_subsec_nanos()) / self.nanos_per_tick();
        let ticks = instant.timestamp().checked_mul(self.per_second).and_then(|ticks| ticks.checked_add(rest));
        ticks.ok_or_else(|| format!("the time {instant} is out of range"))
    }

    /// Adds months by the calendar, keeping within the month that results, and then the rest of `interval`.
    pub(super) fn add(self, mut ticks: i64, interval: IntervalMonthDayNano) -> Option<i64> {
        if interval.months != 0 {
            let (instant, months) = (self.read(ticks).ok()?, Months::new(interval.months.unsigned_abs()));
            let moved = if interval.months < 0 {
                instant.checked_sub_months(months)
            } else {
                instant.checked_add_months(months)
            };
            ticks = self.count(moved?).ok()?;
        }
        let days = i64::from(interval.days).checked_mul(self.per_day())?;
        ticks.checked_add(days)?.checked_add(interval.nanoseconds / self.nanos_per_tick())
    }
}
