//! The mock cluster, in a process of its own.
//!
//! Its sockets stay open across `exec`. In the tests' process, every command would inherit them, and so keep alive the
//! connections and the port of a broker that is meant to be down.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write, stdin};
use std::process::{Child, ChildStdout, Command, Stdio};

use millrun::rdkafka::mocking::MockCluster;
use millrun::rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

const SERVE: &str = "MILLRUN_MOCK_KAFKA";
const READY: &str = "ready at ";

/// Two brokers, 1 and 2.
pub struct Mock {
    child: Child,
    answers: RefCell<Lines<BufReader<ChildStdout>>>,
    pub brokers: String,
}

impl Mock {
    pub fn start() -> Mock {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "kafka::mock::serve", "--ignored", "--nocapture"]).env(SERVE, "1");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines().into();
        let mut mock = Mock { child, answers, brokers: String::new() };
        mock.brokers = mock.ready();
        mock
    }

    /// Has one of the orders of [`serve`] carried out.
    pub fn order(&self, order: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{order}").unwrap();
        self.ready();
    }

    /// Answers the next `count` requests of one `kind`, `fetch` or `produce`, with `error`.
    pub fn fail(&self, kind: &str, count: usize, error: RDKafkaRespErr) {
        self.order(&format!("fail {kind} {count} {}", error as i32));
    }

    fn ready(&self) -> String {
        self.answers.borrow_mut().find_map(|line| Some(line.ok()?.split_once(READY)?.1.to_string())).unwrap()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "it is the cluster that the other tests start"]
fn serve() {
    if std::env::var_os(SERVE).is_none() {
        return;
    }
    let cluster = MockCluster::new(2).unwrap();
    let number = |text: &str| text.parse::<i32>().unwrap();
    let broker = |text: &str| if text == "all" { -1 } else { number(text) };
    println!("{READY}{}", cluster.bootstrap_servers());
    for order in stdin().lines().map(Result::unwrap) {
        match Vec::from_iter(order.split(' '))[..] {
            ["topic", name, ref leaders @ ..] => {
                cluster.create_topic(name, leaders.len() as i32, 1).unwrap();
                for (partition, leader) in (0..).zip(leaders) {
                    cluster.partition_leader(name, partition, Some(number(leader))).unwrap();
                }
            }
            ["missing", name] => {
                cluster.topic_error(name, RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART).unwrap();
            }
            ["down", which] => cluster.broker_down(broker(which)).unwrap(),
            ["up", which] => cluster.broker_up(broker(which)).unwrap(),
            ["fail", kind, count, error] => {
                let kind = if kind == "fetch" { RDKafkaApiKey::Fetch } else { RDKafkaApiKey::Produce };
                cluster.request_errors(kind, &vec![number(error).try_into().unwrap(); number(count) as usize]);
            }
            _ => panic!("unknown order: {order}"),
        }
        println!("{READY}");
    }
}
