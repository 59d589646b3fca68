//! Batches that are kept in memory or, failing that, in a temporary file.
//!
//! A spill file is a series of small Parquet files, one for each batch, each after a label of its owner's choice. No
//! footer stays in memory, and any batch can be read alone, from any thread.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use millrun_engine::{BoxError, Context, Error, Result, counter};
use millrun_parquet::{Outcome, Purpose, RowGroupReader, RowGroupWriter};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};

/// Space goes back to the system in stretches of about this size.
const STRETCH_BYTES: u64 = 4 << 20;

/// Neighbouring blocks of a file. When the last of them is dropped, their space is given back, so that a merge's output
/// takes their place on the disk and in the page cache.
struct Stretch {
    file: Arc<File>,
    context: Context,
    start: u64,
    end: AtomicU64,
}

#[cfg(target_os = "linux")]
impl Drop for Stretch {
    fn drop(&mut self) {
        use rustix::fs::{FallocateFlags, fallocate};
        // Part of a page would be zeroed, and so written again.
        const PAGE: u64 = 64 << 10;
        let (start, end) = (self.start.next_multiple_of(PAGE), *self.end.get_mut() / PAGE * PAGE);
        if start < end && Arc::strong_count(&self.file) > 1 {
            // Where there are no holes, the space comes back with the whole file.
            let _ = fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, end - start);
        }
    }
}

/// One stored batch and its label.
#[derive(Clone)]
pub(crate) enum Block {
    Kept(Box<(Box<[u8]>, RecordBatch)>),
    Spilled(Spilled),
}

#[derive(Clone)]
pub(crate) struct Spilled {
    stretch: Arc<Stretch>,
    schema: SchemaRef,
    offset: u64,
    label_len: u32,
    data_len: usize,
}

impl Spilled {
    fn read(&self, skip: u32, len: usize) -> Result<Vec<u8>> {
        let Stretch { file, context, .. } = &*self.stretch;
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, self.offset + u64::from(skip)).map_err(|cause| context.temp_error(cause))?;
        Ok(bytes)
    }
}

impl Block {
    pub fn kept(label: &[u8], batch: RecordBatch) -> Block {
        Block::Kept(Box::new((label.into(), batch)))
    }

    pub fn label(&self) -> Result<Box<[u8]>> {
        match self {
            Block::Kept(kept) => Ok(kept.0.clone()),
            Block::Spilled(spilled) => Ok(spilled.read(0, spilled.label_len as usize)?.into()),
        }
    }

    /// Has the system start to read it, so that the disk works while the lanes do.
    pub fn prefetch(&self) {
        #[cfg(target_os = "linux")]
        if let Block::Spilled(Spilled { stretch, offset, label_len, data_len, .. }) = self {
            let length = std::num::NonZero::new(u64::from(*label_len) + *data_len as u64);
            // It is only advice.
            let _ = rustix::fs::fadvise(&stretch.file, *offset, length, rustix::fs::Advice::WillNeed);
        }
    }

    pub fn schema(&self) -> &SchemaRef {
        match self {
            Block::Kept(kept) => kept.1.schema_ref(),
            Block::Spilled(spilled) => &spilled.schema,
        }
    }

    /// The batch as a Parquet file, without its Arrow schema.
    pub fn parquet(&self) -> Result<Bytes> {
        let mut bytes = Vec::new();
        match self {
            Block::Kept(kept) => encode(&kept.1, &mut bytes).map_err(parquet_error)?,
            Block::Spilled(spilled) => bytes = spilled.read(spilled.label_len, spilled.data_len)?,
        }
        Ok(bytes.into())
    }

    pub fn load(&self) -> Result<RecordBatch> {
        let spilled = match self {
            Block::Kept(kept) => return Ok(kept.1.clone()),
            Block::Spilled(spilled) => spilled,
        };
        let bytes = self.parquet()?;
        let columns = decode(bytes, &spilled.schema).map_err(parquet_error)?;
        Ok(RecordBatch::try_new(spilled.schema.clone(), columns)?)
    }
}

/// Appends blocks to a file, which it makes when it first needs one. The file goes when its last block does.
pub(crate) struct Spiller {
    context: Context,
    stretch: Option<Arc<Stretch>>,
    buffer: Vec<u8>,
}

