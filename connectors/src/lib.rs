//! The formats, sources and sinks of millrun.

mod format;
mod input;
mod output;
pub mod records;

pub use format::{Codec, Format};
pub use input::{Block, Chunk, Cutter, Dataset, Framing, Input, LINE, LineFraming, WordFraming, line_offsets};
pub use output::{Output, Results};
