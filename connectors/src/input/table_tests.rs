//! Tables in text and in folders, read through whole jobs.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, RecordBatch, StringArray, StructArray};
use millrun_engine::Usage::{Any, Key, Number, Presence, Text};
use millrun_engine::{Comparison, Constraint, Demand, Error, Graph, Rest, counter};

use super::Input;
use super::columnar::tests::stored;
use super::testing::{Folder, collect, context, demand, read, rows};

fn in_folder(files: &[(&str, impl AsRef<[u8]>)], demand: &Demand) -> Result<Vec<String>, String> {
    read(&Input::new(Folder::with(files).path("")), demand, &context(2, None)).map_err(|error| error.to_string())
}

fn parquet<const N: usize>(columns: [(&str, ArrayRef); N]) -> Vec<u8> {
    stored(&RecordBatch::try_from_iter(columns).unwrap(), "parquet", 100)
}

/// More rows than a sample takes, and then `last`.
fn long_table(header: &str, row: &str, last: &str) -> (String, usize) {
    let count = 1_000_000 / row.len();
    ([header, &row.repeat(count), last].concat(), count)
}

#[test]
fn rows_do_not_depend_on_threads_chunks_or_formats() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..40 {
        let (folder, mut expected) = (Folder::with(&[("_SUCCESS", "")]), Vec::new());
        for file in 0..random.usize(1..20) {
            let notes = ["plain", "a,b", "two\nlines", "say \"x\"", "é\r\n,1"];
            let table: Vec<(i32, &str)> =
                (0..random.usize(1..20)).map(|_| (random.i32(..), random.choice(notes).unwrap())).collect();
            expected.extend(table.iter().map(|(n, note)| format!("{n}|{note}")));
            let lines =
                |line: &dyn Fn(i32, &str) -> String| table.iter().map(|row| line(row.0, row.1)).collect::<String>();
            let csv = lines(&|n, note| format!("\"{}\",{n}\r\n", note.replace('"', "\"\"")));
            let (extension, bytes) = match random.usize(..5) {
                0 => ("csv", format!("\u{feff}Note,N\r\n{csv}").into_bytes()),
                1 => ("csv", format!("\u{feff}note,n\r\n{csv}").encode_utf16().flat_map(u16::to_be_bytes).collect()),
                2 => ("CSV.zst", zstd::encode_all(format!("note,n\r\n{csv}").as_bytes(), 1).unwrap()),
                3 => ("jsonl", lines(&|n, note| format!("{{\"n\":{n},\"note\":{note:?}}}\n")).into_bytes()),
                _ => {
                    let numbers = Arc::new(Int32Array::from_iter_values(table.iter().map(|row| row.0)));
                    let notes = Arc::new(StringArray::from_iter_values(table.iter().map(|row| row.1)));
                    ("parquet", parquet([("n", numbers), ("note", notes)]))
                }
            };
            folder.write(&format!("{file:02}.{extension}"), bytes);
        }
        let context = context(random.usize(1..5), random.choice([None, Some(1), Some(7), Some(100)]).unwrap());
        let found = read(&Input::new(folder.path("")), &demand(&[("n", Number), ("note", Key)]), &context);
        assert_eq!(found.unwrap(), expected);
        assert_eq!(context.counter(counter::INPUT_ROWS).get(), expected.len() as u64);
    }
}

#[test]
fn missing_columns_are_null_and_types_widen_across_formats() {
    let typed = parquet([("v", Arc::new(Int32Array::from(vec![2]))), ("t", Arc::new(StringArray::from(vec!["y"])))]);
    let files = [("1.csv", &b"k,V\nx,1.5\n"[..]), ("2.parquet", &typed), ("3.csv", b"")];
    let all = Demand { rest: Rest::Spelled { kinds: false }, ..demand(&[("t", Presence)]) };
    assert_eq!(in_folder(&files, &all).unwrap(), ["x|1.5|~", "~|2.0|y"]);
    assert!(in_folder(&files, &demand(&[("w", Any)])).unwrap_err().contains("k, V, t"));
}

