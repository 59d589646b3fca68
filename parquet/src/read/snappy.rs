//! Snappy, decoded without a branch on the kind of each element.
//!
//! Pages of text are mostly short literals and short copies in no regular order, on which the `snap` crate mispredicts.

use std::hint::select_unpredictable;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::ptr::copy;

use millrun_engine::vectorized;

/// The longest element that the quick loop takes.
const LONGEST: usize = 64;
/// No element of three bytes gives more than [`LONGEST`].
const MAX_EXPANSION: usize = LONGEST.div_ceil(3);

/// Numbers that count up are looked for in this many elements after the last, and then once in this many bytes.
const PATIENCE: u8 = 8;
const SPAN: usize = 4 << 10;

/// What the first byte of an element says.
#[derive(Clone, Copy)]
struct Tag {
    /// The bits of the next four bytes that are a copy's distance.
    mask: u32,
    /// The rest of that distance. A literal has one that passes the quick loop's check, unless it is long.
    distance: u16,
    length: u8,
}

const TAGS: [Tag; 256] = {
    let mut tags = [Tag { mask: 0, distance: 0, length: 0 }; 256];
    let mut tag = 0;
    while tag < tags.len() {
        let length = (tag >> 2) as u8 + 1;
        tags[tag] = match tag & 3 {
            0 => Tag { mask: 0, distance: if length <= 60 { length as u16 } else { 0 }, length },
            1 => Tag { mask: 0xff, distance: (tag as u16 >> 5) << 8, length: (tag >> 2) as u8 % 8 + 4 },
            2 => Tag { mask: 0xffff, distance: 0, length },
            _ => Tag { mask: 0, distance: 0, length },
        };
        tag += 1;
    }
    tags
};

/// The bytes that `input` stands for, or `None` if it is damaged.
pub(super) fn decompress(input: &[u8]) -> Option<Vec<u8>> {
    let (length, mut input) = super::varint(input)?;
    let length = usize::try_from(length).ok().filter(|length| length / MAX_EXPANSION <= input.len())?;
    let mut out = Vec::with_capacity(length);
    let mut pace = Pace::new(length, input.len());
    while !input.is_empty() {
        input = pace.step(input, &mut out, length)?;
    }
    (out.len() == length).then_some(out)
}

/// Picks the loop that suits the elements.
struct Pace {
    patience: u8,
    has_long_copies: bool,
}

impl Pace {
    fn new(unpacked: usize, packed: usize) -> Pace {
        Pace { patience: PATIENCE, has_long_copies: unpacked / 3 > packed }
    }

    /// Decodes elements that start within two [`SPAN`]s, which may fill `out` up to `limit`, and gives the rest.
    #[inline(always)]
    fn step<'a>(&mut self, input: &'a [u8], out: &mut Vec<u8>, limit: usize) -> Option<&'a [u8]> {
        let counted = counting_numbers(&input[..input.len().min(SPAN)], out, limit);
        let (input, has_long_copies) = (&input[counted..], self.has_long_copies);
        self.patience = if counted > LONGEST { PATIENCE } else { self.patience.saturating_sub(1) };
        if self.patience > 0 {
            return any_element(input, out, limit);
        }
        vectorized(
            #[inline(always)]
            || if has_long_copies { span::<32>(input, out, limit) } else { span::<16>(input, out, limit) },
        )
    }
}

/// The usual encoders pack blocks of this size apart, so no copy reaches further and no literal is longer.
const BLOCK: usize = 64 << 10;

/// Decodes a piece at a time, and holds only what such copies can reach. Any other input is decoded again, whole.
pub(super) struct Decoder<R> {
    start: R,
    rest: R,
    input: Vec<u8>,
    pace: Pace,
    length: usize,
    /// The output but for the first `dropped` bytes, of which `given` have been read.
    out: Vec<u8>,
    dropped: usize,
    given: usize,
}

impl<R: Read + Clone> Decoder<R> {
    pub fn new(start: R) -> io::Result<Self> {
        let (mut rest, mut input) = (start.clone(), Vec::new());
        rest.by_ref().take(BLOCK as u64).read_to_end(&mut input)?;
        let (length, elements) = super::varint(&input).ok_or_else(invalid)?;
        let (length, input) = (usize::try_from(length).map_err(|_| invalid())?, elements.to_vec());
        Ok(Decoder { start, rest, input, pace: Pace::new(length, 0), length, out: Vec::new(), dropped: 0, given: 0 })
    }

