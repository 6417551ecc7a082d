//! Keeps a command from replacing a private key, or a file that it reads, with its output.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::fault::fail;
use crate::text;

/// Fails if `output` holds any private key at all.
pub fn check_is_no_private_key(output: &Path) -> Result<()> {
    if output.is_file() && text::read_file_bytes(output).is_ok_and(|it| is_private_key(&it)) {
        fail!(
            InvalidConfig,
            "writing {} would replace a private key; choose another --output",
            output.display()
        );
    }
    Ok(())
}

/// Whether the file has a private key of any algorithm, in PEM, also an encrypted one, or in DER.
fn is_private_key(file: &[u8]) -> bool {
    // In DER a key is a sequence that begins with its version, 0 or 1.
    let is_der = matches!(
        file,
        [0x30, _, 2, 1, 0 | 1, ..]
            | [0x30, 0x81, _, 2, 1, 0 | 1, ..]
            | [0x30, 0x82, _, _, 2, 1, 0 | 1, ..]
    );
    let is_pem = || str::from_utf8(file).is_ok_and(|text| text.contains("PRIVATE KEY"));
    is_der || is_pem()
}

/// Fails if `output` is one of these files, under any name.
pub fn check_is_not_among(inputs: &[PathBuf], output: &Path) -> Result<()> {
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    let own = identity(output);
    if own.is_some() && inputs.iter().any(|input| identity(input) == own) {
        fail!(
            InvalidConfig,
            "writing {} would replace one of the inputs; choose another --output",
            output.display()
        );
    }
    Ok(())
}
