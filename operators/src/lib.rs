//! The operators of millrun: plain state machines that the engine's actors host.

pub mod aggregate;
