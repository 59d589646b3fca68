//! Builds columns of strings from values that come one at a time.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use arrow::array::{ByteView, GenericByteViewArray};
use arrow::buffer::Buffer;
use arrow::datatypes::ByteViewType;
use millrun_engine::INLINE;

/// As Arrow's builder, but with no branch on the length of a short value, which words would mispredict.
pub struct ViewBuilder<T> {
    views: Vec<u128>,
    long: Vec<u8>,
    kind: PhantomData<T>,
}

impl<T> Default for ViewBuilder<T> {
    fn default() -> Self {
        ViewBuilder { views: Vec::new(), long: Vec::new(), kind: PhantomData }
    }
}

impl<T: ByteViewType> ViewBuilder<T> {
    /// Adds a value.
    ///
    /// # Panics
    /// If the values since the last [`ViewBuilder::finish`] come to 4 GiB.
    #[inline(always)]
    pub fn append_value(&mut self, value: &T::Native) {
        let bytes: &[u8] = value.as_ref();
        let view = if (1..=INLINE).contains(&bytes.len()) { short_view(bytes) } else { self.other_view(bytes) };
        self.views.push(view);
    }

    #[inline(never)]
    fn other_view(&mut self, bytes: &[u8]) -> u128 {
        let offset = self.long.len();
        assert!(u32::try_from(offset + bytes.len()).is_ok(), "a batch has 4 GiB of strings");
        self.long.extend_from_slice(bytes);
        view_of(bytes, 0, offset as u32)
    }

    /// Takes the values so far.
    pub fn finish(&mut self) -> GenericByteViewArray<T> {
        let next = Vec::with_capacity(self.views.len());
        let (views, long) = (std::mem::replace(&mut self.views, next), std::mem::take(&mut self.long));
        // SAFETY: each view is of a whole value of the type, which is within it or in the one buffer.
        unsafe { GenericByteViewArray::new_unchecked(views.into(), vec![Buffer::from_vec(long)].into(), None) }
    }
}

/// The view of `bytes`, which if they are long lie at this `offset` of this `buffer`.
#[inline(always)]
pub(crate) fn view_of(bytes: &[u8], buffer: u32, offset: u32) -> u128 {
    match *bytes {
        [] => 0,
        [a, b, c, d, ..] if bytes.len() > INLINE => {
            let prefix = u32::from_le_bytes([a, b, c, d]);
            ByteView { length: bytes.len() as u32, prefix, buffer_index: buffer, offset }.as_u128()
        }
        _ => short_view(bytes),
    }
}

/// The view of 1 to 12 bytes, from loads that overlap so as to stay within them.
#[inline(always)]
fn short_view(bytes: &[u8]) -> u128 {
    let len = bytes.len();
    let byte = |at: usize| u32::from(bytes[at]) << (8 * (at % 4));
    let whole = select_unpredictable(len >= 4, bytes, &[0; 4]);
    let word = |at: usize| {
        let start = at.min(whole.len() - 4);
        // SAFETY: `whole` has at least four bytes, so it has four from `start`.
        let loaded = u32::from_le_bytes(unsafe { whole.as_ptr().add(start).cast::<[u8; 4]>().read() });
        (u64::from(loaded) >> (8 * (at - start).min(4))) as u32
    };
    let first = select_unpredictable(len >= 4, word(0), byte(0) | byte(len / 2) | byte(len - 1));
    len as u128 | u128::from(first) << 32 | u128::from(word(4)) << 64 | u128::from(word(8)) << 96
}

#[cfg(test)]
mod tests {
    use arrow::array::{Array, StringViewArray};

    use super::*;

    #[test]
    fn values_of_every_length_are_as_arrow_builds_them() {
        let values: Vec<&str> = (0..=20).map(|len| &"abcdefghijklmnopqrstuvwxyz"[len % 5..][..len]).collect();
        let mut builder = ViewBuilder::default();
        values.iter().for_each(|value| builder.append_value(*value));
        let built: StringViewArray = builder.finish();
        built.to_data().validate_full().unwrap();
        assert_eq!(built, StringViewArray::from(values));
    }
}
