//! Lowers slotup's priority, so that the node's own work goes first.

use rustix::process::{getpriority_process, setpriority_process};

const NICE: i32 = 10;

/// The lowest level of the best-effort class. In the idle class, slotup could be starved for ever.
const LOW_IO_PRIORITY: libc::c_long = 2 << 13 | 7;
/// The arguments with which `ioprio_get` and `ioprio_set` refer to the calling thread.
const THIS_THREAD: [libc::c_long; 2] = [1, 0];

/// A guard that lowers the CPU and I/O priority of this thread, and so of the threads and programs
/// that it starts. Dropping the guard restores the priority, because a later hook may start a
/// kubelet, which must not inherit the low one.
///
/// Failures are ignored, since they do no harm. Only root can raise the CPU priority again.
pub struct LowPriority {
    nice: i32,
    io: libc::c_long,
}

impl LowPriority {
    pub fn new() -> Self {
        let nice = getpriority_process(None).unwrap_or(0);
        let io = io_priority(libc::SYS_ioprio_get, 0).max(0);
        _ = setpriority_process(None, nice.max(NICE));
        io_priority(libc::SYS_ioprio_set, io.max(LOW_IO_PRIORITY));
        Self { nice, io }
    }
}

impl Drop for LowPriority {
    fn drop(&mut self) {
        _ = setpriority_process(None, self.nice);
        // Some kernels report a level together with the class "none", but refuse to set that same
        // value.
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
