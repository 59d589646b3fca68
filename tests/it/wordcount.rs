use std::collections::BTreeMap;

use millrun::{Input, Pipeline, Settings, Words, count, counter};

use crate::common::Scratch;

#[test]
fn counts_equal_a_naive_count_for_any_threads_and_batch_size() {
    let mut random = fastrand::Rng::with_seed(2);
    let pieces = ["a", "B", "the", "Été", "ЖУК", "unquestionably", " ", " ", "\t", "\n", "\r\n", "\r", "\u{a0}"];
    for _ in 0..25 {
        let (scratch, mut expected) = (Scratch::new(&[]), BTreeMap::new());
        for file in 0..random.usize(1..4) {
            let text: String = (0..random.usize(..1500)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            text.split_whitespace().for_each(|word| *expected.entry(word.to_lowercase()).or_insert(0_i64) += 1);
            scratch.write(&format!("in/{file}"), text);
        }
        let expected = Vec::from_iter(expected);
        let batch_bytes = Some([1, 7, 100, 1 << 16][random.usize(..4)] + random.usize(..20));
        let settings = Settings { threads: Some(random.usize(1..6)), batch_bytes, ..Settings::default() };
        let read = || Pipeline::read(Input::text(scratch.path("in")));

        let columns = read().map(Words::lowercase()).key_by("word").order_by("word").aggregate([count()]);
        let counted =
            columns.records::<String, i64>("word", "count").to_vec().settings(settings.clone()).run().unwrap();
        assert_eq!(counted.rows, expected);
        assert_eq!(counted.stats.get(counter::REDUCE_GROUPS), expected.len() as u64);

        let words =
            read().flat_map(|line, out| line.split_whitespace().for_each(|w| out.emit(w.to_lowercase(), 1_i64)));
        let words = if random.bool() { words.combine(|a, b| a + b) } else { words };
        let sums = words.reduce(|word, counts, out| out.emit(word, counts.sum::<i64>()));
        assert_eq!(sums.to_vec().settings(settings).run().unwrap().rows, expected);
    }
}

#[test]
fn flags_pick_words_and_parts() {
    let scratch = Scratch::new(&[("a.txt", "Pear, fig; Fig zest\npear 7\n"), ("t.csv", "id,note\n1,\"b a, b\"\n2,\n")]);
    assert_eq!(scratch.ok("millrun wordcount a.txt --words unicode --top 2"), "fig\t2\npear\t2\n");
    assert_eq!(scratch.ok("millrun wordcount - --keep-case < a.txt | head -2"), "7\t1\nFig\t1\n");
    assert_eq!(scratch.ok("millrun wordcount t.csv --column NOTE"), "a,\t1\nb\t2\n");
    scratch.ok("millrun wordcount a.txt --words unicode --partition a-f,G-P -o out");
    assert_eq!(scratch.list("out"), ["_SUCCESS", "part-r-00000", "part-r-00001", "part-r-00002"]);
    assert_eq!(scratch.ok("head -q out/part*"), "fig\t2\npear\t2\n7\t1\nzest\t1\n");
}

#[test]
fn stats_and_explain_show_the_stages() {
    let scratch = Scratch::new(&[("a.txt", "a b a\nc\n")]);
    let stats = scratch.run("millrun wordcount a.txt --stats").stderr;
    for line in ["input rows: 2", "map input rows: 2", "map output rows: 4", "reduce groups: 3", "output rows: 3"] {
        assert!(stats.lines().any(|own| own == line), "{line} is not in {stats}");
    }
    let plan = scratch.ok("millrun wordcount a.txt --explain -o out");
    assert!(["map", "combiner", "partitioner", "reducer"].iter().all(|role| plan.contains(role)), "{plan}");
    assert_eq!(scratch.list("."), ["a.txt"]);
}

#[test]
fn a_failure_names_its_cause_and_leaves_earlier_output_alone() {
    let scratch = Scratch::new(&[("good.txt", "a\n")]);
    scratch.write("old.txt", b"fine\nna\xefve\n");
    scratch.ok(
        "millrun wordcount good.txt -o out; seq 50000 > many.txt; gzip < many.txt > whole; head -c 5000 whole > cut.gz",
    );
    let before = scratch.list(".");
    scratch.refuses("millrun wordcount good.txt -o out", 1, &["out", "--overwrite"]);
    scratch.refuses("millrun wordcount gone.txt -o out --overwrite", 1, &["gone.txt"]);
    scratch.refuses("millrun wordcount old.txt -o out --overwrite", 1, &["old.txt", "line 2", "--encoding"]);
    scratch.refuses("millrun wordcount cut.gz -o out --overwrite", 1, &["cut.gz"]);
    scratch.refuses("ulimit -f 8; millrun wordcount many.txt -o out --overwrite", 1, &["out", "too large"]);
    scratch.refuses("millrun wordcount good.txt --partition l-a", 2, &["l-a"]);
    assert_eq!((scratch.list("."), scratch.read("out/part-r-00000")), (before, "a\t1\n".to_string()));
}

#[test]
fn a_signal_ends_a_batch_job_without_output() {
    let scratch = Scratch::new(&[]);
    // The write returns only once the job has read most of it, and so has begun.
    let script = "mkfifo pipe; millrun wordcount pipe -o out & exec 3> pipe; seq 200000 >&3; kill -TERM $!; wait $!";
    scratch.refuses(script, 1, &["cancelled"]);
    assert_eq!(scratch.list("."), ["pipe"]);
}
