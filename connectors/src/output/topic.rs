//! What an [`Output`] says and checks if it is a Kafka topic.

use millrun_engine::{Error, Result};

use super::Output;
use crate::kafka::{Address, KafkaSettings};

impl Output {
    /// Passes settings, such as those of TLS and SASL, to the client that writes to a `kafka://` address.
    pub fn kafka_settings(mut self, settings: KafkaSettings) -> Output {
        self.kafka = settings;
        self
    }

    /// Makes this many leading columns the key of each Kafka message, unless a number is chosen already. A stream's
    /// aggregates are keyed by their window and keys.
    pub fn key_columns(mut self, count: usize) -> Output {
        self.key_columns.get_or_insert(count);
        self
    }

    pub(super) fn checked_topic(&self) -> Result<Address> {
        let address = Address::parse(&self.path)?;
        let problem = match self.named_format() {
            Some(format) if format.is_columnar() => "a message can be jsonl, csv, tsv or text",
            _ if self.codec.is_some() => "Kafka packs messages itself, by its setting compression.codec",
            _ if !self.partition_by.is_empty() => "--partition-by writes folders; give -o a folder",
            _ => return Ok(address),
        };
        Err(Error::Usage(format!("{address}: {problem}")))
    }
}
