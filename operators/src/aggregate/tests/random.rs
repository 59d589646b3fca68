//! Every function against a naive computation, over random batches, merges and widening.

use std::cmp::Ordering;

use arrow::array::Int64Array;
use arrow::datatypes::Float64Type;
use fastrand::Rng;

use super::*;

const CALLS: [&str; 22] = [
    "count(*)",
    "count(x)",
    "count(distinct x)",
    "approx_count_distinct(x)",
    "sum(x)",
    "avg(x)",
    "min(x)",
    "max(x)",
    "variance(x)",
    "stddev(x)",
    "var_pop(x)",
    "stddev_pop(x)",
    "corr(x, y)",
    "median(x)",
    "quantile(x, 0)",
    "quantile(x, 0.9)",
    "quantile(x, 1)",
    "arg_min(x, y)",
    "arg_max(x, y)",
    "max(x, 2)",
    "min(x, 1)",
    "min(x, 21)",
];

type Row = [Option<f64>; 2];

/// The result for one group: no number for a null, and several for a list.
fn naive(call: &str, rows: &[Row]) -> Vec<f64> {
    let mut xs: Vec<f64> = rows.iter().filter_map(|row| row[0]).collect();
    xs.sort_by(f64::total_cmp);
    let pairs: Vec<(f64, f64)> = rows.iter().filter_map(|row| row[0].zip(row[1])).collect();
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    let products = |a: &[f64], b: &[f64]| {
        let means = (mean(a), mean(b));
        a.iter().zip(b).map(|(a, b)| (a - means.0) * (b - means.1)).sum::<f64>()
    };
    let quantile = |fraction: f64| {
        let at = (xs.len() - 1) as f64 * fraction;
        xs[at as usize] + (xs[at.ceil() as usize] - xs[at as usize]) * at.fract()
    };
    let first_by = |order: fn(&f64, &f64) -> Ordering| {
        pairs.iter().min_by(|a, b| order(&a.1, &b.1).then(a.0.total_cmp(&b.0))).map(|pair| pair.0).into_iter().collect()
    };
    let count = xs.len() as f64;
    vec![match call {
        "count(*)" => rows.len() as f64,
        "count(x)" => count,
        "count(distinct x)" | "approx_count_distinct(x)" => xs.chunk_by(|a, b| a == b).count() as f64,
        "max(x, 2)" => return xs.into_iter().rev().take(2).collect(),
        "min(x, 1)" => return xs.into_iter().take(1).collect(),
        "min(x, 21)" => return xs.into_iter().take(21).collect(),
        "arg_min(x, y)" => return first_by(f64::total_cmp),
        "arg_max(x, y)" => return first_by(|a, b| b.total_cmp(a)),
        "corr(x, y)" if pairs.is_empty() => return vec![],
        "corr(x, y)" => {
            let (xs, ys): (Vec<f64>, Vec<f64>) = pairs.iter().copied().unzip();
            products(&xs, &ys) / (products(&xs, &xs) * products(&ys, &ys)).sqrt()
        }
        _ if xs.is_empty() => return vec![],
        "sum(x)" => xs.iter().sum(),
        "avg(x)" => mean(&xs),
        "min(x)" | "quantile(x, 0)" => xs[0],
        "max(x)" | "quantile(x, 1)" => xs[xs.len() - 1],
        "median(x)" => quantile(0.5),
        "quantile(x, 0.9)" => quantile(0.9),
        "var_pop(x)" => products(&xs, &xs) / count,
        "stddev_pop(x)" => (products(&xs, &xs) / count).sqrt(),
        _ if xs.len() == 1 => return vec![],
        "variance(x)" => products(&xs, &xs) / (count - 1.0),
        "stddev(x)" => (products(&xs, &xs) / (count - 1.0)).sqrt(),
        other => panic!("no naive version of {other}"),
    }]
}

fn check(call: &str, seed: u64, results: &ArrayRef, selection: &[u32], seen: &[Vec<Row>]) {
    assert_eq!(results.len(), selection.len());
    for (row, &group) in selection.iter().enumerate() {
        let result = results.as_list_opt::<i32>().map_or_else(|| results.slice(row, 1), |lists| lists.value(row));
        let result = cast(&result, &DataType::Float64).unwrap();
        let actual: Vec<f64> = result.as_primitive::<Float64Type>().iter().flatten().collect();
        let expected = naive(call, seen.get(group as usize).map_or(&[], Vec::as_slice));
        let close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-9 * b.abs().max(1.0) || a.is_nan() && b.is_nan();
        let agree = actual.len() == expected.len() && actual.iter().zip(&expected).all(close);
        assert!(agree, "{call}, seed {seed}, group {group}: {actual:?}, not {expected:?}");
        assert_eq!(results.is_null(row), expected.is_empty());
    }
}

