//! What a terminal is sent.

use std::io::Write;

use millrun_engine::Sink;

use super::super::single::Escaping;
use super::super::table::TableSink;
use super::super::totals::TotalsSink;
use super::*;

#[test]
fn a_table_is_aligned_across_pages_and_obeys_nothing() {
    let (mut screen, first) = (Vec::new(), counts(&[("\x1b[2J", 5), ("語", 1234)]));
    let mut sink = TableSink::new(first.schema_ref(), true, &mut screen);
    sink.write(Packet::new(first)).unwrap();
    sink.write(Packet::new(counts(&[("b", 7)]))).unwrap();
    sink.prepare().unwrap();
    let expected =
        [" word      │    n", "───────────┼──────", r" \u{1b}[2J │    5", " 語        │ 1234", " b         │    7"];
    assert_eq!(String::from_utf8(screen).unwrap().lines().collect::<Vec<_>>(), expected);
}

#[test]
fn running_totals_show_the_top_keys_in_place() {
    let words: Vec<String> = (0..10_000).map(|n| format!("w{n}")).collect();
    let (mut screen, first) = (Vec::new(), counts(&words.iter().map(String::as_str).zip(0..).collect::<Vec<_>>()));
    let mut sink = TotalsSink::new(first.schema_ref(), crate::TotalsTable { keys: 1, limit: 4 }, &mut screen);
    for batch in [first, counts(&[("w0", 20_000), ("w9998", 30_000)])] {
        sink.write(Packet::new(batch)).and_then(|()| sink.flush()).unwrap();
    }
    let screen = String::from_utf8(screen).unwrap();
    let frames: Vec<&str> = screen.split('\r').skip(1).collect();
    assert!(frames[1].starts_with(&format!("\x1b[{}A", frames[0].matches('\n').count())));
    let top = frames[1].lines().skip(2).filter_map(|line| line.split_whitespace().nth(1));
    assert_eq!(top.collect::<Vec<_>>(), ["w9998", "w0", "w9999", "w9997"]);
}

#[test]
fn lines_keep_only_their_tabs_and_ends() {
    let mut screen = Escaping(Vec::new());
    screen.write_all(b"a\x07\tb\r\n\n\x9b\n").unwrap();
    assert_eq!(String::from_utf8(screen.0).unwrap(), "a\\u{7}\tb\\r\n\n\u{fffd}\n");
}
