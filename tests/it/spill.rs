//! Jobs that outgrow their memory: the same results, and nothing left behind.
//!
//! Rows are wide, so that a few of them fill the least memory that a job can have.

use std::sync::Arc;

use millrun::arrow::array::{ArrayRef, ListArray, RecordBatch, StringArray};
use millrun::arrow::datatypes::Int32Type;
use millrun::{Input, Pipeline, Records, counter};
use parquet::arrow::ArrowWriter;
use parquet::file::metadata::KeyValue;

use crate::common::Scratch;

const LEAST_MEMORY: usize = 32 << 20;

/// A folder with `t.csv`, whose rows have about 1 KB, and an empty `spill`.
fn wide_table(seed: u64, rows: usize) -> Scratch {
    let (mut random, padding) = (fastrand::Rng::with_seed(seed), "x".repeat(1000));
    let mut row = |_| {
        let (key, group) = (random.u32(..40_000), random.u8(..3));
        let value = if random.u8(..10) == 0 { String::new() } else { random.i32(-99..99).to_string() };
        format!("{key}{padding},{group},{value},{}\n", random.u16(..))
    };
    let scratch = Scratch::new(&[("t.csv", &format!("k,g,v,w\n{}", (0..rows).map(&mut row).collect::<String>()))]);
    scratch.ok("mkdir spill");
    scratch
}

/// Checks that `command` spills in little memory, and gives what it gives in plenty.
#[track_caller]
fn check_independent_of_memory(scratch: &Scratch, command: &str) {
    let [tight, ample] = ["--memory 32MiB --threads 2", "--memory 2GiB --threads 3"].map(|resources| {
        let ran = scratch.run(&format!("millrun {command} {resources} --temp-dir spill --stats | cksum"));
        assert_eq!(ran.status, Some(0), "{command} {resources}: {ran:?}");
        (ran.stdout, ran.stderr.contains("spilled bytes: 0\n"))
    });
    assert_eq!((tight.0, tight.1, ample.1), (ample.0, false, true), "{command}");
    assert!(scratch.list("spill").is_empty());
}

#[test]
fn sorts_and_word_counts_do_not_depend_on_memory() {
    let scratch = wide_table(1, 20_000);
    for command in [
        "wordcount t.csv --column k",
        "sort t.csv --format text",
        "sort t.csv --by 'g, v desc'",
        "sort t.csv --by k --unique",
    ] {
        check_independent_of_memory(&scratch, command);
    }
}

#[test]
fn aggregates_do_not_depend_on_memory() {
    let scratch = wide_table(2, 10_000);
    let every = "count(*), count(v), count(distinct v), sum(v), min(v), max(w), avg(v), round(stddev(v), 4), \
        round(variance(v), 4), round(corr(v, w), 4) + 2, median(v), quantile(w, 0.25), arg_min(g, w), arg_max(g, w), \
        max(v, 2), min(w, 2), approx_count_distinct(w)";
    check_independent_of_memory(&scratch, &format!("aggregate t.csv --by k --agg '{every}' --order-by 'sum(v) desc'"));
    check_independent_of_memory(&scratch, "aggregate t.csv --by g --agg 'count(distinct k), median(w)' --order-by g");
}

#[test]
fn the_median_of_more_values_than_memory_is_exact() {
    let values = (0..1_500_001_i64).map(|n| ((), n * 7919 % 1_500_001));
    let median = Records::from_iter(values).columns(["v"]).key_by("").aggregate(["median(v) as m"]);
    let result = median.records::<(), f64>("", "m").to_vec().memory(LEAST_MEMORY).run().unwrap();
    assert!(result.stats.get(counter::SPILLED_BYTES) > 0);
    assert_eq!(result.rows, [((), 750_000.0)]);
}

#[test]
fn users_reducers_do_not_depend_on_memory() {
    let scratch = wide_table(3, 18_000);
    for combines in [false, true] {
        let [tight, ample] = [LEAST_MEMORY, 2 << 30].map(|memory| {
            let records = Pipeline::read(Input::new(scratch.path("t.csv"))).records::<String, i64>("k", "w");
            let records = if combines { records.combine(|a, b| a + b) } else { records };
            let lists = records.reducers(2).reduce(|key, values, out| {
                out.emit(key.split('x').next().unwrap(), format!("{:?}", values.collect::<Vec<_>>()));
            });
            lists.to_vec().memory(memory).threads(2).run().unwrap()
        });
        assert!(tight.stats.get(counter::SPILLED_BYTES) > 0 && ample.stats.get(counter::SPILLED_BYTES) == 0);
        assert!(tight.rows == ample.rows && tight.rows.len() > 10_000);
    }
}

#[test]
fn one_key_with_more_values_than_memory_streams_through_its_reducer_in_order() {
    let (count, padding) = (10_000, vec![7_u8; 4096]);
    let in_order = Records::from_iter((0..count).map(move |n| ("key", (n, padding.clone()))))
        .reduce(move |key, values, out| out.emit(key, values.map(|(n, _)| n).eq(0..count)));
    let result = in_order.to_vec().memory(LEAST_MEMORY).run().unwrap();
    assert!(result.stats.get(counter::SPILLED_BYTES) > LEAST_MEMORY as u64 / 2);
    assert_eq!(result.rows, [("key".to_string(), true)]);
}

