//! Jobs on Spark give what they give on one machine. These tests run the real driver and real tasks on a stand-in for
//! `spark-submit`; those in `real` need `scripts/with-cluster`.

mod library;
mod real;
#[cfg(feature = "s3")]
mod s3;

use std::fmt::Write;

use crate::common::Scratch;

/// Lets a script use the stand-in, with several splits of each input.
const STAND_IN: &str = "export PATH=$PWD/bin:$PATH; spark='--spark stand-in --split-size 30KB'";

/// Text, and a table whose notes span lines and whose prices are whole until late.
fn data(rows: usize) -> Scratch {
    let mut random = fastrand::Rng::with_seed(8);
    let (mut text, mut table) = (String::new(), String::from("id,city,price,time,note\n"));
    for row in 0..rows {
        let mut word = || format!("{}{}", random.alphabetic(), "aé".repeat(random.usize(..9)));
        writeln!(text, "{} {} {}", word(), word(), word()).unwrap();
        let (city, price) = (word(), format!("{}{}", random.u8(..), if row + 9 == rows { ".5" } else { "" }));
        let note = ["\"\n1,x,1,1,\"\"\n2,y,2,2,z\"", "plain"][row % 2];
        writeln!(table, "{row},{city},{price},{},{note}", row * 7 % 1000).unwrap();
    }
    let stand_in = include_str!("spark_submit.py");
    let scratch = Scratch::new(&[("words.txt", &text), ("sales.csv", &table), ("bin/spark-submit", stand_in)]);
    scratch.ok("chmod +x bin/spark-submit");
    scratch
}

/// Runs `millrun JOB` here and with `$spark`, each with its own `$out`, and compares what they write and count.
#[track_caller]
fn compare(scratch: &Scratch, setup: &str, job: &str) {
    let run = |side: &str, flags: &str| {
        let folders = format!("rm -rf {side}; mkdir {side}; out={side}/out");
        let ran = scratch.run(&format!("{setup}; {folders}; millrun {job} --stats {flags} > {side}/printed"));
        assert_eq!(ran.status, Some(0), "{job} {flags}: {ran:?}");
        ran.stderr
    };
    let (local, cluster) = (run("local", ""), run("cluster", "$spark"));
    scratch.ok(&format!("diff -r local cluster | head -20 >&2 # {job}"));
    let counts = |stats: &str| {
        let is_fixed = |line: &&str| ["input", "output", "bad", "reduce"].iter().any(|name| line.starts_with(name));
        Vec::from_iter(stats.lines().filter(is_fixed).map(String::from))
    };
    assert_eq!(counts(&local), counts(&cluster), "{job}");
    assert!(cluster.contains("shuffled bytes"), "{cluster}");
}

#[test]
fn words_are_counted_alike() {
    let scratch = data(3000);
    for job in ["--partition a-l -o $out", "--top 7 --threads 2", "--reducers 5 -o $out.txt --threads 1"] {
        compare(&scratch, STAND_IN, &format!("wordcount words.txt {job}"));
    }
    scratch.ok("gzip -k words.txt; : > empty.txt");
    compare(&scratch, STAND_IN, "wordcount words.txt.gz empty.txt words.txt -o $out");
    compare(&scratch, STAND_IN, "wordcount empty.txt --reducers 2 -o $out");
}

#[test]
fn tables_are_aggregated_alike_though_quotes_span_splits_and_a_type_widens_late() {
    let scratch = data(9000);
    let by_city = "--by city --agg 'count(*) as n, sum(price), median(id), count(distinct note)' --order-by 'n desc'";
    let setup = STAND_IN.replace("30KB", "140KB");
    compare(&scratch, &setup, &format!("aggregate sales.csv {by_city} --reducers 3 -o $out"));
    compare(&scratch, &setup, "sort sales.csv --by '3 desc' --limit 5");
    compare(&scratch, &setup, "aggregate sales.csv --agg 'count(*), max(price)' --where 'id < 0'");
}

#[test]
fn windows_over_files_are_alike() {
    let (scratch, timed) =
        (data(1500), "aggregate sales.csv --time time --time-unit s --by city --agg 'count(*) as n'");
    for windows in ["--window 100s --slide 50s --order-by n", "--session 9s --order-by n", "--window 5m --limit 2"] {
        compare(&scratch, STAND_IN, &format!("{timed} {windows}"));
    }
}

