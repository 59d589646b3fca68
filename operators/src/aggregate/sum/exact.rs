//! Sums of integers, decimals and times, which neither round nor wrap.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Decimal128Array, Decimal256Array, Float64Array, Int64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Decimal128Type, Decimal256Type, DecimalType, i256,
};
use millrun_engine::{Error, Result, highest, raw, vectorized};

use super::{Tally, nulls_of, with_tallies};
use crate::aggregate::Accumulator;
use crate::aggregate::numbers::{Quantity, conform, from_integers, integers, is_wide, relabel, wide_integers};
use crate::aggregate::slots::{FEW_GROUPS, Slots, sum_few_groups};

/// Sums of decimals with more digits can outgrow 38 on the way to a result that fits, so their state has 76.
const NARROW_PRECISION: u8 = 20;

/// The low part of the sum of a group that has had no value. A sum that lands on it moves to the carry.
const EMPTY: i64 = i64::MIN;

/// Each sum is a 64-bit part, which takes nearly every addition, plus a carry for what does not fit there.
pub(super) struct ExactSums<T> {
    argument: DataType,
    quantity: Quantity,
    slots: Slots<(i64, T)>,
    carries: Carries,
    /// No low part is further from zero than this.
    reach: u64,
    /// This many leading groups are known not to be empty.
    filled: usize,
}

struct Carries {
    /// Not allocated until a sum needs it.
    slots: Slots<i256>,
    overflowed: bool,
}

impl Carries {
    /// Moves `low` and `value` to the carry of `group`, and returns the low part that is left.
    #[cold]
    fn take(&mut self, group: u32, low: i64, value: i256) -> i64 {
        let carry = self.slots.entry(group);
        match carry.checked_add(value).and_then(|sum| sum.checked_add(low.into())) {
            Some(sum) => *carry = sum,
            None => self.overflowed = true,
        }
        0
    }
}

/// An integer of one of the widths that are summed.
trait Addend: Copy {
    /// Its low 64 bits.
    fn low(self) -> i64;
    /// None of `values` is further from zero than this, unless it is `u64::MAX`.
    fn bound(values: &[Self]) -> u64;
    fn narrow(self) -> Option<i64>;
    fn widen(self) -> i256;
}

impl Addend for i64 {
    fn low(self) -> i64 {
        self
    }

    fn bound(values: &[i64]) -> u64 {
        vectorized(|| values.iter().fold(0, |bits, value| bits | (value ^ (value >> 63)))) as u64 + 1
    }

    fn narrow(self) -> Option<i64> {
        Some(self)
    }

    fn widen(self) -> i256 {
        self.into()
    }
}

impl Addend for i128 {
    fn low(self) -> i64 {
        self as i64
    }

    fn bound(values: &[i128]) -> u64 {
        let halves = |[low, high]: [u64; 2], &value: &i128| [low | value as u64, high | (value >> 64) as u64];
        let [low, high] = vectorized(|| values.iter().fold([0; 2], halves));
        let mut bits = i128::from(high as i64) << 64 | i128::from(low);
        if bits < 0 {
            bits = values.iter().fold(0, |bits, value| bits | (value ^ (value >> 127)));
        }
        u64::try_from(bits).map_or(u64::MAX, |bits| bits.saturating_add(1))
    }

    fn narrow(self) -> Option<i64> {
        self.try_into().ok()
    }

    fn widen(self) -> i256 {
        i256::from_i128(self)
    }
}

impl Addend for i256 {
    fn low(self) -> i64 {
        self.as_i128() as i64
    }

    fn bound(_: &[i256]) -> u64 {
        u64::MAX
    }

    fn narrow(self) -> Option<i64> {
        self.to_i128()?.narrow()
    }

    fn widen(self) -> i256 {
        self
    }
}

fn too_many_digits(digits: u8) -> Error {
    Error::Data(format!("a sum has more than {digits} digits; for a rounded one, use cast(x as double)"))
}

fn to_float(value: i256) -> f64 {
    match (value.narrow(), value.to_i128(), value.to_parts()) {
        (Some(value), ..) => value as f64,
        (_, Some(value), _) => value as f64,
        (.., (low, high)) => high as f64 * 2_f64.powi(128) + low as f64,
    }
}

impl<T: Tally> ExactSums<T> {
    pub fn new(argument: DataType, quantity: Quantity) -> Self {
        let carries = Carries { slots: Slots::new(i256::ZERO), overflowed: false };
        ExactSums { argument, quantity, slots: Slots::new((EMPTY, T::default())), carries, reach: 0, filled: 0 }
    }

    fn add(&mut self, groups: &[u32], group_count: usize, sums: &ArrayRef, rows: impl Fn(usize) -> i64) -> Result<()> {
        let nulls = sums.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        match sums.data_type() {
            DataType::Decimal256(..) => self.fold(groups, group_count, &raw::<i256>(sums), nulls, rows),
            wide if is_wide(wide) => self.fold(groups, group_count, &wide_integers(sums), nulls, rows),
            _ if group_count == 1 && nulls.is_none() && !groups.is_empty() => {
                let sum: i128 = integers(sums)?.iter().map(|&value| i128::from(value)).sum();
                self.fold(&[0], 1, &[sum], None, |_| (0..groups.len()).map(&rows).sum());
            }
            _ => self.fold(groups, group_count, &integers(sums)?, nulls, rows),
        }
        if self.carries.overflowed { Err(too_many_digits(DECIMAL256_MAX_PRECISION)) } else { Ok(()) }
    }