impl Spiller {
    pub fn new(context: &Context) -> Spiller {
        Spiller { context: context.clone(), stretch: None, buffer: Vec::new() }
    }

    /// Leaves the present file to its blocks, so that its space comes back once they are done with.
    pub fn start_new_file(&mut self) {
        self.stretch = None;
    }

    /// Writes `batch`, which must have rows.
    pub fn write(&mut self, label: &[u8], batch: &RecordBatch) -> Result<Block> {
        self.context.check_cancelled()?;
        self.buffer.clear();
        self.buffer.extend_from_slice(label);
        encode(batch, &mut self.buffer).map_err(parquet_error)?;
        let stretch = self.open_stretch()?;
        let offset = stretch.end.load(Relaxed);
        write_at(&stretch.file, &self.buffer, offset).map_err(|cause| self.context.temp_error(cause))?;
        stretch.end.store(offset + self.buffer.len() as u64, Relaxed);
        self.context.counter(counter::SPILLED_BYTES).add(self.buffer.len());
        let (label_len, data_len) = (label.len() as u32, self.buffer.len() - label.len());
        Ok(Block::Spilled(Spilled { stretch, schema: batch.schema(), offset, label_len, data_len }))
    }

    /// The stretch that the next block goes in.
    fn open_stretch(&mut self) -> Result<Arc<Stretch>> {
        let (file, start) = match &self.stretch {
            Some(open) if open.end.load(Relaxed) - open.start < STRETCH_BYTES => {
                return Ok(open.clone());
            }
            Some(full) => (full.file.clone(), full.end.load(Relaxed)),
            None => (Arc::new(self.context.temp_file()?), 0),
        };
        let stretch = Stretch { file, context: self.context.clone(), start, end: start.into() };
        Ok(self.stretch.insert(Arc::new(stretch)).clone())
    }
}

fn write_at(file: &File, bytes: &[u8], offset: u64) -> std::io::Result<()> {
    #[cfg(test)]
    if WRITES_BEFORE_FAULT.replace(WRITES_BEFORE_FAULT.get().wrapping_sub(1)) == 0 {
        return Err(std::io::ErrorKind::StorageFull.into());
    }
    file.write_all_at(bytes, offset)
}

#[cfg(test)]
thread_local! {
    /// After this many writes, one fails.
    pub static WRITES_BEFORE_FAULT: std::cell::Cell<usize> = const { std::cell::Cell::new(usize::MAX) };
}

fn encode(batch: &RecordBatch, buffer: &mut Vec<u8>) -> Outcome<()> {
    let mut writer = RowGroupWriter::new(batch, Purpose::Spill)?;
    writer.write(batch)?;
    writer.finish(buffer)
}

fn decode(file: Bytes, schema: &SchemaRef) -> Outcome<Vec<ArrayRef>> {
    let footer = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new().with_schema(schema.clone()))?;
    let rows = footer.metadata().file_metadata().num_rows() as usize;
    let columns: Vec<_> = (0..schema.fields().len()).map(|column| (column, false)).collect();
    let batch = RowGroupReader::new(file, &footer, (0, 0..rows), &columns, rows)?.next().transpose()?;
    Ok(batch.map(|batch| batch.columns().to_vec()).unwrap_or_default())
}

fn parquet_error(error: BoxError) -> Error {
    Error::Data(format!("spilling to Parquet: {error}"))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use arrow::array::Int64Array;
    use millrun_engine::Settings;

    use super::*;

    #[test]
    fn space_comes_back_as_blocks_are_dropped_and_the_others_stay_whole() {
        let batch = |block: i64| {
            let numbers: ArrayRef = Arc::new(Int64Array::from_value(block, 30_000));
            RecordBatch::try_from_iter([("n", numbers)]).unwrap()
        };
        let mut spiller = Spiller::new(&Context::new(&Settings::default()).unwrap());
        let mut blocks = Vec::from_iter((0..100).map(|block| (block, spiller.write(b"key", &batch(block)).unwrap())));
        let file = spiller.open_stretch().unwrap().file.clone();
        let before = file.metadata().unwrap().blocks();
        blocks.retain(|(block, _)| [17, 18, 99].contains(block));
        assert!(file.metadata().unwrap().blocks() < before / 2);
        for (number, block) in blocks {
            assert_eq!((&*block.label().unwrap(), block.load().unwrap()), (&b"key"[..], batch(number)));
        }
    }
}
