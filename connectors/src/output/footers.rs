//! Joins row groups, each a small Parquet file of its own, into one file.
//!
//! A footer takes several times its size once decoded, and a wide file in little memory has a large one. So each row
//! group's entry is encoded as it comes, and the footer is put together from bytes.

use std::io::{self, Seek, Write};
use std::sync::Arc;

use arrow::datatypes::Schema;
use millrun_engine::{Context, Result};
use millrun_parquet::put_varint;
use parquet::arrow::ArrowWriter;
use parquet::file::metadata::{
    FileMetaData, ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter, RowGroupMetaData,
};
use tempfile::SpooledTempFile;

use super::columnar::stored_schema;
use super::parquet::unwritable;
use crate::Format;

pub(super) const MAGIC: &[u8] = b"PAR1";

/// The footer's length, and the magic again.
const TRAILER_BYTES: usize = 8;
/// Entries beyond this go to a temporary file.
const MOST_HELD_BYTES: usize = 4 << 20;

/// In Thrift: the tag of the list of row groups, which follows the number of rows, and that of a list's items.
const NEXT_LIST: u8 = 0x19;
const STRUCTS: u8 = 0x0c;
/// A list of this many items or more has its length after its tag.
const LONG_LIST: usize = 15;

/// The footer of a file that has the planned columns and no rows.
pub(super) fn blank_footer(planned: &Schema) -> Result<FileMetaData> {
    let writer = ArrowWriter::try_new(io::sink(), stored_schema(planned, Format::Parquet), None);
    Ok(writer.and_then(ArrowWriter::close).map_err(unwritable)?.file_metadata().clone())
}

/// The footer of a file so far.
pub(super) struct Footers {
    file: Arc<FileMetaData>,
    context: Context,
    /// How many bytes of the footer come before its number of rows, and how many after its row groups.
    ends: Option<(usize, usize)>,
    entries: SpooledTempFile,
    groups: usize,
    rows: usize,
    page_bytes: i64,
}

impl Footers {
    pub fn new(blank: Arc<FileMetaData>, context: &Context) -> Footers {
        let entries = tempfile::spooled_tempfile_in(MOST_HELD_BYTES, context.temp_dir());
        Footers { file: blank, context: context.clone(), ends: None, entries, groups: 0, rows: 0, page_bytes: 0 }
    }

    /// Whether `piece` has the columns of the row groups before it.
    pub fn accepts(&self, piece: &[u8]) -> io::Result<bool> {
        Ok(self.groups == 0 || self.file.schema() == split(piece)?.1.file_metadata().schema())
    }

    /// Writes the pages of `piece`, and says how many bytes it adds to the footer.
    pub fn append(&mut self, piece: &[u8], to: &mut dyn Write) -> io::Result<usize> {
        let ((pages, footer), mut added) = (split(piece)?, 0);
        // The blank footer also holds the Arrow schema, which is right unless a stream's types have changed.
        if self.groups == 0 && footer.file_metadata().schema() != self.file.schema() {
            self.file = Arc::new(footer.file_metadata().clone());
        }
        to.write_all(pages)?;
        for group in footer.row_groups().iter().filter(|group| group.num_rows() > 0) {
            let (alone, rows) = (self.encode(vec![self.moved(group)?])?, group.num_rows() as usize);
            let (before, after) = match self.ends {
                Some(ends) => ends,
                None => {
                    let blank = self.encode(Vec::new())?;
                    let before = blank.iter().zip(&alone).take_while(|(a, b)| a == b).count();
                    *self.ends.insert((before, blank.len() - before - counts(0, 0).len()))
                }
            };
            let entry = alone[before..alone.len() - after].strip_prefix(&counts(rows, 1)[..]).ok_or_else(unexpected)?;
            self.entries.write_all(entry).map_err(|cause| io::Error::other(self.context.temp_error(cause)))?;
            (self.groups, self.rows, added) = (self.groups + 1, self.rows + rows, added + entry.len());
        }
        self.page_bytes += pages.len() as i64;
        Ok(added)
    }

    pub fn finish(mut self, to: &mut dyn Write) -> io::Result<()> {
        let (blank, entry_bytes) = (self.encode(Vec::new())?, self.entries.stream_position()?);
        let (start, end) = match self.ends {
            Some((before, after)) => {
                ([&blank[..before], &counts(self.rows, self.groups)].concat(), &blank[blank.len() - after..])
            }
            None => (Vec::new(), &blank[..]),
        };
        let length = u32::try_from((start.len() + end.len()) as u64 + entry_bytes);
        let length =
            length.map_err(|_| io::Error::other("the footer is over 4 GiB; use more --reducers or --memory"))?;
        self.entries.rewind()?;
        let mut to = io::BufWriter::with_capacity(64 << 10, to);
        to.write_all(&start)?;
        io::copy(&mut self.entries, &mut to)?;
        to.write_all(&[end, &length.to_le_bytes(), MAGIC].concat())?;
        to.into_inner().map(drop).map_err(io::IntoInnerError::into_error)
    }

