//! What the tests of this module share.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use millrun_engine::{Clock, Context, Demand, Event, Graph, Packet, Result, Route, Settings, Sink, Stage, StageId};

use crate::Input;
use crate::input::testing::{Folder, rows};

/// A test that waits this long has failed.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub fn context() -> Context {
    let settings =
        Settings { threads: Some(3), memory: Some(48 << 20), clock: Clock::manual(0), ..Settings::default() };
    Context::new(&settings).unwrap()
}

/// A server on a free port, and its `tcp://` address.
pub fn server() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    (listener, address)
}

/// The address of a server that sends `bytes` and closes.
pub fn serve(bytes: impl Into<Vec<u8>>) -> String {
    let ((listener, address), bytes) = (server(), bytes.into());
    std::thread::spawn(move || listener.accept().unwrap().0.write_all(&bytes));
    address
}

struct Forward(SyncSender<Packet>);

impl Sink for Forward {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.0.send(packet).map_err(|_| millrun_engine::Error::OutputClosed)
    }
}

/// A running job that only reads. It is held back until the test takes its packets.
pub struct Job {
    pub context: Context,
    pub addresses: Vec<SocketAddr>,
    /// All that was taken so far.
    pub seen: Vec<Packet>,
    packets: Receiver<Packet>,
    thread: Option<JoinHandle<Result<()>>>,
    folder: Folder,
}

impl Job {
    pub fn start(input: Input, demand: Demand) -> Job {
        let (context, folder) = (context(), Folder::with(&[("unused", "")]));
        let mut dataset = input.rejects_folder(folder.path("_rejected")).open(&context).unwrap();
        let addresses = dataset.addresses();
        let mut job = Job::plan(context, move |graph| Ok(dataset.plan(&demand, graph)?.0));
        (job.addresses, job.folder) = (addresses, folder);
        job
    }

    pub fn plan(context: Context, plan: impl FnOnce(&mut Graph) -> Result<StageId> + Send + 'static) -> Job {
        let ((sender, packets), mut graph) = (sync_channel(0), Graph::new(&context));
        let thread = std::thread::spawn(move || {
            let stage = plan(&mut graph)?;
            graph.sink(Stage::new("sink", "").after(stage, Route::Ordered), Box::new(Forward(sender)));
            millrun_engine::run(graph)
        });
        let folder = Folder::with(&[("unused", "")]);
        Job { context, addresses: Vec::new(), seen: Vec::new(), packets, thread: Some(thread), folder }
    }

    /// A client that has sent `bytes`.
    pub fn client(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut client = TcpStream::connect(self.addresses[0]).unwrap();
        client.set_read_timeout(Some(TIMEOUT)).unwrap();
        client.write_all(bytes.as_ref()).unwrap();
        client
    }

    /// Sends `bytes`, closes its half of the connection, and waits for the job to close the other.
    pub fn visit(&self, bytes: impl AsRef<[u8]>) {
        let mut client = self.client(bytes);
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }

    /// Takes packets until `condition` holds.
    pub fn until(&mut self, mut condition: impl FnMut(&Job) -> bool) {
        let start = std::time::Instant::now();
        while !condition(self) {
            assert!(start.elapsed() < TIMEOUT, "{:?}", self.events());
            self.seen.push(self.packets.recv_timeout(TIMEOUT).unwrap());
        }
    }

    pub fn until_rows(&mut self, count: usize) {
        self.until(|job| job.seen.iter().map(|packet| packet.batch.num_rows()).sum::<usize>() >= count);
    }

    pub fn until_event(&mut self, event: Event, input: usize) {
        self.until(|job| job.events().last() == Some(&(event, input)));
    }

    /// Moves the clock on, and waits until the inputs have had the time to notice.
    pub fn pass(&mut self, time: Duration) {
        self.context.clock().advance(time);
        let (now, start) = (self.context.clock().now(), self.seen.len());
        let is_tick = |packet: &&Packet| packet.arrival.is_some_and(|it| it.event == Event::Tick && it.time == now);
        self.until(|job| job.seen[start..].iter().filter(is_tick).count() >= 3);
    }

    /// All but the ticks, each with its input.
    pub fn events(&self) -> Vec<(Event, usize)> {
        self.seen.iter().filter_map(|packet| Some((packet.arrival?.event, packet.origin.as_ref()?.input))).collect()
    }

    pub fn rows(&self) -> Vec<String> {
        rows(&self.seen)
    }

    /// The line, reason and record of each bad row, by line.
    pub fn rejected(&self) -> Vec<(u64, String, String)> {
        let Ok(mut file) = csv::Reader::from_path(self.folder.path("_rejected/bad-rows.csv")) else {
            return Vec::new();
        };
        let row = |row: csv::StringRecord| (row[1].parse().unwrap(), row[2].to_string(), row[3].to_string());
        let mut rows: Vec<_> = file.records().map(Result::unwrap).map(row).collect();
        rows.sort();
        rows
    }

    pub fn rejected_records(&self) -> Vec<String> {
        self.rejected().into_iter().map(|(_, _, record)| record).collect()
    }

    /// Waits for the job's end, checks what holds for all packets, and gives the rows.
    pub fn finish(&mut self) -> Result<Vec<String>> {
        let start = std::time::Instant::now();
        while let Ok(packet) = self.packets.recv_timeout(TIMEOUT) {
            assert!(start.elapsed() < TIMEOUT);
            self.seen.push(packet);
        }
        self.thread.take().unwrap().join().unwrap()?;
        assert!(self.seen.is_sorted_by_key(|packet| packet.arrival.unwrap().time));
        assert!(self.seen.first().is_none_or(|first| first.sequence == 0));
        assert!(self.seen.windows(2).all(|pair| pair[1].sequence - pair[0].sequence <= 1));
        let mut open = std::collections::HashSet::new();
        for packet in &self.seen {
            let (event, input) = (packet.arrival.unwrap().event, packet.origin.as_ref().map(|origin| origin.input));
            assert_eq!(event == Event::Rows, packet.batch.num_rows() > 0);
            assert!(match event {
                Event::Tick => input.is_none(),
                Event::Opened => open.insert(input.unwrap()),
                Event::Closed => open.remove(&input.unwrap()),
                _ => open.contains(&input.unwrap()),
            });
        }
        Ok(self.rows())
    }

    pub fn stop(&mut self) -> Vec<String> {
        self.context.stop();
        self.finish().unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.context.cancel();
    }
}
