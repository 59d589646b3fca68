//! The command's allocator, and how much it may keep beyond what a job uses.

use millrun::Context;
use mimalloc::sys::{mi_option_arena_purge_min_size, mi_option_purge_delay};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Huge pages and freed memory that is kept for reuse add tens of MiB, and more for each thread. Only a limit of this
/// much, and more for each lane, has room for them.
const ROOMY: usize = 192 << 20;
const ROOMY_PER_LANE: usize = 32 << 20;
const PURGE_MILLISECONDS: std::ffi::c_long = 2;
const PURGE_KIBIBYTES: std::ffi::c_long = 64;

/// Trades some speed for a lower peak, if the job's memory limit is tight.
pub fn fit(job: &Context) {
    if job.memory() < ROOMY + job.lanes() * ROOMY_PER_LANE {
        mimalloc::option_set(mi_option_purge_delay, PURGE_MILLISECONDS);
        mimalloc::option_set(mi_option_arena_purge_min_size, PURGE_KIBIBYTES);
        // A kernel that refuses this has no huge pages to turn off.
        #[cfg(target_os = "linux")]
        let _ = rustix::thread::disable_transparent_huge_pages(true);
    } else {
        job.on_freed_memory(|| mimalloc::collect(true));
    }
}
