//! The files that `pack` reads, none of which its results may replace.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::args;
use crate::fault::fail;
use crate::release::PrivateKey;
use crate::source::Location;
use crate::text;

pub struct Inputs {
    image: Option<PathBuf>,
    others: Vec<PathBuf>,
}

impl Inputs {
    pub fn of(arguments: &args::Pack, settings: [Option<PathBuf>; 3]) -> Self {
        let file_of = |text: &String| match args::location(text).ok()? {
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

    pub fn check_image_spared_by(&self, output: &Path) -> Result<()> {
        check_spared(self.image.as_slice(), output)
    }

    /// A private key is spared too if it is not the one of `--key`.
    pub fn check_others_spared_by(&self, output: &Path) -> Result<()> {
        if output.is_file()
            && text::read_file(output).is_ok_and(|it| PrivateKey::parse(&it).is_ok())
        {
            fail!(
                InvalidConfig,
                "writing {} would replace a private key; choose another --output",
                output.display()
            );
        }
        check_spared(&self.others, output)
    }
}

/// Fails if `output` is one of these files, under any name.
fn check_spared(inputs: &[PathBuf], output: &Path) -> Result<()> {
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
