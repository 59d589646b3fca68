//! `variance`, `stddev` and `corr`, from sums of products about a point near each group's mean.

use std::array::from_fn;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, Int64Array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::DataType;
use millrun_engine::{Result, Usage, vectorized};

use super::numbers::{Quantity, floats, integers, not_a_number, plain_types};
use super::slots::Slots;
use super::{Accumulator, Aggregate};

/// The columns that each product multiplies. One column has only the first.
const PAIRS: [(usize, usize); 3] = [(0, 0), (1, 1), (0, 1)];
/// The origin moves to the mean once in this many rows, so an outlier that comes first costs little precision.
const ROWS_PER_ORIGIN: i64 = 256;

/// A function of the moments of `N` columns, which have `P` products.
#[derive(Clone, Copy)]
pub(super) struct Statistic<const N: usize, const P: usize> {
    name: &'static str,
    /// The result, from the number of rows and the sums of products about the mean.
    result: fn(f64, [f64; P]) -> Option<f64>,
}

pub(super) const VARIANCE: Statistic<1, 1> =
    Statistic { name: "variance", result: |rows, [squares]| variance(rows - 1.0, squares) };
pub(super) const STDDEV: Statistic<1, 1> =
    Statistic { name: "stddev", result: |rows, [squares]| variance(rows - 1.0, squares).map(f64::sqrt) };
pub(super) const POPULATION_VARIANCE: Statistic<1, 1> =
    Statistic { name: "var_pop", result: |rows, [squares]| variance(rows, squares) };
pub(super) const POPULATION_STDDEV: Statistic<1, 1> =
    Statistic { name: "stddev_pop", result: |rows, [squares]| variance(rows, squares).map(f64::sqrt) };
pub(super) const CORRELATION: Statistic<2, 3> = Statistic { name: "corr", result: correlation };

fn variance(degrees: f64, squares: f64) -> Option<f64> {
    (degrees > 0.0).then(|| (squares / degrees).clamp(0.0, f64::INFINITY))
}

fn correlation(rows: f64, [xx, yy, xy]: [f64; 3]) -> Option<f64> {
    // One root rounds less than two, but the product can leave the range of floats.
    let spread = if (xx * yy).is_normal() { (xx * yy).sqrt() } else { xx.sqrt() * yy.sqrt() };
    (rows > 0.0).then(|| if spread > 0.0 { (xy / spread).clamp(-1.0, 1.0) } else { f64::NAN })
}

impl<const N: usize, const P: usize> Aggregate for Statistic<N, P> {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        for argument in plain_types::<N>(self.name, arguments)? {
            if let Quantity::Time { .. } = Quantity::of(self.name, &argument)? {
                return Err(not_a_number(self.name, &argument));
            }
        }
        let empty = Moments { rows: 0, origin: [0.0; N], sums: [0.0; N], products: [0.0; P] };
        Ok(Box::new(GroupMoments { statistic: *self, slots: Slots::new(empty) }))
    }

    fn usage(&self, _index: usize) -> Usage {
        Usage::Number
    }
}

/// Sums of the distances of values from `origin`, and of their products.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Moments<const N: usize, const P: usize> {
    origin: [f64; N],
    sums: [f64; N],
    products: [f64; P],
    rows: i64,
}

impl<const N: usize, const P: usize> Moments<N, P> {
    #[inline(always)]
    fn add(&mut self, values: [f64; N]) {
        if self.rows % ROWS_PER_ORIGIN == 0 {
            if self.rows == 0 { self.origin = values } else { self.center() }
        }
        let distances: [f64; N] = from_fn(|i| values[i] - self.origin[i]);
        self.sums = from_fn(|i| self.sums[i] + distances[i]);
        self.products = from_fn(|p| self.products[p] + distances[PAIRS[p].0] * distances[PAIRS[p].1]);
        self.rows += 1;
    }

