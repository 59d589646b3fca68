//! `median` and `quantile`: exact, and interpolated between the two nearest values.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowNativeType, DataType};
use millrun_engine::{Error, Result, Usage};

use super::key::{Codec, Form, Key, float_of};
use super::lists::{Lists, visit_lists, visit_runs};
use super::numbers::{Quantity, conform, from_integers, not_a_number, plain_types};
use super::{Accumulator, Aggregate, ByRank, SortedValues};

/// Floats hold every integer up to this size.
const EXACT_IN_FLOAT: u128 = 1 << f64::MANTISSA_DIGITS;

#[derive(Clone, Copy)]
pub(super) struct Quantile {
    pub name: &'static str,
    /// From 0 to 1.
    pub fraction: f64,
}

impl Quantile {
    fn scale(&self, arguments: &[DataType]) -> Result<Scale> {
        let kept = match plain_types(self.name, arguments)? {
            [DataType::Boolean] => return Err(not_a_number(self.name, &DataType::Boolean)),
            [DataType::Decimal256(..)] => DataType::Float64,
            [DataType::Float16] => DataType::Float32,
            [other] => other,
        };
        Ok(Scale { quantity: Quantity::of(self.name, &kept)?, codec: Codec::new(self.name, kept)? })
    }

    /// The rank, from 0, at or just below this quantile of `count` values, and how far on to the next it lies.
    fn position(&self, count: u64) -> Option<(u64, f64)> {
        let position = count.checked_sub(1)? as f64 * self.fraction;
        Some((position as u64, position.fract()))
    }

    fn pick_sorted<K: Number>(
        &self,
        codec: &Codec,
        counts: &[u64],
        values: &mut dyn SortedValues,
    ) -> Result<Vec<Option<Between>>> {
        let mut picks: Vec<Option<Between>> = vec![None; counts.len()];
        let visit = |group: usize, before: u64, keys: &ScalarBuffer<K>, rows: std::ops::Range<usize>| {
            let Some((rank, weight)) = self.position(counts[group]) else { return };
            let keys = &keys[rows];
            let key = |rank: u64| Some((*keys.get(usize::try_from(rank.checked_sub(before)?).ok()?)?).into());
            if let Some(low) = key(rank) {
                picks[group] = Some(Between { low, high: low, weight });
            }
            if let (Some(pick), Some(high)) = (&mut picks[group], key(rank + 1).filter(|_| weight > 0.0)) {
                pick.high = high;
            }
        };
        visit_runs::<K>(codec, counts, |most| values.next(most), visit)?;
        Ok(picks)
    }
}

impl Aggregate for Quantile {
    fn accumulator(&self, arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        let (quantile, scale) = (*self, self.scale(arguments)?);
        Ok(match scale.codec.form {
            Form::Wide => Box::new(Quantiles::<i128> { quantile, scale, lists: Lists::new() }),
            _ => Box::new(Quantiles::<i64> { quantile, scale, lists: Lists::new() }),
        })
    }

    fn usage(&self, _index: usize) -> Usage {
        Usage::Quantity
    }

    fn by_rank(&self) -> Option<&dyn ByRank> {
        Some(self)
    }
}

impl ByRank for Quantile {
    fn finish(&self, counts: &[u64], values: &mut dyn SortedValues) -> Result<ArrayRef> {
        let scale = self.scale(std::slice::from_ref(values.data_type()))?;
        scale.interpolate(&match scale.codec.form {
            Form::Wide => self.pick_sorted::<i128>(&scale.codec, counts, values)?,
            _ => self.pick_sorted::<i64>(&scale.codec, counts, values)?,
        })
    }
}

/// The keys of numbers and times.
trait Number: Key<Column = ScalarBuffer<Self>> + ArrowNativeType + Ord + Into<i128> {}
impl Number for i64 {}
impl Number for i128 {}

/// A point between two keys: `low` for a weight of 0, and nearly `high` for one near 1.
#[derive(Clone, Copy)]
struct Between {
    low: i128,
    high: i128,
    weight: f64,
}

