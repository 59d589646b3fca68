use std::io::Read;

use super::Kafka;
use crate::sockets::server;

const SECRET: &str = "hunter2";

#[test]
fn tls_is_spoken_when_the_settings_ask_for_it() {
    let (kafka, (listener, _)) = (Kafka::new(&[]), server());
    kafka.scratch.write("tls", "# A comment\n\n security.protocol = ssl\n");
    let _job = kafka.start(&format!("map kafka://{}/in --kafka-config tls", listener.local_addr().unwrap()));
    let mut hello = [0; 2];
    listener.accept().unwrap().0.read_exact(&mut hello).unwrap();
    assert_eq!(hello, [0x16, 3]);
}

#[test]
fn no_error_quotes_a_secret() {
    let kafka = Kafka::new(&["in"]);
    let login = format!(
        "security.protocol=sasl_plaintext\nsasl.mechanism=SCRAM-SHA-256\nsasl.username=u\nsasl.password={SECRET}"
    );
    for (settings, arguments, status, words) in [
        // The mock cluster knows no SASL.
        (login.clone(), "kafka://@/in".into(), 1, "SASL"),
        (format!("sasl.pasword={SECRET}"), "kafka://@/in".into(), 2, "sasl.pasword"),
        (format!("sasl.password={SECRET}\nsecurity.protocol={SECRET}"), "kafka://@/in".into(), 2, "[secret]"),
        (format!("\nsasl.password {SECRET}="), "kafka://@/in".into(), 2, "line 2"),
        (String::new(), format!("kafka://@/in --kafka sasl.password:{SECRET}"), 2, "key=value"),
        (String::new(), format!("kafka://@/in?sasl.password={SECRET} a.txt"), 2, "--kafka-config"),
        (String::new(), format!("- -o kafka://u:{SECRET}%@/in"), 2, "--kafka-config"),
    ] {
        kafka.scratch.write("settings", settings);
        let command = kafka.at(&format!("millrun map --kafka-config settings {arguments}")).replace('%', "@");
        let ran = kafka.scratch.run(&command);
        assert!(
            ran.status == Some(status) && ran.stderr.contains(words) && !ran.stderr.contains(SECRET),
            "{command}: {ran:?}"
        );
    }

    // The login of one cluster does not go to another.
    kafka.scratch.write("settings", login);
    kafka.scratch.ok(&kafka.at(
        "echo a | millrun map - --format text -o kafka://@/in --kafka-config settings --output-kafka-config /dev/null",
    ));
    assert_eq!(kafka.consume("in"), [r#" {"line":"a"}"#]);
}
