//! `--follow`: files that grow, appear and are rotated, while the job runs and while it is down.

use std::time::Duration;

use millrun::{Clock, Input, Output, Pipeline, Settings};

use crate::background::sorted;
use crate::common::Scratch;

/// Each moves `in/app.log` away, and leaves room for the next.
const ROTATIONS: [&str; 8] = [
    "mv app.log app.log.1",
    "mv app.log old",
    "mv app.log app.log.1; gzip app.log.1",
    "gzip -c app.log > app.log-20260113.gz; rm app.log",
    "cp app.log app.log.1; : > app.log",
    "cp app.log app-1.log; : > app.log",
    "gzip -c app.log > app.log.1.gz; : > app.log",
    "cp app.log app.log.1; rm app.log",
];

/// Runs `test` for each rotation and each way to name the file, all at once.
fn for_each_rotation(test: impl Fn(&Scratch, &str, &str) + Sync) {
    std::thread::scope(|scope| {
        for (rotation, path) in ROTATIONS.into_iter().flat_map(|rotation| [(rotation, "in/app.log"), (rotation, "in")])
        {
            let (test, name) = (&test, format!("{rotation}, following {path}"));
            let run = move || {
                test(
                    &Scratch::new(&[("in/app.log", "first\n")]),
                    rotation,
                    &format!("map {path} --follow --format text"),
                )
            };
            std::thread::Builder::new().name(name).spawn_scoped(scope, run).unwrap();
        }
    });
}

#[test]
fn a_rotated_file_is_read_to_its_end_and_only_once() {
    for_each_rotation(|scratch, rotation, command| {
        let mut job = scratch.start(command);
        job.prints("first\n");
        scratch.ok(&format!("cd in; echo unread >> app.log; {rotation}; echo new >> app.log"));
        job.prints("new\n");
        job.prints("unread\n");
        assert_eq!(sorted(&job.stop()), ["first", "new", "unread"]);
    });
}

#[test]
fn a_rotation_while_the_job_is_down_keeps_the_order_and_a_half_written_line() {
    for_each_rotation(|scratch, rotation, command| {
        scratch.append("in/app.log", "un");
        scratch.catch_up(command);
        scratch.ok(&format!("cd in; echo read >> app.log; {rotation}; echo first >> app.log"));
        scratch.catch_up(command);
        assert_eq!(scratch.read(".stdout"), "first\nunread\nfirst\n");
    });
}

#[test]
fn rotations_that_were_never_seen_are_read_and_those_from_before_the_job_are_not() {
    let scratch = Scratch::new(&[("app.log", "b\n"), ("app.log.1", "a\n")]);
    scratch.catch_up("map app.log --follow");
    scratch.ok(
        "gzip -c app.log.1 > app.log.3.gz; mv app.log app.log.2; rm app.log.1; echo c > app.log.1; echo d > app.log",
    );
    scratch.catch_up("map app.log --follow");
    assert_eq!(scratch.read(".stdout"), "b\nc\nd\n");
}

#[test]
fn a_short_file_that_was_replaced_is_new_but_not_one_whose_folder_was_copied() {
    let scratch = Scratch::new(&[("in/app.log", "a\n")]);
    for change in ["true", "mv in/app.log away; echo a > in/app.log", "mv in old; cp -r old in; echo b >> in/app.log"] {
        scratch.ok(change);
        scratch.catch_up("map in/app.log --follow");
    }
    assert_eq!(scratch.read(".stdout"), "a\na\nb\n");
}

#[test]
fn a_line_counts_once_it_is_whole_and_a_rewritten_file_is_new() {
    let scratch = Scratch::new(&[("app.log", "one\ntw")]);
    let mut job = scratch.start("map app.log --follow");
    job.prints("one\n");
    scratch.append("app.log", "o\n");
    job.prints("two\n");
    scratch.write("app.log", "longer than before\n");
    job.prints("before\n");
    // A writer that does not append leaves a hole where the old text was.
    scratch.write("app.log", format!("{}after a hole\nhalf", "\0".repeat(19)));
    job.prints("hole\n");
    assert_eq!(job.stop(), "one\ntwo\nlonger than before\nafter a hole\n");
    assert!(scratch.read(".stderr").contains("app.log, line 2: the record was cut off"));
}

#[test]
fn new_files_have_their_own_header_and_folders_and_equal_ones_both_count() {
    let scratch = Scratch::new(&[("in/day=1/a.csv", "k,v\na,1\n"), ("in/day=1/notes.txt", "not followed")]);
    let mut job = scratch.start("map 'in/*/*.csv*' --follow --select 'day, k, v'");
    job.prints("1,a,1\n");
    scratch.write("in/day=2/b.csv", "k,v\na,1\n");
    scratch.ok("printf 'v;k\\n2;b' | gzip > in/day=2/c.csv.gz");
    job.prints("2,a,1\n");
    job.prints("2,b,2\n");
    assert_eq!(sorted(&job.stop()), ["1,a,1", "2,a,1", "2,b,2", "day,k,v"]);
}

