//! Tests of the library and the command, as users call them. They share one binary, which keeps builds short.

mod background;
mod checkpoints;
mod common;
mod engine;
mod follow;
mod formats;
mod fuzz;
mod hadoop;
#[cfg(feature = "kafka")]
mod kafka;
mod library;
mod manual;
mod sockets;
mod sort;
mod spark;
mod spill;
mod status;
mod streams;
mod tables;
mod windows;
#[cfg(not(feature = "kafka"))]
mod without_kafka;
mod wordcount;
