//! Finds each station's sharpest rise from one reading to the next: `cargo run --example secondary_sort`.
//!
//! The day is part of the key, so readings reach the reducer in order of time, however many a station has.

use millrun::{Input, Output, Pipeline};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> millrun::Result<()> {
    let readings = std::env::args().nth(1).unwrap_or("examples/data/readings.csv".into());
    Pipeline::read(Input::new(readings))
        .records::<(String, String), f64>("station, day", "temperature")
        .group_by_key(|(station, _day)| station.to_string())
        .reduce(|(station, _first_day), mut readings, out| {
            let (mut previous, mut sharpest) = (None, None::<(String, f64)>);
            while let Some(((_, day), temperature)) = readings.next_record() {
                let rise = previous.replace(temperature).map(|previous| temperature - previous);
                if let Some(rise) = rise.filter(|rise| sharpest.as_ref().is_none_or(|(_, best)| rise > best)) {
                    sharpest = Some((day.to_string(), rise));
                }
            }
            if let Some(sharpest) = sharpest {
                out.emit(station, sharpest);
            }
        })
        .write(Output::stdout())
        .run()?;
    Ok(())
}
