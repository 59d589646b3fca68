//! Decoders for tables in text: CSV, TSV, JSON Lines, and lines matched by a pattern.
//!
//! Everything here is a function of bytes in UTF-8, without a byte-order mark. A reader works in four steps:
//!
//! 1. [`Layout::sniff`] finds the separator and header of each file or connection, and [`Layout::cut`] then divides
//!    its body into chunks of whole records. Chunks of about 128 KiB stay in the cache while they are decoded.
//! 2. [`Layout::observe`] gathers [`Evidence`] of the columns from some chunks, or all.
//! 3. [`Evidence::shape`] settles the names and types, as a [`Shape`].
//! 4. A [`Decoder`] on each lane turns chunks into batches of that shape, and gives bad rows to [`Rejects`].

mod column;
mod csv;
mod decoder;
mod evidence;
mod json;
mod layout;
mod names;
mod number;
mod options;
mod pattern;
mod reading;
mod rejects;
mod seen;
mod spool;
mod table;
#[cfg(test)]
mod tests;
mod time;
mod value;
mod whole;

pub(crate) use csv::has_totals_label;
pub use decoder::Decoder;
pub use evidence::{Evidence, Shape};
pub use layout::{Head, Layout};
pub use options::Options;
pub(crate) use rejects::MOST_FIRST_BAD_ROWS;
pub use rejects::Rejects;
pub(crate) use whole::numbered_records;
pub use whole::{whole_rows, with_numbered_records};
