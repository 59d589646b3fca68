//! Single values from text and to text.

use std::fmt::{Debug, Write};

use arrow::compute::kernels::cast_utils::parse_decimal;
use arrow::datatypes::{Decimal128Type, IntervalMonthDayNano};
use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike};

pub(super) const NANOS_PER_SECOND: i64 = 1_000_000_000;
pub(super) const SECONDS_PER_DAY: i64 = 86_400;
pub(super) const NANOS_PER_DAY: i64 = SECONDS_PER_DAY * NANOS_PER_SECOND;

pub(super) fn bool(text: &str) -> Option<bool> {
    let among = |words: [&str; 5]| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word));
    among(["true", "t", "yes", "y", "1"]).then_some(true).or(among(["false", "f", "no", "n", "0"]).then_some(false))
}

/// An integer, rounded half away from zero if it has a fraction.
pub(super) fn int(text: &str) -> Option<i64> {
    let text = text.trim();
    text.parse().ok().or_else(|| match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok()?.try_into().ok(),
        // A cast reads a column of a text format as it is spelled, even one that holds booleans.
        None if text.eq_ignore_ascii_case("true") => Some(1),
        None if text.eq_ignore_ascii_case("false") => Some(0),
        None => parse_decimal::<Decimal128Type>(text, 19, 0).ok()?.try_into().ok(),
    })
}

/// Takes from `least` to `most` digits off the front of `text`.
fn digits(text: &mut &str, least: usize, most: usize) -> Option<u32> {
    let length = text.bytes().take(most).take_while(u8::is_ascii_digit).count();
    let (number, rest) = text.split_at(length);
    *text = rest;
    number.parse().ok().filter(|_| length >= least)
}

/// Takes one of `characters` off the front of `text`, if it is there.
fn skip(text: &mut &str, characters: &[char]) -> Option<()> {
    text.strip_prefix(characters).map(|rest| *text = rest)
}

/// Takes `H:M[:S[.fraction]]` off the front of `text`.
fn take_time(text: &mut &str) -> Option<NaiveTime> {
    let hour = digits(text, 1, 2)?;
    skip(text, &[':'])?;
    let minute = digits(text, 1, 2)?;
    let second = if skip(text, &[':']).is_some() { digits(text, 1, 2)? } else { 0 };
    let mut nanos = 0;
    if skip(text, &['.']).is_some() {
        let before = text.len();
        nanos = digits(text, 1, 9)? * 10_u32.pow((9 + text.len() - before) as u32);
        *text = text.trim_start_matches(|c: char| c.is_ascii_digit());
    }
    NaiveTime::from_hms_nano_opt(hour, minute, second, nanos)
}

/// A time of day, in nanoseconds.
pub(super) fn time(text: &str) -> Option<i64> {
    let mut text = text.trim();
    let time = take_time(&mut text).filter(|_| text.is_empty())?;
    Some(i64::from(time.num_seconds_from_midnight()) * NANOS_PER_SECOND + i64::from(time.nanosecond()))
}

/// A date that starts with its year, and perhaps a time of day. One with an offset is moved to UTC.
pub(super) fn instant(text: &str) -> Option<NaiveDateTime> {
    let text = &mut text.trim();
    let year = digits(text, 4, 4)?;
    skip(text, &['-', '/'])?;
    let month = digits(text, 1, 2)?;
    skip(text, &['-', '/'])?;
    let date = NaiveDate::from_ymd_opt(year as i32, month, digits(text, 1, 2)?)?;
    if text.is_empty() {
        return Some(date.into());
    }
    skip(text, &['T', 't', ' '])?;
    let local = date.and_time(take_time(text)?);
    *text = text.trim_start();
    if matches!(*text, "" | "Z" | "z" | "UTC") {
        return Some(local);
    }
    let sign = if text.starts_with('-') { -1 } else { 1 };
    skip(text, &['+', '-'])?;
    let hours = digits(text, 2, 2)?;
    let minutes = if skip(text, &[':']).is_none() && text.is_empty() { 0 } else { digits(text, 2, 2)? };
    (text.is_empty() && hours < 24 && minutes < 60)
        .then(|| local - TimeDelta::minutes(sign * i64::from(hours * 60 + minutes)))
}

// Writing to a `String` can't fail, so the results of `write!` are dropped below.

/// The shortest digits that read back the same, with an exponent outside of 0.0001 to 1e16.
pub(super) fn write_float<F: Copy + Into<f64> + Debug>(value: F, out: &mut String) {
    let start = out.len();
    if value.into().is_nan() {
        return out.push_str("nan");
    }
    let _ = write!(out, "{value:?}");
    if let Some(e) = out[start..].find('e').map(|e| start + e)
        && let Ok(exponent) = out[e + 1..].parse::<i32>()
    {
        out.truncate(e + 1);
        let _ = write!(out, "{exponent:+03}");
    }
}

pub(super) fn write_clock(nanos: u64, out: &mut String) {
    let (seconds, fraction) = (nanos / NANOS_PER_SECOND as u64, nanos % NANOS_PER_SECOND as u64);
    let _ = write!(out, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    if fraction > 0 {
        let _ = write!(out, ".{fraction:09}");
        out.truncate(out.trim_end_matches('0').len());
    }
}

pub(super) fn write_instant(instant: NaiveDateTime, zoned: bool, out: &mut String) {
    let _ = write!(out, "{} ", instant.date());
    let seconds = u64::from(instant.num_seconds_from_midnight());
    write_clock(seconds * NANOS_PER_SECOND as u64 + u64::from(instant.nanosecond()), out);
    out.push_str(if zoned { "+00" } else { "" });
}

pub(super) fn write_interval(interval: IntervalMonthDayNano, out: &mut String) {
    let IntervalMonthDayNano { months, days, nanoseconds } = interval;
    for (amount, unit) in [(months / 12, "year"), (months % 12, "month"), (days, "day")] {
        if amount != 0 {
            let _ = write!(out, "{amount} {unit}{} ", if amount.unsigned_abs() == 1 { "" } else { "s" });
        }
    }
    if nanoseconds == 0 && (months, days) != (0, 0) {
        out.pop();
    } else {
        out.push_str(if nanoseconds < 0 { "-" } else { "" });
        write_clock(nanoseconds.unsigned_abs(), out);
    }
}
