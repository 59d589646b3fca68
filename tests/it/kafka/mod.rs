//! Kafka, over the wire: librdkafka's mock cluster on loopback, with `kcat` as the other party.

mod mock;
mod resume;
mod settings;
mod sink;
mod source;

use self::mock::Mock;
use crate::common::Scratch;
use crate::sockets::{Live, eventually};

/// Two brokers, and a folder. Broker 1 leads partition 0 of each topic, and broker 2 leads partition 1.
struct Kafka {
    mock: Mock,
    scratch: Scratch,
}

impl Kafka {
    fn new(topics: &[&str]) -> Kafka {
        let mock = Mock::start();
        topics.iter().for_each(|topic| mock.order(&format!("topic {topic} 1 2")));
        Kafka { mock, scratch: Scratch::new(&[]) }
    }

    /// `text`, with the brokers in place of each `@`.
    fn at(&self, text: &str) -> String {
        text.replace('@', &self.mock.brokers)
    }

    /// Sends messages that are parted by `|`. `flags` name the topic and the partition.
    fn produce(&self, flags: &str, messages: impl AsRef<[u8]>) {
        self.scratch.write("to-send", messages);
        self.scratch.ok(&self.at(&format!("kcat -F /dev/null -P -b @ -D '|' {flags} <to-send")));
    }

    /// All the messages of a topic, each as its key, a space and its value.
    fn consume(&self, topic: &str) -> Vec<String> {
        let kcat = format!("kcat -F /dev/null -C -b @ -t {topic} -X fetch.wait.max.ms=10 -eq -f '%k %s|'");
        self.scratch.ok(&self.at(&kcat)).split_terminator('|').map(String::from).collect()
    }

    fn start(&self, arguments: &str) -> Live {
        Live::start(&self.scratch, &self.at(arguments))
    }

    /// Waits until the running command has said `words`, and gives all that it said.
    #[track_caller]
    fn said(&self, words: &str) -> String {
        eventually(|| std::fs::read_to_string(self.scratch.path("messages")).ok().filter(|said| said.contains(words)))
    }

    /// The address of the running command's `--status`.
    fn status(&self) -> String {
        self.said("/\n").split('/').nth(2).unwrap().into()
    }
}
