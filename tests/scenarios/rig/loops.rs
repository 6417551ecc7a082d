//! Loop devices and mounts for the scenarios that run as root.

use std::process::Command;

use super::tool;

/// The path of a loop device, which is detached when this value is dropped.
pub struct Loop(pub String);

impl Loop {
    /// Attaches a free loop device to `file`.
    pub fn over(file: &str, sector_size: usize) -> Self {
        Self(tool(
            "losetup",
            &[
                "--find",
                "--show",
                "--sector-size",
                &sector_size.to_string(),
                file,
            ],
        ))
    }

    /// Creates a 32 MiB disk in `file`, attaches it, and partitions it with this sfdisk `script`.
    pub fn disk(file: &str, sector_size: usize, script: &str) -> Self {
        std::fs::write(file, vec![0xee; 32 << 20]).unwrap();
        let disk = Self::over(file, sector_size);
        let partition = "echo \"$1\" | sfdisk --quiet --no-reread --no-tell-kernel \"$0\" && partx --update \"$0\"";
        tool("sh", &["-c", partition, &disk.0, script]);
        disk
    }

    /// Returns the path of a partition's device.
    pub fn partition(&self, number: usize) -> String {
        format!("{}p{number}", self.0)
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        // The read-only flag and the partitions would remain after the device is detached, and its
        // next user would get them.
        let _ = Command::new("blockdev").args(["--setrw", &self.0]).output();
        let _ = Command::new("partx").args(["--delete", &self.0]).output();
        let _ = Command::new("losetup").args(["--detach", &self.0]).status();
    }
}

/// A mounted file system, which is unmounted when this value is dropped.
pub struct Mount(String);

impl Mount {
    /// Creates `directory`, and mounts a file system on it with these `arguments` for `mount`.
    pub fn new(arguments: &[&str], directory: &str) -> Self {
        std::fs::create_dir_all(directory).unwrap();
        tool("mount", &[arguments, &[directory]].concat());
        Self(directory.into())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).status();
    }
}
