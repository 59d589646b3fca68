//! Finds the words of a text, 64 bytes at a time.

const BLOCK: usize = 64;

/// Appends the spaces that a text must have after it: at least one, and then up to a whole block.
pub fn pad(text: &mut Vec<u8>) {
    text.resize((text.len() + 1).next_multiple_of(BLOCK), b' ');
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

/// The room that [`write_places`] needs: a place for each bit, and eight to spare.
const PLACES_ROOM: usize = 72;

/// The places of the set bits of each byte.
static PLACES: [[u32; 8]; 256] = {
    let mut places = [[0; 8]; 256];
    let mut index = 0;
    while index < 256 * 8 {
        let (byte, place) = (index / 8, index % 8);
        places[byte][(byte & ((1_usize << place) - 1)).count_ones() as usize] = place as u32;
        index += 1;
    }
    places
};

/// Writes `offset` plus the place of each set bit to the front of `out`, and anything behind those.
#[inline(always)]
fn write_places(bits: u64, offset: u32, out: &mut [u32; PLACES_ROOM]) {
    // Writing eight places for each byte, of which the next byte's overwrite the spare ones, takes no branch.
    let mut found = 0;
    for (eighth, byte) in (0..).zip(bits.to_le_bytes()) {
        let places = &PLACES[usize::from(byte)];
        let places: [u32; 8] = std::array::from_fn(|index| places[index] + (offset + 8 * eighth));
        out[found..found + 8].copy_from_slice(&places);
        found += byte.count_ones() as usize;
    }
}

#[inline(always)]
fn edges_with(text: &[u8], edges: &mut Vec<u32>, spaces: impl Fn(&[u8; BLOCK]) -> u64) {
    let mut count = 0;
    let mut after_space = 1;
    for (index, block) in text.as_chunks::<BLOCK>().0.iter().enumerate() {
        if edges.len() < count + PLACES_ROOM {
            edges.resize(2 * (count + PLACES_ROOM), 0);
        }
        let spaces = spaces(block);
        let changes = spaces ^ (spaces << 1 | after_space);
        after_space = spaces >> 63;
        write_places(changes, (index * BLOCK) as u32, &mut edges[count..count + PLACES_ROOM].as_chunks_mut().0[0]);
        count += changes.count_ones() as usize;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vector_scan_agrees_with_the_portable_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (limit, length) = ([2, 40, 255][random.usize(..3)], random.usize(2..40));
            let byte = |_| if random.usize(..length) == 0 { b' ' } else { random.u8(..=limit) };
            let mut text: Vec<u8> = (0..500).map(byte).collect();
            pad(&mut text);
            let (mut chosen, mut portable) = (Vec::new(), Vec::new());
            find_edges(&text, &mut chosen);
            edges_with(&text, &mut portable, portable_spaces);
            assert_eq!(chosen, portable);
        }
    }
}