impl Between {
    fn float(self, value: fn(i128) -> f64) -> f64 {
        let Between { low, high, weight } = self;
        if low == high { value(low) } else { value(low) * (1.0 - weight) + value(high) * weight }
    }

    /// Digits past the decimal's scale are cut off.
    fn decimal(self) -> i128 {
        let Between { low, high, weight } = self;
        let step = high.abs_diff(low) as f64 * weight;
        if low.unsigned_abs().max(high.unsigned_abs()) <= EXACT_IN_FLOAT {
            return (low as f64 + step) as i128;
        }
        let below = low.saturating_add_unsigned(step as u128).min(high);
        below + i128::from(below < 0 && step.fract() > 0.0)
    }

    /// The nearest time in a unit that has `ticks` to that of the keys.
    fn time(self, ticks: i64) -> Option<i64> {
        let (low, high) = (self.low * i128::from(ticks), self.high * i128::from(ticks));
        (low + ((high - low) as f64 * self.weight).round() as i128).min(high).try_into().ok()
    }
}

/// What the keys stand for.
struct Scale {
    codec: Codec,
    quantity: Quantity,
}

impl Scale {
    fn interpolate(&self, picks: &[Option<Between>]) -> Result<ArrayRef> {
        let floats = |value: fn(i128) -> f64| -> ArrayRef {
            Arc::new(picks.iter().map(|pick| pick.map(|pick| pick.float(value))).collect::<Float64Array>())
        };
        let decimals = || picks.iter().map(|pick| pick.map(Between::decimal));
        match &self.quantity {
            Quantity::Integer => Ok(floats(|key| key as f64)),
            Quantity::Float => conform(&floats(|key| float_of(key as i64)), &self.codec.data_type),
            Quantity::Decimal { .. } if self.codec.form == Form::Wide => {
                self.codec.write(decimals().collect::<Vec<_>>().iter().map(Option::as_ref))
            }
            Quantity::Decimal { .. } => {
                from_integers(decimals().map(|key| key.map(|key| key as i64)).collect(), &self.codec.data_type)
            }
            Quantity::Time { fine, ticks } => {
                let out_of_range = || Error::Data(format!("a quantile is out of the range of {fine}"));
                let time = |pick: Between| pick.time(*ticks).ok_or_else(out_of_range);
                from_integers(
                    picks.iter().map(|pick| pick.map(time).transpose()).collect::<Result<Int64Array>>()?,
                    fine,
                )
            }
        }
    }
}

struct Quantiles<K> {
    quantile: Quantile,
    scale: Scale,
    lists: Lists<K>,
}

impl<K: Number> Quantiles<K> {
    fn pick(&self, group: u32, keys: &mut Vec<K>) -> Option<Between> {
        keys.clear();
        keys.reserve_exact(self.lists.pieces(group).map(<[K]>::len).sum());
        self.lists.pieces(group).for_each(|piece| keys.extend_from_slice(piece));
        let (rank, weight) = self.quantile.position(keys.len() as u64)?;
        let (_, &mut low, above) = keys.select_nth_unstable(rank as usize);
        let high = if weight > 0.0 { above.iter().copied().min() } else { None };
        Some(Between { low: low.into(), high: high.unwrap_or(low).into(), weight })
    }
}

impl<K: Number> Accumulator for Quantiles<K> {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        self.lists.scatter(&self.scale.codec, groups, group_count, &arguments[0])
    }

    fn merge(&mut self, groups: &[u32], _group_count: usize, state: &[ArrayRef]) -> Result<()> {
        visit_lists::<K>(&self.scale.codec, groups, &state[0], |group, keys, rows| {
            self.lists.extend(group, &keys[rows]);
        })
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.lists.export(&self.scale.codec, groups)?])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        let mut scratch = Vec::new();
        self.scale.interpolate(&groups.iter().map(|&group| self.pick(group, &mut scratch)).collect::<Vec<_>>())
    }

    fn memory(&self) -> usize {
        self.lists.memory()
    }

    fn kept_values(&self) -> usize {
        self.lists.capacity()
    }
}
