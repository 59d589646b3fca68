//! Sinks that write all parts, one after another, to one file or device.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use millrun_engine::{Error, Packet, Result, Sink, printable};

use super::frame::{Frame, Layout};
use super::staging::{Staging, rename_new};
use super::target::{FileTarget, Place};

/// How long to wait for a full pipe that another program has made non-blocking.
const FULL_PIPE_PAUSE: Duration = Duration::from_millis(1);

/// A file's contents from start to end. Nothing is written before the first row, so an early failure leaves no header.
struct Body {
    layout: Layout,
    frame: Option<Frame>,
}

impl Body {
    fn append(&mut self, piece: &Packet, to: &mut dyn Write) -> io::Result<()> {
        let frame = match &mut self.frame {
            Some(frame) => frame,
            none => none.insert(self.layout.begin(Some(piece), to)?),
        };
        frame.append(piece, to).map(drop)
    }

    fn finish(&mut self, to: &mut dyn Write) -> io::Result<()> {
        self.frame.take().map_or_else(|| self.layout.begin(None, to), Ok)?.finish(to)
    }
}

pub(super) struct FileSink {
    place: Place,
    staging: Staging,
    body: Body,
    overwrite: bool,
}

impl FileSink {
    pub fn new(FileTarget(place): FileTarget, layout: Layout, overwrite: bool) -> Result<Self> {
        let staging = Staging::file(place.parent()).map_err(|cause| place.failed(cause))?;
        staging.imitate(&place.real);
        Ok(FileSink { place, staging, body: Body { layout, frame: None }, overwrite })
    }

    pub fn staged(&self) -> &std::path::Path {
        self.staging.path()
    }
}

impl Sink for FileSink {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.body.append(&packet, &mut self.staging.handle()).map_err(|cause| self.place.failed(cause))
    }

    fn prepare(&mut self) -> Result<()> {
        self.body.finish(&mut self.staging.handle()).map_err(|cause| self.place.failed(cause))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let (from, to) = (self.staging.path(), &self.place.real);
        let renamed = if self.overwrite { fs::rename(from, to) } else { rename_new(from, to) };
        renamed.map_err(|cause| self.place.failed(cause))
    }
}

/// Something that is written in place, not replaced: standard output, a pipe, `/dev/null`.
#[derive(Clone, Debug)]
pub(super) enum Device {
    Stdout,
    Path(PathBuf),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Stdout => f.write_str("standard output"),
            Device::Path(path) => path.display().fmt(f),
        }
    }
}

impl Device {
    /// Pieces are whole batches, so they are written unbuffered: that saves a copy, and rows show at once.
    pub fn open(&self) -> Result<Unbuffered> {
        let file = match self {
            Device::Stdout => io::stdout().flush().and_then(|()| Ok(io::stdout().as_fd().try_clone_to_owned()?.into())),
            Device::Path(path) => OpenOptions::new().append(true).open(path),
        };
        file.map(Unbuffered).map_err(|cause| self.failed(cause))
    }

    pub fn failed(&self, cause: io::Error) -> Error {
        match cause.kind() {
            ErrorKind::BrokenPipe => Error::OutputClosed,
            _ => Error::Io { place: format!("writing {self}"), cause },
        }
    }
}

pub(super) struct Unbuffered(File);

impl Write for Unbuffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => std::thread::sleep(FULL_PIPE_PAUSE),
                outcome => return outcome,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Escapes control characters but for tabs and line ends. Each write must end at the end of a character.
pub(super) struct Escaping<W>(pub W);

impl<W: Write> Write for Escaping<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut escaped = String::with_capacity(bytes.len());
        for field in String::from_utf8_lossy(bytes).split_inclusive(['\t', '\n']) {
            let text = field.trim_end_matches(['\t', '\n']);
            escaped.push_str(&printable(text));
            escaped.push_str(&field[text.len()..]);
        }
        self.0.write_all(escaped.as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub(super) struct DeviceSink {
    device: Device,
    /// Opening a named pipe waits for its reader, so it is left to the sink's own thread.
    opened: Option<Box<dyn Write + Send>>,
    body: Body,
}

impl DeviceSink {
    pub fn new(device: Device, layout: Layout) -> Result<Self> {
        if matches!(device, Device::Stdout) && io::stdout().is_terminal() {
            layout.check_readable()?;
        }
        Ok(DeviceSink { device, opened: None, body: Body { layout, frame: None } })
    }

    fn with_device(&mut self, write: impl FnOnce(&mut Body, &mut dyn Write) -> io::Result<()>) -> Result<()> {
        let opened = match &mut self.opened {
            Some(opened) => opened,
            none => match self.device.open()? {
                terminal if terminal.0.is_terminal() => {
                    self.body.layout.check_readable()?;
                    none.insert(Box::new(Escaping(terminal)))
                }
                other => none.insert(Box::new(other)),
            },
        };
        write(&mut self.body, opened).map_err(|cause| self.device.failed(cause))
    }
}

impl Sink for DeviceSink {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.with_device(|body, to| body.append(&packet, to))
    }

    fn prepare(&mut self) -> Result<()> {
        self.with_device(Body::finish)
    }
}
