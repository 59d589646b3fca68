//! A report as the JSON that the page draws. Times are milliseconds since 1970.

use millrun_engine::{Activity, ActorReading, InputWatermark, Route, StageReading, printable};
use serde_json::{Map, Value, json};

use super::report::{Rates, Report};

/// A list of thousands of files is cut to this many characters.
const MAX_DETAIL_CHARS: usize = 500;

pub(super) fn render(report: Report) -> String {
    let context = &report.context;
    let stats = context.counters().stats();
    let counters: Map<_, _> = stats.iter().map(|(name, count)| (printable(name).into(), count.into())).collect();
    let watermarks = context.gauges().watermarks();
    let checkpoint = report.checkpoint().map(|(last, time)| {
        json!({ "number": last.number, "time": time.as_millis(), "bytes": last.bytes, "took": last.took.as_secs_f64() })
    });
    json!({
        "now": millis(context.clock().now()),
        "uptime": report.uptime.as_secs_f64(),
        "stopping": context.is_stopping(),
        "memory": { "limit": context.memory(), "resident": report.resident_bytes },
        "expected_bytes": context.expected_bytes().get(),
        "counters": counters,
        "stages": Vec::from_iter(report.stages.iter().map(stage)),
        "bottleneck": report.bottleneck.map(|(stage, lane)| json!({ "stage": stage + 1, "lane": lane })),
        "takes_checkpoints": context.checkpoints().is_some(),
        "checkpoint": checkpoint,
        "watermark": watermarks.job.map(millis),
        "open_inputs": watermarks.open,
        "inputs": Vec::from_iter(watermarks.inputs.iter().map(input)),
    })
    .to_string()
}

fn millis(micros: i64) -> i64 {
    micros.div_euclid(1000)
}

fn stage((stage, rates): &(StageReading, Vec<Rates>)) -> Value {
    let output = |(next, route): (usize, Route)| json!({ "stage": next + 1, "route": route.to_string(), "by_lane": route == Route::Lane });
    json!({
        "role": stage.role,
        "detail": printable(&String::from_iter(stage.detail.chars().take(MAX_DETAIL_CHARS))),
        "output": stage.output.map(output),
        "actors": Vec::from_iter(stage.actors.iter().zip(rates).map(actor)),
    })
}

fn actor((actor, rates): (&ActorReading, &Rates)) -> Value {
    json!({
        "done": actor.activity == Activity::Done,
        "rows_in": actor.taken.rows,
        "rows_out": actor.sent.rows,
        "bytes_in": actor.taken.bytes,
        "bytes_out": actor.sent.bytes,
        "per_second": {
            "rows_in": rates.rows_in,
            "rows_out": rates.rows_out,
            "bytes_in": rates.bytes_in,
            "bytes_out": rates.bytes_out,
        },
        "busy": rates.busy,
        "blocked": rates.blocked,
        "mailbox": { "batches": actor.mailbox.batches, "bytes": actor.mailbox.bytes, "fill": actor.mailbox.fill },
    })
}

fn input(input: &InputWatermark) -> Value {
    json!({ "name": printable(&input.name), "watermark": input.time.map(millis), "silent": input.is_silent })
}
