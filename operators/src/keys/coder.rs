//! Numbers the distinct values of one column, in the order in which they first appear.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, DictionaryArray, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Int32Type};
use millrun_engine::{Error, Result, as_bytes, highest, vectorized};

use super::interner::{Interner, Views, short_view};
use super::{Form, canonical, from_bytes, from_words, to_bytes, to_words};

const UNKNOWN: u32 = u32::MAX;
/// Integers are looked up directly while their range is within this many times their number, or is small anyway.
const SPREAD: u64 = 32;
const SMALL_RANGE: u64 = 1 << 12;
const MAX_RANGE: u64 = 1 << 22;
const MAX_SHELVED: usize = 3;

/// Remembers numbers by a small index, to spare the hash table.
#[derive(Default)]
struct Direct {
    numbers: Vec<u32>,
}

impl Direct {
    /// Gives each of `keys` the number at its `index`, and says whether all were known.
    fn look_up<T: Copy>(&self, keys: &[T], index: impl Fn(T) -> u64, numbers: &mut [u32]) -> bool {
        let known = self.numbers.as_slice();
        let number = |key| usize::try_from(index(key)).ok().and_then(|index| known.get(index)).map_or(UNKNOWN, |n| *n);
        let ((key_blocks, last_keys), (blocks, last)) = (keys.as_chunks::<8>(), numbers.as_chunks_mut::<8>());
        for (keys, block) in key_blocks.iter().zip(blocks) {
            keys.iter().zip(block).for_each(|(&key, slot)| *slot = number(key));
        }
        last_keys.iter().zip(last).for_each(|(&key, slot)| *slot = number(key));
        highest(numbers) != UNKNOWN
    }

    fn memory(&self) -> usize {
        self.numbers.capacity() * size_of::<u32>()
    }

    fn remember(&mut self, index: u64, number: u32) {
        if let Some(slot) = usize::try_from(index).ok().and_then(|index| self.numbers.get_mut(index)) {
            *slot = number;
        }
    }
}

/// Numbers keys by their bits or bytes.
pub struct Numbering {
    pub interner: Interner,
    direct: Direct,
    /// The integer at index 0 of `direct`.
    base: i64,
    /// The least and the greatest integer so far.
    range: (i64, i64),
}

impl Numbering {
    pub fn new() -> Numbering {
        Numbering { interner: Interner::new(), direct: Direct::default(), base: 0, range: (i64::MAX, i64::MIN) }
    }

    /// A numbering of the integers from 0 up to `end`.
    pub fn below(end: usize) -> Numbering {
        Numbering { direct: Direct { numbers: vec![UNKNOWN; end] }, ..Numbering::new() }
    }

    pub fn memory(&self) -> usize {
        self.interner.memory() + self.direct.memory()
    }

    pub fn words<T: Copy + Into<u64>>(&mut self, words: &[T], nulls: Option<&NullBuffer>, numbers: &mut [u32]) {
        let view = |word: T| short_view(word.into().into());
        if self.direct.numbers.is_empty() {
            let views: Vec<u128> = words.iter().copied().map(view).collect();
            self.interner.intern(Views { views: &views, buffers: &[], nulls }, numbers);
            return self.fit_direct(words.iter().map(|&word| word.into()));
        }
        let base = self.base as u64;
        let index = |word: T| word.into().wrapping_sub(base);
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        if self.direct.look_up(words, index, numbers) && nulls.is_none() {
            return;
        }
        nulls.iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| numbers[row] = UNKNOWN));
        let unknown = vectorized(|| BooleanBuffer::collect_bool(numbers.len(), |row| numbers[row] == UNKNOWN));
        let missed: Vec<u32> = unknown.set_indices_u32().collect();
        let views: Vec<u128> = missed.iter().map(|&row| view(words[row as usize])).collect();
        let is_valid = |row: &u32| nulls.is_none_or(|nulls| nulls.is_valid(*row as usize));
        let missed_nulls = nulls.map(|_| missed.iter().map(is_valid).collect::<NullBuffer>());
        let keys = Views { views: &views, buffers: &[], nulls: missed_nulls.as_ref() };
        let mut found = vec![0; missed.len()];
        self.interner.intern(keys, &mut found);
        for (row, number) in missed.iter().zip(found) {
            numbers[*row as usize] = number;
            if is_valid(row) {
                self.direct.remember(index(words[*row as usize]), number);
            }
        }
        self.fit_direct(missed.iter().filter(|row| is_valid(row)).map(|&row| words[row as usize].into()));
    }

    /// Sizes the direct table for the integers so far, or gives it up if they are too far apart.
    fn fit_direct(&mut self, words: impl Iterator<Item = u64>) {
        if self.range.0 < self.range.1 && self.range.1.abs_diff(self.range.0) > MAX_RANGE {
            return;
        }
        self.range = words.fold(self.range, |(low, high), word| (low.min(word as i64), high.max(word as i64)));
        let (low, high) = self.range;
        let covers = |value: i64| (value.wrapping_sub(self.base) as u64) < self.direct.numbers.len() as u64;
        if low > high || covers(low) && covers(high) {
            return;
        }
        let span = high.abs_diff(low);
        self.direct = Direct::default();
        if span <= (self.interner.len() as u64 * SPREAD).clamp(SMALL_RANGE, MAX_RANGE) {
            // The margin lets a drifting range grow for a while before the table starts afresh.
            let margin = span / 4 + 16;
            self.base = low.wrapping_sub(margin as i64);
            self.direct.numbers = vec![UNKNOWN; (span + 2 * margin) as usize];
        }
    }

    pub fn bytes(&mut self, bytes: &BinaryViewArray, numbers: &mut [u32]) {
        self.interner.intern(views_of(bytes), numbers);
    }
}

