//! Keeps `pack` from replacing a file that it reads with one that it writes.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::arguments::PackArguments;
use crate::source::Location;
use crate::workstation::output::{check_is_no_private_key, check_is_not_among};

/// The local files that `pack` reads.
pub struct InputFiles {
    /// The image to pack, unless it is on a server.
    image: Option<PathBuf>,
    /// The old images, the further parts, the signing keys and the files of the configuration.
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
        let parts = arguments
            .input
            .part
            .iter()
            .map(|(_, file)| Some(file.clone()));
        let others = others
            .chain(parts)
            .chain(arguments.input.key.iter().cloned().map(Some))
            .chain(settings);
        Self {
            image: file_of(&arguments.input.image),
            others: others.flatten().collect(),
        }
    }

    /// Fails if `output` is the image to pack.
    pub fn check_is_not_image(&self, output: &Path) -> Result<()> {
        check_is_not_among(self.image.as_slice(), output)
    }

    /// Fails if `output` is an input other than the image, or if it holds any private key at all.
    pub fn check_is_no_other_input(&self, output: &Path) -> Result<()> {
        check_is_no_private_key(output)?;
        check_is_not_among(&self.others, output)
    }
}
