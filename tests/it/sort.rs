//! `sort`, for lines and for tables.

use millrun::{Input, Pipeline, Settings, Sort};

use crate::common::Scratch;

#[test]
fn tables_sort_by_value_and_keep_their_spelling() {
    let scratch = Scratch::new(&[("t.csv", "k,v\n2.0,a\n,b\n10,c\n2,d\n-1e1,e\n")]);
    scratch.prints(&[
        ("millrun sort t.csv --by k", "k,v|-1e1,e|2.0,a|2,d|10,c|,b"),
        ("millrun sort t.csv --by 'k desc nulls first' --limit 3", "k,v|,b|10,c|2.0,a"),
        ("millrun sort t.csv --by 'abs(k) desc' --unique", "k,v|10,c|2.0,a|,b"),
        ("millrun sort t.csv --by '2 desc' --where 'k > 0'", "k,v|2,d|10,c|2.0,a"),
        ("millrun sort t.csv --limit 0", "k,v"),
        ("millrun sort t.csv -o t.parquet; millrun map t.parquet --select v", "v|e|a|d|c|b"),
    ]);
    scratch.refuses("millrun sort t.csv --by 3", 2, &["column 3"]);
}

#[test]
fn lines_sort_by_their_bytes() {
    let scratch = Scratch::new(&[("a.txt", "b\r\n\né,\"\n10\nB"), ("b", "9\nb\n")]);
    scratch.prints(&[
        ("millrun sort a.txt b", "|10|9|B|b|b|é,\""),
        ("millrun sort a.txt - --unique < b", "|10|9|B|b|é,\""),
        ("millrun sort a.txt --by 'length(line) desc' --limit 2", "é,\"|10"),
        ("millrun sort b -o b --overwrite; cat b", "9|b"),
    ]);
}

#[test]
fn parts_are_even_and_in_total_order_under_skew() {
    let scratch = Scratch::new(&[]);
    scratch.ok("(seq 3000 | rev; seq 9000 | sed 's/.*/5/') > a.txt; millrun sort a.txt --reducers 4 -o out");
    assert_eq!(scratch.ok("cat out/part*"), scratch.ok("sort a.txt"));
    scratch.prints(&[("for part in out/part*; do wc -l < $part; done", "3000|3000|3000|3000")]);
}

#[test]
fn a_sort_equals_a_stable_sort_for_any_threads_and_batch_size() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..20 {
        let row =
            |index| (format!("{}{}", "x".repeat(random.usize(1..3) * 9), random.u8(..4)), random.i64(-3..3), index);
        let mut rows: Vec<(String, i64, i64)> = (0..400).map(row).collect();
        let text: String = rows.iter().map(|(name, n, index)| format!("{name},{n},{index}\n")).collect();
        let scratch = Scratch::new(&[("t.csv", &format!("name,n,index\n{text}"))]);

        let mut order = Sort::by("name, n desc").parts(random.usize(1..4));
        rows.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        if random.bool() {
            order = order.unique();
            rows.dedup_by(|a, b| (&a.0, a.1) == (&b.0, b.1));
        }
        if let Some(limit) = random.bool().then(|| random.usize(..60)) {
            order = order.limit(limit);
            rows.truncate(limit);
        }
        let (threads, batch_bytes) = (Some(random.usize(1..5)), Some(random.usize(50..3000)));
        let sorted = Pipeline::read(Input::new(scratch.path("t.csv"))).sort(order).records::<i64, ()>("index", "");
        let sorted = sorted.to_vec().settings(Settings { threads, batch_bytes, ..Settings::default() }).run().unwrap();
        assert_eq!(sorted.rows, Vec::from_iter(rows.into_iter().map(|row| (row.2, ()))));
    }
}

#[test]
fn a_limit_that_skips_rows_of_parquet_keeps_the_first_of_the_whole_order() {
    let row = |id: u32| match id % 1000 {
        7 => format!("{id},,t{}\n", id / 9),
        _ => format!("{id},{}.5,t{}\n", id / 3 + id * 7919 % 100, id / 9),
    };
    let scratch = Scratch::new(&[("t.csv", &format!("id,v,t\n{}", String::from_iter((0..60_000).map(row))))]);
    scratch.ok("millrun map t.csv -o t.parquet");
    for order in ["v", "'v nulls first'", "'v desc'", "t --unique"] {
        let limited = scratch.run(&format!("millrun sort t.parquet --by {order} --limit 70 --threads 2")).stdout;
        let whole = scratch.run(&format!("millrun sort t.parquet --by {order} | head -n 71")).stdout;
        assert_eq!((limited.lines().count(), limited), (71, whole), "{order}");
    }
    for failing in ["id --where 'v::int >= 0 or t::int > 0'", "'id, coalesce(v, t::int)'"] {
        let sort =
            format!("millrun sort t.parquet --by {failing} --limit 1 --bad-rows bad.csv --overwrite > /dev/null");
        scratch.prints(&[(&format!("{sort}; grep -c t.parquet bad.csv"), "60")]);
    }
}
