//! One followed file: what a checkpoint knows of it, and how its next bytes are read.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use millrun_engine::{IoContext, Origin, Result};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde_json::{Value, json};

use super::mark::{Bytes, FileId, Mark, Stamp, WINDOW, folder_id, id_of};
use super::survey::Sighting;
use crate::input::{Block, Transcoding, folder_columns};
use crate::live::intake::{Bookmark, Intake, Rules};
use crate::live::queue::Item;
use crate::live::silence::Silence;
use crate::{Codec, Format};

/// With `--from end`, no more than this of a file is read through to count its lines.
const MOST_COUNTED_BYTES: u64 = 64 << 20;

/// So many NULs at the start of a file are the hole that its writer left when the file was truncated under it.
const LEAST_HOLE: usize = 4;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// All that must be known to go on with a file.
#[derive(Clone, Debug)]
pub(super) struct Record {
    /// Its number among the job's inputs.
    pub input: usize,
    /// The path at which it was first found, which it is named by.
    pub first_path: PathBuf,
    pub path: PathBuf,
    pub id: FileId,
    /// That of its folder, which changes only if all is copied or mounted anew.
    pub folder: FileId,
    pub stamp: Stamp,
    pub format: Format,
    pub mark: Mark,
    /// How far it has been read, after unpacking.
    pub position: u64,
    /// The NULs before its text.
    pub hole: u64,
    pub bookmark: Bookmark,
    /// The rows in so many bytes were there before a job that starts at the end.
    pub skipped: u64,
    /// Whether it has ended as an input, unless it changes.
    pub is_done: bool,
    pub standing: Standing,
}

/// Whether a file is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Present,
    /// It was removed, or moved out of sight.
    Gone,
    /// Its inode holds other text now.
    Truncated,
}

const STANDINGS: [(Standing, &str); 3] =
    [(Standing::Present, "present"), (Standing::Gone, "gone"), (Standing::Truncated, "truncated")];

impl Record {
    /// What is [skipped](Record::skipped) of a file that is never read.
    pub const IGNORED: u64 = u64::MAX;

    pub fn new(input: usize, seen: &Sighting, format: Format, mark: Mark, skipped: u64) -> Record {
        let (first_path, path, id, stamp) = (seen.path.clone(), seen.path.clone(), seen.id, seen.stamp);
        let (bookmark, is_done, standing) = (Bookmark::START, skipped == Record::IGNORED, Standing::Present);
        Record {
            input,
            first_path,
            path,
            id,
            folder: folder_id(&seen.path),
            stamp,
            format,
            mark,
            position: 0,
            hole: 0,
            bookmark,
            skipped,
            is_done,
            standing,
        }
    }

    pub fn is_ignored(&self) -> bool {
        self.skipped == Record::IGNORED
    }

    pub fn is_packed(&self) -> bool {
        Codec::of_path(&self.path).is_some()
    }

    /// The bytes that it is known to have, and that have not been read.
    pub fn unread(&self) -> u64 {
        self.mark.length.max(if self.is_packed() { 0 } else { self.stamp.size }).saturating_sub(self.position)
    }