    fn refill(&mut self) -> io::Result<()> {
        const INPUT: usize = 4 * BLOCK;
        const STEP: usize = BLOCK + 3 * SPAN;
        let old = self.out.len().saturating_sub(BLOCK);
        self.out.drain(..old);
        self.out.reserve(4 * BLOCK);
        (self.dropped, self.given) = (self.dropped + old, self.given - old);
        self.rest.by_ref().take((INPUT - self.input.len()) as u64).read_to_end(&mut self.input)?;
        let (mut input, margin) = (Some(&self.input[..]), if self.input.len() < INPUT { 0 } else { STEP });
        while let Some(elements) = input.filter(|input| input.len() > margin && self.out.len() < 4 * BLOCK) {
            input = self.pace.step(elements, &mut self.out, self.length - self.dropped);
        }
        match input.map(<[u8]>::len).filter(|_| (self.given + 1..=self.length - self.dropped).contains(&self.out.len()))
        {
            Some(left) => drop(self.input.drain(..self.input.len() - left)),
            None => {
                self.input.clear();
                self.start.read_to_end(&mut self.input)?;
                self.out = decompress(&std::mem::take(&mut self.input)).ok_or_else(invalid)?;
                self.given += std::mem::take(&mut self.dropped);
            }
        }
        Ok(())
    }
}

impl<R: Read + Clone> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.given == self.out.len() && self.dropped + self.given < self.length {
            self.refill()?;
        }
        (&self.out[self.given..]).read(buffer).inspect(|count| self.given += count)
    }
}

pub(super) fn invalid() -> io::Error {
    io::Error::other("a page is not valid Snappy")
}

/// Decodes 8-byte numbers that differ from the one before in their low byte alone, as ids do, and says how many bytes
/// those took. It always leaves some. Taken one by one, each of their copies would wait for the last to be stored.
fn counting_numbers(input: &[u8], out: &mut Vec<u8>, limit: usize) -> usize {
    let Some(high) = out.last_chunk().map(|last| u64::from_le_bytes(*last) & !0xff) else { return 0 };
    let (start, pairs) = (out.len(), input[..input.len() - 1].as_chunks::<4>().0);
    for pair in pairs.iter().take(limit.saturating_sub(start) / 8) {
        // A literal of one byte, and a copy of seven from eight back.
        let &[0, low, 0x0d, 8] = pair else { break };
        out.extend_from_slice(&(high | u64::from(low)).to_le_bytes());
    }
    (out.len() - start) / 2
}

/// Decodes the first element of `input`, which may fill `out` up to `limit`, and gives the rest.
fn any_element<'a>(input: &'a [u8], out: &mut Vec<u8>, limit: usize) -> Option<&'a [u8]> {
    let (&tag, rest) = input.split_first()?;
    let Tag { distance, length, .. } = TAGS[usize::from(tag)];
    let extra = [length.saturating_sub(60), 1, 2, 4][usize::from(tag & 3)];
    let (number, rest) = rest.split_at_checked(extra.into())?;
    let number = number.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte));
    let room = limit.checked_sub(out.len())?;
    if tag & 3 == 0 {
        let (literal, rest) = rest.split_at_checked(if extra > 0 { number.checked_add(1)? } else { length.into() })?;
        return (literal.len() <= room).then(|| out.extend_from_slice(literal)).and(Some(rest));
    }
    let start = out.len().checked_sub(number + usize::from(distance)).filter(|&start| start < out.len())?;
    let end = out.len() + Some(usize::from(length)).filter(|&length| length <= room)?;
    // A copy may overlap its own output, and then repeats it.
    while out.len() < end {
        out.extend_from_within(start..out.len().min(start + end - out.len()));
    }
    Some(rest)
}

/// Decodes the elements that start in the first [`SPAN`] bytes of `input`, and gives the rest.
#[inline(always)]
fn span<'a, const STEP: usize>(input: &'a [u8], out: &mut Vec<u8>, limit: usize) -> Option<&'a [u8]> {
    // The size of the element that would start at each byte. Finding the next one then takes a single load.
    let (mut sizes, mut read) = ([0; SPAN], 0);
    let size = |tag: u8| 1 + if tag & 3 == 0 { (tag >> 2) + 1 } else { tag & 3 };
    sizes.iter_mut().zip(input).for_each(|(slot, &tag)| *slot = size(tag));
    while read < SPAN.min(input.len()) {
        read = usual_elements::<STEP>(input, &sizes, read, out);
        read = input.len() - any_element(input.get(read..)?, out, limit)?.len();
    }
    Some(&input[read..])
}

