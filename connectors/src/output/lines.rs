//! The formats that have a line for each row: text, CSV, TSV and JSON Lines.

use std::io::{self, Write};
use std::sync::Once;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use millrun_engine::{IoContext, Outbox, Packet, Result};

use super::cells::{Cells, Dialect, Object};
use super::encode::{Address, Encode, check_width};
use super::quoting;
use crate::{Codec, Format};

/// The text that is gathered for one compressed member. Smaller ones would pack worse.
const MEMBER_BYTES: usize = 1 << 20;

/// About twice as quick as level 6, for files that are a little larger.
const GZIP_LEVEL: flate2::Compression = flate2::Compression::new(3);

/// The most that is reserved on a guess, as one long row says little of the next batch.
const MOST_RESERVED: usize = 4 << 20;

const BLANK_ROW: &str = "a row of only nulls is printed as its separators, which readers of CSV take for a blank row; \
                         -o FILE and --output-format jsonl keep such rows";

pub(super) struct LineEncoder {
    format: Format,
    codec: Option<Codec>,
    columns: usize,
    /// Whether a row of nulls has `""` in each field, without which a reader would skip it as blank.
    marks_null_rows: bool,
    bytes_per_row: usize,
    /// The text that is held, and where it goes.
    text: Vec<u8>,
    place: Option<(Address, u64)>,
}

impl LineEncoder {
    pub fn new(schema: &Schema, format: Format, codec: Option<Codec>, marks_null_rows: bool) -> Self {
        let columns = schema.fields().len();
        LineEncoder {
            format,
            codec,
            columns,
            marks_null_rows,
            bytes_per_row: 8 * columns,
            text: Vec::new(),
            place: None,
        }
    }
}

impl Encode for LineEncoder {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        if has_header(self.format) {
            check_width(self.columns, &packet)?;
        }
        if has_header(self.format) && !self.marks_null_rows && has_blank_row(&packet.batch) {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| _ = writeln!(io::stderr(), "millrun: {BLANK_ROW}"));
        }
        let address = Address::of(&packet);
        if self.place.as_ref().is_some_and(|(held, _)| *held != address) {
            self.flush(out)?;
        }
        self.place = Some((address, packet.sequence));
        let (rows, start) = (packet.batch.num_rows(), self.text.len());
        self.text.reserve(self.bytes_per_row.saturating_mul(rows + rows / 8).min(MOST_RESERVED) + 32);
        put_rows(&packet.batch, self.format, self.marks_null_rows, &mut self.text, |text| text.push(b'\n'))?;
        self.bytes_per_row = (self.text.len() - start).div_ceil(rows);
        if self.codec.is_none() || self.text.len() >= MEMBER_BYTES {
            self.flush(out)?;
        }
        Ok(())
    }

    fn flush(&mut self, out: &mut Outbox) -> Result<()> {
        if let Some((address, sequence)) = self.place.take() {
            let mut bytes = pack(std::mem::take(&mut self.text), self.codec)?;
            // A link's credit counts the length alone.
            if bytes.capacity() > 2 * bytes.len() {
                bytes.shrink_to_fit();
            }
            out.send(address.packet(sequence, Packet::batch_of_bytes(bytes)?));
        }
        Ok(())
    }
}

fn has_header(format: Format) -> bool {
    matches!(format, Format::Csv | Format::Tsv)
}

fn has_blank_row(batch: &RecordBatch) -> bool {
    let valid = batch.columns().iter().map(|column| Some(column.logical_nulls()?.into_inner()));
    let any_valid = valid.reduce(|any, valid| Some(&any? | &valid?)).flatten();
    batch.num_columns() > 1 && any_valid.is_some_and(|any| any.count_set_bits() < any.len())
}

fn separator(format: Format) -> u8 {
    if format == Format::Csv { b',' } else { b'\t' }
}

/// The line that names the columns, if the format has one.
pub(super) fn header(schema: &Schema, format: Format) -> Vec<u8> {
    let mut header = Vec::new();
    if has_header(format) {
        for (index, field) in schema.fields().iter().enumerate() {
            quoting::put_telling_field(field.name().as_bytes(), &mut header);
            header.push(if index + 1 < schema.fields().len() { separator(format) } else { b'\n' });
        }
    }
    header
}

/// The cells of every column of `batch`.
pub(super) fn cells_of(batch: &RecordBatch, dialect: Dialect) -> Result<Vec<Cells>> {
    let fields = batch.schema_ref().fields().iter();
    fields.zip(batch.columns()).map(|(field, column)| Cells::new(field, column, dialect)).collect()
}

/// Appends the text of each row to `out`, and has `end_row` called after it.
pub(super) fn put_rows(
    batch: &RecordBatch,
    format: Format,
    marks_null_rows: bool,
    out: &mut Vec<u8>,
    mut end_row: impl FnMut(&mut Vec<u8>),
) -> Result<()> {
    let separator = separator(format);
    let dialect = match format {
        Format::Jsonl => {
            let object = Object::new(batch.schema_ref().fields(), batch.columns())?;
            for row in 0..batch.num_rows() {
                object.put(row, out);
                end_row(out);
            }
            return Ok(());
        }
        Format::Text => Dialect::Raw,
        _ if batch.num_columns() == 1 => Dialect::Sole,
        _ => Dialect::Delimited(separator),
    };
    let columns = cells_of(batch, dialect)?;
    let Some((last, others)) = columns.split_last() else {
        (0..batch.num_rows()).for_each(|_| end_row(out));
        return Ok(());
    };
    let may_be_blank =
        marks_null_rows && matches!(dialect, Dialect::Delimited(_)) && columns.iter().all(Cells::has_nulls);
    for row in 0..batch.num_rows() {
        if may_be_blank && columns.iter().all(|cells| cells.is_null(row)) {
            out.extend(others.iter().flat_map(|_| [b'"', b'"', separator]).chain(*b"\"\""));
            end_row(out);
            continue;
        }
        for cells in others {
            cells.put(row, out);
            out.push(separator);
        }
        last.put(row, out);
        end_row(out);
    }
    Ok(())
}

/// `text` as one whole member. Members laid end to end are a valid file, but for zlib, whose frame joins them.
pub(super) fn pack(text: Vec<u8>, codec: Option<Codec>) -> Result<Vec<u8>> {
    fn fed<W: Write>(mut encoder: W, text: &[u8]) -> io::Result<W> {
        encoder.write_all(text).map(|()| encoder)
    }
    let packed = match codec {
        None => Ok(text),
        Some(Codec::Gzip) => {
            fed(flate2::write::GzEncoder::new(Vec::new(), GZIP_LEVEL), &text).and_then(|encoder| encoder.finish())
        }
        Some(Codec::Bzip2) => fed(bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::default()), &text)
            .and_then(|encoder| encoder.finish()),
        Some(Codec::Deflate) => crate::zlib::pack(&text),
        Some(Codec::Zstd) => zstd::bulk::compress(&text, zstd::DEFAULT_COMPRESSION_LEVEL),
    };
    packed.at("compressing the output")
}
