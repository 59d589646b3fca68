//! Numbers the groups of rows with any number of key columns.

use arrow::array::{ArrayRef, BinaryViewBuilder};
use arrow::datatypes::DataType;
use millrun_engine::{Result, mapped, vectorized};

use super::coder::{Coder, Numbering};
use super::interner::{Views, short_view};

/// Keys of up to this many bits are packed tightly, so that they can index a table directly.
const TIGHT_BITS: u32 = 22;
/// Up to this many, that table is small enough to make whole at once, and to have bits to spare.
const SMALL_BITS: u32 = 16;
const SHORT_BITS: u32 = 96;

/// Gives each distinct key a number, from 0, in the order in which the keys first appear.
///
/// Each column's values are numbered on their own. With several columns, those numbers are packed into one key.
pub struct Grouper {
    coders: Vec<Coder>,
    packed: Packed,
    any_rows: bool,
    numbers: Vec<Vec<u32>>,
}

impl Grouper {
    /// An empty grouper for keys of these types.
    pub fn new<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<Grouper> {
        let coders: Vec<Coder> = types.into_iter().map(Coder::new).collect::<Result<_>>()?;
        let columns = coders.len();
        Ok(Grouper {
            coders,
            packed: Packed::new(vec![0; columns]),
            any_rows: false,
            numbers: vec![Vec::new(); columns],
        })
    }

    /// The number of groups.
    pub fn count(&self) -> usize {
        match self.coders.as_slice() {
            [] => usize::from(self.any_rows),
            [only] => only.len(),
            _ => self.packed.numbering.interner.len(),
        }
    }

    /// The bytes that it holds.
    pub fn memory(&self) -> usize {
        self.coders.iter().map(Coder::memory).fold(self.packed.numbering.memory(), usize::saturating_add)
    }

    /// Sets `groups` to the group of each of the `rows` rows of `keys`.
    pub fn group(&mut self, keys: &[ArrayRef], rows: usize, groups: &mut Vec<u32>) -> Result<()> {
        groups.resize(rows, 0);
        self.any_rows |= rows > 0;
        match self.coders.as_mut_slice() {
            [] => groups.fill(0),
            [only] => only.encode(&keys[0], groups)?,
            coders => {
                for ((coder, column), numbers) in coders.iter_mut().zip(keys).zip(&mut self.numbers) {
                    numbers.resize(rows, 0);
                    coder.encode(column, numbers)?;
                }
                let needed = coders.iter().map(|coder| usize::BITS - coder.len().saturating_sub(1).leading_zeros());
                self.packed.widen(needed.collect());
                self.packed.number(&self.numbers, groups);
            }
        }
        Ok(())
    }

    /// The keys of `groups`.
    pub fn keys(&self, groups: &[u32]) -> Result<Vec<ArrayRef>> {
        match self.coders.as_slice() {
            [] => Ok(Vec::new()),
            [only] => Ok(vec![only.decode(groups)?]),
            coders => coders.iter().zip(self.packed.unpack(groups)).map(|(coder, n)| coder.decode(&n)).collect(),
        }
    }
}

/// Numbers rows of column numbers, each of a given width in bits.
struct Packed {
    widths: Vec<u32>,
    numbering: Numbering,
}

impl Packed {
    fn new(widths: Vec<u32>) -> Packed {
        let bits: u32 = widths.iter().sum();
        Packed { widths, numbering: if bits <= SMALL_BITS { Numbering::below(1 << bits) } else { Numbering::new() } }
    }

    fn bits(&self) -> u32 {
        self.widths.iter().sum()
    }

    fn shifts(&self) -> impl Iterator<Item = u32> {
        self.widths.iter().scan(0, |shift, width| Some(std::mem::replace(shift, *shift + width)))
    }

    /// Packs all keys anew if a column has outgrown its width.
    fn widen(&mut self, mut needed: Vec<u32>) {
        if needed.iter().zip(&self.widths).all(|(needed, width)| needed <= width) {
            return;
        }
        let bits: u32 = needed.iter().sum();
        if bits > TIGHT_BITS {
            let spare = SHORT_BITS.checked_sub(bits).map_or(u32::BITS, |spare| spare / needed.len() as u32);
            needed.iter_mut().for_each(|width| *width = (*width + spare).min(u32::BITS));
        } else if bits + needed.len() as u32 <= SMALL_BITS {
            needed.iter_mut().for_each(|width| *width += 1);
        }
        let mut wider = Packed::new(needed);
        let count = self.numbering.interner.len() as u32;
        for start in (0..count).step_by(crate::BATCH_ROWS) {
            let mut groups: Vec<u32> = (start..count).take(crate::BATCH_ROWS).collect();
            wider.number(&self.unpack(&groups), &mut groups);
        }
        *self = wider;
    }

    fn number(&mut self, columns: &[Vec<u32>], groups: &mut [u32]) {
        if self.bits() <= TIGHT_BITS {
            let mut words = vec![0_u32; groups.len()];
            for (numbers, shift) in columns.iter().zip(self.shifts()) {
                vectorized(|| words.iter_mut().zip(numbers).for_each(|(word, &number)| *word |= number << shift));
            }
            self.numbering.words(&words, None, groups);
        } else if self.bits() <= SHORT_BITS {
            let mut views = vec![short_view(0); groups.len()];
            for (numbers, shift) in columns.iter().zip(self.shifts()) {
                let factor = 1_u128.checked_shl(32 + shift).unwrap_or(0);
                views.iter_mut().zip(numbers).for_each(|(view, &number)| *view |= u128::from(number) * factor);
            }
            self.numbering.interner.intern(Views { views: &views, buffers: &[], nulls: None }, groups);
        } else {
            let (mut keys, mut key) = (BinaryViewBuilder::with_capacity(groups.len()), Vec::new());
            for row in 0..groups.len() {
                key.clear();
                key.extend(columns.iter().flat_map(|numbers| numbers[row].to_le_bytes()));
                keys.append_value(&key);
            }
            self.numbering.bytes(&keys.finish(), groups);
        }
    }