    fn fold<A: Addend>(
        &mut self,
        groups: &[u32],
        group_count: usize,
        values: &[A],
        nulls: Option<NullBuffer>,
        rows: impl Fn(usize) -> i64,
    ) {
        let (values, carries) = (&values[..groups.len()], &mut self.carries);
        let bound = A::bound(values);
        self.reach = self.reach.saturating_add(bound.saturating_mul(values.len() as u64));
        self.slots.advance_while(&mut self.filled, |slot| slot.0 != EMPTY);
        if self.reach <= i64::MAX as u64 && (self.filled >= group_count || (highest(groups) as usize) < self.filled) {
            if group_count <= FEW_GROUPS && nulls.is_none() {
                let sums = sum_few_groups(groups, |row| [values[row].low(), if T::KEPT { rows(row) } else { 0 }]);
                for ((low, tally), [sum, rows]) in self.slots.grown(0).iter_mut().zip(sums) {
                    *low += sum;
                    tally.add(rows);
                }
                return;
            }
            return self.slots.fold(groups, group_count, nulls.as_ref(), move |(low, tally), row| {
                *low += values[row].low();
                tally.add(rows(row));
            });
        }
        self.slots.fold(groups, group_count, nulls.as_ref(), move |(low, tally), row| {
            let (before, value) = (if *low == EMPTY { 0 } else { *low }, values[row]);
            *low = match value.narrow().and_then(|value| before.checked_add(value)) {
                Some(sum) if sum != EMPTY => sum,
                _ => carries.take(groups[row], before, value.widen()),
            };
            tally.add(rows(row));
        });
    }

    /// What `convert` makes of the sum and the tally of each of `groups`; for an empty one, a default and a null.
    fn values<V: Default>(
        &self,
        groups: &[u32],
        convert: impl Fn(i256, i64) -> Option<V>,
    ) -> Option<(Vec<V>, Option<NullBuffer>)> {
        let mut values = Vec::with_capacity(groups.len());
        for &group in groups {
            values.push(match *self.slots.get(group) {
                (EMPTY, _) => V::default(),
                (low, tally) => convert(self.carries.slots.get(group).checked_add(low.into())?, tally.rows())?,
            });
        }
        Some((values, nulls_of(&self.slots, groups, |low| low == EMPTY)))
    }

    fn scale(&self) -> i8 {
        if let Quantity::Decimal { scale, .. } = self.quantity { scale } else { 0 }
    }

    fn decimals(&self, groups: &[u32]) -> Result<ArrayRef> {
        let digits = DECIMAL128_MAX_PRECISION;
        let fits = |sum: &i128| Decimal128Type::is_valid_decimal_precision(*sum, digits);
        let (sums, nulls) =
            self.values(groups, |sum, _| sum.to_i128().filter(fits)).ok_or_else(|| too_many_digits(digits))?;
        relabel(&Decimal128Array::new(sums.into(), nulls), &DataType::Decimal128(digits, self.scale()))
    }

    fn wide_decimals(&self, groups: &[u32]) -> Result<ArrayRef> {
        let digits = DECIMAL256_MAX_PRECISION;
        let fits = |sum: &i256| Decimal256Type::is_valid_decimal_precision(*sum, digits);
        let (sums, nulls) =
            self.values(groups, |sum, _| Some(sum).filter(fits)).ok_or_else(|| too_many_digits(digits))?;
        relabel(&Decimal256Array::new(sums.into(), nulls), &DataType::Decimal256(digits, self.scale()))
    }

    /// The sums, divided by their tallies, in a time type that has `ticks` to the argument's unit.
    fn times(&self, groups: &[u32], data_type: &DataType, ticks: i64) -> Result<ArrayRef> {
        let mean = |sum: i256, rows: i64| {
            let (sum, rows) = (sum.to_i128()?.checked_mul(ticks.into())?, i128::from(rows));
            (sum.checked_div_euclid(rows)? + i128::from(sum.rem_euclid(rows) > rows / 2)).narrow()
        };
        let (times, nulls) = self
            .values(groups, mean)
            .ok_or_else(|| Error::Data(format!("a sum or an average is out of the range of {data_type}")))?;
        from_integers(Int64Array::new(times.into(), nulls), data_type)
    }

    fn means(&self, groups: &[u32]) -> Result<ArrayRef> {
        let unit = 10_f64.powi(self.scale().into());
        let (means, nulls) = self
            .values(groups, |sum, rows| Some(to_float(sum) / (rows as f64 * unit)))
            .ok_or_else(|| too_many_digits(DECIMAL256_MAX_PRECISION))?;
        Ok(Arc::new(Float64Array::new(means.into(), nulls)))
    }
}

impl<T: Tally> Accumulator for ExactSums<T> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        self.add(groups, group_count, &conform(&arguments[0], &self.argument)?, |_| 1)
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        if !T::KEPT {
            return self.add(groups, group_count, &state[0], |_| 1);
        }
        let tallies = integers(&state[1])?;
        self.add(groups, group_count, &state[0], |row| tallies[row])
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        let sums = match self.quantity {
            Quantity::Decimal { precision, .. } if precision > NARROW_PRECISION => self.wide_decimals(groups)?,
            _ => self.decimals(groups)?,
        };
        Ok(with_tallies(sums, &self.slots, groups))
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        match &self.quantity {
            Quantity::Time { fine, ticks } if T::KEPT => self.times(groups, fine, *ticks),
            Quantity::Time { .. } => self.times(groups, &self.argument, 1),
            _ if T::KEPT => self.means(groups),
            _ if matches!(self.argument, DataType::Decimal256(..)) => self.wide_decimals(groups),
            _ => self.decimals(groups),
        }
    }

    fn memory(&self) -> usize {
        self.slots.memory() + self.carries.slots.memory()
    }
}