#[test]
fn sorts_are_stable_and_have_equal_parts() {
    let scratch = data(1500);
    compare(&scratch, STAND_IN, "sort words.txt words.txt --reducers 4 -o $out");
    for order in ["'price desc' --reducers 3 -o $out", "city --unique", "time --limit 11 -o $out.jsonl"] {
        compare(&scratch, STAND_IN, &format!("sort sales.csv --by {order}"));
    }
}

#[test]
fn a_map_keeps_its_order_in_every_format() {
    let scratch = data(1500);
    scratch.write("cities.csv", "city,size\na,1\nB,2\n");
    compare(&scratch, STAND_IN, "map sales.csv --lookup cities.csv --on city --where 'price > 9' -o $out");
    compare(&scratch, STAND_IN, "map sales.csv --select 'id, id % 3 as third' --partition-by third -o $out");
    let setup = format!("{STAND_IN}; millrun map sales.csv $spark -o sales.parquet --overwrite");
    scratch.ok(&format!(
        "{setup}; millrun map sales.csv -o sales.arrow; millrun map sales.parquet | cmp - <(millrun map sales.arrow)"
    ));
    compare(&scratch, &STAND_IN.replace("30KB", "5KB"), "map sales.parquet sales.arrow");
}

#[test]
fn a_bad_row_is_named_by_its_line_or_set_aside_once() {
    let scratch = data(1500);
    scratch.ok("echo 7,x,oops,1,y >> sales.csv");
    let job = "aggregate sales.csv --agg 'sum(price)'";
    let local = scratch.run(&format!("millrun {job}")).stderr;
    assert!(local.contains("line 3002"), "{local}");
    assert_eq!(scratch.run(&format!("{STAND_IN}; millrun {job} $spark -o new/out")).stderr, local);
    assert!(!scratch.path("new").exists());
    compare(&scratch, STAND_IN, &format!("{job} --bad-rows $out.csv"));
}

#[test]
fn what_a_cluster_cannot_do_is_refused_with_advice() {
    let scratch = data(10);
    let refuses = |job: &str, status, words: &[&str]| scratch.refuses(&format!("{STAND_IN}; {job}"), status, words);
    refuses("echo a | millrun wordcount - $spark", 2, &["standard input", "shared file system"]);
    refuses("millrun wordcount listen://127.0.0.1:0 $spark", 2, &["a stream", "leave out --spark"]);
    refuses("millrun wordcount words.txt -o hdfs://name/out $spark", 2, &["mount HDFS"]);
    refuses(
        "m=$(type -P millrun); PATH=/nowhere SPARK_HOME= $m wordcount words.txt $spark",
        1,
        &["pip install pyspark"],
    );
    refuses("millrun wordcount words.txt -o bin $spark", 1, &["not a job's part"]);
    refuses("millrun sort words.txt $spark --spark-log log --spark-conf 'before=exit 3'", 1, &["Spark failed", "log"]);
    let unseen = ["an executor can't see", "same path"];
    refuses("millrun sort words.txt -o out $spark --spark-conf 'before=rm -r .millrun-*'", 1, &unseen);
    refuses("millrun sort words.txt $spark --spark-conf 'before=rm words.txt'", 1, &unseen);
}

#[test]
fn a_signal_ends_spark_and_leaves_nothing() {
    let scratch = data(10);
    let job = "millrun sort words.txt -o out $spark --spark-conf 'before=touch began; sleep 60'";
    let ran = scratch.run(&format!("{STAND_IN}; {job} & until [ -e began ]; do sleep 0.02; done; kill $!; wait $!"));
    assert!(ran.stderr.contains("cancelled"), "{ran:?}");
    assert_eq!(scratch.list(""), ["began", "bin", "sales.csv", "words.txt"]);
}

#[cfg(not(feature = "s3"))]
#[test]
fn a_build_without_s3_says_how_to_get_it() {
    for job in ["s3://bucket/in", "words.txt -o s3://bucket/out"] {
        data(1).refuses(&format!("millrun wordcount {job}"), 2, &["--features s3"]);
    }
}
