//! Finds the settings with which a workstation's command downloads.

use std::path::PathBuf;

use anyhow::Result;
use log::warn;

use crate::config::{Config, DownloadSettings};
use crate::host::{ConfigFile, Host};
use crate::source::Location;

/// Returns the download settings. A configuration is read only if `--config` names one, and its
/// mistakes matter only if one of the `sources` is on a server.
pub fn download_settings<'a>(
    root: Option<PathBuf>,
    config_file: Option<PathBuf>,
    sources: impl IntoIterator<Item = &'a String>,
) -> Result<DownloadSettings> {
    let config = Host::new(root).and_then(|host| match config_file {
        None => Ok(host.with_default_paths(Config::default())),
        path => ConfigFile::read(&host, path)?.config,
    });
    let mut sources = sources
        .into_iter()
        .flat_map(|it| Location::from_argument(it));
    match config {
        Ok(config) => Ok(config.download),
        Err(error) if sources.any(|it| it.is_remote()) => Err(error),
        Err(error) => {
            warn!("{error:#}; going on without it, since nothing is downloaded");
            Ok(DownloadSettings::default())
        }
    }
}
