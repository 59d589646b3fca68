//! The flags of windows, event time and running totals.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use millrun::arrow::datatypes::TimeUnit;
use millrun::{EventTime, Grouped, Input, Pipeline, Window};

use super::options::with;

#[derive(Args)]
#[command(next_help_heading = "Time")]
pub struct TimeOptions {
    /// Give results for each window of this length, such as 500ms, 10s, 1m, 1h or 1d
    #[arg(long, value_name = "DURATION", value_parser = duration, group = "timing", group = "windowed")]
    window: Option<Duration>,
    /// Begin a window this often, so that they overlap
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "window", conflicts_with = "session")]
    slide: Option<Duration>,
    /// Give results for each run of a key's rows that has no longer gap than this
    #[arg(long, value_name = "DURATION", value_parser = duration, group = "timing", group = "windowed")]
    session: Option<Duration>,
    /// With no window: how often a stream prints the totals that have changed [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = duration, group = "timing")]
    every: Option<Duration>,
    /// Each row's time, in SQL [default: when it arrived on a stream]
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true, requires = "windowed")]
    time: Option<String>,
    /// What a time that is a number counts since 1970
    #[arg(long, value_name = "UNIT", value_enum, requires = "time")]
    time_unit: Option<Unit>,
    /// The zone of times that name none, and of windows of whole days [default: UTC]
    #[arg(long, value_name = "NAME")]
    time_zone: Option<String>,
    /// How far out of order rows may be before they are late [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    delay: Option<Duration>,
    /// For how long after its end a late row still revises a window; sessions have no grace [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    grace: Option<Duration>,
    /// Set rows that are too late for any window aside in this file [default: with the bad rows]
    #[arg(long, value_name = "FILE")]
    late_rows: Option<PathBuf>,
    /// The silence after which an input stops holding results back, or 'never' [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = idle)]
    idle: Option<Idle>,
    /// Read standard input and pipes as files that end, even with a window or --every
    #[arg(long)]
    bounded: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Unit {
    S,
    Ms,
    Us,
    Ns,
}

#[derive(Clone, Copy)]
struct Idle(Option<Duration>);

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|_| "give a number and a unit, such as 500ms, 10s, 1m, 1h or 1d".into())
}

fn idle(text: &str) -> Result<Idle, String> {
    if text == "never" { Ok(Idle(None)) } else { duration(text).map(Some).map(Idle) }
}

impl TimeOptions {
    pub fn is_windowed(&self) -> bool {
        self.window.is_some() || self.session.is_some()
    }

    /// What these flags make of `input`.
    pub fn input(&self, input: Input) -> Input {
        let input = with(input, self.time_zone.clone(), Input::time_zone);
        if !self.bounded && (self.is_windowed() || self.every.is_some()) { input.pipes_are_streams() } else { input }
    }

    /// Gives `rows` their event time, if they are to have one.
    pub fn stamp(&self, rows: Pipeline, overwrite: bool) -> Pipeline {
        let Some(expression) = &self.time else { return rows };
        let unit = self.time_unit.map(|unit| match unit {
            Unit::S => TimeUnit::Second,
            Unit::Ms => TimeUnit::Millisecond,
            Unit::Us => TimeUnit::Microsecond,
            Unit::Ns => TimeUnit::Nanosecond,
        });
        let mut time = with(EventTime::of(expression), unit, EventTime::unit);
        time = with(time, self.time_zone.clone(), EventTime::time_zone);
        time = with(time, self.delay, EventTime::delay);
        time = with(time, self.idle.map(|idle| idle.0), EventTime::idle);
        time = with(time, self.late_rows.clone(), EventTime::late_rows);
        rows.event_time(if overwrite { time.overwrite_late_rows() } else { time })
    }

    /// Says when `grouped` gives its results.
    pub fn fire(&self, grouped: Grouped) -> Grouped {
        let grid = self.window.map(|size| Window::sliding(size, self.slide.unwrap_or(size)));
        let window = grid
            .or(self.session.map(Window::session))
            .map(|window| with(with(window, self.grace, Window::grace), self.time_zone.clone(), Window::time_zone));
        with(with(grouped, window, Grouped::window), self.every, Grouped::every)
    }
}