#[test]
fn parquet_whose_pages_do_not_fit_together_is_read_a_column_at_a_time() {
    let (rows, scratch) = (3000, Scratch::new(&[]));
    let text = |column: usize| {
        let value = |row: usize| (row % 7 != column).then(|| format!("{:0300}", row % (3 + 900 * column)));
        (format!("t{column}"), Arc::new(StringArray::from_iter((0..rows).map(value))) as ArrayRef)
    };
    let lists =
        ListArray::from_iter_primitive::<Int32Type, _, _>((0..rows).map(|row| Some(vec![Some(row as i32); row % 3])));
    let batch = RecordBatch::try_from_iter((0..14).map(text).chain([("lists".into(), Arc::new(lists) as _)])).unwrap();
    let file = std::fs::File::create(scratch.path("t.parquet")).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), None).unwrap();
    writer.write(&batch).and_then(|()| writer.close()).unwrap();
    scratch.ok("mkdir spill");
    check_independent_of_memory(&scratch, "map t.parquet");
    scratch.refuses(
        "ulimit -f 100; millrun map t.parquet --memory 32MiB --threads 2 --temp-dir spill",
        1,
        &["millrun: spilling to spill"],
    );
}

#[test]
fn a_window_a_footer_or_a_width_that_does_not_fit_is_refused_by_name() {
    let scratch = Scratch::new(&[]);
    // A zstd frame that has a window of 128 MiB, and one raw block.
    scratch.write("long.txt.zst", b"\x28\xb5\x2f\xfd\x00\x88\x11\x00\x00a\n");
    scratch.refuses("millrun sort long.txt.zst --memory 128MiB", 1, &["long.txt.zst", "too large for --memory"]);
    assert_eq!(scratch.ok("millrun sort long.txt.zst --memory 256MiB"), "a\n");

    let batch = RecordBatch::try_from_iter([("a", Arc::new(StringArray::from(vec!["x"])) as ArrayRef)]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.append_key_value_metadata(KeyValue::new("note".into(), "x".repeat(7 << 20)));
    writer.write(&batch).unwrap();
    scratch.write("t.parquet", writer.into_inner().unwrap());
    scratch.refuses(
        "millrun map t.parquet --memory 32MiB",
        1,
        &["t.parquet", "footer of 8 MiB is too large for --memory"],
    );
    assert_eq!(scratch.ok("millrun map t.parquet --memory 128MiB"), "a\nx\n");

    scratch.ok("(seq -s, -f c%g 4100; seq -s, 4100) > wide.csv");
    scratch.refuses("millrun map wide.csv --memory 32MiB -o wide.parquet", 2, &["room to write 4096 columns"]);
}

#[test]
fn a_record_that_is_too_large_is_refused_by_name() {
    let scratch = Scratch::new(&[("a.txt", &format!("a\n{}\n", "x".repeat(6 << 20)))]);
    scratch.refuses("millrun sort a.txt --memory 32MiB", 1, &["a.txt", "line 2", "--memory"]);
    scratch.refuses("millrun sort a.txt --memory 31MiB", 2, &["--memory", "32 MiB"]);
}

#[test]
fn a_full_disk_at_any_write_leaves_earlier_output_untouched() {
    let scratch = wide_table(4, 20_000);
    scratch.ok("echo earlier | millrun sort - -o out");
    for command in ["sort t.csv --format text", "wordcount t.csv --column k"] {
        // A limit on the size of files fails the write that crosses it: first those to spill files, then to the output.
        let mut failed_at = Vec::new();
        for kibibytes in [0, 100, 300, 700, 3000, 14_000] {
            let ran = scratch.run(&format!(
                "ulimit -f {kibibytes}; millrun {command} --memory 32MiB --threads 2 --temp-dir spill -o out --overwrite"
            ));
            assert!(ran.status == Some(1) && ran.stderr.contains("too large"), "{command}, {kibibytes}: {ran:?}");
            failed_at.push(ran.stderr.contains("spilling to spill (--temp-dir"));
            assert_eq!(scratch.ok("ls -A . spill; cat out/*"), ".:\nout\nspill\nt.csv\n\nspill:\nearlier\n");
        }
        assert!(failed_at[..4] == [true; 4], "{command}: {failed_at:?}");
    }
}

#[test]
fn an_interrupted_or_killed_job_leaves_no_output_and_no_spill_files() {
    let scratch = wide_table(5, 20_000);
    // With job control on, the shell does not make a job in the background ignore Ctrl-C.
    let script = |signal| {
        format!(
            "set -m; mkfifo pipe; millrun sort pipe --memory 32MiB --temp-dir spill -o out &
             exec 3> pipe; cat t.csv >&3; rm pipe; kill -{signal} $!; wait $!"
        )
    };
    scratch.refuses(&script("INT"), 1, &["cancelled"]);
    assert_eq!(scratch.ok("ls -A . spill"), ".:\nspill\nt.csv\n\nspill:\n");
    scratch.refuses(&script("KILL"), 128 + 9, &[]);
    assert_eq!(scratch.ok("echo a | millrun sort - -o out; ls -A . spill"), ".:\nout\nspill\nt.csv\n\nspill:\n");
}
