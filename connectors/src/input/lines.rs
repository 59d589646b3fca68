//! Decodes plain text, as views into the chunk that it was read in.

use arrow::array::{BinaryViewArray, StringViewArray};
use arrow::buffer::Buffer;
use memchr::{memchr2, memrchr2};
use millrun_engine::{Error, Origin, Result, view_of_span};

use super::cut::count_line_ends;

/// The name of the one column of plain text.
pub const LINE: &str = "line";

/// Bytes that are known to be UTF-8, and short enough for views.
pub(super) struct Utf8(Buffer);

impl Utf8 {
    /// Gives `take` each run of valid lines in `chunk`, and `refuse` each line that is not UTF-8.
    pub fn runs(
        mut chunk: Buffer,
        mut origin: Origin,
        mut take: impl FnMut(Utf8, Origin) -> Result<()>,
        mut refuse: impl FnMut(&[u8], &Origin) -> Result<()>,
    ) -> Result<()> {
        if i32::try_from(chunk.len()).is_err() {
            return Err(Error::Data(format!("{}: a chunk of text is longer than 2 GiB", origin.name)));
        }
        while let Err(error) = simdutf8::compat::from_utf8(&chunk) {
            let fault = error.valid_up_to();
            let start = memrchr2(b'\n', b'\r', &chunk[..fault]).map_or(0, |end| end + 1);
            let end = memchr2(b'\n', b'\r', &chunk[fault..]).map_or(chunk.len(), |length| fault + length);
            if start > 0 {
                take(Utf8(chunk.slice_with_length(0, start)), origin.clone())?;
            }
            origin.line += count_line_ends(&chunk[..start]);
            refuse(&chunk[start..end], &origin)?;
            let next = next_line(&chunk, end).min(chunk.len());
            origin.line += 1;
            origin.offset += next as u64;
            chunk.advance(next);
        }
        if chunk.is_empty() { Ok(()) } else { take(Utf8(chunk), origin) }
    }

    /// All of it as one row.
    pub fn whole(self) -> StringViewArray {
        let views = vec![view_of_span(&self.0, 0, self.0.len() as u32)];
        self.array(views)
    }

    /// One row for each line.
    pub fn lines(self) -> StringViewArray {
        let views = line_views(&self.0);
        self.array(views)
    }

    fn array(self, views: Vec<u128>) -> StringViewArray {
        // SAFETY: each view is of a range of buffer 0, which is UTF-8, bounded by its ends or by ASCII line ends.
        unsafe { StringViewArray::new_unchecked(views.into(), vec![self.0].into(), None) }
    }
}

/// One row for each line of `chunk`, which need not be UTF-8.
pub fn split_lines(chunk: Buffer) -> Result<BinaryViewArray> {
    if i32::try_from(chunk.len()).is_err() {
        return Err(Error::Data("a chunk of text is longer than 2 GiB".into()));
    }
    let views = line_views(&chunk);
    // SAFETY: each view is of a range of buffer 0, whose length fits a view.
    Ok(unsafe { BinaryViewArray::new_unchecked(views.into(), vec![chunk].into(), None) })
}

fn line_views(bytes: &[u8]) -> Vec<u128> {
    let mut views = Vec::with_capacity(count_line_ends(bytes) as usize + 1);
    let mut start = 0;
    let mut add_lines = |base: usize, mut ends: u64| {
        while ends != 0 {
            let end = base + ends.trailing_zeros() as usize;
            ends &= ends - 1;
            // The LF of a CRLF lies before the next line's start.
            if end >= start {
                views.push(view_of_span(bytes, start as u32, end as u32));
                start = next_line(bytes, end);
            }
        }
    };
    let (groups, rest) = bytes.as_chunks::<64>();
    groups.iter().enumerate().for_each(|(index, group)| add_lines(index * 64, line_end_bits(group)));
    add_lines(groups.len() * 64, portable_line_end_bits(rest));
    if start < bytes.len() {
        views.push(view_of_span(bytes, start as u32, bytes.len() as u32));
    }
    views
}

