//! Lists where each word occurs, as files and offsets of lines: `cargo run --example inverted_index -- INPUT`.

use millrun::{Input, Output, Pipeline};

fn main() -> millrun::Result<()> {
    let input = std::env::args().nth(1).unwrap_or("LICENSE-*".into());
    Pipeline::read(Input::text(input))
        .flat_map(|line, out| {
            let place = (out.file().unwrap_or_default(), out.offset().unwrap_or_default() as i64);
            for word in line.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
                out.emit(word.to_lowercase(), place);
            }
        })
        .reduce(|word, places, out| {
            // Values come in the order of the input, so the repeats within a line are neighbours.
            let mut places: Vec<String> = places.map(|(file, offset)| format!("{file}@{offset}")).collect();
            places.dedup();
            out.emit(word, places.join(" "));
        })
        .write(Output::stdout())
        .run()?;
    Ok(())
}
