//! Users' own jobs on Spark. Each test runs itself again as the user's program, which Spark then runs for each task.

use millrun::{Collected, Input, Job, Pipeline, Records, Spark};

use super::{STAND_IN, data};

const MASTER: &str = "TEST_MASTER";

/// Has `job` run in a folder of [`data`], after `setup`, on the cluster at `master`. `test` is the caller's name.
pub fn as_program(test: &str, (setup, master): (&str, &str), job: impl FnOnce(Spark)) {
    if let Ok(master) = std::env::var(MASTER) {
        return job(Spark::new(master).split_bytes(20_000));
    }
    let program = std::env::current_exe().unwrap();
    let script = format!("{setup}; {MASTER}={master} '{}' --exact --include-ignored {test}", program.display());
    assert!(data(2000).ok(&script).contains("1 passed"));
}

fn words() -> Records<String, i64> {
    Pipeline::read(Input::text("words.txt")).flat_map(|line, out| {
        out.count("lines", 1);
        line.split(' ').for_each(|word| out.emit(word, line.len() as i64));
    })
}

/// Two reduces: a combined one, and one that sees each key's values in order.
pub fn reduces_twice(spark: Spark) {
    let job = || {
        let sums =
            words().combine(|a, b| a + b).reducers(3).reduce(|word, sums, out| out.emit(word, sums.sum::<i64>()));
        let by_size = sums.flat_map(|word: &str, sum: i64, out| out.emit(sum % 7, word));
        by_size.reducers(5).reduce(|size, words, out| out.emit(size, String::from_iter(words))).to_vec()
    };
    same_records::<(i64, String)>(job, spark);
}

fn same_records<R: PartialEq + std::fmt::Debug + Send + 'static>(job: impl Fn() -> Job<Collected<R>>, spark: Spark) {
    let (cluster, local) = (job().spark(spark).run().unwrap(), job().run().unwrap());
    assert!(!local.rows.is_empty() && cluster.rows == local.rows);
    assert_eq!(cluster.stats.get("lines"), local.stats.get("lines"));
}

#[test]
fn closures_reduce_twice() {
    as_program("spark::library::closures_reduce_twice", (STAND_IN, "stand-in"), reduces_twice);
}

#[test]
fn a_union_gives_values_in_order() {
    as_program("spark::library::a_union_gives_values_in_order", (STAND_IN, "stand-in"), |spark| {
        let job = || {
            let both = words().union(words().flat_map(|word, size, out| out.emit(word, -size)));
            both.reducers(2).reduce(|word, sizes, out| out.emit(word, format!("{:?}", Vec::from_iter(sizes)))).to_vec()
        };
        same_records::<(String, String)>(job, spark);
    });
}

#[test]
fn a_limit_keeps_the_first_rows_and_other_jobs_are_refused() {
    let test = "spark::library::a_limit_keeps_the_first_rows_and_other_jobs_are_refused";
    as_program(test, (STAND_IN, "stand-in"), |spark| {
        let first = || Pipeline::read(Input::text("words.txt")).limit(900).records::<String, String>("line", "line");
        same_records(|| first().to_vec(), spark.clone());
        let refusal = |job: Records<String, i64>| job.to_vec().spark(spark.clone()).run().unwrap_err().to_string();
        assert!(refusal(words()).contains("Spark::arguments"));
        assert!(refusal(words().combine(|a, b| a + b).union(words())).contains("a union that follows a reduce"));
        assert!(refusal(Records::from_iter([("a", 1_i64)])).contains("not a file"));
    });
}
