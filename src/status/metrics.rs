//! A report in Prometheus's text format.

use millrun_engine::{ActorReading, counter, printable};
use prometheus_client::collector::Collector;
pub(super) use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::report::Report;

type Labels = Vec<(&'static str, String)>;
type OfActor = (&'static str, &'static str, fn(&ActorReading) -> f64);

const ACTOR_COUNTERS: [OfActor; 6] = [
    ("actor_rows_in", "Rows that an actor has taken", |actor| actor.taken.rows as f64),
    ("actor_rows_out", "Rows that an actor has sent", |actor| actor.sent.rows as f64),
    ("actor_bytes_in", "Undecoded or encoded bytes that an actor has taken", |actor| actor.taken.bytes as f64),
    ("actor_bytes_out", "Undecoded or encoded bytes that an actor has sent", |actor| actor.sent.bytes as f64),
    ("actor_busy_seconds", "Time that an actor has worked", |actor| actor.busy.as_secs_f64()),
    ("actor_blocked_seconds", "Time that an actor has waited for the next one", |actor| actor.blocked.as_secs_f64()),
];

const ACTOR_GAUGES: [OfActor; 3] = [
    ("mailbox_batches", "Batches in an actor's mailbox", |actor| actor.mailbox.batches as f64),
    ("mailbox_bytes", "Size of the batches that came from other threads", |actor| actor.mailbox.bytes as f64),
    ("mailbox_fill_ratio", "How full the fullest link to an actor is", |actor| actor.mailbox.fill),
];

pub(super) fn render(report: Report) -> String {
    let mut families = Families::default();
    families.add_counters(&report);
    families.add_job(&report);
    families.add_actors(&report);
    let (mut registry, mut text) = (Registry::with_prefix("millrun"), String::new());
    registry.register_collector(Box::new(families));
    // Writing to a string can't fail.
    let _ = prometheus_text::encode(&mut text, &registry);
    text
}

#[derive(Debug, Default)]
struct Families(Vec<Family>);

#[derive(Debug)]
struct Family {
    kind: MetricType,
    name: String,
    help: String,
    samples: Vec<(Labels, f64)>,
}

impl Families {
    fn add(&mut self, kind: MetricType, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        self.0.push(Family { kind, name: name.into(), help: help.into(), samples: samples.into_iter().collect() });
    }

    fn gauge(&mut self, name: &str, help: &str, value: Option<f64>) {
        self.add(MetricType::Gauge, name, help, value.map(|value| (Labels::new(), value)));
    }

    fn add_counters(&mut self, report: &Report) {
        let mut others = Vec::new();
        for (name, count) in report.context.counters().stats().iter() {
            if counter::ALL.contains(&name) {
                let help = format!("The counter '{name}'");
                self.add(MetricType::Counter, &name.replace(' ', "_"), &help, [(Labels::new(), count as f64)]);
            } else {
                // A user's counter may be called anything, which a label can hold and a metric's name can't.
                others.push((vec![("name", printable(name).into())], count as f64));
            }
        }
        self.add(MetricType::Counter, "events", "The other counters, a user's own among them", others);
    }

    fn add_job(&mut self, report: &Report) {
        let (context, seconds) = (&report.context, |micros: i64| micros as f64 / 1e6);
        let expected = Some(context.expected_bytes().get() as f64).filter(|&bytes| bytes > 0.0);
        self.gauge("uptime_seconds", "Time since the job started", Some(report.uptime.as_secs_f64()));
        self.gauge("expected_input_bytes", "Size of the input, where it is known", expected);
        self.gauge("memory_limit_bytes", "The limit beyond which the job spills", Some(context.memory() as f64));
        self.gauge("resident_memory_bytes", "Memory of the process", report.resident_bytes.map(|size| size as f64));

        if let Some((last, time)) = report.checkpoint() {
            self.gauge("checkpoint_number", "The number of the last checkpoint", Some(last.number as f64));
            self.gauge("checkpoint_time_seconds", "When it was committed, since 1970", Some(time.as_secs_f64()));
            self.gauge("checkpoint_duration_seconds", "How long it took", Some(last.took.as_secs_f64()));
            self.gauge("checkpoint_bytes", "The size of its state", Some(last.bytes as f64));
        }

        let watermarks = context.gauges().watermarks();
        self.gauge("watermark_seconds", "The job's watermark, since 1970", watermarks.job.map(seconds));
        let inputs = watermarks.inputs.iter().filter_map(|input| {
            let labels = vec![("input", input.index.to_string()), ("name", printable(&input.name).into())];
            Some((labels, seconds(input.time?)))
        });
        self.add(MetricType::Gauge, "input_watermark_seconds", "An input's watermark, since 1970", inputs);
    }

    fn add_actors(&mut self, report: &Report) {
        let mut actors = Vec::new();
        for (index, (stage, _)) in report.stages.iter().enumerate() {
            for (lane, actor) in stage.actors.iter().enumerate() {
                let labels =
                    [("stage", (index + 1).to_string()), ("role", stage.role.into()), ("lane", lane.to_string())];
                actors.push((Labels::from(labels), actor, report.bottleneck == Some((index, lane))));
            }
        }
        for (kind, families) in [(MetricType::Counter, &ACTOR_COUNTERS[..]), (MetricType::Gauge, &ACTOR_GAUGES)] {
            for (name, help, value) in families {
                self.add(kind, name, help, actors.iter().map(|(labels, actor, _)| (labels.clone(), value(actor))));
            }
        }
        let flags = actors.into_iter().map(|(labels, _, is_bottleneck)| (labels, f64::from(is_bottleneck)));
        self.add(MetricType::Gauge, "actor_bottleneck", "1 for the actor that holds the job back", flags);
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        for Family { kind, name, help, samples } in self.0.iter().filter(|family| !family.samples.is_empty()) {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let sample = family.encode_family(labels)?;
                match kind {
                    MetricType::Counter => ConstCounter::new(*value).encode(sample)?,
                    _ => ConstGauge::new(*value).encode(sample)?,
                }
            }
        }
        Ok(())
    }
}
