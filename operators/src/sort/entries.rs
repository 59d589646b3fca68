//! Sorts rows by their keys, seven bytes at a time, as integers.

use std::ops::Range;

use crate::cpu::prefetch;

/// A row, and a piece of its key: seven bytes, then how many bytes were left, up to eight.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    piece: u64,
    pub source: u32,
    pub row: u32,
}

/// An entry and its place in the radix sort's scratch.
pub(super) const BYTES_PER_ROW: usize = 2 * size_of::<Entry>();

const PIECE: usize = 7;
/// Up to this many rows are sorted by comparing their whole keys.
const FEW: usize = 4;
/// From this many rows, a counting pass beats comparisons.
const MANY: usize = 64;
const MAX_RADIX_BITS: u32 = 11;
const FIELDS: usize = 3;
/// The keys of about this many tied rows are fetched together, so that their cache misses overlap.
const FETCHED_ROWS: usize = 256;

impl Entry {
    pub fn new(source: usize, row: usize) -> Entry {
        Entry { piece: 0, source: source as u32, row: row as u32 }
    }
}

#[inline(always)]
fn piece(key: &[u8], depth: usize) -> u64 {
    let rest = &key[depth..];
    if let Some(bytes) = rest.first_chunk() {
        return u64::from_be_bytes(*bytes) & !0xff | 8;
    }
    let bytes = match key.last_chunk() {
        Some(last) => u64::from_be_bytes(*last).checked_shl(8 * (8 - rest.len() as u32)).unwrap_or(0),
        None => rest.iter().enumerate().fold(0, |word, (index, &byte)| word | u64::from(byte) << (56 - 8 * index)),
    };
    bytes | rest.len() as u64
}

/// Sorts `entries` by `key`. Equal keys come in no fixed order.
pub(super) fn sort<'a>(entries: &mut [Entry], scratch: &mut Vec<Entry>, key: impl Fn(&Entry) -> &'a [u8]) {
    let mut pending = vec![(0..entries.len(), 0)];
    // The groups from this one on have been fetched.
    let mut fetched = 1;
    loop {
        if pending.len() <= fetched {
            let mut rows = 0;
            fetched = pending.len();
            while fetched > 0 && rows < FETCHED_ROWS {
                fetched -= 1;
                let (range, depth): &(Range<usize>, usize) = &pending[fetched];
                let group = entries[range.clone()].iter().take(FETCHED_ROWS);
                group.for_each(|entry| prefetch(key(entry).as_ptr().wrapping_add(*depth)));
                rows += range.len();
            }
        }
        let Some((range, depth)) = pending.pop() else { return };
        let group = &mut entries[range.clone()];
        if group.len() <= FEW {
            group.sort_unstable_by(|a, b| {
                let (a, b) = (&key(a)[depth..], &key(b)[depth..]);
                let shared = shared_by(a, b);
                a.get(shared).cmp(&b.get(shared))
            });
            continue;
        }
        let depth = depth + shared_len(group.iter().map(|entry| &key(entry)[depth..]));
        group.iter_mut().for_each(|entry| entry.piece = piece(key(entry), depth));
        sort_pieces(group, scratch);
        let mut start = range.start;
        for tied in group.chunk_by(|a, b| a.piece == b.piece) {
            if tied.len() > 1 && tied[0].piece as u8 as usize > PIECE {
                pending.push((start..start + tied.len(), depth + PIECE));
            }
            start += tied.len();
        }
        if range.len() > FETCHED_ROWS {
            fetched = pending.len();
        }
    }
}

/// The length of the prefix that all `keys` share.
fn shared_len<'a>(mut keys: impl Iterator<Item = &'a [u8]>) -> usize {
    let mut shared = keys.next().unwrap_or_default();
    for key in keys {
        if shared.is_empty() {
            break;
        }
        let length = shared_by(shared, key);
        // With a branch, the next key need not wait for this one.
        if length < shared.len() {
            std::hint::cold_path();
            shared = &shared[..length];
        }
    }
    shared.len()
}

/// The length of the prefix that two keys share. Most are short, so a call to `memcmp` would cost more than it saves.
#[inline(always)]
fn shared_by(a: &[u8], b: &[u8]) -> usize {
    let mut length = 0;
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        let differing = u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b);
        if differing != 0 {
            return length + differing.trailing_zeros() as usize / 8;
        }
        length += 8;
    }
    length + a[length..].iter().zip(&b[length..]).take_while(|(a, b)| a == b).count()
}

/// Rotations and masks that gather the highest of the `differing` bits into a number of `bits` bits. In digits or
/// letters, nearly half of each byte is the same for all.
fn fields(mut differing: u64, mut bits: u32) -> [(u32, u64); FIELDS] {
    std::array::from_fn(|field| {
        let Some(highest) = differing.checked_ilog2() else { return (0, 0) };
        let run = if field + 1 < FIELDS { (differing << (63 - highest)).leading_ones() } else { highest + 1 };
        let (width, below) = (run.min(bits), |bit: u32| u64::MAX.unbounded_shr(u64::BITS - bit));
        let lowest = highest + 1 - width;
        (differing, bits) = (differing & below(lowest), bits - width);
        (lowest.wrapping_sub(bits), below(width) << bits)
    })
}

/// A radix sort from the highest bit that differs, down to buckets that are small enough to compare.
fn sort_pieces(entries: &mut [Entry], scratch: &mut Vec<Entry>) {
    if entries.len() < MANY {
        return entries.sort_unstable_by_key(|entry| entry.piece);
    }
    if entries.is_sorted_by_key(|entry| entry.piece) {
        return;
    }
    let differing = entries.iter().fold(0, |bits, entry| bits | entry.piece ^ entries[0].piece);
    let bits = entries.len().ilog2().min(MAX_RADIX_BITS);
    let fields = fields(differing, bits);
    let bucket = |entry: &Entry| {
        fields.iter().fold(0, |bucket, &(turn, mask)| bucket | entry.piece.rotate_right(turn) & mask) as usize
    };

    let mut ends = vec![0_u32; 1 << bits];
    entries.iter().for_each(|entry| ends[bucket(entry)] += 1);
    ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    scratch.clear();
    if scratch.capacity() < entries.len() {
        // Growing would double it. The next run is about as long as this one.
        *scratch = Vec::with_capacity(entries.len() + entries.len() / 16);
    }
    scratch.extend_from_slice(entries);
    for entry in scratch.iter() {
        let end = &mut ends[bucket(entry)];
        entries[*end as usize] = *entry;
        *end += 1;
    }
    let mut start = 0;
    for end in ends.into_iter().map(|end| end as usize) {
        if end - start > 1 {
            sort_pieces(&mut entries[start..end], scratch);
        }
        start = end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_in_byte_order() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..60 {
            let (shared, longest, letters) = (random.usize(..20), random.usize(1..30), [1, 3, 255][random.usize(..3)]);
            let mut keys = vec![vec![7; shared]; random.usize(..2000)];
            let used = [u8::MAX, random.u8(..)][random.usize(..2)];
            for key in &mut keys {
                key.extend((0..random.usize(..longest)).map(|_| random.u8(..=letters) & used));
            }
            let mut entries: Vec<Entry> = (0..keys.len()).map(|row| Entry::new(0, row)).collect();
            sort(&mut entries, &mut Vec::new(), |entry| &keys[entry.row as usize]);
            let sorted: Vec<_> = entries.iter().map(|entry| keys[entry.row as usize].clone()).collect();
            keys.sort();
            assert_eq!(sorted, keys);
        }
    }
}
