//! The map-side left join against a table that fits in memory.

use std::hash::BuildHasher;
use std::iter::{repeat, successors};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, DictionaryArray, Int32Array, RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{cast, max, min, take_arrays};
use arrow::datatypes::{DataType, Int64Type};
use arrow::row::{Row, RowConverter, Rows, SortField};
use hashbrown::{HashMap, HashTable};
use millrun_engine::{Result, TEXT, highest, raw};

use crate::keys::{Grouper, canonical};

/// Stands for a row of the table where there is none.
const NONE: u32 = u32::MAX;

/// Integers index an array if their range is within this many times their number.
const SPREAD: usize = 8;

/// A table, indexed by its key.
pub struct LookupTable {
    columns: Vec<ArrayRef>,
    key_types: Vec<DataType>,
    first: Index,
    /// The next row with the key of each row; empty if no key repeats.
    next: Vec<u32>,
}

/// The first row of each key.
enum Index {
    /// By an integer's distance from the least.
    Dense(i64, Vec<u32>),
    Sparse(HashMap<i64, u32>),
    Bytes {
        converter: RowConverter,
        keys: Rows,
        hasher: foldhash::fast::RandomState,
        rows: HashTable<u32>,
    },
}

/// The type in which values of types `a` and `b` are compared.
fn common_type(a: &DataType, b: &DataType) -> DataType {
    match (a, b) {
        _ if [a, b].iter().all(|own| own.is_integer() && **own != DataType::UInt64) => DataType::Int64,
        _ if a == b => a.clone(),
        _ if a.is_numeric() && b.is_numeric() && (a.is_floating() || b.is_floating()) => DataType::Float64,
        _ if a.is_numeric() && b.is_numeric() => DataType::Decimal256(76, 38),
        _ if a.is_temporal() && b.is_temporal() => DataType::Timestamp(arrow::datatypes::TimeUnit::Nanosecond, None),
        _ => TEXT,
    }
}

impl Index {
    /// An index with room for `keys`, and no rows yet.
    fn new(keys: &[ArrayRef], types: &[DataType]) -> Result<Index> {
        if types != [DataType::Int64] {
            let converter = RowConverter::new(types.iter().cloned().map(SortField::new).collect())?;
            let (keys, rows) = (converter.convert_columns(keys)?, HashTable::with_capacity(keys[0].len()));
            return Ok(Index::Bytes { converter, keys, hasher: Default::default(), rows });
        }
        let ints = keys[0].as_primitive::<Int64Type>();
        let (low, high) = (min(ints).unwrap_or(0), max(ints).unwrap_or(0));
        Ok(match usize::try_from(high.abs_diff(low)) {
            Ok(span) if span / SPREAD <= ints.len() => Index::Dense(low, vec![NONE; span + 1]),
            _ => Index::Sparse(HashMap::with_capacity(ints.len())),
        })
    }

    /// The place for the first row with the key of `row`. `ints` has the keys, if they are integers.
    fn slot(&mut self, row: u32, ints: &[i64]) -> &mut u32 {
        match self {
            Index::Dense(low, rows) => &mut rows[ints[row as usize].abs_diff(*low) as usize],
            Index::Sparse(rows) => rows.entry(ints[row as usize]).or_insert(NONE),
            Index::Bytes { keys, hasher, rows, .. } => {
                let key = |row: &u32| keys.row(*row as usize).data();
                let hash = |row: &u32| hasher.hash_one(key(row));
                rows.entry(hash(&row), |other| key(other) == key(&row), hash).or_insert(NONE).into_mut()
            }
        }
    }

    /// The first row with each of `probes`. Those for a null mean nothing.
    fn find(&self, probes: &[ArrayRef]) -> Result<Vec<u32>> {
        let row = |found: Option<&u32>| *found.unwrap_or(&NONE);
        Ok(match self {
            Index::Dense(low, rows) => {
                let find = |int: &i64| rows.get(usize::try_from(int.wrapping_sub(*low) as u64).ok()?);
                raw(&probes[0]).iter().map(find).map(row).collect()
            }
            Index::Sparse(rows) => raw::<i64>(&probes[0]).iter().map(|int| row(rows.get(int))).collect(),
            Index::Bytes { converter, keys, hasher, rows } => {
                let probes = converter.convert_columns(probes)?;
                let find = |key: Row| rows.find(hasher.hash_one(key.data()), |&other| keys.row(other as usize) == key);
                probes.iter().map(find).map(row).collect()
            }
        })
    }
}

