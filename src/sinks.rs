//! The sinks of a job whose rows stay in the program.

use std::sync::Arc;

use millrun_engine::{Counter, Error, Packet, Result, Saved, Sink, Snapshot, Stage, counter};
use parking_lot::Mutex;

use crate::plan::{Flow, Planner};

/// Ends `flow` in `sink`, whose rows are counted.
pub(crate) fn add_sink(flow: &Flow, name: &str, sink: impl Sink + 'static, planner: &mut Planner) {
    let sink = Counted(Box::new(sink), planner.context().counter(counter::OUTPUT_ROWS));
    planner.graph.sink(Stage::new("sink", name).after(flow.stage, flow.gather()), Box::new(sink));
}

/// A sink that only calls a function.
pub(crate) struct WriteFn<F>(pub F);

impl<F: FnMut(Packet) -> Result<()> + Send> Sink for WriteFn<F> {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.0(packet)
    }
}

struct Counted(Box<dyn Sink>, Counter);

impl Sink for Counted {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.1.add(packet.batch.num_rows());
        if packet.batch.num_rows() > 0 { self.0.write(packet) } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.0.flush()
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.0.save(snapshot)
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.0.restore(saved)
    }

    fn prepare(&mut self) -> Result<()> {
        self.0.prepare()
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.0.commit()
    }
}

/// Takes the user's sink at its first use, so that a job that starts again before any output still has it.
pub(crate) struct UserSink {
    unused: Arc<Mutex<Option<Box<dyn Sink>>>>,
    sink: Option<Box<dyn Sink>>,
}

impl UserSink {
    pub fn new(unused: &Arc<Mutex<Option<Box<dyn Sink>>>>) -> UserSink {
        UserSink { unused: unused.clone(), sink: None }
    }

    fn get(&mut self) -> Result<&mut Box<dyn Sink>> {
        self.sink = self.sink.take().or_else(|| self.unused.lock().take());
        self.sink.as_mut().ok_or_else(|| Error::Data("a column's type changed after rows had gone to the sink".into()))
    }
}

impl Sink for UserSink {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.get()?.write(packet)
    }

    fn flush(&mut self) -> Result<()> {
        self.get()?.flush()
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.get()?.save(snapshot)
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.get()?.restore(saved)
    }

    fn prepare(&mut self) -> Result<()> {
        self.get()?.prepare()
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.sink.map_or(Ok(()), |sink| sink.commit())
    }
}
