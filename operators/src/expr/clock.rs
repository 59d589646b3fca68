//! Timestamps of any unit, as counts of ticks since the epoch.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, IntervalMonthDayNano, TimeUnit};
use chrono::{DateTime, Months, NaiveDateTime};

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
