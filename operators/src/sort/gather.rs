//! Copies chosen rows of many batches into one, which pins none of their buffers.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, BinaryViewArray, BooleanArray, RecordBatch, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::compute::interleave;
use arrow::datatypes::{ArrowNativeType, DataType, SchemaRef};
use millrun_engine::{INLINE, Result, as_bytes, raw};

use super::entries::Entry;
use crate::batch::{make_batch, unpin};
use crate::cpu::prefetch;
use crate::keys::from_bytes;

/// Memory is fetched this many rows before it is needed.
const AHEAD: usize = 16;

/// One column of every source, cast once to the form in which it is copied.
enum Values {
    Flags(Vec<BooleanBuffer>),
    Four(Vec<ScalarBuffer<u32>>),
    Eight(Vec<ScalarBuffer<u64>>),
    Sixteen(Vec<ScalarBuffer<i128>>),
    Views(Vec<BinaryViewArray>, Vec<ScalarBuffer<u128>>),
    Other,
}

pub(super) struct Gatherer {
    schema: SchemaRef,
    columns: Vec<(Vec<ArrayRef>, Values)>,
}

impl Gatherer {
    /// Gathers the leading columns of `sources` that `schema` has.
    pub fn new<'a>(schema: SchemaRef, sources: impl Iterator<Item = &'a RecordBatch> + Clone) -> Gatherer {
        fn typed<T: ArrowNativeType>(arrays: &[ArrayRef]) -> Vec<ScalarBuffer<T>> {
            arrays.iter().map(|array| raw(array)).collect()
        }
        let columns = schema.fields().iter().enumerate().map(|(index, field)| {
            let arrays: Vec<ArrayRef> = sources.clone().map(|batch| batch.column(index).clone()).collect();
            let values = match (field.data_type(), field.data_type().primitive_width()) {
                (DataType::Utf8View | DataType::BinaryView, _) => {
                    assert!(arrays.iter().all(|array| array.data_type() == field.data_type()), "a column changed type");
                    Values::Views(arrays.iter().map(as_bytes).collect(), typed(&arrays))
                }
                (DataType::Boolean, _) => {
                    Values::Flags(arrays.iter().map(|flags| flags.as_boolean().values().clone()).collect())
                }
                (DataType::Decimal128(..), _) => Values::Sixteen(typed(&arrays)),
                (DataType::Interval(_), _) => Values::Other,
                (_, Some(4)) => Values::Four(typed(&arrays)),
                (_, Some(8)) => Values::Eight(typed(&arrays)),
                _ => Values::Other,
            };
            (arrays, values)
        });
        Gatherer { columns: columns.collect(), schema }
    }

    pub fn gather(&self, rows: &[Entry]) -> Result<RecordBatch> {
        let columns = self.columns.iter().zip(self.schema.fields()).map(|((arrays, values), field)| {
            let fixed = |values: Buffer| {
                let builder = ArrayData::builder(field.data_type().clone()).len(rows.len());
                Ok(make_array(builder.nulls(nulls(arrays, rows)).add_buffer(values).build()?))
            };
            match values {
                Values::Flags(sources) => {
                    let flag = |at: usize| sources[rows[at].source as usize].value(rows[at].row as usize);
                    Ok(Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(rows.len(), flag), nulls(arrays, rows)))
                        as _)
                }
                Values::Four(sources) => fixed(pick(sources, rows).into()),
                Values::Eight(sources) => fixed(pick(sources, rows).into()),
                Values::Sixteen(sources) => fixed(pick(sources, rows).into()),
                Values::Views(sources, views) => {
                    let bytes = strings(sources, pick(views, rows), rows, nulls(arrays, rows));
                    // SAFETY: these are whole values of columns that `new` checked to be of that type.
                    Ok(unsafe { from_bytes(bytes, field.data_type()) })
                }
                Values::Other => {
                    let arrays: Vec<&dyn Array> = arrays.iter().map(AsRef::as_ref).collect();
                    let rows: Vec<_> = rows.iter().map(|entry| (entry.source as usize, entry.row as usize)).collect();
                    unpin(interleave(&arrays, &rows)?)
                }
            }
        });
        make_batch(self.schema.clone(), columns.collect::<Result<_>>()?, rows.len())
    }
}

fn pick<T: ArrowNativeType>(sources: &[ScalarBuffer<T>], rows: &[Entry]) -> Vec<T> {
    let sources: Vec<&[T]> = sources.iter().map(|source| &source[..]).collect();
    let at = |entry: &Entry| &sources[entry.source as usize][entry.row as usize];
    let (mut picked, near_end) = (Vec::with_capacity(rows.len()), rows.len().saturating_sub(2 * AHEAD));
    picked.extend(rows.iter().zip(&rows[rows.len() - near_end..]).map(|(entry, later)| {
        prefetch(at(later));
        *at(entry)
    }));
    picked.extend(rows[near_end..].iter().map(at));
    picked
}

fn nulls(sources: &[ArrayRef], rows: &[Entry]) -> Option<NullBuffer> {
    let nulls: Vec<_> = sources.iter().map(|source| source.nulls().filter(|nulls| nulls.null_count() > 0)).collect();
    let is_valid = |entry: Entry| nulls[entry.source as usize].is_none_or(|nulls| nulls.is_valid(entry.row as usize));
    nulls.iter().any(Option::is_some).then(|| BooleanBuffer::collect_bool(rows.len(), |at| is_valid(rows[at])).into())
}

/// Copies the long strings of `views`, which are those of these `rows` of `sources`.
fn strings(
    sources: &[BinaryViewArray],
    mut views: Vec<u128>,
    rows: &[Entry],
    nulls: Option<NullBuffer>,
) -> BinaryViewArray {
    let long_bytes = |entry: &Entry, view: u128| {
        let buffers = sources[entry.source as usize].data_buffers();
        (view as u32 as usize > INLINE)
            .then(|| &buffers[(view >> 64) as u32 as usize][(view >> 96) as usize..][..view as u32 as usize])
    };
    let total = views.iter().map(|&view| view as u32 as usize).filter(|&len| len > INLINE).sum();
    assert!(u32::try_from(total).is_ok(), "a batch has 4 GiB of strings");
    let mut data = Vec::with_capacity(total);
    if total > 0 {
        for (at, entry) in rows.iter().enumerate() {
            if let Some(next) = rows.get(at + AHEAD).and_then(|entry| long_bytes(entry, views[at + AHEAD])) {
                [0, next.len() / 2, next.len() - 1]
                    .into_iter()
                    .for_each(|byte| prefetch(next.as_ptr().wrapping_add(byte)));
            }
            if let Some(bytes) = long_bytes(entry, views[at]) {
                views[at] = u128::from(views[at] as u64) | (data.len() as u128) << 96;
                data.extend_from_slice(bytes);
            }
        }
    }
    // SAFETY: each view was valid, and a long one now points at its own bytes in `data`, the only buffer, which
    // was checked to be short enough for its offsets.
    unsafe { BinaryViewArray::new_unchecked(views.into(), vec![Buffer::from_vec(data)].into(), nulls) }
}
