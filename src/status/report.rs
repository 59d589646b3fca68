//! Turns a job's gauges into what is shown: totals, recent rates, and the bottleneck.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use millrun_engine::{ActorReading, Context, GraphReading, LastCheckpoint, StageReading};

pub(super) const SAMPLE_PERIOD: Duration = Duration::from_millis(500);

/// Rates are taken over this many periods.
const SAMPLES: usize = 4;

/// A thread that works for this much of the time holds the job back.
const SATURATED: f64 = 0.6;

/// Threads with this much of the highest load count as just as busy.
const NEARLY: f64 = 0.9;

/// A job, and how it stood a moment ago.
pub(super) struct Watch {
    context: Context,
    since: Instant,
    samples: VecDeque<(Instant, GraphReading)>,
}

/// A job at one moment.
pub(super) struct Report {
    pub context: Context,
    pub uptime: Duration,
    pub resident_bytes: Option<u64>,
    pub stages: Vec<(StageReading, Vec<Rates>)>,
    /// The stage and lane of the actor that holds the job back. With none, the job waits for its input.
    pub bottleneck: Option<(usize, usize)>,
}

/// What an actor did in each recent second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rates {
    pub rows_in: f64,
    pub rows_out: f64,
    pub bytes_in: f64,
    pub bytes_out: f64,
    pub busy: f64,
    pub blocked: f64,
}

impl Watch {
    pub fn new(context: &Context) -> Watch {
        let mut watch = Watch { context: context.clone(), since: Instant::now(), samples: VecDeque::new() };
        watch.sample();
        watch
    }

    pub fn sample(&mut self) {
        self.samples.truncate(SAMPLES - 1);
        if let Some(graph) = self.context.gauges().read() {
            self.samples.push_front((Instant::now(), graph));
        }
    }

    pub fn report(&self) -> Report {
        let stages = self.context.gauges().read().map_or_else(Vec::new, |graph| self.with_rates(graph));
        Report {
            context: self.context.clone(),
            uptime: self.since.elapsed(),
            resident_bytes: resident_bytes(),
            bottleneck: bottleneck(&stages),
            stages,
        }
    }

    fn with_rates(&self, graph: GraphReading) -> Vec<(StageReading, Vec<Rates>)> {
        let earlier = self.samples.iter().rfind(|(_, earlier)| earlier.started == graph.started);
        let seconds = earlier.map_or(graph.started, |(time, _)| *time).elapsed().as_secs_f64().max(1e-6);
        let rate = |(index, stage): (usize, StageReading)| {
            let before = |lane: usize| earlier.map(|(_, graph)| graph.stages[index].actors[lane]).unwrap_or_default();
            let actors = stage.actors.iter().enumerate();
            let rates = actors.map(|(lane, now)| Rates::between(&before(lane), now, seconds)).collect();
            (stage, rates)
        };
        graph.stages.into_iter().enumerate().map(rate).collect()
    }
}

impl Report {
    /// The newest checkpoint, and when it was committed, as the time since 1970.
    pub fn checkpoint(&self) -> Option<(LastCheckpoint, Duration)> {
        let last = self.context.checkpoints()?.last()?;
        Some((last, last.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()))
    }
}

impl Rates {
    fn between(before: &ActorReading, now: &ActorReading, seconds: f64) -> Rates {
        let rate = |count: fn(&ActorReading) -> u64| (count(now) - count(before)) as f64 / seconds;
        let share = |time: fn(&ActorReading) -> Duration| ((time(now) - time(before)).as_secs_f64() / seconds).min(1.0);
        Rates {
            rows_in: rate(|actor| actor.taken.rows),
            rows_out: rate(|actor| actor.sent.rows),
            bytes_in: rate(|actor| actor.taken.bytes),
            bytes_out: rate(|actor| actor.sent.bytes),
            busy: share(|actor| actor.busy),
            blocked: share(|actor| actor.blocked),
        }
    }
}

/// The busiest actor on the busiest threads, if those are saturated. The actors of a lane share one thread.
fn bottleneck(stages: &[(StageReading, Vec<Rates>)]) -> Option<(usize, usize)> {
    let on_lanes = |stage: &StageReading| stage.placement.is_on_lanes();
    let lane_load = |lane: usize| -> f64 {
        stages.iter().filter(|(stage, _)| on_lanes(stage)).filter_map(|(_, rates)| Some(rates.get(lane)?.busy)).sum()
    };
    let actors = stages.iter().enumerate().flat_map(|(index, (stage, rates))| {
        rates.iter().enumerate().map(move |(lane, rates)| {
            ((index, lane), if on_lanes(stage) { lane_load(lane) } else { rates.busy }, rates.busy)
        })
    });
    let least = actors.clone().map(|(_, load, _)| load * NEARLY).fold(SATURATED, f64::max);
    actors.filter(|(_, load, _)| *load >= least).max_by(|a, b| a.2.total_cmp(&b.2)).map(|(actor, ..)| actor)
}

/// The memory that this process holds, on Linux. `sysinfo` would raise the limit on open files to find it out.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
    kibibytes.trim().parse::<u64>().ok().map(|size| size << 10)
}

#[cfg(test)]
mod tests {
    use millrun_engine::Placement;

    use super::*;

    fn stage(placement: Placement, busy: &[f64]) -> (StageReading, Vec<Rates>) {
        let reading = StageReading { role: "map", detail: String::new(), placement, output: None, actors: Vec::new() };
        (reading, busy.iter().map(|&busy| Rates { busy, ..Rates::default() }).collect())
    }

    #[test]
    fn the_bottleneck_is_the_busiest_actor_of_a_saturated_thread() {
        let lanes = |first, second| [stage(Placement::Lanes, first), stage(Placement::Lanes, second)];
        let with_first = [stage(Placement::Lanes, &[0.3, 0.4]), stage(Placement::FirstLane, &[0.5])];
        assert_eq!(bottleneck(&with_first), Some((1, 0)));
        let with_sink = |[first, second]: [_; 2], busy| bottleneck(&[first, second, stage(Placement::Single, &[busy])]);
        assert_eq!(with_sink(lanes(&[0.1, 0.4], &[0.2, 0.5]), 0.7), Some((1, 1)));
        assert_eq!(with_sink(lanes(&[0.1, 0.4], &[0.2, 0.5]), 0.95), Some((2, 0)));
        assert_eq!(with_sink(lanes(&[0.1, 0.2], &[0.2, 0.1]), 0.3), None);
    }
}
