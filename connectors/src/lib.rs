//! The formats, sources and sinks of millrun.

mod format;

pub use format::{Codec, Format};
