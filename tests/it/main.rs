//! Tests of the library and the command, as users call them. They share one binary, which keeps builds short.

mod common;
mod hadoop;
mod sockets;
mod status;
mod streams;
mod windows;
mod wordcount;
