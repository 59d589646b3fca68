//! The flags that pass settings to Kafka's clients.

use std::ffi::OsStr;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Args, Command};
use millrun::KafkaSettings;

#[derive(Args)]
#[command(next_help_heading = "Kafka")]
pub struct KafkaOptions {
    /// A file of librdkafka's settings, such as those of TLS and SASL, with a key=value on each line
    #[arg(long, value_name = "FILE", value_parser = settings_file())]
    kafka_config: Option<KafkaSettings>,
    /// One more setting. Others on this machine can see it, so keep secrets in the file
    #[arg(long, value_name = "KEY=VALUE", value_parser = Setting)]
    kafka: Vec<KafkaSettings>,
}

impl KafkaOptions {
    pub fn settings(&self) -> KafkaSettings {
        self.kafka.iter().fold(self.kafka_config.clone().unwrap_or_default(), KafkaSettings::and)
    }
}

pub fn settings_file() -> impl TypedValueParser<Value = KafkaSettings> {
    PathBufValueParser::new().try_map(KafkaSettings::read)
}

/// With a plain function, clap would quote a wrong value, which may be a secret.
#[derive(Clone)]
struct Setting;

impl TypedValueParser for Setting {
    type Value = KafkaSettings;

    fn parse_ref(&self, command: &Command, _: Option<&Arg>, text: &OsStr) -> Result<KafkaSettings, clap::Error> {
        let settings = KafkaSettings::default().pair(&text.to_string_lossy());
        settings.map_err(|cause| command.clone().error(ErrorKind::ValueValidation, format!("--kafka: {cause}")))
    }
}