    pub fn encode(&self) -> Value {
        let path = |path: &Path| percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED).to_string();
        let Record { input, id, stamp, mark, position, hole, bookmark, skipped, is_done, .. } = self;
        json!({
            "input": input, "first path": path(&self.first_path), "path": path(&self.path), "id": id,
            "folder": self.folder, "stamp": (stamp.size, stamp.modified), "format": self.format.name(),
            "mark": (mark.length, mark.head, mark.tail), "position": position, "hole": hole,
            "bookmark": bookmark.encode(),            "skipped": skipped, "done": is_done,
            "standing": STANDINGS.iter().find(|(standing, _)| *standing == self.standing).map(|(_, name)| name),
        })
    }

    pub fn decode(mut saved: Value) -> Option<Record> {
        let path = |path: &Value| Some(OsString::from_vec(percent_decode_str(path.as_str()?).collect()).into());
        let (size, modified) = serde_json::from_value(saved["stamp"].take()).ok()?;
        let (length, head, tail) = serde_json::from_value(saved["mark"].take()).ok()?;
        Some(Record {
            input: saved["input"].as_u64()? as usize,
            first_path: path(&saved["first path"])?,
            path: path(&saved["path"])?,
            id: serde_json::from_value(saved["id"].take()).ok()?,
            folder: serde_json::from_value(saved["folder"].take()).ok()?,
            stamp: Stamp { size, modified },
            format: saved["format"].as_str()?.parse().ok()?,
            mark: Mark { length, head, tail },
            position: saved["position"].as_u64()?,
            hole: saved["hole"].as_u64()?,
            bookmark: Bookmark::decode(saved["bookmark"].take())?,
            skipped: saved["skipped"].as_u64()?,
            is_done: saved["done"].as_bool()?,
            standing: STANDINGS.iter().find(|(_, name)| saved["standing"] == *name)?.0,
        })
    }

    pub fn origin(&self) -> Origin {
        let Bookmark { offset, line, .. } = self.bookmark;
        Origin { name: self.first_path.to_string_lossy().into(), input: self.input, offset, line }
    }

    /// Opens the file, unless another has taken its path.
    fn open(&self) -> io::Result<Bytes> {
        let bytes = Bytes::open(&self.path)?;
        if id_of(&bytes.file.metadata()?) == self.id { Ok(bytes) } else { Err(ErrorKind::NotFound.into()) }
    }
}

/// What a read came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// So many bytes, and there may be more.
    Read(usize),
    /// There is no more for now.
    CaughtUp,
    /// A packed file has ended.
    Ended,
    /// The file is not where or what it was.
    Changed,
}

/// The state of reading one file.
pub(super) struct Tail<'a> {
    pub intake: Intake<'a>,
    /// `None` while the file is closed to spare descriptors, or after it has come back as another.
    pub bytes: Option<Bytes>,
    transcoding: Transcoding,
    /// The bytes of text to drop before the bookmark is reached, in an encoding that can't be entered midway.
    overlap: u64,
    /// The length of the byte-order mark, if the text is UTF-8.
    utf8_start: Option<u64>,
}

