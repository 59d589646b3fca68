//! The builder of a job, at the level of typed keys and values.

mod aggregator;
mod convert;
mod datum;
mod emitter;
mod mapper;
mod partitioner;
mod reducer;
mod shuffle;
mod timed;
mod windows;

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::RecordBatch;
use millrun_connectors::{LINE, Output};
use millrun_engine::{BoxError, Misfit, Result, Sink};
use millrun_operators::BATCH_ROWS;
use millrun_operators::batch::make_batch;
use millrun_operators::partition::Partition;

pub(crate) use self::aggregator::Typed;
pub use self::aggregator::{Aggregator, Combiner};
pub use self::datum::{Datum, Emit};
use self::datum::{columns_of, to_columns};
use self::emitter::record_schema;
pub use self::emitter::{Emitter, Outcome};
use self::mapper::Closure;
pub use self::mapper::Mapper;
use self::partitioner::ByRecord;
pub use self::partitioner::{Partitioner, key_ranges};
pub use self::reducer::{Reducer, Values};
use self::shuffle::{DerivedKey, Shuffle};
pub use self::windows::WindowSpan;
use crate::plan::Wants;
use crate::{Collected, Job, Pipeline};

impl Pipeline {
    /// Turns each line of a text into any number of records.
    pub fn flat_map<K: Datum, V: Datum, R: Outcome>(
        self,
        function: impl FnMut(&str, &mut Emitter<K, V>) -> R + Clone + Send + 'static,
    ) -> Records<K, V> {
        self.map_with(Closure::<_, (String, K, V)>::new(function))
    }

    /// As [`Pipeline::flat_map`], with a [`Mapper`].
    pub fn map_with<M: Mapper<Input = String>>(self, mapper: M) -> Records<M::Key, M::Value> {
        Records::new(self.then(move |input, wants, planner| {
            let flow = convert::to_records::<(), String>(["", LINE], input, &wants, planner)?;
            let is_lines = flow.whole_lines;
            mapper::plan(&mapper, flow, is_lines, planner)
        }))
    }

    /// Makes a record of each row. `keys` and `values` are SQL lists, with an expression for each item of a tuple.
    pub fn records<K: Datum, V: Datum>(self, keys: impl Into<String>, values: impl Into<String>) -> Records<K, V> {
        let (keys, values) = (keys.into(), values.into());
        Records::new(
            self.then(move |input, wants, planner| {
                convert::to_records::<K, V>([&keys, &values], input, &wants, planner)
            }),
        )
    }
}

/// Keys of type `K` and values of type `V`, on their way through a job.
///
/// The methods from [`Records::combine`] to [`Records::sort_by_key`] describe the next reduce, in any order. If no
/// reducer is given, the records pass through one that changes nothing.
///
/// Stages that don't fit don't compile:
///
/// ```compile_fail
/// millrun::Records::from_iter([("a", 1_i64)]).combine(|a: String, b: String| a + &b);
/// ```
#[must_use]
pub struct Records<K, V> {
    pipeline: Pipeline,
    shuffle: Shuffle,
    types: PhantomData<fn() -> (K, V)>,
}

impl<K: Datum, V: Datum> Records<K, V> {
    fn new(pipeline: Pipeline) -> Self {
        Records { pipeline, shuffle: Shuffle::default(), types: PhantomData }
    }

    /// Starts from records of your own, in order. They are taken on a thread of their own, which may block.
    #[allow(clippy::should_implement_trait)]
    pub fn from_iter<A, B, I>(records: I) -> Self
    where
        A: Emit<Datum = K>,
        B: Emit<Datum = V>,
        I: IntoIterator<Item = (A, B), IntoIter: Send + 'static>,
    {
        let (mut records, schema) = (records.into_iter().fuse(), record_schema::<K, V>());
        let batches = std::iter::from_fn(move || {
            let mut rows = 0;
            let columns = to_columns(records.by_ref().take(BATCH_ROWS).inspect(|_| rows += 1));
            (rows > 0).then(|| make_batch(schema.clone(), columns, rows).map_err(BoxError::from))
        });
        Records::of_batches(Pipeline::from_batches(record_schema::<K, V>(), batches))
    }

