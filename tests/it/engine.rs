//! What holds for every job: bounded mailboxes, failures that end it promptly, and cancellation.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use millrun::arrow::array::{Int64Array, RecordBatch};
use millrun::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use millrun::{
    BoxError, Combiner, Error, Input, Outbox, Output, Packet, Partitioner, Pipeline, Records, Result, Sink, Source,
    Step, count, counter,
};

use crate::common::Scratch;

const MEMORY: usize = 32 << 20;

fn schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("n", DataType::Int64, true)]))
}

fn numbers(rows: usize) -> RecordBatch {
    RecordBatch::try_new(schema(), vec![Arc::new(Int64Array::from_iter_values(0..rows as i64))]).unwrap()
}

/// Gives batches without end, and counts them.
struct Endless {
    rows: usize,
    made: Arc<AtomicUsize>,
}

impl Source for Endless {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        let sequence = self.made.fetch_add(1, SeqCst) as u64;
        out.send(Packet { sequence, ..Packet::new(numbers(self.rows)) });
        out.pass(sequence);
        Ok(Step::More)
    }
}

fn endless(rows: usize) -> (Pipeline, Arc<AtomicUsize>) {
    let made = Arc::new(AtomicUsize::new(0));
    let shared = made.clone();
    (Pipeline::from_source(schema(), move |_| Endless { rows, made: shared.clone() }), made)
}

/// Takes one batch for each permit.
struct Gated(mpsc::Receiver<()>);

impl Sink for Gated {
    fn write(&mut self, _: Packet) -> Result<()> {
        self.0.recv().map_err(|_| Error::OutputClosed)
    }
}

/// The value of `count` once it is above `floor` and has stopped rising.
fn settled(count: &AtomicUsize, floor: usize) -> usize {
    let mut last = 0;
    for _ in 0..600 {
        std::thread::sleep(Duration::from_millis(50));
        match count.load(SeqCst) {
            now if now == last && now > floor => return now,
            now => last = now,
        }
    }
    panic!("the count has not settled above {floor}: it is {last}");
}

#[test]
fn a_slow_sink_stalls_the_source_in_batches_and_in_bytes() {
    let (lanes, mebibyte_of_rows) = (2, 1 << 17);
    for (rows, most_in_flight) in [(1, lanes * 260), (mebibyte_of_rows, 16)] {
        let ((pipeline, made), (permits, gate)) = (endless(rows), mpsc::channel());
        let running = pipeline.filter("n >= 0").sink(Gated(gate)).threads(lanes).memory(MEMORY).start().unwrap();
        let stalled = settled(&made, 0);
        assert!(stalled <= most_in_flight, "{stalled} batches of {rows} rows were in flight");
        (0..20).for_each(|_| permits.send(()).unwrap());
        assert!(settled(&made, stalled) <= 20 + most_in_flight);
        drop(permits);
        assert!(matches!(running.wait(), Err(Error::OutputClosed)));
    }
}

/// Makes the actor of one role fail, with an error or a panic.
#[derive(Clone, Copy, Debug)]
struct Fault {
    role: &'static str,
    panics: bool,
}

impl Fault {
    fn strike(self, role: &str) -> Result<(), BoxError> {
        match self.role == role {
            true if self.panics => panic!("the {role} gave up"),
            true => Err(format!("the {role} gave up").into()),
            false => Ok(()),
        }
    }
}

impl Combiner<i64> for Fault {
    fn combine(&mut self, a: i64, b: i64) -> Result<i64, BoxError> {
        self.strike("combiner").map(|()| a + b)
    }

    fn cleanup(&mut self) -> Result<(), BoxError> {
        self.strike("clean-up")
    }
}

impl Partitioner<i64, i64> for Fault {
    fn partition(&self, key: i64, _: i64, parts: usize) -> Result<usize, BoxError> {
        self.strike("partitioner").map(|()| key as usize % parts)
    }
}

