//! `--checkpoint`: a job that is killed or stopped goes on to the rows of an unbroken run.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::executor::block_on_stream;
use millrun::arrow::array::RecordBatch;
use millrun::{
    BoxError, Checkpoint, Emitter, EventTime, Input, Mapper, Output, Pipeline, ResultStream, Settings, Window,
};

use crate::background::sorted;
use crate::common::Scratch;

const KILLS: usize = 5;
const EVENTS: &str = "aggregate events.csv --follow --by k";
const TIME: &str = "--time t --time-unit s --idle never";

/// Rows out of order, some of them late or bad, and then one that closes all windows.
fn events(random: &mut fastrand::Rng, rows: i64, keys: u32) -> String {
    let mut row = |index: i64| {
        let behind = if random.u8(..) < 5 { random.i64(..0).rem_euclid(100) } else { random.i64(0..3) };
        let value = if random.u8(..) < 2 { "none".to_string() } else { random.u8(..).to_string() };
        format!("{},a rather long key {},{value}\n", 1000 + index * 400 / rows - behind, random.u32(..keys))
    };
    format!("t,k,v\n1000,first,1\n{}9999,last,1\n", (0..rows).map(&mut row).collect::<String>())
}

/// The rows of the parts, and those that were set aside. If rows replace each other, it keeps the last of each `key`.
fn results(scratch: &Scratch, key: Option<usize>) -> (Vec<String>, Vec<String>) {
    let parts = scratch.ok("for part in out/part-*; do tail -n +2 $part; done");
    let mut rows = Vec::from_iter(parts.lines().map(|row| row.replace(",revised", ",closed")));
    if let Some(key) = key {
        let key_of = |row: &str| row.split(',').take(key).collect::<String>();
        rows = BTreeMap::from_iter(rows.into_iter().map(|row| (key_of(&row), row))).into_values().collect();
    }
    rows.sort();
    (rows, sorted(&scratch.read("out/_rejected/bad-rows.csv")).into_iter().map(String::from).collect())
}

/// Kills `job` at random moments while its input grows, and gives it other thread counts.
fn survives_kills(seed: u64, job: &str, key: Option<usize>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (text, job) = (events(&mut random, 4000, 300), format!("{job} -o out"));
    let unbroken = Scratch::new(&[("events.csv", &text)]);
    unbroken.catch_up(&job);

    let scratch = Scratch::new(&[("events.csv", "")]);
    for (round, piece) in text.as_bytes().chunks(text.len().div_ceil(KILLS)).enumerate() {
        let (before, during) = piece.split_at(random.usize(100..piece.len()));
        scratch.append("events.csv", before);
        let (taken, threads) = (scratch.checkpoints_taken(), random.usize(1..=4));
        let mut running = scratch.start(&format!("{job} --threads {threads} --checkpoint ck --checkpoint-every 1ms"));
        // The others are killed about when they recover.
        if round % 2 == 1 {
            running.until(|| scratch.checkpoints_taken() > taken + 1);
        }
        scratch.append("events.csv", during);
        std::thread::sleep(Duration::from_millis(random.u64(..60)));
        running.kill();
    }
    scratch.catch_up(&job);
    let (expected, found) = (results(&unbroken, key), results(&scratch, key));
    assert!(expected.0.len() > 50 && expected.1.len() > 10);
    assert_eq!(found, expected);
    assert!(scratch.list("ck").len() < 40, "{:?}", scratch.list("ck"));
}

#[test]
fn tumbling_windows_survive_kills() {
    survives_kills(
        1,
        &format!("{EVENTS} {TIME} --window 50s --grace 0s --agg 'sum(v), median(v), max(k), count(distinct v)'"),
        None,
    );
}

#[test]
fn sliding_windows_in_their_grace_survive_kills() {
    survives_kills(
        2,
        &format!("{EVENTS} {TIME} --window 40s --slide 20s --grace 30s --agg 'count(*), sum(v)'"),
        Some(3),
    );
}

#[test]
fn sessions_survive_kills() {
    survives_kills(3, &format!("{EVENTS} {TIME} --session 30s --agg 'count(*), sum(v)'"), None);
}