    /// The footer, without its trailer, of a file with only these `groups`.
    fn encode(&self, groups: Vec<RowGroupMetaData>) -> io::Result<Vec<u8>> {
        let mut footer = Vec::new();
        ParquetMetaDataWriter::new(&mut footer, &ParquetMetaData::new((*self.file).clone(), groups)).finish()?;
        footer.truncate(footer.len() - TRAILER_BYTES);
        Ok(footer)
    }

    /// `group`, with its pages after those so far.
    fn moved(&self, group: &RowGroupMetaData) -> io::Result<RowGroupMetaData> {
        let shift = self.page_bytes;
        let columns = group.columns().iter().map(|column| {
            let builder = column.clone().into_builder().set_data_page_offset(column.data_page_offset() + shift);
            builder.set_dictionary_page_offset(column.dictionary_page_offset().map(|offset| offset + shift)).build()
        });
        Ok(RowGroupMetaData::builder(self.file.schema_descr_ptr())
            .set_column_metadata(columns.collect::<Result<_, _>>()?)
            .set_num_rows(group.num_rows())
            .set_total_byte_size(group.total_byte_size())
            .set_file_offset(group.file_offset().unwrap_or(MAGIC.len() as i64) + shift)
            .build()?)
    }
}

/// The number of rows and the start of the list of row groups, as Thrift has them.
fn counts(rows: usize, groups: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    put_varint(rows << 1, &mut bytes);
    bytes.extend([NEXT_LIST, (groups.min(LONG_LIST) as u8) << 4 | STRUCTS]);
    if groups >= LONG_LIST {
        put_varint(groups, &mut bytes);
    }
    bytes
}

/// The pages and the footer of a whole file.
fn split(piece: &[u8]) -> io::Result<(&[u8], ParquetMetaData)> {
    let parts = piece.strip_prefix(MAGIC).and_then(|rest| {
        let (body, trailer) = rest.split_last_chunk::<TRAILER_BYTES>()?;
        let footer_bytes = u32::from_le_bytes(*trailer.first_chunk()?) as usize;
        Some(body.split_at(body.len().checked_sub(footer_bytes)?))
    });
    let (pages, footer) = parts.ok_or_else(unexpected)?;
    Ok((pages, ParquetMetaDataReader::decode_metadata(footer)?))
}

fn unexpected() -> io::Error {
    io::Error::other("expected an encoded row group")
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use arrow::compute::concat_batches;
    use millrun_engine::Settings;
    use millrun_parquet::{Purpose, RowGroupWriter};
    use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

    use super::*;

    #[test]
    fn any_number_of_row_groups_read_back_whether_or_not_their_entries_were_spooled() {
        let context = Context::new(&Settings::default()).unwrap();
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..70));
        // Each entry repeats the name.
        let batch = RecordBatch::try_from_iter([("n".repeat(40_000), numbers)]).unwrap();
        for groups in [0, 1, 14, 15, 130] {
            let mut footers = Footers::new(Arc::new(blank_footer(batch.schema_ref()).unwrap()), &context);
            let mut file = MAGIC.to_vec();
            for _ in 0..groups {
                let (mut writer, mut piece) = (RowGroupWriter::new(&batch, Purpose::Output).unwrap(), Vec::new());
                writer.write(&batch).and_then(|()| writer.finish(&mut piece)).unwrap();
                footers.append(&piece, &mut file).unwrap();
            }
            assert_eq!(footers.entries.is_rolled(), groups > 100);
            footers.finish(&mut file).unwrap();
            let reader = ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(file)).unwrap();
            let (footer, schema) = (reader.metadata().clone(), reader.schema().clone());
            assert_eq!((footer.num_row_groups(), footer.file_metadata().num_rows()), (groups, 70 * groups as i64));
            let read = Vec::from_iter(reader.build().unwrap().map(Result::unwrap));
            let expected = concat_batches(batch.schema_ref(), vec![&batch; groups]).unwrap();
            assert_eq!(concat_batches(&schema, &read).unwrap().columns(), expected.columns());
        }
    }
}
