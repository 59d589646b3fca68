//! A column's dictionary, once it is decoded.

use std::sync::{Arc, OnceLock};

use arrow::buffer::{Buffer, ScalarBuffer};
use arrow::datatypes::ArrowNativeType;
use millrun_engine::{highest, mapped};

use crate::Outcome;

/// The dictionaries of numbers in one row group, which the readers of its parts decode only once between them.
#[derive(Clone)]
pub struct SharedDictionaries(pub(super) Vec<Shared>);

/// The entries of one dictionary, or why it can't be decoded.
pub(super) type Shared = Arc<OnceLock<Result<Buffer, String>>>;

impl SharedDictionaries {
    /// For readers of the same `columns` columns.
    pub fn new(columns: usize) -> SharedDictionaries {
        SharedDictionaries((0..columns).map(|_| Shared::default()).collect())
    }
}

/// The bits that a tiny entry has.
const TINY_BITS: usize = 4;

pub(super) struct Dictionary<T: ArrowNativeType> {
    pub entries: ScalarBuffer<T>,
    /// All entries in one word, if they are few and tiny, as ratings and months are. Vectors can then look them up.
    packed: Option<u64>,
}

impl<T: ArrowNativeType> Dictionary<T> {
    pub fn new(entries: ScalarBuffer<T>) -> Self {
        let pack = |high: u64, entry: &T| {
            Some(high << TINY_BITS | entry.to_usize().filter(|entry| entry >> TINY_BITS == 0)? as u64)
        };
        let are_few = entries.len() * TINY_BITS <= u64::BITS as usize;
        Dictionary { packed: are_few.then(|| entries.iter().try_rfold(0, pack)).flatten(), entries }
    }

    /// Fails unless it has an entry for each of `codes`.
    pub fn check(&self, codes: &[u32]) -> Outcome<()> {
        let is_known = codes.is_empty() || (highest(codes) as usize) < self.entries.len().min(i32::MAX as usize);
        if is_known { Ok(()) } else { Err("a page has a code that is not in its dictionary".into()) }
    }

    /// Appends the entry of each of `codes` to `items`.
    pub fn look_up(&self, codes: &[u32], items: &mut Vec<T>) -> Outcome<()> {
        self.check(codes)?;
        let entries = &self.entries[..];
        match self.packed.filter(|_| items.is_empty() && !codes.is_empty()) {
            Some(packed) => {
                let entry = move |code: u32| {
                    packed.wrapping_shr(code.wrapping_mul(TINY_BITS as u32)) as usize % (1 << TINY_BITS)
                };
                *items = mapped(codes, |code| T::usize_as(entry(code)));
            }
            // SAFETY: every code was just checked to be an index of the entries.
            None => items.extend(codes.iter().map(|&code| unsafe { *entries.get_unchecked(code as usize) })),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_give_their_entries_whether_or_not_those_are_tiny() {
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..300 {
            let (count, end) = (random.u32(1..19), [2, 16, 17, u64::MAX][round % 4]);
            let entries = Vec::from_iter((0..count).map(|_| random.u64(..end)));
            let codes = Vec::from_iter((0..random.usize(..100)).map(|_| random.u32(..count)));
            let (dictionary, mut items) = (Dictionary::new(entries.clone().into()), Vec::new());
            dictionary.look_up(&codes, &mut items).unwrap();
            assert_eq!(items, Vec::from_iter(codes.iter().map(|&code| entries[code as usize])));
            assert!(dictionary.look_up(&[count], &mut Vec::new()).is_err());
        }
    }
}
