//! Jobs on a real S3 server: `scripts/with-cluster --spark --s3 cargo test --features s3 --test it s3:: -- --ignored`.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::real::REAL;
use super::{STAND_IN, data};
use crate::common::Scratch;

/// The server's address. Without the script's settings, a client would look for AWS itself, so no test may go on.
fn server() -> String {
    let set = |name| std::env::var(name).expect("run this in scripts/with-cluster --s3");
    assert!(set("AWS_ACCESS_KEY_ID") == "loopback-key" && set("AWS_SECRET_ACCESS_KEY").starts_with("loopback"));
    format!("127.0.0.1:{}", set("AWS_ENDPOINT_URL").strip_prefix("http://127.0.0.1:").unwrap().parse::<u16>().unwrap())
}

/// [`data`], and a script's start that sets `$s3` to a new folder with copies of it.
fn uploaded(rows: usize) -> (Scratch, String) {
    server();
    let (scratch, setup) = (data(rows), format!("s3=s3://test/{}", fastrand::u64(..)));
    scratch.ok(&format!("{setup}; for f in words.txt sales.csv; do millrun map $f -o $s3/$f; done"));
    (scratch, setup)
}

#[test]
#[ignore = "needs an S3 server"]
fn every_format_is_read_back_as_it_was_written() {
    let (scratch, setup) = uploaded(30_000);
    for name in ["a.csv.gz", "a.parquet", "a.arrow", "a.jsonl"] {
        let copy = |to| format!("millrun map $s3/sales.csv -o {to}{name}; millrun map {to}{name} --memory 32MiB");
        assert!(
            scratch.ok(&format!("{setup}; {}", copy("$s3/"))) == scratch.ok(&format!("{setup}; {}", copy(""))),
            "{name}"
        );
    }
    scratch.ok(&format!("{setup}; millrun map \"$s3/w*.txt\" | cmp - words.txt"));
}

#[test]
#[ignore = "needs an S3 server"]
fn a_folder_is_committed_whole_and_replaced_only_on_request() {
    let (scratch, setup) = uploaded(100);
    let count = format!("{setup}; millrun wordcount $s3/words.txt");
    scratch.ok(&format!("{count} --reducers 3 -o $s3/out; millrun sort $s3/out/_SUCCESS"));
    scratch.refuses(&format!("{count} -o $s3/out"), 1, &["already exists"]);
    scratch.refuses(&format!("{count} -o $s3/words.txt"), 1, &["already exists"]);
    scratch.refuses(&format!("{count} -o $s3 --overwrite"), 1, &["not a job's part"]);
    scratch.ok(&format!("{count} -o $s3/out --overwrite; millrun map --format text $s3/out | cmp - <({count})"));
    scratch.refuses(&format!("{setup}; millrun aggregate sales.csv --agg 'sum(city)' -o $s3/failed"), 1, &["line 2"]);
    scratch.refuses(&format!("{setup}; millrun map $s3/failed"), 1, &["no such object"]);

    let by_third = "millrun map sales.csv --select 'id, concat(id % 3, chr) as third' --partition-by third";
    let by_third = by_third.replace("chr", "'\\'' é/%'\\''");
    let read = "--by third --agg 'sum(id)' --order-by third";
    let both = format!(
        "{by_third} -o $s3/by; {by_third} -o by; cmp <(millrun aggregate by {read}) <(millrun aggregate $s3/by {read})"
    );
    scratch.ok(&format!("{setup}; {both}"));
}

#[test]
#[ignore = "needs an S3 server"]
fn an_object_that_changes_in_mid_read_is_an_error() {
    let (scratch, setup) = uploaded(250_000);
    let replace = "read; millrun map words.txt --select 'upper(line)' -o $s3/words.txt --overwrite; cat > /dev/null";
    scratch.refuses(&format!("{setup}; millrun map $s3/words.txt --memory 32MiB | ({replace})"), 1, &["was changed"]);
}

#[test]
#[ignore = "needs an S3 server"]
fn passing_failures_are_retried_and_credentials_are_never_shown() {
    let (scratch, setup) = uploaded(20_000);
    let (listener, connections) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (proxy, counted) = (listener.local_addr().unwrap(), connections.clone());
    // The first connection is told to slow down, and the next two are cut in mid-answer.
    let serve = move |mut client: TcpStream, number: usize| -> io::Result<()> {
        if number == 0 {
            let _ = client.read(&mut [0; 8192])?;
            return client.write_all(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
        let server = TcpStream::connect(server())?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
        io::copy(&mut server.take(if number < 3 { 30_000 } else { u64::MAX }), &mut client)?;
        client.shutdown(Shutdown::Both)
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten().take(50) {
            let number = counted.fetch_add(1, SeqCst);
            std::thread::spawn(move || serve(client, number));
        }
    });
    scratch.ok(&format!("{setup}; AWS_ENDPOINT_URL=http://{proxy} millrun map $s3/words.txt | cmp - words.txt"));
    assert!(connections.load(SeqCst) >= 4);

    let denied = scratch.run(&format!("{setup}; AWS_SECRET_ACCESS_KEY=hush AWS_SESSION_TOKEN=hush millrun map $s3/"));
    let shows = |text| denied.stderr.contains(text);
    assert!(shows("AWS_SECRET_ACCESS_KEY") && !shows("hush") && !shows("loopback-key"), "{denied:?}");
}

fn s3_to_s3(spark: &str) {
    let (scratch, setup) = uploaded(12_000);
    let job = "millrun sort $s3/sales.csv --by 'price desc' --reducers 3";
    scratch.ok(&format!("{spark}; {setup}; {job} -o $s3/local; {job} -o $s3/cluster $spark --spark-log log"));
    for name in ["_SUCCESS", "part-r-00000.csv", "part-r-00001.csv", "part-r-00002.csv"] {
        let read = |side| scratch.ok(&format!("{setup}; millrun map --format text $s3/{side}/{name}"));
        assert!(read("local") == read("cluster") && (name == "_SUCCESS" || read("local").len() > 100_000), "{name}");
    }
    assert!(!scratch.read("log").contains("loopback-"));
}

#[test]
#[ignore = "needs an S3 server"]
fn only_one_attempt_at_each_part_is_committed() {
    s3_to_s3(&STAND_IN.replace("30KB", "200KB"));
}

#[test]
#[ignore = "needs an S3 server"]
fn tasks_get_the_keys_for_a_lookup_table() {
    let (scratch, setup) = uploaded(100);
    super::compare(&scratch, &format!("{STAND_IN}; {setup}"), "map sales.csv --lookup $s3/sales.csv --on id");
}

#[test]
#[ignore = "needs Spark and an S3 server"]
fn a_job_from_s3_to_s3_is_alike_on_real_spark() {
    s3_to_s3(REAL);
}
