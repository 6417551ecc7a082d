//! Keeps the memory use of a long-running process small. These functions affect only glibc.

/// Returns the heap's free pages to the kernel. A process calls this before it goes idle.
#[allow(unsafe_code)]
pub fn trim() {
    // SAFETY: malloc_trim takes only an integer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Makes glibc return each large buffer to the kernel as soon as it is freed. By default, once
/// glibc has freed one large buffer, it puts later ones in a heap for each thread and keeps their
/// memory. A fixed threshold and a single heap prevent that.
#[allow(unsafe_code)]
pub fn return_large_buffers() {
    // SAFETY: mallopt takes only integers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
