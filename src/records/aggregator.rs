//! Aggregate functions and combiners that work on single records.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, StructArray};
use arrow::buffer::NullBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field};
use millrun_engine::{BoxError, Error, Result, Usage};
use millrun_operators::aggregate::{Accumulator, Aggregate};
use millrun_operators::cpu::prefetch;

use super::datum::{Datum, columns_of, to_columns};
use super::mapper::Closure;

/// A group's state is fetched this many rows before it is needed.
const ROWS_AHEAD: usize = 64;

/// An aggregate function of your own. The combiner, the reducer and spills all use these three methods.
pub trait Aggregator: Clone + Send + Sync + 'static {
    /// Its argument, or a tuple of them. A row in which one is null is skipped.
    type Input: Datum;
    /// What it keeps for a group. The default is the state of an empty group.
    type State: Datum;
    /// Its result. A tuple becomes a struct.
    type Output: Datum;

    /// Adds a row.
    fn update(&mut self, state: &mut Self::State, input: <Self::Input as Datum>::Ref<'_>) -> Result<(), BoxError>;

    /// Adds the state of other rows of the same group.
    fn merge(&mut self, state: &mut Self::State, other: <Self::State as Datum>::Ref<'_>) -> Result<(), BoxError>;

    /// The result.
    fn finish(&mut self, state: &Self::State) -> Result<Self::Output, BoxError>;
}

/// Makes one value of two values of a key. It must be associative and commutative, since they come in any order.
///
/// `setup` runs once before the job's actors start, which use clones, and `cleanup` once after they have ended.
pub trait Combiner<V: Datum>: Clone + Send + Sync + 'static {
    /// Runs before the first value.
    fn setup(&mut self) -> Result<(), BoxError> {
        Ok(())
    }

    /// Combines two values.
    fn combine(&mut self, a: V, b: V) -> Result<V, BoxError>;

    /// Runs after the last value.
    fn cleanup(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl<V: Datum, F: FnMut(V, V) -> V + Clone + Send + Sync + 'static> Combiner<V> for Closure<F, V> {
    #[inline]
    fn combine(&mut self, a: V, b: V) -> Result<V, BoxError> {
        Ok(self.0(a, b))
    }
}

/// A combiner as an aggregate, whose state is whether there is a value yet, and that value.
impl<V: Datum, C: Combiner<V>> Aggregator for Closure<C, (V,)> {
    type Input = V;
    type State = (bool, V);
    type Output = V;

    #[inline]
    fn update(&mut self, (has_value, held): &mut (bool, V), value: V::Ref<'_>) -> Result<(), BoxError> {
        let value = V::own(value);
        *held = if std::mem::replace(has_value, true) { self.0.combine(std::mem::take(held), value)? } else { value };
        Ok(())
    }

    #[inline]
    fn merge(&mut self, state: &mut (bool, V), (has_value, value): (bool, V::Ref<'_>)) -> Result<(), BoxError> {
        if has_value { self.update(state, value) } else { Ok(()) }
    }

    fn finish(&mut self, state: &(bool, V)) -> Result<V, BoxError> {
        Ok(state.1.clone())
    }
}

/// An [`Aggregator`], with the state of its groups.
pub(crate) struct Typed<A: Aggregator> {
    aggregator: A,
    states: Vec<A::State>,
    heap_bytes: usize,
}

impl<A: Aggregator> Typed<A> {
    pub fn new(aggregator: A) -> Self {
        Typed { aggregator, states: Vec::new(), heap_bytes: 0 }
    }

    /// Applies `add` to each row of `columns` that has no null, and to the state of its group.
    fn add<T: Datum>(
        &mut self,
        (groups, group_count): (&[u32], usize),
        columns: &[ArrayRef],
        add: impl Fn(&mut A, &mut A::State, T::Ref<'_>) -> Result<(), BoxError>,
    ) -> Result<()> {
        self.states.resize_with(group_count.max(self.states.len()), Default::default);
        let columns = cast_to::<T>(columns)?;
        let nulls = columns.iter().fold(None, |nulls, column| NullBuffer::union(nulls.as_ref(), column.nulls()));
        let reader = T::reader(&mut columns.iter())?;
        let heap_bytes = |state: &A::State| A::State::heap_bytes(super::Emit::as_datum(state));
        for (row, &group) in groups.iter().enumerate() {
            prefetch(
                self.states.as_ptr().wrapping_add(groups.get(row + ROWS_AHEAD).map_or(0, |&later| later as usize)),
            );
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                let state = &mut self.states[group as usize];
                self.heap_bytes -= heap_bytes(state).min(self.heap_bytes);
                add(&mut self.aggregator, state, T::read(&reader, row))?;
                self.heap_bytes += heap_bytes(state);
            }
        }
        Ok(())
    }

    fn cover(&mut self, groups: &[u32]) {
        let count = groups.iter().max().map_or(0, |&last| last as usize + 1);
        self.states.resize_with(count.max(self.states.len()), Default::default);
    }
}

/// `columns` as the types of `T`. A value that would not survive the cast is an error.
pub(super) fn cast_to<T: Datum>(columns: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    let convert = |(column, (data_type, _)): (&ArrayRef, (DataType, bool))| {
        if *column.data_type() == data_type {
            return Ok(column.clone());
        }
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let converted = cast_with_options(column, &data_type, &strict)?;
        let may_truncate = data_type.is_integer() && column.data_type().is_numeric();
        if may_truncate && cast_with_options(&converted, column.data_type(), &strict)? != column.clone() {
            return Err(Error::Data(format!("a column of fractions can't be read as {data_type}; round it first")));
        }
        Ok(converted)
    };
    columns.iter().zip(columns_of::<T>()).map(convert).collect()
}

impl<A: Aggregator> Aggregate for Typed<A> {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        match columns_of::<A::Input>().len() {
            expected if expected == arguments.len() => Ok(Box::new(Typed::new(self.aggregator.clone()))),
            expected => Err(Error::Usage(format!("it takes {expected} arguments"))),
        }
    }

    fn usage(&self, index: usize) -> Usage {
        columns_of::<A::Input>().get(index).map_or(Usage::Any, |(data_type, _)| usage_of(data_type))
    }
}

/// How to decode a column of text that will be cast to `data_type`.
pub(super) fn usage_of(data_type: &DataType) -> Usage {
    match data_type {
        DataType::Boolean => Usage::Any,
        number if number.is_numeric() => Usage::Number,
        _ => Usage::Text,
    }
}

impl<A: Aggregator> Accumulator for Typed<A> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        self.add::<A::Input>((groups, group_count), arguments, |aggregator, state, input| {
            aggregator.update(state, input)
        })
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        self.add::<A::State>((groups, group_count), state, |aggregator, state, other| aggregator.merge(state, other))
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        self.cover(groups);
        Ok(to_columns(groups.iter().map(|&group| &self.states[group as usize])))
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        self.cover(groups);
        let results = groups.iter().map(|&group| self.aggregator.finish(&self.states[group as usize]));
        let mut columns = to_columns(results.collect::<Result<Vec<_>, _>>()?);
        if columns.len() == 1 {
            return Ok(columns.remove(0));
        }
        let field = |(index, column): (usize, &ArrayRef)| {
            Field::new((index + 1).to_string(), column.data_type().clone(), false)
        };
        let fields = columns.iter().enumerate().map(field).collect();
        Ok(Arc::new(StructArray::try_new_with_length(fields, columns, None, groups.len())?))
    }

    fn memory(&self) -> usize {
        // Strings grow by doubling, and each has its allocator's overhead.
        self.states.capacity() * size_of::<A::State>() + 2 * self.heap_bytes
    }
}
