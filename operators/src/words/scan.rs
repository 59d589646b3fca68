//! Finds the words of a text, 64 bytes at a time, and makes a string view of each.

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
    edges_with(text, edges, portable_spaces);
}

#[inline(always)]
fn edges_with(text: &[u8], edges: &mut Vec<u32>, spaces: impl Fn(&[u8; BLOCK]) -> u64) {
    let mut count = 0;
    let mut after_space = 1;
    for (index, block) in text.as_chunks::<BLOCK>().0.iter().enumerate() {
        if edges.len() < count + BLOCK + 8 {
            edges.resize(2 * count + 2 * BLOCK, 0);
        }
        let spaces = spaces(block);
        let mut changes = spaces ^ (spaces << 1 | after_space);
        after_space = spaces >> 63;
        let found = changes.count_ones() as usize;
        // Writing more than were found, in fixed steps, avoids a mispredicted branch for each block.
        let mut write = |slots: &mut [u32]| {
            for slot in slots {
                *slot = (index * BLOCK) as u32 + changes.trailing_zeros();
                changes &= changes.wrapping_sub(1);
            }
        };
        let slots = &mut edges[count..count + BLOCK + 8];
        write(&mut slots[..28]);
        if found > 28 {
            write(&mut slots[28..40]);
            if found > 40 {
                write(&mut slots[40..BLOCK]);
            }
        }
        count += found;
    }
    edges.truncate(count);
}

fn portable_spaces(block: &[u8; BLOCK]) -> u64 {
    let flags = block.map(|byte| u8::from(byte == b' ' || (b'\t'..=b'\r').contains(&byte)));
    let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks::<8>().0.iter().enumerate().fold(0, |mask, (index, eight)| mask | gather(eight) << (8 * index))
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx2,bmi1,popcnt")]
    pub fn find_edges(text: &[u8], edges: &mut Vec<u32>) {
        // Each white space byte stands at the index of its low four bits.
        let spaces = _mm256_broadcastsi128_si256(_mm_setr_epi8(32, 0, 0, 0, 0, 0, 0, 0, 0, 9, 10, 11, 12, 13, 0, 0));
        let half = |bytes: &[u8]| {
            // SAFETY: both halves of a block have 32 bytes, and the load needs no alignment.
            let bytes = unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) };
            u64::from(_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_shuffle_epi8(spaces, bytes))) as u32)
        };
        super::edges_with(text, edges, |block| half(&block[..32]) | half(&block[32..]) << 32);
    }
}

/// For each length, the bits of a view that hold the word's own bytes: all of a short word, or four of a long one.
const KEEP: [u128; 14] = {
    let mut masks = [0; 14];
    let mut len = 0;
    while len < 14 {
        masks[len] = ((1 << (8 * if len > 12 { 4 } else { len })) - 1) << 32;
        len += 1;
    }
    masks
};

/// The view of the word at `start..end` of a padded `text`, which is to be the array's first buffer.
#[inline(always)]
pub fn view(text: &[u8], start: u32, end: u32) -> u128 {
    let len = end - start;
    let loaded = text[start as usize - LEAD..].first_chunk().map_or(0, |bytes| u128::from_le_bytes(*bytes));
    let offset = std::hint::select_unpredictable(len > 12, start, 0);
    loaded & KEEP[len.min(13) as usize] | u128::from(len) | u128::from(offset) << 96
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vector_scan_agrees_with_the_portable_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let limit = [2, 40, 255][random.usize(..3)];
            let byte = |_| if random.bool() { b' ' } else { random.u8(..=limit) };
            let mut text: Vec<u8> = (0..500).map(byte).collect();
            pad(&mut text);
            let (mut chosen, mut portable) = (Vec::new(), Vec::new());
            find_edges(&text, &mut chosen);
            edges_with(&text, &mut portable, portable_spaces);
            assert_eq!(chosen, portable);
        }
    }
}
