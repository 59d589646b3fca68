//! Plain text over sockets and pipes, and the events around it.

use std::io::{ErrorKind, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{Field, Schema};
use futures::StreamExt;
use millrun_engine::Event::{Closed, Interrupted, Opened, Rows, Silent};
use millrun_engine::{Demand, Error, TEXT, counter};
use socket2::SockRef;

use super::testing::{Job, context, serve, server};
use super::{DEFAULT_IDLE, plan_stream};
use crate::Input;
use crate::input::testing::Folder;

const ANY_PORT: &str = "listen://127.0.0.1:0";

fn lines(input: Input) -> Job {
    Job::start(input, Demand::default())
}

#[test]
fn servers_are_all_opened_first_and_read_to_their_unterminated_ends() {
    let mut job = lines(Input::text(serve("a\r\nb")).and(serve(b"\xff\xfec\0\n\0")).and(serve("")));
    let mut rows = job.finish().unwrap();
    rows.sort();
    assert_eq!(rows, ["a", "b", "c"]);
    assert_eq!(job.events()[..3], [(Opened, 0), (Opened, 1), (Opened, 2)]);
    assert_eq!(job.events().iter().filter(|(event, _)| *event == Closed).count(), 3);
    assert_eq!(job.context.counter(counter::INPUT_ROWS).get(), 3);
}

#[test]
fn what_cannot_be_opened_is_named() {
    let (taken, address) = server();
    let error = |input: Input| input.open(&context()).err().unwrap().to_string();
    let listen = address.replace("tcp", "listen");
    assert!(error(Input::text(&listen)).contains(&listen));
    assert!(error(Input::parquet(&address)).contains("not parquet"));
    assert!(error(Input::text("tcp://127.0.0.1")).contains("a host and a port"));
    let folder = Folder::with(&[("a.txt", "")]);
    assert!(error(Input::text(&address).and(folder.path("a.txt"))).contains("along with a stream"));
    // A port that is bound but does not listen refuses connections, and no other test can be given it.
    let bound = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    bound.bind(&std::net::SocketAddr::new(taken.local_addr().unwrap().ip(), 0).into()).unwrap();
    let refused = format!("tcp://{}", bound.local_addr().unwrap().as_socket().unwrap());
    assert!(error(Input::text(&refused)).contains(&refused));

    let mut job = lines(Input::text(&refused).reconnect());
    job.until_event(Interrupted, 0);
    bound.listen(1).unwrap();
    TcpListener::from(bound).accept().unwrap().0.write_all(b"late\n").unwrap();
    job.until_rows(1);
    assert_eq!(job.stop(), ["late"]);
}

#[test]
fn an_input_is_silent_once_but_not_while_paused_or_cut_off() {
    let (listener, address) = server();
    let mut job = lines(Input::text(address).reconnect());
    let mut peer = listener.accept().unwrap().0;
    job.until_event(Opened, 0);
    job.pass(DEFAULT_IDLE / 2);
    assert_eq!(job.events(), [(Opened, 0)]);
    job.pass(DEFAULT_IDLE / 2);
    job.pass(DEFAULT_IDLE);
    assert_eq!(job.events(), [(Opened, 0), (Silent, 0)]);

    peer.write_all(b"a\n").unwrap();
    job.until_event(Rows, 0);
    job.context.pace().pause([0].into());
    job.pass(DEFAULT_IDLE * 2);
    peer.write_all(b"b\n").unwrap();
    job.pass(DEFAULT_IDLE * 2);
    assert_eq!(job.events().len(), 3);
    job.context.pace().pause([].into());
    job.until_rows(2);

    drop(peer);
    job.until_event(Interrupted, 0);
    let mut peer = listener.accept().unwrap().0;
    peer.write_all(b"c\nhal").unwrap();
    job.until_rows(3);
    assert_eq!(job.stop(), ["a", "b", "c"]);
    assert_eq!(job.events()[2..], [(Rows, 0), (Rows, 0), (Interrupted, 0), (Rows, 0)]);
    assert_eq!(job.rejected_records(), ["hal"]);
}

#[test]
fn a_client_that_stalls_resets_or_never_ends_its_line_harms_no_other() {
    let mut job = lines(Input::text(ANY_PORT));
    let _stalled = job.client("one\nsta");
    job.until_rows(1);
    let reset = job.client("two\ncut o");
    job.until_rows(2);
    SockRef::from(&reset).set_linger(Some(Duration::ZERO)).unwrap();
    drop(reset);
    job.until_event(Closed, 1);
    let mut endless = job.client(vec![b'x'; 3 * job.context.max_record_bytes()]);
    job.visit(b"three\n\xff\n");
    job.until_event(Closed, 3);
    while !job.events().contains(&(Silent, 2)) {
        job.pass(DEFAULT_IDLE);
    }
    endless.write_all(b"x\r\nfour\n").unwrap();
    job.until_rows(4);
    assert_eq!(job.stop(), ["one", "two", "three", "four"]);
    let mut rejected = job.rejected_records();
    rejected.sort();
    assert_eq!(rejected, ["\\xFF", "cut o", "sta", &"x".repeat(1024)]);
    assert_eq!(job.context.counter(counter::BAD_ROWS).get(), 4);
}

#[test]
fn a_slow_job_pushes_back_and_then_gets_every_row_of_every_client() {
    let mut job = lines(Input::text(ANY_PORT));
    let idle: Vec<_> = (0..200).map(|client| job.client(format!("{client}\n"))).collect();
    let (mut flood, line, mut sent) = (job.client(""), format!("{}\n", "x".repeat(999)).repeat(100), 0);
    flood.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    loop {
        match flood.write(&line.as_bytes()[sent % line.len()..]) {
            Ok(count) => sent += count,
            Err(cause) => break assert!(matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)),
        }
        assert!(job.context.counter(counter::INPUT_BYTES).get() < job.context.memory() as u64 / 2);
    }
    drop((flood, idle));
    job.until(|job| job.events().iter().filter(|(event, _)| *event == Closed).count() == 201);
    assert_eq!(job.stop().len(), 200 + sent.div_ceil(1000));
}

