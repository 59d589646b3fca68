//! Dates and times: RFC 3339, and the other spellings that logs and spreadsheets use.

use arrow::array::timezone::Tz;
use chrono::{DateTime, NaiveDate, Offset, TimeZone};

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const SECONDS_A_DAY: i64 = 86_400;

/// A date, in days since 1970, and what its spelling shows of the order of day and month.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Date {
    /// The order is no question: `2024-01-31`, `31.01.2024`, `Jan 31 2024`.
    Clear(i32),
    /// `31/01/2024`
    DayFirst(i32),
    /// `1/31/2024`
    MonthFirst(i32),
    /// `01/02/2024`
    Either { day_first: i32, month_first: i32 },
}

/// A time of day.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Clock {
    pub seconds: u32,
    pub nanos: u32,
    /// Seconds east of UTC.
    pub offset: Option<i32>,
}

impl Clock {
    /// The seconds since 1970 at this time on `day`. Without an offset of its own it is in `zone`, or else UTC.
    #[inline]
    pub fn on(self, day: i32, zone: Option<Tz>) -> Option<i64> {
        let local = i64::from(day) * SECONDS_A_DAY + i64::from(self.seconds);
        let offset = match (self.offset, zone) {
            (None, Some(zone)) => {
                let local = DateTime::from_timestamp(local, 0)?.naive_utc();
                zone.offset_from_local_datetime(&local).earliest()?.fix().local_minus_utc()
            }
            (offset, _) => offset.unwrap_or(0),
        };
        Some(local - i64::from(offset))
    }
}

/// A date, perhaps with a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Moment {
    pub day: Date,
    pub clock: Option<Clock>,
}

impl Moment {
    /// Reads `text`, which has no outer spaces. A year has four digits.
    #[inline]
    pub fn new(text: &[u8]) -> Option<Moment> {
        let mut rest = Rest(text);
        let day = rest.iso_day().or_else(|| rest.other_day())?;
        if rest.0.is_empty() {
            return Some(Moment { day, clock: None });
        }
        rest.take(b"Tt ,:")?;
        rest.spaces();
        let clock = rest.clock()?;
        rest.0.is_empty().then_some(Moment { day, clock: Some(clock) })
    }
}

#[inline]
fn days(year: u32, month: u32, day: u32) -> Option<i32> {
    Some(NaiveDate::from_ymd_opt(year as i32, month, day)?.to_epoch_days())
}

#[inline(always)]
fn pair(tens: u8, ones: u8) -> Option<u32> {
    let (tens, ones) = (tens.wrapping_sub(b'0'), ones.wrapping_sub(b'0'));
    (tens < 10 && ones < 10).then(|| u32::from(tens * 10 + ones))
}

/// The text that is still to be read.
#[derive(Clone, Copy)]
struct Rest<'a>(&'a [u8]);

