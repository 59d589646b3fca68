//! What the client, the driver and tasks send each other. `driver.py` knows the frames, and nothing within them.

use std::io::{self, Read, Write};

use millrun_connectors::{Briefing, Depot, Split};
use millrun_engine::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const USUAL_FRAME_BYTES: u64 = 16 << 20;

/// The keys of frames that are not blocks. That of a block is the task that it is for.
pub(super) mod key {
    /// Nothing more follows.
    pub const DONE: i32 = -1;
    /// A task has failed with a [`Fault`](super::Fault).
    pub const FAULT: i32 = -2;
    /// Spark has failed, for this reason.
    pub const FAILED: i32 = -3;
    /// The cluster has this many cores.
    pub const READY: i32 = -4;
    /// This many tasks have read their splits.
    pub const PROGRESS: i32 = -5;
    /// Begin again, at a stage of this many tasks.
    pub const START: i32 = -6;
    /// Have the stage carry out this order, and send its blocks to a stage of this many tasks.
    pub const SHUFFLE: i32 = -7;
    /// Have this many tasks of the stage carry out this order, and send their blocks back.
    pub const PULL: i32 = -8;
}

/// Writes a key, a length, and the `pieces` as one payload.
pub(super) fn write_frame(to: &mut impl Write, key: i32, pieces: &[&[u8]]) -> io::Result<()> {
    let length: usize = pieces.iter().map(|piece| piece.len()).sum();
    to.write_all(&[&key.to_le_bytes()[..], &(length as u64).to_le_bytes()].concat())?;
    pieces.iter().try_for_each(|piece| to.write_all(piece))
}

pub(super) fn read_frame(from: &mut impl Read) -> io::Result<(i32, Vec<u8>)> {
    let (mut key, mut length) = ([0; 4], [0; 8]);
    from.read_exact(&mut key)?;
    from.read_exact(&mut length)?;
    // Past the usual size, room is made only as bytes come, since the length may be damaged.
    let length = u64::from_le_bytes(length);
    let mut payload = Vec::with_capacity(length.min(USUAL_FRAME_BYTES) as usize);
    if from.take(length).read_to_end(&mut payload)? as u64 != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((i32::from_le_bytes(key), payload))
}

pub(super) fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|cause| Error::User(cause.into()))
}

pub(super) fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| failure(format!("a message from Spark is damaged: {cause}")))
}

/// An error that is neither the input's nor the user's.
pub(super) fn failure(message: impl Into<String>) -> Error {
    Error::User(message.into().into())
}

/// What the tasks of one stage are to do.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Order {
    pub duty: Duty,
    pub stage: usize,
    /// The number of tasks in each stage, up to the next one if there is one.
    pub widths: Vec<usize>,
    /// The client's plan, in short. A task that plans another is serving the wrong job.
    pub outline: String,
    pub briefings: Vec<Briefing>,
    /// For each task of the first stage, an input and its split of that.
    pub splits: Vec<(usize, Split)>,
    /// If the next stage sorts ranges: the least key of each but the first.
    pub bounds: Vec<Vec<u8>>,
    pub depot: Depot,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Duty {
    #[default]
    Run,
    /// Answer with up to about this many of the keys that the next stage will sort by.
    Sample(usize),
    /// Answer with the extent of the split.
    Measure,
    /// Answer with the types in the split.
    Survey,
}

/// The first line of a block. A body follows it.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub sender: usize,
    /// Random, to tell the attempts at one task apart.
    pub attempt: u64,
    /// The number of blocks that this attempt has sent to the same task before.
    pub serial: usize,
    pub kind: Kind,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Kind {
    /// Batches in Arrow's IPC format, with their part and `key=value` folder.
    Rows { part: usize, folder: Option<String> },
    /// What a [`Duty`] asked for.
    Answer,
    /// A [`Report`]. Each task passes on those that it gets, so the client counts each task exactly once.
    Report,
    /// Bad rows of an input, as JSON Lines. They are passed on likewise.
    BadRows { input: usize },
    /// The last block: how many rows went to earlier tasks, and to all.
    End { rows_before: u64, rows: u64 },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub stage: usize,
    /// Sums up which attempts of the stage before this task heard from.
    pub heard: u64,
    pub counters: Vec<(String, u64)>,
}

/// A task's error.
#[derive(Serialize, Deserialize)]
pub(super) enum Fault {
    Usage(String),
    Data(String),
    Misfit(String),
    Other(String),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        match error {
            Error::Usage(message) => Fault::Usage(message),
            Error::Data(message) => Fault::Data(message),
            Error::Misfit(message) => Fault::Misfit(message),
            other => Fault::Other(other.to_string()),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Error {
        match fault {
            Fault::Usage(message) => Error::Usage(message),
            Fault::Data(message) => Error::Data(message),
            Fault::Misfit(message) => Error::Misfit(message),
            Fault::Other(message) => failure(message),
        }
    }
}
