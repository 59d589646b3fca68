//! Makes librdkafka's clients, and asks a cluster about a topic.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrun_engine::{Context, Error, Result, printable};
use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use super::{Address, KafkaSettings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The first attempt is short, so that a refusal is told at once.
const FIRST_TIMEOUT: Duration = Duration::from_millis(200);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// A setting is a secret if its key has one of these.
const SECRET: [&str; 6] = ["password", "passphrase", "secret", ".pem", "oauthbearer.config", "jaas"];

/// Names that librdkafka takes for one setting. With both given, chance would pick the winner.
const ALIASES: [(&str, &str); 2] =
    [("fetch.message.max.bytes", "max.partition.fetch.bytes"), ("compression.codec", "compression.type")];

/// Hears what a client has to say, and words its errors. librdkafka's own log is dropped.
#[derive(Clone)]
pub(crate) struct Observer(Arc<Heard>);

struct Heard {
    address: Address,
    settings: KafkaSettings,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest error.
    reason: Option<(Code, String)>,
    are_all_down: bool,
    /// Why the first message that was given up on was.
    undelivered: Option<KafkaError>,
}

impl Observer {
    pub fn new(address: &Address, settings: &KafkaSettings) -> Observer {
        Observer(Arc::new(Heard { address: address.clone(), settings: settings.clone(), state: Mutex::default() }))
    }

    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// A client with the user's settings, over `defaults` and under `fixed`.
    pub fn client<T>(&self, defaults: &[(&str, &str)], fixed: &[(&str, &str)]) -> Result<T>
    where
        T: FromClientConfigAndContext<Observer>,
    {
        let (mut config, users) = (ClientConfig::new(), &self.0.settings.0);
        let is_aliased = |key: &str| ALIASES.iter().any(|&(name, alias)| name == key && users.contains_key(alias));
        let usual = [("client.id", "millrun"), ("socket.keepalive.enable", "true")];
        let defaults = usual.iter().chain(defaults).copied().filter(|(key, _)| !is_aliased(key));
        let users = users.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        for (key, value) in defaults.chain(users).chain(fixed.iter().copied()) {
            config.set(key, value);
        }
        config.remove("metadata.broker.list").set("bootstrap.servers", &self.address().brokers);
        config.set_log_level(RDKafkaLogLevel::Emerg).create_with_context(self.clone()).map_err(|error| {
            // The error's own text would quote the value.
            let cause = match error {
                KafkaError::ClientConfig(_, cause, ..) | KafkaError::ClientCreation(cause) => cause,
                _ => "one holds a NUL character".into(),
            };
            Error::Usage(format!("{}: the Kafka settings are refused: {}", self.address(), self.redact(cause)))
        })
    }

    /// The error for `cause`, which may be librdkafka's words.
    pub fn failure(&self, cause: impl ToString) -> Error {
        Error::Io { place: self.address().to_string(), cause: io::Error::other(self.redact(cause.to_string())) }
    }

    /// The latest error in the client's words, or else `error`.
    pub fn explain(&self, error: &KafkaError) -> String {
        let reason = self.0.state.lock().reason.take().map(|(_, reason)| reason);
        reason.or(error.rdkafka_error_code().map(|code| code.to_string())).unwrap_or_else(|| error.to_string())
    }

    /// Why a message could not be delivered, if one could not.
    pub fn undelivered(&self) -> Option<KafkaError> {
        self.0.state.lock().undelivered.clone()
    }

    fn redact(&self, text: String) -> String {
        let settings = self.0.settings.0.iter();
        let secrets = settings.filter(|(key, value)| !value.is_empty() && SECRET.iter().any(|word| key.contains(word)));
        secrets.fold(text, |text, (_, secret)| text.replace(secret, "[secret]"))
    }

    /// Whether waiting will not help. If the user is `patient`, brokers that are down may come up.
    fn is_refused(&self, patient: bool) -> bool {
        let state = self.0.state.lock();
        matches!(state.reason, Some((Code::Authentication | Code::SSL, _))) || state.are_all_down && !patient
    }
}

impl ClientContext for Observer {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        let mut state = self.0.state.lock();
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown) => state.are_all_down = true,
            Some(Code::PartitionEOF) | None => {}
            Some(code) => state.reason = Some((code, self.redact(reason.into()))),
        }
    }
}

impl ConsumerContext for Observer {}

impl ProducerContext for Observer {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = outcome {
            self.0.state.lock().undelivered.get_or_insert_with(|| error.clone());
        }
    }
}

/// Tells the user of an outage that the job waits out.
pub(crate) fn warn(address: &Address, reason: &str) {
    // With standard error closed, there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{address}: waiting for the brokers: {}", printable(reason));
}

