//! Reducers that walk each key's values.

use std::rc::Rc;

use arrow::array::RecordBatch;
use millrun_engine::{BoxError, Context, Counter, Error, Result, counter};
use millrun_operators::sort::{Cursor, KeyChanges, PartReducer};

use super::datum::Datum;
use super::emitter::{Emitter, Outcome};
use super::mapper::Closure;
use super::windows::WindowSpan;

/// Gets each key once, in key order, with its values. Every part gets a clone, for which it calls `setup`, then
/// `reduce`, then `cleanup`. With windows, each window of a part gets a clone, and on a stream, each firing. It has a
/// thread of its own, and may block.
pub trait Reducer<K: Datum, V: Datum>: Clone + Send + 'static {
    /// The type of the keys that it emits.
    type Key: Datum;
    /// The type of the values that it emits.
    type Value: Datum;

    /// Runs before a part's first key.
    fn setup(&mut self, _out: &mut Emitter<Self::Key, Self::Value>) -> Result<(), BoxError> {
        Ok(())
    }

    /// Reduces one key. It need not read all the values.
    fn reduce(
        &mut self,
        key: K::Ref<'_>,
        values: Values<K, V>,
        out: &mut Emitter<Self::Key, Self::Value>,
    ) -> Result<(), BoxError>;

    /// Runs after a part's last key.
    fn cleanup(&mut self, _out: &mut Emitter<Self::Key, Self::Value>) -> Result<(), BoxError> {
        Ok(())
    }
}

impl<K: Datum, V: Datum, K2: Datum, V2: Datum, R: Outcome, F> Reducer<K, V> for Closure<F, (K2, V2)>
where
    F: FnMut(K::Ref<'_>, Values<K, V>, &mut Emitter<K2, V2>) -> R + Clone + Send + 'static,
{
    type Key = K2;
    type Value = V2;

    fn reduce(&mut self, key: K::Ref<'_>, values: Values<K, V>, out: &mut Emitter<K2, V2>) -> Result<(), BoxError> {
        self.0(key, values, out).into_result()
    }
}

/// The values of one key, read as they are needed, so they may be more than fit in memory.
///
/// They come in the order of [`Records::sort_by_key`](crate::Records::sort_by_key), and then of the input.
pub struct Values<'a, K: Datum, V: Datum>(&'a mut Walk<K, V>);

impl<K: Datum, V: Datum> Values<'_, K, V> {
    /// The next value, borrowed, and its own key, which within a group of
    /// [`Records::group_by_key`](crate::Records::group_by_key) may differ from the first.
    #[inline]
    pub fn next_record(&mut self) -> Option<(K::Ref<'_>, V::Ref<'_>)> {
        let walk = &mut *self.0;
        if walk.row == walk.group_end && !walk.continue_group() {
            return None;
        }
        walk.row += 1;
        Some(<(K, V)>::read(walk.records.as_ref()?, walk.row - 1))
    }
}

impl<K: Datum, V: Datum> Iterator for Values<'_, K, V> {
    type Item = V;

    #[inline]
    fn next(&mut self) -> Option<V> {
        self.next_record().map(|(_, value)| V::own(value))
    }
}

struct Walk<K: Datum, V: Datum> {
    cursor: Cursor,
    changes: KeyChanges,
    context: Context,
    records: Option<Rc<<(K, V) as Datum>::Reader>>,
    /// The batch that those are read from.
    batch: Option<RecordBatch>,
    groups: Counter,
    rows: usize,
    /// The rows of this batch at which groups start that have not been begun.
    starts: std::vec::IntoIter<usize>,
    row: usize,
    group_end: usize,
    batches: usize,
    /// An iterator can't fail, so a failure ends the values and waits here.
    failure: Option<Error>,
}

impl<K: Datum, V: Datum> Walk<K, V> {
    fn load(&mut self) -> Result<bool> {
        self.context.check_cancelled()?;
        let Some(batch) = self.cursor.next_batch()? else { return Ok(false) };
        let starts = self.changes.starts(&batch)?;
        self.groups.add(starts.len());
        self.records = Some(Rc::new(<(K, V)>::reader(&mut batch.columns().iter())?));
        (self.rows, self.row, self.starts) = (batch.num_rows(), 0, starts.into_iter());
        self.group_end = self.starts.next().unwrap_or(self.rows);
        self.batches += 1;
        self.batch = Some(batch);
        Ok(true)
    }

