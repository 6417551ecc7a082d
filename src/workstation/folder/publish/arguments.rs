//! Defines the command line of `slotup publish`. The comments of the fields are its help text.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use crate::fault::{Because, Reason, fail};
use crate::image::delta::choose::MOST_TRIED;
use crate::release::{Catalog, Kubernetes};
use crate::source::{Location, Reference};
use crate::workstation::pack::ImageArguments;
use crate::workstation::pack::entry::beside;

/// The arguments of `slotup publish`.
#[derive(Args)]
pub struct PublishArguments {
    #[command(flatten)]
    pub input: ImageArguments,
    /// The folder of releases; it is made if it is missing
    #[arg(long, value_name = "DIR")]
    pub to: PathBuf,
    /// Make deltas from the board's last N releases
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=MOST_TRIED as i64))]
    pub deltas: u8,
    /// Make it the version that `stable` stands for
    #[arg(long)]
    pub stable: bool,
    /// Let no board skip it on the way to a later release
    #[arg(long)]
    pub required: bool,
    /// The Kubernetes in it, unless --version is that
    #[arg(long, value_name = "X.Y.Z")]
    pub kubernetes: Option<Kubernetes>,
    /// List its files under this URL, and not relative ones
    #[arg(long)]
    pub url: Option<String>,
}

impl PublishArguments {
    /// Fails if `--url` is malformed, or if a private key lies in the folder, which is going to be
    /// served.
    pub fn check(&self) -> Result<()> {
        if let Some(url) = &self.url {
            let refused = Location::remote(url).context("boards would refuse --url");
            refused.because(Reason::InvalidConfig)?;
        }
        let folder = self.to.canonicalize().ok();
        for key in &self.input.key {
            if key
                .canonicalize()
                .ok()
                .zip(folder.as_ref())
                .is_some_and(|(key, it)| key.starts_with(it))
            {
                fail!(
                    InvalidConfig,
                    "the private key {} lies inside {}, and would be served with the releases; publish to another folder",
                    key.display(),
                    self.to.display()
                );
            }
        }
        Ok(())
    }

    /// Returns the URL under which the catalog lists the folder's file with this `name`.
    pub fn url_of(&self, name: &str) -> String {
        match &self.url {
            None => name.into(),
            Some(url) if Reference::is_meant(url) => beside(url, name),
            Some(url) => {
                let (path, query) = url.split_at(url.find('?').unwrap_or(url.len()));
                let folder = path
                    .trim_end_matches(Catalog::FILE_NAME)
                    .trim_end_matches('/');
                beside(&format!("{folder}/{}{query}", Catalog::FILE_NAME), name)
            }
        }
    }
}