#[test]
fn running_totals_survive_kills() {
    survives_kills(4, &format!("{EVENTS} --every 30ms --agg 'count(*), sum(v), approx_count_distinct(v)'"), Some(1));
}

#[test]
fn a_map_survives_kills() {
    survives_kills(5, "map events.csv --follow --select 't, k, v + 1 as w'", None);
}

/// Jobs with every kind of state, and what each prints for [`SECOND_HALF`] after a stop.
const RESUMED: [(&str, &str, &str); 4] = [
    (
        "totals",
        "--agg 'count(*) as n, sum(v) as s, median(v) as m'",
        "k,n,s,m\nb,2,9.5,4.75\nc,2,3.0,1.5\nz,1,0.0,0.0\n",
    ),
    (
        "top",
        "--time t --time-unit s --window 10s --agg 'sum(v) as s' --order-by 's desc' --limit 1",
        "window_start,window_end,k,s,window_state\n1970-01-01T00:00:10Z,1970-01-01T00:00:20Z,a,3.0,closed\n",
    ),
    (
        "having",
        "--time t --time-unit s --window 10s --agg 'count(*) as n' --having 'n = 1 and k = ''b''' ",
        "window_start,window_end,k,n,window_state\n1970-01-01T00:00:00Z,1970-01-01T00:00:10Z,b,2,revised\n",
    ),
    (
        "sessions",
        "--time t --time-unit s --session 20s --agg 'sum(v) as s' --having 's < 5'",
        "window_start,window_end,k,s,window_state\n1970-01-01T00:00:03Z,1970-01-01T00:00:32Z,c,3.0,closed\n",
    ),
];
const FIRST_HALF: &str = "t,k,v\n1,a,20\n2,b,2.5\n12,c,1\n15,a,3\n";
const SECOND_HALF: &str = "4,b,7\n3,c,2\n99,z,0\n";

fn sample_job(flags: &str) -> String {
    format!("{EVENTS} {}", flags.replace("''b''", r"'\''b'\''"))
}

fn samples() -> String {
    format!("{}/tests/data/checkpoints-v{}", env!("CARGO_MANIFEST_DIR"), millrun::CHECKPOINT_FORMAT)
}

#[test]
#[ignore = "it writes the samples of a new format version"]
fn write_the_samples() {
    for (name, flags, _) in RESUMED {
        let scratch = Scratch::new(&[("events.csv", FIRST_HALF)]);
        scratch.catch_up(&format!("{} --threads 2", sample_job(flags)));
        scratch.ok(&format!("mkdir -p '{0}'; cp -rT ck '{0}/{name}'", samples()));
    }
}

#[test]
fn the_stored_samples_of_the_format_resume() {
    for (name, flags, expected) in RESUMED {
        let scratch = Scratch::new(&[("events.csv", &format!("{FIRST_HALF}{SECOND_HALF}"))]);
        scratch.ok(&format!("cp -r '{}/{name}' ck", samples()));
        scratch.catch_up(&format!("{} --threads 3", sample_job(flags)));
        assert_eq!(sorted(&scratch.read(".stdout")), sorted(expected), "{name}");
    }
}

#[test]
fn a_stop_takes_a_checkpoint_and_emits_nothing_partial() {
    let scratch = Scratch::new(&[("events.csv", FIRST_HALF)]);
    let job = format!("{EVENTS} {TIME} --window 10s --agg 'count(*) as n' --checkpoint ck --checkpoint-every 1h");
    let mut running = scratch.start(&job);
    running.prints("b,1,closed");
    assert!(!running.stop().contains("partial") && scratch.checkpoints_taken() == 1);
    scratch.write(".stdout", "");
    scratch.append("events.csv", "16,a,1\n99,z,0\n");
    let mut running = scratch.start(&job);
    running.prints("c,1,closed");
    let printed = running.stop();
    assert_eq!(
        Vec::from_iter(printed.lines().filter_map(|row| Some(row.rsplit_once("Z,")?.1))),
        ["a,2,closed", "c,1,closed"]
    );
}

