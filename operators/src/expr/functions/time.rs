//! Functions of dates and times. Times with a zone are taken in UTC.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{
    ArrowPrimitiveType, Date32Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, TimeUnit,
};
use chrono::{Datelike, NaiveDate, NaiveDateTime, Offset, TimeDelta, TimeZone, Weekday};
use chrono_tz::Tz;

use super::setting;
use crate::expr::arithmetic;
use crate::expr::bind::exactly;
use crate::expr::clock::{self, Clock};
use crate::expr::node::Node;
use crate::expr::rows::{self, Outcome, excerpt};
use crate::expr::spelling::{NANOS_PER_DAY, NANOS_PER_SECOND, SECONDS_PER_DAY};
use crate::expr::tree::Arithmetic;
use crate::expr::types::{self, INTERVAL, TIME, TIMESTAMP};

pub(super) const NANOS_PER_MINUTE: i64 = 60 * NANOS_PER_SECOND;
pub(super) const NANOS_PER_HOUR: i64 = 60 * NANOS_PER_MINUTE;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// A number of months: a month, a quarter, a year or more.
    Months(i32),
    Week,
    Day,
    /// A part of a day: its length, and that of the part within which it is counted, in nanoseconds.
    Clock(i64, i64),
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    IsoYear,
    YearWeek,
    Epoch,
}

impl Part {
    /// The longest period, in nanoseconds, throughout which it stays the same.
    fn steady_nanos(self) -> i64 {
        match self {
            Part::Clock(nanos, _) => nanos,
            Part::Epoch => 1,
            _ => NANOS_PER_DAY,
        }
    }
}

fn part(name: &str) -> Outcome<Part> {
    let name = name.to_lowercase();
    Ok(match name.strip_suffix('s').filter(|singular| singular.len() > 1).unwrap_or(&name) {
        "millennium" | "millennia" => Part::Months(12_000),
        "century" | "centurie" => Part::Months(1_200),
        "decade" => Part::Months(120),
        "year" | "yr" | "y" => Part::Months(12),
        "quarter" => Part::Months(3),
        "month" | "mon" => Part::Months(1),
        "week" | "weekofyear" | "w" => Part::Week,
        "day" | "dayofmonth" | "d" => Part::Day,
        "hour" | "hr" | "h" => Part::Clock(NANOS_PER_HOUR, i64::MAX),
        "minute" | "min" | "m" => Part::Clock(NANOS_PER_MINUTE, NANOS_PER_HOUR),
        "second" | "sec" | "s" => Part::Clock(NANOS_PER_SECOND, NANOS_PER_MINUTE),
        "millisecond" | "msec" | "ms" => Part::Clock(1_000_000, NANOS_PER_MINUTE),
        "microsecond" | "usec" | "us" => Part::Clock(1_000, NANOS_PER_MINUTE),
        "dow" | "dayofweek" | "weekday" => Part::DayOfWeek,
        "isodow" => Part::IsoDayOfWeek,
        "doy" | "dayofyear" => Part::DayOfYear,
        "isoyear" => Part::IsoYear,
        "yearweek" => Part::YearWeek,
        "epoch" => Part::Epoch,
        _ => {
            let name = excerpt(&name);
            return Err(format!("'{name}' is not a part of a time, such as year, month, week, day, hour or second"));
        }
    })
}

/// `node`, if it is a timestamp. Dates have been made timestamps by now.
pub(super) fn instant(node: Node) -> Outcome<Node> {
    if types::is_instant(&node.data_type) { Ok(node) } else { node.cast(&TIMESTAMP) }
}

/// Applies `function` to the ticks of each timestamp. Results for a timestamp type are ticks too.
fn each<T: ArrowPrimitiveType>(
    time: Node,
    to: DataType,
    function: impl Fn(Clock, i64) -> Outcome<T::Native> + Send + Sync + 'static,
) -> Outcome<Node> {
    Ok(Node::kernel(to.clone(), [instant(time)?], move |arguments| {
        let (clock, ticks) = (Clock::of(arguments[0].data_type()), clock::ticks(&arguments[0])?);
        let ticks = rows::values::<Int64Type>(&ticks);
        let results = rows::map::<T>(arguments, |row| function(clock, ticks.at(row)))?;
        arrow::compute::cast(&results, &to).map_err(rows::cause)
    }))
}

fn months_since_year_zero(date: NaiveDate) -> i32 {
    date.year() * 12 + date.month0() as i32
}

