//! Finding and reading the configuration.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Host;
use crate::config::{self, Config};
use crate::fault::{Because, Reason};
use crate::text;

pub struct ConfigFile {
    pub text: String,
    pub config: Result<Config>,
}

impl ConfigFile {
    /// The default file may be missing. One that is named by `path` may not.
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
                let mistake = format!("{name} would not be read; name it config.yaml");
                (
                    text::read_file(&mistyped)?,
                    Err(Reason::InvalidConfig.error(mistake)),
                )
            }
            None => (String::new(), Ok(Config::default())),
        };
        let config = config.map(|config| host.complete(config));
        Ok(Self { text, config })
    }
}