#[test]
fn a_stop_before_the_first_row_fixes_no_type() {
    let (scratch, job) = (Scratch::new(&[("t.csv", "")]), "aggregate t.csv --follow --agg 'max(v) as m'");
    let mut running = scratch.start(&format!("{job} --checkpoint ck"));
    running
        .until(|| scratch.path("ck/checkpoint.json").exists() && scratch.read("ck/checkpoint.json").contains("t.csv"));
    running.stop();
    scratch.append("t.csv", "v\nabc\n");
    scratch.catch_up(job);
    assert_eq!(scratch.read(".stdout"), "m\nm\nabc\n");
}

#[test]
fn totals_outlive_an_input_that_ends_and_keep_their_types() {
    let scratch = Scratch::new(&[]);
    let run = |rows: &str| {
        let job = "millrun aggregate - --every 1h --agg 'count(*) as n, sum(v) as s' --checkpoint ck -o out";
        scratch.ok(&format!("printf 'v\\n{rows}' | {job}; test -e out/_SUCCESS; tail -qn +2 out/part-*"))
    };
    assert_eq!(run("1\\n2\\n"), "2,3\n");
    assert_eq!(run("0.5\\n"), "2,3\n3,3.5\n");
    assert_eq!(run("1\\n"), "2,3\n3,3.5\n4,4.5\n");
}

