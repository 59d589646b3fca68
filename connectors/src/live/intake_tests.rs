//! Connections whose bytes are cut anywhere.

use encoding_rs::UTF_8;
use millrun_engine::{Origin, Usage};

use super::intake::{Content, Intake, Rules};
use super::queue::Item;
use super::testing::context;
use crate::Format;
use crate::input::Block;
use crate::input::testing::{demand, rows};
use crate::records::{Evidence, Options, Rejects};

fn rules() -> Rules {
    Rules::new(Options::default(), UTF_8, false, &context())
}

fn intake(rules: &Rules, format: Format) -> Intake<'_> {
    Intake::new(rules, format, Origin { name: "peer".into(), input: 0, offset: 0, line: 1 })
}

fn push(intake: &mut Intake, bytes: &[u8]) {
    bytes.chunks(64 << 10).for_each(|bytes| intake.push(Block::copy_of(bytes)).unwrap());
}

/// The line and the length of each item, negative for a bad row.
fn outline(intake: &mut Intake) -> Vec<(u64, isize)> {
    let outline = |Item { packet, note }| {
        let length = packet.bytes().unwrap().len() as isize;
        (packet.origin.unwrap().line, if matches!(note.content, Content::Bad(_)) { -length } else { length })
    };
    intake.take().into_iter().map(outline).collect()
}

#[test]
fn the_rows_do_not_depend_on_where_packets_end() {
    let (mut random, rules) = (fastrand::Rng::with_seed(5), rules());
    let wanted = demand(&[("k", Usage::Text), ("v", Usage::Number)]);
    for _ in 0..400 {
        let (format, end) = ([Format::Csv, Format::Jsonl][random.usize(..2)], ["\n", "\r\n", "\r"][random.usize(..3)]);
        let pieces = ["é", "𝄞", "\"", ",", "\r\n", "\n", "a"];
        let mut key = || (0..random.usize(1..5)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>();
        let keys: Vec<String> = (0..12).map(|_| key()).collect();
        let record = |(v, k): (usize, &String)| match format {
            Format::Csv => format!("\"{}\",{v}", k.replace('"', "\"\"")),
            _ => serde_json::json!({ "k": k, "v": v }).to_string(),
        };
        let header = (format == Format::Csv).then(|| "k,v".to_string());
        let text = header.into_iter().chain(keys.iter().enumerate().map(record)).collect::<Vec<_>>().join(end);
        let bytes: Vec<u8> = match random.usize(..3) {
            0 => text.into(),
            1 => format!("\u{feff}{text}{end}").into(),
            _ => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };

        let (mut intake, mut rest) = (intake(&rules, format), bytes.as_slice());
        while !rest.is_empty() {
            push(&mut intake, rest.split_off(..random.usize(1..=rest.len().min(9))).unwrap());
            (0..random.usize(..3)).for_each(|_| intake.tick().unwrap());
        }
        intake.close().unwrap();
        let shape = Evidence::default().shape(&wanted, &rules.options).unwrap();
        let decode = |Item { packet, note }| {
            let Content::Records(layout) = note.content else { return None };
            let origin = packet.origin.as_ref().unwrap();
            Some(packet.with(layout.decoder(&shape).decode(packet.bytes().unwrap(), origin, &Rejects::fail()).unwrap()))
        };
        let packets: Vec<_> = intake.take().into_iter().filter_map(decode).collect();
        assert_eq!(rows(&packets), keys.iter().enumerate().map(|(v, k)| format!("{k}|{v}")).collect::<Vec<_>>());
    }
}

#[test]
fn an_over_long_first_line_is_skipped_and_an_over_long_quote_frees_its_rows() {
    let (rules, limit) = (rules(), context().max_record_bytes());
    let mut intake = intake(&rules, Format::Csv);
    push(&mut intake, &vec![b'x'; 2 * limit]);
    push(&mut intake, b"\r");
    push(&mut intake, b"\nk,v\n\"open\n");
    assert_eq!(outline(&mut intake), [(1, -1024), (2, 4)]);
    push(&mut intake, "a,1\n".repeat(limit / 4).as_bytes());
    assert_eq!(outline(&mut intake), [(3, -5), (4, limit as isize)]);
}

#[test]
fn unfinished_records_share_a_budget() {
    let (rules, long) = (rules(), vec![b'x'; context().max_record_bytes()]);
    let mut hogs: Vec<Intake> = (0..8).map(|_| intake(&rules, Format::Text)).collect();
    hogs.iter_mut().for_each(|hog| push(hog, &long));
    assert_eq!(hogs.iter().filter(|hog| hog.is_waiting()).count() * long.len(), context().memory() / 8);
    let mut other = intake(&rules, Format::Text);
    ["short", " line\n"].iter().for_each(|part| push(&mut other, part.as_bytes()));
    drop(hogs);
    push(&mut other, &long);
    other.close().unwrap();
    assert_eq!(outline(&mut other), [(1, 11), (2, long.len() as isize)]);
}
