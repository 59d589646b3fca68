//! Plainly encoded values, and the arrays that they become.

use std::io::BufRead;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BinaryViewArray, make_array, make_view};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use bytes::{Buf, Bytes};
use millrun_engine::INLINE;

use super::cut_off;
use super::large::{self, Stream};
use crate::Outcome;

/// The values of one type.
pub(super) trait Values: Send + 'static {
    /// What an array has for each of them.
    type Item: ArrowNativeType;
    /// Whether an item means the same to any reader, which a view of one reader's buffers does not.
    const ITEMS_STAND_ALONE: bool;

    /// Moves `count` values from the front of `page` to `out`.
    fn read(&mut self, page: &mut Bytes, count: usize, out: &mut Vec<Self::Item>) -> Outcome<()>;

    /// The bytes of the next `count` values of a large `page`, and their number. Strings stop short at the page's end, or
    /// once they have `enough` bytes.
    fn fetch(&self, page: &mut Stream, count: usize, enough: usize) -> Outcome<(Bytes, usize)>;

    /// Says that the items so far are the dictionary's, and so may come again in every array.
    fn keep(&mut self) {}

    /// The array of `items`, which were read since the last array or are the dictionary's.
    fn array(&mut self, items: Vec<Self::Item>, nulls: Option<NullBuffer>) -> Outcome<ArrayRef>;
}

/// Values of this type, which the function makes of `N` bytes each.
pub(super) struct Numbers<F, const N: usize>(pub DataType, pub F);

impl<T: ArrowNativeType, F: Fn([u8; N]) -> T + Send + 'static, const N: usize> Values for Numbers<F, N> {
    type Item = T;
    const ITEMS_STAND_ALONE: bool = true;

    fn read(&mut self, page: &mut Bytes, count: usize, out: &mut Vec<T>) -> Outcome<()> {
        out.extend(page.as_chunks().0.get(..count).ok_or_else(cut_off)?.iter().map(|&bytes| self.1(bytes)));
        page.advance(count * N);
        Ok(())
    }

    fn fetch(&self, page: &mut Stream, count: usize, _: usize) -> Outcome<(Bytes, usize)> {
        let mut bytes = Vec::with_capacity(count * N);
        large::append(page, count * N, &mut bytes).map(|()| (bytes.into(), count))
    }

    fn array(&mut self, items: Vec<T>, nulls: Option<NullBuffer>) -> Outcome<ArrayRef> {
        let builder = ArrayData::builder(self.0.clone()).len(items.len()).nulls(nulls);
        Ok(make_array(builder.add_buffer(Buffer::from_vec(items)).build()?))
    }
}

/// Text or bytes, as views of the pages.
pub(super) struct Strings {
    is_text: bool,
    buffers: Vec<Buffer>,
    kept: usize,
}

impl Strings {
    pub fn new(is_text: bool) -> Strings {
        Strings { is_text, buffers: Vec::new(), kept: 0 }
    }
}

impl Values for Strings {
    type Item = u128;
    const ITEMS_STAND_ALONE: bool = false;

    fn read(&mut self, page: &mut Bytes, count: usize, out: &mut Vec<u128>) -> Outcome<()> {
        let (buffer, bytes) = (self.buffers.len() as u32, &page[..]);
        let value = |at: usize| {
            let (length, rest) = bytes.get(at..)?.split_first_chunk()?;
            rest.get(..u32::from_le_bytes(*length) as usize)
        };
        out.reserve(count.min(bytes.len() / 4));
        let (alike, mut longest) = short_and_alike(bytes, count, out);
        let mut at = alike * (4 + longest);
        for _ in alike..count {
            let value = value(at).ok_or_else(cut_off)?;
            // The length and the bytes after it are laid out as in a view.
            out.push(match bytes[at..].first_chunk().map(|start| u128::from_le_bytes(*start)) {
                Some(start) if value.len() <= INLINE => start & SHORT_VIEWS[value.len()],
                Some(start) => u128::from(start as u64) | u128::from(buffer) << 64 | (at as u128 + 4) << 96,
                None => make_view(value, buffer, at as u32 + 4),
            });
            (at, longest) = (at + 4 + value.len(), longest.max(value.len()));
        }
        if self.is_text && !is_text(&bytes[..at], longest) {
            return Err("a text column has bytes that are not UTF-8".into());
        }
        if longest > INLINE {
            self.buffers.push(page.clone().into());
        }
        page.advance(at);
        Ok(())
    }

    fn fetch(&self, page: &mut Stream, count: usize, enough: usize) -> Outcome<(Bytes, usize)> {
        let (mut bytes, mut fetched) = (Vec::new(), 0);
        while fetched < count && bytes.len() < enough && !page.fill_buf()?.is_empty() {
            fetched += 1;
            let length = large::length(page)?;
            bytes.extend_from_slice(&length.to_le_bytes());
            large::append(page, length as usize, &mut bytes)?;
        }
        // A batch's memory is counted by the length of such a buffer.
        bytes.shrink_to_fit();
        Ok((bytes.into(), fetched))
    }

    fn keep(&mut self) {
        self.kept = self.buffers.len();
    }

    fn array(&mut self, views: Vec<u128>, nulls: Option<NullBuffer>) -> Outcome<ArrayRef> {
        let buffers = self.buffers.as_slice().into();
        self.buffers.truncate(self.kept);
        // SAFETY: `read` made each view, of bytes that are within it or in these buffers; a null is the empty view.
        let bytes = unsafe { BinaryViewArray::new_unchecked(views.into(), buffers, nulls) };
        // SAFETY: `read` checked that text is UTF-8.
        Ok(if self.is_text { Arc::new(unsafe { bytes.to_string_view_unchecked() }) } else { Arc::new(bytes) })
    }
}

/// Appends the views of up to `count` leading values that are short and of one length, as codes and ids tend to be,
/// and gives their number and that length. None has to wait for the length of the one before it.
fn short_and_alike(values: &[u8], count: usize, out: &mut Vec<u128>) -> (usize, usize) {
    let first = values.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
    let Some(length) = first.filter(|&length| length <= INLINE) else { return (0, 0) };
    // The last few are left, since a view is loaded whole.
    let starts = values.windows(16).step_by(4 + length).take(count);
    let alike = starts.take_while(|start| start[..4] == values[..4]).count();
    let start = |row: usize| u128::from_le_bytes(values[row * (4 + length)..][..16].as_chunks().0[0]);
    let mask = SHORT_VIEWS[length];
    out.extend((0..alike).map(|row| start(row) & mask));
    (alike, length)
}

/// Whether each of these plain `values` is UTF-8. With ASCII in place of their lengths, no character can span two of
/// them, and one check does for all.
fn is_text(values: &[u8], longest: usize) -> bool {
    if longest < 0x80 {
        return simdutf8::basic::from_utf8(values).is_ok();
    }
    let (mut blanked, mut at) = (values.to_vec(), 0);
    while let Some(length) = values[at..].first_chunk() {
        blanked[at..at + 4].fill(0);
        at += 4 + u32::from_le_bytes(*length) as usize;
    }
    simdutf8::basic::from_utf8(&blanked).is_ok()
}

/// For each length up to 12, the bits of a view that hold the length and the bytes.
const SHORT_VIEWS: [u128; 13] = {
    let mut masks = [0; 13];
    let mut length = 0;
    while length < masks.len() {
        masks[length] = u128::MAX >> (8 * (INLINE - length));
        length += 1;
    }
    masks
};
