//! Joins readings to their stations in the reducer, so neither table need fit in memory: `cargo run --example join`.

use millrun::{Input, Output, Pipeline};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> millrun::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let mut read = |default: &str| Pipeline::read(Input::new(arguments.next().unwrap_or(default.into())));

    // Both sides have one type of value: whether it is a station, its place or the reading's day, and a temperature.
    let stations = read("examples/data/stations.csv").records("id", "true, place, 0");
    let readings =
        read("examples/data/readings.csv").records::<String, (bool, String, f64)>("station", "false, day, temperature");

    // A key's values from the first input come before those from the second.
    stations
        .union(readings)
        .reduce(|_id, values, out| {
            let mut places = Vec::new();
            for (is_station, text, temperature) in values {
                if is_station {
                    places.push(text);
                } else {
                    places.iter().for_each(|place| out.emit(place, (&text, temperature)));
                }
            }
        })
        .columns(["place", "day", "temperature"])
        .write(Output::stdout())
        .run()?;
    Ok(())
}