#[test]
fn a_field_of_a_struct_brings_its_column() {
    let inner: ArrayRef = Arc::new(Int32Array::from(vec![2]));
    let files = [("a.parquet", parquet([("s", Arc::new(StructArray::try_from(vec![("n", inner)]).unwrap()))]))];
    assert_eq!(in_folder(&files, &demand(&[("s.n", Number)])).unwrap(), ["{n: 2}"]);
}

#[test]
fn folders_are_columns_in_every_format() {
    let typed = parquet([("line", Arc::new(StringArray::from(vec!["a"])))]);
    for (name, bytes) in [("a.csv", &b"line\na\n"[..]), ("a.parquet", &typed), ("a.txt", b"a\n")] {
        let folders = ["id=007/at=a%2Fb", "id=7/at=__HIVE_DEFAULT_PARTITION__", "x"];
        let names = folders.map(|folder| format!("{folder}/{name}"));
        let files: Vec<_> = names.iter().map(|name| (name.as_str(), bytes)).collect();
        let expected = ["a|007|a/b", "a|7|~", "a|~|~"];
        assert_eq!(in_folder(&files, &demand(&[("line", Text), ("ID", Key), ("at", Any)])).unwrap(), expected);
        assert_eq!(in_folder(&files, &Demand { rest: Rest::Typed, ..demand(&[]) }).unwrap(), expected);
    }
}

#[test]
fn folders_that_a_filter_rules_out_are_not_read() {
    let files = [("day=10/a.csv", "v\n1\n"), ("day=8/a.parquet", "broken"), ("day=9/a.csv", "v,w\n2,3\n")];
    let after = |day, column| {
        let values = Arc::new(Int64Array::from(vec![day]));
        let constraints =
            vec![Constraint { column: "day".into(), comparison: Comparison::Greater, values, sieve: None }];
        in_folder(&files, &Demand { constraints, ..demand(&[("day", Number), (column, Number)]) })
    };
    assert_eq!(after(9, "v").unwrap(), ["10|1"]);
    assert_eq!(after(9, "w").unwrap(), ["10|~"]);
    assert!(after(10, "v").unwrap().is_empty());
    assert!(after(7, "v").unwrap_err().contains("a.parquet"));
}

#[test]
fn a_late_misfit_is_mended_by_a_survey_even_on_a_pipe() {
    let (text, count) = long_table("v,note\noops,x\n", &format!("1,{}\n", "x".repeat(200)), "1.5,x\n");
    let folder = Folder::with(&[("a.csv", &text)]);
    let fifo = folder.fifo("pipe", move |mut pipe| std::io::Write::write_all(&mut pipe, text.as_bytes()).unwrap());
    for path in [folder.path("a.csv"), fifo] {
        let (context, demand) = (context(3, None), demand(&[("v", Number)]));
        let input = Input::new(path).bad_rows(folder.path("bad.jsonl")).overwrite_bad_rows();
        let mut dataset = input.open(&context).unwrap();
        assert!(!dataset.is_settled(&demand).unwrap());
        assert!(matches!(collect(&mut dataset, &demand, &context), Err(Error::Misfit(_))));
        dataset.survey(&demand).unwrap();
        assert!(dataset.is_settled(&demand).unwrap());
        let found = rows(&collect(&mut dataset, &demand, &context).unwrap());
        dataset.finish().unwrap();
        assert_eq!((found.len(), &*found[0], &*found[count]), (count + 1, "1.0", "1.5"));
        assert_eq!(std::fs::read_to_string(folder.path("bad.jsonl")).unwrap().matches("oops,x").count(), 1);
        assert_eq!(context.counter(counter::INPUT_ROWS).get(), count as u64 + 2);
    }
}

