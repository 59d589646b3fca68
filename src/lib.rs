//! MapReduce over files and live streams, on actors and Arrow.
//!
//! A job starts at [`Pipeline::read`], and has two levels that mix freely. *Columns* are whole Arrow batches, SQL
//! expressions and built-in aggregates:
//!
//! ```
//! use millrun::{Input, Pipeline, Words, count};
//!
//! let words = Pipeline::read(Input::text("LICENSE-MIT")).map(Words::lowercase());
//! let top = words.key_by("word").order_by("count desc").limit(1).aggregate([count()]);
//! assert_eq!(top.records::<String, i64>("word", "count").collect()?[0].0, "the");
//! # Ok::<(), millrun::Error>(())
//! ```
//!
//! [`Records`] are typed keys and values, for mappers, combiners, partitioners and reducers of your own:
//!
//! ```
//! use millrun::{Input, Pipeline};
//!
//! let counts = Pipeline::read(Input::text("LICENSE-MIT"))
//!     .flat_map(|line, out| line.split_whitespace().for_each(|word| out.emit(word, 1_i64)))
//!     .combine(|a, b| a + b)
//!     .reduce(|word, counts, out| out.emit(word, counts.sum::<i64>()))
//!     .collect()?;
//! assert!(counts.contains(&("MERCHANTABILITY,".to_string(), 1)));
//! # Ok::<(), millrun::Error>(())
//! ```

mod batches;
mod group;
mod hadoop;
mod job;
mod lookup;
#[cfg(test)]
#[path = "../tests/it/fuzz/mutate.rs"]
mod mutate;
mod pipe;
mod pipeline;
mod plan;
mod query;
mod read;
mod records;
mod select;
mod sinks;
mod sort;
mod spark;
mod status;
mod time;

pub use arrow;
#[cfg(feature = "kafka")]
pub use millrun_connectors::rdkafka;
pub use millrun_connectors::{Begin, Codec, Format, Input, KafkaSettings, Output};
pub use millrun_engine::{
    BoxError, CHECKPOINT_FORMAT, Checkpoint, Checkpoints, Clock, Context, Error, LastCheckpoint, Outbox, Packet,
    Result, Saved, Settings, Sink, Snapshot, Source, Stats, Step, Usage, counter, hide_expected_panics, printable,
};
pub use millrun_operators::aggregate::{Accumulator, Aggregate};
pub use millrun_operators::partition::{FirstLetter, Hash, Partition};
pub use millrun_operators::process::{Program, TaskCounters};
pub use millrun_operators::time::WindowState;

pub use crate::batches::{BatchMapper, Words};
pub use crate::group::{Grouped, count};
pub use crate::hadoop::{Refusal, Streaming};
pub use crate::job::{Collected, Job, Running};
pub use crate::pipeline::Pipeline;
pub use crate::records::{
    Aggregator, Combiner, Datum, Emit, Emitter, Mapper, Outcome, Partitioner, Records, Reducer, Values, WindowSpan,
    key_ranges,
};
pub use crate::sort::Sort;
pub use crate::spark::{SHUFFLED_BYTES, Spark};
pub use crate::status::Status;
pub use crate::time::{EventTime, ResultStream, Window};

/// Runs the Rust examples of the manual as tests. Those for the shell are run by `tests/it/manual.rs`.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;

    #[doc = include_str!("../docs/library.md")]
    struct Library;

    #[doc = include_str!("../docs/extending.md")]
    struct Extending;

    #[doc = include_str!("../docs/time.md")]
    struct Time;

    #[doc = include_str!("../docs/hadoop.md")]
    struct Hadoop;

    #[doc = include_str!("../docs/spark.md")]
    struct Spark;
}
