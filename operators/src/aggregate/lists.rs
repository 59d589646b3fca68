//! A growing list of values for each group, and the list columns that such state travels in.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::Field;
use millrun_engine::{Error, Result};

use super::key::{Codec, Key};
use super::slots::Slots;
use crate::cpu::prefetch;

const FIRST_PAGE: usize = 64;
const LARGEST_PAGE: usize = 1 << 15;
/// Pieces double from the first size to the largest, which bounds the room that a group leaves unused.
const FIRST_PIECE: usize = 2;
const LARGEST_PIECE: usize = 128;
/// How many values become keys at once, so that they are still in cache when they are used.
const WINDOW: u64 = 8192;
/// A place is fetched this many rows before it is written.
const AHEAD: usize = 32;
/// The place of a null.
const NO_PLACE: (u32, u16) = (u32::MAX, 0);

/// Part of a page, and a link to a piece.
#[derive(Clone, Copy, Default)]
struct Span {
    /// The number of a piece, from 1, or 0 for none.
    link: usize,
    page: u32,
    start: u16,
    end: u16,
}

/// Each group's values, as a chain of pieces of shared pages.
///
/// A value is written once and never moves, and reading a group costs only that group's size.
pub(super) struct Lists<K> {
    /// The room left in each group's last piece, linked to that piece.
    rooms: Slots<Span>,
    store: Store<K>,
}

#[derive(Default)]
struct Store<K> {
    pages: Vec<Box<[K]>>,
    /// Each is linked to the one before it in its group.
    pieces: Vec<Span>,
    /// How many values of the last page belong to pieces.
    taken: usize,
    capacity: usize,
}

impl<K: Key> Store<K> {
    /// Adds a piece after the piece `link`, for `wanted` values if the page has room for them.
    #[cold]
    fn new_room(&mut self, link: usize, wanted: usize) -> Span {
        let last = link.checked_sub(1).map_or(0, |index| self.pieces[index].end - self.pieces[index].start);
        let size = (usize::from(last) * 2).clamp(FIRST_PIECE, LARGEST_PIECE).max(wanted);
        let mut page_size = self.pages.last().map_or(0, |page| page.len());
        if self.taken == page_size {
            page_size = (page_size * 2).clamp(FIRST_PAGE, LARGEST_PAGE);
            self.pages.push(vec![K::default(); page_size].into());
            self.capacity += page_size;
            self.taken = 0;
        }
        let start = self.taken;
        self.taken = page_size.min(start + size);
        let piece = Span { link, page: self.pages.len() as u32 - 1, start: start as u16, end: self.taken as u16 };
        self.pieces.push(piece);
        Span { link: self.pieces.len(), ..piece }
    }

    /// The page and the index at which the next value goes.
    #[inline(always)]
    fn claim(&mut self, room: &mut Span) -> (u32, u16) {
        if room.start == room.end {
            *room = self.new_room(room.link, 1);
        }
        room.start += 1;
        (room.page, room.start - 1)
    }
}

impl<K: Key> Lists<K> {
    pub fn new() -> Self {
        Lists { rooms: Slots::new(Span::default()), store: Store::default() }
    }

    /// Adds each row of `array` that is not null to its group.
    pub fn scatter(&mut self, codec: &Codec, groups: &[u32], group_count: usize, array: &ArrayRef) -> Result<()>
    where
        K::Column: AsRef<[K]>,
    {
        let (column, nulls) = codec.read::<K>(array)?;
        let (keys, store) = (column.as_ref(), &mut self.store);
        // With all places known first, no store waits for its address, and their cache misses overlap.
        let mut places = vec![NO_PLACE; groups.len()];
        self.rooms.fold(
            groups,
            group_count,
            nulls.as_ref(),
            #[inline(always)]
            |room, row| places[row] = store.claim(room),
        );
        for (row, (key, &(page, index))) in keys.iter().zip(&places).enumerate() {
            if let Some(&(page, index)) = places.get(row + AHEAD)
                && let Some(page) = store.pages.get(page as usize)
            {
                prefetch(page.as_ptr().wrapping_add(index.into()));
            }
            if let Some(page) = store.pages.get_mut(page as usize) {
                page[usize::from(index)] = key.clone();
            }
        }
        Ok(())
    }

    pub fn extend(&mut self, group: u32, mut keys: &[K]) {
        let room = self.rooms.entry(group);
        while !keys.is_empty() {
            if room.start == room.end {
                *room = self.store.new_room(room.link, keys.len());
            }
            let (now, later) = keys.split_at(keys.len().min(usize::from(room.end - room.start)));
            self.store.pages[room.page as usize][usize::from(room.start)..][..now.len()].clone_from_slice(now);
            room.start += now.len() as u16;
            keys = later;
        }
    }

