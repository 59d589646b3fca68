//! Parquet: row groups are read a page at a time, and skipped when their statistics rule them out.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Fields, IntervalUnit, IntervalYearMonthType, Schema, TimeUnit};
use bytes::Bytes;
use millrun_engine::{Sieve, TEXT};
use millrun_parquet::{RowGroupReader, SharedDictionaries, Sizes, held_bytes};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::Type;
use parquet::errors::ParquetError;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{ColumnChunkMetaData, FooterTail, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};

use super::super::positioned::{Handle, append_at, read_at};
use super::super::prune::may_match;
use super::{Batches, Decoded, Portion, Portions, Request, check_unchanged, conform, staged};

/// Each part of a row group decodes the dictionary and its first page again, so a part is seldom smaller.
const LEAST_PART_ROWS: usize = 256 << 10;
/// Rather than leave a lane idle, it is given a part with only this many rows, if those decode to this many bytes.
const LEAST_LANE_ROWS: usize = 32 << 10;
const LEAST_LANE_BYTES: usize = 4 << 20;

/// The rows of a larger part would fill a link while those before them are written.
const ORDERED_PART_BYTES: usize = 64 << 20;
const LEAST_ORDERED_ROWS: usize = 16 << 10;

/// With this many portions each, the lanes finish at about the same time.
const PORTIONS_PER_LANE: usize = 4;

/// Most writers end a page soon after 1 MiB. To read such a page in pieces would save little.
const USUAL_PAGE_BYTES: usize = 3 << 19;
/// Beyond this, pieces that stay in the cache are the quicker way too.
const HUGE_PAGE_BYTES: usize = 16 << 20;

/// Pages may take this much of what a job has beyond its limit.
const SPARE_PAGE_BYTES: usize = 8 << 20;
/// So may a footer, which is this many times as large once it is decoded.
const SPARE_FOOTER_BYTES: usize = 32 << 20;
const FOOTER_GROWTH: usize = 8;

/// Most page headers fit in this.
const HEADER_BUFFER_BYTES: usize = 1 << 10;

/// The room that one decoded value takes, apart from the bytes of long text.
const VALUE_BYTES: usize = 16;

/// Decimals take 16 bytes each, and so does every step of arithmetic on them, so fewer rows stay in the cache.
const DECIMAL_BATCH_ROWS: usize = 2 << 10;

#[derive(Clone)]
pub(super) struct Positioned {
    pub file: Arc<Handle>,
    pub size: u64,
    pub offset: u64,
}

impl Length for Positioned {
    fn len(&self) -> u64 {
        self.size
    }
}

impl Read for Positioned {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        read_at(&self.file, buffer, self.offset).inspect(|&count| self.offset += count as u64)
    }
}

impl ChunkReader for Positioned {
    type T = BufReader<Positioned>;

    fn get_read(&self, offset: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::with_capacity(HEADER_BUFFER_BYTES, Positioned { offset, ..self.clone() }))
    }

    fn get_bytes(&self, offset: u64, length: usize) -> Result<Bytes, ParquetError> {
        if offset.saturating_add(length as u64) > self.size {
            return Err(ParquetError::EOF("a page lies beyond the end of the file".into()));
        }
        let mut bytes = Vec::new();
        append_at(&self.file, &mut bytes, offset, length)?;
        Ok(bytes.into())
    }
}

/// The footer, set up to decode text and bytes straight into views.
fn footer(file: &Positioned) -> Decoded<ArrowReaderMetadata> {
    let stored = ArrowReaderMetadata::load(file, ArrowReaderOptions::new())?;
    let mut pairs = stored.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let is_from_spark = pairs.any(|pair| pair.key.starts_with("org.apache.spark."));
    retyped(&stored, |index, data_type| {
        let values = if let DataType::Dictionary(_, values) = data_type { values } else { data_type };
        let is_int96 = |leaf| stored.parquet_schema().column(leaf).physical_type() == Type::INT96;
        match values {
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => TEXT,
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView => DataType::BinaryView,
            // Spark keeps microseconds, and years such as 9999, which would overflow as nanoseconds.
            DataType::Timestamp(_, zone) if is_from_spark && leaves(&stored, index).any(is_int96) => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            _ => data_type.clone(),
        }
    })
}

fn retyped(
    footer: &ArrowReaderMetadata,
    retype: impl Fn(usize, &DataType) -> DataType,
) -> Decoded<ArrowReaderMetadata> {
    let fields = footer.schema().fields().iter().enumerate();
    let fields: Fields =
        fields.map(|(index, field)| field.as_ref().clone().with_data_type(retype(index, field.data_type()))).collect();
    if &fields == footer.schema().fields() {
        return Ok(footer.clone());
    }
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    Ok(ArrowReaderMetadata::try_new(footer.metadata().clone(), options)?)
}

/// The stored columns that make up the column at `index`.
fn leaves(footer: &ArrowReaderMetadata, index: usize) -> impl Iterator<Item = usize> {
    let schema = footer.parquet_schema();
    (0..schema.num_columns()).filter(move |&leaf| schema.get_column_root_idx(leaf) == index)
}

