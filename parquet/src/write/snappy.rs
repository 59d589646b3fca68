//! Snappy, with a short cut for pages of 8-byte numbers that lie near each other, as ids and times do.

use crate::Outcome;

/// A number may differ from the one before in this many low bytes: a copy of the others must be four or more.
const MOST_LOW_BYTES: usize = 4;
/// How many of a page's last numbers decide how it is compressed.
const SAMPLE: usize = 256;

pub(super) fn compress(page: &[u8]) -> Outcome<Vec<u8>> {
    // Values are at the end of a page.
    let (head, numbers) = page.split_at(page.len().min(8 + page.len() % 8));
    let numbers = numbers.as_chunks().0;
    let mut packed = match head.last_chunk().filter(|_| are_near(numbers)) {
        Some(before) => near_numbers(head, u64::from_le_bytes(*before), numbers),
        None => snap::raw::Encoder::new().compress_vec(page)?,
    };
    packed.shrink_to_fit();
    Ok(packed)
}

/// How many of the low bytes of `number` must be given, if the others are taken from the one `before`.
fn low_bytes(before: u64, number: u64) -> usize {
    8 - (before ^ number).leading_zeros() as usize / 8
}

/// Whether nearly all of a sample are near the one before. Equal ones make runs, which a search packs better.
fn are_near(numbers: &[[u8; 8]]) -> bool {
    let Some(sample) = numbers.last_chunk::<SAMPLE>() else { return false };
    let sample = sample.map(u64::from_le_bytes);
    let near = sample.windows(2).filter(|pair| (1..=MOST_LOW_BYTES).contains(&low_bytes(pair[0], pair[1])));
    near.count() >= SAMPLE - SAMPLE / 16
}

/// Each number becomes a literal of its low bytes and a copy of the rest, without a search or a branch.
fn near_numbers(head: &[u8], mut before: u64, numbers: &[[u8; 8]]) -> Vec<u8> {
    let literal = |length: usize| (length as u8 - 1) << 2;
    let mut out = Vec::new();
    super::put_varint(head.len() + size_of_val(numbers), &mut out);
    out.push(literal(head.len()));
    out.extend_from_slice(head);
    let mut end = out.len();
    out.resize(end + 9 * numbers.len() + 2, 0);
    for bytes in numbers {
        let number = u64::from_le_bytes(*bytes);
        let low = low_bytes(std::mem::replace(&mut before, number), number).max(1);
        let (low, copy_bytes) = std::hint::select_unpredictable(low <= MOST_LOW_BYTES, (low, 2), (8, 0));
        let room = &mut out[end..end + 11];
        room[0] = literal(low);
        room[1..9].copy_from_slice(bytes);
        // A copy of 4 to 7 bytes from 8 back.
        room[1 + low..][..2].copy_from_slice(&[(MOST_LOW_BYTES.saturating_sub(low) as u8) << 2 | 1, 8]);
        end += 1 + low + copy_bytes;
    }
    out.truncate(end);
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_back_whatever_their_steps_and_near_ones_shrink() {
        let mut random = fastrand::Rng::with_seed(6);
        for round in 0..200 {
            let (mut number, count, bits) = (random.u64(..), random.usize(..2000), round % 40);
            let mut page: Vec<u8> = (0..random.usize(..20)).map(|_| random.u8(..)).collect();
            for _ in 0..count {
                let step = [random.u64(..), 0].get(random.usize(..100)).copied();
                number = number.wrapping_add(step.unwrap_or(random.u64(1..=1 << bits)));
                page.extend(number.to_le_bytes());
            }
            let packed = compress(&page).unwrap();
            assert_eq!(snap::raw::Decoder::new().decompress_vec(&packed).unwrap(), page);
            assert!(bits > 4 || packed.len() < 5 * count + 40, "{} bytes for {count}", packed.len());
        }
    }
}