fn views_of(bytes: &BinaryViewArray) -> Views<'_> {
    Views { views: bytes.views(), buffers: bytes.data_buffers(), nulls: bytes.nulls() }
}

pub struct Coder {
    data_type: DataType,
    form: Form,
    numbering: Numbering,
    /// The dictionary whose codes index the direct table.
    dictionary: Option<ArrayRef>,
    /// Earlier ones, with their tables. A reducer gets those of all lanes in turn.
    shelved: Vec<(ArrayRef, Direct)>,
}

impl Coder {
    pub fn new(data_type: &DataType) -> Result<Coder> {
        Ok(Coder {
            data_type: data_type.clone(),
            form: Form::of(data_type)?,
            numbering: Numbering::new(),
            dictionary: None,
            shelved: Vec::new(),
        })
    }

    pub fn len(&self) -> usize {
        self.numbering.interner.len()
    }

    pub fn memory(&self) -> usize {
        self.numbering.memory() + self.shelved.iter().map(|(_, direct)| direct.memory()).sum::<usize>()
    }

    pub fn encode(&mut self, column: &ArrayRef, numbers: &mut [u32]) -> Result<()> {
        if let (Some(codes), Form::Bytes(None)) = (column.as_dictionary_opt::<Int32Type>(), &self.form) {
            return self.encode_dictionary(codes, numbers);
        }
        let column = canonical(column)?;
        // Keys are kept as bits and bytes, which `decode` takes to be of this type.
        let is_bare = matches!(self.form, Form::Bytes(None)) || self.data_type.is_numeric();
        if is_bare && *column.data_type() != self.data_type {
            return Err(Error::Data(format!("a key has changed from {} to {}", self.data_type, column.data_type())));
        }
        match &self.form {
            Form::Words { width } => self.numbering.words(&to_words(&column, *width), column.nulls(), numbers),
            Form::Bytes(converter) => self.numbering.bytes(&to_bytes(&column, converter.as_ref())?, numbers),
        }
        Ok(())
    }

    /// Makes the direct table that of the dictionary `values`.
    fn switch_to(&mut self, values: &ArrayRef) {
        let is_same = |known: &ArrayRef| known.to_data().ptr_eq(&values.to_data());
        if self.dictionary.as_ref().is_some_and(is_same) {
            return;
        }
        let direct = match self.shelved.iter().position(|(known, _)| is_same(known)) {
            Some(index) => self.shelved.remove(index).1,
            None => Direct { numbers: vec![UNKNOWN; values.len() + 1] },
        };
        let direct = std::mem::replace(&mut self.numbering.direct, direct);
        self.shelved.extend(self.dictionary.replace(values.clone()).map(|known| (known, direct)));
        // One that nothing else holds will not come again.
        self.shelved.retain(|(known, _)| Arc::strong_count(known) > 1);
        self.shelved.drain(..self.shelved.len().saturating_sub(MAX_SHELVED));
    }

    fn encode_dictionary(&mut self, column: &DictionaryArray<Int32Type>, numbers: &mut [u32]) -> Result<()> {
        let values = column.values();
        self.switch_to(values);
        let mut codes = Cow::Borrowed(&column.keys().values()[..]);
        if let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) {
            // Null takes the code after the last.
            let codes = codes.to_mut();
            (!nulls.inner()).set_indices().for_each(|row| codes[row] = values.len() as i32);
        }
        let (Numbering { interner, direct, .. }, index) = (&mut self.numbering, |code: i32| u64::from(code as u32));
        if direct.look_up(&codes, index, numbers) {
            return Ok(());
        }
        let mut firsts = Vec::new();
        for (row, &code) in codes.iter().enumerate() {
            if direct.numbers[code as usize] == UNKNOWN {
                direct.numbers[code as usize] = 0;
                firsts.push(row as u32);
            }
        }
        let (mut found, firsts) = (vec![0; firsts.len()], UInt32Array::from(firsts));
        let bytes = as_bytes(&cast(&take(values, &take(column.keys(), &firsts, None)?, None)?, &self.data_type)?);
        interner.intern(views_of(&bytes), &mut found);
        firsts
            .values()
            .iter()
            .zip(found)
            .for_each(|(&row, number)| direct.remember(index(codes[row as usize]), number));
        direct.look_up(&codes, index, numbers);
        Ok(())
    }

    pub fn decode(&self, numbers: &[u32]) -> Result<ArrayRef> {
        let interner = &self.numbering.interner;
        match &self.form {
            Form::Words { width } => {
                let words = numbers.iter().map(|&number| interner.short_bits(number) as u64).collect();
                from_words(words, interner.nulls(numbers), &self.data_type, *width)
            }
            // SAFETY: the interner gives back whole values, which `encode` checked to be of this type.
            Form::Bytes(None) => Ok(unsafe { from_bytes(interner.bytes(numbers), &self.data_type) }),
            Form::Bytes(Some(converter)) => {
                let (bytes, parser) = (interner.bytes(numbers), converter.parser());
                Ok(converter.convert_rows((0..bytes.len()).map(|row| parser.parse(bytes.value(row))))?.remove(0))
            }
        }
    }
}
