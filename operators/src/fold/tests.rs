//! Folds that keep their values, in memory and through spills.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use millrun_engine::{Context, Settings, Share, counter};

use super::*;
use crate::aggregate::builtin;

/// Keys, and each value as a number, as text and as a wide decimal.
fn batch_of(rows: &[(i64, i64)], floats: bool) -> RecordBatch {
    let keys: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0)));
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1)));
    let texts = StringViewArray::from_iter_values(rows.iter().map(|row| format!("{:1$}", row.1, row.1 as usize % 40)));
    let wide = cast(&numbers, &DataType::Decimal128(30, 2)).unwrap();
    let numbers = if floats { cast(&numbers, &DataType::Float64).unwrap() } else { numbers };
    RecordBatch::try_from_iter([("key", keys), ("number", numbers), ("text", Arc::new(texts)), ("wide", wide)]).unwrap()
}

#[test]
fn medians_and_distinct_counts_do_not_depend_on_memory() {
    let mut random = fastrand::Rng::with_seed(7);
    let call = |(name, column): (&str, usize)| Call {
        function: builtin(name, name == "count", &[None]).unwrap().0,
        arguments: vec![column],
        name: format!("{name} {column}"),
    };
    let calls = [("median", 1), ("count", 1), ("count", 2), ("count", 3)].map(call).into();
    let fold = Arc::new(Fold { input: batch_of(&[], false).schema(), keys: 1, calls });
    // The fourth spills so often that its pieces shrink, and in the last nearly all rows go around the table.
    let rounds = [
        (5, 30_000, 1 << 30),
        (1, 30_000, 2 << 20),
        (300, 20_000, 1 << 20),
        (9, 4000, 100_000),
        (1 << 30, 3000, 200_000),
    ];
    for (keys, count, memory) in rounds {
        let row = |_| (random.i64(0..keys) * random.i64(0..2), random.i64(-count / 2..count / 2));
        let rows = Vec::from_iter(
            (0..count).map(row).map(|(key, value)| (if keys > count { key + value } else { key }, value)),
        );
        let context = Context::new(&Settings::default()).unwrap();
        let mut folder = Folder::new(Table::new(&fold).unwrap(), Share::fixed(memory), &context);
        for (index, chunk) in rows.chunks(500).enumerate() {
            folder.add(&batch_of(chunk, keys > 1 && index * 1000 > rows.len())).unwrap();
        }
        let mut expected = BTreeMap::<i64, Vec<i64>>::new();
        rows.iter().for_each(|&(key, value)| expected.entry(key).or_default().push(value));
        let mut results = folder.finish().unwrap();
        while let Some(batch) = results.next_batch().unwrap() {
            for row in 0..batch.num_rows() {
                let integer = |column| batch.column(column).as_primitive::<Int64Type>().value(row);
                let mut values = expected.remove(&integer(0)).unwrap();
                values.sort_unstable();
                let median = (values[(values.len() - 1) / 2] + values[values.len() / 2]) as f64 / 2.0;
                assert_eq!(batch.column(1).as_primitive::<Float64Type>().value(row), median);
                assert_eq!([2, 3, 4].map(integer), [BTreeSet::from_iter(values).len() as i64; 3]);
            }
        }
        assert!(expected.is_empty());
        assert_eq!(context.counter(counter::SPILLED_BYTES).get() > 0, memory < 1 << 30, "{keys} keys");
    }
}

#[test]
fn distinct_values_count_against_a_combiner_as_groups_do() {
    let count = Call { function: builtin("count", true, &[None]).unwrap().0, arguments: vec![2], name: "n".into() };
    let fold = Fold { input: batch_of(&[], false).schema(), keys: 1, calls: vec![count] };
    let mut table = Table::new(&Arc::new(fold)).unwrap();
    table.add(&batch_of(&[(1, 5), (1, 6), (2, 5), (1, 5)], false)).unwrap();
    assert_eq!((table.count(), table.entries()), (2, 3));
}

#[test]
fn a_lane_joins_the_spill_of_another_unless_it_holds_little() {
    let fold = Arc::new(Fold { input: batch_of(&[], false).schema(), keys: 1, calls: Vec::new() });
    let share = Share::fixed(1 << 20);
    let [mut full, mut half, mut little] = [(); 3].map(|()| {
        let context = Context::new(&Settings::default()).unwrap();
        Folder::new(Table::new(&fold).unwrap(), share.clone(), &context)
    });
    let keys = |range: std::ops::Range<i64>| batch_of(&Vec::from_iter(range.map(|key| (key << 30, 0))), false);
    half.add(&keys(0..4000)).unwrap();
    assert!(!half.has_spilled());
    full.add(&keys(0..20_000)).unwrap();
    [&mut half, &mut little].into_iter().for_each(|folder| folder.add(&keys(0..10)).unwrap());
    assert_eq!([&full, &half, &little].map(Folder::has_spilled), [true, true, false]);
}
