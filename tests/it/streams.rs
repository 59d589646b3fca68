//! The commands on sockets and pipes.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::time::Duration;

use millrun::arrow::datatypes::TimeUnit;
use millrun::arrow::util::display::array_value_to_string;
use millrun::{EventTime, Format, Input, Pipeline, Settings, Window, counter};

use crate::common::Scratch;
use crate::sockets::{Live, connect, eventually, free_address, leave, serve, server};

const SECONDS: &str = "--time t --time-unit s --window 10s --delay 0s";
const FIRST: &str = "1970-01-01T00:00:00Z,1970-01-01T00:00:10Z";
const SECOND: &str = "1970-01-01T00:00:10Z,1970-01-01T00:00:20Z";

/// The last row of each window and key, and how many rows were revisions.
fn last_rows(
    input: Input,
    window: &Option<Window>,
    delay: u64,
    settings: Settings,
) -> (BTreeMap<String, String>, usize) {
    let time = EventTime::of("t").unit(TimeUnit::Millisecond).delay(Duration::from_millis(delay));
    let rows = Pipeline::read(input.format(Format::Csv));
    let grouped = match window {
        Some(window) => rows.event_time(time).filter("v > 0").key_by("k").window(window.clone()),
        None => rows.filter("v > 0").key_by("k").every(Duration::from_micros(50)),
    };
    let results = grouped.aggregate(["count(*), sum(v), median(v)"]).to_vec().settings(settings).run().unwrap();
    assert_eq!(results.stats.get(counter::LATE_ROWS) + results.stats.get(counter::BAD_ROWS), 0);
    let (keys, mut last, mut revised) = (if window.is_some() { 3 } else { 1 }, BTreeMap::new(), 0);
    for batch in &results.rows {
        for row in 0..batch.num_rows() {
            let values =
                Vec::from_iter(batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap()));
            revised += usize::from(values.last().unwrap() == "revised");
            last.insert(values[..keys].join(","), values[keys..keys + 3].join(","));
        }
    }
    (last, revised)
}

#[test]
fn the_last_rows_of_a_stream_are_those_of_the_batch_job() {
    let (mut random, scratch, mut revised) = (fastrand::Rng::with_seed(5), Scratch::new(&[]), 0);
    for round in 0..24 {
        let (disorder, keys) = ([1, 30, 400][random.usize(..3)], random.u32(1..12));
        let row =
            |at: i64| format!("{},k{},{}\n", 2 * at - random.i64(0..disorder), random.u32(..keys), random.i32(-9..99));
        let text = String::from("t,k,v\n") + &String::from_iter((-150..150).map(row));
        scratch.write("rows.csv", &text);
        let millis = Duration::from_millis;
        let (window, delay) = match round % 4 {
            0 => (Some(Window::tumbling(millis(random.u64(20..200)))), random.u64(..40)),
            1 => (Some(Window::sliding(millis(random.u64(60..200)), millis(random.u64(20..60)))), random.u64(..40)),
            // A session has no grace, so its delay must cover the disorder.
            2 => (Some(Window::session(millis(random.u64(1..40)))), disorder as u64),
            _ => (None, 0),
        };
        let mut rest = text.as_bytes();
        let packets =
            std::iter::from_fn(|| rest.split_off(..random.usize(1..700).min(rest.len())).filter(|cut| !cut.is_empty()));
        let address = serve(packets.map(<[u8]>::to_vec).collect());
        let mut settings = || Settings {
            threads: Some(random.usize(1..5)),
            batch_bytes: Some(random.usize(64..2000)),
            ..Settings::default()
        };
        let stream = last_rows(Input::new(address), &window, delay, settings());
        assert_eq!(
            stream.0,
            last_rows(Input::new(scratch.path("rows.csv")), &window, delay, settings()).0,
            "round {round}"
        );
        assert!(!stream.0.is_empty());
        revised += stream.1;
    }
    assert!(revised > 0);
}

#[test]
fn counts_show_while_the_socket_is_open_and_a_signal_stops_them_cleanly() {
    let (scratch, (server, address)) = (Scratch::new(&[]), server());
    let job = Live::start(&scratch, &format!("wordcount {address} --every 10ms"));
    let mut client = server.accept().unwrap().0;
    for count in ["be\t2", "be\t4"] {
        client.write_all(b"Be be\n").unwrap();
        assert_eq!(job.line(), count);
    }
    assert!(job.stop().is_empty());
}

#[test]
fn a_window_closes_is_revised_and_ends_partial() {
    let scratch = Scratch::new(&[]);
    let mut job = Live::start(&scratch, &format!("aggregate - {SECONDS} --idle never --agg 'sum(v) as s'"));
    let mut input = job.input();
    input.write_all(b"t,v\n1,1\n10,5\n").unwrap();
    assert_eq!([job.line(), job.line()], ["window_start,window_end,s,window_state", &format!("{FIRST},1,closed")]);
    input.write_all(b"2,0.5\n").unwrap();
    assert_eq!(job.line(), format!("{FIRST},1.5,revised"));
    assert_eq!(job.stop(), [format!("{SECOND},5.0,partial")]);
}

