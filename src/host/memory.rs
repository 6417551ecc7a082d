//! Keeping a resident process small.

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
