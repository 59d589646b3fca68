//! Finds the words of a text, 64 bytes at a time, and makes a string view of each.

use millrun_engine::INLINE;

/// The spaces that a text must have before it, so that a view can be loaded in one piece.
pub const LEAD: usize = 4;
const BLOCK: usize = 64;

/// Appends the spaces that a text must have after it: whole blocks, and room for the last view's load.
pub fn pad(text: &mut Vec<u8>) {
    text.resize((text.len() + 16).next_multiple_of(BLOCK), b' ');
}

/// Fills `edges` with the start and the end of each run of bytes that are not ASCII white space.
pub fn find_edges(text: &[u8], edges: &mut Vec<u32>) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("popcnt") {
        // SAFETY: the processor has these features.
        return unsafe { avx2::find_edges(text, edges) };
    }
    edges_with(text, edges, portable_spaces, portable_widen);
}

/// The places of the set bits of each byte.
const PLACES: [[u8; 8]; 256] = {
    let mut places = [[0; 8]; 256];
    let mut index = 0;
    while index < 256 * 8 {
        let (byte, place) = (index / 8, index % 8);
        places[byte][(byte & ((1_usize << place) - 1)).count_ones() as usize] = place as u8;
        index += 1;
    }
    places
};

/// `widen` adds an offset to eight places.
#[inline(always)]
fn edges_with(
    text: &[u8],
    edges: &mut Vec<u32>,
    spaces: impl Fn(&[u8; BLOCK]) -> u64,
    widen: impl Fn(&[u8; 8], u32) -> [u32; 8],
) {
    let mut count = 0;
    let mut after_space = 1;
    for (index, block) in text.as_chunks::<BLOCK>().0.iter().enumerate() {
        if edges.len() < count + BLOCK + 8 {
            edges.resize(2 * count + 2 * BLOCK, 0);
        }
        let spaces = spaces(block);
        let changes = spaces ^ (spaces << 1 | after_space);
        after_space = spaces >> 63;
        // Writing eight edges for each byte, of which the next byte's overwrite the spare ones, takes no branch.
        let (slots, mut found) = (&mut edges[count..count + BLOCK + 8], 0);
        for (eighth, byte) in changes.to_le_bytes().into_iter().enumerate() {
            let places = widen(&PLACES[usize::from(byte)], (index * BLOCK + 8 * eighth) as u32);
            slots[found..found + 8].copy_from_slice(&places);
            found += byte.count_ones() as usize;
        }
        count += found;
    }
    edges.truncate(count);
}

fn portable_widen(places: &[u8; 8], offset: u32) -> [u32; 8] {
    places.map(|place| u32::from(place) + offset)
}

fn portable_spaces(block: &[u8; BLOCK]) -> u64 {
    let flags = block.map(|byte| u8::from(byte == b' ' || (b'\t'..=b'\r').contains(&byte)));
    let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks::<8>().0.iter().enumerate().fold(0, |mask, (index, eight)| mask | gather(eight) << (8 * index))
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::LEAD;

    #[target_feature(enable = "avx2,bmi1,popcnt")]
    pub fn find_edges(text: &[u8], edges: &mut Vec<u32>) {
        // Each white space byte stands at the index of its low four bits.
        let spaces = _mm256_broadcastsi128_si256(_mm_setr_epi8(32, 0, 0, 0, 0, 0, 0, 0, 0, 9, 10, 11, 12, 13, 0, 0));
        let half = |bytes: &[u8]| {
            // SAFETY: both halves of a block have 32 bytes, and the load needs no alignment.
            let bytes = unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) };
            u64::from(_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_shuffle_epi8(spaces, bytes))) as u32)
        };
        let widen = |places: &[u8; 8], offset: u32| {
            let places = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*places)));
            // SAFETY: both are 32 bytes, of which any are valid.
            unsafe { transmute::<__m256i, [u32; 8]>(_mm256_add_epi32(places, _mm256_set1_epi32(offset as i32))) }
        };
        super::edges_with(text, edges, |block| half(&block[..32]) | half(&block[32..]) << 32, widen);
    }

    /// As [`super::view`], for two words.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn two_views(text: &[u8], words: &[[u32; 2]; 2]) -> [u128; 2] {
        let last = text.len() - 16;
        let [first, second] = words.map(|[start, _]| text[(start as usize).wrapping_sub(LEAD).min(last)..].as_ptr());
        // SAFETY: `text` has 16 bytes from each pointer, `words` is 16 bytes, and the loads need no alignment.
        let (loaded, edges) = unsafe {
            (
                _mm256_loadu2_m128i(second.cast(), first.cast()),
                _mm256_cvtepu32_epi64(_mm_loadu_si128(words.as_ptr().cast())),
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
        unsafe { transmute(_mm256_blendv_epi8(own, long, is_long)) }
    }

    #[target_feature(enable = "avx2")]
    pub fn views(text: &[u8], words: &[[u32; 2]]) -> Vec<u128> {
        assert!(text.len() >= 16);
        let (pairs, rest) = words.as_chunks::<2>();
        let mut views = Vec::with_capacity(pairs.len() + 1);
        for (slot, pair) in views.spare_capacity_mut().iter_mut().zip(pairs) {
            slot.write(two_views(text, pair));
        }
        // SAFETY: each pair has written one element.
        unsafe { views.set_len(pairs.len()) };
        let mut views = views.into_flattened();
        views.extend(rest.iter().map(|&[start, end]| super::view(text, start, end)));
        views
    }
}

/// For each length, the bits of a view that hold the word's own bytes: all of a short word, or four of a long one.
const KEEP: [u128; 14] = {
    let mut masks = [0; 14];
    let mut len = 0;
    while len < 14 {
        masks[len] = ((1 << (8 * if len > INLINE { 4 } else { len })) - 1) << 32;
        len += 1;
    }
    masks
};

/// The views of the words at `start..end` of a padded `text`, which is to be the array's first buffer.
pub fn views(text: &[u8], words: &[[u32; 2]]) -> Vec<u128> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has this feature.
        return unsafe { avx2::views(text, words) };
    }
    words.iter().map(|&[start, end]| view(text, start, end)).collect()
}

#[inline(always)]
fn view(text: &[u8], start: u32, end: u32) -> u128 {
    let len = end - start;
    let loaded = text[start as usize - LEAD..].first_chunk().map_or(0, |bytes| u128::from_le_bytes(*bytes));
    let offset = std::hint::select_unpredictable(len > INLINE as u32, start, 0);
    loaded & KEEP[len.min(13) as usize] | u128::from(len) | u128::from(offset) << 96
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vector_scan_agrees_with_the_portable_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (limit, length) = ([2, 40, 255][random.usize(..3)], random.usize(2..40));
            let byte = |_| if random.usize(..length) == 0 { b' ' } else { random.u8(..=limit) };
            let mut text: Vec<u8> = [b' '; LEAD].into_iter().chain((0..500).map(byte)).collect();
            pad(&mut text);
            let (mut chosen, mut portable) = (Vec::new(), Vec::new());
            find_edges(&text, &mut chosen);
            edges_with(&text, &mut portable, portable_spaces, portable_widen);
            assert_eq!(chosen, portable);
            let words = chosen.as_chunks().0;
            assert_eq!(views(&text, words), Vec::from_iter(words.iter().map(|&[start, end]| view(&text, start, end))));
        }
    }
}