pub(super) fn schema(file: Arc<Handle>, size: u64, memory: usize) -> Decoded<Schema> {
    let file = Positioned { file, size, offset: 0 };
    check_footer_fits(&file, memory)?;
    Ok(footer(&file)?.schema().as_ref().clone())
}

/// A footer that is cut off or overstated is left to its decoder.
fn check_footer_fits(file: &Positioned, memory: usize) -> Decoded<()> {
    let most = (memory / 2 + SPARE_FOOTER_BYTES) / FOOTER_GROWTH;
    if file.size <= most as u64 {
        return Ok(());
    }
    match FooterTail::try_from(&file.get_bytes(file.size - FOOTER_SIZE as u64, FOOTER_SIZE)?[..]) {
        Ok(tail) if (most + 1..file.size as usize).contains(&tail.metadata_length()) => Err(format!(
            "its footer of {} MiB is too large for --memory; raise that, or write the file with fewer row groups",
            tail.metadata_length().div_ceil(1 << 20)
        )
        .into()),
        _ => Ok(()),
    }
}

pub(super) fn portions(file: Arc<Handle>, size: u64, planned: &Schema, request: Request) -> Decoded<Portions> {
    let file = Positioned { file, size, offset: 0 };
    let footer = footer(&file)?;
    check_unchanged(footer.schema(), planned)?;
    let wanted = wanted_groups(&footer, &request);
    let portions_wanted = if request.lanes > 1 { request.lanes * PORTIONS_PER_LANE } else { 1 };
    let most_parts = portions_wanted.div_ceil(wanted.iter().filter(|&&wanted| wanted).count().max(1));
    let mask = ProjectionMask::roots(footer.parquet_schema(), request.columns.iter().map(|column| column.0));
    let lanes = request.lanes;
    let reader = Arc::new(Reader { file, footer, mask, request });

    let (mut portions, mut start) = (Vec::new(), 0_u64);
    for (index, group) in reader.footer.metadata().row_groups().iter().enumerate() {
        let rows = usize::try_from(group.num_rows())?;
        let lane_rows = LEAST_LANE_ROWS.max(LEAST_LANE_BYTES / reader.row_bytes(group).max(VALUE_BYTES));
        let parts = (rows / LEAST_PART_ROWS).max(1).next_multiple_of(lanes).min(rows / lane_rows);
        let in_order =
            (rows.saturating_mul(reader.row_bytes(group)) / ORDERED_PART_BYTES).min(rows / LEAST_ORDERED_ROWS);
        let parts = parts.max(if reader.request.is_ordered { in_order } else { 0 }).clamp(1, most_parts);
        // One part more than the lanes share evenly would be read alone.
        let parts = if parts > lanes { parts - parts % lanes } else { parts };
        let shared = (parts > 1).then(|| SharedDictionaries::new(reader.request.columns.len()));
        for part in (0..parts).filter(|_| wanted[index] && rows > 0) {
            let (reader, range) = (reader.clone(), rows * part / parts..rows * (part + 1) / parts);
            let shared = shared.clone().map(|shared| (shared, part));
            portions.push(Ok(Portion {
                start: start + range.start as u64,
                bytes: group.compressed_size() as u64 / parts as u64,
                open: Box::new(move || reader.read(index, range, shared)),
            }));
        }
        start += rows as u64;
    }
    Ok(Box::new(portions.into_iter()))
}

/// Whether each row group may hold a row that meets the constraints.
fn wanted_groups(footer: &ArrowReaderMetadata, request: &Request) -> Vec<bool> {
    let groups = footer.metadata().row_groups();
    let mut wanted = vec![true; groups.len()];
    for (index, seen_as, constraint) in &request.constraints {
        let field = footer.schema().field(*index);
        let Some(leaf) = leaves(footer, *index).next().filter(|_| !field.data_type().is_nested()) else { continue };
        let bounds = StatisticsConverter::from_column_index(leaf, field, footer.parquet_schema())
            .and_then(|converter| Ok((converter.row_group_mins(groups)?, converter.row_group_maxes(groups)?)));
        let Some(matches) = bounds.ok().and_then(|(min, max)| may_match(constraint, seen_as, &min, &max)) else {
            continue;
        };
        for ((wanted, group), matches) in wanted.iter_mut().zip(groups).zip(matches) {
            *wanted &= matches || !has_sound_bounds(group.column(leaf), field.data_type());
        }
    }
    wanted
}

/// Old writers compared bytes and unsigned numbers as if they were signed.
fn has_sound_bounds(chunk: &ColumnChunkMetaData, data_type: &DataType) -> bool {
    let is_signed = matches!(chunk.column_type(), Type::INT32 | Type::INT64 | Type::FLOAT | Type::DOUBLE)
        && !data_type.is_unsigned_integer();
    is_signed || chunk.statistics().is_some_and(|statistics| !statistics.is_min_max_deprecated())
}

struct Reader {
    file: Positioned,
    footer: ArrowReaderMetadata,
    mask: ProjectionMask,
    request: Request,
}

