//! CSV and JSON Lines over sockets: their columns, types and bad rows.

use std::io::Write;
use std::sync::mpsc::RecvTimeoutError::Timeout;
use std::sync::mpsc::channel;
use std::time::Duration;

use millrun_engine::{Demand, Event, Misfit, Rest, Usage, counter};

use super::DEFAULT_IDLE;
use super::testing::{Job, serve, server};
use crate::Input;
use crate::input::testing::demand;

const ANY_PORT: &str = "listen://127.0.0.1:0";
const KEY_AND_VALUE: [(&str, Usage); 2] = [("k", Usage::Text), ("v", Usage::Number)];

fn start(input: Input, columns: &[(&str, Usage)]) -> Job {
    Job::start(input, Demand { misfit: Misfit::Widen, ..demand(columns) })
}

#[test]
fn each_client_has_its_own_header_and_a_wrong_one_is_set_aside() {
    let mut job = start(Input::csv(ANY_PORT), &KEY_AND_VALUE);
    job.visit("");
    job.visit("x,y\n1,2\n");
    job.visit("{\"k\":1}\n");
    job.visit("k,v\na,1\n");
    job.until_rows(1);
    job.visit("V;extra;K\r\n2;-;b");
    job.visit("k,other\nc,-\n");
    job.visit("d,4\n");
    assert_eq!(job.stop(), ["a|1", "b|2", "c|~"]);
    let mut rejected = job.rejected_records();
    rejected.sort();
    assert_eq!(rejected, ["1,2", "d,4", "x,y", "{\"k\":1}"]);
    assert!(job.rejected().iter().any(|(_, reason, _)| reason.contains("--format jsonl")));
    assert_eq!(job.context.counter(counter::INPUT_ROWS).get(), 7);
}

#[test]
fn the_only_input_fails_the_job_if_it_is_not_what_the_job_expects() {
    let error = |text: String| start(Input::csv(serve(text)), &KEY_AND_VALUE).finish().unwrap_err().to_string();
    assert!(error("k,value\n".into()).contains("no column 'v'"));
    assert!(error("{\"k\":1}\n".into()).contains("--format jsonl"));
    assert!(error(format!("k,v\n{}a,1\n", "a,x\n".repeat(1000))).contains("first 1,000 rows"));
    let text = format!("k,v\n{}a,1\n{}", "a,x\n".repeat(999), "a,x\n".repeat(2000));
    assert_eq!(start(Input::csv(serve(text)), &KEY_AND_VALUE).finish().unwrap(), ["a|1"]);
}

#[test]
fn a_stream_may_end_or_be_stopped_before_any_row() {
    for input in [Input::csv(serve("")), Input::csv(serve("k,v\n")), Input::jsonl(serve("not json\n"))] {
        let mut job = start(input, &KEY_AND_VALUE);
        assert!(job.finish().unwrap().is_empty());
        assert!(job.seen.iter().all(|packet| packet.batch.num_columns() == 2));
    }
    assert!(start(Input::jsonl(ANY_PORT), &KEY_AND_VALUE).stop().is_empty());
}

#[test]
fn bad_rows_decide_no_type_and_late_fields_and_fractions_are_read() {
    let (listener, address) = server();
    let columns = [("t", Usage::Time), ("any", Usage::Any), ("v", Usage::Number), ("late", Usage::Text)];
    let mut job = start(Input::jsonl(address), &columns);
    let mut peer = listener.accept().unwrap().0;
    peer.write_all(b"{\"t\":\"never\",\"any\":\"word\"}\n{\"t\":5,\"any\":1,\"v\":null}\n").unwrap();
    job.until_rows(1);
    assert!(job.seen[0].batch.schema().fields()[..3].iter().all(|field| field.data_type().is_integer()));
    peer.write_all(b"{\"t\":6,\"v\":2.5,\"late\":\"x\"}").unwrap();
    drop(peer);
    assert_eq!(job.finish().unwrap(), ["5|1|~|~", "6|~|2.5|x"]);
    assert_eq!(job.rejected().len(), 1);
}

#[test]
fn a_column_with_no_value_is_waited_for_only_briefly() {
    let (listener, address) = server();
    let mut job = start(Input::csv(address), &[("k", Usage::Text), ("t", Usage::Time)]);
    let mut peer = listener.accept().unwrap().0;
    peer.write_all(b"k,t\na,\n").unwrap();
    let (clock, (finished, is_finished)) = (job.context.clock().clone(), channel::<()>());
    std::thread::spawn(move || {
        while is_finished.recv_timeout(Duration::from_millis(10)).is_err_and(|error| error == Timeout) {
            clock.advance(Duration::from_secs(1));
        }
    });
    job.until_rows(1);
    drop(finished);
    peer.write_all(b"b,2026-01-02 03:04:05\n").unwrap();
    drop(peer);
    assert_eq!(job.finish().unwrap(), ["a|~", "b|2026-01-02T03:04:05Z"]);
}

#[test]
fn an_unclosed_quote_costs_one_row() {
    let (listener, address) = server();
    let mut job = start(Input::csv(address), &KEY_AND_VALUE);
    let mut peer = listener.accept().unwrap().0;
    peer.write_all(b"k,v\n\"a\na\",1\n\"stray,2\nb,3\n\"c\",4\n\"open,5\nd,6\n").unwrap();
    job.until_rows(3);
    while job.rows().len() < 4 {
        job.pass(DEFAULT_IDLE);
    }
    peer.write_all(b"\"last,7\ne,8").unwrap();
    drop(peer);
    assert_eq!(job.finish().unwrap(), ["a\na|1", "b|3", "c|4", "d|6", "e|8"]);
    let rejected: Vec<_> = job.rejected().into_iter().map(|(line, _, record)| format!("{line}:{record}")).collect();
    assert_eq!(rejected, ["4:\"stray,2", "7:\"open,5", "9:\"last,7"]);
}

#[test]
fn a_client_that_sends_only_garbage_falls_silent() {
    let mut job = Job::start(
        Input::jsonl(ANY_PORT).idle(Some(Duration::from_secs(3))),
        Demand { rest: Rest::Typed, ..demand(&[]) },
    );
    let mut client = job.client("{\"a\":1}\n");
    job.until_rows(1);
    for _ in 0..3 {
        client.write_all(b"garbage\n").unwrap();
        job.pass(Duration::from_secs(1));
    }
    job.until_event(Event::Silent, 0);
    assert_eq!(job.stop(), ["1"]);
    assert_eq!(job.events(), [(Event::Opened, 0), (Event::Rows, 0), (Event::Silent, 0)]);
}

#[test]
fn a_large_stream_keeps_its_order_across_the_lanes() {
    let expected: Vec<String> = (0..100_000).map(|row| format!("é,\n{row}|{row}")).collect();
    let text: String = (0..100_000).map(|row| format!("\"é,\n{row}\",{row}\r\n")).collect();
    assert!(start(Input::csv(serve(text)).columns(["k", "v"]), &KEY_AND_VALUE).finish().unwrap() == expected);
    let lines = Input::text(serve("a=1\nmiss\nb=2")).pattern("(?<k>.)=(?<v>.)");
    assert_eq!(start(lines, &KEY_AND_VALUE).finish().unwrap(), ["a|1", "b|2"]);
}
