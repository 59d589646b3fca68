//! Reads Parquet and Arrow IPC, by position and in parallel.

mod ipc;
mod parquet;
mod staged;
#[cfg(test)]
pub(super) mod tests;
mod types;

use std::io::{Read, Write};
use std::iter;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields, Schema};
use millrun_engine::{BoxError, Constraint, Context, Counter, Error, IoContext, Result, counter, expecting_panics};
use parking_lot::Mutex;
pub(super) use types::conform;
pub use types::conform_batch;
pub(super) use types::widen;

use super::entry::Entry;
use super::feed::interruptible;
use super::positioned::{Handle, read_at};
use super::source::{Reading, Split};
use crate::Format;

/// The most rows in a batch, and the most bytes, if memory allows.
const BATCH_ROWS: usize = 8 << 10;
const BATCH_BYTES: usize = 4 << 20;

/// A file of up to this size is opened and read by one lane.
const SMALL_FILE_BYTES: u64 = 256 << 10;

const COPY_BUFFER_BYTES: usize = 256 << 10;

/// What went wrong in a file, before its name is added.
type Decoded<T> = Result<T, BoxError>;
type Batches = Box<dyn Iterator<Item = Decoded<RecordBatch>> + Send>;

/// Rows that one lane reads.
struct Portion {
    /// The number of rows before them.
    start: u64,
    /// How far they take the progress through the file.
    bytes: u64,
    open: Box<dyn FnOnce() -> Decoded<Batches> + Send>,
}

type Portions = Box<dyn Iterator<Item = Decoded<Portion>> + Send>;

/// What a job wants of a file.
pub(super) struct Request {
    /// The indexes of columns, ascending, and whether each may come as a dictionary.
    pub columns: Vec<(usize, bool)>,
    /// Conditions on columns, by index, with the type that the job sees the column as.
    pub constraints: Vec<(usize, DataType, Constraint)>,
    /// The number of lanes that only this file can keep busy.
    pub lanes: usize,
    /// Whether the rows go on in order, so that a lane can get only a little ahead of the others.
    pub is_ordered: bool,
    pub context: Context,
}

impl Request {
    fn batch_bytes(&self) -> usize {
        let context = &self.context;
        context.batch_bytes().unwrap_or(BATCH_BYTES.min(context.memory() / 64 / context.lanes()))
    }

    /// How many rows of `row_bytes` make a batch.
    fn batch_rows(&self, row_bytes: usize) -> usize {
        (self.batch_bytes() / row_bytes.max(1)).clamp(1, BATCH_ROWS)
    }
}

/// About the bytes that the long strings of `column` take once each row has its own copy.
fn spelled_bytes(column: &ArrayRef) -> usize {
    match column.data_type() {
        DataType::Utf8View if !column.as_string_view().data_buffers().is_empty() => {
            column.as_string_view().total_buffer_bytes_used()
        }
        DataType::BinaryView => column.as_binary_view().total_buffer_bytes_used(),
        DataType::Dictionary(..) => {
            let entries = column.as_any_dictionary().values();
            entries.get_buffer_memory_size() / entries.len().max(1) * column.len()
        }
        _ => 0,
    }
}

/// Halves `batch` until the strings of each piece take `most_bytes`. A file's sizes don't show how long those are if
/// they repeat, or if they lie together.
fn pieces(batch: RecordBatch, most_bytes: usize) -> impl Iterator<Item = RecordBatch> {
    let mut pending = vec![batch];
    iter::from_fn(move || {
        let mut batch = pending.pop()?;
        while batch.num_rows() > 1 && batch.columns().iter().map(spelled_bytes).sum::<usize>() > most_bytes {
            let half = batch.num_rows() / 2;
            pending.push(batch.slice(half, batch.num_rows() - half));
            batch = batch.slice(0, half);
        }
        Some(batch)
    })
}

/// A Parquet or Arrow input. A file is open only while it is read, since a job may have thousands.
pub(super) struct Columnar {
    entry: Arc<Entry>,
    /// The unpacked copy of what can't be read by position.
    copy: Option<Arc<Handle>>,
    /// Its columns, with the types that actors use.
    pub schema: Schema,
}

impl Columnar {
    /// `last` has the columns of the file before, which thousands of files then need not each keep a copy of.
    pub fn open(entry: &Arc<Entry>, last: &Mutex<Fields>, context: &Context) -> Result<Columnar> {
        let is_packed = || entry.codec.is_some() && !is_bare_parquet(entry);
        let copy = (entry.size().is_none() || is_packed()).then(|| copy(entry, context)).transpose()?;
        let mut columnar = Columnar { entry: entry.clone(), copy, schema: Schema::empty() };
        let (file, size) = columnar.file()?;
        let read_schema = || match entry.format {
            Format::Parquet => parquet::schema(file, size, context.memory()),
            _ => ipc::schema(file, size),
        };
        columnar.schema = guard(entry, || Ok(types::plain_schema(&read_schema()?)))?;
        match &mut *last.lock() {
            same if *same == columnar.schema.fields => columnar.schema.fields = same.clone(),
            other => *other = columnar.schema.fields.clone(),
        }
        Ok(columnar)
    }

    fn file(&self) -> Result<(Arc<Handle>, u64)> {
        let file = match &self.copy {
            Some(copy) => copy.clone(),
            None => self.entry.open()?,
        };
        let size = file.size().at(&self.entry.name)?;
        Ok((file, size))
    }

