//! Runs a job in the foreground: signals, progress and counters.

use std::io::{IsTerminal, Write};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use millrun::{Context, Error, Job, Pipeline, Result, Status, counter};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::options::JobOptions;
use super::stream_status::StreamStatus;

const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

pub fn run(pipeline: Pipeline, options: &JobOptions) -> Result<()> {
    let job = pipeline.write(options.output()).settings(options.settings());
    let job = super::options::with(job, options.cluster.spark(), Job::spark);
    if millrun::Spark::is_task() && options.cluster.spark().is_some() {
        return job.run().map(drop);
    }
    if options.explain {
        return super::print(job.explain()?.as_bytes());
    }
    let stats = supervise(job, options.output.is_stdout(), options.status.as_deref())?;
    if options.stats {
        let _ = write!(std::io::stderr(), "{stats}");
    }
    Ok(())
}

/// Runs `job` until it ends or a signal interrupts it, with a progress bar if standard error is a terminal, and a
/// page at the `status` address.
pub fn supervise<T: Send + 'static>(job: Job<T>, prints_results: bool, status: Option<&str>) -> Result<T> {
    // Catching SIGXFSZ turns a write past the file size limit into an error that names the file.
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGXFSZ]);
    let mut signals = signals.map_err(|cause| Error::Io { place: "catching signals".into(), cause })?;
    let status = status.map(Status::bind).transpose()?;
    if let Some(status) = &status {
        let _ = writeln!(std::io::stderr(), "millrun: status at http://{}/", status.address());
    }
    let running = job.start()?;
    super::allocator::fit(running.context());
    status.iter().for_each(|status| status.show(running.context()));
    let context = running.context().clone();
    std::thread::spawn(move || {
        for (earlier, signal) in signals.forever().filter(|&signal| signal != SIGXFSZ).enumerate() {
            context.interrupt();
            if earlier > 0 {
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        }
    });
    let has_terminal = std::io::stderr().is_terminal();
    let (context, (ended, end)) = (running.context().clone(), channel::<()>());
    let shares_screen = prints_results && std::io::stdout().is_terminal();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let (mut bar, mut stream) = (None, StreamStatus::new(has_terminal && !shares_screen));
            while end.recv_timeout(PROGRESS_PERIOD) == Err(RecvTimeoutError::Timeout) {
                if context.is_stream() {
                    stream.update(&context);
                }
                if context.is_stream() || !has_terminal {
                    continue;
                }
                let (read, expected) = (context.counter(counter::INPUT_BYTES).get(), context.expected_bytes().get());
                // The bar makes way before results can reach the same screen.
                if shares_screen
                    && (context.counter(counter::OUTPUT_ROWS).get() > 0 || expected > 0 && read >= expected)
                {
                    break;
                }
                show(bar.get_or_insert_with(ProgressBar::new_spinner), &context, read, expected);
            }
            bar.iter().for_each(ProgressBar::finish_and_clear);
        });
        let outcome = running.wait();
        drop(ended);
        outcome
    })
}

fn show(bar: &ProgressBar, context: &Context, read: u64, expected: u64) {
    let template = match expected {
        0 => "{spinner} {binary_bytes} read, {binary_bytes_per_sec} {msg}",
        _ => "{wide_bar} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec} {msg}",
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style);
    }
    let spilled = context.counter(counter::SPILLED_BYTES).get();
    bar.set_message(if spilled > 0 { format!("({} spilled)", indicatif::HumanBytes(spilled)) } else { String::new() });
    bar.set_length(expected);
    bar.set_position(read);
    bar.tick();
}
