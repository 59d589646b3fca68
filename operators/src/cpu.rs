//! Hints to the processor and the kernel. None of them changes a result.

/// Starts loading the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and can't fault, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// `len` copies of `value`, on huge pages where the system has them: a large hash table otherwise misses the TLB on
/// nearly every probe.
pub(crate) fn large_table<T: Copy>(len: usize, value: T) -> Vec<T> {
    let mut table: Vec<T> = Vec::with_capacity(len);
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let start = (table.as_ptr() as usize).next_multiple_of(HUGE_PAGE);
        let end = (table.as_ptr() as usize + len * size_of::<T>()) / HUGE_PAGE * HUGE_PAGE;
        if start < end {
            // SAFETY: the range lies within the vector's allocation, and this advice leaves its contents alone.
            unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_HUGEPAGE) };
        }
    }
    table.resize(len, value);
    table
}
