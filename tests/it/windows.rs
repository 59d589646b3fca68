//! Windows over files, and the library's streams, under a clock that the tests control.

use std::time::Duration;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::executor::block_on;
use futures::{StreamExt, TryStreamExt};
use millrun::arrow::datatypes::TimeUnit;
use millrun::{
    BoxError, Clock, EventTime, Input, Output, Pipeline, Records, ResultStream, Settings, Window, WindowState, counter,
};

use crate::common::Scratch;
use crate::sockets::{eventually, serve};

const SECOND: i64 = 1_000_000;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn time(expression: &str) -> EventTime {
    EventTime::of(expression).unit(TimeUnit::Second).delay(Duration::ZERO)
}

#[test]
fn a_file_has_no_late_rows_and_its_days_follow_the_zone() {
    let scratch =
        Scratch::new(&[("a.csv", "t,k\n2026-03-29 23:30:00,a\n2026-03-29 00:30:00,a\n,b\n2026-03-28 23:30:00,a\n")]);
    let days = "--time t --window 1d --time-zone Europe/Rome --agg 'count(*) as n' --order-by 'window_start desc'";
    let expected = "window_start,window_end,n\n2026-03-28T23:00:00Z,2026-03-29T22:00:00Z,2\n2026-03-27T23:00:00Z,2026-03-28T23:00:00Z,1\n";
    assert_eq!(scratch.ok(&format!("millrun aggregate a.csv {days} --where \"k = 'a'\"")), expected);
    scratch.refuses(&format!("millrun aggregate a.csv {days}"), 1, &["a.csv, line 4", "'t' is null", "--bad-rows"]);
    let ran = scratch.run(&format!("millrun aggregate - --bounded {days} --bad-rows bad.csv --stats < a.csv"));
    assert!(ran.stdout == expected && ran.stderr.contains("\ninput rows: 4\n"), "{ran:?}");
}

/// A live job that is sent keys and values.
struct Fed<T> {
    rows: UnboundedSender<(&'static str, i64)>,
    results: ResultStream<T>,
    clock: Clock,
    sent: u64,
}

impl<K: millrun::Datum, V: millrun::Datum> Fed<(K, V)> {
    fn new(job: impl FnOnce(Records<String, i64>) -> Records<K, V>) -> Self {
        let ((rows, input), clock) = (unbounded(), Clock::manual(1000 * SECOND));
        let settings = Settings { threads: Some(3), clock: clock.clone(), ..Settings::default() };
        Fed { rows, results: job(Records::from_stream(input)).stream_with(settings).unwrap(), clock, sent: 0 }
    }

