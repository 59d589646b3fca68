//! A row group as a small Parquet file of its own.

mod column;
mod snappy;
mod values;

use std::io::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use foldhash::HashSet;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::Compression;
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataWriter, RowGroupMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::TrackedWrite;
use parquet::schema::types::{ColumnPath, SchemaDescPtr};

use self::column::Column;
use crate::{Outcome, SLICE_ROWS};

/// A page of this size is still in the cache when it is compressed.
const PAGE_BYTES: usize = 256 << 10;

/// The rows that decide whether a column gets a dictionary.
const SAMPLE_ROWS: usize = 2048;

/// Who will read a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Anyone: it gets Snappy, statistics, and dictionaries where they pay.
    Output,
    /// Its writer, once, soon and whole, so all that would only cost time.
    Spill,
}

/// Gathers rows, encoded, in memory.
pub struct RowGroupWriter {
    encoder: Encoder,
    rows: usize,
}

enum Encoder {
    Flat(SchemaDescPtr, Vec<Column>),
    General(Box<ArrowWriter<Vec<u8>>>),
}

impl RowGroupWriter {
    /// An empty writer for rows like those of `sample`.
    pub fn new(sample: &RecordBatch, purpose: Purpose) -> Outcome<RowGroupWriter> {
        let is_coded = |column| purpose == Purpose::Output && repeats(column);
        let coded: Vec<bool> = sample.columns().iter().map(is_coded).collect();
        let schema = Arc::new(ArrowSchemaConverter::new().convert(sample.schema_ref())?);
        let flat = |(index, column): (usize, &ArrayRef)| {
            Column::new(schema.columns().get(index)?.clone(), column.data_type(), purpose, coded[index])
        };
        let encoder = match sample.columns().iter().enumerate().map(flat).collect() {
            Some(columns) => Encoder::Flat(schema, columns),
            None => Encoder::General(Box::new(general(sample, purpose, &coded)?)),
        };
        Ok(RowGroupWriter { encoder, rows: 0 })
    }

    /// Adds rows of the sample's types.
    pub fn write(&mut self, batch: &RecordBatch) -> Outcome<()> {
        self.rows += batch.num_rows();
        match &mut self.encoder {
            Encoder::General(writer) => writer.write(batch)?,
            Encoder::Flat(_, columns) => {
                for (column, array) in columns.iter_mut().zip(batch.columns()) {
                    for start in (0..array.len()).step_by(SLICE_ROWS) {
                        column.write(&array.slice(start, SLICE_ROWS.min(array.len() - start)))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The rows so far.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// About how many bytes they take.
    pub fn bytes(&self) -> usize {
        match &self.encoder {
            Encoder::Flat(_, columns) => columns.iter().map(Column::bytes).sum(),
            Encoder::General(writer) => writer.in_progress_size(),
        }
    }

    /// Appends the file to `out`.
    pub fn finish(self, out: &mut Vec<u8>) -> Outcome<()> {
        let room = self.bytes() + self.bytes() / 16 + 4096;
        let (schema, columns) = match self.encoder {
            Encoder::Flat(schema, columns) => (schema, columns),
            Encoder::General(mut writer) => {
                // The writer counts its own bytes, and has not passed any on yet.
                out.reserve(room);
                out.append(writer.inner_mut());
                std::mem::swap(out, writer.inner_mut());
                *out = writer.into_inner()?;
                return Ok(());
            }
        };
        out.reserve(room);
        let mut file = TrackedWrite::new(out);
        file.write_all(b"PAR1")?;
        let start = file.bytes_written() as i64;
        let chunks = columns.into_iter().map(|column| column.finish(&mut file)).collect::<Outcome<Vec<_>>>()?;
        let group = RowGroupMetaData::builder(schema.clone())
            .set_total_byte_size(chunks.iter().map(|chunk| chunk.uncompressed_size()).sum())
            .set_column_metadata(chunks)
            .set_num_rows(self.rows as i64)
            .set_file_offset(start)
            .build()?;
        let footer =
            ParquetMetaData::new(FileMetaData::new(1, self.rows as i64, None, None, schema, None), vec![group]);
        Ok(ParquetMetaDataWriter::new(file.into_inner()?, &footer).finish()?)
    }
}

fn general(sample: &RecordBatch, purpose: Purpose, coded: &[bool]) -> Outcome<ArrowWriter<Vec<u8>>> {
    let properties = WriterProperties::builder().set_offset_index_disabled(true).set_max_row_group_row_count(None);
    let mut properties = match purpose {
        Purpose::Spill => properties
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_write_batch_size(SLICE_ROWS),
        Purpose::Output => properties
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_write_batch_size(4096)
            .set_data_page_size_limit(PAGE_BYTES)
            .set_dictionary_page_size_limit(PAGE_BYTES),
    };
    for (field, _) in sample.schema_ref().fields().iter().zip(coded).filter(|(_, is_coded)| !**is_coded) {
        properties = properties.set_column_dictionary_enabled(ColumnPath::new(vec![field.name().clone()]), false);
    }
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(Vec::new(), sample.schema(), options)?)
}

/// Appends `number`, seven bits to a byte.
pub fn put_varint(mut number: usize, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Whether a dictionary may pay. A sample too small to tell gets one, which is dropped if it outgrows its page.
fn repeats(column: &ArrayRef) -> bool {
    let sample = column.slice(0, column.len().min(SAMPLE_ROWS));
    let data = sample.to_data();
    let values: HashSet<&[u8]> = match (sample.data_type(), sample.data_type().primitive_width()) {
        (DataType::Utf8View, _) => sample.as_string_view().bytes_iter().collect(),
        (DataType::BinaryView, _) => sample.as_binary_view().bytes_iter().collect(),
        (DataType::Utf8, _) => sample.as_string::<i32>().iter().flatten().map(str::as_bytes).collect(),
        (_, Some(width)) => data.buffers()[0].chunks_exact(width).skip(data.offset()).take(data.len()).collect(),
        _ => return true,
    };
    // So many repeats in a full sample mean a few ten thousand values at most, which is what a page holds.
    values.len() <= 128.max(sample.len() - sample.len().min(SAMPLE_ROWS / 16))
}