pub(super) fn truncate(arguments: Vec<Node>) -> Outcome<Node> {
    let [name, time] = exactly(arguments)?;
    let (to, part) = (time.data_type.clone(), part(setting(&name, "part")?)?);
    let time = clock::by_period(instant(time)?, part.steady_nanos());
    let out_of_range = || "the start of that period is out of range".to_string();
    let floor = move |ticks: i64, step: i64| ticks.checked_sub(ticks.rem_euclid(step)).ok_or_else(out_of_range);
    let start: Box<dyn Fn(NaiveDate) -> Option<NaiveDate> + Send + Sync> = match part {
        Part::Day | Part::DayOfWeek | Part::IsoDayOfWeek | Part::DayOfYear => {
            return each::<Int64Type>(time, to, move |clock, ticks| floor(ticks, clock.per_day()));
        }
        Part::Epoch => return each::<Int64Type>(time, to, move |clock, ticks| floor(ticks, clock.per_second)),
        Part::Clock(nanos, _) => {
            let step = (nanos / Clock::of(&to).nanos_per_tick()).max(1);
            return each::<Int64Type>(time, to, move |_, ticks| floor(ticks, step));
        }
        Part::Week | Part::YearWeek => Box::new(|date| date.week(Weekday::Mon).checked_first_day()),
        Part::IsoYear => Box::new(|date| NaiveDate::from_isoywd_opt(date.iso_week().year(), 1, Weekday::Mon)),
        Part::Months(step) => Box::new(move |date| {
            let months = months_since_year_zero(date).div_euclid(step) * step;
            NaiveDate::from_ymd_opt(months.div_euclid(12), months.rem_euclid(12) as u32 + 1, 1)
        }),
    };
    each::<Int64Type>(time, to, move |clock, ticks| {
        clock.count(start(clock.read(ticks)?.date()).ok_or_else(out_of_range)?.into())
    })
}

pub(super) fn date_part(mut arguments: Vec<Node>) -> Outcome<Node> {
    let name = arguments.remove(0);
    extract(setting(&name, "part")?, arguments)
}

fn date_field(part: Part, date: NaiveDate) -> i64 {
    match part {
        Part::Months(1) => date.month().into(),
        Part::Months(3) => (date.month0() / 3 + 1).into(),
        Part::Months(months @ ..=120) => (date.year() / (months / 12)).into(),
        // The first century began with the year 1.
        Part::Months(months) => ((date.year() - 1).div_euclid(months / 12) + i32::from(date.year() > 0)).into(),
        Part::Week => date.iso_week().week().into(),
        Part::DayOfWeek => date.weekday().num_days_from_sunday().into(),
        Part::IsoDayOfWeek => date.weekday().number_from_monday().into(),
        Part::DayOfYear => date.ordinal().into(),
        Part::IsoYear => date.iso_week().year().into(),
        Part::YearWeek => i64::from(date.iso_week().year()) * 100 + i64::from(date.iso_week().week()),
        _ => date.day().into(),
    }
}

pub(super) fn extract(name: &str, arguments: Vec<Node>) -> Outcome<Node> {
    let ([time], part) = (exactly(arguments)?, part(name)?);
    let time = if let Timestamp(..) = time.data_type { clock::by_period(time, part.steady_nanos()) } else { time };
    match (part, &time.data_type) {
        (_, &INTERVAL) => interval_field(part, name, time),
        (Part::Clock(..) | Part::Epoch, &TIME) => {
            let since_midnight = types::timestamp(TimeUnit::Nanosecond, false);
            let as_instant = Node::kernel(since_midnight.clone(), [time], move |arguments| {
                clock::timestamps(clock::ticks(&arguments[0])?.as_primitive().clone(), &since_midnight)
            });
            extract(name, vec![as_instant])
        }
        (Part::Epoch, _) => {
            each::<Float64Type>(time, Float64, |clock, ticks| Ok(ticks as f64 / clock.per_second as f64))
        }
        (Part::Clock(nanos, within), _) => each::<Int64Type>(time, Int64, move |clock, ticks| {
            Ok(ticks.rem_euclid(clock.per_day()) * clock.nanos_per_tick() % within / nanos)
        }),
        _ => each::<Int64Type>(time, Int64, move |clock, ticks| Ok(date_field(part, clock.read(ticks)?.date()))),
    }
}

fn interval_field(part: Part, name: &str, interval: Node) -> Outcome<Node> {
    fn field<T: ArrowPrimitiveType>(
        interval: Node,
        field: impl Fn(IntervalMonthDayNano) -> T::Native + Send + Sync + 'static,
    ) -> Outcome<Node> {
        Ok(Node::kernel(T::DATA_TYPE, [interval], move |arguments| {
            Ok(Arc::new(arguments[0].as_primitive::<IntervalMonthDayNanoType>().unary::<_, T>(&field)))
        }))
    }
    match part {
        Part::Months(1) => field::<Int64Type>(interval, |span| (span.months % 12).into()),
        Part::Months(months @ 12..) => field::<Int64Type>(interval, move |span| (span.months / months).into()),
        Part::Day => field::<Int64Type>(interval, |span| span.days.into()),
        Part::Clock(nanos, within) => field::<Int64Type>(interval, move |span| span.nanoseconds % within / nanos),
        Part::Epoch => field::<Float64Type>(interval, |span| {
            let days = f64::from(span.months / 12) * 365.25 + f64::from(span.months % 12 * 30) + f64::from(span.days);
            days * SECONDS_PER_DAY as f64 + span.nanoseconds as f64 / NANOS_PER_SECOND as f64
        }),
        _ => Err(format!("an interval has no {name}")),
    }
}

