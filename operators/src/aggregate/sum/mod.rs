//! `sum` and `avg`.

mod exact;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, Int64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;
use millrun_engine::{Result, Usage};

use self::exact::ExactSums;
use super::numbers::{Quantity, floats, integers, not_a_number, plain_types};
use super::slots::Slots;
use super::{Accumulator, Aggregate};

pub(super) struct Sum;

impl Aggregate for Sum {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let [argument] = plain_types("sum", arguments)?;
        match Quantity::of("sum", &argument)? {
            Quantity::Float => Ok(Box::new(FloatSums::<()>::new())),
            Quantity::Time { .. } if !matches!(argument, DataType::Duration(_)) => Err(not_a_number("sum", &argument)),
            quantity => Ok(Box::new(ExactSums::<()>::new(argument, quantity))),
        }
    }

    fn usage(&self, _index: usize) -> Usage {
        Usage::Number
    }
}

pub(super) struct Average;

impl Aggregate for Average {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let [argument] = plain_types("avg", arguments)?;
        match Quantity::of("avg", &argument)? {
            Quantity::Float => Ok(Box::new(FloatSums::<i64>::new())),
            quantity => Ok(Box::new(ExactSums::<i64>::new(argument, quantity))),
        }
    }

    fn usage(&self, _index: usize) -> Usage {
        Usage::Quantity
    }
}

/// The count of rows beside a sum: `i64` for `avg`, and `()` for `sum`, which needs none.
trait Tally: Copy + Default + Send + 'static {
    const KEPT: bool;
    fn add(&mut self, rows: i64);
    fn rows(self) -> i64;
}

impl Tally for () {
    const KEPT: bool = false;

    fn add(&mut self, _: i64) {}

    fn rows(self) -> i64 {
        1
    }
}

impl Tally for i64 {
    const KEPT: bool = true;

    fn add(&mut self, rows: i64) {
        *self += rows;
    }

    fn rows(self) -> i64 {
        self
    }
}

/// The exported state: the column of `sums`, and that of the tallies if they are kept.
fn with_tallies<S: Clone, T: Tally>(sums: ArrayRef, slots: &Slots<(S, T)>, groups: &[u32]) -> Vec<ArrayRef> {
    let tallies = || Arc::new(Int64Array::from_iter_values(slots.select(groups).map(|slot| slot.1.rows()))) as ArrayRef;
    std::iter::once(sums).chain(T::KEPT.then(tallies)).collect()
}

/// Marks as null the groups whose sum `is_empty`.
fn nulls_of<S: Copy, T: Tally>(slots: &Slots<(S, T)>, groups: &[u32], is_empty: fn(S) -> bool) -> Option<NullBuffer> {
    let valid = BooleanBuffer::collect_bool(groups.len(), |row| !is_empty(slots.get(groups[row]).0));
    Some(NullBuffer::new(valid)).filter(|nulls| nulls.null_count() > 0)
}

/// A sum of -0.0 marks an empty group: values are added as `value + 0.0`, so no real sum is -0.0.
struct FloatSums<T>(Slots<(f64, T)>);

impl<T: Tally> FloatSums<T> {
    fn new() -> Self {
        FloatSums(Slots::new((-0.0, T::default())))
    }

    fn add(&mut self, groups: &[u32], group_count: usize, sums: &ArrayRef, rows: impl Fn(usize) -> i64) -> Result<()> {
        let values = floats(sums)?;
        let values = &values[..groups.len()];
        let nulls = sums.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        if group_count == 1 && nulls.is_none() && !values.is_empty() {
            let (sum, tally) = self.0.entry(0);
            *sum += sum_in_lanes(values);
            tally.add((0..values.len()).map(rows).sum());
            return Ok(());
        }
        self.0.fold(groups, group_count, nulls.as_ref(), move |(sum, tally), row| {
            *sum += values[row] + 0.0;
            tally.add(rows(row));
        });
        Ok(())
    }

    fn column(&self, groups: &[u32], value: impl Fn(&(f64, T)) -> f64) -> ArrayRef {
        let nulls = nulls_of(&self.0, groups, |sum| sum.to_bits() == (-0.0_f64).to_bits());
        Arc::new(Float64Array::new(self.0.select(groups).map(value).collect(), nulls))
    }
}

/// Several running sums, which the compiler keeps in vector registers.
fn sum_in_lanes(values: &[f64]) -> f64 {
    let (blocks, rest) = values.as_chunks::<8>();
    let lanes = blocks.iter().fold([0.0; 8], |lanes, block| std::array::from_fn(|lane| lanes[lane] + block[lane]));
    lanes.iter().chain(rest).sum()
}

impl<T: Tally> Accumulator for FloatSums<T> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        self.add(groups, group_count, &arguments[0], |_| 1)
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        if !T::KEPT {
            return self.update(groups, group_count, state);
        }
        let tallies = integers(&state[1])?;
        self.add(groups, group_count, &state[0], |row| tallies[row])
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(with_tallies(self.column(groups, |slot| slot.0), &self.0, groups))
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        Ok(self.column(groups, |(sum, tally)| sum / tally.rows() as f64))
    }

    fn memory(&self) -> usize {
        self.0.memory()
    }
}
