//! The blocks that a task or the client is sent. Spark brings them in any order, so they wait in a temporary file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use millrun_engine::{Context, Origin, Outbox, Packet, Result, Source, Step};

use super::wire::{Head, Kind, failure, from_json};

pub(super) struct Block {
    pub head: Head,
    offset: u64,
    length: usize,
}

pub(super) struct Inbox {
    context: Context,
    file: File,
    length: u64,
    pub blocks: Vec<Block>,
}

impl Inbox {
    pub fn new(context: &Context) -> Result<Inbox> {
        Ok(Inbox { context: context.clone(), file: context.temp_file()?, length: 0, blocks: Vec::new() })
    }

    pub fn add(&mut self, block: &[u8]) -> Result<()> {
        let head_end = block.iter().position(|&byte| byte == b'\n').unwrap_or(block.len());
        let (head, body) = (from_json(&block[..head_end])?, block.get(head_end + 1..).unwrap_or_default());
        self.file.write_all_at(body, self.length).map_err(|cause| self.context.temp_error(cause))?;
        self.blocks.push(Block { head, offset: self.length, length: body.len() });
        self.length += body.len() as u64;
        Ok(())
    }

    /// Puts the blocks in order, and says whether they are all those of one attempt by each of the `senders`.
    pub fn close(&mut self, senders: usize) -> bool {
        self.blocks.sort_by_key(|block| (block.head.sender, block.head.serial));
        let is_whole = |sent: &[Block]| {
            let is_in_turn = |(serial, block): (usize, &Block)| {
                let is_end = matches!(block.head.kind, Kind::End { .. });
                (block.head.serial, block.head.attempt, is_end)
                    == (serial, sent[0].head.attempt, serial + 1 == sent.len())
            };
            sent.iter().enumerate().all(is_in_turn)
        };
        let mut by_sender = self.blocks.chunk_by(|a, b| a.head.sender == b.head.sender);
        by_sender.clone().count() == senders && by_sender.all(is_whole)
    }

    pub fn body(&self, block: &Block) -> Result<Vec<u8>> {
        let mut body = vec![0; block.length];
        self.file.read_exact_at(&mut body, block.offset).map_err(|cause| self.context.temp_error(cause))?;
        Ok(body)
    }

    /// The bodies of the blocks that are `wanted`, as JSON.
    pub fn parsed<T: serde::de::DeserializeOwned>(&self, wanted: impl Fn(&Kind) -> bool) -> Result<Vec<T>> {
        self.blocks.iter().filter(|block| wanted(&block.head.kind)).map(|block| from_json(&self.body(block)?)).collect()
    }

    /// How many rows the senders gave to earlier tasks, and to all.
    pub fn rows_around(&self) -> (u64, u64) {
        self.blocks.iter().fold((0, 0), |sums, block| match block.head.kind {
            Kind::End { rows_before, rows } => (sums.0.saturating_add(rows_before), sums.1.saturating_add(rows)),
            _ => sums,
        })
    }

    /// A number that is the same for two tasks if they heard from the same attempts.
    pub fn heard(&self) -> u64 {
        let ends = self.blocks.iter().filter(|block| matches!(block.head.kind, Kind::End { .. }));
        ends.fold(0, |sum, block| sum.wrapping_add(block.head.attempt))
    }
}

/// Gives the rows in an inbox, which may be filled after the job is planned. Its clones share the work.
#[derive(Clone, Default)]
pub(super) struct Receive {
    pub inbox: Arc<OnceLock<Inbox>>,
    next: Arc<AtomicUsize>,
}

impl Source for Receive {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        let inbox = self.inbox.get().ok_or_else(|| failure("a stage was run without its input"))?;
        let index = self.next.fetch_add(1, Relaxed);
        let Some(block) = inbox.blocks.get(index) else { return Ok(Step::Done) };
        let sequence = index as u64;
        if let Kind::Rows { part, folder } = &block.head.kind {
            let origin = folder.as_deref().map(|name| Origin { name: name.into(), input: 0, offset: 0, line: 0 });
            let (mut decoder, mut bytes) = (StreamDecoder::new(), Buffer::from_vec(inbox.body(block)?));
            while let Some(batch) = decoder.decode(&mut bytes)? {
                out.send(Packet { sequence, part: *part, origin: origin.clone(), ..Packet::new(batch) });
            }
        }
        out.pass(sequence);
        Ok(Step::More)
    }
}

#[cfg(test)]
mod tests {
    use millrun_engine::Settings;

    use super::super::wire::{Fault, Order, read_frame, to_json, write_frame};
    use super::*;
    use crate::mutate::{fuzz, mutate};

    #[test]
    fn fuzzed_frames_are_taken_or_refused() {
        let context = Context::new(&Settings::default()).unwrap();
        let end = Kind::End { rows_before: 1, rows: 2 };
        let head = |(serial, kind)| to_json(&Head { sender: serial / 2, attempt: 7, serial, kind }).unwrap();
        let heads = [Kind::Rows { part: 0, folder: Some("k=v".into()) }, end.clone(), end].into_iter().enumerate();
        let payloads = Vec::from_iter(heads.map(head).chain([to_json(&Order::default()).unwrap()]));
        let make = |random: &mut fastrand::Rng| {
            let mut frames = Vec::new();
            for payload in &payloads {
                let payload = if random.bool() { mutate(&payload[..], random) } else { payload.clone() };
                write_frame(&mut frames, 0, &[&payload, b"\n"]).unwrap();
            }
            mutate(frames, random)
        };
        fuzz(300, make, |frames| {
            let (mut rest, mut inbox) = (&frames[..], Inbox::new(&context).unwrap());
            while let Ok((_, payload)) = read_frame(&mut rest) {
                _ = (inbox.add(&payload), from_json::<Order>(&payload), from_json::<Fault>(&payload));
            }
            _ = (inbox.close(2), inbox.rows_around(), inbox.heard());
            assert!(inbox.blocks.iter().all(|block| inbox.body(block).is_ok()));
        });
    }
}
