//! String views of the spans that a scanner has found in a text.

use crate::INLINE;

/// The view of each `[start, end]` of `text`, which is to be the array's first buffer.
pub fn views_of_spans(text: &[u8], spans: &[[u32; 2]]) -> Vec<u128> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has this feature.
        return unsafe { avx2::views(text, spans) };
    }
    spans.iter().map(|&[start, end]| view_of_span(text, start, end)).collect()
}

/// A view is loaded in one piece, from this many bytes before its text.
const LEAD: usize = 4;

/// For each length, the bits of a view that hold the text's own bytes: all of a short one, or four of a long one.
const KEEP: [u128; INLINE + 2] = {
    let mut masks = [0; INLINE + 2];
    let mut len = 0;
    while len < masks.len() {
        masks[len] = ((1 << (8 * if len > INLINE { 4 } else { len })) - 1) << 32;
        len += 1;
    }
    masks
};

#[inline(always)]
fn window(text: &[u8], start: u32) -> Option<&[u8; 16]> {
    text.get((start as usize).wrapping_sub(LEAD)..)?.first_chunk()
}

/// As [`views_of_spans`], for one span.
#[inline(always)]
pub fn view_of_span(text: &[u8], start: u32, end: u32) -> u128 {
    #[cold]
    fn near_an_end(text: &[u8], start: u32, end: u32) -> u128 {
        arrow::array::make_view(&text[start as usize..end as usize], 0, start)
    }
    let Some(loaded) = window(text, start) else { return near_an_end(text, start, end) };
    let len = end - start;
    let offset = std::hint::select_unpredictable(len > INLINE as u32, start, 0);
    u128::from_le_bytes(*loaded) & KEEP[(len as usize).min(INLINE + 1)] | u128::from(len) | u128::from(offset) << 96
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{LEAD, view_of_span};

    /// The views of two `spans`, given the windows of their text.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn two_views(first: &[u8; 16], second: &[u8; 16], spans: &[[u32; 2]; 2]) -> [u128; 2] {
        // SAFETY: each of the three is 16 bytes, and the loads need no alignment.
        let (loaded, edges) = unsafe {
            (
                _mm256_loadu2_m128i(second.as_ptr().cast(), first.as_ptr().cast()),
                _mm256_cvtepu32_epi64(_mm_loadu_si128(spans.as_ptr().cast())),
            )
        };
        let starts = _mm256_shuffle_epi32::<0>(edges);
        let lengths = _mm256_sub_epi32(_mm256_shuffle_epi32::<0xaa>(edges), starts);
        let is_long = _mm256_cmpgt_epi32(lengths, _mm256_setr_epi32(-1, i32::MAX, 12, 12, -1, i32::MAX, 12, 12));
        let places = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
        let counts = _mm256_shuffle_epi8(_mm256_min_epu32(lengths, _mm256_set1_epi32(12)), _mm256_setzero_si256());
        let own = _mm256_and_si256(loaded, _mm256_cmpgt_epi8(counts, places));
        let long = _mm256_blend_epi32::<0x44>(_mm256_blend_epi32::<0x11>(starts, lengths), _mm256_setzero_si256());
        // SAFETY: both are 32 bytes, of which any are valid.
        unsafe { std::mem::transmute(_mm256_blendv_epi8(own, long, is_long)) }
    }

    #[cold]
    #[inline(never)]
    fn one_by_one(text: &[u8], spans: &[[u32; 2]; 2], slot: &mut std::mem::MaybeUninit<[u128; 2]>) {
        slot.write(spans.map(|[start, end]| view_of_span(text, start, end)));
    }

    #[target_feature(enable = "avx2")]
    pub fn views(text: &[u8], spans: &[[u32; 2]]) -> Vec<u128> {
        let (pairs, rest) = spans.as_chunks::<2>();
        let (mut views, windows) = (Vec::with_capacity(pairs.len() + 1), text.len().saturating_sub(15));
        for (slot, pair) in views.spare_capacity_mut().iter_mut().zip(pairs) {
            let (first, second) = ((pair[0][0] as usize).wrapping_sub(LEAD), (pair[1][0] as usize).wrapping_sub(LEAD));
            if first < windows && second < windows {
                // SAFETY: `text` has 16 bytes from each offset.
                let (first, second) =
                    unsafe { (&*text.as_ptr().add(first).cast(), &*text.as_ptr().add(second).cast()) };
                slot.write(two_views(first, second, pair));
            } else {
                one_by_one(text, pair, slot);
            }
        }
        // SAFETY: each pair has written one element.
        unsafe { views.set_len(pairs.len()) };
        let mut views = views.into_flattened();
        views.extend(rest.iter().map(|&[start, end]| view_of_span(text, start, end)));
        views
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_are_those_that_arrow_makes() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..100 {
            let text: Vec<u8> = (0..length).map(|_| random.u8(..)).collect();
            let starts: Vec<u32> = (0..101).map(|_| random.u32(..=length)).collect();
            let spans = Vec::from_iter(starts.iter().map(|&start| [start, length.min(start + random.u32(..20))]));
            let view =
                |&[start, end]: &[u32; 2]| arrow::array::make_view(&text[start as usize..end as usize], 0, start);
            assert_eq!(views_of_spans(&text, &spans), Vec::from_iter(spans.iter().map(view)));
            assert!(spans.iter().all(|span| view_of_span(&text, span[0], span[1]) == view(span)));
        }
    }
}
