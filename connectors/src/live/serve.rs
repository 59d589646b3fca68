//! The tasks of the reader thread: one for each server, pipe, listener and client.

use std::cell::Cell;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{try_join, try_join_all};
use futures::stream::FuturesUnordered;
use millrun_engine::{Event, IoContext, Origin, Result};
use tokio::net::{TcpListener, TcpStream};

use super::endpoint::{Endpoint, Transport, connect};
use super::follow::Follower;
use super::intake::{Intake, Rules};
use super::link::{Got, Link, Spare};
use super::queue::Place;
use super::silence::Silence;
use super::station::Station;
use crate::Format;
use crate::kafka::is_kafka;

/// The most clients that a job serves at once, if it may open as many files. Others wait until one leaves.
pub const MAX_CONNECTIONS: usize = 10_000;

/// The file descriptors that clients must leave for output and spills, or half of them if that is less.
const RESERVED_FILES: usize = 256;

/// The reads in which each input hands over what had already arrived when the job was stopped.
const READS_AFTER_STOP: usize = 8;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// The counter of connections that were reset, or could not be made.
pub(super) const BROKEN_CONNECTIONS: &str = "broken connections";

/// Reads the endpoints of one stream.
pub(super) struct Server<'a> {
    station: &'a Station,
    rules: Rules,
    spare: Spare,
    reconnect: bool,
    next_input: Cell<usize>,
}

impl<'a> Server<'a> {
    pub fn new(station: &'a Station, rules: Rules, spare: Spare, reconnect: bool) -> Server<'a> {
        Server { station, rules, spare, reconnect, next_input: Cell::new(0) }
    }

    /// Reads until all of `endpoints` have ended, or the job is stopped.
    pub async fn run(&self, mut endpoints: Vec<Endpoint>) -> Result<()> {
        let files = endpoints.extract_if(.., |endpoint| endpoint.has_files()).next();
        let Some(Endpoint { transport: Transport::Files(followed), .. }) = files else {
            return self.connect_all(endpoints).await;
        };
        let follower = Follower::new(followed, self.station, &self.rules)?;
        try_join(self.connect_all(endpoints), follower.run()).await.map(drop)
    }

    async fn connect_all(&self, mut endpoints: Vec<Endpoint>) -> Result<()> {
        // A topic announces its partitions when its task starts, so that must start before any that reads.
        endpoints.sort_by_key(|endpoint| !is_kafka(Path::new(&*endpoint.name)));
        let listeners = endpoints.iter().filter_map(Endpoint::listener).count();
        let most_clients = (most_connections() / listeners.max(1)).max(1);
        // All are announced before any is read, so that a quick one can't make the rows of a slow one late.
        let announce = |endpoint: &Endpoint| (!endpoint.is_public()).then(|| self.open(endpoint.name.clone()));
        let inputs: Vec<_> = endpoints.iter().map(announce).collect();
        let tasks =
            endpoints.into_iter().zip(inputs).map(async |(Endpoint { name, format, transport }, input)| {
                match (transport, input) {
                    (Transport::Listener(listener), _) => {
                        self.listen(TcpListener::from_std(listener).at(name)?, format, most_clients).await
                    }
                    (Transport::Pipe(entry), Some(input)) => {
                        self.serve(Link::pipe(entry, &self.spare)?, format, input).await
                    }
                    (Transport::Server(socket), Some(input)) => {
                        let link = socket.map(TcpStream::from_std).transpose().at(name)?.map(Link::socket);
                        match link {
                            Some(link) if !self.reconnect => self.serve(link, format, input).await,
                            link => self.stay_connected(link, format, input).await,
                        }
                    }
                    #[cfg(feature = "kafka")]
                    (Transport::Kafka(topic), _) => {
                        topic.read((self.station, &self.rules, format), |name| self.open(name)).await
                    }
                    (Transport::Files(_), _) | (_, None) => Ok(()),
                }
            });
        try_join_all(tasks).await.map(drop)
    }

    /// Announces a new input.
    fn open(&self, name: Arc<str>) -> (Origin, Silence) {
        let origin = Origin { name, input: self.next_input.replace(self.next_input.get() + 1), offset: 0, line: 1 };
        let silence = Silence::new(self.station.idle, self.station.now());
        self.station.queue.tell_now(Event::Opened, &origin);
        (origin, silence)
    }

    async fn listen(&self, listener: TcpListener, format: Format, most_clients: usize) -> Result<()> {
        let serve = |socket: TcpStream, peer: SocketAddr| {
            self.serve(Link::socket(socket), format, self.open(format!("client {peer}").into()))
        };
        let (mut clients, mut is_resting) = (FuturesUnordered::new(), false);
        loop {
            tokio::select! {
                biased;
                () = self.station.stopped() => break,
                accepted = listener.accept(), if !is_resting && clients.len() < most_clients => match accepted {
                    Ok((socket, peer)) => clients.push(serve(socket, peer)),
                    // Most likely there is no file descriptor to be had. The client waits for one.
                    Err(_) => is_resting = true,
                },
                Some(outcome) = clients.next() => outcome?,
                () = self.station.tick(), if is_resting => is_resting = false,
            }
        }
        // Clients that are still waiting may have sent rows, and been told by the system that those arrived.
        if let Ok(listener) = listener.into_std() {
            for (socket, peer) in std::iter::from_fn(|| listener.accept().ok()).take(most_clients - clients.len()) {
                let socket = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket));
                clients.extend(socket.map(|socket| serve(socket, peer)));
            }
        }
        while clients.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// Reads an input that has one connection.
    async fn serve(&self, link: Link, format: Format, (origin, silence): (Origin, Silence)) -> Result<()> {
        // An input that the stop cut short has not ended: saying so would close windows that are only partial.
        if let Some(end) = self.follow(link, format, origin, silence).await? {
            self.station.queue.tell(Event::Closed, Some(&end)).await;
        }
        Ok(())
    }