impl Reader {
    fn read(&self, index: usize, rows: Range<usize>, shared: Option<(SharedDictionaries, usize)>) -> Decoded<Batches> {
        let group = self.footer.metadata().row_group(index);
        if rows.start == 0 {
            self.refuse_months(index)?;
        }
        let (columns, mut batch_rows) = (&self.request.columns, self.request.batch_rows(self.row_bytes(group)));
        if columns.iter().any(|&(column, _)| self.footer.schema().field(column).data_type().is_decimal()) {
            batch_rows = batch_rows.min(DECIMAL_BATCH_ROWS);
        }
        let (memory, open_pages) = (self.request.context.memory(), self.request.context.lanes() * columns.len().max(1));
        let sizes = Sizes {
            batch_rows,
            whole_page: (memory / 16 / open_pages).clamp(USUAL_PAGE_BYTES, HUGE_PAGE_BYTES),
            largest_page: memory / 2,
            text_bytes: memory / 16 / self.request.context.lanes(),
        };
        if !self.pages_fit(group, sizes.whole_page) {
            // The batches of all columns must end at the same rows.
            let sizes = Sizes { text_bytes: usize::MAX, ..sizes };
            let column = |&(column, _): &(usize, bool)| {
                let (file, rows) = (self.file.clone(), (index, rows.clone()));
                Ok(Box::new(RowGroupReader::new(file, &self.footer, rows, &[(column, false)], sizes)?) as Batches)
            };
            return staged::side_by_side(columns.iter().map(column), &self.request.context);
        }
        let mut reader = RowGroupReader::new(self.file_for(group), &self.footer, (index, rows), columns, sizes)?;
        if let Some((dictionaries, part)) = &shared {
            reader = reader.sharing(dictionaries, *part, self.request.lanes);
        }
        Ok(Box::new(reader.sifting(self.sieves())))
    }

    /// Whether a lane has room for a page of each column at once, or would gain little by taking them in turn.
    fn pages_fit(&self, group: &RowGroupMetaData, whole_page: usize) -> bool {
        let context = &self.request.context;
        let room = (context.memory() / 4 + SPARE_PAGE_BYTES) / context.lanes();
        let fit = |size: &dyn Fn(&ColumnChunkMetaData) -> usize| {
            let sizes = Vec::from_iter(self.chunks(group).map(size));
            sizes.iter().copied().fold(0, usize::saturating_add) - sizes.iter().max().unwrap_or(&0) <= room
        };
        self.request.columns.len() < 2
            || fit(&|chunk| chunk.uncompressed_size() as usize)
            || fit(&|chunk| held_bytes(&self.file, chunk, whole_page))
    }

    /// The stored columns of `group` that are read.
    fn chunks<'a>(&self, group: &'a RowGroupMetaData) -> impl Iterator<Item = &'a ColumnChunkMetaData> {
        group.columns().iter().enumerate().filter(|(leaf, _)| self.mask.leaf_included(*leaf)).map(|(_, chunk)| chunk)
    }

    /// The filter's tests, each with the place of its column among those read, if there is another column to spare.
    fn sieves(&self) -> Vec<(usize, Sieve)> {
        let Request { columns, constraints, .. } = &self.request;
        let sieves = constraints.iter().filter(|_| columns.len() > 1).filter_map(|(index, seen_as, constraint)| {
            let (Sieve(test), seen_as) = (constraint.sieve.clone()?, seen_as.clone());
            let sieve = Sieve(Arc::new(move |values| test(&conform(values, &seen_as).ok()?)));
            Some((columns.iter().position(|column| column.0 == *index)?, sieve))
        });
        sieves.collect()
    }

    /// The file, told which of its bytes are wanted for `group`.
    fn file_for(&self, group: &RowGroupMetaData) -> Positioned {
        let ranges = self.chunks(group).map(|chunk| chunk.byte_range()).map(|(start, length)| start..start + length);
        Positioned { file: self.file.file.expecting(ranges), ..self.file.clone() }
    }

    /// The decoder would drop the months of an interval in silence.
    fn refuse_months(&self, group: usize) -> Decoded<()> {
        for &(column, _) in &self.request.columns {
            let field = self.footer.schema().field(column);
            if *field.data_type() != DataType::Interval(IntervalUnit::DayTime) {
                continue;
            }
            let months = DataType::Interval(IntervalUnit::YearMonth);
            let footer = retyped(&self.footer, |index, own| if index == column { &months } else { own }.clone())?;
            let mask = ProjectionMask::roots(footer.parquet_schema(), [column]);
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(self.file.clone(), footer);
            for batch in builder.with_row_groups(vec![group]).with_projection(mask).build()? {
                if batch?.column(0).as_primitive::<IntervalYearMonthType>().iter().flatten().any(|months| months != 0) {
                    return Err(
                        format!("column '{}' has intervals of months, which are not supported", field.name()).into()
                    );
                }
            }
        }
        Ok(())
    }

    fn row_bytes(&self, group: &RowGroupMetaData) -> usize {
        let bytes = self.chunks(group).map(|chunk| {
            let stored = chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0));
            (stored as usize).max((chunk.num_values() as usize).saturating_mul(VALUE_BYTES))
        });
        bytes.fold(0, usize::saturating_add) / group.num_rows().max(1) as usize
    }
}
