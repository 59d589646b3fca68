use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringViewArray, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::{Int64Type, UInt64Type};
use millrun_engine::{Context, Settings, Share, counter};

use super::*;

type Row = (Option<i64>, String, u64);

fn batch_of(rows: &[Row]) -> RecordBatch {
    let columns: [(_, ArrayRef, _); 3] = [
        ("number", Arc::new(Int64Array::from_iter(rows.iter().map(|row| row.0))), true),
        ("text", Arc::new(StringViewArray::from_iter_values(rows.iter().map(|row| &row.1))), false),
        ("position", Arc::new(UInt64Array::from_iter_values(rows.iter().map(|row| row.2))), false),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

fn sort(rows: &[Row], plan: SortPlan, memory: usize, context: &Context) -> Vec<Row> {
    let mut trim = plan.trim();
    let mut sorter = Sorter::new(plan, Share::fixed(memory), context).unwrap();
    rows.chunks(97).for_each(|rows| sorter.push(batch_of(rows)).unwrap());
    let (mut cursor, mut sorted) = (sorter.take_cursor().unwrap().on_threads(1 + rows.len() % 3), Vec::new());
    while let Some(batch) = cursor.next_batch().unwrap() {
        let batch = trim.apply(batch).unwrap();
        batch.column(1).to_data().validate_full().unwrap();
        let numbers = batch.column(0).as_primitive::<Int64Type>().iter();
        let texts = batch.column(1).as_string_view().iter().map(|text| text.unwrap().to_string());
        let positions = batch.column(2).as_primitive::<UInt64Type>().values();
        sorted.extend(numbers.zip(texts).zip(positions).map(|((number, text), position)| (number, text, *position)));
    }
    sorted
}

#[test]
fn the_order_does_not_depend_on_memory() {
    let mut random = fastrand::Rng::with_seed(11);
    let context = Context::new(&Settings::default()).unwrap();
    for round in 0..24 {
        let range = [2, 50, 1 << 40][round % 3];
        let rows: Vec<Row> = (0..random.u64(..2500))
            .map(|position| {
                let number = (random.u8(..) > 20).then(|| random.i64(-range..range));
                (number, random.i64(..range).rem_euclid(range).to_string().repeat(random.usize(1..4)), position)
            })
            .collect();
        let memory = [20_000, 100_000, 1 << 30][random.usize(..3)];
        let schema = batch_of(&[]).schema();

        let options = SortOptions { descending: random.bool(), nulls_first: random.bool() };
        let mut plan = SortPlan::new(schema.clone(), vec![(0, options), (2, ASCENDING)]);
        let mut expected = rows.clone();
        let sign = if options.descending { -1 } else { 1 };
        expected.sort_by_key(|row| (row.0.is_some() == options.nulls_first, row.0.map(|number| number * sign)));
        if random.bool() {
            plan.unique = Some(vec![0]);
            expected.dedup_by_key(|row| row.0);
        }
        plan.limit = random.bool().then(|| random.usize(..300));
        expected.truncate(plan.limit.unwrap_or(usize::MAX));
        assert_eq!(sort(&rows, plan, memory, &context), expected);

        // Without positions, one key can fill many blocks of many runs.
        let mut by_text = sort(&rows, SortPlan::new(schema, vec![(1, ASCENDING)]), memory, &context);
        assert!(by_text.is_sorted_by_key(|row| row.1.clone()));
        by_text.sort_by_key(|row| row.2);
        assert_eq!(by_text, rows);
    }
    assert!(context.counter(counter::SPILLED_BYTES).get() > 0);
}

#[test]
fn a_fault_at_any_write_of_any_pass_is_an_error_that_names_the_folder() {
    let rows: Vec<Row> = (0..2400).map(|position| (None, (position * 7919 % 2400).to_string(), position)).collect();
    let context = Context::new(&Settings::default()).unwrap();
    let attempt = |writes: usize| {
        crate::spill::WRITES_BEFORE_FAULT.set(writes);
        let plan = SortPlan::new(batch_of(&[]).schema(), vec![(1, ASCENDING)]);
        let mut sorter = Sorter::new(plan, Share::fixed(30_000), &context)?;
        rows.chunks(50).try_for_each(|rows| sorter.push(batch_of(rows)))?;
        // Sharing the merge with many other sorters forces further passes.
        sorter.take_runs(64).map(drop)
    };
    attempt(usize::MAX).unwrap();
    let writes = usize::MAX - crate::spill::WRITES_BEFORE_FAULT.get();
    assert!(writes > 40);
    // The size of a run's first block varies, and with it the number of writes.
    for fault in 0..writes + 10 {
        let outcome = attempt(fault);
        let has_struck = crate::spill::WRITES_BEFORE_FAULT.get() > fault;
        assert_eq!(outcome.is_err(), has_struck);
        let folder = context.temp_dir().to_str().unwrap();
        assert!(outcome.err().is_none_or(|error| error.to_string().contains(folder)));
    }
}
