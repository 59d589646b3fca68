//! Sort keys: bytes whose order is the order of the rows.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BinaryViewArray, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Schema, UInt64Type};
use arrow::row::{RowConverter, Rows, SortField};
use millrun_engine::{Result, as_bytes};

use crate::keys::canonical;

/// A column to sort by, and its direction.
pub type SortKey = (usize, SortOptions);

/// Ascending, with nulls last.
pub const ASCENDING: SortOptions = SortOptions { descending: false, nulls_first: false };

pub(super) struct KeyEncoder {
    columns: Vec<usize>,
    /// `None` where a column's own bytes will do.
    converter: Option<RowConverter>,
}

impl KeyEncoder {
    pub fn new(schema: &Schema, keys: &[SortKey]) -> Result<Arc<KeyEncoder>> {
        let is_own_key = matches!(keys, [(column, options)] if {
            let field = schema.field(*column);
            let plain = matches!(field.data_type(), DataType::Utf8View | DataType::BinaryView | DataType::UInt64);
            plain && !field.is_nullable() && !options.descending
        });
        let field = |&(column, options): &SortKey| {
            SortField::new_with_options(schema.field(column).data_type().clone(), options)
        };
        let converter = if is_own_key { None } else { Some(RowConverter::new(keys.iter().map(field).collect())?) };
        Ok(Arc::new(KeyEncoder { columns: keys.iter().map(|(column, _)| *column).collect(), converter }))
    }

    pub fn encode(&self, batch: RecordBatch) -> Result<Keyed> {
        let columns = self.columns.iter().map(|&column| canonical(batch.column(column))).collect::<Result<Vec<_>>>()?;
        let keys = match &self.converter {
            Some(converter) => Keys::Rows(converter.convert_columns(&columns)?),
            None => match columns[0].as_primitive_opt::<UInt64Type>() {
                Some(words) => Keys::Words(words.values().iter().map(|word| word.to_be_bytes()).collect()),
                None => Keys::Bytes(as_bytes(&columns[0])),
            },
        };
        Ok(Keyed { batch, keys })
    }
}

enum Keys {
    Bytes(BinaryViewArray),
    Words(Vec<[u8; 8]>),
    Rows(Rows),
}

/// A batch and the key of each of its rows.
pub(super) struct Keyed {
    pub batch: RecordBatch,
    keys: Keys,
}

impl Keyed {
    #[inline(always)]
    pub fn key(&self, row: usize) -> &[u8] {
        match &self.keys {
            Keys::Bytes(bytes) => bytes.value(row),
            Keys::Words(words) => &words[row],
            Keys::Rows(rows) => rows.row(row).data(),
        }
    }

    /// The bytes that the keys add to the batch.
    pub fn key_bytes(&self) -> usize {
        match &self.keys {
            Keys::Bytes(_) => 0,
            Keys::Words(words) => size_of_val(words.as_slice()),
            Keys::Rows(rows) => rows.size(),
        }
    }

    /// In a sorted batch, the number of leading rows whose key is `before` some bound.
    pub fn partition_point(&self, before: impl Fn(&[u8]) -> bool) -> usize {
        let (mut low, mut high) = (0, self.batch.column(0).len());
        while low < high {
            let middle = low + (high - low) / 2;
            if before(self.key(middle)) { low = middle + 1 } else { high = middle }
        }
        low
    }
}
