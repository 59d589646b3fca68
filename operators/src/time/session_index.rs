//! Sessions in memory: which session each row joins, and which sessions have closed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use arrow::array::{Array, RecordBatch, StringViewArray};
use millrun_engine::Result;

use super::with_bounds;
use crate::batch::rows_within;
use crate::fold::Table;
use crate::keys::Grouper;

/// The slot that takes late rows, and that stands for no session.
const NOWHERE: u32 = 0;
/// A tree with any entry has a whole node.
const BYTES_PER_TREE: usize = 160;
const BYTES_PER_TREE_ENTRY: usize = 32;
const SLICE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// Rows can find it.
    Listed,
    /// A row has seen it closed. It waits for the watermark that fires it.
    Unlisted,
    MergedInto(u32),
    Gone,
}

#[derive(Clone, Copy)]
struct Session {
    start: i64,
    end: i64,
    key: u32,
    standing: Standing,
}

/// Rows or saved sessions, with the times of each.
pub(super) struct Pieces<'a> {
    /// Rows or state of the fold.
    pub batch: &'a RecordBatch,
    pub starts: &'a [i64],
    pub ends: &'a [i64],
    /// The watermark that each saw.
    pub seen: &'a [i64],
    /// Each row that ends before that watermark has a text here. A saved session has none.
    pub described: &'a StringViewArray,
}

/// Each session has a slot, which is its group in the table. Slots are not used again; the owner starts a new index.
pub(super) struct SessionIndex {
    table: Table,
    keys: Grouper,
    sessions: Vec<Session>,
    /// The last listed session of each key, which most rows join.
    latest: Vec<u32>,
    /// The other listed sessions, by key and then by start. Those of one key never touch.
    earlier: Vec<BTreeMap<i64, u32>>,
    tree_bytes: usize,
    /// Every live session, under an end that it has had.
    ends: BinaryHeap<Reverse<(i64, u32)>>,
    live: usize,
    /// The slots before this one have been fired because the input ended.
    swept: u32,
    /// The sessions that were merged into others during this batch.
    merged: Vec<u32>,
}

