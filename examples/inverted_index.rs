//! Lists where each word occurs, as files and offsets of lines: `cargo run --example inverted_index -- INPUT`.

use millrun::{Input, Output, Pipeline};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> millrun::Result<()> {
    let input = std::env::args().nth(1).unwrap_or("LICENSE-*".into());
    Pipeline::read(Input::text(input))
        .flat_map(|line, out| {
            let place = (out.file().unwrap_or_default(), out.offset().unwrap_or_default() as i64);
            for word in line.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
                out.emit(word.to_lowercase(), place);
            }
        })
        .reduce(|word, mut places, out| {
            let (mut list, mut last, mut digits) = (String::new(), 0, itoa::Buffer::new());
            while let Some((_, (file, offset))) = places.next_record() {
                let start = list.len();
                list.extend([file, "@", digits.format(offset), " "]);
                // Values come in the order of the input, so the repeats within a line are neighbours.
                if list[last..start] == list[start..] { list.truncate(start) } else { last = start }
            }
            out.emit(word, list.trim_end());
        })
        .write(Output::stdout())
        .run()?;
    Ok(())
}
