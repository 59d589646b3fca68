//! The methods of [`Records`] that are about streams and time.

use std::time::Duration;

use futures::{Stream, StreamExt};
use millrun_engine::{Result, Settings};
use millrun_operators::BATCH_ROWS;
use millrun_operators::batch::make_batch;

use super::datum::to_columns;
use super::emitter::record_schema;
use super::{Datum, Emit, Records, owned, windows};
use crate::{EventTime, Pipeline, ResultStream, Window};

impl<K: Datum, V: Datum> Records<K, V> {
    /// Starts from a live stream of records, as [`Pipeline::from_stream`] does from batches.
    pub fn from_stream<A, B>(records: impl Stream<Item = (A, B)> + Send + 'static) -> Self
    where
        A: Emit<Datum = K> + Send,
        B: Emit<Datum = V> + Send,
    {
        let schema = record_schema::<K, V>();
        let batches = records.ready_chunks(BATCH_ROWS).map(move |records| {
            let rows = records.len();
            Ok(make_batch(schema.clone(), to_columns(records), rows)?)
        });
        Records::of_batches(Pipeline::from_stream(record_schema::<K, V>(), batches))
    }

    /// As [`Pipeline::event_time`]. The expression may use the columns `key` and `value` or, for a tuple, `key_1`,
    /// `key_2` and so on.
    pub fn event_time(self, time: impl Into<EventTime>) -> Self {
        Records { pipeline: self.pipeline.event_time(time), ..self }
    }

    /// Makes the next reduce take each window on its own; [`Emitter::window`](crate::Emitter::window) tells which.
    ///
    /// A revision calls the reducer again with all the key's values. Without a combiner, those of one key and window
    /// must fit in memory. Written records, and [`Records::columns`], have the window's columns, as aggregates do.
    pub fn window(mut self, window: Window) -> Self {
        self.shuffle.timing.window = Some(window);
        self
    }

    /// How often a stream without a window calls the next reducer for the keys that have new records, with all their
    /// values so far: every second by default. With a combiner, only one value is kept for each key.
    pub fn every(mut self, period: Duration) -> Self {
        self.shuffle.timing.every = Some(period);
        self
    }

    /// Starts the job with the default settings, and gives its records as they come.
    pub fn stream(self) -> Result<ResultStream<(K, V)>> {
        self.stream_with(Settings::default())
    }

    /// As [`Records::stream`], with these `settings`.
    pub fn stream_with(self, settings: Settings) -> Result<ResultStream<(K, V)>> {
        ResultStream::start(self.settle(), settings, owned)
    }

    /// The records as they are written: with their window, if they have one.
    pub(super) fn shown(self) -> Pipeline {
        self.settle().then(|input, wants, planner| windows::show_window(input(wants, planner)?, planner))
    }
}