impl Sink for Fault {
    fn write(&mut self, _: Packet) -> Result<()> {
        Ok(self.strike("sink")?)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        unreachable!("a job that failed was committed")
    }
}

#[test]
fn an_error_or_a_panic_in_any_actor_ends_the_job_with_its_cause_and_no_output() {
    let scratch = Scratch::new(&[("out/part-r-00000", "earlier\n"), ("out/_SUCCESS", "")]);
    let roles = ["source", "map", "combiner", "partitioner", "reducer", "sink", "clean-up"];
    for fault in roles.into_iter().flat_map(|role| [false, true].map(|panics| Fault { role, panics })) {
        let batches = (0..4).map(move |index| if index == 3 { fault.strike("source") } else { Ok(()) });
        let sums = Pipeline::from_batches(schema(), batches.map(|outcome| outcome.map(|()| numbers(100))))
            .records::<i64, i64>("n", "n")
            .flat_map(move |key, value, out| fault.strike("map").map(|()| out.emit(key, value)))
            .combine_with(fault)
            .partition_with(2, fault)
            .reduce(move |key, values, out| fault.strike("reducer").map(|()| out.emit(key, values.sum::<i64>())));
        let job = match fault.role {
            "sink" => sums.sink(fault),
            _ => sums.write(Output::dir(scratch.path("out")).overwrite()),
        };
        let error = job.threads(3).run().unwrap_err();
        assert!(error.to_string().contains(&format!("the {} gave up", fault.role)), "{fault:?}: {error}");
        assert_eq!(matches!(error, Error::Panic { .. }), fault.panics, "{fault:?}: {error}");
        assert_eq!(scratch.ok("ls -A . out; cat out/*"), ".:\nout\n\nout:\n_SUCCESS\npart-r-00000\nearlier\n");
    }
}

#[test]
fn a_failure_ends_a_job_whose_input_is_endless() {
    let failing = endless(10).0.records::<i64, ()>("n", "").flat_map(|key, (), out| {
        out.emit(key, ());
        if key == 9 { Err(BoxError::from("nine")) } else { Ok(()) }
    });
    assert_eq!(failing.reducers(2).collect().unwrap_err().to_string(), "nine");
}

#[test]
fn a_cancelled_job_leaves_nothing() {
    let scratch = Scratch::new(&[]);
    let (pipeline, made) = endless(10);
    let running = pipeline.key_by("n").aggregate([count()]).write(Output::dir(scratch.path("a/b"))).start().unwrap();
    while made.load(SeqCst) < 10 {
        std::thread::yield_now();
    }
    running.cancel();
    assert!(matches!(running.wait(), Err(Error::Cancelled)));
    assert!(scratch.list(".").is_empty());
}

#[test]
fn dropping_a_running_job_cancels_it() {
    struct Dropped(#[allow(dead_code)] mpsc::Sender<()>);
    impl Sink for Dropped {
        fn write(&mut self, _: Packet) -> Result<()> {
            Ok(())
        }
    }
    let (alive, gone) = mpsc::channel();
    drop(endless(10).0.sink(Dropped(alive)).start().unwrap());
    assert_eq!(gone.recv_timeout(Duration::from_secs(60)), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn a_job_runs_from_async_code_without_blocking_it() {
    let scratch = Scratch::new(&[("a.txt", "b\na\n")]);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        // The job can't end until another task of this one thread has run.
        let (sender, records) = mpsc::channel();
        let running = Records::from_iter(records).combine(|a, b| a + b).to_vec().start().unwrap();
        tokio::spawn(async move { [("a", 1_i64), ("a", 2)].map(|record| sender.send(record).unwrap()) });
        assert_eq!(running.await.unwrap().rows, [("a".to_string(), 3)]);

        let blocking = Pipeline::read(Input::text(scratch.path("a.txt"))).sort("line").to_vec().run().unwrap();
        assert_eq!(blocking.stats.get(counter::OUTPUT_ROWS), 2);
    });
}