impl SessionIndex {
    /// An index that keeps its state in the empty `table`.
    pub fn new(table: Table) -> Result<SessionIndex> {
        let fold = Arc::clone(table.fold());
        Ok(SessionIndex {
            table,
            keys: Grouper::new(fold.input.fields()[..fold.keys].iter().map(|field| field.data_type()))?,
            sessions: vec![Session { start: 0, end: 0, key: 0, standing: Standing::Gone }],
            latest: Vec::new(),
            earlier: Vec::new(),
            tree_bytes: 0,
            ends: BinaryHeap::new(),
            live: 0,
            swept: 0,
            merged: Vec::new(),
        })
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Takes the contents, and leaves the index empty.
    pub fn take(&mut self) -> Result<SessionIndex> {
        let empty = SessionIndex::new(self.table.fresh()?)?;
        Ok(std::mem::replace(self, empty))
    }

    pub fn memory(&self) -> usize {
        let lists = self.sessions.capacity() * size_of::<Session>() + self.latest.capacity() * size_of::<u32>();
        let trees = self.earlier.capacity() * size_of::<BTreeMap<i64, u32>>() + self.tree_bytes;
        let order = trees + self.ends.capacity() * size_of::<(i64, u32)>();
        self.table.memory() + self.keys.memory() + lists + order
    }

    /// Whether most slots are of sessions that are gone.
    pub fn is_sparse(&self) -> bool {
        self.sessions.len() / 4 > self.live
    }

    /// Adds `pieces` in their order, and gives the texts of the late ones.
    pub fn add<'a>(&mut self, pieces: &Pieces<'a>) -> Result<Vec<&'a str>> {
        let Pieces { batch, starts, ends, seen, described } = *pieces;
        let (mut slots, mut late) = (Vec::new(), Vec::new());
        self.keys.group(&batch.columns()[..self.table.fold().keys], batch.num_rows(), &mut slots)?;
        self.latest.resize(self.keys.count(), NOWHERE);
        for (row, slot) in slots.iter_mut().enumerate() {
            let (key, start, end, seen) = (*slot, starts[row], ends[row], seen[row]);
            *slot = self.latest[key as usize];
            let latest = &mut self.sessions[*slot as usize];
            if end < seen && described.is_null(row) {
                *slot = self.open(Session { start, end, key, standing: Standing::Unlisted });
                continue;
            }
            if *slot != NOWHERE && latest.start <= start && start.max(seen) <= latest.end {
                latest.end = latest.end.max(end);
                continue;
            }
            *slot = self.join(Session { start, end, key, standing: Standing::Listed }, seen);
            if *slot == NOWHERE {
                late.push(described.value(row));
            }
        }
        self.table.accumulate(batch, &slots, self.sessions.len())?;
        let merged = std::mem::take(&mut self.merged);
        if !merged.is_empty() {
            let heirs = Vec::from_iter(merged.iter().map(|&slot| self.heir(slot)));
            let state = self.export(&merged)?;
            self.table.accumulate(&state, &heirs, self.sessions.len())?;
        }
        Ok(late)
    }

    fn is_live(&self, slot: u32) -> bool {
        matches!(self.sessions[slot as usize].standing, Standing::Listed | Standing::Unlisted)
    }

    fn heir(&self, mut slot: u32) -> u32 {
        while let Standing::MergedInto(next) = self.sessions[slot as usize].standing {
            slot = next;
        }
        slot
    }

    fn open(&mut self, session: Session) -> u32 {
        let slot = self.sessions.len() as u32;
        self.sessions.push(session);
        self.ends.push(Reverse((session.end, slot)));
        self.live += 1;
        slot
    }

    /// Merges `new` with the open sessions that it touches, and gives their slot, unless they have closed.
    fn join(&mut self, mut new: Session, seen: i64) -> u32 {
        let (start, end, mut joined) = (new.start, new.end, NOWHERE);
        while let Some(slot) = self.last_touching(new.key, start, end) {
            self.unlist(slot);
            let other = self.sessions[slot as usize];
            if other.end < seen {
                continue;
            }
            (new.start, new.end) = (new.start.min(other.start), new.end.max(other.end));
            if joined != NOWHERE {
                // The older session is likely to have more state, so it stays where it is.
                let younger = joined.max(slot);
                self.sessions[younger as usize].standing = Standing::MergedInto(joined.min(slot));
                self.merged.push(younger);
                self.live -= 1;
            }
            joined = if joined == NOWHERE { slot } else { joined.min(slot) };
        }
        if new.end < seen {
            return NOWHERE;
        }
        if joined == NOWHERE {
            joined = self.open(new);
        }
        self.sessions[joined as usize] = new;
        let latest = &mut self.latest[new.key as usize];
        let is_latest = *latest == NOWHERE || self.sessions[*latest as usize].start < new.start;
        let earlier = if is_latest { std::mem::replace(latest, joined) } else { joined };
        if earlier != NOWHERE {
            if self.earlier.len() < self.latest.len() {
                self.earlier.resize(self.latest.len(), BTreeMap::new());
            }
            let tree = &mut self.earlier[new.key as usize];
            self.tree_bytes += if tree.is_empty() { BYTES_PER_TREE } else { BYTES_PER_TREE_ENTRY };
            tree.insert(self.sessions[earlier as usize].start, earlier);
        }
        joined
    }

    fn last_touching(&self, key: u32, start: i64, end: i64) -> Option<u32> {
        let latest = Some(self.latest[key as usize]).filter(|&slot| slot != NOWHERE)?;
        let last = if self.sessions[latest as usize].start <= end { latest } else { self.last_earlier(key, end)? };
        (self.sessions[last as usize].end >= start).then_some(last)
    }

    fn last_earlier(&self, key: u32, begun_by: i64) -> Option<u32> {
        self.earlier.get(key as usize)?.range(..=begun_by).next_back().map(|(_, slot)| *slot)
    }

    fn unlist(&mut self, slot: u32) {
        let (key, mut leaving) = (self.sessions[slot as usize].key, slot);
        if self.latest[key as usize] == slot {
            leaving = self.last_earlier(key, i64::MAX).unwrap_or(NOWHERE);
            self.latest[key as usize] = leaving;
        }
        if leaving != NOWHERE {
            let tree = &mut self.earlier[key as usize];
            tree.remove(&self.sessions[leaving as usize].start);
            self.tree_bytes -= if tree.is_empty() { BYTES_PER_TREE } else { BYTES_PER_TREE_ENTRY };
            if tree.is_empty() {
                // An emptied tree would keep its node.
                *tree = BTreeMap::new();
            }
        }
        self.sessions[slot as usize].standing = Standing::Unlisted;
    }

    /// Takes out a batch's worth of the sessions that end before `watermark`, if there are any.
    fn take_closed(&mut self, watermark: i64) -> Option<Vec<u32>> {
        let (mut slots, most) = (Vec::new(), rows_within(SLICE_BYTES, self.sessions.len(), self.memory()));
        if watermark == i64::MAX {
            // All of them close, so they need no order, and none is looked up again.
            (self.ends, self.latest, self.earlier) = Default::default();
            let live = (self.swept..self.sessions.len() as u32).filter(|&slot| self.is_live(slot));
            slots = live.take(most).collect();
            slots.iter().for_each(|&slot| self.sessions[slot as usize].standing = Standing::Gone);
            self.swept = slots.last().copied().unwrap_or(self.swept);
        }
        while let Some(&Reverse((_, slot))) = self.ends.peek().filter(|top| top.0.0 < watermark && slots.len() < most) {
            self.ends.pop();
            match self.sessions[slot as usize] {
                Session { standing: Standing::MergedInto(_) | Standing::Gone, .. } => {}
                Session { end, .. } if end >= watermark => self.ends.push(Reverse((end, slot))),
                Session { standing, .. } => {
                    if standing == Standing::Listed {
                        self.unlist(slot);
                    }
                    self.sessions[slot as usize].standing = Standing::Gone;
                    slots.push(slot);
                }
            }
        }
        self.live -= slots.len();
        (!slots.is_empty()).then_some(slots)
    }

    /// The next results of sessions that end before `watermark`.
    pub fn fire(&mut self, watermark: i64) -> Result<Option<RecordBatch>> {
        let Some(slots) = self.take_closed(watermark) else { return Ok(None) };
        let results = self.table.finish_as(self.keys.keys(&self.key_numbers(&slots))?, &slots)?;
        with_bounds(&results, 0, self.bounds(&slots)).map(Some)
    }

    /// Gives `save` the state, the starts and the ends of all sessions, a batch at a time.
    pub fn export_all(&mut self, mut save: impl FnMut(RecordBatch, Vec<i64>, Vec<i64>) -> Result<()>) -> Result<()> {
        let live = Vec::from_iter((0..self.sessions.len() as u32).filter(|&slot| self.is_live(slot)));
        for slots in live.chunks(rows_within(SLICE_BYTES, self.sessions.len(), self.memory())) {
            let (starts, ends) = self.bounds(slots);
            save(self.export(slots)?, starts, ends)?;
        }
        Ok(())
    }

    fn export(&mut self, slots: &[u32]) -> Result<RecordBatch> {
        self.table.export_as(self.keys.keys(&self.key_numbers(slots))?, slots)
    }

    fn key_numbers(&self, slots: &[u32]) -> Vec<u32> {
        slots.iter().map(|&slot| self.sessions[slot as usize].key).collect()
    }

    fn bounds(&self, slots: &[u32]) -> (Vec<i64>, Vec<i64>) {
        slots.iter().map(|&slot| &self.sessions[slot as usize]).map(|session| (session.start, session.end)).unzip()
    }
}