impl Rest<'_> {
    #[inline(always)]
    fn take(&mut self, any_of: &[u8]) -> Option<u8> {
        let (&first, rest) = self.0.split_first()?;
        any_of.iter().find(|&&byte| byte == first)?;
        self.0 = rest;
        Some(first)
    }

    #[inline(always)]
    fn spaces(&mut self) {
        while self.take(b" ").is_some() {}
    }

    /// A number of `least` to `most` digits. Further digits are left.
    #[inline(always)]
    fn number(&mut self, least: usize, most: usize) -> Option<u32> {
        let len = self.0.iter().take(most).take_while(|byte| byte.is_ascii_digit()).count();
        let (digits, rest) = self.0.split_at(len);
        (len >= least).then(|| {
            self.0 = rest;
            digits.iter().fold(0, |value, digit| value * 10 + u32::from(digit - b'0'))
        })
    }

    /// The position in `names`, from 1, of the next word, which may be cut down to three letters.
    fn name(&mut self, names: &[&str]) -> Option<u32> {
        let (word, rest) = self.0.split_at(self.0.iter().take_while(|byte| byte.is_ascii_alphabetic()).count());
        let starts =
            |name: &str| name.as_bytes().get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
        let position = names.iter().position(|name| word.len() >= name.len().min(3) && starts(name))?;
        self.0 = rest;
        Some(position as u32 + 1)
    }

    #[inline(always)]
    fn iso_day(&mut self) -> Option<Date> {
        let [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2, ref rest @ ..] = *self.0 else { return None };
        let day = days(pair(y1, y2)? * 100 + pair(y3, y4)?, pair(m1, m2)?, pair(d1, d2)?)?;
        self.0 = rest;
        Some(Date::Clear(day))
    }

    fn other_day(&mut self) -> Option<Date> {
        let gap = |rest: &mut Self| {
            rest.take(b" -/.,")?;
            rest.spaces();
            Some(())
        };
        if self.name(&WEEKDAYS).is_some() {
            gap(self)?;
        }
        if let Some(month) = self.name(&MONTHS) {
            gap(self)?;
            let day = self.number(1, 2)?;
            gap(self)?;
            return days(self.number(4, 4)?, month, day).map(Date::Clear);
        }
        if let Some(year) = self.number(4, 4) {
            let separator = self.take(b"-/.")?;
            let month = self.name(&MONTHS).or_else(|| self.number(1, 2))?;
            self.take(&[separator])?;
            return days(year, month, self.number(1, 2)?).map(Date::Clear);
        }
        let first = self.number(1, 2)?;
        let separator = self.take(b" -/.")?;
        if let Some(month) = self.name(&MONTHS) {
            gap(self)?;
            return days(self.number(4, 4)?, month, first).map(Date::Clear);
        }
        let second = self.number(1, 2)?;
        self.take(&[separator]).filter(|&separator| separator != b' ')?;
        let year = self.number(4, 4)?;
        match (days(year, second, first), days(year, first, second)) {
            // Those who write dots put the day first.
            (day, _) if separator == b'.' || first == second => day.map(Date::Clear),
            (Some(day_first), Some(month_first)) => Some(Date::Either { day_first, month_first }),
            (day_first, month_first) => day_first.map(Date::DayFirst).or(month_first.map(Date::MonthFirst)),
        }
    }

    #[inline(always)]
    fn clock(&mut self) -> Option<Clock> {
        let (mut hour, minute, second);
        if let [h1, h2, b':', m1, m2, b':', s1, s2, ref rest @ ..] = *self.0 {
            (hour, minute, second) = (pair(h1, h2)?, pair(m1, m2)?, pair(s1, s2)?);
            self.0 = rest;
        } else {
            hour = self.number(1, 2)?;
            self.take(b":")?;
            minute = self.number(2, 2)?;
            second = match self.take(b":.,") {
                Some(b':') => self.number(2, 2)?,
                Some(_) => return None,
                None => 0,
            };
        }
        let mut nanos = 0;
        if self.take(b".,").is_some() {
            let before = self.0.len();
            nanos = self.number(1, 9)? * 10_u32.pow((9 + self.0.len() - before) as u32);
            while self.take(b"0").is_some() {}
        }
        self.spaces();
        if let [half @ (b'a' | b'A' | b'p' | b'P'), b'm' | b'M', ref rest @ ..] = *self.0 {
            hour = (1..=12).contains(&hour).then_some(hour % 12)? + if half | 0x20 == b'p' { 12 } else { 0 };
            self.0 = rest;
            self.spaces();
        }
        let offset = if self.0.is_empty() { None } else { Some(self.offset()?) };
        // A leap second counts as the second after it.
        (hour < 24 && minute < 60 && second <= 60).then_some(Clock {
            seconds: hour * 3600 + minute * 60 + second,
            nanos,
            offset,
        })
    }

    #[inline(always)]
    fn offset(&mut self) -> Option<i32> {
        if self.take(b"Zz").is_some() || (self.name(&["utc", "gmt"]).is_some() && self.0.is_empty()) {
            return Some(0);
        }
        let sign = if self.take(b"+-")? == b'-' { -1 } else { 1 };
        let hours = self.number(2, 2)?;
        let minutes = if self.take(b":").is_some() { self.number(2, 2)? } else { self.number(2, 2).unwrap_or(0) };
        (hours < 24 && minutes < 60).then_some(sign * (hours * 3600 + minutes * 60) as i32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JANUARY_31: i32 = 19_753;

    #[test]
    fn dates_are_read_in_their_common_spellings() {
        let day = |text: &str| Moment::new(text.as_bytes()).map(|moment| moment.day);
        for text in ["2024-01-31", "2024/1/31", "31.01.2024", "31 Jan 2024", "31-JAN-2024", "Wed, January 31, 2024"] {
            assert_eq!(day(text), Some(Date::Clear(JANUARY_31)), "{text}");
        }
        assert_eq!(day("31/01/2024"), Some(Date::DayFirst(JANUARY_31)));
        assert_eq!(day("1/31/2024"), Some(Date::MonthFirst(JANUARY_31)));
        assert_eq!(day("01/02/2024"), Some(Date::Either { day_first: JANUARY_31 + 1, month_first: JANUARY_31 - 29 }));
        for text in ["", "2024", "2023-02-29", "31/01/24", "1.2.3", "2024-01-31x", "1 2 2024", "Janet 31 2024"] {
            assert_eq!(day(text), None, "{text}");
        }
    }

    #[test]
    fn times_are_read_with_their_offsets() {
        let read = |text: &str| {
            let Moment { day: Date::Clear(day) | Date::MonthFirst(day), clock } = Moment::new(text.as_bytes())? else {
                return None;
            };
            let instant = DateTime::from_timestamp(clock?.on(day, None)?, clock?.nanos)?;
            Some(format!("{}{}", instant.naive_utc(), if clock?.offset.is_some() { "Z" } else { "" }))
        };
        for (text, expected) in [
            ("2024-01-31T09:30:00Z", Some("2024-01-31 09:30:00Z")),
            ("2024-01-31 09:30:00,25", Some("2024-01-31 09:30:00.250")),
            ("2024-01-31T00:00:00.000000001+05:30", Some("2024-01-30 18:30:00.000000001Z")),
            ("31/Jan/2024:09:30:00 -0700", Some("2024-01-31 16:30:00Z")),
            ("1/31/2024 12:05 AM", Some("2024-01-31 00:05:00")),
            ("Jan 31, 2024 1:05:09 pm UTC", Some("2024-01-31 13:05:09Z")),
            ("2024-01-31 9:30:00.5", Some("2024-01-31 09:30:00.500")),
            ("2024-01-31T09:30.5", None),
            ("2024-01-31T25:00:00", None),
            ("2024-01-31 09:30:00 CST", None),
        ] {
            assert_eq!(read(text).as_deref(), expected, "{text}");
        }
    }
}
