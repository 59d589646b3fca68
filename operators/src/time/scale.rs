//! Turns a column of any kind of time into microseconds.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::{DataType, Float64Type, Int64Type, TimeUnit};
use chrono::{DateTime, FixedOffset, Offset, TimeZone, Utc};
use chrono_tz::Tz;
use millrun_engine::{Error, Result, TEXT, all_within, mapped};

use super::{DAY, SECOND};

/// Stands for a time that is null, can't be read, or is outside the years 1 to 9999.
pub const NO_TIME: i64 = i64::MIN;

const TIMES: Range<i64> = -62_135_596_800 * SECOND..253_402_300_800 * SECOND;

/// How to read times that don't say all themselves.
#[derive(Clone, Copy, Debug)]
pub struct TimeScale {
    /// What a number counts, since 1970.
    pub unit: Option<TimeUnit>,
    /// Where a time without a zone is.
    pub zone: Tz,
}

impl TimeScale {
    /// Each value of `column` in microseconds, or [`NO_TIME`]. A type that holds no times is an error.
    pub fn read(&self, column: &ArrayRef) -> Result<Vec<i64>> {
        let counts = |unit| -> Result<Vec<i64>> {
            let counts = cast(column, &DataType::Int64)?;
            let mut times = scaled(counts.as_primitive::<Int64Type>().values(), unit);
            blank_nulls(&mut times, &counts);
            Ok(times)
        };
        let mut times = match (column.data_type(), self.unit) {
            (DataType::Timestamp(unit, Some(_)), _) => counts(*unit)?,
            (DataType::Timestamp(unit, None), _) => self.placed(counts(*unit)?),
            (DataType::Date32 | DataType::Date64, _) => {
                return self.read(&cast(column, &DataType::Timestamp(TimeUnit::Millisecond, None))?);
            }
            (DataType::Dictionary(_, values), _) => return self.read(&cast(column, values)?),
            (DataType::Null, _) => vec![NO_TIME; column.len()],
            (DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View, _) => {
                let text = cast(column, &TEXT)?;
                text.as_string_view()
                    .iter()
                    .map(|text| text.and_then(|text| self.parse(text)).unwrap_or(NO_TIME))
                    .collect()
            }
            (number, Some(unit)) if number.is_integer() => counts(unit)?,
            (number, Some(unit)) if number.is_numeric() => {
                let floats = cast(column, &DataType::Float64)?;
                floats
                    .as_primitive::<Float64Type>()
                    .iter()
                    .map(|count| count.map_or(NO_TIME, |n| of_float(n, unit)))
                    .collect()
            }
            (number, None) if number.is_numeric() => {
                return Err(Error::Usage(
                    "the time is a number; say what it counts with --time-unit s|ms|us|ns".into(),
                ));
            }
            (other, _) => {
                return Err(Error::Usage(format!("--time needs a timestamp, a date or a number, not {other}")));
            }
        };
        if !all_within(&times, &TIMES) {
            times.iter_mut().filter(|time| !TIMES.contains(time)).for_each(|time| *time = NO_TIME);
        }
        Ok(times)
    }

    fn parse(&self, text: &str) -> Option<i64> {
        let text = text.trim();
        if let Some(unit) = self.unit {
            if let Ok(count) = text.parse::<i64>() {
                return Some(scaled(&[count], unit)[0]);
            } else if let Ok(count) = text.parse() {
                return Some(of_float(count, unit));
            }
        }
        let time = string_to_datetime(&Utc, text).ok()?.timestamp_micros();
        // A text that names its own zone is the same instant wherever it is read.
        let is_zoneless = || {
            let elsewhere = FixedOffset::east_opt(1).and_then(|zone| string_to_datetime(&zone, text).ok());
            elsewhere.is_some_and(|other| other.timestamp_micros() != time)
        };
        Some(if self.zone != Tz::UTC && is_zoneless() { from_local(self.zone, time) } else { time })
    }

