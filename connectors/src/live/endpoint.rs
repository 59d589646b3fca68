//! The addresses and pipes that a stream names, and how each is opened.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use millrun_engine::{Context, Error, IoContext, Result};
use socket2::SockRef;

use super::follow::Followed;
use super::station::{block_on, until};
use crate::Format;
use crate::input::{Entry, interruptible};
use crate::kafka::is_kafka;

const CONNECT: &str = "tcp://";
const LISTEN: &str = "listen://";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The clients that may wait to be accepted, if the system allows as many.
const BACKLOG: i32 = 4096;

/// One of the things that a stream reads.
pub(crate) struct Endpoint {
    pub(super) name: Arc<str>,
    pub(super) format: Format,
    pub(super) transport: Transport,
}

pub(super) enum Transport {
    /// A server, and the first connection to it if there is one.
    Server(Option<TcpStream>),
    Listener(TcpListener),
    Pipe(Arc<Entry>),
    Files(Followed),
    #[cfg(feature = "kafka")]
    Kafka(super::kafka::Topic),
}

/// Whether `path` is a `tcp://`, `listen://` or `kafka://` address.
pub(crate) fn is_address(path: &Path) -> bool {
    is_kafka(path) || path.to_str().is_some_and(|text| text.starts_with(CONNECT) || text.starts_with(LISTEN))
}

impl Endpoint {
    /// Connects to an address, or binds it. If it is to `reconnect`, the server need not be there yet.
    pub fn socket(path: &Path, format: Format, reconnect: bool, context: &Context) -> Result<Endpoint> {
        let name: Arc<str> = path.to_string_lossy().into();
        let has_port = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
        if !host_and_port(&name).rsplit_once(':').is_some_and(has_port) {
            let scheme = if name.starts_with(LISTEN) { LISTEN } else { CONNECT };
            return Err(Error::Usage(format!("{name} needs a host and a port, as in {scheme}127.0.0.1:9000")));
        }
        let (address, job) = (name.clone(), context.clone());
        let open = move || {
            if address.starts_with(LISTEN) { bind(&address) } else { first_connection(&address, reconnect, &job) }
        };
        Ok(Endpoint { name, format, transport: interruptible(context, open)? })
    }

    pub fn pipe(entry: Arc<Entry>) -> Endpoint {
        Endpoint { name: entry.name.clone(), format: entry.format, transport: Transport::Pipe(entry) }
    }

    pub fn files(name: Arc<str>, followed: Followed) -> Endpoint {
        Endpoint { name, format: followed.format, transport: Transport::Files(followed) }
    }

    pub(super) fn has_files(&self) -> bool {
        matches!(self.transport, Transport::Files(_))
    }

    /// Whether it stands for any number of inputs, to which anyone may write.
    pub(super) fn is_public(&self) -> bool {
        !matches!(self.transport, Transport::Server(_) | Transport::Pipe(_) | Transport::Files(_))
    }

    pub(super) fn listener(&self) -> Option<&TcpListener> {
        if let Transport::Listener(listener) = &self.transport { Some(listener) } else { None }
    }
}

fn host_and_port(name: &str) -> &str {
    name.split_once("://").map_or(name, |(_, rest)| rest.trim_end_matches('/'))
}

fn bind(name: &str) -> Result<Transport> {
    let listener = TcpListener::bind(host_and_port(name)).and_then(|listener| {
        SockRef::from(&listener).listen(BACKLOG)?;
        listener.set_nonblocking(true).map(|()| listener)
    });
    listener.map(Transport::Listener).at(name)
}

fn first_connection(name: &str, reconnect: bool, context: &Context) -> Result<Transport> {
    let is_over = || context.is_stopping() || context.check_cancelled().is_err();
    let connection = block_on(async {
        tokio::select! {
            biased;
            () = until(context, is_over) => Ok(None),
            socket = connect(name) => socket.and_then(|socket| socket.into_std()).map(Some),
        }
    })?;
    match connection {
        // An unknown host is more likely a slip than an outage.
        Err(cause) if reconnect && (cause.raw_os_error().is_some() || cause.kind() == ErrorKind::TimedOut) => Ok(None),
        Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => {
            Err(io::Error::new(cause.kind(), format!("{cause}; --reconnect waits for the server"))).at(name)
        }
        other => other.at(name),
    }
    .map(Transport::Server)
}

/// Connects to a `tcp://` address.
pub(super) async fn connect(name: &str) -> io::Result<tokio::net::TcpStream> {
    let socket = tokio::time::timeout(CONNECT_TIMEOUT, tokio::net::TcpStream::connect(host_and_port(name))).await??;
    // A socket that asks for a free port on its own machine can be given that very port, and meet itself.
    if socket.local_addr().is_ok_and(|local| socket.peer_addr().is_ok_and(|peer| peer == local)) {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(socket)
}
