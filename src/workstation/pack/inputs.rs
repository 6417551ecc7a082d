//! Keeps `pack` from replacing a file that it reads with one that it writes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::arguments::PackArguments;
use crate::fault::fail;
use crate::source::Location;
use crate::text;

/// The local files that `pack` reads.
pub struct InputFiles {
    /// The image to pack, unless it is on a server.
    image: Option<PathBuf>,
    /// The old images, the signing key and the files of the configuration.
    others: Vec<PathBuf>,
}

impl InputFiles {
    /// Returns the files that the `arguments` name. `settings` are the configuration file, the file
    /// of logins and the file of CA certificates.
    pub fn of(arguments: &PackArguments, settings: [Option<PathBuf>; 3]) -> Self {
        let file_of = |text: &String| match Location::from_argument(text).ok()? {
            Location::File(path) => Some(path),
            Location::Stdin => Some("/dev/stdin".into()),
            Location::Url(_) | Location::Oci(_) => None,
        };
        let others = arguments.from.iter().map(file_of);
        let others = others.chain([arguments.key.clone()]).chain(settings);
        Self {
            image: file_of(&arguments.image),
            others: others.flatten().collect(),
        }
    }

    /// Fails if `output` is the image to pack.
    pub fn check_is_not_image(&self, output: &Path) -> Result<()> {
        check_is_not_among(self.image.as_slice(), output)
    }

    /// Fails if `output` is an input other than the image, or if it holds any private key at all.
    pub fn check_is_no_other_input(&self, output: &Path) -> Result<()> {
        if output.is_file() && text::read_file_bytes(output).is_ok_and(|it| is_private_key(&it)) {
            fail!(
                InvalidConfig,
                "writing {} would replace a private key; choose another --output",
                output.display()
            );
        }
        check_is_not_among(&self.others, output)
    }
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
fn check_is_not_among(inputs: &[PathBuf], output: &Path) -> Result<()> {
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
