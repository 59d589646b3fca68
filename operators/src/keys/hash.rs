//! The hash that partitions rows. For scalar types it is the same in every process and release.

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int32Type};
use millrun_engine::{INLINE, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::{Form, canonical, to_bytes, to_words};

const NULL: u64 = 0x6e75_6c6c_6e75_6c6c;
const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Multiplies, and folds the high half of the product into the low one.
#[inline(always)]
fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// The hash of each of the `rows` rows of `columns`, started from `seed`. Equal keys have equal hashes.
pub fn hash_rows(columns: &[ArrayRef], rows: usize, seed: u64) -> Result<Vec<u64>> {
    let mut hashes = vec![seed ^ ODD; rows];
    for column in columns {
        if let Some(coded) = column.as_dictionary_opt::<Int32Type>()
            && let (values, codes) = (coded.values(), coded.keys().values())
            && (*values.data_type() == DataType::Utf8View
                || *values.data_type() == DataType::Utf8 && values.len() < rows)
            && values.null_count() == 0
        {
            let bytes = to_bytes(&cast(values, &DataType::Utf8View)?, None)?;
            if bytes.len() < rows {
                let words = Vec::from_iter((0..bytes.len()).map(|code| word_of(&bytes, code)));
                add(&mut hashes, column, |row| words[codes[row] as usize]);
            } else {
                add(&mut hashes, column, |row| word_of(&bytes, codes[row] as usize));
            }
            continue;
        }
        let column = canonical(column)?;
        match Form::of(column.data_type())? {
            Form::Words { width } => {
                let words = to_words(&column, width);
                add(&mut hashes, &column, |row| words[row]);
            }
            Form::Bytes(converter) => {
                let bytes = to_bytes(&column, converter.as_ref())?;
                add(&mut hashes, &column, |row| word_of(&bytes, row));
            }
        }
    }
    hashes.iter_mut().for_each(|hash| *hash = mix(*hash, ODD));
    Ok(hashes)
}

#[inline(always)]
fn word_of(bytes: &BinaryViewArray, row: usize) -> u64 {
    match bytes.views()[row] {
        view if view as u32 as usize <= INLINE => mix(view as u64 ^ NULL, ODD) ^ (view >> 64) as u64,
        _ => xxh3_64(bytes.value(row)),
    }
}

fn add(hashes: &mut [u64], column: &ArrayRef, value: impl Fn(usize) -> u64) {
    let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
    for (row, hash) in hashes.iter_mut().enumerate() {
        let value = if nulls.is_some_and(|nulls| nulls.is_null(row)) { NULL } else { value(row) };
        *hash = mix(*hash ^ value, ODD);
    }
}
