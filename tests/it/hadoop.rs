//! `millrun streaming`, and programs as steps of a pipeline.

use std::collections::BTreeMap;

use millrun::arrow::array::AsArray;
use millrun::{Input, Pipeline, Program, Streaming};

use crate::common::Scratch;

const COMPARATOR: &str =
    "-D mapreduce.job.output.key.comparator.class=org.apache.hadoop.mapred.lib.KeyFieldBasedComparator";
const PARTITIONER: &str = "-partitioner org.apache.hadoop.mapred.lib.KeyFieldBasedPartitioner";

/// The command that runs a job from `in` to `out`. The generic options end at `|`.
fn job(flags: &str) -> String {
    let (generic, rest) = flags.split_once(" | ").unwrap_or(("", flags));
    format!("rm -rf out; mkdir -p tmp; millrun streaming {generic} -input in -output out --temp-dir tmp {rest}")
}

/// The parts that a job writes, and its standard error.
#[track_caller]
fn run(scratch: &Scratch, flags: &str) -> (Vec<String>, String) {
    let ran = scratch.run(&job(flags));
    assert_eq!(ran.status, Some(0), "{flags}: {ran:?}");
    let names = scratch.list("out");
    assert_eq!((names[0].as_str(), scratch.list("tmp").len()), ("_SUCCESS", 0));
    (names[1..].iter().map(|name| scratch.read(&format!("out/{name}"))).collect(), ran.stderr)
}

#[track_caller]
fn parts(input: &str, flags: &str) -> Vec<String> {
    run(&Scratch::new(&[("in", input)]), flags).0
}

#[track_caller]
fn assert_lines(text: &str, lines: &[&str]) {
    assert!(lines.iter().all(|line| text.lines().any(|own| own == *line)), "{lines:?} in {text}");
}

#[test]
fn keys_go_to_the_parts_that_hadoop_picks() {
    let input = "é\nmapreduce\n\nhadoop\na\n";
    assert_eq!(parts(input, "-mapper cat -numReduceTasks 3"), ["mapreduce\t\n", "\t\nhadoop\t\n", "a\t\né\t\n"]);
    let addresses = "11.12.1.2\n11.14.2.3\n11.11.4.1\n11.12.1.1\n";
    for fields in ["mapred.text.key.partitioner.options=-k1,2", "num.key.fields.for.partition=2"] {
        let flags =
            format!("-D map.output.key.field.separator=. -D {fields} | -mapper cat -numReduceTasks 3 {PARTITIONER}");
        assert_eq!(parts(addresses, &flags), ["11.12.1.1\t\n11.12.1.2\t\n", "", "11.11.4.1\t\n11.14.2.3\t\n"]);
        assert_eq!(parts(addresses, &format!("{flags} -lazyOutput")).len(), 2);
    }
}

/// Hadoop 3.5's own class places these keys so.
#[test]
fn key_fields_are_hashed_with_hadoops_quirks() {
    let keys = "a::b::c\nd::é::f\n日本::😀\ng\n\nh::::i\nxy::z\n";
    for (options, expected) in [
        ("", " 日本::😀 |a::b::c d::é::f ||g h::::i |xy::z "),
        ("-k2,2", " g h::::i |a::b::c |xy::z |d::é::f 日本::😀 |"),
        ("-k1.2,1.4", " d::é::f g |日本::😀 |xy::z ||a::b::c h::::i "),
    ] {
        let fields = format!("-D map.output.key.field.separator=:: -D mapred.text.key.partitioner.options={options}");
        let parts = parts(keys, &format!("{fields} | -mapper cat -numReduceTasks 5 {PARTITIONER}"));
        assert_eq!(parts.join("|").replace("\t\n", " "), expected, "{options}");
    }
}

#[test]
fn keys_sort_by_bytes_or_by_fields() {
    assert_eq!(parts("a\x01\t1\na\tz\na\0\t\0\na\ty\n", "-mapper cat"), ["a\ty\na\tz\na\0\t\0\na\x01\t1\n"]);
    let sorted = |options: &str, keys: &str| {
        let settings = format!("-D map.output.key.field.separator=, -D 'mapred.text.key.comparator.options={options}'");
        let reversed: String = keys.rsplit(' ').map(|key| format!("{key}\n")).collect();
        let output = parts(&reversed, &format!("{COMPARATOR} {settings} | -mapper cat")).concat();
        assert_eq!(output.split_whitespace().collect::<Vec<_>>().join(" "), keys, "{options}");
    };
    sorted("-n", &format!("-10 -9.5 -9.25 -9 -.5 0 .05 0.5 2 010 99999999999999999999 {}", "1".repeat(200)));
    sorted("-k2,2nr -k1,1", "a,10 b,10 a,9 a,-1 z");
    sorted("-r -k 1.2,1.3 -k2n", "abz,1 zbb,2 abb,10 zb,0 q");
}