/// How many starts of a period lie after the first time, up to the second; for weeks, how many whole weeks.
pub(super) fn difference(arguments: Vec<Node>) -> Outcome<Node> {
    let [name, start, end] = exactly(arguments)?;
    let part = part(setting(&name, "part")?)?;
    let number = move |clock: Clock, ticks: i64| match part {
        Part::Months(step) => Ok(months_since_year_zero(clock.read(ticks)?.date()).div_euclid(step).into()),
        Part::IsoYear => Ok(date_field(part, clock.read(ticks)?.date())),
        _ => {
            let step = match part {
                Part::Clock(nanos, _) => nanos,
                Part::Epoch => NANOS_PER_SECOND,
                _ => NANOS_PER_DAY,
            };
            let steps = (i128::from(ticks) * i128::from(clock.nanos_per_tick())).div_euclid(step.into());
            steps.try_into().map_err(|_| "the difference is out of range".to_string())
        }
    };
    let numbers = [each::<Int64Type>(end, Int64, number)?, each::<Int64Type>(start, Int64, number)?];
    let steps = arithmetic::bind(Arithmetic::Subtract, numbers)?;
    match part {
        Part::Week | Part::YearWeek => arithmetic::bind(Arithmetic::Quotient, [steps, Node::number("7")?]),
        _ => Ok(steps),
    }
}

pub(super) fn make_date(arguments: Vec<Node>) -> Node {
    Node::kernel(Date32, arguments, |arguments| {
        let fields = [0, 1, 2].map(|index| rows::values::<Int64Type>(&arguments[index]));
        Ok(Arc::new(rows::map::<Date32Type>(arguments, |row| {
            let [year, month, day] = fields.each_ref().map(|field| field.at(row));
            let date = || NaiveDate::from_ymd_opt(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?);
            date().map(Date32Type::from_naive_date).ok_or_else(|| format!("{year}-{month}-{day} is not a date"))
        })?))
    })
}

pub(super) fn from_seconds(arguments: Vec<Node>) -> Node {
    let to = types::timestamp(TimeUnit::Microsecond, true);
    Node::kernel(to.clone(), arguments, move |arguments| {
        let seconds = rows::values::<Float64Type>(&arguments[0]);
        let ticks = rows::map(arguments, |row| match (seconds.at(row) * 1e6).round_ties_even() {
            micros if micros.abs() < i64::MAX as f64 => Ok(micros as i64),
            _ => Err(format!("the time {:?} seconds from 1970 is out of range", seconds.at(row))),
        });
        clock::timestamps(ticks?, &to)
    })
}

/// A timestamp from milliseconds since the epoch, or the reverse.
pub(super) fn epoch_millis(arguments: Vec<Node>) -> Outcome<Node> {
    let ([value], millis) = (exactly(arguments)?, types::timestamp(TimeUnit::Millisecond, false));
    if !value.data_type.is_numeric() {
        return each::<Int64Type>(value.cast(&millis)?, Int64, |_, ticks| Ok(ticks));
    }
    Ok(Node::kernel(millis.clone(), [value.cast(&Int64)?], move |arguments| {
        clock::timestamps(arguments[0].as_primitive().clone(), &millis)
    }))
}

pub(super) fn zone(name: &str) -> Outcome<Tz> {
    name.parse().map_err(|_| format!("there is no time zone '{}'; names are like Europe/Rome", excerpt(name)))
}

/// When the clocks of `zone` show `local`, in UTC. A repeated time is the later one; a skipped time has the old offset.
pub(super) fn to_utc(local: NaiveDateTime, zone: Tz) -> Option<NaiveDateTime> {
    let offset = match zone.offset_from_local_datetime(&local).latest() {
        Some(offset) => offset,
        None => zone.offset_from_utc_datetime(&local.checked_sub_signed(TimeDelta::days(1))?),
    };
    local.checked_sub_offset(offset.fix())
}

/// Gives a zoned time as the clocks of a zone show it, or places a zoneless time in that zone.
pub(super) fn in_zone(arguments: Vec<Node>) -> Outcome<Node> {
    let [name, time] = exactly(arguments)?;
    let (zone, zoned) = (zone(setting(&name, "time zone")?)?, types::is_zoned(&time.data_type));
    let to = types::timestamp(types::unit(&time.data_type), !zoned);
    each::<Int64Type>(time, to, move |clock, ticks| {
        let time = clock.read(ticks)?;
        let moved = if zoned {
            time.checked_add_offset(zone.offset_from_utc_datetime(&time).fix())
        } else {
            to_utc(time, zone)
        };
        clock.count(moved.ok_or_else(|| format!("the time {time} is out of range"))?)
    })
}