    fn of_batches(pipeline: Pipeline) -> Self {
        Records::new(
            pipeline.then(|input, wants, planner| Ok(crate::plan::Flow { plain: true, ..input(wants, planner)? })),
        )
    }

    /// Turns each record into any number of others.
    pub fn flat_map<K2: Datum, V2: Datum, R: Outcome>(
        self,
        mut function: impl FnMut(K::Ref<'_>, V::Ref<'_>, &mut Emitter<K2, V2>) -> R + Clone + Send + 'static,
    ) -> Records<K2, V2> {
        let by_pair =
            move |(key, value): <(K, V) as Datum>::Ref<'_>, out: &mut Emitter<K2, V2>| function(key, value, out);
        self.map_with(Closure::<_, ((K, V), K2, V2)>::new(by_pair))
    }

    /// As [`Records::flat_map`], with a [`Mapper`].
    pub fn map_with<M: Mapper<Input = (K, V)>>(self, mapper: M) -> Records<M::Key, M::Value> {
        Records::new(self.settle().then(move |input, wants, planner| {
            let flow = input(convert::wants_of_records(&wants), planner)?;
            mapper::plan(&mapper, flow, false, planner)
        }))
    }

    /// These records and `other`, as for a join. A reducer gets a key's values from these before those from `other`.
    pub fn union(self, other: Records<K, V>) -> Self {
        let mut other = other.settle();
        Records::new(
            self.settle().then(move |input, wants, planner| convert::union([input, &mut other.plan], &wants, planner)),
        )
    }

    /// Folds each key's values to one, first in the lane that made them. `function` must be associative and
    /// commutative.
    pub fn combine(self, function: impl FnMut(V, V) -> V + Clone + Send + Sync + 'static) -> Self {
        self.combine_with(Closure::<_, V>::new(function))
    }

    /// As [`Records::combine`], with a [`Combiner`], which may fail.
    pub fn combine_with(mut self, combiner: impl Combiner<V>) -> Self {
        self.shuffle.combiner = Some(Box::new(move |planner| {
            let mut combiner = combiner.clone();
            combiner.setup()?;
            let function = Typed::new(Closure::<_, (V,)>::new(combiner.clone()));
            planner.cleanups.push(move || Ok(combiner.cleanup()?));
            Ok(Arc::new(function))
        }));
        self
    }

    /// Makes this many parts, by the hash of the key. There is one by default. Parts are reduced in parallel.
    pub fn reducers(mut self, parts: usize) -> Self {
        self.shuffle.parts = Some(parts);
        self
    }

    /// Assigns keys to parts with [`FirstLetter`](crate::FirstLetter), [`key_ranges`], or a [`Partition`] of your own.
    pub fn partition(mut self, partition: impl Partition + 'static) -> Self {
        let partition: Arc<dyn Partition> = Arc::new(partition);
        self.shuffle.partition = Some(Box::new(move |_| Ok(partition.clone())));
        self.shuffle.partition_sees_values = false;
        self
    }

    /// Makes `parts` parts, and assigns each record to the one that `function` gives, before any combining.
    pub fn partition_by(
        self,
        parts: usize,
        function: impl Fn(K::Ref<'_>, V::Ref<'_>) -> usize + Clone + Send + Sync + 'static,
    ) -> Self {
        self.partition_with(parts, Closure::<_, (K, V)>::new(function))
    }

    /// As [`Records::partition_by`], with a [`Partitioner`], which may fail.
    pub fn partition_with(mut self, parts: usize, partitioner: impl Partitioner<K, V>) -> Self {
        self.shuffle.partition = Some(Box::new(move |planner| {
            let mut partitioner = partitioner.clone();
            partitioner.setup()?;
            let partition = ByRecord(Closure::new(partitioner.clone()), parts);
            planner.cleanups.push(move || Ok(partitioner.cleanup()?));
            Ok(Arc::new(partition))
        }));
        self.shuffle.partition_sees_values = true;
        self
    }

