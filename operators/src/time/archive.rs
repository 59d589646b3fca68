//! Writes blocks of state into checkpoints as Parquet files, and reads each lane's share of them back.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use foldhash::HashMap;
use millrun_engine::{Error, IoContext, Result, Saved, Snapshot, StateFile};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaDataReader;

use super::shelf::Shelved;
use crate::batch::{copy_rows, make_batch};
use crate::fold::Table;
use crate::partition::{Hash, Partition};
use crate::spill::Block;

/// Each block is a row group, and a file's footer is in memory while it is written or read.
const MOST_BLOCKS_IN_A_FILE: usize = 2048;
/// When there are more than so many files of fewer than so many rows, they are joined.
const MOST_SMALL_FILES: usize = 16;
const SMALL_FILE_ROWS: usize = 1 << 16;

/// The files that hold a shelf's blocks. A block never changes, so most checkpoints only write the newest.
#[derive(Default)]
pub(super) struct Archive(Vec<Filed>);

struct Filed {
    file: StateFile,
    /// The serial numbers of its blocks.
    blocks: Vec<u64>,
    rows: usize,
}

impl Archive {
    /// Saves `items` as part of `table`. A file is kept while half of it is wanted, so the table may also have blocks
    /// that were given earlier and have been dropped since.
    pub fn save<'a>(&mut self, table: &str, items: impl Iterator<Item = &'a Shelved>, snapshot: &mut Snapshot) {
        let mut unfiled: HashMap<u64, &Shelved> = items.map(|item| (item.serial, item)).collect();
        let wanted = |filed: &Filed| filed.blocks.iter().filter_map(|block| Some(unfiled.get(block)?.rows)).sum();
        self.0.retain(|filed| filed.rows.div_ceil(2) <= wanted(filed));
        let is_small = |filed: &Filed| filed.rows < SMALL_FILE_ROWS && filed.blocks.len() < MOST_BLOCKS_IN_A_FILE / 2;
        if self.0.iter().filter(|filed| is_small(filed)).count() > MOST_SMALL_FILES {
            self.0.retain(|filed| !is_small(filed));
        }
        self.0.iter().flat_map(|filed| &filed.blocks).for_each(|block| _ = unfiled.remove(block));
        let mut unfiled = Vec::from_iter(unfiled.into_values());
        unfiled.sort_by_key(|item| item.serial);
        for items in alike(&unfiled, |item| &item.block) {
            self.0.push(Filed {
                file: file_of(items.iter().map(|item| item.block.clone()).collect()),
                blocks: items.iter().map(|item| item.serial).collect(),
                rows: items.iter().map(|item| item.rows).sum(),
            });
        }
        self.0.iter().for_each(|filed| snapshot.add(table, &filed.file));
    }
}

/// The runs of `items` whose blocks can share a file.
fn alike<T>(items: &[T], block: impl Fn(&T) -> &Block) -> impl Iterator<Item = &[T]> {
    items.chunk_by(move |a, b| block(a).schema() == block(b).schema()).flat_map(|run| run.chunks(MOST_BLOCKS_IN_A_FILE))
}

/// The files of `blocks`, none of which may be empty.
pub(super) fn files_of_blocks(blocks: Vec<Block>) -> Vec<StateFile> {
    let blocks = Vec::from_iter(blocks.into_iter().map(Arc::new));
    alike(&blocks, |block| block).map(|blocks| file_of(blocks.to_vec())).collect()
}

/// The files of `batches`. They are encoded in the background.
pub(super) fn files_of(batches: Vec<RecordBatch>) -> Vec<StateFile> {
    let filled = batches.into_iter().filter(|batch| batch.num_rows() > 0);
    files_of_blocks(filled.map(|batch| Block::kept(&[], batch)).collect())
}

/// The files of the groups of `table` that are `chosen`.
pub(super) fn files_of_table(table: &mut Table, chosen: impl Fn(u32) -> bool) -> Result<Vec<StateFile>> {
    let (mut batches, mut next) = (Vec::new(), 0);
    while let Some(mut groups) = table.slice(&mut next) {
        groups.retain(|&group| chosen(group));
        batches.push(table.export(&groups)?);
    }
    Ok(files_of(batches))
}

