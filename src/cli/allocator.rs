//! The command's allocator, and how much it may keep beyond what a job uses.

use mimalloc::sys::mi_option_purge_delay;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Below this limit there is no room for huge pages, whose unused parts add about 60 MiB, or to keep freed memory.
const TIGHT: usize = 192 << 20;
const PURGE_MILLISECONDS: std::ffi::c_long = 2;

/// Trades some speed for a lower peak, if the job's memory `limit` is tight.
pub fn fit(limit: usize) {
    if limit < TIGHT {
        mimalloc::option_set(mi_option_purge_delay, PURGE_MILLISECONDS);
        // A kernel that refuses this has no huge pages to turn off.
        #[cfg(target_os = "linux")]
        let _ = rustix::thread::disable_transparent_huge_pages(true);
    }
}
