//! Files appear whole or not at all, and nothing else is harmed.

use std::os::unix::fs::{PermissionsExt, symlink};

use millrun_engine::{Error, counter};

use super::super::staging::Staging;
use super::*;

fn one() -> Job {
    Job::of(&counts(&[("a", 1)]))
}

fn failing() -> Job {
    one().then(|_| Err(Error::Data("broken".into())))
}

#[test]
fn a_folder_gets_every_part_and_then_its_mark() {
    let folder = tempfile::tempdir().unwrap();
    let job = || one().send(2, &counts(&[("z", 2)])).send(0, &counts(&[("b", 3)])).with(|results| results.parts = 3);
    let out = folder.path().join("new/deep/text");
    assert_eq!(job().run(&Output::path(&out)).unwrap().get(counter::OUTPUT_ROWS), 3);
    assert_eq!(listing(&out), ["_SUCCESS", "part-r-00000", "part-r-00001", "part-r-00002"]);
    assert_eq!(read(out.join("part-r-00000")), "a\t1\nb\t3\n");

    let out = folder.path().join("csv");
    job().with(|results| results.map_only = true).run(&Output::dir(&out).format(Format::Csv)).unwrap();
    assert_eq!(read(out.join("part-m-00001.csv")), "word,n\n");
    assert_eq!(read(out.join("part-m-00002.csv")), "word,n\nz,2\n");

    let out = folder.path().join("lazy");
    job().run(&Output::dir(&out).part_prefix("part-").lazy()).unwrap();
    assert_eq!(listing(&out), ["_SUCCESS", "part-00000", "part-00002"]);
    assert_eq!(job().text("all.csv"), "word,n\na,1\nz,2\nb,3\n");
}

#[test]
fn a_failed_job_leaves_nothing_and_spares_earlier_output() {
    for name in ["new/out", "new/out.txt"] {
        let folder = tempfile::tempdir().unwrap();
        let output = Output::path(folder.path().join(name));
        assert_eq!(failing().refusal(&output), "broken");
        assert!(listing(folder.path()).is_empty());

        one().run(&output).unwrap();
        let before = listing(folder.path());
        let data = folder.path().join(before.last().unwrap());
        assert!(output.check().unwrap_err().to_string().contains("--overwrite"));
        failing().refusal(&output.clone().overwrite());
        assert_eq!((listing(folder.path()), read(&data)), (before.clone(), "a\t1\n".into()));

        Job::of(&counts(&[("b", 2)])).run(&output.overwrite()).unwrap();
        assert_eq!((listing(folder.path()), read(&data)), (before, "b\t2\n".into()));
    }
}

#[test]
fn what_appears_while_the_job_runs_is_spared() {
    for (name, intruder, overwrite) in
        [("out.txt", "out.txt", false), ("out", "out/part-00007", false), ("out", "out/thesis.txt", true)]
    {
        let folder = tempfile::tempdir().unwrap();
        let (output, path) = (Output::path(folder.path().join(name)), folder.path().join(intruder));
        let job = one().then(move |_| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "precious").unwrap();
            Ok(())
        });
        assert!(job.refusal(&if overwrite { output.overwrite() } else { output }).contains("--overwrite"));
        assert_eq!(listing(folder.path()), [intruder]);
        assert_eq!(read(folder.path().join(intruder)), "precious");
    }
}

#[test]
fn only_a_folder_of_parts_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    fs::create_dir(&out).unwrap();
    one().run(&Output::dir(&out).partition_by(["word"])).unwrap();
    fs::write(out.join("word=a/notes.txt"), "precious").unwrap();
    assert!(one().refusal(&Output::dir(&out).overwrite()).contains("word=a/notes.txt"));
    fs::remove_file(out.join("word=a/notes.txt")).unwrap();
    one().run(&Output::dir(&out).overwrite()).unwrap();
    assert_eq!(listing(folder.path()), ["out/_SUCCESS", "out/part-r-00000"]);
}

#[test]
fn links_are_followed_and_permissions_are_kept() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    let mode = |name| fs::metadata(at(name)).unwrap().permissions().mode();
    symlink("real", at("link.txt")).unwrap();
    one().run(&Output::path(at("link.txt"))).unwrap();
    fs::write(at("usual"), "").unwrap();
    assert_eq!(mode("real"), mode("usual"));

    fs::set_permissions(at("real"), fs::Permissions::from_mode(0o600)).unwrap();
    Job::of(&counts(&[("b", 2)])).run(&Output::path(at("link.txt")).overwrite()).unwrap();
    assert!(at("link.txt").is_symlink());
    assert_eq!((read(at("real")), mode("real") & 0o777), ("b\t2\n".into(), 0o600));
}