#[test]
fn a_stop_takes_what_has_arrived_and_a_cancel_frees_the_port() {
    let context = context();
    let mut dataset = Input::text(ANY_PORT).open(&context).unwrap();
    let mut client = std::net::TcpStream::connect(dataset.addresses()[0]).unwrap();
    client.write_all(b"waiting\n").unwrap();
    context.stop();
    let mut job = Job::plan(context, move |graph| Ok(dataset.plan(&Demand::default(), graph)?.0));
    assert_eq!(job.finish().unwrap(), ["waiting"]);
    assert_eq!(job.events(), [(Opened, 0), (Rows, 0)]);

    for input in [Input::text(ANY_PORT), Input::csv(ANY_PORT)] {
        let mut job = lines(input);
        job.visit("");
        job.context.cancel();
        assert!(matches!(job.finish(), Err(Error::Cancelled)));
        TcpListener::bind(job.addresses[0]).unwrap();
    }
}

#[test]
fn a_pipe_is_a_stream_on_request() {
    let (folder, (go_on, gate)) = (Folder::with(&[("file", "")]), std::sync::mpsc::channel());
    let fifo = folder.fifo("pipe", move |mut pipe| {
        pipe.write_all(b"caf\xe9\r").unwrap();
        gate.recv().map(|()| pipe.write_all(b"\nend")).unwrap().unwrap();
    });
    assert!(!Input::text(&fifo).is_stream() && !Input::text(folder.path("file")).pipes_are_streams().is_stream());
    assert!(Input::text("-").pipes_are_streams().is_stream() && !Input::parquet("-").pipes_are_streams().is_stream());
    let mut job = lines(Input::text(fifo).encoding("latin1").pipes_are_streams());
    job.until_rows(1);
    go_on.send(()).unwrap();
    assert_eq!(job.finish().unwrap(), ["café", "end"]);
}

#[test]
fn a_users_stream_has_the_same_events_and_its_error_fails_the_job() {
    for fails in [false, true] {
        let (sender, batches) = futures::channel::mpsc::unbounded();
        let schema = Arc::new(Schema::new(vec![Field::new("word", TEXT, true)]));
        let mut job =
            Job::plan(context(), |graph| plan_stream(graph, "mine", schema, batches.boxed(), Some(DEFAULT_IDLE)));
        let words: ArrayRef = Arc::new(StringArray::from(vec!["a", "b"]));
        sender.unbounded_send(Ok(RecordBatch::try_from_iter([("word", words)]).unwrap())).unwrap();
        job.until_rows(2);
        job.pass(DEFAULT_IDLE);
        if fails {
            sender.unbounded_send(Err(Error::Data("broken".into()))).unwrap();
            assert_eq!(job.finish().unwrap_err().to_string(), "broken");
        } else {
            drop(sender);
            assert_eq!(job.finish().unwrap(), ["a", "b"]);
            assert_eq!(job.events(), [(Opened, 0), (Rows, 0), (Silent, 0), (Closed, 0)]);
        }
    }
}