#[test]
fn a_file_that_comes_back_packed_under_another_name_gives_only_what_is_new() {
    let old: String = (0..2000).map(|line| format!("line {line}\n")).collect();
    let scratch = Scratch::new(&[("in/a.log", &old)]);
    scratch.catch_up("map in --follow");
    scratch.ok("mv in/a.log away");
    scratch.catch_up("map in --follow");
    scratch.ok("echo more >> away; gzip -c away > in/z.log.gz");
    scratch.catch_up("map in --follow");
    assert_eq!(scratch.read(".stdout"), old + "more\n");
}

#[test]
fn from_end_keeps_the_header_and_its_place_even_without_a_first_checkpoint() {
    let scratch = Scratch::new(&[("t.csv", "k,v\nold,1\nha")]);
    let command = "map t.csv --follow --from end";
    let mut job = scratch.start(&format!("{command} --checkpoint ck"));
    job.until(|| std::fs::read_to_string(scratch.path("ck/checkpoint.json")).is_ok_and(|text| text.contains("t.csv")));
    job.kill();
    scratch.append("t.csv", "lf,2\nnew,3\n");
    scratch.catch_up(command);
    assert_eq!(scratch.read(".stdout"), "k,v\nhalf,2\nnew,3\n");
}

#[test]
fn other_encodings_resume_in_the_middle_of_a_character() {
    let bytes: Vec<u8> = "\u{feff}k,v\r\né,1\r\n𝄞,2\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let scratch = Scratch::new(&[]);
    for piece in [&bytes[..25], &bytes[25..]] {
        scratch.append("t.csv", piece);
        scratch.catch_up("map t.csv --follow");
    }
    assert_eq!(scratch.read(".stdout"), "k,v\né,1\nk,v\n𝄞,2\n");
}

#[test]
fn the_last_line_of_a_rotated_file_counts_once_it_is_quiet() {
    let (scratch, clock) = (Scratch::new(&[("app.log", "one\nlast")]), Clock::manual(0));
    let job = Pipeline::read(Input::new(scratch.path("app.log")).follow()).write(Output::dir(scratch.path("out")));
    let job = job.settings(Settings { clock: clock.clone(), ..Settings::default() }).start().unwrap();
    let wait_for_rows = |rows: u64| {
        for _ in 0..3000 {
            if job.context().counter(millrun::counter::OUTPUT_ROWS).get() == rows {
                return;
            }
            clock.advance(Duration::from_millis(500));
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("no {rows} rows");
    };
    wait_for_rows(1);
    scratch.ok("mv app.log app.log.1");
    wait_for_rows(2);
    job.context().stop();
    job.wait().unwrap();
    assert_eq!(scratch.ok("cat out/part-*"), "one\nlast\n");
}

#[test]
fn the_jobs_own_files_are_not_followed_and_a_damaged_file_does_not_end_it() {
    let scratch = Scratch::new(&[("a.log", "a\n")]);
    let command = "map . --follow -o out --bad-rows bad.csv";
    scratch.catch_up(command);
    scratch.write("b.log.gz", "this is not packed at all");
    scratch.write("c.log", "c\n");
    scratch.catch_up(command);
    assert_eq!(scratch.ok("cat out/part-*"), "a\nc\n");
    assert!(scratch.read("bad.csv").contains("b.log.gz is not a sound .gz file"));
}

#[test]
fn the_first_file_of_an_empty_folder_decides_between_text_and_tables() {
    let scratch = Scratch::new(&[("in/.keep", "")]);
    let mut job = scratch.start("map in --follow --checkpoint ck");
    job.until(|| std::fs::read_to_string(scratch.path("ck/checkpoint.json")).is_ok_and(|text| text.contains("files")));
    scratch.write("in/a.log", "a, line\n");
    job.prints("a, line\n");
    scratch.write("in/b.csv", "k\n1\n");
    job.until(|| scratch.read(".stderr").contains("in/b.csv is a table"));
    assert_eq!(job.stop(), "a, line\n");
}

#[test]
fn what_cannot_be_followed_is_refused() {
    let scratch = Scratch::new(&[("in/a.csv", "k,v\na,1\n"), ("t.parquet", "PAR1")]);
    scratch.refuses("millrun map missing.log --follow", 1, &["missing.log"]);
    scratch.refuses("millrun map t.parquet --follow", 2, &["t.parquet", "parquet"]);
    scratch.refuses("millrun sort in --follow", 2, &["end of its input"]);
    scratch.refuses("millrun map in --from end", 2, &["--follow"]);
    scratch.refuses("timeout 30 millrun aggregate in --follow --agg 'sum(w)'", 2, &["'w'"]);
}