fn file_of(blocks: Vec<Arc<Block>>) -> StateFile {
    StateFile::new(move |to| {
        join(blocks, to).map_err(|cause| match cause {
            ParquetError::External(cause) => Error::from(cause),
            other => Error::Data(other.to_string()),
        })
    })
}

/// Writes one file with a row group for each block. The pages of one that has spilled are copied as they are.
fn join(blocks: Vec<Arc<Block>>, to: &mut (dyn Write + Send)) -> Result<(), ParquetError> {
    let Some(first) = blocks.first() else { return Ok(()) };
    let (mut writer, _) = ArrowWriter::try_new(to, first.schema().clone(), None)?.into_serialized_writer()?;
    for block in blocks {
        let bytes = block.parquet().map_err(|cause| ParquetError::External(cause.into()))?;
        for group in ParquetMetaDataReader::new().parse_and_finish(&bytes)?.row_groups() {
            let mut copy = writer.next_row_group()?;
            for column in group.columns() {
                let closed = ColumnCloseResult {
                    bytes_written: column.compressed_size() as u64,
                    rows_written: group.num_rows() as u64,
                    metadata: column.clone(),
                    bloom_filter: None,
                    column_index: None,
                    offset_index: None,
                };
                copy.append_column(&bytes, closed)?;
            }
            copy.close()?;
        }
    }
    writer.close().map(drop)
}

/// Gives `take` each block that one earlier `lane` saved in `table`.
pub(super) fn load(
    saved: &Saved,
    lane: usize,
    table: &str,
    mut take: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    saved.files(lane, table).iter().try_for_each(|path| read(path, &mut take))
}

fn read(path: &Path, take: &mut impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
    let unreadable = |cause: ParquetError| Error::Data(format!("reading {}: {cause}", path.display()));
    let file = File::open(path).at(path.display())?;
    let about = ArrowReaderMetadata::load(&file, Default::default()).map_err(unreadable)?;
    for (index, group) in about.metadata().row_groups().iter().enumerate() {
        let reader =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file.try_clone().at(path.display())?, about.clone());
        let reader = reader.with_row_groups(vec![index]).with_batch_size(group.num_rows() as usize);
        for batch in reader.build().map_err(unreadable)? {
            let batch = batch?;
            // Only the file's schema has the metadata.
            take(make_batch(about.schema().clone(), batch.columns().to_vec(), batch.num_rows())?)?;
        }
    }
    Ok(())
}

/// The form of one reducer's saved state.
pub(super) struct Keyed {
    /// An empty table of the kind that the state must fit.
    pub model: Table,
    /// The columns by which the partitioner picks a lane.
    pub keys: Range<usize>,
    /// How many columns follow the state.
    pub further: usize,
}

impl Keyed {
    /// Gives `take` the rows of `table` that belong to this lane now, whichever lane saved them.
    pub fn load(&self, saved: &Saved, table: &str, mut take: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let (lane, lanes) = saved.lane();
        // Only the hash of scalars is the same in every release.
        let keys = &self.model.state_schema().fields()[self.keys.clone()];
        let is_as_before = saved.lanes_before() == lanes && !keys.iter().any(|key| key.data_type().is_nested());
        for earlier in (0..saved.lanes_before()).filter(|&earlier| earlier == lane || !is_as_before) {
            load(saved, earlier, table, |state| {
                if !self.model.fits(state.schema_ref(), self.further) {
                    return Err(saved.misfit("its keys or aggregates have other types"));
                }
                if is_as_before || lanes == 1 {
                    return take(state);
                }
                let owners = Hash(lanes).assign(&state.columns()[self.keys.clone()], &state)?;
                let own = Vec::from_iter((0..owners.len() as u32).filter(|&row| owners[row as usize] as usize == lane));
                if own.is_empty() { Ok(()) } else { take(copy_rows(&state, own)?) }
            })?;
        }
        Ok(())
    }
}
