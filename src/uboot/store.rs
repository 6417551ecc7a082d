//! Reading the copy that U-Boot would, and writing the other one.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::{debug, info, warn};

use super::area::Area;
use super::create;
use super::env::Env;
use super::format::{Flags, Form};
use super::fw_config::{self, FwConfig, Place};
use super::search::search_pair;
use crate::fault::{Because, Reason, fail};
use crate::host::Host;
use crate::host::lock::{self, Access};
use crate::slot::Extent;
use crate::text;

/// The other tools hold their lock for milliseconds.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// Those of `fw_printenv`, new and old.
const TOOL_LOCKS: [&str; 2] = ["/run/fw_printenv.lock", "/var/lock/fw_printenv.lock"];

/// Where U-Boot may name its namespace in libubootenv's YAML.
const CHOSEN_NAMESPACE: &str = "/proc/device-tree/chosen/u-boot,env-config";

pub struct Store {
    config: PathBuf,
    copies: Vec<Area>,
    tool_locks: Vec<PathBuf>,
}

/// The copy that U-Boot would load.
struct Live {
    index: usize,
    flag: u8,
    env: Env,
}

impl Store {
    pub fn open(config: &Path, host: &Host) -> Result<Self> {
        let FwConfig { places, lock } = read_config(config, host)?;
        let copies = Self::locate(places)
            .with_context(|| config.display().to_string())
            .because(Reason::InvalidConfig)?;
        Ok(Self::new(config, copies, lock, host))
    }

    /// Like [`Self::open`], but first makes the files that are missing.
    pub fn create(config: &Path, host: &Host) -> Result<Self> {
        let places = read_config(config, host)?.places;
        create::missing_files(&places, host).because(Reason::InvalidConfig)?;
        Self::open(config, host)
    }

    /// For a rescue system, which has no `fw_env.config` of the board's.
    pub fn discover(disk: &Path, host: &Host) -> Option<Self> {
        let copies = Self::locate(search_pair(disk)?).ok()?;
        info!(
            "using the environment found in {} and {}",
            copies[0], copies[1]
        );
        Some(Self::new(Path::new("fw_env.config"), copies, None, host))
    }

    fn new(config: &Path, copies: Vec<Area>, lock: Option<PathBuf>, host: &Host) -> Self {
        let usual = TOOL_LOCKS.iter().map(|path| host.path(path));
        Self {
            config: config.into(),
            copies,
            tool_locks: usual.chain(lock).collect(),
        }
    }

    fn locate(places: Vec<Place>) -> Result<Vec<Area>> {
        let copies = places.into_iter().map(Area::locate);
        let copies = copies.collect::<Result<Vec<_>>>()?;
        if let [first, second] = &copies[..] {
            ensure!(
                first.medium.flags() == second.medium.flags(),
                "only one of the two copies is on NOR flash"
            );
            ensure!(
                !first.extent()?.overlaps(&second.extent()?),
                "the two copies overlap ({first} and {second}; sizes are always hex)"
            );
        }
        Ok(copies)
    }

