//! The status server, on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use millrun::{Input, Packet, Pipeline, Result, Running, Settings, Sink, Status};
use serde_json::Value;

use crate::common::Scratch;

const HOSTILE: &str = "<img src=x onerror=document.title='owned'>\"\\\n\u{1b}";

/// All that the server says to `request`.
fn exchange(address: &str, request: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    // A server that refuses a request may close before it has all been sent.
    let _ = socket.write_all(request.as_bytes());
    let _ = socket.read_to_end(&mut answer);
    String::from_utf8(answer).unwrap()
}

pub fn get(address: &str, path: &str) -> String {
    let answer = exchange(address, &format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n"));
    answer.split_once("\r\n\r\n").unwrap().1.into()
}

/// The first report that meets `condition`.
#[track_caller]
pub fn report_when(address: &str, condition: impl Fn(&Value) -> bool) -> Value {
    let start = Instant::now();
    loop {
        let report = serde_json::from_str(&get(address, "/status.json")).unwrap_or_default();
        if condition(&report) {
            return report;
        }
        assert!(start.elapsed() < Duration::from_secs(20), "{report}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
fn metric(metrics: &str, series: &str) -> f64 {
    let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {metrics}")).parse().unwrap()
}

/// A command with `--status`, whose standard input stays open.
pub struct Shown {
    child: Child,
    pub address: String,
}

impl Shown {
    pub fn start(scratch: &Scratch, command: &str, input: &str) -> Shown {
        let mut command = scratch.command(&format!("exec {command} --status 127.0.0.1:0 >stdout"));
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
        let mut line = String::new();
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.split_once("http://").expect(&line).1.trim_end().trim_end_matches('/').into();
        Shown { child, address }
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Takes nothing until its sender is dropped.
struct Stuck(Receiver<()>);

impl Sink for Stuck {
    fn write(&mut self, _: Packet) -> Result<()> {
        let _ = self.0.recv();
        Ok(())
    }
}

/// A batch job with a hostile file name and counter, held up by its sink.
fn stuck_job(scratch: &Scratch, status: &Status) -> (Running, Sender<()>) {
    scratch.write(HOSTILE, "a line of text\n".repeat(20_000));
    let (release, released) = channel();
    let settings = Settings { threads: Some(2), batch_bytes: Some(100), ..Settings::default() };
    let job = Pipeline::read(Input::text(scratch.path(HOSTILE))).sink(Stuck(released)).settings(settings);
    let running = job.start().unwrap();
    running.context().counter(HOSTILE).add(7);
    status.show(running.context());
    report_when(&status.address().to_string(), |report| {
        report["bottleneck"]["stage"] == 3 && report["stages"][2]["actors"][0]["mailbox"]["fill"] == 1.0
    });
    (running, release)
}

#[test]
fn a_slow_sink_is_the_bottleneck_and_every_row_is_counted() {
    let (scratch, status) = (Scratch::new(&[]), Status::bind("127.0.0.1:0").unwrap());
    let address = status.address().to_string();
    let (running, release) = stuck_job(&scratch, &status);
    let sink = r#"{stage="3",role="sink",lane="0"}"#;
    let metrics = get(&address, "/metrics");
    assert_eq!(metric(&metrics, &format!("millrun_actor_bottleneck{sink}")), 1.0);
    assert!(metric(&metrics, &format!("millrun_actor_busy_seconds_total{sink}")) > 0.0);
    let escaped = r#"millrun_events_total{name="<img src=x onerror=document.title='owned'>\"\\\\n\\u{1b}"}"#;
    assert_eq!(metric(&metrics, escaped), 7.0);
    report_when(&address, |report| report["stages"][0]["actors"][0]["blocked"].as_f64() > Some(0.0));

    drop(release);
    running.wait().unwrap();
    let metrics = get(&address, "/metrics");
    assert_eq!(metric(&metrics, "millrun_input_rows_total"), 20_000.0);
    assert_eq!(metric(&metrics, &format!("millrun_actor_rows_in_total{sink}")), 20_000.0);
    assert_eq!(metric(&metrics, &format!("millrun_mailbox_batches{sink}")), 0.0);
    let read = |lane| format!(r#"millrun_actor_bytes_out_total{{stage="1",role="source",lane="{lane}"}}"#);
    assert_eq!(metric(&metrics, &read(0)) + metric(&metrics, &read(1)), 300_000.0);
    drop(status);
    Status::bind(&address).unwrap();
}

#[test]
fn requests_are_bounded_and_read_only() {
    let status = Status::bind("127.0.0.1:0").unwrap();
    let address = status.address().to_string();
    let mut stalled = TcpStream::connect(&address).unwrap();
    stalled.write_all(b"GET / HT").unwrap();
    for (request, code) in [
        ("GET / HTTP/1.1\r\nHost: localhost:1".into(), 200),
        ("HEAD / HTTP/1.1\r\nHost: [::1]:1".into(), 200),
        ("GET /metrics HTTP/1.0".into(), 503),
        ("GET /../Cargo.toml HTTP/1.0".into(), 404),
        ("POST /metrics HTTP/1.1\r\nContent-Length: 99999999999".into(), 405),
        ("GET / HTTP/1.1\r\nHost: rebound.example".into(), 421),
        (format!("GET / HTTP/1.1\r\nCookie: {}", "x".repeat(17_000)), 431),
        ("\u{1}nonsense".into(), 400),
    ] {
        let answer = exchange(&address, &format!("{request}\r\n\r\n"));
        assert!(answer.get(9..12) == Some(&code.to_string()), "{request:.40}: {answer:.200}");
    }
    stalled.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    assert_eq!(stalled.read(&mut [0]).unwrap(), 0);
}

#[test]
fn the_command_serves_while_it_runs_and_refuses_a_bad_address_before_it_starts() {
    let scratch = Scratch::new(&[("a.txt", "a b\n")]);
    let mut shown = Shown::start(&scratch, "millrun wordcount -", &"to be or not to be\n".repeat(1000));
    let report = report_when(&shown.address, |report| report["stages"][0]["role"] == "source");
    assert!(report["stages"].as_array().unwrap().iter().any(|stage| stage["role"] == "reducer"));
    assert!(!cfg!(target_os = "linux") || report["memory"]["resident"].as_u64() > Some(1 << 20));

    scratch.refuses(&format!("millrun wordcount a.txt -o out --status {}", shown.address), 1, &["--status", "in use"]);
    scratch.refuses("millrun wordcount a.txt -o out --status 9100", 2, &["a host and a port"]);
    assert!(!scratch.path("out").exists());

    assert!(shown.child.wait().unwrap().success());
    assert_eq!(scratch.read("stdout"), "be\t2000\nnot\t1000\nor\t1000\nto\t2000\n");
}

#[test]
fn a_stream_shows_its_watermarks_and_the_rows_that_it_set_aside() {
    let scratch = Scratch::new(&[]);
    let command = "millrun aggregate - --agg 'count(*)' --time t --time-unit s --window 10s --grace 0s --idle never";
    let shown = Shown::start(&scratch, command, "t\n100\n200\n100\nsoon\n");
    let report = report_when(&shown.address, |report| {
        report["watermark"] == 199_000 && report["counters"]["late rows"] == 1 && report["counters"]["bad rows"] == 1
    });
    assert_eq!(report["inputs"][0]["watermark"], 199_000);
    let metrics = get(&shown.address, "/metrics");
    let input = format!("millrun_input_watermark_seconds{{input=\"0\",name={}}}", report["inputs"][0]["name"]);
    assert_eq!([metric(&metrics, "millrun_watermark_seconds"), metric(&metrics, &input)], [199.0; 2]);
    assert_eq!(metric(&metrics, "millrun_late_rows_total"), 1.0);
}

#[test]
#[ignore = "needs chromium on the path"]
fn a_browser_draws_the_graph_with_names_as_text() {
    let (scratch, status) = (Scratch::new(&[]), Status::bind("127.0.0.1:0").unwrap());
    let (_running, _release) = stuck_job(&scratch, &status);
    let page = scratch.ok(&format!(
        "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
         --disable-component-update --disable-sync --user-data-dir=profile $([ $EUID != 0 ] || echo --no-sandbox) \
         --virtual-time-budget=2500 --dump-dom http://{}/",
        status.address()
    ));
    let drawn = page.split_once("<script>").unwrap().0;
    assert_eq!(drawn.matches("<g class=\"actor").count(), 5, "{drawn}");
    assert_eq!(drawn.matches("<path class=\"link").count(), 4);
    assert!(drawn.contains("Bottleneck: 3. sink") && drawn.contains("actor hot"));
    assert_eq!(drawn.matches("&lt;img src=x onerror=document.title=").count(), 2);
    assert!(!drawn.contains("<img") && drawn.contains("<title>millrun</title>"));
}
