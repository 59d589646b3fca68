//! What each actor of a job is doing, for whoever watches it.
//!
//! Actors always note their rows and their state, which costs a few uncontended locks for each batch. They read the
//! clock only once somebody has looked.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::link::Credit;
use crate::{Graph, Packet, Placement, Route};

/// The most inputs whose watermarks are kept for show.
pub const MAX_SHOWN_INPUTS: usize = 100;

/// What an actor is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    /// It waits for input, or for its turn on the thread.
    #[default]
    Idle,
    /// Its operator is running.
    Busy,
    /// It waits for room in the next actor's mailbox.
    Blocked,
    /// It has ended.
    Done,
}

/// An amount of data. What is undecoded or encoded counts in bytes, and the rest in rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Traffic {
    pub rows: u64,
    pub bytes: u64,
}

/// What waits for an actor or is in its hands, over all the links that lead to it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mailbox {
    /// The number of batches.
    pub batches: usize,
    /// Their size. A link within a lane holds one batch, and does not measure it.
    pub bytes: usize,
    /// How full the fullest link is, from 0 to 1.
    pub fill: f64,
}

/// One actor at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct ActorReading {
    /// What it is doing.
    pub activity: Activity,
    /// What it has taken so far.
    pub taken: Traffic,
    /// What it has sent so far.
    pub sent: Traffic,
    /// How long it has been [`Activity::Busy`] since the job was first looked at.
    pub busy: Duration,
    /// How long it has been [`Activity::Blocked`] since then.
    pub blocked: Duration,
    /// Its mailbox.
    pub mailbox: Mailbox,
}

/// One stage at one moment.
#[derive(Clone, Debug)]
pub struct StageReading {
    /// A word such as `map`.
    pub role: &'static str,
    /// What it does in this job.
    pub detail: String,
    /// Where its actors run.
    pub placement: Placement,
    /// The index of the stage that it feeds, and the route there.
    pub output: Option<(usize, Route)>,
    /// Its actors, by lane.
    pub actors: Vec<ActorReading>,
}

/// A job's actors at one moment.
#[derive(Clone, Debug)]
pub struct GraphReading {
    /// When the graph started. A job that surveys its input, or starts again, runs several in turn.
    pub started: Instant,
    /// The stages, each after those that feed it.
    pub stages: Vec<StageReading>,
}

/// How far event time has come, in microseconds since 1970.
#[derive(Clone, Debug, Default)]
pub struct Watermarks {
    /// The job's watermark, once it has one.
    pub job: Option<i64>,
    /// The number of open inputs.
    pub open: usize,
    /// The [`MAX_SHOWN_INPUTS`] that are furthest behind, the silent ones last.
    pub inputs: Vec<InputWatermark>,
}

/// The watermark of one connection, file or partition.
#[derive(Clone, Debug)]
pub struct InputWatermark {
    /// Its index among the job's inputs.
    pub index: usize,
    /// Its path or address.
    pub name: Arc<str>,
    /// `None` before its first row.
    pub time: Option<i64>,
    /// Whether it has stopped holding the others back.
    pub is_silent: bool,
}

/// The gauges of one job.
#[derive(Debug, Default)]
pub struct Gauges {
    is_watched: AtomicBool,
    graph: Mutex<Option<Wired>>,
    watermarks: Mutex<Watermarks>,
}

/// A running graph: its shape, and the meters of each stage.
#[derive(Debug)]
struct Wired(GraphReading, Vec<Vec<Arc<Meter>>>);

impl Gauges {
    /// The actors now, once there are any. The first call makes them keep time from then on.
    pub fn read(&self) -> Option<GraphReading> {
        let graph = self.graph.lock();
        self.is_watched.store(true, Relaxed);
        let Wired(shape, meters) = graph.as_ref()?;
        let mut reading = shape.clone();
        for (stage, meters) in reading.stages.iter_mut().zip(meters) {
            stage.actors = meters.iter().map(|meter| meter.read()).collect();
        }
        Some(reading)
    }

    /// Whether anybody has called [`Gauges::read`].
    pub fn is_watched(&self) -> bool {
        self.is_watched.load(Relaxed)
    }

    /// The latest watermarks of a stream with event time, if it is watched.
    pub fn watermarks(&self) -> Watermarks {
        self.watermarks.lock().clone()
    }

    /// Replaces the watermarks.
    pub fn set_watermarks(&self, watermarks: Watermarks) {
        *self.watermarks.lock() = watermarks;
    }

    /// Makes `graph` the one that is shown, and gives a meter for each of its actors.
    pub(crate) fn wire(&self, graph: &Graph) -> Vec<Vec<Arc<Meter>>> {
        let mut shown = self.graph.lock();
        let started = Instant::now();
        let since = self.is_watched().then_some(started);
        let meter = |_| Arc::new(Meter(Mutex::new(Dials { since, ..Dials::default() })));
        let (mut stages, mut meters) = (Vec::new(), Vec::new());
        for (index, (stage, operators)) in graph.stages.iter().enumerate() {
            let (detail, output) = (stage.detail.clone(), graph.output_of(index));
            stages.push(StageReading { role: stage.role, detail, placement: stage.placement, output, actors: vec![] });
            meters.push(operators.iter().map(meter).collect());
        }
        *shown = Some(Wired(GraphReading { started, stages }, meters.clone()));
        meters
    }
}

/// One actor's gauges. The alignment keeps two lanes' meters off one cache line.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Meter(Mutex<Dials>);

#[derive(Debug, Default)]
struct Dials {
    reading: ActorReading,
    /// Up to when the activity is accounted for, if time is kept.
    since: Option<Instant>,
    inlets: Vec<Weak<Credit>>,
}

impl Meter {
    pub fn add_inlet(&self, credit: &Arc<Credit>) {
        self.0.lock().inlets.push(Arc::downgrade(credit));
    }

    pub fn enter(&self, activity: Activity) {
        let mut dials = self.0.lock();
        if dials.since.is_some() {
            dials.catch_up();
        }
        dials.reading.activity = activity;
    }

    pub fn took(&self, packet: &Packet) {
        self.0.lock().reading.taken.add(packet);
    }

    pub fn sent(&self, packet: &Packet) {
        self.0.lock().reading.sent.add(packet);
    }

    fn read(&self) -> ActorReading {
        let mut dials = self.0.lock();
        dials.catch_up();
        let mut mailbox = Mailbox::default();
        dials.inlets.iter().filter_map(Weak::upgrade).for_each(|credit| credit.add_to(&mut mailbox));
        ActorReading { mailbox, ..dials.reading }
    }
}

impl Dials {
    fn catch_up(&mut self) {
        let now = Instant::now();
        let passed = self.since.replace(now).map_or(Duration::ZERO, |since| now - since);
        match self.reading.activity {
            Activity::Busy => self.reading.busy += passed,
            Activity::Blocked => self.reading.blocked += passed,
            Activity::Idle | Activity::Done => {}
        }
    }
}

impl Traffic {
    fn add(&mut self, packet: &Packet) {
        match packet.byte_count() {
            Some(bytes) => self.bytes += bytes as u64,
            None => self.rows += packet.batch.num_rows() as u64,
        }
    }
}
