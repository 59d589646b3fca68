//! `strptime` and `strftime`, with DuckDB's formats translated to chrono's.

use arrow::array::{AsArray, Int64Array};
use arrow::datatypes::{Int64Type, TimeUnit};
use chrono::format::{Fixed, Item, Numeric, Parsed, StrftimeItems, parse_and_remainder};
use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Weekday};
use millrun_engine::TEXT;

use super::setting;
use super::time::{self, NANOS_PER_HOUR, NANOS_PER_MINUTE};
use crate::expr::clock::{self, Clock};
use crate::expr::node::Node;
use crate::expr::rows::{self, Outcome, excerpt};
use crate::expr::spelling::{NANOS_PER_DAY, NANOS_PER_SECOND};
use crate::expr::types;

/// The year of a time whose format has none.
const DEFAULT_YEAR: i32 = 1900;

/// The first two-digit year that falls in the 1900s.
const PIVOT_YEAR: i32 = 69;

#[derive(Default)]
struct Format {
    items: Vec<Item<'static>>,
    has_offset: bool,
    has_nanos: bool,
    /// Whether the name of a zone comes last. It is not among the items, as chrono would skip it unread.
    ends_with_zone: bool,
}

impl Format {
    fn new(text: &str, parsing: bool) -> Outcome<Format> {
        let (mut format, mut translated) = (Format::default(), String::new());
        let mut characters = text.chars();
        while let Some(c) = characters.next() {
            let specifier = if c == '%' { characters.next() } else { None };
            format.has_offset |= specifier == Some('z');
            format.has_nanos |= specifier == Some('n');
            match specifier {
                // After a point, any number of digits is read.
                Some('f' | 'g' | 'n') if parsing && translated.ends_with('.') => {
                    translated.pop();
                    translated.push_str("%.f");
                }
                Some('g') => translated.push_str("%3f"),
                Some('f') => translated.push_str("%6f"),
                Some('n') => translated.push_str("%9f"),
                Some('c') => translated.push_str("%Y-%m-%d %H:%M:%S"),
                Some('x') => translated.push_str("%Y-%m-%d"),
                Some('z') => translated.push_str(if parsing { "%#z" } else { "+00" }),
                Some('Z') if parsing && characters.as_str().is_empty() => format.ends_with_zone = true,
                Some('Z') if parsing => return Err("%Z is read only at the end of a format".to_string()),
                other => translated.extend([c].into_iter().chain(other)),
            }
        }
        let items = StrftimeItems::new(&translated).parse_to_owned();
        format.items = items.map_err(|_| format!("'{}' is not a format, such as '%Y-%m-%d %H:%M'", excerpt(text)))?;
        Ok(format)
    }

    /// The longest period, in nanoseconds, throughout which it writes the same.
    fn steady_nanos(&self) -> i64 {
        use {Fixed::*, Numeric::*};
        let steady = |item: &Item| match item {
            Item::Literal(_) | Item::OwnedLiteral(_) | Item::Space(_) | Item::OwnedSpace(_) => NANOS_PER_DAY,
            Item::Numeric(Year | YearMod100 | IsoYear | Month | Day | Ordinal, _)
            | Item::Numeric(IsoWeek | WeekFromSun | WeekFromMon | NumDaysFromSun | WeekdayFromMon, _)
            | Item::Fixed(ShortMonthName | LongMonthName | ShortWeekdayName | LongWeekdayName) => NANOS_PER_DAY,
            Item::Numeric(Hour | Hour12, _) | Item::Fixed(LowerAmPm | UpperAmPm) => NANOS_PER_HOUR,
            Item::Numeric(Minute, _) => NANOS_PER_MINUTE,
            Item::Numeric(Second, _) => NANOS_PER_SECOND,
            _ => 1,
        };
        self.items.iter().map(steady).fold(NANOS_PER_DAY, i64::min)
    }

