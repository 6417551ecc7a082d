//! Reading the copy that U-Boot would, and writing the other one.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use log::{debug, warn};

use super::env::Env;
use super::format::{Form, second_wins};
use super::fw_config;
use super::medium::Medium;
use crate::fault::{Because, Reason, fail};
use crate::host::lock;
use crate::slot::Extent;
use crate::text;

/// The other tools hold their lock for milliseconds.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

pub struct Store {
    config: PathBuf,
    copies: Vec<Medium>,
    tool_locks: [PathBuf; 2],
}

/// The copy that U-Boot would load.
struct Live {
    index: usize,
    flag: u8,
    env: Env,
}

impl Store {
    /// `tool_locks` are the lock files of `fw_printenv`, new and old.
    pub fn open(config: &Path, tool_locks: [PathBuf; 2]) -> Result<Self> {
        let text = text::read_file(config).because(Reason::InvalidConfig)?;
        let copies = Self::locate(&text)
            .with_context(|| config.display().to_string())
            .because(Reason::InvalidConfig)?;
        Ok(Self {
            config: config.into(),
            copies,
            tool_locks,
        })
    }

    fn locate(config: &str) -> Result<Vec<Medium>> {
        let copies = fw_config::parse(config)?.into_iter().map(Medium::locate);
        let copies = copies.collect::<Result<Vec<_>>>()?;
        if let [first, second] = &copies[..] {
            ensure!(
                !first.extent()?.overlaps(&second.extent()?),
                "the two copies overlap ({first} and {second}; sizes are always hex)"
            );
        }
        Ok(copies)
    }

    pub fn is_redundant(&self) -> bool {
        self.copies.len() == 2
    }

    pub fn extents(&self) -> Result<Vec<Extent>> {
        self.copies.iter().map(Medium::extent).collect()
    }

    pub fn read(&self) -> Result<Env> {
        let _locks = self.lock()?;
        Ok(self.live()?.env)
    }

    /// Applies `change` under the locks, in one write or, if it changes
    /// nothing, in none.
    pub fn update<T>(&self, change: impl FnOnce(&mut Env) -> Result<T>) -> Result<T> {
        let _locks = self.lock()?;
        let live = self.live()?;
        let mut env = live.env.clone();
        let outcome = change(&mut env)?;
        if env != live.env {
            let target = &self.copies[(live.index + 1) % self.copies.len()];
            target
                .write(&self.encode(&env, live.flag.wrapping_add(1))?)
                .with_context(|| format!("cannot write the environment to {target}"))
                .because(Reason::EnvironmentUnusable)?;
        }
        Ok(outcome)
    }

    /// Checks, without writing, that `env` could be stored in every copy.
    pub fn check_could_store(&self, env: &Env) -> Result<()> {
        self.encode(env, 0)?;
        for copy in &self.copies {
            copy.open_for_writing()
                .with_context(|| format!("cannot write the environment to {copy}"))
                .because(Reason::EnvironmentUnusable)?;
        }
        Ok(())
    }

    fn form(&self) -> Form {
        match self.is_redundant() {
            true => Form::Redundant,
            false => Form::Single,
        }
    }

    fn encode(&self, env: &Env, flag: u8) -> Result<Vec<u8>> {
        self.form()
            .encode(&env.to_bytes(), flag, self.copies[0].size)
            .because(Reason::EnvironmentUnusable)
    }

    fn live(&self) -> Result<Live> {
        let mut winner: Option<(usize, u8, Vec<u8>)> = None;
        for (index, copy) in self.copies.iter().enumerate() {
            // U-Boot, too, goes on with the other copy after a read error.
            let bytes = copy.read(copy.size).unwrap_or_else(|error| {
                warn!("cannot read the environment from {copy}: {error}");
                Vec::new()
            });
            match self.form().decode(&bytes) {
                Some((flag, data)) if winner.as_ref().is_none_or(|w| second_wins(w.1, flag)) => {
                    winner = Some((index, flag, data.to_vec()));
                }
                Some(_) => {}
                None => debug!("the environment in {copy} has a wrong CRC"),
            }
        }
        let (index, flag, data) = winner
            .ok_or_else(|| self.explain_no_valid_copy())
            .because(Reason::EnvironmentUnusable)?;
        let env = Env::parse(&data)
            .with_context(|| format!("the environment in {}", self.copies[index]))
            .because(Reason::EnvironmentUnusable)?;
        Ok(Live { index, flag, env })
    }

    /// A fresh environment would replace U-Boot's built-in one and lose its
    /// `bootcmd`, so all that can be done is to say what is wrong.
    fn explain_no_valid_copy(&self) -> anyhow::Error {
        let config = self.config.display();
        let mut blank = true;
        for copy in &self.copies {
            let bytes = copy.read(fw_config::MAX_SIZE).unwrap_or_default();
            if let Some((form, size)) = Form::guess(&bytes) {
                return anyhow!(
                    "no valid environment: {config} says {} of size {:#x}, but {copy} holds \
                     one that is {form} of size {size:#x}; correct that file",
                    self.form(),
                    copy.size,
                );
            }
            blank &= bytes.iter().take(copy.size).all(|b| [0, 0xff].contains(b));
        }
        anyhow!(
            "no valid environment in {} ({}); check the device and offset in {config}, or run \
             `saveenv` once at the U-Boot prompt",
            self.copies[0],
            if blank { "it is blank" } else { "wrong CRC" },
        )
    }

    /// The tools' lock files keep them out. The device's own lock keeps other
    /// slotup processes out even where no file can be created.
    fn lock(&self) -> Result<Vec<File>> {
        let tools = self
            .tool_locks
            .iter()
            .filter_map(|path| lock::open(path).ok());
        let mut held = Vec::new();
        let mut seen = Vec::new();
        for file in tools.chain([File::open(&self.copies[0].path)?]) {
            // `/var/lock` is often a link into `/run`.
            let identity = file.metadata().map(|m| (m.dev(), m.ino()))?;
            if !seen.contains(&identity) {
                if !lock::acquire(&file, LOCK_PATIENCE)? {
                    fail!(Busy, "another program keeps the environment locked");
                }
                seen.push(identity);
                held.push(file);
            }
        }
        Ok(held)
    }
}