#[test]
fn late_and_bad_rows_are_set_aside_whole_with_their_lines() {
    let rows = "t,v,note\n1,1,a\n,1,no time\n30,x,b\n31,1,c\n2,1,late\n3,1,skip\n,1,skip\n4,1,\"a late, long one\"\n";
    let scratch = Scratch::new(&[("rows", rows)]);
    let job = format!("{SECONDS} --grace 5s --where \"note != 'skip'\" --agg 'sum(cast(v as int))' --stats");
    let ran = scratch.run(&format!("millrun aggregate - {job} --late-rows late.csv -o out < rows"));
    assert!(["input rows: 8", "late rows: 2", "bad rows: 2"].iter().all(|line| ran.stderr.contains(line)), "{ran:?}");
    assert_eq!(scratch.ok("cat out/part-* | grep -c ,1,closed"), "2\n");
    let set_aside = |file| scratch.ok(&format!("millrun sort {file} --by line | millrun map - --select line,record"));
    assert_eq!(set_aside("late.csv"), "line,record\n6,\"2,1,late\"\n9,\"4,1,\"\"a late, long one\"\"\"\n");
    assert_eq!(set_aside("out/_rejected/bad-rows.csv"), "line,record\n3,\",1,no time\"\n4,\"30,x,b\"\n");
    scratch.write("many", "{\"time\":1}\n".repeat(2000));
    let no_times = "millrun aggregate - --format jsonl --agg 'count(*)'";
    scratch.refuses(&format!("{no_times} {SECONDS} < many"), 1, &["1,000", "'t' is null"]);
}

#[test]
fn each_window_has_its_own_top_and_condition() {
    let scratch = Scratch::new(&[("a.csv", "t,w\n1,a b b\n2,c c c\n11,a\n12,\n3,a a a\n")]);
    let top = format!("--column w --format csv {SECONDS} --top 1");
    assert_eq!(scratch.ok(&format!("millrun wordcount a.csv {top} | cut -f3-")), "a\t4\na\t1\n");
    let revised = "c\t3\tclosed\na\t4\trevised\na\t1\tclosed\n";
    assert_eq!(scratch.ok(&format!("millrun wordcount - {top} < a.csv | cut -f3-")), revised);
    // The revision fails the condition, but corrects a row that passed.
    let rare = format!("millrun aggregate - {SECONDS} --agg 'count(*) as n' --having 'n = 2' < a.csv | cut -d, -f3-");
    assert_eq!(scratch.ok(&rare), "n,window_state\n2,closed\n3,revised\n2,closed\n");
}

#[test]
fn map_passes_rows_on_before_its_input_ends() {
    let (scratch, (server, address)) = (Scratch::new(&[("names.csv", "id,name\n1,one\n")]), server());
    let job = Live::start(
        &scratch,
        &format!("map {address} --lookup names.csv --on id --select 'name, cast(v as int) as v'"),
    );
    let mut client = server.accept().unwrap().0;
    client.write_all(b"id,v\n1,oops\n1,7\n").unwrap();
    assert_eq!([job.line(), job.line()], ["name,v", "one,7"]);
    assert!(job.stop().is_empty() && scratch.read("messages").contains("1,oops"));

    let mut job = Live::start(&scratch, "map - --format jsonl --where 'n > 1'");
    let mut input = job.input();
    input.write_all(b"{\"n\":1,\"s\":\"a\"}\n{\"n\":2,\"s\":\"b\"}\n").unwrap();
    assert_eq!([job.line(), job.line()], ["n,s", "2,b"]);
    drop(input);
    assert!(job.finish().is_empty());
}

#[test]
fn a_slow_reader_pushes_back_on_the_socket_and_loses_nothing() {
    const MOST_BYTES: usize = 256 << 20;
    let (scratch, (server, address)) = (Scratch::new(&[]), server());
    let job = Live::start(&scratch, &format!("map {address} --format text --memory 32MiB --threads 2"));
    let (mut client, line) = (server.accept().unwrap().0, [&[b'x'; 9999][..], b"\n"].concat());
    client.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    let mut sent = 0;
    while sent < MOST_BYTES {
        match client.write(&line[sent % line.len()..]) {
            Ok(bytes) => sent += bytes,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
            Err(cause) => panic!("{cause}"),
        }
    }
    assert!(sent < MOST_BYTES / 2);
    drop(client);
    assert_eq!(job.finish().iter().map(String::len).sum::<usize>(), sent - sent / line.len());
}