/// The byte offset of each row of `lines` from the [`Origin::offset`] of its packet.
///
/// `lines` must be the [`LINE`] column as it was read, not filtered or sliced.
pub fn line_offsets(lines: &StringViewArray) -> impl Iterator<Item = u64> + '_ {
    let chunk = lines.data_buffers().first().map_or(&[][..], Buffer::as_slice);
    lines.lengths().scan(0, move |start, length| {
        let next = next_line(chunk, *start + length as usize);
        Some(std::mem::replace(start, next) as u64)
    })
}

/// Where the next line starts, after the line end at `end`.
#[inline]
fn next_line(bytes: &[u8], end: usize) -> usize {
    end + 1 + usize::from(bytes.get(end..end + 2) == Some(b"\r\n"))
}

/// One bit for each CR or LF.
#[cfg(target_arch = "x86_64")]
#[inline]
fn line_end_bits(group: &[u8; 64]) -> u64 {
    use std::arch::x86_64::*;

    group.as_chunks::<16>().0.iter().rev().fold(0, |bits, part| {
        // SAFETY: every x86-64 processor has SSE2, and `part` holds the 16 bytes that are loaded.
        let found = unsafe {
            let bytes = _mm_loadu_si128(part.as_ptr().cast());
            let equals = |byte: u8| _mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte as i8));
            _mm_movemask_epi8(_mm_or_si128(equals(b'\n'), equals(b'\r')))
        };
        bits << 16 | found as u64
    })
}

#[cfg(not(target_arch = "x86_64"))]
use portable_line_end_bits as line_end_bits;

#[inline]
fn portable_line_end_bits(group: &[u8]) -> u64 {
    group.iter().enumerate().fold(0, |bits, (index, byte)| bits | u64::from(matches!(byte, b'\n' | b'\r')) << index)
}

#[cfg(test)]
mod tests {
    use arrow::array::Array;

    use super::*;

    #[test]
    fn lines_and_their_offsets_match_a_plain_split() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let pieces = ["a", "é", "\n", "\r", "\r\n", "twelve bytes"];
            let text: String = (0..random.usize(..90)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let lines = Utf8(text.as_bytes().into()).lines();
            lines.to_data().validate_full().unwrap();
            assert_eq!(split_lines(text.as_bytes().into()).unwrap(), lines.clone().to_binary_view());
            let plain = text.replace("\r\n", "\n").replace('\r', "\n");
            assert_eq!(lines.iter().flatten().collect::<Vec<_>>(), plain.lines().collect::<Vec<_>>());
            for (row, offset) in line_offsets(&lines).enumerate() {
                assert!(text[offset as usize..].starts_with(lines.value(row)));
                assert_eq!(count_line_ends(&text.as_bytes()[..offset as usize]), row as u64);
            }
            for group in text.as_bytes().as_chunks::<64>().0 {
                assert_eq!(line_end_bits(group), portable_line_end_bits(group));
            }
            assert_eq!(Utf8(text.as_bytes().into()).whole(), StringViewArray::from(vec![text.as_str()]));
        }
    }

    #[test]
    fn invalid_lines_are_taken_out_whole() {
        let (mut good, mut bad) = (Vec::new(), Vec::new());
        let origin = Origin { name: "a".into(), input: 0, offset: 100, line: 10 };
        let take = |text: Utf8, origin: Origin| {
            good.push((text.whole().value(0).to_string(), origin.offset, origin.line));
            Ok(())
        };
        let refuse = |line: &[u8], origin: &Origin| {
            bad.push((line.to_vec(), origin.line));
            Ok(())
        };
        Utf8::runs(b"a\nb\xff\xff\r\nc\n\xe9".as_slice().into(), origin, take, refuse).unwrap();
        assert_eq!(good, [("a\n".to_string(), 100, 10), ("c\n".to_string(), 107, 12)]);
        assert_eq!(bad, [(b"b\xff\xff".to_vec(), 11), (b"\xe9".to_vec(), 13)]);
    }
}
