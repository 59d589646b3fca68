//! Parquet, encoded on every lane at once.
//!
//! A lane makes each row group as a small file of its own. The sink appends that file's pages as they are and keeps
//! its footer, and at the end it joins the footers, with their offsets moved, into one.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use millrun_engine::{Error, Outbox, Packet, Result, Share};
use millrun_parquet::{Purpose, RowGroupWriter};
use parquet::arrow::ArrowWriter;
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    FileMetaData, ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter, RowGroupMetaData,
};

use super::columnar::{Conformer, stored_schema};
use super::encode::{Address, Encode};
use crate::Format;

pub(super) const MAGIC: &[u8] = b"PAR1";

/// The footer's length, and the magic again.
const TRAILER_BYTES: usize = 8;

const GROUP_ROWS: usize = 1 << 20;
const LEAST_GROUP_BYTES: usize = 512 << 10;
const MOST_GROUP_BYTES: usize = 32 << 20;

/// The most parts that one lane has a row group under way for.
const MOST_OPEN_GROUPS: usize = 16;

pub(super) struct ParquetEncoder {
    conformer: Conformer,
    share: Share,
    groups: Vec<Group>,
}

struct Group {
    address: Address,
    sequence: u64,
    schema: SchemaRef,
    writer: RowGroupWriter,
}

impl ParquetEncoder {
    pub fn new(conformer: Conformer, share: Share) -> Self {
        ParquetEncoder { conformer, share, groups: Vec::new() }
    }

    fn send(&mut self, index: usize, out: &mut Outbox) -> Result<()> {
        let (Group { address, sequence, writer, .. }, mut file) = (self.groups.remove(index), Vec::new());
        writer.finish(&mut file).map_err(unwritable)?;
        out.send(address.packet(sequence, Packet::batch_of_bytes(file)?));
        Ok(())
    }

    fn open(&mut self, packet: &Packet, batch: &RecordBatch, out: &mut Outbox) -> Result<usize> {
        let address = Address::of(packet);
        match self.groups.iter().position(|group| group.address == address) {
            Some(index) if self.groups[index].schema == *batch.schema_ref() => return Ok(index),
            Some(index) => self.send(index, out)?,
            None if self.groups.len() == MOST_OPEN_GROUPS => self.send(0, out)?,
            None => {}
        }
        let writer = RowGroupWriter::new(batch, Purpose::Output).map_err(unwritable)?;
        self.groups.push(Group { address, sequence: packet.sequence, schema: batch.schema(), writer });
        Ok(self.groups.len() - 1)
    }
}

impl Encode for ParquetEncoder {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let batch = self.conformer.conform(&packet)?;
        let index = self.open(&packet, &batch, out)?;
        self.groups[index].writer.write(&batch).map_err(unwritable)?;
        if self.groups[index].writer.rows() >= GROUP_ROWS {
            return self.send(index, out);
        }
        // While a row group is put together it is there twice, and the one before may not be written yet.
        let limit = (self.share.bytes() / 3).clamp(LEAST_GROUP_BYTES, MOST_GROUP_BYTES);
        let sizes = || self.groups.iter().map(|group| group.writer.bytes());
        match sizes().enumerate().max_by_key(|(_, bytes)| *bytes) {
            Some((largest, _)) if sizes().sum::<usize>() >= limit => self.send(largest, out),
            _ => Ok(()),
        }
    }

    fn flush(&mut self, out: &mut Outbox) -> Result<()> {
        (0..self.groups.len()).try_for_each(|_| self.send(0, out))
    }
}

fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::Data(format!("the results can't be written as Parquet: {cause}"))
}

/// The footer of a file that has the planned columns and no rows.
pub(super) fn blank_footer(planned: &Schema) -> Result<FileMetaData> {
    let writer = ArrowWriter::try_new(io::sink(), stored_schema(planned, Format::Parquet), None);
    Ok(writer.and_then(ArrowWriter::close).map_err(unwritable)?.file_metadata().clone())
}

