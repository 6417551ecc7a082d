//! Letting the node's own work go first.

use rustix::process::{getpriority_process, setpriority_process};

const NICE: i32 = 10;

/// The last level of the best-effort class. The idle class could starve for ever.
const IO_PRIORITY: libc::c_long = 2 << 13 | 7;
const THIS_THREAD: [libc::c_long; 2] = [1, 0];

/// Lowers the CPU and I/O priority of this thread, and so of those that it
/// starts, until it is dropped: a hook may start a kubelet. A failure does no
/// harm, and only root can raise the CPU priority again.
pub struct Lowered {
    nice: i32,
    io: libc::c_long,
}

impl Lowered {
    pub fn new() -> Self {
        let nice = getpriority_process(None).unwrap_or(0);
        let io = io_priority(libc::SYS_ioprio_get, 0).max(0);
        _ = setpriority_process(None, nice.max(NICE));
        io_priority(libc::SYS_ioprio_set, io.max(IO_PRIORITY));
        Self { nice, io }
    }
}

impl Drop for Lowered {
    fn drop(&mut self) {
        _ = setpriority_process(None, self.nice);
        // Some kernels give a level with the class "none", and refuse that back.
        io_priority(
            libc::SYS_ioprio_set,
            if self.io >> 13 == 0 { 0 } else { self.io },
        );
    }
}

#[allow(unsafe_code)]
fn io_priority(call: libc::c_long, value: libc::c_long) -> libc::c_long {
    // SAFETY: ioprio_get and ioprio_set take only integers.
    unsafe { libc::syscall(call, THIS_THREAD[0], THIS_THREAD[1], value) }
}