    fn placed(&self, mut times: Vec<i64>) -> Vec<i64> {
        const MINUTE: i64 = 60 * SECOND;
        if self.zone == Tz::UTC {
            return times;
        }
        let (mut minute, mut shift) = (NO_TIME, 0);
        for time in times.iter_mut().filter(|time| TIMES.contains(time)) {
            if time.div_euclid(MINUTE) != minute {
                (minute, shift) = (time.div_euclid(MINUTE), from_local(self.zone, *time) - *time);
            }
            *time += shift;
        }
        times
    }
}

fn scaled(counts: &[i64], unit: TimeUnit) -> Vec<i64> {
    // Clamping, unlike a check for overflow, is done in vectors.
    let times = |factor: i64| {
        let limit = i64::MAX / factor;
        mapped(counts, move |count| count.max(-limit).min(limit) * factor)
    };
    match unit {
        TimeUnit::Second => times(SECOND),
        TimeUnit::Millisecond => times(1000),
        TimeUnit::Microsecond => counts.to_vec(),
        TimeUnit::Nanosecond => counts.iter().map(|count| count.div_euclid(1000)).collect(),
    }
}

fn of_float(count: f64, unit: TimeUnit) -> i64 {
    // Rounding, since the nearest float to 0.3 seconds is a little less.
    let micros = match unit {
        TimeUnit::Second => (count * 1e6).round(),
        TimeUnit::Millisecond => (count * 1e3).round(),
        TimeUnit::Microsecond => count.floor(),
        TimeUnit::Nanosecond => (count / 1e3).floor(),
    };
    if micros.is_nan() { NO_TIME } else { micros as i64 }
}

fn blank_nulls(times: &mut [i64], column: &ArrayRef) {
    if let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) {
        (!nulls.inner()).set_indices().for_each(|row| times[row] = NO_TIME);
    }
}

/// How far the clocks of `zone` are ahead of UTC at `time`.
pub(super) fn offset_at(zone: Tz, time: i64) -> i64 {
    let offset = DateTime::from_timestamp_micros(time).map(|time| zone.offset_from_utc_datetime(&time.naive_utc()));
    offset.map_or(0, |offset| i64::from(offset.fix().local_minus_utc()) * SECOND)
}

/// When the clocks of `zone` first show `local`. A time that they skip is read as if they had not changed yet.
pub(super) fn from_local(zone: Tz, local: i64) -> i64 {
    let (before, after) = (offset_at(zone, local - DAY), offset_at(zone, local + DAY));
    let holds = |offset| offset_at(zone, local - offset) == offset;
    local - if before != after && !holds(before) && holds(after) { after } else { before }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Date32Array, Float64Array, Int64Array, StringViewArray};

    use super::*;

    #[test]
    fn numbers_need_a_unit_and_wild_ones_are_no_time() {
        let scale = TimeScale { unit: Some(TimeUnit::Second), zone: Tz::Asia__Tokyo };
        let whole: ArrayRef = Arc::new(Int64Array::from(vec![Some(-2), None, Some(i64::MAX)]));
        assert_eq!(scale.read(&whole).unwrap(), [-2 * SECOND, NO_TIME, NO_TIME]);
        let floats: ArrayRef = Arc::new(Float64Array::from(vec![0.3, f64::NAN, 1e300]));
        assert_eq!(scale.read(&floats).unwrap(), [300_000, NO_TIME, NO_TIME]);
        assert!(TimeScale { unit: None, ..scale }.read(&whole).unwrap_err().to_string().contains("--time-unit"));
    }

    #[test]
    fn only_zoneless_times_move_to_the_zone() {
        let scale = TimeScale { unit: None, zone: Tz::Europe__Berlin };
        let read = |texts: &[&str]| scale.read(&(Arc::new(StringViewArray::from(texts.to_vec())) as ArrayRef)).unwrap();
        assert_eq!(
            read(&["2026-07-01 12:00:00", "2026-10-25T02:30:00", "2026-03-29T02:30:00", "soon"]),
            read(&["2026-07-01T10:00:00Z", "2026-10-25T02:30:00+02:00", "2026-03-29T01:30:00Z", ""])
        );
        assert_eq!(scale.read(&(Arc::new(Date32Array::from(vec![1])) as ArrayRef)).unwrap(), [DAY - 3600 * SECOND]);
    }
}
