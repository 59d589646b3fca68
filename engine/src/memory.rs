//! How a job's memory limit is divided.
//!
//! Half goes to the state of operators, by weight, and an eighth to links. The rest is headroom for what is being
//! decoded, copied or encoded at any moment. Shares are fixed before the job starts, so no actor can starve another,
//! and each can always spill.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{ArrayData, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::datatypes::DataType;
use sysinfo::{MemoryRefreshKind, System};

use crate::{Result, make_batch};

/// The least memory that a job can be given.
pub const MIN_MEMORY: usize = 32 << 20;

/// A job uses fewer lanes rather than give each less than this.
pub(crate) const MIN_PER_LANE: usize = 16 << 20;

/// Half of what the machine or its container allows.
pub(crate) fn default_limit() -> usize {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let allowed = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    usize::try_from(allowed / 2).unwrap_or(usize::MAX).max(MIN_MEMORY)
}

/// The bytes that one of `links` links may hold.
pub(crate) fn link_bytes(limit: usize, links: usize) -> usize {
    limit / 8 / links.max(1)
}

/// The memory that one actor may keep its state in. It is final once the whole graph is planned.
#[derive(Clone, Debug)]
pub struct Share {
    limit: usize,
    weight: usize,
    total_weight: Arc<AtomicUsize>,
    spills: Arc<AtomicUsize>,
}

impl Share {
    pub(crate) fn claim(limit: usize, weight: usize, actors: usize, total_weight: &Arc<AtomicUsize>) -> Share {
        total_weight.fetch_add(weight * actors, Relaxed);
        Share { limit, weight, total_weight: total_weight.clone(), spills: Arc::default() }
    }

    /// A share of exactly `bytes`, for an operator that runs outside a job.
    pub fn fixed(bytes: usize) -> Share {
        Share::claim(bytes.saturating_mul(2), 1, 1, &Arc::default())
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.limit / 2 / self.total_weight.load(Relaxed) * self.weight
    }

    /// How often the actors that hold clones of it have spilled, each at most.
    pub fn spills(&self) -> usize {
        self.spills.load(Relaxed)
    }

    /// Says that one of them is at its `count`th spill.
    pub fn note_spill(&self, count: usize) {
        self.spills.fetch_max(count, Relaxed);
    }
}

/// The memory that `batch` keeps alive, with each shared buffer counted once.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    fn list(data: &ArrayData, buffers: &mut Vec<(usize, usize)>) {
        for buffer in data.buffers().iter().chain(data.nulls().map(|nulls| nulls.buffer())) {
            buffers.push((buffer.data_ptr().as_ptr() as usize, buffer.capacity().max(buffer.len())));
        }
        data.child_data().iter().for_each(|child| list(child, buffers));
    }
    let mut buffers = Vec::new();
    batch.columns().iter().for_each(|column| list(&column.to_data(), &mut buffers));
    buffers.sort_unstable();
    buffers.dedup();
    buffers.iter().map(|(_, bytes)| bytes).sum()
}

/// Copies the strings of a column, nested ones too, out of the buffers that they share.
pub fn unpin(array: ArrayRef) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        DataType::Utf8View => Arc::new(array.as_string_view().gc()),
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        nested if nested.is_nested() => {
            let data = array.to_data();
            let children = data.child_data().iter().map(|child| Ok(unpin(make_array(child.clone()))?.to_data()));
            let children = children.collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => array,
    })
}

/// `batch`, with [`unpin`] applied to each column.
pub fn unpin_batch(batch: &RecordBatch) -> Result<RecordBatch> {
    make_batch(batch.schema(), batch.columns().iter().cloned().map(unpin).collect::<Result<_>>()?, batch.num_rows())
}
