//! Tests of the library and the command, as users call them. They share one binary, which keeps builds short.

mod background;
mod checkpoints;
mod common;
mod follow;
mod hadoop;
mod sockets;
mod spark;
mod status;
mod streams;
mod windows;
mod wordcount;
