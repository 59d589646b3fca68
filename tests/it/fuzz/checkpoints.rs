//! Checkpoints with a damaged file, or with a manifest that is wrong though its checksum is right.

use std::time::Duration;

use fastrand::Rng;
use millrun::arrow::datatypes::TimeUnit;
use millrun::{Checkpoint, EventTime, Input, Output, Pipeline, Result, Stats, Window};

use super::mutate::{fuzz, mutate, mutate_text, pick};
use super::{Bytes, accepted};
use crate::common::Scratch;

const MANIFEST: &str = "ck/checkpoint.json";

fn run(scratch: &Scratch) -> Result<Stats> {
    let rows = Pipeline::read(Input::new(scratch.path("in.csv")).follow());
    let windows = rows.event_time(EventTime::of("t").unit(TimeUnit::Second)).key_by("k");
    let sums = windows.window(Window::tumbling(Duration::from_secs(10))).limit(1).aggregate(["sum(v)"]);
    let job = sums.write(Output::dir(scratch.path("out"))).threads(1);
    let running = job.checkpoint(Checkpoint::new(scratch.path("ck"))).start()?;
    running.context().stop();
    running.wait()
}

#[test]
fn a_damaged_checkpoint_is_refused_or_resumed() {
    let scratch = Scratch::new(&[("in.csv", "t,k,v\n1,a,1\n2,b,2\n25,a,3\n")]);
    run(&scratch).unwrap();
    scratch.append("in.csv", "3,b,4\n45,a,5\n");
    let names = scratch.list("ck").into_iter().map(|name| format!("ck/{name}"));
    let sound = Vec::from_iter(names.map(|name| (std::fs::read(scratch.path(&name)).unwrap(), name)));
    let manifest = scratch.read(MANIFEST);
    let body = manifest.split_once("\"checkpoint\":").unwrap().1.strip_suffix("}\n").unwrap();
    let make = |random: &mut Rng| {
        if random.u8(..4) == 0 {
            let (bytes, name) = pick(random, &sound);
            return (name, Bytes(mutate(bytes, random)));
        }
        let mut bodies = std::iter::repeat_with(|| mutate_text(body, random));
        let body = bodies.find(|body| body.parse::<serde_json::Value>().is_ok()).unwrap();
        let hash = xxhash_rust::xxh3::xxh3_64(body.as_bytes());
        (MANIFEST.into(), Bytes(format!("{{\"format\":1,\"xxh3\":\"{hash:016x}\",\"checkpoint\":{body}}}").into()))
    };
    fuzz(30, make, |(name, damaged)| {
        std::fs::remove_dir_all(scratch.path("ck")).unwrap();
        for part in scratch.list("out").iter().filter(|name| name.starts_with("part-")) {
            std::fs::remove_file(scratch.path(&format!("out/{part}"))).unwrap();
        }
        sound.iter().for_each(|(bytes, name)| scratch.write(name, bytes));
        scratch.write(name, &damaged.0);
        let may_resume = name == MANIFEST || sound.iter().any(|(bytes, _)| *bytes == damaged.0);
        assert!(accepted(run(&scratch)).is_none() || may_resume);
    });
}
