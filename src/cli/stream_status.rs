//! What standard error shows while a stream runs.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar};
use millrun::{Context, counter, printable};

/// Without a status line, an input is named once it has held results back for this long, and then this seldom.
const PATIENCE: Duration = Duration::from_secs(3);
const REPEAT_AFTER: Duration = Duration::from_secs(60);

/// A line that is redrawn, if a terminal is free for one, and else a message whenever results are held back.
pub struct StreamStatus {
    line: Option<ProgressBar>,
    has_terminal: bool,
    /// The input that holds results back, and since when.
    holder: Option<(Arc<str>, Instant)>,
    told: Option<Instant>,
}

impl StreamStatus {
    pub fn new(has_terminal: bool) -> StreamStatus {
        StreamStatus { line: None, has_terminal, holder: None, told: None }
    }

    pub fn update(&mut self, context: &Context) {
        let earlier = self.holder.take();
        self.holder = context.pace().holder().map(|name| {
            let since = earlier.filter(|(earlier, _)| *earlier == name).map_or_else(Instant::now, |(_, since)| since);
            (name, since)
        });
        if self.has_terminal {
            let message = summary(context, self.holder.as_ref().map(|(name, _)| &**name));
            let line = self.line.get_or_insert_with(ProgressBar::new_spinner);
            line.set_message(message);
            line.tick();
        } else if let Some((name, since)) = &self.holder
            && since.elapsed() >= PATIENCE
            && self.told.is_none_or(|told| told.elapsed() >= REPEAT_AFTER)
        {
            self.told = Some(Instant::now());
            let _ = writeln!(std::io::stderr(), "millrun: {}", waiting_for(name));
        }
    }
}

impl Drop for StreamStatus {
    fn drop(&mut self) {
        self.line.iter().for_each(ProgressBar::finish_and_clear);
    }
}

fn summary(context: &Context, holder: Option<&str>) -> String {
    let count = |name| HumanCount(context.counter(name).get());
    let mut line = format!("{} rows in, {} out", count(counter::INPUT_ROWS), count(counter::OUTPUT_ROWS));
    for (name, kind) in [(counter::LATE_ROWS, "late"), (counter::BAD_ROWS, "bad")] {
        if count(name).0 > 0 {
            line += &format!(", {} {kind}", count(name));
        }
    }
    holder.iter().fold(line, |line, name| format!("{line}; {}", waiting_for(name)))
}

fn waiting_for(input: &str) -> String {
    format!("results wait for {}, which holds the watermark", printable(input))
}
