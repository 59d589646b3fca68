//! When an input counts as silent.
//!
//! Only good rows break a silence. Otherwise a client that sends garbage, or one endless line, would hold the
//! watermark back for ever.

use std::sync::Arc;
use std::time::Duration;

use millrun_engine::micros;
use parking_lot::Mutex;

/// It travels with each chunk, and brings back the time of the latest that held rows.
#[derive(Clone, Default)]
pub(super) struct Voice(Arc<Mutex<Option<i64>>>);

impl Voice {
    pub fn spoke_at(&self, time: i64) {
        let mut latest = self.0.lock();
        *latest = (*latest).max(Some(time));
    }
}

/// The idle timer of one input.
pub(super) struct Silence {
    idle: Option<i64>,
    since: i64,
    is_told: bool,
    voice: Voice,
}

impl Silence {
    pub fn new(idle: Option<Duration>, now: i64) -> Silence {
        Silence { idle: idle.map(micros), since: now, is_told: false, voice: Voice::default() }
    }

    pub fn voice(&self) -> Voice {
        self.voice.clone()
    }

    /// The input could not be read until `now`.
    pub fn restart(&mut self, now: i64) {
        self.since = self.since.max(now);
    }

    /// Whether the mere passing of time may make [`Silence::begins`] true.
    pub fn is_running(&mut self) -> bool {
        self.idle.is_some() && !(self.catch_up() && self.is_told)
    }

    /// Whether the input has just fallen silent. It says so once for each silence.
    pub fn begins(&mut self, now: i64) -> bool {
        let begins =
            self.catch_up() && !self.is_told && self.idle.is_some_and(|idle| now.saturating_sub(self.since) >= idle);
        self.is_told |= begins;
        begins
    }

    /// Takes in what the decoders found, unless a chunk is still on its way to one.
    fn catch_up(&mut self) -> bool {
        let Some(latest) = Arc::get_mut(&mut self.voice.0) else { return false };
        if let Some(time) = latest.get_mut().take() {
            (self.since, self.is_told) = (self.since.max(time), false);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rows_break_a_silence_and_an_undecoded_chunk_delays_one() {
        let mut silence = Silence::new(Some(Duration::from_micros(10)), 0);
        let garbage = silence.voice();
        assert!(!silence.begins(50));
        drop(garbage);
        assert!(silence.begins(50) && !silence.begins(60) && !silence.is_running());
        silence.voice().spoke_at(70);
        assert!(silence.is_running() && !silence.begins(79));
        silence.restart(100);
        assert!(!silence.begins(109) && silence.begins(110));
        assert!(!Silence::new(None, 0).begins(i64::MAX));
    }
}
