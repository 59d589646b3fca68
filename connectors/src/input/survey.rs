//! A job of its own that looks at every row of the tables in text, so that their types are certain.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use millrun_engine::{Graph, Operator, Outbox, Packet, Result, Route, Sink, Stage, counter};
use parking_lot::Mutex;

use super::decode::origin_of;
use super::plan::{Content, Reads};
use crate::records::Evidence;

#[derive(Default)]
struct Findings {
    /// The evidence of chunks that have not had their turn, by input and offset.
    waiting: HashMap<(usize, u64), Evidence>,
    merged: Evidence,
}

/// The evidence of all the rows. With [`Demand::ordered`](millrun_engine::Demand::ordered), the columns are in the
/// order in which the input first shows them.
pub(super) fn survey(reads: Reads) -> Result<Evidence> {
    let (reads, findings) = (Arc::new(reads), Arc::new(Mutex::new(Findings::default())));
    let mut graph = Graph::new(&reads.context);
    let source = reads.add_source(&mut graph, |_, _| Ok(None))?;
    let stage = Stage::new("survey", "types").after(source, Route::Lane);
    let observers = graph.operator(stage, |_| Ok(Observe { reads: reads.clone(), findings: findings.clone() }))?;
    let route = if reads.demand.ordered { Route::Ordered } else { Route::Gather };
    graph.sink(Stage::new("sink", "types").after(observers, route), Box::new(Merge(findings.clone())));

    // Progress shows the survey, and then starts again for the job itself.
    let bytes = reads.context.counter(counter::INPUT_BYTES);
    bytes.set(0);
    millrun_engine::run(graph)?;
    bytes.set(0);
    Ok(std::mem::take(&mut findings.lock().merged))
}

struct Observe {
    reads: Arc<Reads>,
    findings: Arc<Mutex<Findings>>,
}

impl Operator for Observe {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let origin = origin_of(&packet)?;
        if let (_, Content::Records(layout)) = self.reads.input(origin.input) {
            let mut evidence = Evidence::default();
            layout.observe(&packet.bytes()?, &self.reads.demand, &mut evidence)?;
            self.findings.lock().waiting.insert((origin.input, origin.offset), evidence);
            out.send(packet.with(RecordBatch::new_empty(Arc::new(Schema::empty()))));
        }
        Ok(())
    }
}

struct Merge(Arc<Mutex<Findings>>);

impl Sink for Merge {
    fn write(&mut self, packet: Packet) -> Result<()> {
        let (origin, findings) = (origin_of(&packet)?, &mut *self.0.lock());
        if let Some(evidence) = findings.waiting.remove(&(origin.input, origin.offset)) {
            findings.merged.merge(&evidence);
        }
        Ok(())
    }
}
