//! The runtime of millrun: actors that host operators, joined by bounded links.
//!
//! A job is a [`Graph`] of stages. Each stage runs as one actix actor per lane, or as a single actor, and hosts a
//! [`Source`], an [`Operator`] or a [`Sink`]. The engine knows no format and no aggregate.

mod checkpoint;
mod columns;
mod context;
mod counters;
mod cpu;
mod demand;
mod error;
mod gauges;
mod graph;
mod host;
mod job;
mod link;
mod live;
mod memory;
mod operator;
mod outbox;
mod packet;
mod panics;
mod spans;

pub use checkpoint::{
    Barriers, CHECKPOINT_FORMAT, Checkpoint, Checkpoints, LastCheckpoint, Occasion, Saved, Snapshot, StateFile,
    sync_path,
};
pub use columns::{
    INLINE, TEXT, as_bytes, find_column, find_spelled, fold_name, make_batch, no_such_column, printable, raw, same_name,
};
pub use context::{Context, Settings};
pub use counters::{Counter, Counters, Stats, counter};
pub use cpu::{all_within, highest, mapped, to_floats, vectorized};
pub use demand::{Comparison, Constraint, Demand, Misfit, Rest, Sieve, Spelling, Usage};
pub use error::{BoxError, Error, IoContext, Result};
pub use gauges::{
    Activity, ActorReading, Gauges, GraphReading, InputWatermark, MAX_SHOWN_INPUTS, Mailbox, StageReading, Traffic,
    Watermarks,
};
pub use graph::{Graph, Loose, Placement, Route, Stage, StageId};
pub use job::{run, run_then};
pub use live::{Arrival, Clock, Event, Pace, micros};
pub use memory::{MIN_MEMORY, Share, batch_bytes, unpin, unpin_batch};
pub use operator::{Operator, Sink, Source, Step};
pub use outbox::Outbox;
pub use packet::{Origin, Packet};
pub use panics::{expecting_panics, hide_expected_panics};
pub use spans::{view_of_span, views_of_spans};

/// How deeply a user's regular expression may nest. Its compiler recurses, and deeper ones can overflow a thread's stack.
pub const REGEX_NESTING: u32 = 64;
