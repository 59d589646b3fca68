//! `count(*)` and `count(x)`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::datatypes::{DataType, Int64Type};
use millrun_engine::{Result, Usage};

use super::slots::{FEW_GROUPS, Slots, sum_few_groups};
use super::{Accumulator, Aggregate};

/// The number of rows or, given an argument, of those where it is not null.
pub fn count() -> Arc<dyn Aggregate> {
    Arc::new(Count)
}

struct Count;

impl Aggregate for Count {
    fn accumulator(&self, _arguments: &[DataType]) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Counts(Slots::new(0))))
    }

    fn usage(&self, _index: usize) -> Usage {
        Usage::Presence
    }
}

struct Counts(Slots<i64>);

impl Accumulator for Counts {
    fn update(&mut self, groups: &[u32], group_count: usize, arguments: &[ArrayRef]) -> Result<()> {
        let nulls = arguments.first().and_then(|argument| argument.logical_nulls());
        match (self.0.grown(group_count), nulls) {
            ([only], nulls) => *only += (groups.len() - nulls.map_or(0, |nulls| nulls.null_count())) as i64,
            (counts, Some(nulls)) if nulls.null_count() > 0 => {
                groups.iter().zip(&nulls).for_each(|(&group, valid)| counts[group as usize] += i64::from(valid));
            }
            (counts, _) if counts.len() <= FEW_GROUPS => {
                counts.iter_mut().zip(sum_few_groups(groups, |_| [1])).for_each(|(count, [rows])| *count += rows);
            }
            _ => self.0.fold(groups, group_count, None, |count, _| *count += 1),
        }
        Ok(())
    }

    fn merge(&mut self, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
        let counts = self.0.grown(group_count);
        for (&group, count) in groups.iter().zip(state[0].as_primitive::<Int64Type>().values()) {
            counts[group as usize] += count;
        }
        Ok(())
    }

    fn export(&mut self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.finish(groups)?])
    }

    fn finish(&mut self, groups: &[u32]) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(self.0.select(groups).copied())))
    }

    fn memory(&self) -> usize {
        self.0.memory()
    }
}
