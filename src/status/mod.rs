//! The status server: a live page of a job's actors, the same as JSON, and Prometheus metrics.

mod json;
mod metrics;
mod report;
mod server;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use futures::channel::oneshot;
use millrun_engine::{Context, Error, IoContext, Result};
use parking_lot::Mutex;
use report::Watch;

/// A read-only HTTP server that shows a job: `/` is a live page, `/status.json` its data, and `/metrics` is for
/// Prometheus. It has a thread of its own, and serves until it is dropped.
///
/// ```
/// use millrun::{Input, Output, Pipeline, Status};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let copy = folder.path().join("copy.txt");
/// let status = Status::bind("127.0.0.1:0")?;
/// let running = Pipeline::read(Input::text("LICENSE-MIT")).write(Output::path(copy)).start()?;
/// status.show(running.context());
/// println!("see http://{}/", status.address());
/// running.wait()?;
/// # Ok::<(), millrun::Error>(())
/// ```
pub struct Status {
    address: SocketAddr,
    shown: Shown,
    /// Dropping the sender ends the thread.
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

type Shown = Arc<Mutex<Option<Watch>>>;

impl Status {
    /// Starts to serve at `HOST:PORT`. Port 0 picks a free one.
    pub fn bind(address: &str) -> Result<Status> {
        let has_port = |&(host, port): &(&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
        let Some((host, _)) = address.rsplit_once(':').filter(has_port) else {
            return Err(Error::Usage(format!("--status {address} needs a host and a port, as in 127.0.0.1:9100")));
        };
        let place = format!("--status {address}");
        let listener = TcpListener::bind(address).at(&place)?;
        let (address, shown) = (listener.local_addr().at(&place)?, Shown::default());
        let site = server::Site { shown: shown.clone(), private_name: address.ip().is_loopback().then(|| host.into()) };
        let (end, ended) = oneshot::channel();
        let thread = server::start(listener, site, ended).at(&place)?;
        Ok(Status { address, shown, server: Some((end, thread)) })
    }

    /// The address that it serves at.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Shows this job from now on, in place of any earlier one.
    pub fn show(&self, job: &Context) {
        *self.shown.lock() = Some(Watch::new(job));
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.server.take() {
            drop(end);
            // Waiting means that the port is free afterwards.
            let _ = thread.join();
        }
    }
}
