//! The operators of millrun: plain state machines that the engine's actors host.

pub mod aggregate;
pub mod batch;
pub mod coalesce;
pub mod cpu;
pub mod expr;
pub mod fold;
pub mod keys;
pub mod lookup;
pub mod map;
pub mod partition;
pub mod process;
pub mod sequence;
pub mod sort;
mod spill;
pub mod time;
pub mod views;
pub mod words;

/// The most rows that an operator puts in one batch of its own making.
pub const BATCH_ROWS: usize = 8192;