    fn unpack(&self, groups: &[u32]) -> Vec<Vec<u32>> {
        let interner = &self.numbering.interner;
        if self.bits() > SHORT_BITS {
            let keys = interner.bytes(groups);
            let number = |row, column: usize| u32::from_le_bytes(keys.value(row).as_chunks().0[column]);
            return (0..self.widths.len())
                .map(|column| (0..groups.len()).map(|row| number(row, column)).collect())
                .collect();
        }
        // Each column lies within the low 64 bits or the high 64, and vectors can shift those.
        let halves = |&group: &u32| (interner.short_bits(group) as u64, (interner.short_bits(group) >> 32) as u64);
        let (low, high): (Vec<u64>, Vec<u64>) = groups.iter().map(halves).unzip();
        let column = |(shift, &width): (u32, &u32)| {
            let (words, shift) = if shift < 32 { (&low, shift) } else { (&high, shift - 32) };
            mapped(words, move |word| (word.wrapping_shr(shift) & ((1 << width) - 1)) as u32)
        };
        self.shifts().zip(&self.widths).map(column).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Arc;

    use arrow::array::{Array, DictionaryArray, Float64Array, Int32Array, Int64Array, StringViewArray};
    use arrow::compute::cast;
    use arrow::util::display::array_value_to_string;

    use super::super::{canonical, hash_rows};
    use super::*;

    fn random_column(random: &mut fastrand::Rng, data_type: &DataType, rows: usize, range: i64) -> ArrayRef {
        let null_odds = [0, 9][random.usize(..2)];
        let values: Int64Array =
            (0..rows).map(|_| (random.usize(..100) >= null_odds).then(|| random.i64(-range..=range))).collect();
        if *data_type != DataType::Utf8View {
            return cast(&values, data_type).unwrap();
        }
        let text = |value: i64| value.to_string().repeat(value.rem_euclid(11) as usize);
        let text: ArrayRef = Arc::new(values.iter().map(|value| value.map(text)).collect::<StringViewArray>());
        let dictionary = DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8));
        if random.bool() { text } else { cast(&cast(&text, &DataType::Utf8).unwrap(), &dictionary).unwrap() }
    }

    fn spell(columns: &[ArrayRef], row: usize) -> Vec<Option<String>> {
        let spell = |column: &ArrayRef| column.is_valid(row).then(|| array_value_to_string(column, row).unwrap());
        columns.iter().map(spell).collect()
    }

    #[test]
    fn groups_are_numbered_as_they_first_appear_and_give_their_keys_back() {
        use DataType::*;
        let mut random = fastrand::Rng::with_seed(3);
        let all = [Int64, Int32, Int8, Boolean, Float64, Utf8View, Utf8View, Decimal128(30, 2)];
        for round in 0..48 {
            let types: Vec<_> = (0..[0, 1, 1, 2, 3, 16][round % 6]).map(|_| all[random.usize(..8)].clone()).collect();
            let mut grouper = Grouper::new(&types).unwrap();
            let mut expected = HashMap::new();
            for _ in 0..5 {
                let (rows, range) = (random.usize(..1300), [2, 300, 1 << 40][random.usize(..3)]);
                let keys: Vec<_> = types.iter().map(|kind| random_column(&mut random, kind, rows, range)).collect();
                let mut groups = Vec::new();
                grouper.group(&keys, rows, &mut groups).unwrap();
                let (hashes, back) = (hash_rows(&keys, rows, 0).unwrap(), grouper.keys(&groups).unwrap());
                for row in 0..rows {
                    let next = (expected.len() as u32, hashes[row]);
                    assert_eq!(*expected.entry(spell(&keys, row)).or_insert(next), (groups[row], hashes[row]));
                }
                for (back, key) in back.iter().zip(&keys) {
                    back.to_data().validate_full().unwrap();
                    assert_eq!(back, &canonical(key).unwrap());
                }
            }
            assert_eq!(grouper.count(), expected.len());
        }
    }

    #[test]
    fn dictionaries_may_take_turns() {
        let mut random = fastrand::Rng::with_seed(4);
        let words =
            |start: usize| Arc::new(StringViewArray::from_iter_values((start..start + 9).map(|n| n.to_string())));
        let dictionaries = Vec::from_iter((0..6).map(words));
        let (mut grouper, mut groups) = (Grouper::new([&DataType::Utf8View]).unwrap(), Vec::new());
        for _ in 0..200 {
            let codes = Int32Array::from_iter((0..3).map(|_| Some(random.i32(0..10)).filter(|&code| code < 9)));
            let keys: ArrayRef = Arc::new(DictionaryArray::new(codes, random.choice(&dictionaries).unwrap().clone()));
            grouper.group(std::slice::from_ref(&keys), 3, &mut groups).unwrap();
            assert_eq!(grouper.keys(&groups).unwrap(), [canonical(&keys).unwrap()]);
        }
        assert_eq!(grouper.count(), 15);
    }

    #[test]
    fn zeros_are_one_key_and_so_are_nans() {
        let keys: ArrayRef = Arc::new(Float64Array::from(vec![0.0, f64::NAN, -0.0, -f64::NAN]));
        let mut groups = Vec::new();
        Grouper::new([keys.data_type()]).unwrap().group(std::slice::from_ref(&keys), 4, &mut groups).unwrap();
        assert_eq!(groups, [0, 1, 0, 1]);
    }
}
