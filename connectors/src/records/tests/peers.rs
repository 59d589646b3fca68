//! Random inputs, cut at random points, against the `csv` and `serde_json` crates.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::*;

fn text(random: &mut Rng) -> String {
    let pieces = ["a", "bc", "é", "😀", ",", "\"", "\n", "\r", "\r\n", " ", "\\", "{", "\t", "0123456789abcdef"];
    let most = if random.bool() { 4 } else { pieces.len() };
    (0..random.usize(..6)).map(|_| pieces[random.usize(..most)]).collect()
}

#[test]
fn csv_reads_as_the_csv_crate_reads_it() {
    let mut random = Rng::with_seed(4);
    for _ in 0..400 {
        let (width, literal_quotes) = (random.usize(1..5), random.usize(..4) == 0);
        let mut input = (0..width).fold("key".to_string(), |header, column| format!("{header},c{column}"));
        for row in 0..random.usize(..25) {
            input += &format!("{}{row}", ["\n", "\r\n", "\r", "\n\n"][random.usize(..4)]);
            for field in (0..width).map(|_| text(&mut random)) {
                let may_be_bare = !field.contains([',', '\n', '\r']) && !field.starts_with('"');
                input += &match may_be_bare && (literal_quotes || !field.contains('"')) && field.len() % 3 != 1 {
                    true => format!(",{field}"),
                    false => format!(",\"{}\"", field.replace('"', "\"\"")),
                };
            }
        }
        let mut reader = ::csv::Reader::from_reader(input.as_bytes());
        let expected: Vec<Vec<String>> = reader.deserialize().map(Result::unwrap).collect();
        let job = Job::spelled(Format::Csv).with(|job| job.step = random.usize(1..400));
        let mut found = rows(&job.batches(input.as_bytes()).unwrap());
        found.iter_mut().flatten().filter(|field| *field == "∅").for_each(String::clear);
        assert_eq!(found, expected, "{input:?}");
    }
}

fn value(random: &mut Rng, depth: usize) -> Value {
    match random.usize(..if depth > 2 { 5 } else { 7 }) {
        0 => json!(random.i64(..) >> random.u32(..64)),
        1 => json!(f64::from(random.i16(..)) / 8.0),
        2 => [json!(null), json!(true), json!(false), json!(1e20)][random.usize(..4)].clone(),
        3 | 4 => json!(text(random)),
        5 => (0..random.usize(..3)).map(|_| value(random, depth + 1)).collect(),
        _ => object(random, depth + 1),
    }
}

fn object(random: &mut Rng, depth: usize) -> Value {
    let keys = ["a", "b", "a rather long key", "a rather long key too", "é\""];
    let chosen: Vec<&str> = keys.into_iter().filter(|_| random.bool()).collect();
    chosen.into_iter().map(|key| (key, value(random, depth))).collect()
}

fn field(record: &Value, path: &str) -> Value {
    let member = |value: Value, name| {
        value.as_object()?.iter().find(|(key, _)| key.trim() == name).map(|(_, value)| value.clone())
    };
    path.split('.').try_fold(record.clone(), member).unwrap_or_default()
}

#[test]
fn json_lines_are_accepted_and_read_as_by_serde_json() {
    let mut random = Rng::with_seed(5);
    let paths = ["a", "b.a", "a rather long key too"];
    let mut refused = 0;
    for _ in 0..150 {
        let mut lines = vec![r#"{"a":0,"b":{"a":0},"a rather long key too":0}"#.to_string()];
        for _ in 0..30 {
            let mut line: Vec<char> = object(&mut random, 0).to_string().chars().collect();
            if random.bool() {
                let (at, stray) = (random.usize(..line.len()), random.choice(b"{}[]\",:\\ 0-.x\x01".map(char::from)));
                line.splice(at..at + random.usize(..2), stray.filter(|_| random.usize(..4) > 0));
            }
            lines.push(String::from_iter(line));
        }
        let (mut good, mut bad) = (Vec::new(), Vec::new());
        for (line, number) in lines.iter().zip(1..) {
            match serde_json::from_str::<Map<String, Value>>(line).map(Value::Object) {
                Ok(record) => good.push(paths.map(|path| field(&record, path))),
                Err(_) => bad.push(number),
            }
        }
        let job = Job::json(&paths.map(|path| (path, Usage::Text))).with(|job| job.step = random.usize(1..2000));
        let (rows, rejected) = job.sift(lines.join(["\n", "\r\n"][random.usize(..2)]).as_bytes());
        assert_eq!(rejected.iter().map(|(line, _)| *line).collect::<Vec<_>>(), bad, "{lines:#?}");
        assert_eq!(rows.len(), good.len());
        for (found, expected) in rows.iter().flatten().zip(good.iter().flatten()) {
            match expected {
                Value::Null => assert_eq!(found, "∅"),
                Value::String(text) => assert_eq!(found, text),
                other => assert_eq!(&serde_json::from_str::<Value>(found).unwrap(), other),
            }
        }
        refused += bad.len();
    }
    assert!(refused > 500);
}

#[test]
fn noise_never_panics_and_never_misfits_after_a_survey() {
    let mut random = Rng::with_seed(6);
    let pieces: Vec<&[u8]> = b"1~23~0~.~,~,~;~\n~\n~\n~\r~\"~-~e~ ~a~\xff~{\"a\":~}~[~1/2/2024~13/2/2024~2024-01-01~T01:02Z~true~9007199254740993~234"
        .split(|&byte| byte == b'~')
        .collect();
    let usages = [Usage::Presence, Usage::Text, Usage::Number, Usage::Time, Usage::Key, Usage::Any];
    let rests = [Rest::Dropped, Rest::Typed, Rest::Spelled { kinds: true }];
    let folder = tempfile::tempdir().unwrap();
    let rejects = Rejects::file(&folder.path().join("bad.csv"), false, Counter::default()).unwrap();
    for _ in 0..4000 {
        let (format, start) =
            [(Format::Csv, ""), (Format::Csv, "a\n"), (Format::Csv, "a;b\n"), (Format::Jsonl, "{\"a\":")]
                [random.usize(..4)];
        let few: Vec<&[u8]> =
            (0..random.usize(1..12)).map(|_| pieces[random.usize(..pieces.len())]).chain([&b"\n"[..]]).collect();
        let mut input = start.as_bytes().to_vec();
        (0..random.usize(..30)).for_each(|_| input.extend(few[random.usize(..few.len())]));
        let named = [("a", usages[random.usize(..usages.len())])];
        let job = Job::new(format, rests[random.usize(..3)], &named[..random.usize(..2)])
            .with(|job| (job.step, job.rejects, job.demand.records) = (random.usize(1..20), rejects.clone(), true));
        let result = job.batches(&input);
        assert!(
            !matches!(result, Err(Error::Misfit(_) | Error::Arrow(_))),
            "{:?}: {result:?}",
            input.escape_ascii().to_string()
        );
    }
}
