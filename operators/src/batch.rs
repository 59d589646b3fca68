//! Small operations on whole batches.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{cast, take_arrays};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use millrun_engine::Result;
use millrun_engine::unpin_batch;
pub use millrun_engine::{make_batch, unpin};

/// These `rows` of `batch`.
pub fn take_rows(batch: &RecordBatch, rows: Vec<u32>) -> Result<RecordBatch> {
    let count = rows.len();
    make_batch(batch.schema(), take_arrays(batch.columns(), &UInt32Array::from(rows), None)?, count)
}

/// A batch of `schema`, but for the `columns` that are dictionaries of its types.
pub fn batch_of_own_types(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let pairs = || schema.fields().iter().zip(&columns);
    if pairs().all(|(field, column)| field.data_type() == column.data_type()) {
        return make_batch(schema.clone(), columns, rows);
    }
    let fields = pairs().map(|(field, column)| field.as_ref().clone().with_data_type(column.data_type().clone()));
    make_batch(Arc::new(Schema::new(Vec::from_iter(fields))), columns, rows)
}

/// As [`take_rows`], but the result shares no buffer with `batch`.
pub(crate) fn copy_rows(batch: &RecordBatch, rows: Vec<u32>) -> Result<RecordBatch> {
    unpin_batch(&take_rows(batch, rows)?)
}

/// `schema` with one more field at its end.
pub fn append_field(schema: &Schema, field: Field) -> SchemaRef {
    let fields: Vec<FieldRef> = schema.fields().iter().cloned().chain([Arc::new(field)]).collect();
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

/// `batch` with one more column at its end.
pub fn append_column(batch: &RecordBatch, field: Field, column: ArrayRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().cloned().chain([column]).collect();
    make_batch(append_field(batch.schema_ref(), field), columns, batch.num_rows())
}

/// `batch` with its columns cast to the types of `schema`.
pub fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| {
        if column.data_type() == field.data_type() { Ok(column.clone()) } else { cast(column, field.data_type()) }
    });
    make_batch(schema.clone(), columns.collect::<Result<_, _>>()?, batch.num_rows())
}

/// The schema that holds both `a` and `b`, which differ only where a column has widened to floats.
pub fn widest(a: &SchemaRef, b: &SchemaRef) -> SchemaRef {
    fn has_floats(data_type: &DataType) -> bool {
        match data_type {
            DataType::List(item) | DataType::LargeList(item) => has_floats(item.data_type()),
            other => other.is_floating(),
        }
    }
    if a == b {
        return a.clone();
    }
    let pairs = a.fields().iter().zip(b.fields());
    let fields: Vec<FieldRef> = pairs.map(|(a, b)| if has_floats(b.data_type()) { b } else { a }).cloned().collect();
    Arc::new(Schema::new_with_metadata(fields, a.metadata().clone()))
}

/// The bytes that the rows of `batch` would take if they were copied out of the buffers that they share.
pub fn data_bytes(batch: &RecordBatch) -> usize {
    fn of(column: &dyn Array) -> usize {
        match column.data_type() {
            DataType::Utf8View => 16 * column.len() + column.as_string_view().total_buffer_bytes_used(),
            DataType::BinaryView => 16 * column.len() + column.as_binary_view().total_buffer_bytes_used(),
            other => match other.primitive_width() {
                Some(width) => width * column.len(),
                None => column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_buffer_memory_size()),
            },
        }
    }
    batch.columns().iter().map(|column| of(column)).sum()
}

/// How many rows make a batch of about `target` bytes, if `rows` rows take `bytes`.
pub(crate) fn rows_within(target: usize, rows: usize, bytes: usize) -> usize {
    (target / bytes.div_ceil(rows.max(1)).max(1)).clamp(1, crate::BATCH_ROWS)
}

/// `schema` with the types that travel between actors: views for strings, and no dictionaries.
pub fn engine_schema(schema: &Schema) -> SchemaRef {
    fn plain(data_type: &DataType) -> DataType {
        match data_type {
            DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
            DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
            DataType::Dictionary(_, values) => plain(values),
            other => other.clone(),
        }
    }
    let field = |field: &FieldRef| field.as_ref().clone().with_data_type(plain(field.data_type()));
    Arc::new(Schema::new(schema.fields().iter().map(field).collect::<Vec<_>>()))
}
