//! Durations and event times of any size, on files and on streams.

use std::time::Duration;

use fastrand::Rng;
use millrun::arrow::datatypes::TimeUnit;
use millrun::{EventTime, Input, Output, Pipeline, Window};

use super::accepted;
use super::mutate::{fuzz, mutate_text, pick};
use crate::common::Scratch;

const DURATIONS: &str = "1ns 1us 500ms 10s 10s 1m 1h 1d 7d 0s 9000y 290000y 9223372036855s 18446744073709551615s";
const TIMES: &str = "0 1 -1 59 1767225600 253402300799 -62135596800 9223372036854775807 -9223372036854775808 1e300 NaN";

fn duration(random: &mut Rng) -> Duration {
    let text = pick(random, &Vec::from_iter(DURATIONS.split(' ')));
    let damaged = humantime::parse_duration(&mutate_text(text, random));
    damaged.unwrap_or_else(|_| humantime::parse_duration(text).unwrap())
}

#[test]
fn windows_of_any_size_give_rows_or_errors() {
    let scratch = Scratch::new(&[]);
    let make = |random: &mut Rng| {
        let (size, zone) = (duration(random), pick(random, &["UTC", "Europe/Rome", "Pacific/Apia"]));
        // A row that is in very many windows is merely slow.
        let slide = Some(duration(random)).filter(|slide| !(100.0..=1e5).contains(&size.div_duration_f64(*slide)));
        let kinds = [Window::tumbling(size), Window::sliding(size, slide.unwrap_or(size / 3)), Window::session(size)];
        let window = pick(random, &kinds).grace(duration(random)).time_zone(zone);
        let unit = pick(random, &[TimeUnit::Second, TimeUnit::Microsecond, TimeUnit::Nanosecond]);
        let time = EventTime::of("t").unit(unit).delay(duration(random)).idle(Some(duration(random)));
        let times = [(); 4].map(|()| pick(random, &Vec::from_iter(TIMES.split(' '))));
        (window, time, times, random.bool())
    };
    fuzz(60, make, |(window, time, times, follows)| {
        scratch.write("in.csv", format!("t,k\n{},a\n", times.join(",a\n")));
        let input = Input::new(scratch.path("in.csv")).bad_rows(scratch.path("bad.csv")).overwrite_bad_rows();
        let rows = Pipeline::read(if *follows { input.follow() } else { input }).event_time(time.clone());
        let counts = rows.key_by("k").window(window.clone()).aggregate(["count(*)"]);
        let running = counts.write(Output::dir(scratch.path("out")).overwrite()).threads(1).start().unwrap();
        running.context().stop();
        accepted(running.wait());
    });
}
