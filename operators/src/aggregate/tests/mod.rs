//! Tests of the built-in functions through their public interface.

mod edges;
mod random;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::compute::{cast, sort};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use millrun_engine::Result;

use super::{Accumulator, Aggregate, SortedValues, builtin};

/// The function of a call such as `corr(x, y)`, `max(x, 2)` or `count(distinct x)`, and its number of columns.
fn parse(call: &str) -> Result<(Arc<dyn Aggregate>, usize)> {
    let (name, arguments) = call.trim_end_matches(')').split_once('(').unwrap();
    let literal = |text: &str| text.parse().ok().map(|value: f64| Arc::new(Float64Array::from(vec![value])) as _);
    let constants: Vec<_> = arguments.split(", ").filter(|text| *text != "*").map(literal).collect();
    builtin(name, arguments.starts_with("distinct"), &constants)
}

fn accumulator(function: &dyn Aggregate, columns: &[ArrayRef]) -> Result<Box<dyn Accumulator>> {
    function.accumulator(&columns.iter().map(|column| column.data_type().clone()).collect::<Vec<_>>())
}

fn spelled(array: &dyn Array) -> Vec<String> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_null("null")).unwrap();
    (0..array.len()).map(|row| formatter.value(row).to_string()).collect()
}

/// Sorted values, handed out a few at a time as a spill would.
struct Spilled(ArrayRef);

impl SortedValues for Spilled {
    fn data_type(&self) -> &DataType {
        self.0.data_type()
    }

    fn next(&mut self, most: usize) -> Result<ArrayRef> {
        let length = most.min(1 + self.0.len() % 7);
        let next = self.0.slice(0, length);
        self.0 = self.0.slice(length, self.0.len() - length);
        Ok(next)
    }
}

/// The results of `function` by rank, if it has that way, from exported `states` that each have a row per group.
fn by_rank(function: &dyn Aggregate, states: &[ArrayRef]) -> Option<ArrayRef> {
    let by_rank = function.by_rank()?;
    let join =
        |arrays: Vec<ArrayRef>| arrow::compute::concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>()).unwrap();
    let group = |row| join(states.iter().map(|state| state.as_list::<i64>().value(row)).collect());
    let sorted = |values: ArrayRef| if values.is_empty() { values } else { sort(&values, None).unwrap() };
    let groups: Vec<ArrayRef> = (0..states[0].len()).map(group).map(sorted).collect();
    let counts: Vec<u64> = groups.iter().map(|values| values.len() as u64).collect();
    Some(by_rank.finish(&counts, &mut Spilled(join(groups))).unwrap())
}

/// Merges `state` as the reducer does, after a cast to the types of the state of `target`.
fn merge_into(target: &mut dyn Accumulator, groups: &[u32], group_count: usize, state: &[ArrayRef]) -> Result<()> {
    let wanted = target.export(&[])?;
    assert_eq!(wanted.len(), state.len());
    let state: Vec<_> = state.iter().zip(wanted).map(|(column, to)| cast(column, to.data_type()).unwrap()).collect();
    target.merge(groups, group_count, &state)
}
