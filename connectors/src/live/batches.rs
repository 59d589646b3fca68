//! A user's own stream of record batches, as a live input.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::StreamExt;
use futures::stream::BoxStream;
use millrun_engine::{Event, Graph, Origin, Packet, Result, Stage, StageId, counter};

use super::queue::{Item, Note};
use super::silence::Silence;
use super::source::LiveSource;
use super::station::Station;
use crate::input::conform_batch;

/// Adds a source on each lane that reads `batches` as one live input, called `name`, with the events of a socket.
///
/// The batches are cast to `schema`, column by column. They are asked for only as the job has room, on a thread with a
/// Tokio runtime of its own. The input falls silent after `idle`, and an error from it fails the job.
pub fn plan_stream(
    graph: &mut Graph,
    name: &str,
    schema: SchemaRef,
    batches: BoxStream<'static, Result<RecordBatch>>,
    idle: Option<Duration>,
) -> Result<StageId> {
    let origin = Origin { name: name.into(), input: 0, offset: 0, line: 1 };
    let station = Station::new(graph.context(), idle, RecordBatch::new_empty(schema.clone()));
    let reader =
        Arc::new(station.start(async move |station| follow(station, batches, &schema, origin).await)?.detached());
    graph.source(Stage::new("source", name), |_| Ok(LiveSource::new(&reader, None)))
}

async fn follow(
    station: &Station,
    mut batches: BoxStream<'static, Result<RecordBatch>>,
    schema: &SchemaRef,
    mut origin: Origin,
) -> Result<()> {
    let mut silence = Silence::new(station.idle, station.now());
    let rows_read = station.context.counter(counter::INPUT_ROWS);
    station.queue.tell_now(Event::Opened, &origin);
    loop {
        let (place, was_held_up) = station.turn(origin.input).await;
        if was_held_up {
            silence.restart(station.now());
        }
        tokio::select! {
            biased;
            () = station.stopped() => return Ok(()),
            next = batches.next() => match next.transpose()? {
                None => break,
                Some(batch) if batch.num_rows() == 0 => {}
                Some(batch) => {
                    let packet = Packet { origin: Some(origin.clone()), ..Packet::new(conform_batch(&batch, schema, &origin.name)?) };
                    origin.line += batch.num_rows() as u64;
                    silence.voice().spoke_at(station.now());
                    place.fill(vec![Item { packet, note: Note::default() }]);
                    rows_read.add(batch.num_rows());
                }
            },
            () = station.tick() => {}
        }
        station.check_silence(&mut silence, &origin);
        tokio::task::yield_now().await;
    }
    station.queue.tell_now(Event::Closed, &origin);
    Ok(())
}
