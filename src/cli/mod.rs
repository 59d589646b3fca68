//! The command line: a client of the library's public API.

mod allocator;
mod commands;
mod kafka;
mod manual;
mod options;
mod run;
mod schema;
mod spark;
mod stream_status;
mod streaming;
mod time;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use millrun::{Error, Result, printable};

const EXAMPLES: &str = r"Examples:
  millrun wordcount books/ --top 20
  millrun wordcount tcp://127.0.0.1:9999
  millrun aggregate sales/ --by city \
      --agg 'count(*) as n, avg(amount) as mean' --order-by 'n desc'
  millrun sort huge.parquet --by 'day, amount desc' --memory 256MiB \
      -o sorted.parquet
  millrun map events.jsonl --where 'status >= 500' -o errors.parquet";

/// MapReduce over files and live streams.
#[derive(Parser)]
#[command(name = "millrun", version, after_help = EXAMPLES, max_term_width = 110)]
enum Cli {
    #[command(flatten)]
    Run(Command),
    Streaming(streaming::Streaming),
    /// Print the shell completions
    #[command(after_help = "Examples:
  source <(millrun completions bash)
  millrun completions zsh > _millrun")]
    Completions {
        /// The shell that they are for
        shell: clap_complete::Shell,
    },
    /// Print the manual page, in roff
    #[command(after_help = "Examples:
  millrun man > millrun.1
  millrun man sort > millrun-sort.1")]
    Man {
        /// The command whose page to print
        command: Option<String>,
    },
}

#[derive(Subcommand)]
enum Command {
    Wordcount(Box<commands::Wordcount>),
    Aggregate(Box<commands::Aggregate>),
    Sort(Box<commands::Sort>),
    Map(Box<commands::Map>),
    Schema(Box<schema::Schema>),
}

pub fn main() -> ExitCode {
    millrun::hide_expected_panics();
    let outcome = match Cli::parse() {
        Cli::Run(Command::Wordcount(command)) => command.run(),
        Cli::Run(Command::Aggregate(command)) => command.run(),
        Cli::Run(Command::Sort(command)) => command.run(),
        Cli::Run(Command::Map(command)) => command.run(),
        Cli::Run(Command::Schema(command)) => command.run(),
        Cli::Streaming(command) => return command.run(),
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "millrun", &mut script);
            print(&script)
        }
        Cli::Man { command } => manual::page(Cli::command(), command.as_deref()).and_then(|page| print(&page)),
    };
    match outcome {
        Ok(()) | Err(Error::OutputClosed) => ExitCode::SUCCESS,
        Err(error) => {
            report(&error);
            ExitCode::from(if matches!(error, Error::Usage(_)) { 2 } else { 1 })
        }
    }
}

/// Prints `error`, which may quote the input, as plain text.
fn report(error: &Error) {
    let lines: Vec<String> = error.to_string().split('\n').map(|line| printable(line).into_owned()).collect();
    // With standard error closed, there is nobody left to tell.
    let _ = writeln!(std::io::stderr(), "millrun: {}", lines.join("\n  "));
}

fn print(bytes: &[u8]) -> Result<()> {
    std::io::stdout().write_all(bytes).map_err(|cause| match cause.kind() {
        std::io::ErrorKind::BrokenPipe => Error::OutputClosed,
        _ => Error::Io { place: "standard output".into(), cause },
    })
}
