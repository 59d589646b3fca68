//! Batches that are kept in memory or, failing that, in a temporary file.
//!
//! A spill file is a series of small Parquet files, one for each batch, each after a label of its owner's choice. No
//! footer stays in memory, and any batch can be read alone, from any thread.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use millrun_engine::{BoxError, Context, Error, Result, counter};
use millrun_parquet::{Outcome, Purpose, RowGroupReader, RowGroupWriter};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};

struct SpillFile {
    file: File,
    context: Context,
}

/// One stored batch and its label.
#[derive(Clone)]
pub(crate) enum Block {
    Kept(Box<(Box<[u8]>, RecordBatch)>),
    Spilled(Spilled),
}

#[derive(Clone)]
pub(crate) struct Spilled {
    file: Arc<SpillFile>,
    schema: SchemaRef,
    offset: u64,
    label_len: u32,
    data_len: usize,
}

impl Spilled {
    fn read(&self, skip: u32, len: usize) -> Result<Vec<u8>> {
        let SpillFile { file, context } = &*self.file;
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
        if let Block::Spilled(Spilled { file, offset, label_len, data_len, .. }) = self {
            let length = std::num::NonZero::new(u64::from(*label_len) + *data_len as u64);
            // It is only advice.
            let _ = rustix::fs::fadvise(&file.file, *offset, length, rustix::fs::Advice::WillNeed);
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
    file: Option<(Arc<SpillFile>, u64)>,
    buffer: Vec<u8>,
}

impl Spiller {
    pub fn new(context: &Context) -> Spiller {
        Spiller { context: context.clone(), file: None, buffer: Vec::new() }
    }

    /// Leaves the present file to its blocks, so that its space comes back once they are done with.
    pub fn start_new_file(&mut self) {
        self.file = None;
    }

    /// Writes `batch`, which must have rows.
    pub fn write(&mut self, label: &[u8], batch: &RecordBatch) -> Result<Block> {
        self.context.check_cancelled()?;
        self.buffer.clear();
        self.buffer.extend_from_slice(label);
        encode(batch, &mut self.buffer).map_err(parquet_error)?;
        let (file, end) = match &mut self.file {
            Some(open) => open,
            none => {
                none.insert((Arc::new(SpillFile { file: self.context.temp_file()?, context: self.context.clone() }), 0))
            }
        };
        write_at(&file.file, &self.buffer, *end).map_err(|cause| self.context.temp_error(cause))?;
        self.context.counter(counter::SPILLED_BYTES).add(self.buffer.len());
        let offset = std::mem::replace(end, *end + self.buffer.len() as u64);
        let (label_len, data_len) = (label.len() as u32, self.buffer.len() - label.len());
        Ok(Block::Spilled(Spilled { file: file.clone(), schema: batch.schema(), offset, label_len, data_len }))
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