/// The first `count` columns of `rows`, as slices of longer arrays.
fn columns(rows: &[Row], count: usize, floats: bool) -> Vec<ArrayRef> {
    let column = |index: usize| -> ArrayRef {
        let values = std::iter::once(Some(99.0)).chain(rows.iter().map(|row| row[index]));
        if floats {
            Arc::new(values.collect::<Float64Array>())
        } else {
            Arc::new(values.map(|value| value.map(|value| value as i64)).collect::<Int64Array>())
        }
    };
    (0..count).map(|index| column(index).slice(1, rows.len())).collect()
}

fn run(call: &str, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (function, column_count) = parse(call).unwrap();
    let fresh = |floats| accumulator(&*function, &columns(&[], column_count, floats)).unwrap();
    let (range, null_share) = ([2, 30, 100_000][rng.usize(..3)], [0.0, 0.0, 0.2, 0.95][rng.usize(..4)]);
    let most_groups = [1, 3, 60][rng.usize(..3)];
    let mut floats = rng.u8(..4) == 0;
    let mut total = fresh(floats);
    let mut seen: Vec<Vec<Row>> = vec![Vec::new()];
    let mut spills = Vec::new();
    for _ in 0..rng.usize(1..8) {
        seen.resize(seen.len().max(rng.usize(..=most_groups)), Vec::new());
        let all: Vec<u32> = (0..seen.len() as u32).collect();
        if !floats && rng.u8(..6) == 0 {
            let state = std::mem::replace(&mut total, fresh(true)).export(&all).unwrap();
            merge_into(&mut *total, &all, all.len(), &state).unwrap();
            floats = true;
        }
        let unit = if floats { 0.5 } else { 1.0 };
        let groups: Vec<u32> = (0..rng.usize(..140)).map(|_| rng.u32(..seen.len() as u32)).collect();
        let mut value = || (rng.f64() >= null_share).then(|| f64::from(rng.i32(-range..range)) * unit);
        let rows: Vec<Row> = groups.iter().map(|_| [value(), value()]).collect();
        groups.iter().zip(&rows).for_each(|(&group, row)| seen[group as usize].push(*row));
        let arguments = columns(&rows, column_count, floats);

        let mut partial = fresh(floats);
        partial.update(&groups, all.len(), &arguments).unwrap();
        spills.push(partial.export(&(0..most_groups as u32).collect::<Vec<_>>()).unwrap().remove(0));
        if rng.bool() {
            total.update(&groups, all.len(), &arguments).unwrap();
        } else {
            let (mut order, cut) = (all.clone(), rng.usize(..=all.len()));
            rng.shuffle(&mut order);
            let state = partial.export(&order).unwrap();
            for (start, length) in [(0, cut), (cut, all.len() - cut)] {
                let part: Vec<_> = state.iter().map(|column| column.slice(start, length)).collect();
                total.merge(&order[start..][..length], all.len(), &part).unwrap();
            }
        }
        let selection: Vec<u32> = (0..rng.usize(..8)).map(|_| rng.u32(..all.len() as u32 + 2)).collect();
        check(call, seed, &total.finish(&selection).unwrap(), &selection, &seen);
    }
    let all: Vec<u32> = (0..most_groups as u32).collect();
    check(call, seed, &total.finish(&all).unwrap(), &all, &seen);
    let state_type = total.export(&[]).unwrap()[0].data_type().clone();
    let spills: Vec<_> = spills.iter().map(|state| cast(state, &state_type).unwrap()).collect();
    if let Some(results) = by_rank(&*function, &spills) {
        check(call, seed, &results, &all, &seen);
    }
}

#[test]
fn every_function_agrees_with_a_naive_one() {
    for call in CALLS {
        (0..100).for_each(|seed| run(call, seed));
    }
}

#[test]
fn groups_longer_than_a_page_agree_too() {
    let mut rng = Rng::with_seed(1);
    let rows: Vec<Row> = (0..90_000).map(|_| [Some(f64::from(rng.i32(..40_000) % 40_000)), Some(rng.f64())]).collect();
    let groups: Vec<u32> = rows.iter().map(|_| u32::from(rng.u8(..20) == 0)).collect();
    let mut seen = vec![Vec::new(); 2];
    groups.iter().zip(&rows).for_each(|(&group, row)| seen[group as usize].push(*row));
    for call in ["median(x)", "count(distinct x)", "corr(x, y)", "min(x, 21)"] {
        let (function, column_count) = parse(call).unwrap();
        let arguments = columns(&rows, column_count, true);
        let [mut partial, mut total] = [(); 2].map(|()| accumulator(&*function, &arguments).unwrap());
        partial.update(&groups, 2, &arguments).unwrap();
        total.merge(&[1, 0], 2, &partial.export(&[1, 0]).unwrap()).unwrap();
        check(call, 1, &total.finish(&[0, 1]).unwrap(), &[0, 1], &seen);
    }
}