/// Decodes elements from `read` on, up to an unusual one, or nearly to the end of `input`, of their `sizes` or of the
/// room in `out`, and says where it stopped. It always leaves some. It moves at least `STEP` bytes for each.
#[inline(always)]
fn usual_elements<const STEP: usize>(input: &[u8], sizes: &[u8; SPAN], mut read: usize, out: &mut Vec<u8>) -> usize {
    let (mut written, base) = (out.len(), out.as_mut_ptr());
    let read_end = input.len().saturating_sub(LONGEST + 1).min(SPAN);
    let written_end = out.capacity().saturating_sub(LONGEST);
    while read < read_end && written < written_end {
        // SAFETY: `input` has more than `LONGEST` bytes after the tag at `read`.
        let (tag, next) = unsafe { (*input.get_unchecked(read), input.as_ptr().add(read + 1)) };
        let (Tag { mask, distance, length }, is_literal) = (TAGS[usize::from(tag)], tag & 3 == 0);
        // SAFETY: as above.
        let number = u32::from_le_bytes(unsafe { next.cast::<[u8; 4]>().read() });
        let (distance, length) = ((number & mask) as usize + usize::from(distance), usize::from(length));
        if distance < length || distance > written {
            break;
        }
        read += usize::from(sizes[read]);
        // SAFETY: either source starts with `length` bytes that are set, and has `LONGEST` within its allocation, as
        // the target does. The surplus bytes are moved untyped, and lie beyond the new length.
        unsafe {
            let source = select_unpredictable(is_literal, next, base.add(written - distance).cast_const());
            let (source, target) = (source.cast::<MaybeUninit<u8>>(), base.add(written).cast::<MaybeUninit<u8>>());
            if length <= STEP { copy(source, target, STEP) } else { copy(source, target, LONGEST) }
        }
        written += length;
    }
    // SAFETY: each element has set its own bytes, within the capacity.
    unsafe { out.set_len(written) };
    read
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(random: &mut fastrand::Rng) -> Vec<u8> {
        let (mut bytes, longest) = (vec![0], [3, 20, 300][random.usize(..3)]);
        for _ in 0..random.usize(..300) {
            let distance = random.usize(1..=bytes.len().min([4, 30, 100_000][bytes.len() % 3]));
            (0..random.usize(..longest)).for_each(|_| bytes.push(bytes[bytes.len() - distance]));
            bytes.extend((0..random.usize(..longest)).map(|_| random.u8(..)));
        }
        let first = random.u64(..1 << 40);
        bytes.extend((first..first + random.u64(..600)).flat_map(u64::to_le_bytes));
        let turn = random.usize(..bytes.len()) * random.usize(..2);
        bytes.rotate_right(turn);
        bytes
    }

    #[test]
    fn sound_and_damaged_pages_fare_as_they_do_with_snap() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..300 {
            let bytes = sample(&mut random);
            let mut page = snap::raw::Encoder::new().compress_vec(&bytes).unwrap();
            assert_eq!(decompress(&page), Some(bytes));
            for _ in 0..5 {
                // The length at the start is left alone, since `snap` would allocate whatever it says.
                let at = random.usize(..page.len()).max(page.len().min(3) - 1);
                page[at] = random.u8(..);
                assert_eq!(decompress(&page), snap::raw::Decoder::new().decompress_vec(&page).ok());
            }
        }
    }

    #[test]
    fn a_piece_at_a_time_gives_the_same_bytes_in_little_memory() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut bytes = Vec::from_iter((0..60).flat_map(|_| sample(&mut random)));
        bytes.extend((0..3 * BLOCK).map(|_| random.u8(..)).chain((0..99_000_u64).flat_map(u64::to_le_bytes)));
        bytes.resize(bytes.len() + 30 * BLOCK, 7);
        let read = |page: &[u8]| {
            let (mut decoder, mut out) = (Decoder::new(page)?, Vec::new());
            decoder.read_to_end(&mut out).map(|_| (out, decoder.out.capacity()))
        };
        let page = snap::raw::Encoder::new().compress_vec(&bytes).unwrap();
        let (out, held) = read(&page).unwrap();
        assert!(out == bytes && held < 12 * BLOCK);
        assert!(read(&page[..page.len() - 3]).is_err());

        // A last copy, of the first four bytes, reaches beyond what is held.
        let mut far = Vec::new();
        crate::write::put_varint(bytes.len() + 4, &mut far);
        far.extend(
            [super::super::varint(&page).unwrap().1, &[3 << 2 | 3], &(bytes.len() as u32).to_le_bytes()].concat(),
        );
        assert!(read(&far).unwrap().0 == [&bytes, &bytes[..4]].concat());
    }

    #[test]
    fn far_copies_are_read_and_impossible_lengths_are_not() {
        assert_eq!(decompress(&[5, 1 << 2, b'a', b'b', 2 << 2 | 3, 2, 0, 0, 0]).unwrap(), b"ababa");
        assert_eq!(decompress(&[0]).unwrap(), b"");
        assert_eq!(decompress(&[0xff, 0xff, 0xff, 0xff, 0x0f, 0, 0]), None);
    }
}
