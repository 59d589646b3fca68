//! Counts words with closures: `cargo run --release --example wordcount_closures -- INPUT [OUTPUT_DIR]`.

use millrun::{Input, Output, Pipeline};

fn main() -> millrun::Result<()> {
    let mut arguments = std::env::args().skip(1);
    Pipeline::read(Input::text(arguments.next().unwrap_or("README.md".into())))
        .flat_map(|line, out| line.to_lowercase().split_ascii_whitespace().for_each(|word| out.emit(word, 1_i64)))
        .combine(|a, b| a + b)
        .reduce(|word, counts, out| out.emit(word, counts.sum::<i64>()))
        .write(arguments.next().map_or_else(Output::stdout, Output::dir))
        .run()?;
    Ok(())
}
