//! Reads streams: sockets, pipes, and a user's own batches.
//!
//! One thread reads all the inputs of a stream. It cuts whatever has arrived into chunks of whole records, and puts
//! them in a small queue, along with [events](millrun_engine::Event). Any lane takes the next, numbers it and decodes
//! it, so one connection can keep all cores busy. While the queue is full, nothing is read.

mod batches;
mod decode;
mod endpoint;
mod follow;
mod intake;
#[cfg(test)]
mod intake_tests;
mod judge;
#[cfg(feature = "kafka")]
mod kafka;
mod link;
mod positions;
mod queue;
mod sample;
mod serve;
mod silence;
mod source;
mod station;
#[cfg(test)]
mod table_tests;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
pub use batches::plan_stream;
use bytes::Bytes;
use decode::{Columns, Decode};
use encoding_rs::Encoding;
pub(crate) use endpoint::{Endpoint, is_address};
pub use follow::Begin;
pub(crate) use follow::Followed;
pub use intake::MAX_STREAM_RECORD_BYTES;
use intake::Rules;
use judge::Judge;
use link::Spare;
use millrun_engine::{Context, Demand, Error, Graph, Misfit, Packet, Result, Route, Stage, StageId, counter};
use sample::{Sample, Table};
pub use serve::MAX_CONNECTIONS;
use serve::Server;
use source::{LiveSource, Notes};
use station::{Reader, Station};

use crate::Format;
use crate::input::block_bytes;
use crate::records::{Options, Rejects};

/// How long an input may give no rows before it stops holding the others back, unless the user says.
pub const DEFAULT_IDLE: Duration = Duration::from_secs(10);

/// The open inputs of a stream.
pub(crate) struct Live {
    /// Empty once they are being read.
    pub endpoints: Vec<Endpoint>,
    pub encoding: &'static Encoding,
    pub reconnect: bool,
    pub has_files: bool,
    pub idle: Option<Duration>,
    pub started: Option<Started>,
}

/// A stream that is being read. Until its lanes start, it can be planned again, as after a look at its columns.
#[derive(Clone)]
pub(crate) struct Started {
    reader: Arc<Reader>,
    format: Format,
    names: String,
    is_public: bool,
    is_alone: bool,
}

impl Live {
    /// The addresses that are bound.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.endpoints.iter().filter_map(|endpoint| endpoint.listener()?.local_addr().ok()).collect()
    }

    fn start(&mut self, options: &Options, words_only: bool, context: &Context) -> Result<Started> {
        let (endpoints, reconnect) = (std::mem::take(&mut self.endpoints), self.reconnect);
        let format = endpoints.first().ok_or_else(|| Error::Usage("a stream can be read only once".into()))?.format;
        let names = endpoints.iter().map(|endpoint| &*endpoint.name).collect::<Vec<_>>().join(", ");
        let is_public = endpoints.iter().any(Endpoint::is_public);
        let is_alone = endpoints.len() == 1 && !is_public;

        let rules = Rules::new(options.clone(), self.encoding, words_only, context);
        let spare = Spare::new(block_bytes(words_only, context), context.counter(counter::INPUT_BYTES));
        let station = Station::new(context, self.idle, Packet::batch_of_bytes(Bytes::new())?);
        let reader =
            station.start(async move |station| Server::new(station, rules, spare, reconnect).run(endpoints).await)?;
        Ok(Started { reader: Arc::new(reader), format, names, is_public, is_alone })
    }

    /// Starts to read, and adds the source and the decoder. Plain text has the schema `lines`; for a table, this
    /// waits for the first good row.
    pub fn plan(
        &mut self,
        demand: &Demand,
        lines: Option<SchemaRef>,
        (options, rejects): (&Options, &Rejects),
        graph: &mut Graph,
    ) -> Result<(StageId, SchemaRef)> {
        let (context, words_only) = (graph.context().clone(), demand.words_only && lines.is_some());
        let started = self.started.take().map_or_else(|| self.start(options, words_only, &context), Ok)?;
        let Started { reader, format, names, is_public, is_alone } = self.started.insert(started).clone();

        let rejects = rejects.clone().watchful();
        let (columns, schema) = match lines {
            Some(schema) => (Columns::Lines { words_only }, schema),
            None => {
                let misfit = if demand.misfit == Misfit::Restart { Misfit::Widen } else { demand.misfit };
                let demand = Demand { misfit, is_stream: true, ..demand.clone() };
                let sample = Sample::new(&demand, options, Judge::new(&rejects, &context), is_public, is_alone);
                let table = Table::settle(sample.of_files(self.has_files), &reader.station.queue, &context)?;
                let schema = table.shape.schema();
                (Columns::Table(Arc::new(table)), schema)
            }
        };

        let notes = (0..context.lanes()).map(|_| Notes::default()).collect::<Vec<_>>();
        let source = |lane: usize| Ok(LiveSource::new(&reader, Some(notes[lane].clone())));
        let stage =
            Stage::new("decode", format.name()).after(graph.source(Stage::new("source", names), source)?, Route::Lane);
        let decode = |lane: usize| {
            Ok(Decode::new(notes[lane].clone(), columns.clone(), &schema, Judge::new(&rejects, &context)))
        };
        Ok((graph.operator(stage, decode)?, schema))
    }
}
