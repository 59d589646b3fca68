use super::Kafka;
use crate::sockets::eventually;
use crate::status::{get, report_when};

const SAVING: &str = "--checkpoint state --checkpoint-every 30ms --status 127.0.0.1:0";

fn ids(range: std::ops::Range<usize>) -> String {
    range.map(|id| format!("{{\"id\":{id}}}|")).collect()
}

impl Kafka {
    /// The ids in the parts of the folder `out`, in order.
    fn written(&self) -> Vec<usize> {
        let mut ids = Vec::from_iter(self.scratch.run("cat out/part-*").stdout.lines().map(|id| id.parse().unwrap()));
        ids.sort();
        ids
    }
}

#[test]
fn a_job_that_is_killed_again_and_again_writes_each_message_once() {
    let (kafka, mut random) = (Kafka::new(&["in"]), fastrand::Rng::with_seed(6));
    let command = |threads| format!("map kafka://@/in -o out --output-format text --threads {threads} {SAVING}");
    for round in 0..6 {
        let _killed = kafka.start(&command(random.usize(1..4)));
        (0..2).for_each(|half| {
            kafka.produce(
                &format!("-t in -p {half}"),
                ids(round * 2000 + half * 1000..round * 2000 + half * 1000 + 1000),
            );
        });
        std::thread::sleep(std::time::Duration::from_millis(random.u64(0..200)));
    }
    let job = kafka.start(&command(2));
    kafka.produce("-t in -p 0", ids(12_000..12_001));
    eventually(|| (kafka.written().len() > 12_000).then_some(()));
    job.stop();
    assert!(kafka.written().into_iter().eq(0..=12_000));
}

#[test]
fn from_end_skips_the_past_once_and_no_secret_is_saved_or_shown() {
    let kafka = Kafka::new(&["in"]);
    kafka.produce("-t in -p 0", ids(0..5));
    kafka.scratch.write("settings", "sasl.password=hunter2");
    let command = format!("map kafka://@/in --from end -o out --output-format text --kafka-config settings {SAVING}");
    // It is killed while it waits for its first row, before any checkpoint.
    let job = kafka.start(&command);
    eventually(|| (kafka.scratch.run("grep -q 'in cluster' state/checkpoint.json").status == Some(0)).then_some(()));
    drop(job);

    kafka.produce("-t in -p 0", ids(5..8));
    let job = kafka.start(&command);
    eventually(|| (kafka.written() == [5, 6, 7]).then_some(()));
    let status = kafka.status();
    let report = report_when(&status, |report| report["checkpoint"]["number"].as_u64() > Some(0));
    let metrics = get(&status, "/metrics");
    assert!(metrics.contains("millrun_checkpoint_number") && !format!("{report}{metrics}").contains("hunter2"));
    job.stop();
    assert_eq!(kafka.scratch.run("grep -rl hunter2 .").stdout, "./settings\n");

    let elsewhere = Kafka::new(&["in"]);
    kafka.scratch.refuses(&elsewhere.at(&format!("millrun {command}")), 1, &["the Kafka topic", "cluster"]);
}

#[test]
fn a_checkpoint_waits_for_the_sink_so_that_a_crash_loses_no_row() {
    let kafka = Kafka::new(&["in"]);
    kafka.mock.order("topic out 2");
    let command = format!("map kafka://@/in -o kafka://@/out --output-format text {SAVING}");
    kafka.produce("-t in -p 0", ids(0..1));
    let job = kafka.start(&command);
    eventually(|| kafka.consume("out").pop());

    kafka.mock.order("down 2");
    kafka.produce("-t in -p 0", ids(1..3));
    kafka.said("have not confirmed");
    drop(job);
    kafka.mock.order("up 2");
    let _job = kafka.start(&command);
    let mut sent = eventually(|| Some(kafka.consume("out")).filter(|sent| sent.contains(&" 2".into())));
    sent.dedup();
    assert_eq!(sent, [" 0", " 1", " 2"]);
}
