//! Counts words: `cargo run --release --example wordcount -- INPUT`.

use millrun::{Input, Output, Pipeline, Words, count};

fn main() -> millrun::Result<()> {
    let input = std::env::args().nth(1).unwrap_or("README.md".into());
    Pipeline::read(Input::text(input))
        .map(Words::lowercase())
        .key_by("word")
        .order_by("word")
        .aggregate([count()])
        .write(Output::stdout())
        .run()?;
    Ok(())
}
