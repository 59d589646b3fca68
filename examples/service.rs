//! A job inside a Tokio service, which counts each page's hits by the second: `cargo run --example service`.
//!
//! Handlers send hits down a channel, and a task reads the counts as their windows close.

use std::time::Duration;

use futures::{SinkExt, TryStreamExt};
use millrun::{BoxError, Records, Window};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let (hits, incoming) = futures::channel::mpsc::channel::<(&str, i64)>(1024);
    let mut counts = Records::from_stream(incoming)
        .window(Window::tumbling(Duration::from_secs(1)))
        .combine(|a, b| a + b)
        .reduce(|page, hits, out| {
            let second = out.window().map_or(0, |window| window.start / 1_000_000);
            out.emit((second, page), hits.sum::<i64>());
        })
        .stream()?;

    for (page, pause) in [("/", 10), ("/about", 100)] {
        let mut hits = hits.clone();
        tokio::spawn(async move {
            for _ in 0..3000 / pause {
                // A full channel makes the handler wait, so a slow job can't pile up memory.
                hits.send((page, 1)).await?;
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            Ok::<(), BoxError>(())
        });
    }
    // The job ends with its input, once the last sender is gone.
    drop(hits);

    while let Some(((second, page), hits)) = counts.try_next().await? {
        println!("{second}\t{page}\t{hits}");
    }
    Ok(())
}