    /// Reads a server, over one connection after another, until the job is stopped.
    async fn stay_connected(
        &self,
        mut link: Option<Link>,
        format: Format,
        (origin, _): (Origin, Silence),
    ) -> Result<()> {
        let (station, mut wait) = (self.station, FIRST_RETRY);
        loop {
            if let Some(link) = link.take() {
                let silence = Silence::new(station.idle, station.now());
                let Some(end) = self.follow(link, format, origin.clone(), silence).await? else { return Ok(()) };
                if end.offset > 0 {
                    wait = FIRST_RETRY;
                }
            }
            station.queue.tell(Event::Interrupted, Some(&origin)).await;
            while link.is_none() {
                let attempt = async {
                    tokio::time::sleep(wait).await;
                    connect(&origin.name).await
                };
                tokio::select! {
                    biased;
                    () = station.stopped() => return Ok(()),
                    socket = attempt => link = socket.inspect_err(|_| self.count_broken()).ok().map(Link::socket),
                }
                wait = LONGEST_RETRY.min(wait * 2);
            }
        }
    }

    /// Reads one connection, and gives the place where it ended, unless the job's stop came first.
    async fn follow(
        &self,
        mut link: Link,
        format: Format,
        origin: Origin,
        mut silence: Silence,
    ) -> Result<Option<Origin>> {
        let (station, input) = (self.station, origin.input);
        let mut intake = Intake::new(&self.rules, format, origin);
        let mut reads_left = READS_AFTER_STOP;
        loop {
            let needs_time = silence.is_running() || intake.is_waiting();
            let is_ready = tokio::select! {
                biased;
                () = link.ready() => true,
                () = station.stopped() => true,
                () = station.tick(), if needs_time => false,
            };
            if !is_ready && !intake.is_waiting() {
                station.check_silence(&mut silence, intake.origin());
                continue;
            }
            // Nothing is read before there is room for it, so a full queue pushes back on the sender.
            let (place, was_held_up) = station.turn(input).await;
            if was_held_up {
                silence.restart(station.now());
            }
            let is_stopping = station.context.is_stopping();
            reads_left -= usize::from(is_stopping);
            let has_ended = match link.read(&self.spare, is_stopping)? {
                Got::End => intake.close().map(|()| true)?,
                Got::Reset(cause) => {
                    self.count_broken();
                    intake.break_off(&cause.to_string()).map(|()| true)?
                }
                Got::Bytes(block) => intake.push(block).map(|()| false)?,
                Got::Nothing if is_stopping => {
                    reads_left = 0;
                    false
                }
                Got::Nothing if is_ready => false,
                Got::Nothing => intake.tick().map(|()| false)?,
            };
            if has_ended || reads_left == 0 {
                if !has_ended {
                    intake.break_off("the job was stopped")?;
                }
                send(place, &mut intake, &silence);
                return Ok(has_ended.then(|| intake.origin().clone()));
            }
            intake.watch_quote(station.now(), was_held_up)?;
            send(place, &mut intake, &silence);
            station.check_silence(&mut silence, intake.origin());
            tokio::task::yield_now().await;
        }
    }

    fn count_broken(&self) {
        self.station.context.counter(BROKEN_CONNECTIONS).add(1);
    }
}

fn send(place: Place, intake: &mut Intake, silence: &Silence) {
    let mut items = intake.take();
    items.iter_mut().for_each(|item| item.note.voice = Some(silence.voice()));
    place.fill(items);
}

fn most_connections() -> usize {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let files = files.and_then(|files| usize::try_from(files).ok()).unwrap_or(usize::MAX);
    MAX_CONNECTIONS.min(files - RESERVED_FILES.min(files / 2))
}