    #[cold]
    fn center(&mut self) {
        *self = self.about(self.mean());
    }

    fn mean(&self) -> [f64; N] {
        from_fn(|i| self.origin[i] + self.sums[i] / self.rows as f64)
    }

    /// The same rows, measured from another origin.
    fn about(&self, origin: [f64; N]) -> Self {
        let steps: [f64; N] = from_fn(|i| self.origin[i] - origin[i]);
        let sums: [f64; N] = from_fn(|i| self.sums[i] + self.rows as f64 * steps[i]);
        let products = from_fn(|p| {
            let (a, b) = PAIRS[p];
            self.products[p] + steps[a] * self.sums[b] + steps[b] * sums[a]
        });
        Moments { origin, sums, products, rows: self.rows }
    }

    fn merge(&mut self, other: Self) {
        if self.rows == 0 {
            *self = other;
        } else if other.rows > 0 {
            let rows = self.rows + other.rows;
            let (own_mean, other_mean, share) = (self.mean(), other.mean(), other.rows as f64 / rows as f64);
            let origin = from_fn(|i| own_mean[i] + (other_mean[i] - own_mean[i]) * share);
            let (own, other) = (self.about(origin), other.about(origin));
            let sums = from_fn(|i| own.sums[i] + other.sums[i]);
            *self = Moments { origin, sums, products: from_fn(|p| own.products[p] + other.products[p]), rows };
        }
    }

    /// The sums of products about the mean.
    fn central(&self) -> [f64; P] {
        from_fn(|p| self.products[p] - self.sums[PAIRS[p].0] * (self.sums[PAIRS[p].1] / self.rows as f64))
    }
}

struct GroupMoments<const N: usize, const P: usize> {
    statistic: Statistic<N, P>,
    slots: Slots<Moments<N, P>>,
}

fn all_floats(arrays: &[ArrayRef]) -> Result<Vec<ScalarBuffer<f64>>> {
    arrays.iter().map(floats).collect()
}

impl<const N: usize, const P: usize> Accumulator for GroupMoments<N, P> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let nulls = arguments
            .iter()
            .fold(None, |nulls, argument| NullBuffer::union(nulls.as_ref(), argument.logical_nulls().as_ref()));
        let columns = all_floats(arguments)?;
        let columns: [&[f64]; N] = from_fn(|i| &columns[i][..groups.len()]);
        vectorized(
            #[inline(always)]
            || {
                self.slots.fold(
                    groups,
                    group_count,
                    nulls.as_ref(),
                    #[inline(always)]
                    move |slot, row| slot.add(from_fn(|i| columns[i][row])),
                )
            },
        );
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        let (rows, columns) = (integers(&state[0])?, all_floats(&state[1..])?);
        self.slots.fold(groups, group_count, None, |slot, row| {
            slot.merge(Moments {
                origin: from_fn(|i| columns[i][row]),
                sums: from_fn(|i| columns[N + i][row]),
                products: from_fn(|p| columns[2 * N + p][row]),
                rows: rows[row],
            });
        });
        Ok(())
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        let slots = || self.slots.select(groups);
        let column = |values: Vec<f64>| Arc::new(Float64Array::from(values)) as ArrayRef;
        let mut state: Vec<ArrayRef> = vec![Arc::new(Int64Array::from_iter_values(slots().map(|slot| slot.rows)))];
        state.extend((0..N).map(|i| column(slots().map(|slot| slot.origin[i]).collect())));
        state.extend((0..N).map(|i| column(slots().map(|slot| slot.sums[i]).collect())));
        state.extend((0..P).map(|p| column(slots().map(|slot| slot.products[p]).collect())));
        Ok(state)
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        let results = self.slots.select(groups).map(|slot| (self.statistic.result)(slot.rows as f64, slot.central()));
        Ok(Arc::new(results.collect::<Float64Array>()))
    }

    fn memory(&self) -> usize {
        self.slots.memory()
    }
}