#[test]
fn separators_and_key_fields_shape_every_line() {
    let map = "-D stream.map.output.field.separator=:: -D stream.num.map.output.key.fields=2";
    assert_eq!(parts("b::1::x::y\na::2\n", &format!("{map} | -mapper cat")), ["a::2\t\nb::1\tx::y\n"]);
    let reduce = "-D stream.reduce.input.field.separator=, -D stream.reduce.output.field.separator=,";
    let flags = format!("{reduce} -D mapred.textoutputformat.separator== | -mapper cat -reducer cat");
    assert_eq!(parts("k\tv,w\n", &flags), ["k=v,w\n"]);
    assert_eq!(parts("b\t1\na\n", "-io keyonlytext -mapper cat -reducer cat"), ["a\nb\t1\n"]);
    assert_eq!(parts("a,b\n", r#"-mapper "tr ',' '\r'" -reducer NONE"#), ["a\t\nb\t\n"]);
}

#[test]
fn input_formats_give_hadoops_keys() {
    let text = "\u{feff}a\r\nb=1=2\rc\n\nd";
    assert_eq!(parts(text, "-numReduceTasks 2"), ["0\ta\n6\tb=1=2\n12\tc\n14\t\n", "15\td\n"]);
    let pairs = "-D key.value.separator.in.input.line== | -inputformat KeyValueTextInputFormat -mapper cat";
    assert_eq!(parts(text, pairs), ["\t\na\t\nb\t1=2\nc\t\nd\t\n"]);
    let lines = "-D mapred.line.input.format.linespermap=3 | -inputformat NLineInputFormat -mapper cat -reducer NONE";
    assert_eq!(parts(text, lines), ["0\ta\n6\tb=1=2\n12\tc\n", "14\t\n15\td\n"]);
    assert_eq!(parts("a\nb;;;c", "-D 'textinputformat.record.delimiter=;;' | -reducer NONE"), ["0\ta\nb\n5\t;c\n"]);
}

#[test]
fn splits_of_any_size_hold_each_line_once() {
    let mut random = fastrand::Rng::with_seed(7);
    let text: String = (0..60).map(|_| ["a", "bcd", "\n", "\r", "\r\n"][random.usize(..5)]).collect();
    let scratch = Scratch::new(&[("in", &text)]);
    let whole = run(&scratch, "-reducer NONE").0.concat();
    for maps in [2, 7, 30, 1000] {
        let split = run(&scratch, &format!("-D mapred.map.tasks={maps} | -reducer NONE")).0;
        assert!(split.len() >= maps.min(text.len()) && split.concat() == whole, "{maps}");
    }
}

#[test]
fn inputs_are_listed_and_unpacked_by_hadoops_rules() {
    let scratch =
        Scratch::new(&[("in/a", "1\n"), ("in/b", "2\n"), ("in/empty", ""), ("in/_log", "x"), ("d/e/f", "3\n")]);
    assert_eq!(run(&scratch, "-mapper cat -reducer NONE").0, ["1\t\n", "2\t\n", ""]);
    assert_eq!(run(&scratch, r"-mapper cat -input '{in/[!a],d/*/\f},in/?'").0, ["1\t\n1\t\n2\t\n2\t\n2\t\n3\t\n"]);
    scratch.refuses(&job("-input d"), 5, &["d/e", "Not a file"]);
    assert_eq!(run(&scratch, "-D mapred.input.dir.recursive=true | -mapper cat -input d").0, ["1\t\n2\t\n3\t\n"]);
    for (codec, name) in [("Default", "deflate"), ("Gzip", "gz"), ("BZip2", "bz2"), ("ZStandard", "zst")] {
        let packing = format!("-D mapred.output.compress=true -D mapred.output.compression.codec={codec}Codec");
        scratch.ok(&format!("{}; mv out {name}.gz", job(&format!("{packing} | -mapper cat -numReduceTasks 3"))));
        scratch.ok(&format!("millrun streaming -input {name}.gz -output {name}.zst -mapper cat"));
        assert_eq!(scratch.list(&format!("{name}.gz"))[1], format!("part-00000.{name}"));
        assert_eq!(scratch.read(&format!("{name}.zst/part-00000")), "1\t\n2\t\n");
    }
    scratch.write("in/latin", b"\xe9\t\xff\n");
    assert_eq!(scratch.ok(&format!("{}; tail -1 out/part* | od -An -tx1", job("-mapper cat"))), " e9 09 ff 0a\n");
}

#[test]
fn aggregate_computes_each_function() {
    let values = [
        ("LongValueSum", "5 5 -3", "7"),
        ("longvaluemax", "9 10", "10"),
        ("LongValueMin", "9 10", "9"),
        ("DoubleValueSum", "1.5 1.5", "3.0"),
        ("StringValueMax", "9 10", "9"),
        ("StringValueMin", "9 10", "10"),
        ("UniqValueCount", "x y x", "2"),
        ("ValueHistogram", "x y\t2 y", "2\t1\t3\t3\t2.0\t1.0"),
    ];
    let lines =
        values.iter().flat_map(|(name, values, _)| values.split(' ').map(move |one| format!("{name}:a:b\t{one}\n")));
    let expected: BTreeMap<_, _> = values.iter().map(|(name, _, result)| (name, format!("a:b\t{result}\n"))).collect();
    assert_eq!(
        parts(&lines.collect::<String>(), "-mapper cat -reducer aggregate"),
        [String::from_iter(expected.into_values())]
    );
    for (line, word) in [("Sum:a\t1", "Sum:a"), ("LongValueSum:a\t1.5", "1.5")] {
        Scratch::new(&[("in", line)]).refuses(&job("-mapper cat -reducer aggregate"), 1, &[word]);
    }
}

#[test]
fn tasks_get_their_files_and_their_environment() {
    let show = "cat - side; echo $mapreduce_task_ismap $mapred_task_partition ${map_input_file##*/} $my_name $A $B\n";
    let scratch = Scratch::new(&[("in", "a\n"), ("bin/show", show), ("data", "side\n")]);
    let flags = "-D my.name='$(x)' -files data#side | -file bin/show -mapper bin/show -cmdenv 'A=1 2' -cmdenv B=x=y";
    assert_eq!(run(&scratch, flags).0, ["a\t\nside\t\ntrue 0 in $(x) 1 x=y\t\n"]);
    assert_eq!(run(&scratch, "-files data#side | -mapper cat -reducer bin/show").0, ["a\t\nside\t\nfalse 0\t\n"]);
    scratch.ok("test ! -x bin/show");
    assert_eq!(run(&scratch, "-mapper cat -reducer 'wc -l' -numReduceTasks 2").0, ["1\t\n", ""]);
}

#[test]
fn failed_attempts_count_for_nothing() {
    let flaky = "echo reporter:counter:Mine,$1,2 >&2; cat; test -e $DIR/$1 || { touch $DIR/$1; exit 1; }";
    let scratch = Scratch::new(&[("in", "b\na\nb\n"), ("flaky", flaky)]);
    let commands = "-mapper 'flaky map' -combiner 'flaky combine' -reducer 'flaky reduce'";
    let (parts, log) = run(&scratch, &format!("-files flaky | -cmdenv DIR=$PWD {commands}"));
    assert_eq!(parts, ["a\t\nb\t\nb\t\n"]);
    assert_lines(&log, &["map=2", "combine=2", "reduce=2", "Failed map tasks=2", "Launched reduce tasks=2"]);
    assert_lines(
        &log,
        &["Map input records=3", "Combine input records=3", "Reduce input groups=2", "Map output bytes=9"],
    );
}

#[test]
fn a_failed_job_says_why_and_leaves_nothing() {
    let scratch = Scratch::new(&[("in", &"a line\n".repeat(100_000)), ("fail.sh", "printf 'no\\033[2J' >&2; exit 3")]);
    let words = ["`sh fail.sh`", "in:0+700000", "attempt 4 of 4", "status 3", "ends:\n  no\\u{1b}[2J"];
    scratch.refuses(&job("-files fail.sh | -mapper 'sh fail.sh'"), 1, &words);
    scratch.refuses(&job("-mapper 'sh fail.sh'"), 1, &["only if -files names it"]);
    scratch.refuses(&job("-mapper 'head -1'"), 1, &["broken pipe"]);
    scratch.refuses(&job("-mapper cat -reducer true"), 1, &["reduce task 0", "broken pipe"]);
    assert_eq!(
        (scratch.list("."), scratch.list("tmp").len()),
        (["fail.sh", "in", "tmp"].map(String::from).to_vec(), 0)
    );
    assert_eq!(parts("a\nb\n", "-mapper 'head -1'"), ["a\t\n"]);
    assert_eq!(parts("a\n", "-D stream.non.zero.exit.is.failure=false | -mapper 'grep b'"), [""]);
}

#[test]
fn no_process_outlives_its_job() {
    let scratch =
        Scratch::new(&[("in", "a\n"), ("hang", "sleep 60 >/dev/null & echo $! >$DIR/new; mv $DIR/new $DIR/pid; $1")]);
    let until_gone = "for _ in $(seq 500); do grep -qs '(sleep) [^Z]' /proc/$(cat pid)/stat || { rm pid; exit; }; sleep .01; done; exit 1";
    let flags = "-files hang -D mapred.map.max.attempts=1";
    scratch.ok(&format!("{}; {until_gone}", job(&format!("{flags} | -cmdenv DIR=$PWD -mapper 'hang cat'"))));
    let hung = "-cmdenv DIR=$PWD -mapper 'hang wait'";
    scratch.refuses(&job(&format!("{flags} -D mapred.task.timeout=500 | {hung}")), 1, &["timed out"]);
    scratch.ok(until_gone);
    for (signal, status) in [("TERM", 6), ("KILL", 137)] {
        let stop = format!("until test -e pid; do sleep .01; done; kill -{signal} $!; wait $!");
        scratch.refuses(&format!("{} & {stop}", job(&format!("{flags} | {hung}"))), status, &[]);
        scratch.ok(until_gone);
    }
    // The next job clears away the folder of the one that was killed.
    assert_eq!(scratch.list("tmp").len(), 1);
    run(&scratch, "-mapper cat");
}

#[test]
fn refusals_have_hadoops_exit_codes() {
    let scratch = Scratch::new(&[("in", "a\n"), ("_hidden", ""), ("x.snappy", "")]);
    for (flags, status, word) in [
        ("-mapper com.example.Words", 1, "com.example.Words"),
        ("-mapper no-such-program", 1, "no-such-program"),
        ("-io typedbytes", 1, "typedbytes"),
        ("-inputformat SequenceFileInputFormat", 1, "SequenceFileInputFormat"),
        ("-archives a.zip | -mapper cat", 1, "-archives"),
        ("-D a=b", 1, "must come before"),
        ("-mapper wc -l", 1, "-l"),
        ("--memory lots", 1, "--memory"),
        ("-file gone.py", 2, "gone.py"),
        ("-jobconf mapred.reduce.tasks=many", 3, "many"),
        ("-input 'gone*'", 5, "gone*"),
        ("-input _hidden", 5, "_hidden"),
        ("-input x.snappy", 5, "x.snappy"),
        ("-input hdfs://name/data", 5, "hdfs://"),
    ] {
        scratch.refuses(&job(flags), status, &[word]);
    }
    scratch.refuses("mkdir out; millrun streaming -input in -output out", 4, &["already exists"]);
}

#[test]
fn a_job_that_spills_gives_the_same_parts() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut lines: Vec<String> =
        (0..12_000).map(|_| format!("{}\t{:0>600}\n", random.u16(..), random.u8(..))).collect();
    lines.extend(vec!["same\t1\n".to_string(); 30_000]);
    let scratch = Scratch::new(&[("in", &lines.concat())]);
    let job = Streaming::new(scratch.path("in").to_string_lossy(), scratch.path("out").to_string_lossy());
    let counters = job.mapper("cat").combiner("cat").reducer("cat").job().unwrap().memory(32 << 20).run().unwrap();
    lines.sort();
    assert!(scratch.read("out/part-00000") == lines.concat());
    assert!(counters.get("Map-Reduce Framework", "Spilled bytes") > 0);
    assert_eq!(counters.get("Map-Reduce Framework", "Reduce output records"), 42_000);
}

#[test]
fn a_pipeline_keeps_its_order_through_a_program() {
    let rows: String = (0..5000).map(|row| format!("{row:05},{}\n", "x".repeat(1000))).collect();
    let scratch = Scratch::new(&[("in.csv", &format!("id,text\n{rows}"))]);
    let program = Program::new("sh").args(["-c", "cut -f1; echo reporter:counter:Mine,tasks,1 >&2"]);
    let collected = Pipeline::read(Input::new(scratch.path("in.csv"))).pipe(program).to_vec().run().unwrap();
    let lines = collected.rows.iter().flat_map(|batch| batch.column(0).as_string_view().iter().flatten());
    assert!(lines.eq((0..5000).map(|row| format!("{row:05}"))));
    assert_eq!(collected.stats.get("Mine: tasks"), 2);
}

#[test]
fn a_value_that_a_program_would_misread_is_refused() {
    let scratch = Scratch::new(&[("in.csv", "id,tab,lines\n1,a\tb,\"a\nb\"\n")]);
    let piped = |columns| Pipeline::read(Input::new(scratch.path("in.csv"))).select(columns).pipe(Program::new("cat"));
    assert_eq!(piped("tab").collect().unwrap()[0].column(0).as_string_view().value(0), "a\tb");
    assert!(piped("id, tab").collect().unwrap_err().to_string().contains("column 'tab' holds a tab"));
    assert!(piped("lines").collect().unwrap_err().to_string().contains("column 'lines'"));
}