/// A client for questions. It has connections of its own, so that none waits behind a fetch.
pub(crate) struct Cluster(BaseConsumer<Observer>);

impl Cluster {
    pub fn new(address: &Address, settings: &KafkaSettings) -> Result<Cluster> {
        let mut settings = settings.clone();
        settings.0.remove("group.id");
        let defaults = [("reconnect.backoff.max.ms", "1000")];
        Observer::new(address, &settings).client(&defaults, &[("allow.auto.create.topics", "false")]).map(Cluster)
    }

    pub fn observer(&self) -> &Observer {
        self.0.context()
    }

    /// Asks `question` until it is answered. That may take a few seconds or, if `patient`, until the job is stopped.
    pub fn insist<T>(
        &self,
        patient: bool,
        context: &Context,
        question: impl Fn(Duration) -> KafkaResult<T>,
    ) -> Result<T> {
        let (start, observer, mut timeout) = (Instant::now(), self.observer(), FIRST_TIMEOUT);
        loop {
            let error = match self.ask(|_| question(timeout)) {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if context.is_stopping() || context.check_cancelled().is_err() {
                return Err(Error::Cancelled);
            }
            match error.rdkafka_error_code() {
                Some(Code::UnknownTopicOrPartition) => return Err(observer.failure("there is no such topic")),
                Some(code @ Code::TopicAuthorizationFailed) => return Err(observer.failure(code)),
                _ if observer.is_refused(patient) || !patient && start.elapsed() > CONNECT_TIMEOUT => {
                    return Err(observer.failure(observer.explain(&error)));
                }
                _ if timeout < REQUEST_TIMEOUT && 2 * timeout >= REQUEST_TIMEOUT => {
                    warn(observer.address(), &observer.explain(&error));
                }
                _ => std::thread::sleep(FIRST_TIMEOUT / 2),
            }
            timeout = REQUEST_TIMEOUT.min(2 * timeout);
        }
    }

    /// Asks `question` once.
    pub fn ask<T>(&self, question: impl FnOnce(Duration) -> KafkaResult<T>) -> KafkaResult<T> {
        let answer = question(REQUEST_TIMEOUT);
        // This brings the observer up to date.
        while self.0.poll(Duration::ZERO).is_some() {}
        answer
    }

    /// The number of the topic's partitions, or the error that the brokers have for the topic.
    pub fn partitions(&self, timeout: Duration) -> KafkaResult<KafkaResult<usize>> {
        let metadata = self.0.fetch_metadata(Some(&self.observer().address().topic), timeout)?;
        let count = match metadata.topics().first().map(|topic| (topic.error(), topic.partitions().len())) {
            Some((Some(error), _)) => Err(error.into()),
            Some((None, 0)) | None => Err(Code::LeaderNotAvailable),
            Some((None, count)) => Ok(count),
        };
        Ok(count.map_err(KafkaError::MetadataFetch))
    }

    /// The offset of the beginning or the end of each partition.
    pub fn offsets(&self, edge: Offset, timeout: Duration) -> KafkaResult<Vec<i64>> {
        let count = self.partitions(timeout)??;
        match self.offsets_of(0..count, edge, timeout) {
            // The mock cluster of older librdkafkas, as in `kcat`, garbles an answer about several partitions.
            Err(error) if count > 1 && error.rdkafka_error_code() != Some(Code::OperationTimedOut) => {
                let each = (0..count).map(|partition| self.offsets_of(partition..partition + 1, edge, timeout));
                each.collect::<KafkaResult<Vec<_>>>().map(|offsets| offsets.concat())
            }
            answer => answer,
        }
    }

    fn offsets_of(&self, partitions: Range<usize>, edge: Offset, timeout: Duration) -> KafkaResult<Vec<i64>> {
        let mut list = TopicPartitionList::new();
        for partition in partitions {
            list.add_partition_offset(&self.observer().address().topic, partition as i32, edge)?;
        }
        let list = self.0.offsets_for_times(list, timeout)?;
        let offsets = list.elements().into_iter().map(|element| match (element.error(), element.offset()) {
            (Ok(()), Offset::Offset(offset)) => Ok(offset),
            (outcome, _) => outcome.and(Err(KafkaError::MetadataFetch(Code::OffsetNotAvailable))),
        });
        offsets.collect()
    }

    /// The name that the cluster has given itself, once it has answered.
    pub fn id(&self) -> String {
        self.0.client().fetch_cluster_id(REQUEST_TIMEOUT).unwrap_or_default()
    }
}
