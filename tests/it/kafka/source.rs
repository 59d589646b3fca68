use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use millrun::rdkafka::types::RDKafkaRespErr::*;

use super::Kafka;
use crate::common::Scratch;
use crate::sockets::Live;
use crate::status::report_when;

const WINDOWS: &str = "aggregate kafka://@/in --agg 'count(*) as n' --time t --time-unit s --window 10s --delay 0s \
    --grace 0s --status 127.0.0.1:0 --output-format text";

fn lines(job: &Live, count: usize) -> Vec<String> {
    (0..count).map(|_| job.line()).collect()
}

/// The last two columns of a window's row.
fn count_and_state(line: &str) -> String {
    line.split('\t').skip(2).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_message_is_read_once_whatever_its_compression() {
    let kafka = Kafka::new(&["in.csv"]);
    for (batch, codec) in ["none", "gzip", "snappy", "lz4", "zstd"].into_iter().enumerate() {
        let messages: String = (0..4000).map(|row| format!("{{\"id\":{}}}|", batch * 4000 + row)).collect();
        kafka.produce(&format!("-t in.csv -p {} -z {codec}", batch % 2), messages);
    }
    let job = kafka.start("map kafka://@/in.csv --output-format text --memory 32MiB");
    let mut ids: Vec<usize> = lines(&job, 20_000).iter().map(|line| line.parse().unwrap()).collect();
    ids.sort();
    assert!(ids.into_iter().eq(0..20_000));
    assert!(job.stop().is_empty());
}

#[test]
fn a_broken_message_is_named_by_its_offset_and_spoils_no_other() {
    let kafka = Kafka::new(&["json", "csv", "text"]);
    let json = "k:{\"b\":0}|k:{\"a\":|k:{\r\n \"a\": 2\n}\n|k:|k:{\"a\":3}\n{\"a\":4}|k:[\n{\"a\":9}\n|k:oops|k:\u{feff}{\"a\":5}";
    kafka.produce("-t json -p 1 -K : -Z", json);
    let job = kafka.start("map kafka://@/json --select a --where 'a > 0' --output-format text --stats");
    assert_eq!(lines(&job, 4), ["2", "3", "4", "5"]);
    assert!(job.stop().is_empty());
    let said = kafka.said("tombstones: 1");
    assert!([1, 5, 6].iter().all(|offset| said.contains(&format!("json partition 1, line {offset}:"))), "{said}");
    assert!(said.contains("bad rows: 3"), "{said}");

    kafka.produce("-t csv -p 0", b"1,\"open|2,\"two\nlines\"|3,5\" caf\xe9|4,a,b|5,\"x\"");
    let job = kafka.start("map kafka://@/csv --columns id,name --encoding latin1 --output-format jsonl");
    let rows = [r#"{"id":2,"name":"two\nlines"}"#, r#"{"id":3,"name":"5\" café"}"#, r#"{"id":5,"name":"x"}"#];
    assert_eq!(lines(&job, 3), rows);
    assert!(kafka.said("line 3:").contains("line 0: a quote is not closed"));
    kafka.scratch.refuses(&kafka.at("millrun map kafka://@/csv --format csv"), 2, &["--columns"]);

    kafka.produce("-t text -p 0", "to be|or not\nto|be");
    let job = kafka.start("wordcount kafka://@/text --every 1h --status 127.0.0.1:0");
    kafka.said("status at");
    report_when(&kafka.status(), |report| report["counters"]["input rows"] == 4);
    let mut counts = job.stop();
    counts.sort();
    assert_eq!(counts, ["be\t2", "not\t1", "or\t1", "to\t2"]);
}

#[test]
fn the_slowest_partition_holds_the_watermark() {
    let kafka = Kafka::new(&["in"]);
    kafka.produce("-t in -p 0", r#"{"t":1}|{"t":95}"#);
    kafka.produce("-t in -p 1", r#"{"t":2}"#);
    let job = kafka.start(&format!("{WINDOWS} --idle never"));
    let report = report_when(&kafka.status(), |report| {
        report["inputs"][1]["watermark"] == 95_000 && report["watermark"] == 2000
    });
    assert_eq!(report["inputs"][0]["name"], "in partition 1");
    kafka.produce("-t in -p 1", r#"{"t":3}|{"t":10}"#);
    assert_eq!(count_and_state(&job.line()), "3 closed");
}

#[test]
fn an_outage_is_no_silence_and_loses_nothing() {
    let kafka = Kafka::new(&["in"]);
    kafka.produce("-t in -p 0", r#"{"t":1}"#);
    kafka.produce("-t in -p 1", r#"{"t":2}"#);
    let job = kafka.start(&format!("{WINDOWS} --idle 2s"));
    let status = kafka.status();
    report_when(&status, |report| report["watermark"] == 1000);

    kafka.mock.order("down 2");
    kafka.produce("-t in -p 0", r#"{"t":95}"#);
    kafka.said("waiting for the brokers");
    std::thread::sleep(Duration::from_millis(500));
    let report = report_when(&status, |report| report["inputs"][1]["watermark"] == 95_000);
    assert_eq!((&report["watermark"], &report["inputs"][0]["silent"]), (&2000.into(), &false.into()));

    kafka.mock.order("up 2");
    kafka.produce("-t in -p 1", r#"{"t":3}"#);
    // Only the silence of partition 1, now that it is real, can close this window.
    assert_eq!(count_and_state(&job.line()), "3 closed");
}

#[test]
fn a_job_can_be_stopped_while_all_brokers_are_down() {
    let kafka = Kafka::new(&["in"]);
    kafka.produce("-t in -p 0", r#"{"t":1}"#);
    let job = kafka.start(WINDOWS);
    report_when(&kafka.status(), |report| report["counters"]["input rows"] == 1);
    kafka.mock.order("down all");
    assert_eq!(count_and_state(&job.stop()[0]), "1 partial");
}

#[test]
fn missing_brokers_topics_and_offsets_fail_the_job_unless_it_is_told_to_go_on() {
    let kafka = Kafka::new(&["in"]);
    // Either partition may be fetched first, and librdkafka takes an error from an empty one for its end.
    kafka.produce("-t in -p 0", r#"{"a":1}"#);
    kafka.produce("-t in -p 1", r#"{"a":1}"#);
    kafka.mock.order("missing none");
    kafka.scratch.refuses(&kafka.at("millrun map kafka://@/none"), 1, &["/none: there is no such topic"]);
    kafka.scratch.refuses(&kafka.at("millrun map kafka://@/in kafka://@/in"), 2, &["only one topic of each name"]);

    let out_of_range = || {
        kafka.mock.fail("fetch", 1, RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE);
    };
    out_of_range();
    kafka.scratch.refuses(&kafka.at("millrun map kafka://@/in"), 1, &["offset 0", "rows would be lost"]);
    out_of_range();
    assert_eq!(lines(&kafka.start("map kafka://@/in --kafka auto.offset.reset=earliest"), 3), ["a", "1", "1"]);

    kafka.mock.order("down all");
    kafka.scratch.refuses(&kafka.at("millrun map kafka://@/in"), 1, &["/in: ", "Connection refused"]);
    let stop = "until test -s said; do sleep .02; done; kill -TERM $!; wait $!";
    assert_eq!(kafka.scratch.ok(&kafka.at(&format!("millrun map kafka://@/in --reconnect 2>said & {stop}"))), "");
    let job = kafka.start("map kafka://@/in --reconnect");
    kafka.said("waiting for the brokers");
    kafka.mock.order("up all");
    assert_eq!(lines(&job, 3), ["a", "1", "1"]);
}

#[test]
fn the_mock_cluster_of_kcat_can_be_read_too() {
    let scratch = Scratch::new(&[]);
    let mut kcat = scratch.command("exec kcat -F /dev/null -P -b 127.0.0.1:1 -t idle -X test.mock.num.brokers=1");
    // It ends when its input is closed.
    let mut kcat = kcat.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(kcat.stderr.as_mut().unwrap()).lines();
    let broker = said.find_map(|line| Some(line.ok()?.split_once("replaced with ")?.1.to_string())).unwrap();
    scratch.ok(&format!("echo one | kcat -F /dev/null -P -b {broker} -t in -p 3"));
    assert_eq!(Live::start(&scratch, &format!("map kafka://{broker}/in --format text")).line(), "one");
    kcat.wait().unwrap();
}
