//! The command's allocator, and how much it may keep beyond what a job uses.

use mimalloc::sys::mi_option_purge_delay;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Below this limit, freed memory goes back to the system within milliseconds, not seconds.
const PROMPT_BELOW: usize = 2 << 30;
const PROMPT_MILLISECONDS: std::ffi::c_long = 2;
/// Below this limit there is no room for huge pages, whose unused parts add about 60 MiB.
const SMALL_PAGES_BELOW: usize = 192 << 20;

/// Trades some speed for a lower peak, if the job's memory `limit` is tight.
pub fn fit(limit: usize) {
    if limit < PROMPT_BELOW {
        mimalloc::option_set(mi_option_purge_delay, PROMPT_MILLISECONDS);
    }
    #[cfg(target_os = "linux")]
    if limit < SMALL_PAGES_BELOW {
        // A kernel that refuses this has no huge pages to turn off.
        let _ = rustix::thread::disable_transparent_huge_pages(true);
    }
}
