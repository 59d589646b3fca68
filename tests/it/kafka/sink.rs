use millrun::rdkafka::types::RDKafkaRespErr::*;
use millrun::{Input, KafkaSettings, Output, Pipeline};

use super::Kafka;
use crate::sockets::eventually;

#[test]
fn a_batch_job_sends_a_message_for_each_row() {
    let kafka = Kafka::new(&["json", "csv"]);
    kafka.scratch.write("in.csv", "id,note\n007,\"two\nlines\"\n");
    kafka.scratch.ok(&kafka.at("millrun map in.csv -o kafka://@/csv --output-format csv"));
    assert_eq!(kafka.consume("csv"), [" 007,\"two\nlines\""]);

    let output = Output::path(kafka.at("kafka://@/json")).key_columns(1);
    let output = output.kafka_settings(KafkaSettings::default().set("compression.type", "zstd"));
    Pipeline::read(Input::new(kafka.scratch.path("in.csv"))).write(output).run().unwrap();
    assert_eq!(kafka.consume("json"), [r#"{"id":"007"} {"id":"007","note":"two\nlines"}"#]);
}

#[test]
fn the_results_of_a_stream_are_keyed_by_window_and_key() {
    let kafka = Kafka::new(&["in", "totals", "windows"]);
    kafka.produce("-t in -p 0", r#"{"k":"a","t":1}|{"k":"a","t":2}"#);
    let aggregate = "aggregate kafka://@/in --by k --agg 'count(*) as n'";
    let job = kafka.start(&format!("{aggregate} --every 50ms -o kafka://@/totals"));
    eventually(|| kafka.consume("totals").pop().filter(|last| last == r#"{"k":"a"} {"k":"a","n":2}"#));
    assert!(job.stop().is_empty());

    let _job = kafka
        .start(&format!("{aggregate} --time t --time-unit s --window 1s --delay 0s --idle 200ms -o kafka://@/windows"));
    let key = r#"{"window_start":"1970-01-01T00:00:01Z","window_end":"1970-01-01T00:00:02Z","k":"a""#;
    let first = format!(r#"{key}}} {key},"n":1,"window_state":"closed"}}"#);
    eventually(|| kafka.consume("windows").contains(&first).then_some(()));
}

#[test]
fn rows_wait_out_an_outage_and_then_arrive_in_order() {
    let kafka = Kafka::new(&[]);
    kafka.mock.order("topic out 2");
    let mut job = kafka.start(
        "map - --format text -o kafka://@/out --output-format text --status 127.0.0.1:0 \
        --kafka queue.buffering.max.messages=500 --threads 2 --bad-rows bad.csv",
    );
    let (mut input, rows) = (job.input(), Vec::from_iter((0..5000).map(|row| format!("{row}\n"))));
    crate::status::report_when(&kafka.status(), |report| report["stages"][0]["role"] == "source");
    kafka.mock.order("down all");
    std::io::Write::write_all(&mut input, rows.concat().as_bytes()).unwrap();
    drop(input);
    kafka.said("have not confirmed");
    kafka.mock.fail("produce", 1, RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS);
    kafka.mock.order("up all");
    assert!(job.finish().is_empty());
    assert!(kafka.consume("out").iter().map(|message| message.trim()).eq(rows.iter().map(|row| row.trim())));
}

#[test]
fn a_row_that_cannot_be_delivered_fails_the_job() {
    let kafka = Kafka::new(&["out"]);
    let refuses = |flags: &str, status, words| {
        kafka.scratch.refuses(&kafka.at(&format!("millrun map in.csv -o kafka://@/out {flags}")), status, &[words]);
    };
    kafka.scratch.write("in.csv", format!("a\n{}\n", "x".repeat(2000)));
    refuses("--kafka message.max.bytes=1000", 1, "message.max.bytes");
    refuses("--output-format parquet", 2, "jsonl, csv, tsv or text");
    kafka.mock.fail("produce", 1, RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED);
    refuses("", 1, "could not be delivered");
    kafka.mock.fail("produce", 50, RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS);
    refuses("--kafka message.timeout.ms=200", 1, "could not be delivered");
    kafka.mock.order("down all");
    refuses("", 1, "Connection refused");
}