/// The footers of the row groups that a file has so far. They are kept encoded, at a quarter of the size.
pub(super) struct Footers {
    blank: Arc<FileMetaData>,
    /// Each footer, and how far its pages have moved.
    groups: Vec<(Box<[u8]>, i64)>,
    page_bytes: i64,
}

impl Footers {
    pub fn new(blank: Arc<FileMetaData>) -> Footers {
        Footers { blank, groups: Vec::new(), page_bytes: 0 }
    }

    /// Whether `piece` has the columns of the row groups before it.
    pub fn accepts(&self, piece: &[u8]) -> io::Result<bool> {
        let Some((first, _)) = self.groups.first() else { return Ok(true) };
        Ok(decode(first)?.file_metadata().schema() == decode(split(piece)?.1)?.file_metadata().schema())
    }

    /// Writes the pages of `piece`, and says how much memory its footer takes.
    pub fn append(&mut self, piece: &[u8], to: &mut dyn Write) -> io::Result<usize> {
        let (pages, footer) = split(piece)?;
        to.write_all(pages)?;
        self.groups.push((footer.into(), self.page_bytes));
        self.page_bytes += pages.len() as i64;
        Ok(footer.len())
    }

    pub fn finish(self, to: &mut dyn Write) -> io::Result<()> {
        let first = self.groups.first().map(|(footer, _)| decode(footer)).transpose()?;
        // The blank footer also holds the Arrow schema, which is right unless a stream's types have changed.
        let changed =
            first.as_ref().map(|first| first.file_metadata()).filter(|own| own.schema() != self.blank.schema());
        let file = changed.unwrap_or(&self.blank);
        let mut groups = Vec::with_capacity(self.groups.len());
        for (footer, shift) in self.groups {
            for group in decode(&footer)?.row_groups() {
                groups.push(moved(group, shift, file)?);
            }
        }
        let file = FileMetaData::new(
            file.version(),
            groups.iter().map(RowGroupMetaData::num_rows).sum(),
            file.created_by().map(str::to_string),
            file.key_value_metadata().cloned(),
            file.schema_descr_ptr(),
            file.column_orders().cloned(),
        );
        let mut footer = Vec::new();
        ParquetMetaDataWriter::new(&mut footer, &ParquetMetaData::new(file, groups)).finish()?;
        to.write_all(&footer)
    }
}

/// The pages and the footer of a whole file.
fn split(piece: &[u8]) -> io::Result<(&[u8], &[u8])> {
    let parts = piece.strip_prefix(MAGIC).and_then(|rest| {
        let (body, trailer) = rest.split_last_chunk::<TRAILER_BYTES>()?;
        let footer_bytes = u32::from_le_bytes(*trailer.first_chunk()?) as usize;
        Some(body.split_at(body.len().checked_sub(footer_bytes)?))
    });
    parts.ok_or_else(|| io::Error::other("expected an encoded row group"))
}

fn decode(footer: &[u8]) -> io::Result<ParquetMetaData> {
    Ok(ParquetMetaDataReader::decode_metadata(footer)?)
}

fn moved(group: &RowGroupMetaData, shift: i64, file: &FileMetaData) -> Result<RowGroupMetaData, ParquetError> {
    let columns = group.columns().iter().map(|column| {
        let builder = column.clone().into_builder().set_data_page_offset(column.data_page_offset() + shift);
        builder.set_dictionary_page_offset(column.dictionary_page_offset().map(|offset| offset + shift)).build()
    });
    RowGroupMetaData::builder(file.schema_descr_ptr())
        .set_column_metadata(columns.collect::<Result<_, _>>()?)
        .set_num_rows(group.num_rows())
        .set_total_byte_size(group.total_byte_size())
        .set_file_offset(group.file_offset().unwrap_or(MAGIC.len() as i64) + shift)
        .build()
}
