//! The bytes of one socket or pipe, read without blocking.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use millrun_engine::{Counter, Error, IoContext, Result};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{self, error::TryRecvError};

use crate::input::{Block, Entry};

/// After this long without a packet, the system starts to ask whether the peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// What a read gave.
pub(super) enum Got {
    Bytes(Block),
    Nothing,
    /// The peer has said all that it had to say.
    End,
    /// The connection broke.
    Reset(io::Error),
}

/// The buffer that all the sockets of a stream read into, so that an idle one holds none.
pub(super) struct Spare {
    block: Mutex<Option<Block>>,
    size: usize,
    counter: Counter,
}

impl Spare {
    /// Reads are of at most `size` bytes, which `counter` counts.
    pub fn new(size: usize, counter: Counter) -> Spare {
        Spare { block: Mutex::default(), size, counter }
    }

    fn read(&self, socket: &TcpStream) -> io::Result<Block> {
        let mut spare = self.block.lock();
        let block = spare.get_or_insert_with(|| Block::empty(self.size));
        let count = block.refill(|buffer| socket.try_read_buf(buffer))?;
        // A few rows are copied, so that they don't pin a large buffer. More go on in the buffer that they came in.
        Ok(if count < self.size / 4 {
            Block::copy_of(block.bytes())
        } else {
            std::mem::replace(block, Block::empty(self.size))
        })
    }

    /// As [`Spare::read`], but it asks the system, even if Tokio has not yet heard that there is something to read.
    fn read_directly(&self, socket: &TcpStream) -> io::Result<Block> {
        let mut buffer = vec![0; self.size];
        let count = (&*SockRef::from(socket)).read(&mut buffer)?;
        Ok(Block::copy_of(&buffer[..count]))
    }
}

/// An open input.
pub(super) enum Link {
    Socket(TcpStream),
    /// Standard input can't be made non-blocking without harm to whoever shares it, so a thread reads each pipe.
    Pipe {
        blocks: mpsc::Receiver<Result<Block>>,
        next: Option<Result<Block>>,
    },
}

impl Link {
    pub fn socket(socket: TcpStream) -> Link {
        // Without it, the connection works all the same.
        let _ = SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE));
        Link::Socket(socket)
    }

    /// Nobody waits for the pipe's thread: it ends at the first read after this is gone.
    pub fn pipe(entry: Arc<Entry>, spare: &Spare) -> Result<Link> {
        let (sender, blocks) = mpsc::channel(1);
        let (mut buffer, counter) = (vec![0; spare.size], spare.counter.clone());
        let read = move || {
            let copy = || {
                let mut reader = entry.bytes(counter, false)?;
                loop {
                    let count = reader.read(&mut buffer).map_err(|cause| entry.read_error(cause))?;
                    if sender.blocking_send(Ok(Block::copy_of(&buffer[..count]))).is_err() || count == 0 {
                        return Ok(());
                    }
                }
            };
            if let Err(error) = copy() {
                let _ = sender.blocking_send(Err(error));
            }
        };
        std::thread::Builder::new().name("millrun-reader".into()).spawn(read).at("starting a thread")?;
        Ok(Link::Pipe { blocks, next: None })
    }

    /// Waits until a read is likely to give something.
    pub async fn ready(&mut self) {
        match self {
            // The read meets any error again.
            Link::Socket(socket) => drop(socket.readable().await),
            Link::Pipe { blocks, next: next @ None } => *next = blocks.recv().await,
            Link::Pipe { .. } => {}
        }
    }

    /// What has arrived. Unless the caller has waited for [`Link::ready`], it must ask `directly`.
    pub fn read(&mut self, spare: &Spare, directly: bool) -> Result<Got> {
        let block = match self {
            Link::Socket(socket) => match if directly { spare.read_directly(socket) } else { spare.read(socket) } {
                Ok(block) => {
                    spare.counter.add(block.bytes().len());
                    block
                }
                Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Ok(Got::Nothing);
                }
                Err(cause) => return Ok(Got::Reset(cause)),
            },
            Link::Pipe { blocks, next } => match next.take().map_or_else(|| blocks.try_recv(), Ok) {
                Ok(block) => block?,
                Err(TryRecvError::Empty) => return Ok(Got::Nothing),
                Err(TryRecvError::Disconnected) => {
                    return Err(Error::Panic { actor: "source".into(), message: "a pipe's thread ended early".into() });
                }
            },
        };
        Ok(if block.bytes().is_empty() { Got::End } else { Got::Bytes(block) })
    }
}
