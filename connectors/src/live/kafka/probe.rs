//! Keeps asking the brokers where the partitions end.
//!
//! A consumer can't tell a quiet partition from one that it is cut off from, so only an answer proves a silence.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use millrun_engine::{IoContext, Result};
use rdkafka::Offset;
use tokio::sync::watch;

use crate::kafka::{Cluster, warn};
use crate::live::serve::BROKEN_CONNECTIONS;
use crate::live::station::Station;

/// Between these, a probe is made twice in each idle time.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);

/// One answer.
#[derive(Default)]
pub(super) struct Probe {
    /// When it was asked for, by the job's clock.
    pub time: i64,
    /// The end of each partition, or `None` if the leader of any did not answer.
    pub ends: Option<Vec<i64>>,
}

/// The thread that asks. Dropping this ends it.
pub(super) struct Prober {
    probes: watch::Receiver<Probe>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Prober {
    pub fn start(cluster: Cluster, station: &Station) -> Result<Prober> {
        let period = station.idle.map_or(LONGEST_PERIOD, |idle| (idle / 2).clamp(SHORTEST_PERIOD, LONGEST_PERIOD));
        let ((sender, probes), (end, ended)) = (watch::channel(Probe::default()), channel());
        let context = station.context.clone();
        let ask = move || {
            let mut was_answered = true;
            while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                let time = context.clock().now();
                let ends = cluster.ask(|timeout| cluster.offsets(Offset::End, timeout));
                if let (Err(error), true) = (&ends, std::mem::replace(&mut was_answered, ends.is_ok())) {
                    context.counter(BROKEN_CONNECTIONS).add(1);
                    warn(cluster.observer().address(), &cluster.observer().explain(error));
                }
                sender.send_replace(Probe { time, ends: ends.ok() });
            }
        };
        let thread = std::thread::Builder::new().name("millrun-kafka".into()).spawn(ask).at("starting a thread")?;
        Ok(Prober { probes, thread: Some((end, thread)) })
    }

    pub fn probes(&self) -> watch::Receiver<Probe> {
        self.probes.clone()
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.thread.take() {
            drop(end);
            // librdkafka's threads must not outlive OpenSSL, which is torn down when the process exits.
            let _ = thread.join();
        }
    }
}
