//! Loopback servers and clients, and the command as a child that is talked to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use crate::common::Scratch;

/// No test waits for this long unless it is failing.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A server, and the input that names it.
pub fn server() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    (listener, address)
}

/// The address of a server that sends these `packets` to its first client, and closes.
pub fn serve(packets: Vec<Vec<u8>>) -> String {
    let (listener, address) = server();
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept()?;
        client.set_nodelay(true)?;
        packets.iter().try_for_each(|packet| client.write_all(packet))
    });
    address
}

/// A host and port that nothing listens on.
pub fn free_address() -> String {
    server().0.local_addr().unwrap().to_string()
}

/// Waits until `attempt` gives something.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(started.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Connects as soon as a job listens.
pub fn connect(address: &str) -> TcpStream {
    let client = eventually(|| TcpStream::connect(address).ok());
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client
}

/// Ends a connection, and waits until the job has read all of it.
pub fn leave(mut client: TcpStream) {
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

/// A running command. Its output is read only as fast as it is asked for.
pub struct Live {
    child: Child,
    lines: Receiver<String>,
}

impl Live {
    pub fn start(scratch: &Scratch, arguments: &str) -> Live {
        let mut command = scratch.command(&format!("exec millrun {arguments} 2> messages"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), sync_channel(64));
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Live { child, lines }
    }

    pub fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).unwrap()
    }

    /// Sends SIGTERM, and then [waits](Live::finish).
    pub fn stop(self) -> Vec<String> {
        assert!(Scratch::new(&[]).ok(&format!("kill {}", self.child.id())).is_empty());
        self.finish()
    }

    /// The rest of the output of a command that must succeed.
    pub fn finish(mut self) -> Vec<String> {
        let rest = std::iter::from_fn(|| self.lines.recv_timeout(PATIENCE).ok()).collect();
        assert!(eventually(|| self.child.try_wait().unwrap()).success());
        rest
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
