//! When a reduce gives its results: for each window, or as running totals.

use std::time::Duration;

use millrun_engine::{Context, Error, Result, micros};
use millrun_operators::time::{Grid, Trigger, Tz};

use super::{Ahead, Reduce};
use crate::plan::{Flow, Plan, Planner, Wants};

const DEFAULT_GRACE: Duration = Duration::from_secs(3600);
const DEFAULT_EVERY: Duration = Duration::from_secs(1);
/// Over 10,000 years, which is more than lies between any two times.
const LONGEST: Duration = Duration::from_secs(400_000_000_000);

/// Cuts a reduce into spans of time, each with results of its own.
///
/// Rows have the time that [`Pipeline::event_time`](crate::Pipeline::event_time) gave them or, on a stream without
/// that step, the time at which they arrived.
#[derive(Clone, Debug)]
#[must_use]
pub struct Window {
    kind: Kind,
    grace: Duration,
    zone: Option<String>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Grid { size: Duration, slide: Duration },
    Session { gap: Duration },
}

impl Window {
    fn new(kind: Kind) -> Window {
        Window { kind, grace: DEFAULT_GRACE, zone: None }
    }

    /// Windows of this `size`, one after another, aligned to 1970.
    pub fn tumbling(size: Duration) -> Window {
        Window::sliding(size, size)
    }

    /// Windows of this `size`, of which one begins every `slide`.
    pub fn sliding(size: Duration, slide: Duration) -> Window {
        Window::new(Kind::Grid { size, slide })
    }

    /// A window for each run of a key's rows that are at most `gap` apart. It ends `gap` after the last of them.
    pub fn session(gap: Duration) -> Window {
        Window::new(Kind::Session { gap })
    }

    /// For how long after its end, by the watermark, a late row still revises a window: an hour by default. Sessions,
    /// and windows that feed another reduce, have no grace.
    pub fn grace(self, grace: Duration) -> Window {
        Window { grace, ..self }
    }

    /// The zone, such as `Europe/Rome`, at whose midnights windows of whole days begin. It is UTC by default.
    pub fn time_zone(self, name: impl Into<String>) -> Window {
        Window { zone: Some(name.into()), ..self }
    }
}

/// What the user said of a reduce's time.
#[derive(Clone, Debug, Default)]
pub(crate) struct Timing {
    pub window: Option<Window>,
    pub every: Option<Duration>,
}

impl Timing {
    /// Plans the `input` of the reduce, and says how that reduce fires, unless it is a plain batch job's.
    pub fn plan_input(&self, input: &mut Plan, wants: Wants, planner: &mut Planner) -> Result<(Flow, Option<Reduce>)> {
        let trigger = self.trigger(planner.ahead.trigger.is_some())?;
        self.identify(&planner.context())?;
        let later = planner.ahead;
        planner.ahead = Ahead { trigger: Some(trigger), event_time: None, ..later };
        let flow = input(wants, planner);
        planner.ahead = later;
        let flow = flow?;
        let is_timed = self.window.is_some() || flow.stream.is_some();
        let reduce = is_timed.then(|| Reduce::new(trigger, later.trigger, &flow)).transpose()?;
        Ok((flow, reduce))
    }

    fn identify(&self, context: &Context) -> Result<()> {
        let Some(Window { kind, grace, zone }) = &self.window else { return Ok(()) };
        let spans = match *kind {
            Kind::Grid { size, slide } => vec![("--window", size), ("--slide", slide), ("--grace", *grace)],
            Kind::Session { gap } => vec![("--session", gap)],
        };
        spans.into_iter().try_for_each(|(flag, span)| context.identify(flag, humantime::format_duration(span)))?;
        zone.iter().try_for_each(|zone| context.identify("--time-zone", zone))
    }

    fn trigger(&self, feeds_a_reduce: bool) -> Result<Trigger> {
        let Some(window) = &self.window else {
            return Ok(Trigger::Every(length("--every", self.every.unwrap_or(DEFAULT_EVERY))?));
        };
        if self.every.is_some() {
            return Err(Error::Usage("--every is for running totals; a window fires when it ends".into()));
        }
        let zone = zone(window.zone.as_deref())?;
        Ok(match window.kind {
            Kind::Session { gap } => Trigger::Sessions(length("--session", gap)?),
            Kind::Grid { size, slide } => Trigger::Windows {
                grid: Grid::new(length("--window", size)?, length("--slide", slide)?, zone)?,
                grace: if feeds_a_reduce { 0 } else { span(window.grace) },
            },
        })
    }
}

/// `duration` in microseconds, cut to where longer makes no difference.
pub(super) fn span(duration: Duration) -> i64 {
    micros(duration.min(LONGEST))
}

fn length(flag: &str, duration: Duration) -> Result<i64> {
    if duration.is_zero() || duration > LONGEST || !duration.subsec_nanos().is_multiple_of(1000) {
        return Err(Error::Usage(format!("{flag} must be whole microseconds, from one up to 10,000 years")));
    }
    Ok(micros(duration))
}

pub(super) fn zone(name: Option<&str>) -> Result<Tz> {
    let unknown = |name| Error::Usage(format!("'{name}' is not a time zone; use a name such as Europe/Rome"));
    name.map_or(Ok(Tz::UTC), |name| name.parse().map_err(|_| unknown(name)))
}
