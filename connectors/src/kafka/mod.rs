//! What Kafka's source and sink share: addresses, settings, and clients.
//!
//! Addresses and settings exist in every build, so that one without the feature `kafka` can say what it lacks.

#[cfg(feature = "kafka")]
mod client;
mod settings;

use std::path::Path;

#[cfg(feature = "kafka")]
pub(crate) use client::{Cluster, Observer, warn};
use millrun_engine::{Error, Result};
pub use settings::KafkaSettings;

const SCHEME: &str = "kafka://";
const MAX_TOPIC_BYTES: usize = 249;

/// Whether `path` is meant as a `kafka://` address.
pub(crate) fn is_kafka(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(SCHEME.as_bytes())
}

/// A topic, and the brokers that lead to its cluster.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub brokers: String,
    pub topic: String,
}

impl Address {
    /// Reads `kafka://BROKERS/TOPIC`. The error does not quote it, since a wrong one may hold a password.
    pub fn parse(path: &Path) -> Result<Address> {
        let is_of = |text: &str, marks: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let is_broker = |broker: &str| match broker.rsplit_once(':').filter(|_| !broker.ends_with(']')) {
            Some((host, port)) => is_of(host, "._-[]:") && port.parse::<u16>().is_ok(),
            None => is_of(broker, "._-[]:"),
        };
        let parts = path.to_str().and_then(|text| text.strip_prefix(SCHEME)?.split_once('/'));
        let Some((brokers, topic)) = parts.filter(|(brokers, topic)| {
            brokers.split(',').all(is_broker) && is_of(topic, "._-") && topic.len() <= MAX_TOPIC_BYTES
        }) else {
            return Err(Error::Usage(
                "a Kafka address is kafka://HOST:PORT,.../TOPIC, with a topic of letters, digits, '.', '_' and '-'; \
                 logins and other settings go in --kafka-config FILE"
                    .into(),
            ));
        };
        let address = Address { brokers: brokers.into(), topic: topic.into() };
        if cfg!(feature = "kafka") {
            return Ok(address);
        }
        Err(Error::Usage(format!(
            "{address}: this build has no Kafka support; get it with `cargo install --path . --features kafka` in \
             millrun's source folder, or, for the library, with the feature `kafka`"
        )))
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{SCHEME}{}/{}", self.brokers, self.topic)
    }
}