impl LookupTable {
    /// Indexes `rows` by `keys`, which will be matched with keys of `probe_types`.
    pub fn new(rows: RecordBatch, keys: &[ArrayRef], probe_types: &[DataType]) -> Result<LookupTable> {
        let key_types: Vec<_> =
            keys.iter().zip(probe_types).map(|(key, probe)| common_type(key.data_type(), probe)).collect();
        let (keys, valid) = comparable(&key_types, keys)?;
        let (mut first, mut next) = (Index::new(&keys, &key_types)?, vec![NONE; rows.num_rows()]);
        let ints = keys[0].as_primitive_opt::<Int64Type>().map_or(&[][..], |ints| ints.values());
        for row in (0..rows.num_rows()).rev().filter(|&row| valid.as_ref().is_none_or(|valid| valid.is_valid(row))) {
            next[row] = std::mem::replace(first.slot(row as u32, ints), row as u32);
        }
        if next.iter().all(|&row| row == NONE) {
            next = Vec::new();
        }
        Ok(LookupTable { columns: rows.columns().to_vec(), key_types, first, next })
    }

    /// Gives the table's column at `index` as a dictionary if it is text, so that it is grouped by without hashing.
    pub fn code(&mut self, index: usize) -> Result<()> {
        let column = &self.columns[index];
        if *column.data_type() == TEXT {
            let (mut grouper, mut codes) = (Grouper::new([&TEXT])?, Vec::new());
            grouper.group(std::slice::from_ref(column), column.len(), &mut codes)?;
            let entries = grouper.keys(&Vec::from_iter(0..grouper.count() as u32))?.remove(0);
            let codes = Int32Array::new(codes.into_iter().map(|code| code as i32).collect(), column.nulls().cloned());
            self.columns[index] = Arc::new(DictionaryArray::try_new(codes, entries)?);
        }
        Ok(())
    }

    /// Whether a key has several rows, so that a join can repeat a row of its batch.
    pub fn repeats_rows(&self) -> bool {
        !self.next.is_empty()
    }

    /// The columns of `batch`, then those of each row that matches its `keys`, or nulls. A null key matches nothing.
    pub fn join(&self, batch: &RecordBatch, keys: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        let (keys, valid) = comparable(&self.key_types, keys)?;
        let (mut right, mut columns) = (self.first.find(&keys)?, batch.columns().to_vec());
        valid.iter().for_each(|valid| (!valid.inner()).set_indices().for_each(|row| right[row] = NONE));
        if self.repeats_rows() {
            let next = |&row: &u32| self.next.get(row as usize).copied().filter(|&next| next != NONE);
            let pairs = (0..).zip(right).flat_map(|(row, first)| repeat(row).zip(successors(Some(first), next)));
            let left: Vec<u32>;
            (left, right) = pairs.unzip();
            if left.len() > batch.num_rows() {
                columns = take_arrays(&columns, &UInt32Array::from(left), None)?;
            }
        }
        let found = (highest(&right) == NONE).then(|| BooleanBuffer::collect_bool(right.len(), |at| right[at] != NONE));
        columns.extend(take_arrays(&self.columns, &UInt32Array::new(right.into(), found.map(Into::into)), None)?);
        Ok(columns)
    }
}

/// The keys as `types`, and which of them have no null.
fn comparable(types: &[DataType], keys: &[ArrayRef]) -> Result<(Vec<ArrayRef>, Option<NullBuffer>)> {
    let keys: Vec<_> = keys.iter().zip(types).map(|(key, to)| canonical(&cast(key, to)?)).collect::<Result<_>>()?;
    let valid = keys.iter().fold(None, |valid, key| NullBuffer::union(valid.as_ref(), key.logical_nulls().as_ref()));
    Ok((keys, valid))
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn every_kind_of_index_joins_as_two_loops_do() {
        let mut random = fastrand::Rng::with_seed(5);
        for round in 0..120 {
            let (scale, key_type) = ([1, i64::MAX / 40][round % 2], [DataType::Int64, TEXT][round / 2 % 2].clone());
            let mut ints = |rows, range: i64| -> Int64Array {
                (0..random.usize(..rows))
                    .map(|_| (random.u8(..9) > 0).then(|| random.i64(-range..range) * scale))
                    .collect()
            };
            let (keys, probes) = (ints(12, 20), ints(60, 30));
            let mut expected = Vec::new();
            for probe in &probes {
                let found = Vec::from_iter((0..).zip(&keys).filter(|(_, key)| key.is_some() && *key == probe));
                expected.extend(found.is_empty().then_some((probe, None)));
                expected.extend(found.iter().map(|(row, _)| (probe, Some(*row))));
            }
            let single = |column: ArrayRef| RecordBatch::try_from_iter([("c", column)]).unwrap();
            let numbers = cast(&Int64Array::from_iter_values(0..keys.len() as i64), &TEXT).unwrap();
            let mut table =
                LookupTable::new(single(numbers), &[cast(&keys, &key_type).unwrap()], &[DataType::Int64]).unwrap();
            if round % 3 == 0 {
                table.code(0).unwrap();
            }
            let probes = single(Arc::new(probes));
            let joined = table.join(&probes, probes.columns()).unwrap();
            let [left, right] = [0, 1].map(|at| cast(&canonical(&joined[at]).unwrap(), &DataType::Int64).unwrap());
            let [left, right] = [&left, &right].map(|column| column.as_primitive::<Int64Type>().iter());
            assert_eq!(Vec::from_iter(left.zip(right)), expected);
        }
    }
}