    /// The values of `group`, in no useful order.
    pub fn pieces(&self, group: u32) -> impl Iterator<Item = &[K]> {
        let room = self.rooms.get(group);
        let piece = |link: usize| link.checked_sub(1).map(|index| self.store.pieces[index]);
        let last = piece(room.link).map(|last| Span { end: room.start, ..last });
        std::iter::successors(last, move |later| piece(later.link))
            .map(|piece| &self.store.pages[piece.page as usize][usize::from(piece.start)..usize::from(piece.end)])
    }

    /// The values of `groups` as a list column.
    pub fn export(&self, codec: &Codec, groups: &[u32]) -> Result<ArrayRef> {
        let lengths = groups.iter().map(|&group| self.pieces(group).map(<[K]>::len).sum());
        let offsets = OffsetBuffer::<i64>::from_lengths(lengths);
        let mut keys = Vec::with_capacity(offsets[groups.len()] as usize);
        groups.iter().flat_map(|&group| self.pieces(group)).for_each(|piece| keys.extend_from_slice(piece));
        Ok(Arc::new(list_of(offsets, K::decode(codec, keys, None)?)?))
    }

    /// How many values it has room for.
    pub fn capacity(&self) -> usize {
        self.store.capacity
    }

    /// The bytes that it holds, but for those that keys own.
    pub fn memory(&self) -> usize {
        let Store { pages, pieces, capacity, .. } = &self.store;
        let index = pieces.capacity() * size_of::<Span>() + pages.capacity() * size_of::<Box<[K]>>();
        self.rooms.memory() + index + capacity * size_of::<K>()
    }
}

/// The lists that `offsets` cut `values` into.
pub(super) fn list_of(offsets: OffsetBuffer<i64>, values: ArrayRef) -> Result<LargeListArray> {
    let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    Ok(LargeListArray::try_new(item, offsets, values, None)?)
}

/// The values of `lists`, up to `size` at a time, with the row and the length of each list's part among them.
pub(super) fn windows(lists: &LargeListArray, size: usize) -> impl Iterator<Item = (ArrayRef, Vec<(usize, usize)>)> {
    let offset = |row: usize| lists.value_offsets()[row] as usize;
    (offset(0)..offset(lists.len())).step_by(size).map(move |start| {
        let end = offset(lists.len()).min(start + size);
        let first = lists.value_offsets().partition_point(|&offset| offset as usize <= start) - 1;
        let rows = (first..lists.len()).take_while(|&row| offset(row) < end);
        let parts = rows.map(|row| (row, offset(row + 1).min(end) - offset(row).max(start)));
        (lists.values().slice(start, end - start), parts.collect())
    })
}

/// Walks consecutive runs of values, of which the `i`th has `counts[i]`. `next` gives at most as many as it is asked.
///
/// `visit` gets each part of a run: the run's index, how many of its values came before, and where the keys lie.
pub(super) fn visit_runs<K: Key>(
    codec: &Codec,
    counts: &[u64],
    mut next: impl FnMut(usize) -> Result<ArrayRef>,
    mut visit: impl FnMut(usize, u64, &K::Column, Range<usize>),
) -> Result<()> {
    let mut unread: u64 = counts.iter().sum();
    let (mut run, mut before) = (0, 0);
    while unread > 0 {
        let most = unread.min(WINDOW) as usize;
        let values = next(most)?;
        if !(1..=most).contains(&values.len()) {
            return Err(Error::Data("the saved values of an aggregate do not match their count".to_string()));
        }
        unread -= values.len() as u64;
        let (column, _) = codec.read::<K>(&values)?;
        let mut start = 0;
        while start < values.len() {
            while before == counts[run] {
                (run, before) = (run + 1, 0);
            }
            let length = (counts[run] - before).min((values.len() - start) as u64);
            visit(run, before, &column, start..start + length as usize);
            before += length;
            start += length as usize;
        }
    }
    Ok(())
}

/// Calls `visit` with the keys of each list of an exported column, perhaps in several parts, and the list's group.
pub(super) fn visit_lists<K: Key>(
    codec: &Codec,
    groups: &[u32],
    lists: &ArrayRef,
    mut visit: impl FnMut(u32, &K::Column, Range<usize>),
) -> Result<()> {
    for (values, parts) in windows(lists.as_list(), WINDOW as usize) {
        let ((column, _), mut end) = (codec.read::<K>(&values)?, 0);
        for (row, length) in parts {
            end += length;
            visit(groups[row], &column, end - length..end);
        }
    }
    Ok(())
}