#[test]
fn a_checkpoint_that_is_not_this_jobs_or_not_sound_or_not_free_is_refused() {
    let scratch = Scratch::new(&[("a.log", "to be\n"), ("b.log", "or not\n"), ("other/notes", "")]);
    let job = "wordcount a.log --follow -o out";
    scratch.catch_up(job);
    let refuses = |job: &str, words: &[&str]| {
        scratch.refuses(
            &format!("timeout 30 millrun {job} --checkpoint ck"),
            1,
            &[&["checkpoint in ck"], words].concat(),
        );
    };
    refuses("wordcount b.log --follow -o out", &["different job", "'a.log'", "'b.log'"]);
    refuses(&format!("{job} --keep-case"), &["different job", "lower case"]);
    refuses(&format!("{job} --window 1m"), &["different job"]);
    refuses("wordcount a.log --follow -o elsewhere", &["did not write to elsewhere"]);
    refuses("wordcount a.log --follow", &["different job", "a folder"]);
    scratch.refuses(&format!("millrun {job} --checkpoint new"), 1, &["out", "--overwrite"]);
    scratch.refuses(&format!("millrun {job} --checkpoint other"), 1, &["other holds notes"]);
    scratch.refuses("millrun wordcount a.log --follow -o both --checkpoint both/ck", 2, &["in the output folder"]);

    let taken = scratch.checkpoints_taken();
    let mut running = scratch.start(&format!("{job} --checkpoint ck --checkpoint-every 50ms"));
    running.until(|| scratch.checkpoints_taken() > taken);
    refuses(job, &["in use"]);
    running.stop();

    scratch.ok("cp -r ck sound; for file in ck/*.parquet; do printf X | dd of=$file bs=1 seek=9 conv=notrunc; done");
    refuses(job, &["damaged", ".parquet", "checksum"]);
    scratch.ok(r#"cp sound/* ck; sed -i 's/"format":1,/"format":2,/' ck/checkpoint.json"#);
    refuses(job, &["version 2", "version 1"]);
    assert_eq!(scratch.ok("cat out/part-*"), "be\t1\nto\t1\n");
}

#[test]
fn overwrite_replaces_another_jobs_output_but_never_the_jobs_own() {
    let old_rows = "source,line,reason,record\nold,1,,\n";
    let scratch = Scratch::new(&[("t.csv", "v\n1\nx\n"), ("out/part-r-00000", "old\n"), ("bad.csv", old_rows)]);
    for _ in 0..2 {
        scratch.catch_up("map t.csv --follow --select 'v + 1 as w' -o out --bad-rows bad.csv --overwrite");
        scratch.append("t.csv", "2\ny\n");
    }
    assert_eq!(scratch.ok("cat out/part-*; cut -d, -f2 bad.csv"), "w\n2\nw\n3\nline\n3\n5\n");
}

#[test]
fn a_bounded_job_runs_again_and_replaces_only_what_it_wrote() {
    let scratch = Scratch::new(&[("a.txt", "a\n")]);
    let job = "millrun wordcount a.txt --checkpoint ck -o out";
    assert_eq!(scratch.ok(&format!("{job}; echo a >> a.txt; {job}; cat out/part-*")), "a\t2\n");
    scratch.refuses(&format!("millrun wordcount a.txt -o out --overwrite; {job}"), 1, &["already exists"]);
}

#[test]
fn a_users_reducer_gets_the_values_of_earlier_runs_in_their_order() {
    let scratch = Scratch::new(&[("t.csv", "t,k,v\n")]);
    for (threads, rows) in [(3, "1,a,1\n1,b,2\n"), (1, "2,a,3\n"), (2, "3,a,5\n99,z,0\n")] {
        scratch.append("t.csv", rows);
        let time = EventTime::of("t").unit(millrun::arrow::datatypes::TimeUnit::Second);
        let job = Pipeline::read(Input::new(scratch.path("t.csv")).follow())
            .event_time(time)
            .records::<String, i64>("k", "v")
            .window(Window::tumbling(Duration::from_secs(10)))
            .reduce(|key, values, out| out.emit(key, values.fold(0_i64, |digits, value| digits * 10 + value)))
            .write(Output::dir(scratch.path("out")));
        let running = job.threads(threads).checkpoint(Checkpoint::new(scratch.path("ck"))).start().unwrap();
        running.context().stop();
        running.wait().unwrap();
    }
    assert_eq!(scratch.ok("cat out/part-* | cut -f3,4"), "a\t135\nb\t2\n");
}

#[test]
fn a_job_that_can_be_resumed_can_be_explained() {
    let scratch = Scratch::new(&[("a.log", "to be\n")]);
    let job = "wordcount a.log --follow -o out";
    scratch.catch_up(job);
    let before = scratch.ok("ls -AR ck out");
    assert!(scratch.ok(&format!("millrun {job} --checkpoint ck --explain")).contains("sink"));
    assert_eq!(scratch.ok("ls -AR ck out"), before);
}

/// Gives its lines only when it is cleaned up.
#[derive(Clone, Default)]
struct Hoarder(Vec<String>);

impl Mapper for Hoarder {
    type Input = String;
    type Key = String;
    type Value = i64;

    fn map(&mut self, line: &str, _: &mut Emitter<String, i64>) -> Result<(), BoxError> {
        self.0.push(line.into());
        Ok(())
    }

    fn cleanup(&mut self, out: &mut Emitter<String, i64>) -> Result<(), BoxError> {
        self.0.iter().for_each(|line| out.emit(line, 1_i64));
        Ok(())
    }
}

#[test]
fn what_a_mapper_holds_back_is_not_lost_at_a_checkpoint() {
    for (reduces, expected) in [(false, "a\t1\na\t1\nb\t1\n"), (true, "a\t2\nb\t1\n")] {
        let scratch = Scratch::new(&[]);
        for lines in ["a\na\n", "b\n", ""] {
            scratch.append("a.log", lines);
            let mut records = Pipeline::read(Input::text(scratch.path("a.log")).follow()).map_with(Hoarder::default());
            if reduces {
                records = records.reduce(|key, values, out| out.emit(key, values.sum::<i64>()));
            }
            let job = records.write(Output::dir(scratch.path("out"))).threads(2);
            let running = job.checkpoint(Checkpoint::new(scratch.path("ck"))).start().unwrap();
            running.context().stop();
            running.wait().unwrap();
        }
        assert_eq!(scratch.ok("cat out/part-*"), expected);
    }
}

#[test]
fn a_checkpoint_waits_until_the_results_that_it_covers_are_taken() {
    let scratch = Scratch::new(&[("a.log", "a\n")]);
    let start = || {
        let settings = Settings { checkpoint: Some(Checkpoint::new(scratch.path("ck"))), ..Settings::default() };
        let results = Pipeline::read(Input::text(scratch.path("a.log")).follow()).stream_with(settings).unwrap();
        results.context().stop();
        results
    };
    let rows = |results: ResultStream<RecordBatch>| block_on_stream(results).map(|batch| batch.unwrap().num_rows());
    let untaken = start();
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(scratch.checkpoints_taken(), 0);
    assert_eq!((rows(untaken).sum::<usize>(), rows(start()).sum::<usize>()), (1, 0));
}
