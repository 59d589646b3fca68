//! The one error type of a job.

use std::any::Any;
use std::fmt::Display;
use std::io;

use arrow::error::ArrowError;

/// Any error of a user's own.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The result of anything that can fail a job.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job did not finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job was asked for something that makes no sense.
    #[error("{0}")]
    Usage(String),
    /// The input, or a value computed from it, can't be used.
    #[error("{0}")]
    Data(String),
    /// Reading or writing failed.
    #[error("{place}: {cause}")]
    Io {
        /// The file or address, and what was being done with it.
        place: String,
        /// The system's error.
        cause: io::Error,
    },
    /// An Arrow kernel failed.
    #[error(transparent)]
    Arrow(#[from] ArrowError),
    /// A user's mapper, reducer, source or sink returned an error.
    #[error(transparent)]
    User(BoxError),
    /// An actor panicked.
    #[error("the {actor} actor panicked: {message}")]
    Panic {
        /// The name of its stage.
        actor: String,
        /// The panic's message.
        message: String,
    },
    /// The job was cancelled.
    #[error("the job was cancelled")]
    Cancelled,
    /// Whoever read the output stopped reading.
    #[error("the output was closed")]
    OutputClosed,
    /// A value does not fit the type that its column was given from a sample. A pipeline answers this by surveying
    /// the whole input and starting again.
    #[error("{0}")]
    Misfit(String),
}

impl Error {
    /// The error for a `panic` that was caught in `actor`.
    pub fn of_panic(actor: &str, panic: &(dyn Any + Send)) -> Error {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Error::Panic { actor: actor.into(), message: text.unwrap_or("no message").into() }
    }
}

impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        error.downcast::<Error>().map_or_else(Error::User, |own| *own)
    }
}

/// Adds the place to an I/O error.
pub trait IoContext<T> {
    /// Names the file or address at which the error happened.
    fn at(self, place: impl Display) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn at(self, place: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Io { place: place.to_string(), cause })
    }
}