    /// Returns once the job has taken the `rows`, and so has noted the time.
    fn send(&mut self, rows: &[(&'static str, i64)]) {
        rows.iter().for_each(|&row| self.rows.unbounded_send(row).unwrap());
        self.sent += rows.len() as u64;
        eventually(|| (self.results.context().counter(counter::INPUT_ROWS).get() == self.sent).then_some(()));
    }

    fn next(&mut self) -> (K, V) {
        block_on(self.results.next()).unwrap().unwrap()
    }

    fn stop(self) -> Vec<(K, V)> {
        self.results.context().stop();
        block_on(self.results.try_collect()).unwrap()
    }
}

/// Gives each window's start in seconds, its state, and the key's values as the reducer saw them.
fn listed(records: Records<String, i64>) -> Records<(i64, String), String> {
    records.reduce(|key, values, out| {
        let window = out.window().unwrap();
        out.emit((window.start / SECOND, window.state.name()), format!("{key}{:?}", Vec::from_iter(values)));
    })
}

fn row(start: i64, state: WindowState, values: &str) -> ((i64, String), String) {
    ((start, state.name().into()), values.into())
}

#[test]
fn a_reducer_sees_each_window_whole_and_silence_closes_the_last() {
    let mut job = Fed::new(|records| listed(records.event_time(time("value")).window(Window::tumbling(seconds(10)))));
    job.send(&[("b", 7), ("a", 2), ("b", 3), ("a", 10)]);
    assert_eq!([job.next(), job.next()], [row(0, WindowState::Closed, "a[2]"), row(0, WindowState::Closed, "b[7, 3]")]);
    job.send(&[("b", 5)]);
    assert_eq!(job.next(), row(0, WindowState::Revised, "b[7, 3, 5]"));
    job.clock.advance(seconds(11));
    assert_eq!(job.next(), row(10, WindowState::Closed, "a[10]"));
    job.send(&[("c", 25)]);
    assert_eq!(job.stop(), [row(20, WindowState::Partial, "c[25]")]);
}

#[test]
fn without_an_event_time_windows_go_by_the_clock() {
    for window in [Window::tumbling(seconds(10)), Window::session(seconds(10))] {
        let mut job = Fed::new(|records| listed(records.window(window).combine(|a, b| a + b)));
        job.send(&[("a", 1), ("a", 2)]);
        job.clock.advance(seconds(20));
        assert_eq!(job.next(), row(1000, WindowState::Closed, "a[3]"));
        job.send(&[("a", 4)]);
        assert_eq!(job.stop(), [row(1020, WindowState::Partial, "a[4]")]);
    }
}

#[test]
fn running_totals_reach_a_reducer_for_the_keys_that_changed() {
    let mut job =
        Fed::new(|records| records.every(seconds(5)).reduce(|key, values, out| out.emit(key, values.sum::<i64>())));
    job.send(&[("a", 1), ("b", 2), ("a", 3)]);
    job.clock.advance(seconds(5));
    assert_eq!([job.next(), job.next()], [("a".into(), 4), ("b".into(), 2)]);
    job.send(&[("b", 5)]);
    assert_eq!(job.stop(), [("b".into(), 7)]);
}

#[test]
fn watermarks_fire_chained_stages() {
    let mut job = Fed::new(|records| {
        let counts = records.event_time(time("value")).flat_map(|key, _, out| out.emit(key, 1_i64));
        let counts = counts.window(Window::tumbling(seconds(10))).combine(|a, b| a + b);
        listed(counts.flat_map(|_, count, out| out.emit("counts", count)).window(Window::tumbling(seconds(20))))
    });
    job.send(&[("a", 1), ("a", 9), ("a", 19), ("a", 20)]);
    assert_eq!(job.next(), row(0, WindowState::Closed, "counts[2, 1]"));
    // The first windows feed another reduce, and so have no grace.
    job.send(&[("a", 5)]);
    let context = job.results.context().clone();
    assert_eq!(job.stop(), [row(20, WindowState::Partial, "counts[1]")]);
    assert_eq!(context.counter(counter::LATE_ROWS).get(), 1);
}

#[test]
fn the_same_chained_job_reads_a_file_and_a_socket() {
    let text = "t,k\n1,a\n2,a\n3,b\n9,a\n14,a\n15,b\n31,b\n";
    let scratch = Scratch::new(&[("a.csv", text)]);
    let peaks = |input: Input, folder: &str| {
        let visits = Pipeline::read(input).event_time(time("t")).select("upper(k) as who").key_by("who");
        let visits = visits.window(Window::session(seconds(5))).aggregate(["count(*) as n"]);
        let records =
            visits.records::<(String, i64), ()>("who, n", "").window(Window::sliding(seconds(40), seconds(20)));
        let by_size =
            records.group_by_key(|(who, _)| who.to_string()).partition_by(2, |(who, _), ()| usize::from(who == "B"));
        let sizes = by_size.reduce(|(who, _), mut visits, out| {
            out.emit(who, format!("{:?}", Vec::from_iter(std::iter::from_fn(|| Some(visits.next_record()?.0.1)))));
        });
        sizes.write(Output::dir(scratch.path(folder))).threads(2).run().unwrap();
        scratch.ok(&format!("cat {folder}/part-* | cut -f2-4 | sed 's/1970-01-01T//' | sort"))
    };
    let expected = "00:00:20Z\tA\t[2, 2]\n00:00:20Z\tB\t[1]\n00:00:40Z\tA\t[2, 2]\n00:00:40Z\tB\t[1, 1, 1]\n00:01:00Z\tB\t[1, 1]\n";
    assert_eq!(peaks(Input::new(scratch.path("a.csv")), "file"), expected);
    assert_eq!(peaks(Input::new(serve(vec![text.into()])), "socket"), expected);
}

#[test]
fn a_failure_ends_the_results_and_totals_feed_no_reduce() {
    let once = || Records::from_stream(futures::stream::iter([("a", 1_i64)]));
    let outcome = |records: Records<String, i64>| block_on(records.stream().unwrap().try_collect::<Vec<_>>());
    let failing = once().flat_map(|_, _, _: &mut millrun::Emitter<String, i64>| Err::<(), BoxError>("broken".into()));
    assert_eq!(outcome(failing).unwrap_err().to_string(), "broken");
    let twice = once().combine(|a, b| a + b).flat_map(|key, sum, out| out.emit(key, sum)).combine(i64::max);
    assert!(outcome(twice).unwrap_err().to_string().contains("running totals"));
    assert_eq!(outcome(once().reducers(2)).unwrap(), [("a".into(), 1)]);
}

#[test]
fn explain_leaves_the_file_of_late_rows_alone() {
    let earlier = "source,line,reason,record\nx,1,late,y\n";
    let scratch = Scratch::new(&[("a.csv", "ts\n2026-01-13T09:30:00Z\n"), ("late.csv", earlier)]);
    let explain = "millrun aggregate a.csv --agg 'count(*)' --time ts --window 1m --explain --overwrite --late-rows";
    scratch.ok(&format!("{explain} late.csv; {explain} new.csv"));
    assert_eq!(scratch.read("late.csv"), earlier);
    assert_eq!(scratch.list("."), ["a.csv", "late.csv"]);
}
