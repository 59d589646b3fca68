//! Sort keys: bytes whose order is the order of the rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BinaryViewArray, RecordBatch, Scalar};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::{gt_eq, lt_eq};
use arrow::compute::{SortOptions, filter_record_batch};
use arrow::datatypes::{DataType, Schema, UInt64Type};
use millrun_engine::{Constraint, Result, Sieve, as_bytes};
use parking_lot::Mutex;

use super::encode::{self, Part};
use crate::batch::unpin;
use crate::keys::canonical;

/// A column to sort by, and its direction.
pub type SortKey = (usize, SortOptions);

/// Ascending, with nulls last.
pub const ASCENDING: SortOptions = SortOptions { descending: false, nulls_first: false };

pub(super) struct KeyEncoder {
    columns: Vec<usize>,
    /// `None` where a column's own bytes will do.
    parts: Option<Vec<Part>>,
}

impl KeyEncoder {
    pub fn new(schema: &Schema, keys: &[SortKey]) -> Result<Arc<KeyEncoder>> {
        let is_own_key = matches!(keys, [(column, options)] if {
            let field = schema.field(*column);
            let plain = matches!(field.data_type(), DataType::Utf8View | DataType::BinaryView | DataType::UInt64);
            plain && !field.is_nullable() && !options.descending
        });
        let part = |&(column, options): &SortKey| Part::new(schema.field(column), options);
        let parts = if is_own_key { None } else { Some(keys.iter().map(part).collect::<Result<_>>()?) };
        Ok(Arc::new(KeyEncoder { columns: keys.iter().map(|(column, _)| *column).collect(), parts }))
    }

    pub fn encode(&self, batch: RecordBatch) -> Result<Keyed> {
        let columns = self.columns.iter().map(|&column| canonical(batch.column(column))).collect::<Result<Vec<_>>>()?;
        let keys = match &self.parts {
            Some(parts) => Keys::Rows(encode::keys(parts, &columns, batch.num_rows())?),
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
    Rows(BinaryArray),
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
            Keys::Rows(rows) => rows.value(row),
        }
    }

    /// The bytes that the keys add to the batch.
    pub fn key_bytes(&self) -> usize {
        match &self.keys {
            Keys::Bytes(_) => 0,
            Keys::Words(words) => size_of_val(words.as_slice()),
            Keys::Rows(rows) => rows.get_buffer_memory_size(),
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

/// The last key that can be within a limit.
#[derive(Debug)]
pub(super) struct Cutoff {
    pub key: Box<[u8]>,
    /// Its first column, and the value there, if Arrow can compare with it.
    first: Option<(SortKey, Scalar<ArrayRef>)>,
}

impl Cutoff {
    /// The key of the only row of `last`.
    pub fn new(last: &Keyed, keys: &[SortKey]) -> Result<Cutoff> {
        let first = keys.first().map(|&key| (key, last.batch.column(key.0)));
        let first = first.filter(|(_, value)| value.logical_null_count() == 0 && !value.data_type().is_nested());
        let first = first.map(|(key, value)| unpin(canonical(value)?).map(|value| (key, Scalar::new(value))));
        Ok(Cutoff { key: last.key(0).into(), first: first.transpose()? })
    }

    /// Drops the rows that the first column alone rules out, which spares making their keys.
    pub fn sift(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let within = self.first.as_ref().and_then(|((column, _), _)| self.within(batch.column(*column)));
        within.map_or(Ok(batch.clone()), |within| Ok(filter_record_batch(&batch, &within.into())?))
    }

    /// Which `values` of the first column may be in rows that are within the limit; `None` if any may.
    fn within(&self, values: &ArrayRef) -> Option<BooleanBuffer> {
        let ((_, options), value) = self.first.as_ref()?;
        let compare = if options.descending { gt_eq } else { lt_eq };
        let (within, nulls) = compare(&canonical(values).ok()?, value).ok()?.into_parts();
        Some(match nulls {
            Some(nulls) if options.nulls_first => &within | &!nulls.inner(),
            Some(nulls) => &within & nulls.inner(),
            None => within,
        })
    }
}

/// The tightest cut-off of a sort's lanes, by which its source can skip rows.
#[derive(Clone, Debug, Default)]
pub struct SharedCutoff(Arc<Mutex<Option<Arc<Cutoff>>>>);

impl SharedCutoff {
    pub(super) fn offer(&self, cutoff: &Arc<Cutoff>) {
        let mut known = self.0.lock();
        if known.as_ref().is_none_or(|known| cutoff.key < known.key) {
            *known = Some(cutoff.clone());
        }
    }

    /// What to ask of the input's `column`, which must be the first key.
    pub fn constraint(&self, column: &str) -> Constraint {
        let shared = self.0.clone();
        let within = move |values: &ArrayRef| {
            let cutoff = shared.lock().clone()?;
            cutoff.within(values)
        };
        Constraint::tightening(column, Sieve(Arc::new(within)))
    }
}
