//! What differs between flat types: their plain encoding, their keys in a dictionary, and their bounds.

use std::hash::Hash;

use arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, BinaryViewArray};
use arrow::compute::{max_binary_view, min_binary_view};
use arrow::datatypes::DataType;
use foldhash::HashMap;
use millrun_engine::{INLINE, as_bytes, raw};
use parquet::basic::Type;
use parquet::data_type::ByteArray;
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::schema::types::ColumnDescriptor;

/// Longer bounds are cut short, to keep the footer small.
const BOUND_BYTES: usize = 64;

/// The values of one type. No array that is given here has nulls.
pub(super) trait Values: Send {
    /// Appends their plain encoding to `out`.
    fn write(&self, values: &ArrayRef, out: &mut Vec<u8>);

    /// Appends their codes to `codes`, and gives the rows that were new to `dictionary`.
    fn code(&self, values: &ArrayRef, dictionary: &mut Dictionary, codes: &mut Vec<u32>) -> Vec<u32>;

    /// Widens the bounds to hold them.
    fn observe(&mut self, values: &ArrayRef);

    fn statistics(&self, stored: Type, nulls: u64) -> Statistics;
}

/// The encoder of `data_type` as `stored`, if that is flat.
pub(super) fn of(data_type: &DataType, stored: &ColumnDescriptor) -> Option<Box<dyn Values>> {
    use DataType::*;
    Some(match (data_type, stored.physical_type()) {
        (Int32 | Date32 | Time32(_), Type::INT32) => numbers(i32::to_le_bytes),
        (UInt32, Type::INT32) => numbers(u32::to_le_bytes),
        (Int64 | Timestamp(..) | Time64(_) | Duration(_), Type::INT64) => numbers(i64::to_le_bytes),
        (UInt64, Type::INT64) => numbers(u64::to_le_bytes),
        (Float32, Type::FLOAT) => numbers(f32::to_le_bytes),
        (Float64, Type::DOUBLE) => numbers(f64::to_le_bytes),
        (Decimal128(..), Type::INT32) => numbers(|digits: i128| (digits as i32).to_le_bytes()),
        (Decimal128(..), Type::INT64) => numbers(|digits: i128| (digits as i64).to_le_bytes()),
        (Decimal128(..), Type::FIXED_LEN_BYTE_ARRAY) if stored.type_length() == 16 => numbers(i128::to_be_bytes),
        (Utf8View | BinaryView, Type::BYTE_ARRAY) => Box::new(Strings { bounds: None }),
        _ => return None,
    })
}

/// The code of each value so far.
#[derive(Default)]
pub(super) struct Dictionary {
    short: HashMap<u128, u32>,
    long: HashMap<Box<[u8]>, u32>,
}

impl Dictionary {
    pub fn len(&self) -> usize {
        self.short.len() + self.long.len()
    }

    pub fn bytes(&self) -> usize {
        (self.short.capacity() + 2 * self.long.capacity()) * size_of::<(u128, u32)>()
    }

    /// Codes each of `keys`, which is short if it has bits.
    #[inline(always)]
    fn code<'a>(&mut self, keys: impl Iterator<Item = Result<u128, &'a [u8]>>, codes: &mut Vec<u32>) -> Vec<u32> {
        #[cold]
        fn add<K: Hash + Eq>(map: &mut HashMap<K, u32>, key: K, code: usize) -> u32 {
            *map.entry(key).or_insert(code as u32)
        }
        let mut firsts = Vec::new();
        codes.extend(keys.enumerate().map(|(row, key)| {
            let known = match key {
                Ok(bits) => self.short.get(&bits),
                Err(bytes) => self.long.get(bytes),
            };
            known.copied().unwrap_or_else(|| {
                firsts.push(row as u32);
                let next = self.len();
                match key {
                    Ok(bits) => add(&mut self.short, bits, next),
                    Err(bytes) => add(&mut self.long, bytes.into(), next),
                }
            })
        }));
        firsts
    }
}

struct Numbers<T, F, const N: usize> {
    encode: F,
    bounds: Option<[T; 2]>,
    nans: u64,
}

fn numbers<T: ArrowNativeTypeOp, const N: usize>(encode: impl Fn(T) -> [u8; N] + Send + 'static) -> Box<dyn Values> {
    Box::new(Numbers { encode, bounds: None, nans: 0 })
}

fn is_nan<T: PartialOrd>(value: &T) -> bool {
    value.partial_cmp(value).is_none()
}

/// `bytes`, with zeros after them.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

impl<T: ArrowNativeTypeOp, F: Fn(T) -> [u8; N] + Send, const N: usize> Values for Numbers<T, F, N> {
    fn write(&self, values: &ArrayRef, out: &mut Vec<u8>) {
        out.extend(raw(values).iter().flat_map(|&value| (self.encode)(value)));
    }

    fn code(&self, values: &ArrayRef, dictionary: &mut Dictionary, codes: &mut Vec<u32>) -> Vec<u32> {
        let key = |&value| Ok(u128::from_le_bytes(padded(&(self.encode)(value))));
        dictionary.code(raw(values).iter().map(key), codes)
    }

    fn observe(&mut self, values: &ArrayRef) {
        let values = raw::<T>(values);
        self.nans += values.iter().filter(is_nan).count() as u64;
        let mut numbers = values.iter().copied().filter(|value| !is_nan(value));
        let Some(start) = self.bounds.or_else(|| numbers.next().map(|first| [first; 2])) else { return };
        self.bounds = Some(numbers.fold(start, |[low, high], value| {
            [if value.is_lt(low) { value } else { low }, if value.is_gt(high) { value } else { high }]
        }));
    }

