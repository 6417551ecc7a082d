//! Locks between processes. They are `flock`s, so no lock outlives the process that holds it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use log::debug;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::fault::fail;
use crate::text;
use crate::wait::{self, Deadline};

/// Opens a lock file, and creates it if it is missing. A file that cannot be written is opened
/// read-only, which is enough to lock it.
pub fn open(path: &Path) -> io::Result<File> {
    if let Some(directory) = path.parent() {
        // If the folder cannot be made, opening the file fails too, and gives a better message.
        let _ = fs::create_dir_all(directory);
    }
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options
        .open(path)
        .or_else(|error| File::open(path).or(Err(error)))
}

/// Whether other processes may hold a lock at the same time.
#[derive(Clone, Copy)]
pub enum Access {
    Shared,
    Exclusive,
}

/// Locks `file` until it is closed. Returns `false` if the lock did not become free within
/// `timeout`.
pub fn acquire(file: &File, access: Access, timeout: Duration) -> Result<bool> {
    let deadline = Deadline::after(timeout);
    let operation = match access {
        Access::Shared => FlockOperation::NonBlockingLockShared,
        Access::Exclusive => FlockOperation::NonBlockingLockExclusive,
    };
    loop {
        match flock(file, operation) {
            Err(Errno::WOULDBLOCK) if deadline.has_passed() => return Ok(false),
            Err(Errno::WOULDBLOCK) => wait::sleep(Duration::from_millis(10))?,
            locked => return Ok(locked.map(|()| true)?),
        }
    }
}

/// A locked file that shows that a command is running, and tells a second instance of the command
/// what the first is doing.
///
/// If the file cannot be created, the command runs without it. That is safe, because the slot and
/// the environment have locks of their own.
pub struct CommandLock(Option<File>);

impl CommandLock {
    /// Locks the file at `path` for this `command`. Fails with `Busy` if another process holds it.
    pub fn acquire(path: &Path, command: &str) -> Result<Self> {
        let file = open(path)
            .inspect_err(|error| debug!("cannot open the lock file {}: {error}", path.display()));
        // Another process's `is_held` holds the lock for a moment, so wait a little.
        if let Ok(file) = &file
            && !acquire(file, Access::Exclusive, Duration::from_millis(200))?
        {
            let doing = text::read_file(path).unwrap_or_default();
            let doing = doing
                .lines()
                .next()
                .unwrap_or("it does not say what it does");
            fail!(Busy, "another `slotup {command}` is at work: {doing}");
        }
        let presence = Self(file.ok());
        presence.describe("starting");
        Ok(presence)
    }

    /// Whether a running command holds the lock on the file at `path`.
    pub fn is_held(path: &Path) -> bool {
        let probe = |file| flock(file, FlockOperation::NonBlockingLockShared);
        File::open(path).is_ok_and(|file| probe(file) == Err(Errno::WOULDBLOCK))
    }

    /// Writes to the file what this process is doing, for a second instance to show.
    pub fn describe(&self, activity: &str) {
        if let Some(file) = &self.0 {
            let line = format!("{activity} (process {})\n", std::process::id());
            // A full file system must not stop an update.
            let _ = file.write_all_at(line.as_bytes(), 0);
            let _ = file.set_len(line.len() as u64);
        }
    }
}