    /// At the end of a batch, moves to the next, and says whether the group goes on there.
    #[cold]
    fn continue_group(&mut self) -> bool {
        if self.group_end < self.rows || self.failure.is_some() {
            return false;
        }
        self.load().map_err(|error| self.failure = Some(error)).unwrap_or(false) && self.group_end > 0
    }

    /// Skips what is left of the group, and begins the next, if there is one.
    fn next_group(&mut self) -> Result<bool> {
        while self.continue_group() {}
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        self.row = self.group_end;
        self.group_end = self.starts.next().unwrap_or(self.rows);
        Ok(self.row < self.rows)
    }
}

/// Runs a clone of a user's reducer over each part.
pub(crate) struct ReduceRecords<R, K, V> {
    reducer: Closure<R, (K, V)>,
    group_columns: Vec<usize>,
    carried: Vec<usize>,
    groups: Counter,
    context: Context,
}

impl<R, K, V> ReduceRecords<R, K, V> {
    /// The sorted rows are keys, values and then anything; a group is a run of rows with equal `group_columns`.
    pub fn new(reducer: R, group_columns: Vec<usize>, context: &Context) -> Self {
        let groups = context.counter(counter::REDUCE_GROUPS);
        ReduceRecords {
            reducer: Closure::new(reducer),
            group_columns,
            carried: Vec::new(),
            groups,
            context: context.clone(),
        }
    }

    /// For the rows that windows or running totals have fired, and counted. Results get their `carried` columns.
    pub fn of_fired(self, carried: Vec<usize>) -> Self {
        ReduceRecords { carried, groups: Counter::default(), ..self }
    }
}

impl<R: Reducer<K, V>, K: Datum, V: Datum> PartReducer for ReduceRecords<R, K, V> {
    fn reduce(&mut self, part: usize, cursor: Cursor, send: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut walk = Walk::<K, V> {
            cursor,
            changes: KeyChanges::new(self.group_columns.clone()),
            context: self.context.clone(),
            records: None,
            batch: None,
            groups: self.groups.clone(),
            rows: 0,
            starts: Vec::new().into_iter(),
            row: 0,
            group_end: 0,
            batches: 0,
            failure: None,
        };
        let mut out = Emitter::new(&self.context, send);
        out.part = part;
        let start = |out: &mut Emitter<_, _>| {
            let mut reducer = self.reducer.0.clone();
            reducer.setup(out).map(|()| reducer)
        };
        let mut reducer = if self.carried.is_empty() { Some(start(&mut out)?) } else { None };
        let (mut batches, mut carried) = (0, None);
        while walk.next_group()? {
            let (Some(records), Some(batch)) = (walk.records.clone(), &walk.batch) else { break };
            let is_new_batch = std::mem::replace(&mut batches, walk.batches) != walk.batches;
            if is_new_batch && !self.carried.is_empty() {
                carried = Some(batch.project(&self.carried)?);
            }
            if carried.as_ref().is_some_and(|carried| WindowSpan::of(carried, walk.row) != out.window()) {
                reducer.take().map_or(Ok(()), |mut reducer| reducer.cleanup(&mut out))?;
            }
            // Sending is also how this thread learns that the job has failed elsewhere.
            if is_new_batch {
                if batches > 1 {
                    out.flush()?;
                }
                carried.iter().for_each(|carried| out.carry(carried.clone(), walk.row));
            }
            out.move_to(walk.row);
            let reducer = match &mut reducer {
                Some(reducer) => reducer,
                none => none.insert(start(&mut out)?),
            };
            reducer.reduce(K::read(&records.0, walk.row), Values(&mut walk), &mut out)?;
        }
        let Some(mut reducer) = reducer else { return Ok(()) };
        reducer.cleanup(&mut out)?;
        out.flush()
    }
}
