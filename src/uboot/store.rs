//! Reads and changes the stored environment. A read takes the copy that U-Boot would load, and a
//! change is written to the other copy, if there are two.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::{debug, info, warn};

use super::area::Area;
use super::counter::{BootCounter, CopyHeader};
use super::create;
use super::env::Env;
use super::format::{FlagScheme, Form};
use super::fw_config::{self, CopyLocation, FwConfig};
use super::partition;
use super::search::search_pair;
use crate::fault::{Because, Reason, fail};
use crate::host::Host;
use crate::host::lock::{self, Access};
use crate::slot::{BlockDevice, Extent};
use crate::text;

/// How long slotup waits for a lock on the environment. Other tools hold theirs for milliseconds.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// The lock files of `fw_printenv`, in its newer and its older releases.
const TOOL_LOCKS: [&str; 2] = ["/run/fw_printenv.lock", "/var/lock/fw_printenv.lock"];

/// The device-tree property in which U-Boot may name its namespace in libubootenv's YAML.
const CHOSEN_NAMESPACE: &str = "/proc/device-tree/chosen/u-boot,env-config";

/// The stored environment of a board, with its one or two copies.
pub struct Store {
    /// The path of `fw_env.config` or of the state partition, for messages.
    config: PathBuf,
    copies: Vec<Area>,
    /// The block of the boot counter, if the environment is in a state partition.
    counter: Option<Area>,
    /// The lock files that keep `fw_printenv` and `fw_setenv` out.
    tool_locks: Vec<PathBuf>,
}

/// The copy that U-Boot would load.
struct LiveCopy {
    index: usize,
    flag: u8,
    env: Env,
    /// The boot counter, if there is one that builds on this copy.
    counter: Option<BootCounter>,
}

impl LiveCopy {
    /// Returns the variables as the next boot would see them.
    fn with_counter(&self) -> Result<Env> {
        let mut env = self.env.clone();
        self.counter.map_or(Ok(()), |it| it.apply(&mut env))?;
        Ok(env)
    }
}

impl Store {
    /// Locates the environment that the `fw_env.config` at `config` describes, without reading it.
    pub fn open(config: &Path, host: &Host) -> Result<Self> {
        let FwConfig { places, lock } = read_config(config, host)?;
        let copies = Self::locate(places)
            .with_context(|| config.display().to_string())
            .because(Reason::InvalidConfig)?;
        Ok(Self::new(config, copies, lock, host))
    }

    /// Creates the environment's files if they are missing, and then does what [`Self::open`] does.
    pub fn create(config: &Path, host: &Host) -> Result<Self> {
        let places = read_config(config, host)?.places;
        create::missing_files(&places, host).because(Reason::InvalidConfig)?;
        Self::open(config, host)
    }

    /// Locates the environment in the state partition at `device`, without reading it.
    pub fn in_partition(device: &Path, host: &Host) -> Result<Self> {
        let block = BlockDevice::at(device).map_or(512, |it| it.sector_size());
        let (copies, counter) = partition::places(device, block);
        Ok(Self {
            counter: Some(Area::locate(counter)?),
            ..Self::new(device, Self::locate(copies.into())?, None, host)
        })
    }

    pub fn is_in_state_partition(&self) -> bool {
        self.counter.is_some()
    }

