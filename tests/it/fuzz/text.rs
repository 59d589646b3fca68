//! CSV, JSON Lines, patterns, the numbers and times in them, and words.

use std::sync::Arc;

use fastrand::Rng;
use millrun::arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray};
use millrun::{Error, Format, Input, Output, Pipeline, Result, Settings, Usage};
use millrun_connectors::records::{Evidence, Head, Layout, Options, Rejects};
use millrun_engine::{Counter, Demand, Misfit, Origin, Rest};
use millrun_operators::words::Tokenizer;

use super::mutate::{fuzz, mutate, mutate_text, pick};
use super::{Bytes, accepted, validate};
use crate::common::Scratch;

const VALUES: &str = "0~-17~1704067200000~9223372036854775807~007~1.5~-0.000125~1e-7~12345678901234567890.5~1,234.50~\
    1.234,5~$12~(12)~NaN~true~NA~2026-01-13~13.01.2026~01/02/2026~Jan 13 2026~13-Jan-26~2026-01-13T09:30:00.123456789+01:00~\
    2026-03-29 02:30~1/13/2026 9:30 PM~13/Jan/2026:09:30:00 +0100~Tue, 13 Jan 2026 09:30:00 GMT~0001-01-01T00:00:00Z~\
    a rather long text, with é~two\nlines~5\" disk~";
const PATTERNS: [&str; 3] = [r"^(?<a>\S*) (?<b>.*)$", r"(?-u)(?<a>.)(?<b>.{0,13})", r"(?<b>\d+)?\W(?<a>.+)"];

#[derive(Debug)]
struct Table {
    format: Format,
    pattern: Option<String>,
    bytes: Bytes,
}

fn table(random: &mut Rng) -> Table {
    let (values, format) =
        (Vec::from_iter(VALUES.split('~')), pick(random, &[Format::Csv, Format::Jsonl, Format::Text]));
    let (usual, separator) = ([(); 2].map(|()| pick(random, &values)), pick(random, &[",", ",", ";", "\t", ", "]));
    let mut text = match format {
        Format::Csv => format!("{}a{separator}b\n", pick(random, &["", "", "Title\n\n", "sep=,\n", "\u{feff}"])),
        _ => String::new(),
    };
    for _ in 0..random.usize(..20) {
        let [a, b] = usual.map(|value| {
            let value = if random.u8(..10) > 0 { value.into() } else { mutate_text(value, random) };
            match format {
                Format::Csv if value.contains([',', '\n']) => format!("\"{}\"", value.replace('"', "\"\"")),
                Format::Jsonl if value.parse::<serde_json::Value>().is_err() => serde_json::json!(value).to_string(),
                _ => value,
            }
        });
        text += &match format {
            Format::Csv => format!("{a}{separator}{b}\n"),
            Format::Jsonl => format!("{{\"a\":{a},\"b\":{b},\"c\":{{\"d\":[{a}]}}}}\n"),
            _ => format!("{a} {b}\n"),
        };
    }
    if format == Format::Jsonl && random.u8(..4) == 0 {
        text = format!("[\n{}]", text.trim_end().replace("}\n", "\n},\n"));
    }
    let pattern = (format == Format::Text).then(|| pick(random, &PATTERNS));
    let pattern = pattern.map(|own| if random.u8(..4) > 0 { own.into() } else { mutate_text(own, random) });
    Table { format, pattern, bytes: Bytes(mutate(text, random)) }
}

fn decode(Table { format, pattern, bytes }: &Table, demand: &Demand, types: &str, cut: usize) -> Result<()> {
    let mut options = Options::default();
    options.decimal_comma = cut.is_multiple_of(7);
    options.set_time_zone("Europe/Rome")?;
    pattern.iter().try_for_each(|pattern| options.set_pattern(pattern))?;
    types.split_whitespace().try_for_each(|types| options.set_types(types))?;
    Layout::sniff(*format, "in", &bytes.0[..cut.min(bytes.0.len())], Head::Live, &options)?;
    let layout = Layout::sniff(*format, "in", &bytes.0, Head::Whole, &options)?.unwrap();
    let (body, mut evidence) = (&bytes.0[layout.body_start()..], Evidence::default());
    let (sample, rest) = body.split_at(layout.cut(&body[..cut.min(body.len())]).unwrap_or(0));
    layout.observe(sample, demand, &mut evidence)?;
    let mut decoder = layout.decoder(&evidence.shape(demand, &options)?);
    let (origin, rejects) =
        (Origin { name: "in".into(), input: 0, offset: 0, line: 1 }, Rejects::nowhere(Counter::default()));
    for chunk in [sample, rest] {
        let batch = decoder.decode(chunk.into(), &origin, &rejects);
        assert!(!matches!(batch, Err(Error::Arrow(_))), "{batch:?}");
        validate(&batch?);
    }
    Ok(())
}

