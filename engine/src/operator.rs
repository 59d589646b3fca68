//! The three things that an actor can host.

use crate::{Outbox, Packet, Result, Saved, Snapshot};

/// How far a call to [`Operator::resume`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// There is more to give: call again once the output has been taken.
    More,
    /// Nothing can be done until [`Outbox::waker`] is woken.
    Wait,
    /// All that the input so far allows has been given.
    Done,
}

/// A state machine between a source and a sink.
///
/// After each input, the host calls [`resume`](Operator::resume) until it is done, and only while the links have room.
/// So an operator with much to say, such as a merge, gives it a batch at a time.
pub trait Operator: Send {
    /// Takes one packet.
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()>;

    /// Gives the next piece of pending output. It is also called once before any input.
    fn resume(&mut self, _out: &mut Outbox) -> Result<Step> {
        Ok(Step::Done)
    }

    /// No further packet has this sequence number. An operator that numbers its output anew does not pass this on.
    fn passed(&mut self, sequence: u64, out: &mut Outbox) -> Result<()> {
        out.pass(sequence);
        Ok(())
    }

    /// Every input has reached `time`. The host passes the watermark on after the operator's output.
    fn watermark(&mut self, _time: i64, _out: &mut Outbox) -> Result<()> {
        Ok(())
    }

    /// Every input has reached barrier `id`. The host passes it on after the operator's output.
    fn barrier(&mut self, _id: u64, _out: &mut Outbox) -> Result<()> {
        Ok(())
    }

    /// Puts all that it holds in a checkpoint. It is called after each barrier, once the pending output is given.
    fn save(&mut self, _snapshot: &mut Snapshot) -> Result<()> {
        Ok(())
    }

    /// Takes back its share of what all lanes saved. In a job with checkpoints, it is the first call.
    fn restore(&mut self, _saved: &Saved) -> Result<()> {
        Ok(())
    }

    /// Every input has ended. It is not called if the job stops at a checkpoint, to go on later.
    fn end(&mut self, _out: &mut Outbox) -> Result<()> {
        Ok(())
    }
}

/// The start of a job. It is polled only while its links have room.
pub trait Source: Send {
    /// Sends the next packets to `out`. [`Step::Done`] ends the source.
    ///
    /// The lanes of one stage number their packets together, from 0 and without gaps, and call [`Outbox::pass`] after
    /// the last packet of each number.
    fn poll(&mut self, out: &mut Outbox) -> Result<Step>;
}

/// The end of a job. A sink that is dropped before [`commit`](Sink::commit) must leave no output.
pub trait Sink: Send {
    /// Takes one packet.
    fn write(&mut self, packet: Packet) -> Result<()>;

    /// A stream's results so far are complete, and should be shown.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// A checkpoint is being taken, of just the rows written so far. It follows a [`flush`](Sink::flush), or, for the
    /// rows of the job's end, [`prepare`](Sink::prepare).
    ///
    /// Those rows will not come again, and later ones may. A sink that has delivered them for good when it returns gets
    /// each row at least once. For exactly once, it keeps them pending, names them in `snapshot`, and publishes them
    /// in [`Snapshot::after_commit`] and again in [`restore`](Sink::restore).
    fn save(&mut self, _snapshot: &mut Snapshot) -> Result<()> {
        Ok(())
    }

    /// Takes back what it last saved. In a job with checkpoints it is the first call, even if nothing was saved yet.
    fn restore(&mut self, _saved: &Saved) -> Result<()> {
        Ok(())
    }

    /// The input has ended: do all that can fail.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    /// Every actor has succeeded: make the output visible.
    fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct SourceOperator(pub Box<dyn Source>);

impl Operator for SourceOperator {
    fn push(&mut self, _: Packet, _: &mut Outbox) -> Result<()> {
        unreachable!("a source has no input")
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        self.0.poll(out)
    }
}

pub(crate) struct SinkOperator(pub Option<Box<dyn Sink>>);

impl Operator for SinkOperator {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |sink| sink.write(packet))
    }

    fn watermark(&mut self, _: i64, _: &mut Outbox) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |sink| sink.flush())
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |sink| sink.flush().and_then(|()| sink.save(snapshot)))
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |sink| sink.restore(saved))
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        if let Some(mut sink) = self.0.take() {
            sink.prepare()?;
            out.prepared = Some(sink);
        }
        Ok(())
    }
}
