//! Jobs on a real Spark: `scripts/with-cluster --spark cargo test --test it spark::real -- --ignored`.

use std::fs;
use std::time::Duration;

use super::{compare, data, library};

pub const REAL: &str = "set -f; spark=\"--spark ${SPARK_MASTER:?run this in scripts/with-cluster} --split-size 200KB\"";

#[test]
#[ignore = "needs Spark"]
fn parts_and_types_are_those_of_one_machine() {
    let scratch = data(12_000);
    compare(&scratch, REAL, "aggregate sales.csv --by city --agg 'sum(price) as s' --order-by s --reducers 3 -o $out");
}

#[test]
#[ignore = "needs Spark"]
fn a_task_fails_with_its_own_message() {
    let scratch = data(10);
    let job = "millrun aggregate sales.csv --agg 'sum(city)'";
    let (local, cluster) = (scratch.run(job), scratch.run(&format!("{REAL}; {job} $spark")));
    assert_eq!((cluster.status, cluster.stderr), (Some(1), local.stderr));
}

#[test]
#[ignore = "needs Spark"]
fn closures_reduce_twice() {
    library::as_program("spark::real::closures_reduce_twice", (REAL, "$SPARK_MASTER"), library::reduces_twice);
}

/// The processes that descend from `ancestor`.
fn descendants(ancestor: u32) -> Vec<u32> {
    let parent_of = |process: u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    let all = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|&process| {
        std::iter::successors(parent_of(process), |&next| parent_of(next)).any(|next| next == ancestor)
    })
    .collect()
}

#[test]
#[ignore = "needs Spark"]
fn an_executor_is_killed_in_mid_job() {
    let (scratch, job) = (data(100_000), "millrun wordcount words.txt --partition a-f,g-l --stats");
    let script = format!("{REAL}; touch log; exec {job} -o cluster $spark --spark-log log 2> stats");
    let mut client = scratch.command(&script).spawn().unwrap();
    let finished = || fs::read_to_string(scratch.path("log")).unwrap_or_default().matches("Finished task").count();
    while finished() < 6 {
        assert!(client.try_wait().unwrap().is_none(), "{}", scratch.read("stats"));
        std::thread::sleep(Duration::from_millis(20));
    }
    let is_executor = |process: &u32| {
        fs::read_to_string(format!("/proc/{process}/cmdline")).is_ok_and(|line| line.contains("CoarseGrainedExecutor"))
    };
    scratch.ok(&format!("kill -KILL {}", descendants(client.id()).into_iter().find(is_executor).unwrap()));
    assert!(client.wait().unwrap().success(), "{}", scratch.read("stats"));
    assert!(scratch.read("log").contains("Lost executor") && scratch.read("stats").contains("input rows: 100000\n"));
    scratch.ok(&format!("{job} -o local; diff -r local cluster >&2"));
}
