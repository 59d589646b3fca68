//! The map-side left join against a table that fits in memory.

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, take_arrays};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, Rows, SortField};
use hashbrown::HashTable;
use millrun_engine::{Result, TEXT};
use std::hash::BuildHasher;

use crate::keys::canonical;

/// A table, indexed by its key.
pub struct LookupTable {
    rows: RecordBatch,
    key_types: Vec<DataType>,
    converter: RowConverter,
    keys: Rows,
    hasher: foldhash::fast::RandomState,
    /// The first row of each key, and the next row with the key of each row.
    first: HashTable<u32>,
    next: Vec<Option<u32>>,
}

/// The type in which values of types `a` and `b` are compared.
fn common_type(a: &DataType, b: &DataType) -> DataType {
    match (a, b) {
        _ if a == b => a.clone(),
        _ if a.is_signed_integer() && b.is_signed_integer() => DataType::Int64,
        _ if a.is_numeric() && b.is_numeric() && (a.is_floating() || b.is_floating()) => DataType::Float64,
        _ if a.is_numeric() && b.is_numeric() => DataType::Decimal256(76, 38),
        _ if a.is_temporal() && b.is_temporal() => DataType::Timestamp(arrow::datatypes::TimeUnit::Nanosecond, None),
        _ => TEXT,
    }
}

impl LookupTable {
    /// Indexes `rows` by `keys`, which will be matched with keys of `probe_types`.
    pub fn new(rows: RecordBatch, keys: &[ArrayRef], probe_types: &[DataType]) -> Result<LookupTable> {
        let key_types: Vec<_> =
            keys.iter().zip(probe_types).map(|(key, probe)| common_type(key.data_type(), probe)).collect();
        let converter = RowConverter::new(key_types.iter().cloned().map(SortField::new).collect())?;
        let (keys, valid) = encode(&converter, &key_types, keys)?;
        let (hasher, mut first) = (foldhash::fast::RandomState::default(), HashTable::new());
        let mut next = vec![None; rows.num_rows()];
        let key = |row: u32| keys.row(row as usize).data();
        for row in
            (0..rows.num_rows() as u32).rev().filter(|&row| valid.as_ref().is_none_or(|v| v.is_valid(row as usize)))
        {
            let hash = hasher.hash_one(key(row));
            match first.find_mut(hash, |&other| key(other) == key(row)) {
                Some(head) => next[row as usize] = Some(std::mem::replace(head, row)),
                None => drop(first.insert_unique(hash, row, |&other| hasher.hash_one(key(other)))),
            }
        }
        Ok(LookupTable { rows, key_types, converter, keys, hasher, first, next })
    }

    /// The columns of `batch`, then those of each row that matches its `keys`, or nulls. A null key matches nothing.
    pub fn join(&self, batch: &RecordBatch, keys: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        let (keys, _) = encode(&self.converter, &self.key_types, keys)?;
        let (mut left, mut right) = (Vec::with_capacity(batch.num_rows()), Vec::with_capacity(batch.num_rows()));
        for (row, key) in keys.iter().enumerate() {
            let same = |&other: &u32| self.keys.row(other as usize) == key;
            let mut found = self.first.find(self.hasher.hash_one(key.data()), same).copied();
            loop {
                left.push(row as u32);
                right.push(found);
                found = found.and_then(|found| self.next[found as usize]);
                if found.is_none() {
                    break;
                }
            }
        }
        let mut columns = batch.columns().to_vec();
        if left.len() > batch.num_rows() {
            columns = take_arrays(&columns, &UInt32Array::from(left), None)?;
        }
        columns.extend(take_arrays(self.rows.columns(), &UInt32Array::from(right), None)?);
        Ok(columns)
    }
}

/// The keys as bytes, and which of them have no null.
fn encode(converter: &RowConverter, types: &[DataType], keys: &[ArrayRef]) -> Result<(Rows, Option<NullBuffer>)> {
    let keys: Vec<_> = keys.iter().zip(types).map(|(key, to)| canonical(&cast(key, to)?)).collect::<Result<_>>()?;
    let valid = keys.iter().fold(None, |valid, key| NullBuffer::union(valid.as_ref(), key.logical_nulls().as_ref()));
    Ok((converter.convert_columns(&keys)?, valid))
}