impl<'a> Tail<'a> {
    /// Prepares to read from the bookmark of `record`. It is `None` if the file has changed since it was seen.
    pub fn open(record: &mut Record, rules: &'a Rules) -> Result<Option<Tail<'a>>> {
        let name = record.path.display().to_string();
        let Some((head, utf8_start)) = if_there(head_of(record, rules.encoding)).at(&name)? else { return Ok(None) };
        let folders = folder_columns(&record.first_path);
        let intake = Intake::resume(rules, record.format, record.origin(), (record.bookmark, &head), folders)?;
        let (position, transcoding, overlap) = match (record.bookmark.offset, utf8_start) {
            (offset @ 1.., Some(start)) => (start + offset, Transcoding::Utf8, 0),
            (offset, _) => (0, Transcoding::new(rules.encoding), offset),
        };
        record.position = record.hole + position;
        Ok(Some(Tail { intake, bytes: None, transcoding, overlap, utf8_start }))
    }

    /// Gives the intake up to `most` more bytes.
    pub fn read(&mut self, record: &mut Record, most: usize) -> Result<Outcome> {
        let to_skip = record.skipped.saturating_sub(record.position);
        let most = if to_skip > 0 { to_skip.min(most as u64) as usize } else { most };
        let block = self
            .next_block(record, most)
            .map_err(|cause| Codec::read_error(Codec::of_path(&record.path), &record.path.to_string_lossy(), cause))?;
        let Some(block) = block else { return Ok(Outcome::Changed) };
        let count = block.bytes().len();
        if count == 0 {
            let Some(bytes) = self.bytes.take_if(|bytes| bytes.is_packed()) else { return Ok(Outcome::CaughtUp) };
            return Ok(if bytes.is_cut_off { Outcome::CaughtUp } else { Outcome::Ended });
        }
        self.push(block, record, false)?;
        if to_skip > 0 {
            self.skip(record)?;
        }
        Ok(Outcome::Read(count))
    }

    fn next_block(&mut self, record: &mut Record, most: usize) -> io::Result<Option<Block>> {
        let bytes = match &mut self.bytes {
            Some(bytes) => bytes,
            none => match if_there(record.open())? {
                Some(bytes) => none.insert(bytes),
                None => return Ok(None),
            },
        };
        let (mut block, mut mark) = (Block::empty(most), record.mark);
        if bytes.skip_to(record.position)? {
            block.refill(|buffer| bytes.read_marking(most, buffer, &mut mark))?;
        }
        // Looking after the read shows that the block is of the same text, even if the file has grown long again.
        if !bytes.is_packed() && !record.mark.is_in(&bytes.file)? {
            self.bytes = None;
            return Ok(None);
        }
        (record.position, record.mark) = (record.position + block.bytes().len() as u64, mark);
        // A few rows are copied, so that they don't pin a large buffer.
        Ok(Some(if block.bytes().len() < most / 4 { Block::copy_of(block.bytes()) } else { block }))
    }

    fn push(&mut self, mut block: Block, record: &mut Record, is_last: bool) -> Result<()> {
        if record.position - block.bytes().len() as u64 == record.hole && record.bookmark.offset == 0 {
            let zeros = block.bytes().iter().take_while(|&&byte| byte == 0).count();
            if zeros >= LEAST_HOLE || record.hole > 0 {
                record.hole += zeros as u64;
                block = Block::copy_of(&block.bytes()[zeros..]);
            }
        }
        let mut text = self.transcoding.push(block, is_last);
        if self.overlap > 0 {
            let dropped = self.overlap.min(text.bytes().len() as u64);
            self.overlap -= dropped;
            text = Block::copy_of(&text.bytes()[dropped as usize..]);
        }
        self.intake.push(text)
    }

    /// Drops the rows that were there before the job, and leaps over most of a large file.
    fn skip(&mut self, record: &mut Record) -> Result<()> {
        let near_end = record.skipped.saturating_sub(WINDOW as u64);
        if record.position >= record.skipped {
            self.intake.tick()?;
        }
        self.intake.drop_rows();
        if let Some(start) = self.utf8_start
            && (WINDOW as u64..near_end).contains(&record.position)
            && record.skipped > MOST_COUNTED_BYTES
            && self.intake.leap_to(near_end - record.hole - start)
        {
            record.position = near_end;
        }
        Ok(())
    }

    /// The file will not grow, so its last line counts even without a line end.
    pub fn close(&mut self, record: &mut Record) -> Result<()> {
        self.push(Block::copy_of(&[]), record, true)?;
        self.intake.close()
    }

    /// What the intake has made. The bookmark moves past it.
    pub fn take(&mut self, record: &mut Record, silence: &Silence) -> Vec<Item> {
        record.bookmark = self.intake.bookmark();
        let mut items = self.intake.take();
        items.iter_mut().for_each(|item| item.note.voice = Some(silence.voice()));
        items
    }
}

/// The text that the layout of the file was found from, and where its text starts if that is UTF-8.
fn head_of(record: &Record, encoding: &'static Encoding) -> io::Result<(Vec<u8>, Option<u64>)> {
    let (mut bytes, mut transcoding) = (record.open()?, Transcoding::new(encoding));
    bytes.skip_to(record.hole)?;
    let mut raw = bytes.take(WINDOW)?;
    let (found, start) = Encoding::for_bom(&raw).unwrap_or((encoding, 0));
    let (mut text, (from, to)) = (Vec::new(), record.bookmark.head);
    while (text.len() as u64) < to && !raw.is_empty() {
        text.extend_from_slice(transcoding.push(Block::copy_of(&raw), false).bytes());
        raw = bytes.take(WINDOW)?;
    }
    let head = text.get(from as usize..to as usize).ok_or(ErrorKind::NotFound)?;
    Ok((head.to_vec(), (found == UTF_8).then_some(start as u64)))
}

fn if_there<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