#[test]
fn a_job_that_cannot_start_again_does_not_wait_for_a_full_sample() {
    let folder = Folder::with(&[("a", "")]);
    let (release, held) = std::sync::mpsc::channel::<()>();
    let fifo = folder.fifo("pipe", move |mut pipe| {
        std::io::Write::write_all(&mut pipe, b"k,v\na,1\n").unwrap();
        let _ = held.recv();
        std::io::Write::write_all(&mut pipe, b"b,2\n").unwrap();
    });
    let context = context(2, None);
    let demand = Demand { misfit: millrun_engine::Misfit::Widen, ..demand(&[("v", Number)]) };
    let mut dataset = Input::new(fifo).open(&context).unwrap();
    assert!(!dataset.is_settled(&demand).unwrap());
    drop(release);
    assert_eq!(rows(&collect(&mut dataset, &demand, &context).unwrap()), ["1", "2"]);
}

#[test]
fn a_json_field_beyond_the_sample_is_found_before_the_job() {
    let (text, count) = long_table("", &format!("{{\"a\":\"{}\"}}\n", "x".repeat(200)), "{\"b\":2}");
    let files = [("a.jsonl", text)];
    let found = in_folder(&files, &demand(&[("b", Number)])).unwrap();
    assert_eq!((found.len(), &*found[0], &*found[count]), (count + 1, "~", "2"));
    assert!(in_folder(&files, &demand(&[("c", Number)])).unwrap_err().contains("a, b"));
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let folder = Folder::with(&[("s.csv", "Report\n\nk,amount\n\"a\nb\",1\na,oops\n")]);
    for batch_bytes in [None, Some(1)] {
        let error = read(&Input::new(folder.path("")), &demand(&[("amount", Number)]), &context(2, batch_bytes));
        let error = error.unwrap_err().to_string();
        assert!(error.contains("s.csv, line 6") && error.contains("oops"), "{error}");
    }
}

#[test]
fn a_line_that_is_not_utf8_can_be_set_aside() {
    let folder = Folder::with(&[("a.txt", b"a\ncaf\xe9\nb\n")]);
    let input = Input::new(folder.path("a.txt")).bad_rows(folder.path("bad.csv"));
    assert_eq!(read(&input, &demand(&[]), &context(2, None)).unwrap(), ["a", "b"]);
    assert!(std::fs::read_to_string(folder.path("bad.csv")).unwrap().contains("caf"));
}

#[test]
fn flags_make_text_a_table() {
    let folder = Folder::with(&[("a.log", "a:1\nb:2\n")]);
    let (input, demand) = (Input::new(folder.path("")), demand(&[("n", Number)]));
    let read = |input: Input| read(&input, &demand, &context(2, None));
    assert_eq!(read(input.clone().pattern(r":(?<n>\d+)")).unwrap(), ["1", "2"]);
    assert_eq!(read(input.clone().delimiter(b':').columns(["k", "n"])).unwrap(), ["1", "2"]);
    assert!(read(input).unwrap_err().to_string().contains("--format"));
}

#[test]
fn inputs_of_the_wrong_kind_are_refused() {
    let typed = parquet([("v", Arc::new(arrow::array::Float64Array::from(vec![1.5])))]);
    assert!(in_folder(&[("part-0", &typed)], &demand(&[])).unwrap_err().contains("--format parquet"));
    assert!(in_folder(&[("a.csv", ""), ("b.txt", "")], &demand(&[])).unwrap_err().contains("b.txt is plain text"));
    let (folder, context) = (Folder::with(&[("a.parquet", &typed)]), context(1, None));
    let refusal = |input: Input| read(&input, &demand(&[("v", Any)]), &context).unwrap_err().to_string();
    assert!(refusal(Input::new(folder.path("")).lines_unless_columnar()).contains("--column"));
    assert!(refusal(Input::new(folder.path("")).types("v:int")).contains("can't be read as Int64"));
}

#[test]
fn an_empty_folder_has_any_column_and_no_rows() {
    let (folder, context) = (Folder::with(&[("_SUCCESS", "")]), context(2, None));
    for input in [Input::new(folder.path("")), Input::parquet(folder.path(""))] {
        let (mut dataset, demand) = (input.open(&context).unwrap(), demand(&[("v", Number)]));
        assert_eq!(dataset.plan(&demand, &mut Graph::new(&context)).unwrap().1.field(0).name(), "v");
        assert!(collect(&mut dataset, &demand, &context).unwrap().is_empty());
    }
}