#[test]
fn clients_that_stall_reset_or_never_end_a_line_harm_no_other() {
    let (scratch, address) = (Scratch::new(&[]), free_address());
    let flags =
        format!("--format jsonl {SECONDS} --idle 200ms --memory 32MiB --agg 'count(*) as n' --bad-rows bad.csv");
    let job = Live::start(&scratch, &format!("aggregate listen://{address} {flags}"));
    let [mut stalling, mut resetting, mut endless, mut good] = [(); 4].map(|()| connect(&address));
    good.write_all(b"{\"t\":1}\n").unwrap();
    stalling.write_all(b"{\"t\":").unwrap();
    resetting.write_all(b"{\"t\":2").unwrap();
    socket2::SockRef::from(&resetting).set_linger(Some(Duration::ZERO)).unwrap();
    drop(resetting);
    endless.write_all(&vec![b'x'; 5 << 20]).unwrap();
    eventually(|| scratch.read("bad.csv").contains("xxx").then_some(()));
    good.write_all(b"{\"t\":3}\n{\"t\":10}\n").unwrap();
    leave(good);
    assert_eq!([job.line(), job.line()][1], format!("{FIRST},2,closed"));
    assert_eq!(job.stop().len(), 1);
}

#[test]
fn what_a_stream_can_not_do_is_refused_with_the_reason() {
    let (scratch, nobody, (_taken, taken)) = (Scratch::new(&[("a.csv", "t\n1\n")]), free_address(), server());
    scratch.refuses(&format!("millrun sort tcp://{nobody}"), 2, &["end of its input"]);
    scratch.refuses(&format!("millrun wordcount tcp://{nobody}"), 1, &[&nobody, "--reconnect"]);
    let taken = taken.replace("tcp", "listen");
    scratch.refuses(&format!("millrun wordcount {taken}"), 1, &[&taken]);
    scratch.refuses("millrun wordcount - --every 1s -o counts.txt < a.csv", 2, &["folder"]);
    let count = "millrun aggregate a.csv --agg 'count(*)'";
    scratch.refuses(&format!("{count} --window 1s"), 2, &["--time"]);
    scratch.refuses(&format!("{count} --window 1s --time t"), 2, &["--time-unit"]);
    scratch.refuses(&format!("{count} --time t"), 2, &["--window"]);
    scratch.refuses(&format!("{count} --window 1s --every 1s"), 2, &["--every"]);
    scratch.refuses(&format!("{count} {SECONDS} --slide 11s"), 2, &["--slide"]);
    scratch.refuses(&format!("{count} {SECONDS} --time-zone Mars"), 2, &["Mars"]);
    let plan = scratch.ok(&format!("millrun aggregate listen://{nobody} {SECONDS} --agg 'count(*)' --explain"));
    assert!(plan.contains("timekeeper"));
}

#[test]
fn keys_that_are_numbers_group_and_sort_as_in_a_file() {
    let scratch = Scratch::new(&[]);
    // The last rows come after those that settle the types.
    let job = |first: &str, last: &str, flags: &str| {
        let rows = format!("(echo k,v; yes {first},0 | head -n 100000 || true; printf '%s,1\\n' {last})");
        format!("{rows} > in.csv; millrun aggregate - < in.csv --every 1h {flags}")
    };
    let sums = "--by k --agg 'sum(v) as s' --order-by k";
    scratch.prints(&[
        (&job("9", "10 9.0 9.50 9.5 09 x", sums), "k,s|09,1|9,1|9.5,2|10,1|x,1"),
        (&job("0.50", "1 1.0 1e0 -0.0", sums), "k,s|0.0,1|0.5,0|1.0,3"),
        (&job("1.10", "1.1", &format!("{sums} --types k:text")), "k,s|1.1,1|1.10,0"),
        (&job("true", "TRUE", sums), "k,s|true,1"),
        (&job("8", "10 9", "--by k --agg 'sum(v) as s' --order-by 's desc' --limit 1"), "k,s|9,1"),
        (&job("9", "09", &format!("{sums} --output-format jsonl")), r#"{"k":"09","s":1}|{"k":9,"s":0}"#),
        (&job("1", "9 9.5 9.0", "--by k --agg 'sum(k) as s' --where 'k > 1' --order-by k"), "k,s|9,18.0|9.5,9.5"),
        (&job("1", "1.5 2.5", "--by 'floor(k) as f' --agg 'sum(v) as s' --order-by f"), "f,s|1.0,1|2.0,1"),
    ]);
    let ran = scratch.run(&job("1", "1.0 1.25", "--by 'k * 2 as d' --agg 'sum(v) as s'"));
    assert!(ran.stdout == "d,s\n2,1\n" && ran.stderr.contains("can't take 2.5"), "{ran:?}");
}