    fn read(&self, text: &str) -> Option<NaiveDateTime> {
        let mut fields = Parsed::new();
        let rest = parse_and_remainder(&mut fields, text.trim(), self.items.iter()).ok()?;
        let time = match fields.timestamp() {
            Some(_) => fields.to_naive_datetime_with_offset(0).ok()?,
            None => date(&mut fields)?.and_time(time_of_day(&fields)?),
        };
        if self.ends_with_zone {
            return time::to_utc(time, time::zone(rest).ok()?);
        }
        time.checked_sub_signed(TimeDelta::seconds(fields.offset().unwrap_or(0).into())).filter(|_| rest.is_empty())
    }
}

fn date(fields: &mut Parsed) -> Option<NaiveDate> {
    if fields.day().is_none() && fields.isoweek().or(fields.week_from_mon()).or(fields.week_from_sun()).is_some() {
        if fields.weekday().is_none() {
            let first = if fields.week_from_sun().is_some() { Weekday::Sun } else { Weekday::Mon };
            fields.set_weekday(first).ok()?;
        }
        return fields.to_naive_date().ok();
    }
    let short_year = fields.year_mod_100().map(|year| year + if year < PIVOT_YEAR { 2000 } else { 1900 });
    let year = fields.year().or(short_year).unwrap_or(DEFAULT_YEAR);
    match fields.ordinal() {
        Some(day) => NaiveDate::from_yo_opt(year, day),
        None => NaiveDate::from_ymd_opt(year, fields.month().unwrap_or(1), fields.day().unwrap_or(1)),
    }
}

fn time_of_day(fields: &Parsed) -> Option<NaiveTime> {
    let [half, hour, minute, second, nanos] =
        [fields.hour_div_12(), fields.hour_mod_12(), fields.minute(), fields.second(), fields.nanosecond()]
            .map(Option::unwrap_or_default);
    NaiveTime::from_hms_nano_opt(half * 12 + hour, minute, second, nanos)
}

/// If `lenient`, text that does not fit the format gives null.
pub(super) fn parse(arguments: Vec<Node>, lenient: bool) -> Outcome<Node> {
    let format = Format::new(setting(&arguments[1], "format")?, true)?;
    let unit = if format.has_nanos { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
    let to = types::timestamp(unit, format.has_offset || format.ends_with_zone);
    Ok(Node::kernel(to.clone(), arguments, move |arguments| {
        let (clock, texts) = (Clock::of(&to), arguments[0].as_string_view());
        let read = |text: &str| clock.count(format.read(text)?).ok();
        let misfit = |row| {
            let text = excerpt(texts.value(row));
            format!("'{text}' does not fit the format; try_strptime gives null for such values")
        };
        let ticks: Int64Array = match lenient {
            true => texts.iter().map(|text| read(text?)).collect(),
            false => rows::map(arguments, |row| read(texts.value(row)).ok_or_else(|| misfit(row)))?,
        };
        clock::timestamps(ticks, &to)
    }))
}

pub(super) fn format(mut arguments: Vec<Node>) -> Outcome<Node> {
    let format = arguments.remove(1);
    format_as(arguments, setting(&format, "format")?)
}

pub(super) fn format_as(mut arguments: Vec<Node>, format: &str) -> Outcome<Node> {
    let format = Format::new(format, false)?;
    let time = clock::by_period(time::instant(arguments.remove(0))?, format.steady_nanos());
    Ok(Node::kernel(TEXT, [time], move |arguments| {
        let (clock, ticks) = (Clock::of(arguments[0].data_type()), clock::ticks(&arguments[0])?);
        let ticks = rows::values::<Int64Type>(&ticks);
        rows::write(arguments, |row, out| {
            let time = clock.read(ticks.at(row))?.and_utc();
            time.format_with_items(format.items.iter()).write_to(out).map_err(|_| format!("{time} has no such format"))
        })
    }))
}