    /// Gives all keys for which `function` is equal to one call of the reducer, in key order: a secondary sort. Groups
    /// come in the order of what `function` gives, and parts go by it.
    pub fn group_by_key<G: Datum>(mut self, function: impl Fn(K::Ref<'_>) -> G + Send + Sync + 'static) -> Self {
        self.shuffle.group_key = Some(derive::<K, G>(function));
        self
    }

    /// Orders keys by what `function` gives: within each group, if there is a [`Records::group_by_key`].
    /// [`Reverse`](std::cmp::Reverse) turns an order around.
    pub fn sort_by_key<S: Datum>(mut self, function: impl Fn(K::Ref<'_>) -> S + Send + Sync + 'static) -> Self {
        self.shuffle.sort_key = Some(derive::<K, S>(function));
        self
    }

    /// Calls `function` once for each key, in key order within each part, with an iterator over its values.
    pub fn reduce<K2: Datum, V2: Datum, R: Outcome>(
        self,
        function: impl FnMut(K::Ref<'_>, Values<K, V>, &mut Emitter<K2, V2>) -> R + Clone + Send + 'static,
    ) -> Records<K2, V2> {
        self.reduce_with(Closure::<_, (K2, V2)>::new(function))
    }

    /// As [`Records::reduce`], with a [`Reducer`].
    pub fn reduce_with<R: Reducer<K, V>>(self, reducer: R) -> Records<R::Key, R::Value> {
        let mut shuffle = self.shuffle;
        Records::new(self.pipeline.then(move |input, _, planner| shuffle.plan(&reducer, input, planner)))
    }

    /// The records as a table, with these names for the columns of the key and then of the value.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Pipeline {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        self.settle().then(move |input, wants, planner| {
            let flow = input(convert::wants_of_records(&wants), planner)?;
            windows::show_window(convert::rename(flow, &names, planner)?, planner)
        })
    }

    /// The job that writes the records to `output`: by default as lines, with tabs between the fields.
    pub fn write(self, output: Output) -> Job {
        self.shown().write(output)
    }

    /// The job that gives the records, as batches, to a sink of your own.
    pub fn sink(self, sink: impl Sink + 'static) -> Job {
        self.shown().sink(sink)
    }

    /// The job that gathers the records in memory, part after part.
    pub fn to_vec(self) -> Job<Collected<(K, V)>> {
        Job::collecting(self.settle(), Wants::everything(Misfit::Restart), owned::<(K, V)>)
    }

    /// Runs with the default settings, and gives the records.
    pub fn collect(self) -> Result<Vec<(K, V)>> {
        Ok(self.to_vec().run()?.rows)
    }

    /// The pipeline, after any reduce that was described and given no reducer.
    fn settle(mut self) -> Pipeline {
        self.shuffle.is_identity = true;
        if self.shuffle.is_empty() { self.pipeline } else { self.reduce_with(Identity).pipeline }
    }
}

fn owned<T: Datum>(batch: &RecordBatch) -> Result<Vec<T>> {
    let records = T::reader(&mut batch.columns().iter())?;
    Ok((0..batch.num_rows()).map(|row| T::own(T::read(&records, row))).collect())
}

fn derive<K: Datum, D: Datum>(function: impl Fn(K::Ref<'_>) -> D + Send + Sync + 'static) -> DerivedKey {
    let compute = move |batch: &RecordBatch| {
        let keys = K::reader(&mut batch.columns().iter())?;
        Ok(to_columns((0..batch.num_rows()).map(|row| function(K::read(&keys, row)))))
    };
    DerivedKey { columns: columns_of::<D>(), compute: Arc::new(compute) }
}

#[derive(Clone)]
struct Identity;

impl<K: Datum, V: Datum> Reducer<K, V> for Identity {
    type Key = K;
    type Value = V;

    fn reduce(&mut self, _: K::Ref<'_>, mut values: Values<K, V>, out: &mut Emitter<K, V>) -> Result<(), BoxError> {
        while let Some(record) = values.next_record() {
            out.emit_record(record);
        }
        Ok(())
    }
}
