//! Plain text, read through whole jobs.

use std::io::Write;

use millrun_engine::{Demand, Usage, counter};

use super::testing::{Folder, context, read};
use super::{Input, LINE};

fn lines(ordered: bool) -> Demand {
    Demand { columns: vec![(LINE.into(), Usage::Text)], ordered, ..Demand::default() }
}

/// `text` as a file with this extension stores it. Packed files get two members.
fn stored(text: &str, extension: &str) -> Vec<u8> {
    let (first, second) = text.as_bytes().split_at(text.len() / 2);
    let members = |pack: fn(&[u8]) -> Vec<u8>| [pack(first), pack(second)].concat();
    fn drain(mut reader: impl std::io::Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        bytes
    }
    match extension {
        "gz" => members(|bytes| drain(flate2::read::GzEncoder::new(bytes, flate2::Compression::fast()))),
        "bz2" => members(|bytes| drain(bzip2::read::BzEncoder::new(bytes, bzip2::Compression::fast()))),
        "zst" => members(|bytes| zstd::encode_all(bytes, 1).unwrap()),
        "utf16" => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        "marked" => format!("\u{feff}{text}").into(),
        _ => text.into(),
    }
}

#[test]
fn rows_do_not_depend_on_threads_chunks_or_storage() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..40 {
        let folder = Folder::with(&[("_SUCCESS", "no")]);
        let (mut expected, mut bytes) = (Vec::new(), 0);
        for file in 0..random.usize(..6) {
            let pieces = ["a", "é", " ", "\n", "\r", "\r\n", "a longer piece"];
            let text: String = (0..random.usize(..80)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let extension = random.choice(["txt", "txt", "gz", "zst", "bz2", "utf16", "marked"]).unwrap();
            let stored = stored(&text, extension);
            bytes += stored.len() as u64;
            folder.write(&format!("{file}.{extension}"), stored);
            expected.extend(text.replace("\r\n", "\n").replace('\r', "\n").lines().map(String::from));
        }
        let context = context(random.usize(1..5), random.choice([None, Some(1), Some(7), Some(100)]).unwrap());
        let demand = Demand { words_only: random.bool(), ..lines(random.bool()) };
        let mut found = read(&Input::text(folder.path("")), &demand, &context).unwrap();
        assert_eq!(context.counter(counter::INPUT_ROWS).get(), expected.len() as u64);
        assert_eq!((context.counter(counter::INPUT_BYTES).get(), context.expected_bytes().get()), (bytes, bytes));
        for rows in [&mut found, &mut expected] {
            if demand.words_only {
                *rows = rows.iter().flat_map(|row| row.split_whitespace()).map(String::from).collect();
            }
            if !demand.ordered {
                rows.sort();
            }
        }
        assert_eq!(found, expected);
    }
}

#[test]
fn a_cut_off_file_is_named() {
    let text: String = (0..3000).map(|number| format!("{number}\n")).collect();
    for extension in ["gz", "zst", "bz2"] {
        let (name, whole) = (format!("cut.{extension}"), stored(&text, extension));
        let folder = Folder::with(&[(&name, &whole[..whole.len() - 3])]);
        for batch_bytes in [None, Some(500)] {
            let error = read(&Input::text(folder.path("")), &lines(false), &context(2, batch_bytes)).unwrap_err();
            assert!(error.to_string().contains(&format!("{name} is cut off")), "{error}");
        }
    }
}

#[test]
fn another_encoding_needs_its_label() {
    let folder = Folder::with(&[("old.txt", b"ok\r\nok\rcaf\xe9\n")]);
    let input = Input::new(folder.path("old.txt"));
    let error = read(&input, &lines(true), &context(2, Some(3))).unwrap_err().to_string();
    assert!(error.contains("old.txt") && error.contains("line 3") && error.contains("--encoding"), "{error}");
    assert_eq!(read(&input.encoding("latin1"), &lines(true), &context(2, Some(3))).unwrap(), ["ok", "ok", "café"]);
}

#[test]
fn a_pipe_that_stays_open_is_read_as_it_comes_and_does_not_hold_a_failed_job() {
    let folder = Folder::with(&[("a", "")]);
    let (release, held) = std::sync::mpsc::channel::<()>();
    let fifo = folder.fifo("pipe", move |mut pipe| {
        pipe.write_all(b"ok\n\xff\n").unwrap();
        let _ = held.recv();
    });
    let error = read(&Input::text(fifo), &lines(true), &context(2, None)).unwrap_err();
    assert!(error.to_string().contains("line 2"), "{error}");
    drop(release);
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_that_reports_no_size_is_read() {
    let found = read(&Input::text("/proc/self/status"), &lines(true), &context(2, None)).unwrap();
    assert!(found[0].starts_with("Name:"));
}