    /// Reads the requested columns. They may have other encodings than [`Columnar::schema`] gives: see [`conform`].
    pub fn start(self: Arc<Self>, request: Request) -> Reading {
        let is_small = self.copy.is_none() && self.entry.size().is_some_and(|size| size <= SMALL_FILE_BYTES);
        let splits = iter::once_with(move || self.splits(request).unwrap_or_else(|e| Box::new(iter::once(failed(e)))));
        let splits = splits.flatten();
        Reading::Lanes(match is_small {
            true => Box::new(iter::once(Box::new(splits.flatten()) as Split)),
            false => Box::new(splits),
        })
    }

    fn splits(&self, mut request: Request) -> Result<Box<dyn Iterator<Item = Split> + Send>> {
        let (entry, (file, size)) = (self.entry.clone(), self.file()?);
        let (bytes, rows) =
            (request.context.counter(counter::INPUT_BYTES), request.context.counter(counter::INPUT_ROWS));
        let list_portions = if entry.format == Format::Parquet { parquet::portions } else { ipc::portions };
        if entry.span.is_some() {
            // All tasks must cut the file alike.
            request.lanes = 1;
        }
        let (columns, most_bytes) = (request.columns.len(), request.batch_bytes().saturating_mul(4));
        let mut portions = guard(&entry, || list_portions(file, size, &self.schema, request))?;
        // Skipped columns and rows count as read, so that progress ends at the size on disk.
        let mut uncounted = entry.size().unwrap_or(size);
        if let Some(span) = entry.span.map(|span| span.nominal()) {
            (uncounted, portions) = (span.end - span.start, within(span, size, portions));
        }
        Ok(Box::new(iter::from_fn(move || {
            let portion = guard(&entry, || portions.next().transpose()).transpose();
            let progress = portion.iter().flatten().next().map_or(uncounted, |portion| portion.bytes.min(uncounted));
            uncounted -= progress;
            bytes.add(progress as usize);
            Some(
                portion?
                    .map_or_else(failed, |portion| split(entry.clone(), portion, (columns, most_bytes), rows.clone())),
            )
        })))
    }
}

/// The portions whose middle would lie in `span`, if they followed each other in a file of `size` bytes.
fn within(span: std::ops::Range<u64>, size: u64, portions: Portions) -> Portions {
    let mut offset = 0_u64;
    Box::new(portions.filter(move |portion| {
        let Ok(Portion { bytes, .. }) = portion else { return true };
        offset = offset.saturating_add(*bytes);
        span.contains(&(offset - bytes / 2).min(size - 1))
    }))
}

fn failed(error: Error) -> Split {
    Box::new(iter::once(Err(error)))
}

/// A batch that lacks the `columns` stands for rows that a sieve has stopped. They are only counted.
fn split(entry: Arc<Entry>, portion: Portion, (columns, most_bytes): (usize, usize), rows: Counter) -> Split {
    let mut line = portion.start + 1;
    let opened = iter::once_with(portion.open);
    let batches = opened.flat_map(|batches| batches.unwrap_or_else(|cause| Box::new(iter::once(Err(cause)))));
    let mut batches = batches.flat_map(move |batch| {
        let (batch, error) = batch.map_or_else(|cause| (None, Some(cause)), |batch| (Some(batch), None));
        batch.into_iter().flat_map(move |batch| pieces(batch, most_bytes)).map(Ok).chain(error.map(Err))
    });
    let pieces = iter::from_fn(move || {
        Some(guard(&entry, || batches.next().transpose()).transpose()?.map(|batch| {
            let origin = entry.origin(0, line);
            line += batch.num_rows() as u64;
            rows.add(batch.num_rows());
            (batch, origin)
        }))
    });
    Box::new(pieces.filter(move |piece| !piece.as_ref().is_ok_and(|(batch, _)| batch.num_columns() < columns)))
}

/// Names the file in an error, unless that names a place of its own. The decoders also panic on some kinds of damage.
fn guard<T>(entry: &Entry, decode: impl FnOnce() -> Decoded<T>) -> Result<T> {
    let decoded = expecting_panics(decode).unwrap_or_else(|| Err("the file is damaged".into()));
    decoded.map_err(|cause| {
        if matches!(cause.downcast_ref(), Some(Error::Io { .. } | Error::Cancelled)) {
            return cause.into();
        }
        let (text, wrappers) = (cause.to_string(), ["Parquet argument error: ", "Parquet error: ", "External: "]);
        let cause = wrappers.iter().fold(text.as_str(), |text, wrapper| text.trim_start_matches(wrapper));
        Error::Data(format!("{} can't be read as {}: {cause}", entry.name, entry.format.name()))
    })
}

/// A name such as `a.parquet.gz` often tells only how the pages within are compressed.
fn is_bare_parquet(entry: &Entry) -> bool {
    let mut magic = [0; 4];
    entry.open().is_ok_and(|file| read_at(&file, &mut magic, 0).is_ok()) && magic == *b"PAR1"
}

fn copy(entry: &Arc<Entry>, context: &Context) -> Result<Arc<Handle>> {
    let (entry, job) = (entry.clone(), context.clone());
    interruptible(context, move || {
        let (mut reader, mut copy) = (entry.bytes(Counter::default(), false)?, job.temp_file()?);
        let mut buffer = vec![0; COPY_BUFFER_BYTES];
        loop {
            job.check_cancelled()?;
            match reader.read(&mut buffer).map_err(|cause| entry.read_error(cause))? {
                0 => return Ok(Arc::new(Handle::File(copy))),
                count => copy.write_all(&buffer[..count]).map_err(|cause| job.temp_error(cause))?,
            }
        }
    })
}

/// Fails if a file's columns are no longer those that the job was planned with.
fn check_unchanged(found: &Schema, planned: &Schema) -> Decoded<()> {
    if types::plain_schema(found) == *planned { Ok(()) } else { Err("the file has changed since the job began".into()) }
}