    fn statistics(&self, stored: Type, nulls: u64) -> Statistics {
        fn typed<T>(bounds: Option<[&[u8]; 2]>, nulls: u64, decode: impl Fn(&[u8]) -> T) -> ValueStatistics<T> {
            let (low, high) = bounds.map(|[low, high]| (decode(low), decode(high))).unzip();
            ValueStatistics::new(low, high, None, Some(nulls), false)
        }
        let bounds = self.bounds.map(|bounds| bounds.map(&self.encode));
        let bounds = bounds.as_ref().map(|[low, high]| [&low[..], &high[..]]);
        // With a dictionary, only whether there are NaNs is known, and not how many.
        let nans = (self.nans == 0).then_some(0);
        match stored {
            Type::INT32 => Statistics::Int32(typed(bounds, nulls, |bytes| i32::from_le_bytes(padded(bytes)))),
            Type::INT64 => Statistics::Int64(typed(bounds, nulls, |bytes| i64::from_le_bytes(padded(bytes)))),
            Type::FLOAT => {
                Statistics::Float(typed(bounds, nulls, |bytes| f32::from_le_bytes(padded(bytes))).with_nan_count(nans))
            }
            Type::DOUBLE => {
                Statistics::Double(typed(bounds, nulls, |bytes| f64::from_le_bytes(padded(bytes))).with_nan_count(nans))
            }
            _ => Statistics::FixedLenByteArray(typed(bounds, nulls, |bytes| bytes.to_vec().into())),
        }
    }
}

struct Strings {
    bounds: Option<[Vec<u8>; 2]>,
}

impl Values for Strings {
    fn write(&self, values: &ArrayRef, out: &mut Vec<u8>) {
        let values = as_bytes(values);
        out.reserve(values.lengths().map(|length| 4 + length as usize).sum::<usize>() + INLINE);
        for (row, view) in values.views().iter().enumerate() {
            // A view starts as a plain value does: with the length, and then the bytes.
            let end = out.len() + 4 + *view as u32 as usize;
            out.extend_from_slice(&view.to_le_bytes());
            if *view as u32 as usize > INLINE {
                out.truncate(out.len() - INLINE);
                out.extend_from_slice(values.value(row));
            }
            out.truncate(end);
        }
    }

    fn code(&self, values: &ArrayRef, dictionary: &mut Dictionary, codes: &mut Vec<u32>) -> Vec<u32> {
        let values = as_bytes(values);
        let key = |(row, &view)| if view as u32 as usize <= INLINE { Ok(view) } else { Err(values.value(row)) };
        dictionary.code(values.views().iter().enumerate().map(key), codes)
    }

    fn observe(&mut self, values: &ArrayRef) {
        let values = as_bytes(values);
        let Some((low, high)) =
            short_bounds(&values).or_else(|| min_binary_view(&values).zip(max_binary_view(&values)))
        else {
            return;
        };
        // One byte more than is shown tells that a bound is not exact.
        let [low, high] = [low, high].map(|bytes| bytes[..bytes.len().min(BOUND_BYTES + 1)].to_vec());
        self.bounds = Some(match self.bounds.take() {
            Some([least, greatest]) => [low.min(least), high.max(greatest)],
            None => [low, high],
        });
    }

    fn statistics(&self, _: Type, nulls: u64) -> Statistics {
        let is_exact = |index: usize| self.bounds.as_ref().is_some_and(|bounds| bounds[index].len() <= BOUND_BYTES);
        let bounds = self.bounds.as_ref().and_then(|[low, high]| {
            let high = if is_exact(1) { high.clone() } else { just_above(shortened(high))? };
            Some((ByteArray::from(shortened(low).to_vec()), ByteArray::from(high)))
        });
        let (low, high) = bounds.unzip();
        let statistics = ValueStatistics::new(low, high, None, Some(nulls), false);
        Statistics::ByteArray(statistics.with_min_is_exact(is_exact(0)).with_max_is_exact(is_exact(1)))
    }
}

/// The least and the greatest of `values`, if all are short. They then compare as integers.
fn short_bounds(values: &BinaryViewArray) -> Option<(&[u8], &[u8])> {
    let keys = values.views().iter().map(|&view| BinaryViewArray::inline_key_fast(view)).enumerate();
    let (mut low, mut high) = ((0, u128::MAX), (0, 0));
    for (row, key) in keys {
        if key as u32 as usize > INLINE {
            return None;
        } else if !(low.1..=high.1).contains(&key) {
            (low, high) = (if key < low.1 { (row, key) } else { low }, if key > high.1 { (row, key) } else { high });
        }
    }
    (!values.is_empty()).then(|| (values.value(low.0), values.value(high.0)))
}

/// The start of `bytes` that a bound shows, in whole characters if they are text.
fn shortened(bytes: &[u8]) -> &[u8] {
    let is_end = |&end: &usize| bytes.get(end).is_none_or(|byte| byte & 0xc0 != 0x80);
    &bytes[..(0..=bytes.len().min(BOUND_BYTES)).rfind(is_end).unwrap_or(0)]
}

/// Text that comes after all that starts with `start`, if there is any.
fn just_above(start: &[u8]) -> Option<Vec<u8>> {
    let mut text = start.utf8_chunks().next()?.valid().to_string();
    let raised = std::iter::from_fn(|| text.pop()).find_map(|last| (last..=char::MAX).nth(1))?;
    text.push(raised);
    Some(text.into_bytes())
}
