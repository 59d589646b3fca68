//! Kernels over dictionaries, which run once for each entry and not for each row.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, DictionaryArray, Int32Array};
use arrow::compute::take;
use arrow::datatypes::Int32Type;
use millrun_engine::{highest, raw, vectorized};
use parking_lot::Mutex;

use super::rows::{self, Outcome, cause};

/// `array`, with its entries in place of its codes if it has any.
pub(super) fn unpacked(array: ArrayRef) -> Outcome {
    match array.as_dictionary_opt::<Int32Type>() {
        Some(coded) => take(coded.values(), coded.keys(), None).map_err(cause),
        None => Ok(array),
    }
}

/// The dictionary of `codes`, which must all be indexes of `entries`.
pub(super) fn dictionary(codes: Int32Array, entries: ArrayRef) -> ArrayRef {
    assert!((highest(&raw(&codes)) as usize) < entries.len(), "a code is not in its dictionary");
    // SAFETY: that was just checked, several times as fast as Arrow would.
    Arc::new(unsafe { DictionaryArray::new_unchecked(codes, entries) })
}

/// An argument that is a dictionary.
pub(super) struct Coded<'a> {
    /// Its place among the arguments.
    pub place: usize,
    pub array: &'a DictionaryArray<Int32Type>,
    /// Whether a code may be null, and so needs an entry after the last.
    pub nullable: bool,
}

impl Coded<'_> {
    fn size(&self) -> usize {
        self.array.values().len() + usize::from(self.nullable)
    }

    fn codes(&self) -> Int32Array {
        let keys = self.array.keys();
        let Some(nulls) = keys.nulls() else { return keys.clone() };
        let mut codes = keys.values().to_vec();
        (!nulls.inner()).set_indices().for_each(|row| codes[row] = self.array.values().len() as i32);
        codes.into()
    }
}

/// The last dictionaries that a kernel ran on, and its results for them unless it failed.
#[derive(Default)]
pub(super) struct Memo(Mutex<(Vec<ArrayData>, Option<ArrayRef>)>);

impl Clone for Memo {
    fn clone(&self) -> Memo {
        Memo::default()
    }
}

impl Memo {
    /// What `kernel` gives for `arguments`, which are constants but for the `coded` ones, as a dictionary. `None` if
    /// they make too many combinations, or if one fails: no row need have it.
    pub(super) fn run(
        &self,
        kernel: impl FnOnce(&[ArrayRef]) -> Outcome,
        arguments: &[ArrayRef],
        coded: &[Coded],
    ) -> Option<ArrayRef> {
        let (first, others) = coded.split_first()?;
        let size = coded.iter().try_fold(1_usize, |size, argument| size.checked_mul(argument.size()))?;
        if size > i32::MAX as usize || !others.is_empty() && size > first.array.len() {
            return None;
        }
        let sources: Vec<ArrayData> = coded.iter().map(|argument| argument.array.values().to_data()).collect();
        let mut memo = self.0.lock();
        if memo.0.len() != sources.len() || !memo.0.iter().zip(&sources).all(|(known, source)| known.ptr_eq(source)) {
            let results = combinations(arguments, coded, size).and_then(|entries| kernel(&entries));
            *memo = (sources, results.and_then(|results| rows::spread(&unpacked(results)?, size)).ok());
        }
        let entries = memo.1.clone()?;
        let codes = others.iter().fold(first.codes(), |high, argument| {
            let (mut codes, low, size) = (high.values().to_vec(), argument.codes(), argument.size() as i32);
            vectorized(|| codes.iter_mut().zip(low.values()).for_each(|(code, low)| *code = *code * size + low));
            codes.into()
        });
        Some(dictionary(codes, entries))
    }
}

/// `arguments` with a row for each of the `size` combinations of entries. The last argument changes fastest.
fn combinations(arguments: &[ArrayRef], coded: &[Coded], size: usize) -> Outcome<Vec<ArrayRef>> {
    let (mut arguments, mut stride) = (arguments.to_vec(), size);
    for argument in coded {
        stride /= argument.size();
        let entries = argument.array.values();
        let entry = |row| Some(row / stride % argument.size()).filter(|&at| at < entries.len()).map(|at| at as i32);
        arguments[argument.place] = take(entries, &Int32Array::from_iter((0..size).map(entry)), None).map_err(cause)?;
    }
    Ok(arguments)
}
