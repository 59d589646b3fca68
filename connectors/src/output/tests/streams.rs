//! A stream's results show while it runs.

use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;

use arrow::array::Float64Array;
use arrow::datatypes::DataType;
use arrow::ipc::reader::FileReader;

use super::*;

fn stream(first: &RecordBatch) -> Job {
    Job::of(first).with(|results| results.stream = true)
}

fn watermark(out: &mut Outbox) -> Result<()> {
    out.watermark(1);
    Ok(())
}

#[test]
fn rows_reach_a_pipe_before_the_end() {
    let (reader, writer) = std::io::pipe().unwrap();
    let job = stream(&counts(&[("a", 1)])).then(|_| {
        assert_eq!(BufReader::new(reader).lines().next().unwrap().unwrap(), "a\t1");
        Ok(())
    });
    job.run(&Output::path(format!("/dev/fd/{}", writer.as_raw_fd()))).unwrap();
}

#[test]
fn a_watermark_publishes_a_whole_part() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("_rejected")).unwrap();
    let first = folder.path().join("part-r-00000_0000000000.parquet");
    let job = stream(&counts(&[("a", 1)])).with(|results| results.ordered = false).then(watermark).then(move |out| {
        while !first.exists() {
            out.check_running()?;
            std::thread::yield_now();
        }
        assert_eq!(ints(&read_parquet(first), 1), [1]);
        Ok(())
    });
    let output = Output::dir(folder.path()).format(Format::Parquet);
    job.send(0, &counts(&[("a", 2)])).run(&output).unwrap();
    let parts = ["part-r-00000_0000000000.parquet", "part-r-00000_0000000001.parquet"];
    assert_eq!(listing(folder.path()), ["_SUCCESS", "_rejected", parts[0], parts[1]]);

    assert!(stream(&counts(&[])).refusal(&output).contains("--overwrite"));
    stream(&counts(&[("b", 3)])).run(&output.overwrite().partition_by(["word"])).unwrap();
    assert_eq!(listing(folder.path()), ["_SUCCESS", "_rejected", &format!("word=b/{}", parts[0])]);
}

#[test]
fn a_widened_column_starts_a_new_part() {
    for format in [Format::Parquet, Format::Arrow] {
        let folder = tempfile::tempdir().unwrap();
        let job = stream(&table([("v", Arc::new(Int64Array::from(vec![1])))]));
        let job = job.send(0, &table([("v", Arc::new(Float64Array::from(vec![1.5])))]));
        job.run(&Output::dir(folder.path()).format(format)).unwrap();
        let types = listing(folder.path()).into_iter().skip(1).map(|name| {
            let path = folder.path().join(name);
            let schema = match format {
                Format::Parquet => read_parquet(path).schema(),
                _ => FileReader::try_new(fs::File::open(path).unwrap(), None).unwrap().schema(),
            };
            schema.field(0).data_type().clone()
        });
        assert_eq!(types.collect::<Vec<_>>(), [DataType::Int64, DataType::Float64]);
    }
}

#[test]
fn later_totals_never_overtake_earlier_ones() {
    let folder = tempfile::tempdir().unwrap();
    let first = stream(&counts(&vec![("a", 0); 100_000])).with(|results| results.ordered = false);
    (1..50).fold(first, |job, n| job.send(0, &counts(&[("a", n)]))).run(&Output::dir(folder.path())).unwrap();
    let text: String = listing(folder.path()).iter().map(|name| read(folder.path().join(name))).collect();
    assert!(text.lines().skip(99_999).eq((0..50).map(|n| format!("a\t{n}"))));
}

#[test]
fn a_single_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    assert!(stream(&counts(&[])).refusal(&Output::path(folder.path().join("x.csv"))).contains("give -o a folder"));
    assert!(listing(folder.path()).is_empty());
}
