//! Finds and reads slotup's configuration file.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Host;
use crate::config::{self, Config};
use crate::fault::{Because, Reason};
use crate::text;

/// A configuration file that has been read, and that may be invalid.
pub struct ConfigFile {
    /// The file's text, which is empty if there is no file.
    pub text: String,
    /// The parsed configuration, or the mistake in it.
    pub config: Result<Config>,
}

impl ConfigFile {
    /// Reads the file at `path`, or else the default file. A missing default file gives the default
    /// configuration. Any other file that cannot be read is an error.
    pub fn read(host: &Host, path: Option<PathBuf>) -> Result<Self> {
        let default = host.path(config::DEFAULT_PATH);
        let mistyped = default.with_extension("yml");
        let default = Some(default).filter(|path| path.is_symlink() || path.exists());
        let (text, config) = match path.or(default) {
            Some(path) => {
                let text = text::read_file(&path).because(Reason::InvalidConfig)?;
                let config = Config::parse(&text).with_context(|| path.display().to_string());
                (text, config.because(Reason::InvalidConfig))
            }
            None if mistyped.exists() => {
                let name = mistyped.display();
                let mistake = format!("slotup does not read {name}; name it config.yaml");
                (
                    text::read_file(&mistyped)?,
                    Err(Reason::InvalidConfig.error(mistake)),
                )
            }
            None => (String::new(), Ok(Config::default())),
        };
        let config = config.map(|config| host.with_default_paths(config));
        Ok(Self { text, config })
    }
}
