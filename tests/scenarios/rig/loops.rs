//! Loop devices and mounts, which need root.

use std::process::Command;

use super::tool;

pub struct Loop(pub String);

impl Loop {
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

    /// A new 32 MiB disk in `file`, partitioned by this sfdisk script.
    pub fn disk(file: &str, sector_size: usize, script: &str) -> Self {
        std::fs::write(file, vec![0xee; 32 << 20]).unwrap();
        let disk = Self::over(file, sector_size);
        let partition = "echo \"$1\" | sfdisk --quiet --no-reread --no-tell-kernel \"$0\" && partx --update \"$0\"";
        tool("sh", &["-c", partition, &disk.0, script]);
        disk
    }

    pub fn partition(&self, number: usize) -> String {
        format!("{}p{number}", self.0)
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        // Both would outlive the device's file, and meet its next user.
        let _ = Command::new("blockdev").args(["--setrw", &self.0]).output();
        let _ = Command::new("partx").args(["--delete", &self.0]).output();
        let _ = Command::new("losetup").args(["--detach", &self.0]).status();
    }
}

pub struct Mount(String);

impl Mount {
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