    /// Searches `disk` for a redundant environment that is set up for A/B booting. A rescue system
    /// needs this, because it does not have the board's `fw_env.config`.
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
            counter: None,
            tool_locks: usual.chain(lock).collect(),
        }
    }

    /// Opens the medium of each copy, and checks that two copies can be used together.
    fn locate(locations: Vec<CopyLocation>) -> Result<Vec<Area>> {
        let copies = locations.into_iter().map(Area::locate);
        let copies = copies.collect::<Result<Vec<_>>>()?;
        if let [first, second] = &copies[..] {
            ensure!(
                first.medium.flag_scheme() == second.medium.flag_scheme(),
                "only one of the two copies is on NOR flash; either both have to be, or neither"
            );
            ensure!(
                !first.extent()?.overlaps(&second.extent()?),
                "the two copies overlap ({first} and {second}; sizes are always hex)"
            );
        }
        Ok(copies)
    }

    /// Explains why a power cut during a write could lose the whole environment. Returns `None` if
    /// no such risk is found.
    pub fn power_cut_risk(&self) -> Option<&'static str> {
        let [first, second] = &self.copies[..] else {
            return Some(
                "the environment has one copy: a power cut while it is written can lose it",
            );
        };
        let shared = first
            .extent_at_risk()
            .ok()?
            .overlaps(&second.extent_at_risk().ok()?);
        shared.then_some(
            "the environment's copies share an erase block or a sector: a power cut can lose both",
        )
    }

    /// Returns the device or file of each copy.
    pub fn devices(&self) -> Vec<PathBuf> {
        let path = |copy: &Area| copy.medium.path().into();
        self.copies.iter().map(path).collect()
    }

    /// Returns for each copy where it is, and whether it can be read and has the right CRC.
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

    /// Returns the range of bytes that each copy occupies.
    pub fn extents(&self) -> Result<Vec<Extent>> {
        self.copies.iter().map(Area::extent).collect()
    }

    /// Returns the environment that U-Boot would load. Fails if no copy is valid.
    pub fn read(&self) -> Result<Env> {
        let _locks = self.lock(Access::Shared)?;
        self.live()?.with_counter()
    }

    /// Applies `change` to the environment under the locks, and stores the result with one write.
    /// Nothing is written if `change` fails, and the copies stay as they are if they say the same.
    ///
    /// Afterwards no boot counter is left. What it said is in the live copy, except the number of
    /// boots that have not reached slotup: this one has.
    pub fn update<T>(&self, change: impl FnOnce(&mut Env) -> Result<T>) -> Result<T> {
        let _locks = self.lock(Access::Exclusive)?;
        let live = self.live()?;
        // The process that wrote the live copy may have been killed before it flushed. All that
        // follows relies on this copy to survive a power cut, so it is flushed now.
        let copy = &self.copies[live.index];
        copy.medium
            .flush()
            .with_context(|| format!("cannot flush the environment in {copy}"))
            .because(Reason::EnvironmentUnusable)?;
        let mut env = live.with_counter()?;
        let outcome = change(&mut env)?;
        if env != live.env {
            self.supersede(live.index, live.flag, &env)?;
        } else if live.counter.is_some() {
            self.clear_counter()?;
        }
        Ok(outcome)
    }

    fn clear_counter(&self) -> Result<()> {
        let Some(counter) = &self.counter else {
            return Ok(());
        };
        counter
            .write(&vec![partition::CLEARED; counter.size])
            .with_context(|| format!("cannot clear the boot counter in {counter}"))
            .because(Reason::EnvironmentUnusable)
    }

    /// Reads the boot counter that builds on the copy with this `header`. A counter that cannot be
    /// read counts as torn, as it does for the script.
    fn read_counter(&self, header: CopyHeader) -> Option<BootCounter> {
        BootCounter::parse(&read_patiently(self.counter.as_ref()?), header)
    }

    /// Writes `env` to every copy, as `mkenvimage` would make it. Unless `replace` is set, this
    /// fails if U-Boot may still find a valid environment there, even one of another form or size.
    pub fn init(&self, env: &Env, replace: bool) -> Result<()> {
        let _locks = self.lock(Access::Exclusive)?;
        let mut newest = match self.live() {
            Ok(_) if !replace => bail!("the environment is valid already; --force replaces it"),
            Ok(live) if self.copies.len() > 1 => self.supersede(live.index, live.flag, env)?,
            Err(error) if !replace && self.may_hold_environment() => return Err(error),
            _ => self.copies.len() - 1,
        };
        // A new copy may have the same CRC and flag as the one that the counter builds on.
        self.clear_counter()?;
        // The newest copy is overwritten last. So whichever copy a power cut destroys from here on,
        // U-Boot cannot load an old environment.
        for _ in &self.copies {
            newest = (newest + 1) % self.copies.len();
            let written = self.copies[newest].write(&self.encode(env, 1, 0xff)?);
            self.with_write_context(newest, written)?;
        }
        Ok(())
    }

    /// Whether U-Boot may find an environment here although slotup has not.
    fn may_hold_environment(&self) -> bool {
        self.unreadable_copy().is_some() || self.copy_of_another_form().is_some()
    }

    /// Writes `env` so that it supersedes the copy at the index `live`, which has this `flag`.
    /// Returns the index of the copy that was written, which is the other one if there are two.
    fn supersede(&self, live: usize, flag: u8, env: &Env) -> Result<usize> {
        let (index, flag) = (
            (live + 1) % self.copies.len(),
            self.flag_scheme().after(flag),
        );
        let mut written = self.copies[index].write(&self.encode(env, flag, 0)?);
        if index != live {
            let Area { medium, offset, .. } = &self.copies[live];
            written = written.and_then(|()| medium.mark_obsolete(offset + Form::FLAG_OFFSET));
        }
        self.with_write_context(index, written).map(|()| index)
    }

    /// Adds the location of the copy at `index`, and a reason, to the error of a failed write.
    fn with_write_context(&self, index: usize, written: Result<()>) -> Result<()> {
        written
            .with_context(|| format!("cannot write the environment to {}", self.copies[index]))
            .because(Reason::EnvironmentUnusable)
    }

    /// Checks, without writing, that `env` could be stored in every copy.
    pub fn check_could_store(&self, env: &Env) -> Result<()> {
        self.encode(env, 0, 0)?;
        for (index, copy) in self.copies.iter().enumerate() {
            self.with_write_context(index, copy.medium.check_writable())?;
        }
        Ok(())
    }

    fn form(&self) -> Form {
        match self.copies.len() == 2 {
            true => Form::Redundant,
            false => Form::Single,
        }
    }

    fn flag_scheme(&self) -> FlagScheme {
        self.copies[0].medium.flag_scheme()
    }

    fn encode(&self, env: &Env, flag: u8, padding: u8) -> Result<Vec<u8>> {
        self.form()
            .encode(&env.to_bytes(), flag, self.copies[0].size, padding)
            .because(Reason::EnvironmentUnusable)
    }

    /// Reads all copies, and returns the one that U-Boot would load.
    fn live(&self) -> Result<LiveCopy> {
        let mut winner: Option<(usize, u8, Vec<u8>)> = None;
        let mut header = CopyHeader::default();
        for (index, copy) in self.copies.iter().enumerate() {
            // If a copy cannot be read, the other one is used, as U-Boot would do.
            let bytes = read_patiently(copy);
            match self.form().decode(&bytes) {
                Some((flag, data))
                    if winner
                        .as_ref()
                        .is_none_or(|w| self.flag_scheme().second_wins(w.1, flag)) =>
                {
                    winner = Some((index, flag, data.to_vec()));
                    header = *bytes.first_chunk().unwrap_or(&header);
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
        let counter = self.read_counter(header);
        Ok(LiveCopy {
            index,
            flag,
            env,
            counter,
        })
    }

    /// Returns the error for an environment that has no valid copy. slotup does not make a new one
    /// by itself, because that would replace U-Boot's built-in environment and lose its `bootcmd`.
    fn explain_no_valid_copy(&self) -> anyhow::Error {
        let config = self.config.display();
        if let Some((copy, error)) = self.unreadable_copy() {
            return anyhow!("no valid environment: cannot read {copy}: {error}");
        }
        if self.is_in_state_partition() {
            return anyhow!(
                "no valid A/B state in the partition {} ({config}); `slotup env init` makes a new one",
                partition::LABEL
            );
        }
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

    /// Finds a copy that cannot be read, and returns it with the error.
    fn unreadable_copy(&self) -> Option<(&Area, std::io::Error)> {
        let mut copies = self.copies.iter();
        copies.find_map(|copy| Some((copy, copy.read().err()?)))
    }

    /// Finds a copy that is valid in another form or size than the configured one, and returns it
    /// with that form and size.
    fn copy_of_another_form(&self) -> Option<(&Area, Form, usize)> {
        self.copies.iter().find_map(|copy| {
            let bytes = copy.medium.read(copy.offset, fw_config::MAX_SIZE).ok()?;
            let (form, size) = Form::guess(&bytes)?;
            ((form, size) != (self.form(), copy.size)).then_some((copy, form, size))
        })
    }

    /// Locks the environment until the returned files are dropped.
    ///
    /// The lock files of `fw_printenv` keep that tool out. A lock on the device itself keeps other
    /// slotup processes out, even where no file can be created. A read has to ask for shared
    /// `access`, because udev skips a disk's events while another program has its exclusive lock.
    fn lock(&self, access: Access) -> Result<Vec<File>> {
        let tools = self
            .tool_locks
            .iter()
            .filter_map(|path| lock::open(path).ok());
        let mut held = Vec::new();
        let mut seen = Vec::new();
        for file in tools.chain([File::open(self.copies[0].medium.path())?]) {
            // Two of the paths may lead to the same file, which must be locked only once:
            // `/var/lock` is often a link into `/run`.
            let identity = file.metadata().map(|m| (m.dev(), m.ino()))?;
            if !seen.contains(&identity) {
                if !lock::acquire(&file, access, LOCK_TIMEOUT)? {
                    fail!(
                        Busy,
                        "another program keeps the environment locked; try again later"
                    );
                }
                seen.push(identity);
                held.push(file);
            }
        }
        Ok(held)
    }
}

/// Reads `area`, or returns no bytes if that fails. A transient read error must not bring back an
/// older state, so the read is tried three times.
fn read_patiently(area: &Area) -> Vec<u8> {
    let read = area.read().or_else(|_| area.read());
    read.or_else(|_| area.read()).unwrap_or_else(|error| {
        warn!("cannot read the environment from {area}: {error}");
        Vec::new()
    })
}

fn read_config(path: &Path, host: &Host) -> Result<FwConfig> {
    let text = text::read_file(path).because(Reason::InvalidConfig)?;
    let chosen = text::read_file(&host.path(CHOSEN_NAMESPACE)).ok();
    let namespace = chosen.as_deref().and_then(|names| names.split('\0').next());
    fw_config::parse(&text, namespace.filter(|name| !name.is_empty()))
        .with_context(|| path.display().to_string())
        .because(Reason::InvalidConfig)
}
