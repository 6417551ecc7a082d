//! Keeping a resident process small.

/// For a process that is about to idle: hands the heap's free pages back.
#[allow(unsafe_code)]
pub fn trim() {
    // SAFETY: malloc_trim takes only an integer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Once glibc has freed one large buffer, it keeps later ones in a heap for each
/// thread, and does not give them back. A fixed threshold stops that.
#[allow(unsafe_code)]
pub fn return_large_buffers() {
    // SAFETY: mallopt takes only integers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
