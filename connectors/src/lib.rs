//! The formats, sources and sinks of millrun.

mod format;
mod input;
mod kafka;
mod live;
mod output;
pub mod records;
mod s3;
mod zlib;

pub use format::{Codec, Format};
pub use input::{
    Block, Briefing, Chunk, Cutter, Dataset, Extent, Findings, Framing, Input, LINE, LineFraming, Split, WordFraming,
    conform_batch, line_offsets, split_lines,
};
pub use kafka::KafkaSettings;
pub use live::{Begin, DEFAULT_IDLE, MAX_CONNECTIONS, MAX_STREAM_RECORD_BYTES, plan_stream};
pub use output::{Depot, Handover, Output, REJECTED, Results, Staging, TotalsTable};
/// The Kafka client, whose mock cluster serves to test a job.
#[cfg(feature = "kafka")]
pub use rdkafka;
pub use s3::has_used_s3;