    /// Why a power cut during a write could lose the whole environment.
    pub fn weakness(&self) -> Option<&'static str> {
        let [first, second] = &self.copies[..] else {
            return Some(
                "the environment has one copy: a power cut while it is written can lose it",
            );
        };
        let shared = first
            .extent_at_risk()
            .ok()?
            .overlaps(&second.extent_at_risk().ok()?);
        shared.then_some("the environment's copies share an erase block: a power cut can lose both")
    }

    pub fn devices(&self) -> Vec<PathBuf> {
        let path = |copy: &Area| copy.medium.path().into();
        self.copies.iter().map(path).collect()
    }

    /// Where each copy is, and whether its CRC is right.
    pub fn validity(&self) -> Vec<(String, bool)> {
        let is_valid = |copy: &Area| {
            copy.read()
                .is_ok_and(|bytes| self.form().decode(&bytes).is_some())
        };
        self.copies
            .iter()
            .map(|copy| (copy.to_string(), is_valid(copy)))
            .collect()
    }

    pub fn extents(&self) -> Result<Vec<Extent>> {
        self.copies.iter().map(Area::extent).collect()
    }

    pub fn read(&self) -> Result<Env> {
        let _locks = self.lock(Access::Shared)?;
        Ok(self.live()?.env)
    }

    /// Applies `change` under the locks, in one write or, if it changes
    /// nothing, in none.
    pub fn update<T>(&self, change: impl FnOnce(&mut Env) -> Result<T>) -> Result<T> {
        let _locks = self.lock(Access::Exclusive)?;
        let live = self.live()?;
        // Its writer may have been killed before the flush, and all that follows
        // relies on this copy to outlast a power cut.
        let copy = &self.copies[live.index];
        copy.medium
            .flush()
            .with_context(|| format!("cannot flush the environment in {copy}"))
            .because(Reason::EnvironmentUnusable)?;
        let mut env = live.env.clone();
        let outcome = change(&mut env)?;
        if env != live.env {
            self.supersede(live.index, live.flag, &env)?;
        }
        Ok(outcome)
    }

    /// Writes `env` to every copy, as `mkenvimage` would make it. Unless `replace` is
    /// set, it refuses where U-Boot may still find an environment of its own.
    pub fn init(&self, env: &Env, replace: bool) -> Result<()> {
        let _locks = self.lock(Access::Exclusive)?;
        let mut newest = match self.live() {
            Ok(_) if !replace => bail!("the environment is valid; --force replaces it"),
            Ok(live) if self.copies.len() > 1 => self.supersede(live.index, live.flag, env)?,
            Err(error) if !replace && self.copy_of_another_form().is_some() => return Err(error),
            _ => self.copies.len() - 1,
        };
        // Whichever copy a power cut spoils from here on, no old one can win.
        for _ in &self.copies {
            newest = (newest + 1) % self.copies.len();
            let written = self.copies[newest].write(&self.encode(env, 1, 0xff)?);
            self.blame(newest, written)?;
        }
        Ok(())
    }

    /// Writes the copy after the live one, and returns its index.
    fn supersede(&self, live: usize, flag: u8, env: &Env) -> Result<usize> {
        let (index, flag) = ((live + 1) % self.copies.len(), self.flags().after(flag));
        let mut written = self.copies[index].write(&self.encode(env, flag, 0)?);
        if index != live {
            let Area { medium, offset, .. } = &self.copies[live];
            written = written.and_then(|()| medium.mark_obsolete(offset + Form::FLAG_OFFSET));
        }
        self.blame(index, written).map(|()| index)
    }

    fn blame(&self, index: usize, written: Result<()>) -> Result<()> {
        written
            .with_context(|| format!("cannot write the environment to {}", self.copies[index]))
            .because(Reason::EnvironmentUnusable)
    }

    /// Checks, without writing, that `env` could be stored in every copy.
    pub fn check_could_store(&self, env: &Env) -> Result<()> {
        self.encode(env, 0, 0)?;
        for (index, copy) in self.copies.iter().enumerate() {
            self.blame(index, copy.medium.check_writable())?;
        }
        Ok(())
    }

    fn form(&self) -> Form {
        match self.copies.len() == 2 {
            true => Form::Redundant,
            false => Form::Single,
        }
    }

    fn flags(&self) -> Flags {
        self.copies[0].medium.flags()
    }

    fn encode(&self, env: &Env, flag: u8, padding: u8) -> Result<Vec<u8>> {
        self.form()
            .encode(&env.to_bytes(), flag, self.copies[0].size, padding)
            .because(Reason::EnvironmentUnusable)
    }

    fn live(&self) -> Result<Live> {
        let mut winner: Option<(usize, u8, Vec<u8>)> = None;
        for (index, copy) in self.copies.iter().enumerate() {
            // A read error that passes must not bring back the older copy, so the read
            // is repeated. After one that lasts, U-Boot goes on with the other copy too.
            let read = copy
                .read()
                .or_else(|_| copy.read())
                .or_else(|_| copy.read());
            let bytes = read.unwrap_or_else(|error| {
                warn!("cannot read the environment from {copy}: {error}");
                Vec::new()
            });
            match self.form().decode(&bytes) {
                Some((flag, data))
                    if winner
                        .as_ref()
                        .is_none_or(|w| self.flags().second_wins(w.1, flag)) =>
                {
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
        if let Some((copy, form, size)) = self.copy_of_another_form() {
            return anyhow!(
                "no valid environment: {config} says {} of size {:#x}, but {copy} holds one \
                 that is {form} of size {size:#x}; correct that file",
                self.form(),
                copy.size,
            );
        }
        let mut bytes = self
            .copies
            .iter()
            .flat_map(|copy| copy.read().unwrap_or_default());
        anyhow!(
            "no valid environment in {} ({}); `slotup doctor` looks for it elsewhere, and \
             `slotup env init` makes a new one",
            self.copies[0],
            if bytes.all(|byte| [0, 0xff].contains(&byte)) {
                "it is blank"
            } else {
                "wrong CRC"
            },
        )
    }

    /// A copy that is valid in another form or size than the configured one.
    fn copy_of_another_form(&self) -> Option<(&Area, Form, usize)> {
        self.copies.iter().find_map(|copy| {
            let bytes = copy.medium.read(copy.offset, fw_config::MAX_SIZE).ok()?;
            let (form, size) = Form::guess(&bytes)?;
            ((form, size) != (self.form(), copy.size)).then_some((copy, form, size))
        })
    }

    /// The tools' lock files keep them out. The device's own lock keeps other
    /// slotup processes out even where no file can be created. udev passes over a disk's
    /// events while another program has its exclusive lock, so a read must not take that.
    fn lock(&self, access: Access) -> Result<Vec<File>> {
        let tools = self
            .tool_locks
            .iter()
            .filter_map(|path| lock::open(path).ok());
        let mut held = Vec::new();
        let mut seen = Vec::new();
        for file in tools.chain([File::open(self.copies[0].medium.path())?]) {
            // `/var/lock` is often a link into `/run`.
            let identity = file.metadata().map(|m| (m.dev(), m.ino()))?;
            if !seen.contains(&identity) {
                if !lock::acquire(&file, access, LOCK_TIMEOUT)? {
                    fail!(Busy, "another program keeps the environment locked");
                }
                seen.push(identity);
                held.push(file);
            }
        }
        Ok(held)
    }
}

fn read_config(path: &Path, host: &Host) -> Result<FwConfig> {
    let text = text::read_file(path).because(Reason::InvalidConfig)?;
    let chosen = text::read_file(&host.path(CHOSEN_NAMESPACE)).ok();
    let namespace = chosen.as_deref().and_then(|names| names.split('\0').next());
    fw_config::parse(&text, namespace.filter(|name| !name.is_empty()))
        .with_context(|| path.display().to_string())
        .because(Reason::InvalidConfig)
}