#[test]
fn leftovers_of_dead_jobs_are_removed_and_those_of_live_ones_are_not() {
    let folder = tempfile::tempdir().unwrap();
    let live = Staging::folder(folder.path()).unwrap();
    fs::create_dir_all(folder.path().join(".millrun-0123456789.tmp/k=v")).unwrap();
    fs::write(folder.path().join(".millrun-abcdefghij.tmp"), "half").unwrap();
    one().run(&Output::path(folder.path().join("out.txt"))).unwrap();
    assert_eq!(listing(folder.path()), [live.path().file_name().unwrap().to_str().unwrap(), "out.txt"]);
}

#[test]
fn devices_and_pipes_are_written_in_place() {
    assert!(Output::path("/dev/null").is_visible_early() && Output::path("/dev/stdout").is_visible_early());
    assert!(!Output::path("out.csv").is_visible_early());
    one().run(&Output::path("/dev/null")).unwrap();

    let pipe_path = |writer: &std::io::PipeWriter| format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(writer));
    let (reader, writer) = std::io::pipe().unwrap();
    one().run(&Output::path(pipe_path(&writer))).unwrap();
    drop(writer);
    assert_eq!(std::io::read_to_string(reader).unwrap(), "a\t1\n");

    let (mut reader, writer) = std::io::pipe().unwrap();
    let head = std::thread::spawn(move || std::io::Read::read_exact(&mut reader, &mut [0]));
    let outcome = Job::of(&counts(&[(&"x".repeat(4 << 20), 1)])).run(&Output::path(pipe_path(&writer)));
    assert!(matches!(outcome, Err(Error::OutputClosed)));
    head.join().unwrap().unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_named() {
    assert!(one().refusal(&Output::path("/dev/full")).starts_with("writing /dev/full: No space left"));
}

#[test]
fn no_value_leaves_its_folder_or_passes_for_another() {
    let folder = tempfile::tempdir().unwrap();
    let keys = [Some("../../é x"), None, Some(""), Some("__HIVE_DEFAULT_PARTITION__"), None];
    let rows =
        table([("_k", Arc::new(StringViewArray::from_iter(keys))), ("v", Arc::new(Int64Array::from_iter(0..5)))]);
    Job::of(&rows).run(&Output::dir(folder.path()).partition_by(["_K"]).format(Format::Csv)).unwrap();
    let folders = ["", "%5F_HIVE_DEFAULT_PARTITION__", "..%2F..%2Fé%20x", "__HIVE_DEFAULT_PARTITION__"];
    let files = folders.map(|value| format!("%5Fk={value}/part-r-00000.csv"));
    assert_eq!(listing(folder.path())[..4], files);
    assert_eq!(files.map(|file| read(folder.path().join(file))), ["v\n2\n", "v\n3\n", "v\n0\n", "v\n1\n4\n"]);

    let refusal = |output: Output| Job::of(&counts(&[(&"x".repeat(300), 1)])).refusal(&output);
    let out = folder.path().join("other");
    assert!(refusal(Output::dir(&out).partition_by(["word"])).contains("255 bytes"));
    assert!(refusal(Output::dir(&out).partition_by(["word", "n"])).contains("every column"));
    assert!(refusal(Output::stdout().partition_by(["word"])).contains("a folder"));
}

#[test]
fn more_folders_than_fit_in_memory_keep_their_rows_in_order() {
    const FOLDERS: i64 = 8300;
    let round = |round| {
        let values = Int64Array::from_iter_values((0..FOLDERS).map(|key| key * 2 + round));
        table([("k", Arc::new(Int64Array::from_iter_values(0..FOLDERS))), ("v", Arc::new(values))])
    };
    for format in [Format::Csv, Format::Parquet] {
        let folder = tempfile::tempdir().unwrap();
        Job::of(&round(0))
            .send(0, &round(1))
            .run(&Output::dir(folder.path()).partition_by(["k"]).format(format))
            .unwrap();
        for key in (0..FOLDERS).step_by(97) {
            let inner = folder.path().join(format!("k={key}"));
            let files = listing(&inner).into_iter().map(|name| inner.join(name));
            let text: String = match format {
                Format::Csv => files.map(read).collect(),
                _ => {
                    let values = files.flat_map(|file| ints(&read_parquet(file), 0));
                    values.fold("v\n".to_string(), |text, value| format!("{text}{value}\n"))
                }
            };
            assert_eq!(text, format!("v\n{}\n{}\n", key * 2, key * 2 + 1));
        }
    }
}
