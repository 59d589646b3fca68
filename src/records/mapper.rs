//! Mappers of single records.

use std::cell::Cell;
use std::marker::PhantomData;

use arrow::array::RecordBatch;
use millrun_engine::{BoxError, Context, Operator, Outbox, Packet, Result, Stage, Step, counter};

use super::datum::Datum;
use super::emitter::{Emitter, Outcome, record_schema};
use crate::plan::{Flow, Planner};
use crate::time::carried;

/// Turns each record into any number of others. Every lane gets a clone, for which it calls `setup`, then `map`, then
/// `cleanup`. It runs on a lane's thread, which other actors share, so it should not wait for anything.
pub trait Mapper: Clone + Send + 'static {
    /// What it reads: `String` for lines, or `(K, V)` for [`Records<K, V>`](crate::Records).
    type Input: Datum;
    /// The type of the keys that it emits.
    type Key: Datum;
    /// The type of the values that it emits.
    type Value: Datum;

    /// Runs before the first record.
    fn setup(&mut self, _out: &mut Emitter<Self::Key, Self::Value>) -> Result<(), BoxError> {
        Ok(())
    }

    /// Maps one record.
    fn map(
        &mut self,
        record: <Self::Input as Datum>::Ref<'_>,
        out: &mut Emitter<Self::Key, Self::Value>,
    ) -> Result<(), BoxError>;

    /// Runs after the last record that this clone gets. It should emit all that is held back.
    ///
    /// A checkpoint can't save a mapper's fields. So at each one, a mapper that defines this is cleaned up, and a new
    /// clone takes its place.
    fn cleanup(&mut self, out: &mut Emitter<Self::Key, Self::Value>) -> Result<(), BoxError> {
        out.lacks_cleanup = true;
        Ok(())
    }
}

/// A closure in place of a trait's method, and the types that go with it.
pub(super) struct Closure<F, T>(pub F, PhantomData<fn() -> T>);

impl<F, T> Closure<F, T> {
    pub fn new(function: F) -> Self {
        Closure(function, PhantomData)
    }
}

impl<F: Clone, T> Clone for Closure<F, T> {
    fn clone(&self) -> Self {
        Closure::new(self.0.clone())
    }
}

impl<I: Datum, K: Datum, V: Datum, R: Outcome, F> Mapper for Closure<F, (I, K, V)>
where
    F: FnMut(I::Ref<'_>, &mut Emitter<K, V>) -> R + Clone + Send + 'static,
{
    type Input = I;
    type Key = K;
    type Value = V;

    #[inline]
    fn map(&mut self, record: I::Ref<'_>, out: &mut Emitter<K, V>) -> Result<(), BoxError> {
        self.0(record, out).into_result()
    }
}

/// `is_lines` says that the batches are lines just as they were read, so that their offsets can be found.
pub(super) fn plan<M: Mapper>(mapper: &M, flow: Flow, is_lines: bool, planner: &mut Planner) -> Result<Flow> {
    let (schema, context) = (carried::after(&record_schema::<M::Key, M::Value>(), &flow.schema), planner.context());
    let (empty, carried) = (RecordBatch::new_empty(flow.schema.clone()), carried::columns(&flow.schema));
    planner.then(Flow { schema, plain: true, row_groups: false, ..flow }, Stage::new("map", "records"), |_| {
        Ok(MapRecords {
            mapper: mapper.clone(),
            unused: mapper.clone(),
            context: context.clone(),
            empty: empty.clone(),
            carried: carried.clone(),
            is_lines,
            is_set_up: false,
            input: None,
        })
    })
}

struct MapRecords<M> {
    mapper: M,
    /// What takes its place after a checkpoint.
    unused: M,
    context: Context,
    /// No rows of the input, and which of its columns are carried.
    empty: RecordBatch,
    carried: Vec<usize>,
    is_lines: bool,
    is_set_up: bool,
    /// The packet that is being mapped, and its next row.
    input: Option<(Packet, usize)>,
}

impl<M: Mapper> MapRecords<M> {
    /// Calls `work` with an emitter whose batches take the position of `packet`, and that says when it has sent one.
    fn with_emitter(
        &mut self,
        packet: &Packet,
        out: &mut Outbox,
        work: impl FnOnce(&mut M, &mut Emitter<M::Key, M::Value>, &Cell<bool>) -> Result<()>,
    ) -> Result<()> {
        let (has_sent, output_rows) = (Cell::new(false), self.context.counter(counter::MAP_OUTPUT));
        let mut send = |batch: RecordBatch| {
            has_sent.set(true);
            output_rows.add(batch.num_rows());
            out.send(packet.with(batch));
            out.check_running()
        };
        let mut emitter = Emitter::new(&self.context, &mut send);
        if !std::mem::replace(&mut self.is_set_up, true) {
            emitter.carry(self.empty.project(&self.carried)?, 0);
            self.mapper.setup(&mut emitter)?;
            if !self.carried.is_empty() {
                emitter.flush()?;
            }
        }
        emitter.carry(packet.batch.project(&self.carried)?, 0);
        (emitter.input, emitter.input_is_lines) = (Some(packet), self.is_lines && packet.origin.is_some());
        work(&mut self.mapper, &mut emitter, &has_sent)?;
        emitter.flush()
    }

    /// Calls the mapper's `cleanup`, and says whether it has one of its own.
    fn clean_up(&mut self, out: &mut Outbox) -> Result<bool> {
        let (last, mut is_own) = (Packet { sequence: Packet::LAST, ..Packet::new(self.empty.clone()) }, false);
        self.with_emitter(&last, out, |mapper, emitter, _| {
            mapper.cleanup(emitter)?;
            is_own = !emitter.lacks_cleanup;
            Ok(())
        })?;
        Ok(is_own)
    }
}

impl<M: Mapper> Operator for MapRecords<M> {
    fn push(&mut self, packet: Packet, _: &mut Outbox) -> Result<()> {
        self.context.counter(counter::MAP_INPUT).add(packet.batch.num_rows());
        self.input = Some((packet, 0));
        Ok(())
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let Some((packet, mut row)) = self.input.take() else { return Ok(Step::Done) };
        let (records, rows) = (M::Input::reader(&mut packet.batch.columns().iter())?, packet.batch.num_rows());
        self.with_emitter(&packet, out, |mapper, emitter, has_sent| {
            while row < rows && !has_sent.get() {
                emitter.move_to(row);
                mapper.map(M::Input::read(&records, row), emitter)?;
                row += 1;
            }
            Ok(())
        })?;
        self.input = (row < rows).then_some((packet, row));
        Ok(Step::More)
    }

    fn barrier(&mut self, _: u64, out: &mut Outbox) -> Result<()> {
        if self.is_set_up && self.clean_up(out)? {
            (self.mapper, self.is_set_up) = (self.unused.clone(), false);
        }
        Ok(())
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        self.clean_up(out).map(drop)
    }
}