#[test]
fn tables_decode_to_valid_arrays_for_every_use() {
    let make = |random: &mut Rng| {
        use Usage::*;
        let mut demand = Demand {
            rest: pick(random, &[Rest::Dropped, Rest::Dropped, Rest::Typed, Rest::Spelled { kinds: true }]),
            misfit: pick(random, &[Misfit::Restart, Misfit::Widen, Misfit::Reject]),
            records: random.bool(),
            is_stream: random.bool(),
            ..Demand::default()
        };
        for name in ["a", "b", "a"] {
            demand.add(name, pick(random, &[Presence, Text, Number, Time, Quantity, Key, Kept, Any]));
        }
        let types = pick(random, &["", "", "", "a:int,b:float", "a:decimal,b:date", "a:timestamp,b:decimal(38,37)"]);
        (table(random), types, random.usize(..600), demand)
    };
    fuzz(1500, make, |(table, types, cut, demand)| _ = decode(table, demand, types, *cut));
}

#[test]
fn a_job_gives_the_same_rows_however_its_file_is_cut() {
    let scratch = Scratch::new(&[]);
    let make = |random: &mut Rng| (table(random), random.usize(1..200), pick(random, &["out.csv", "out.jsonl"]));
    fuzz(60, make, |(Table { format, pattern, bytes }, batch_bytes, output)| {
        scratch.write("in", &bytes.0);
        let [whole, cut] = [None, Some(*batch_bytes)].map(|batch_bytes| {
            let input = pattern.iter().fold(Input::new(scratch.path("in")).format(*format), Input::pattern);
            let job = Pipeline::read(input.bad_rows(scratch.path("bad.csv")).overwrite_bad_rows())
                .write(Output::file(scratch.path(output)).overwrite())
                .settings(Settings { threads: Some(1), batch_bytes, ..Settings::default() });
            accepted(job.run()).map(|_| scratch.read(output))
        });
        assert_eq!(whole, cut);
    });
}

#[test]
fn words_are_those_of_the_standard_library() {
    let prose =
        "The İstanbul ΟΔΟΣ\u{a0}naïve cafe\u{301} 日本語\u{3000}a-word-that-is-longer-than-a-view 😀 ẞ\t1.5 ".repeat(2);
    let mut tokenizers = [Tokenizer::new(true, false), Tokenizer::new(false, true)];
    fuzz(
        500,
        |random| [(); 2].map(|()| mutate_text(&prose, random)),
        |lines| {
            let column: ArrayRef = Arc::new(StringViewArray::from_iter_values(lines));
            let batch = RecordBatch::try_from_iter([("line", column)]).unwrap();
            let words = tokenizers.each_mut().map(|tokenizer| tokenizer.apply(&batch).unwrap());
            words.iter().for_each(validate);
            let (found, expected) = (words[0].column(0).as_string_view(), lines.join(" ").to_lowercase());
            assert_eq!(found.iter().count(), expected.split_whitespace().count());
            let plain = found.iter().zip(expected.split_whitespace()).filter(|(_, word)| word.is_ascii());
            plain.for_each(|(found, word)| assert_eq!(found, Some(word)));
        },
    );
}

#[test]
fn a_deeply_nested_pattern_is_refused() {
    let (scratch, pattern) = (Scratch::new(&[("in", "a\na\n")]), format!("(?<a>a{})", "+".repeat(240)));
    scratch.refuses(&format!("millrun map in --pattern '{pattern}'"), 2, &["nested", "64"]);
    scratch.refuses(&format!("millrun map in --where \"regexp_matches(a, '{pattern}')\""), 2, &["nested", "64"]);
}
