//! Defines the lives that the crash tests take a board through, and the checks that the board's
//! disk has to pass wherever a life is interrupted.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::json;

use super::environment::{self, Variables};
use super::medium::{Disk, Operation, Part};
use super::trace;
use crate::rig::boot_scr::Counter;
use crate::rig::{Board, ENV_SIZE, Image, state_partition, stored, upgrade};

/// The size of each image. slotup writes it as one whole chunk and a short last one.
const IMAGE_SIZE: usize = (512 << 10) + 5000;

/// The size of the part `boot`, where an image has one. It ends within a sector.
const BOOT_SIZE: usize = 4000;

/// The two kinds of board that are taken through each life.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The board has the stored script, and its images have one part.
    Stored,
    /// The board has `boot.scr` and a state partition, and its images have two parts.
    BootScr,
}

/// Returns each life with each kind of board.
pub fn all_lives() -> Vec<(Kind, &'static Life)> {
    let lives_of = |kind| LIVES.iter().map(move |life| (kind, life));
    lives_of(Kind::Stored)
        .chain(lives_of(Kind::BootScr))
        .collect()
}

/// One command or boot in a life. The number in a step is the index of an image, such as `GOOD`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// `slotup run`, with an OSUpgrade that asks for this image.
    Run(usize),
    /// `slotup run` for this image, with a hook that lets it be staged but not armed.
    Stage(usize),
    /// `slotup install` of this image.
    Install(usize),
    /// `slotup install` of this image, which is killed after its first write to the environment and
    /// before it flushes that write.
    KilledInstall(usize),
    Rollback,
    Boot,
}

const FACTORY: usize = 0;
const GOOD: usize = 1;
const NEWER: usize = 2;
const SICK: usize = 3;

/// A sequence of commands and boots, and the result that it has to lead to.
pub struct Life {
    pub name: &'static str,
    /// The steps that prepare the board. They are not recorded or interrupted.
    pub past: &'static [Step],
    /// The steps that are recorded and interrupted.
    pub steps: &'static [Step],
    /// The image that the OSUpgrade asks for while the board recovers.
    wanted: usize,
    /// The image that has to be running in the end.
    end: usize,
}

use Step::*;
pub const LIVES: [Life; 7] = [
    Life {
        name: "update and confirm",
        past: &[],
        steps: &[Run(GOOD), Boot, Run(GOOD)],
        wanted: GOOD,
        end: GOOD,
    },
    Life {
        name: "a gate fails",
        past: &[],
        steps: &[Run(SICK), Boot, Run(SICK), Boot, Run(SICK)],
        wanted: SICK,
        end: FACTORY,
    },
    Life {
        name: "U-Boot falls back",
        past: &[Run(SICK)],
        steps: &[Boot, Boot, Boot, Boot, Run(SICK)],
        wanted: SICK,
        end: FACTORY,
    },
    Life {
        name: "manual rollback",
        past: &[Run(GOOD), Boot, Run(GOOD)],
        steps: &[Rollback, Boot, Run(GOOD)],
        wanted: GOOD,
        end: FACTORY,
    },
    Life {
        name: "over a staged image",
        past: &[Stage(GOOD)],
        steps: &[Run(NEWER), Boot, Run(NEWER)],
        wanted: NEWER,
        end: NEWER,
    },
    Life {
        name: "over an armed image",
        past: &[Install(GOOD)],
        steps: &[KilledInstall(NEWER), Install(NEWER), Boot, Run(NEWER)],
        wanted: NEWER,
        end: NEWER,
    },
    Life {
        name: "an ordinary boot",
        past: &[Run(GOOD), Boot, Run(GOOD)],
        steps: &[Boot, Boot, Run(GOOD)],
        wanted: GOOD,
        end: GOOD,
    },
];

/// What tells one disk from another: the valid copies of its environment, its boot counter, and a
/// hash of each partition of the slots. Copies with a wrong CRC all count as the same, because
/// every reader ignores them.
type DiskKey = ([Option<(u8, Variables)>; 2], Option<Counter>, [u64; 4]);

/// The board under test. A stored script prints the chosen slot in place of starting a kernel. The
/// environment's flag is about to wrap from 255 to 0.
pub struct Subject {
    pub board: Board,
    kind: Kind,
    /// The root of each image.
    images: [Image; 4],
    /// The variables that no step may change, with their original values.
    others: Variables,
    /// The disks whose recovery has been checked already.
    pub recovered: RefCell<HashSet<DiskKey>>,
}

const BOARD_VARIABLES: &str = "bootdelay=0\nethaddr=02:00:00:00:00:01\nab_watchdog=true\nab_load=true\n\
    ab_disk=mmc 0\nab_part_a=1\nab_part_b=2\nab_start=echo chose ${slot}.; poweroff\n";

impl Subject {
    pub fn new(kind: Kind, life: &Life) -> Self {
        // The board is kept in memory. The tests model the write cache themselves, so real flushes
        // would only take time.
        let board = Board::beneath("/dev/shm").without_health_timeout();
        let mut images = ["v1.32.0", "v1.32.1", "v1.32.2", "v1.32.3"]
            .map(|version| Image::sized(version, IMAGE_SIZE));
        images[SICK].bytes[64..70].copy_from_slice(b"\nsick\n");
        for (number, image) in images.iter_mut().enumerate() {
            // `trace` parses only hex, and strace prints a write in hex only if it is not all
            // ASCII.
            image.bytes[100..].iter_mut().for_each(|byte| *byte |= 0x80);
            let image = match kind {
                Kind::Stored => image.clone(),
                Kind::BootScr => image.with_boot_part(&boot_part(kind, number)),
            };
            board.write(&format!("image-{number}"), &image.bytes);
            let document = upgrade(&[image.entry(&format!("image-{number}"))]);
            board.write(&format!("upgrade-{number}"), document.to_string());
        }
        board.write("slot-a", &images[FACTORY].bytes);
        board.write("slot-b", vec![0xee; IMAGE_SIZE]);
        let script = include_str!("../../../../board/common/boot.env");
        board.make_environment(&format!("{script}{BOARD_VARIABLES}"), ENV_SIZE, 2);
        // The environment is padded with zeros, as U-Boot saves it, so that a write changes few
        // sectors.
        let variables = environment::live(&board.read("env")).unwrap().2;
        board.write(
            "env",
            [253, 252]
                .map(|flag| stored::encode(&variables, flag, ENV_SIZE))
                .concat(),
        );
        board.hook("pre-reboot.d/veto", "! rm $SLOTUP_ROOT/veto 2>/dev/null");
        board.configure(json!({"rebootCommand": ["true"]}));
        let board = match kind {
            Kind::Stored => board,
            Kind::BootScr => {
                let board = board.with_boot_scr().with_boot_partitions(BOOT_SIZE);
                board.write("boot.a", boot_part(kind, FACTORY));
                board
            }
        };
        let others = others(environment::live(&board.read("env")).unwrap().2);
        let subject = Self {
            board,
            kind,
            images,
            others,
            recovered: RefCell::default(),
        };
        for &step in life.past {
            subject.take(step);
        }
        subject
    }

    /// Sets the board up for `step`, and returns the arguments for slotup.
    pub fn prepare(&self, step: Step) -> Vec<String> {
        let path = |name, number| self.board.path(&format!("{name}-{number}"));
        if let Stage(_) = step {
            self.board.write("veto", "");
        }
        match step {
            Run(image) | Stage(image) => {
                vec!["run".into(), "--from".into(), path("upgrade", image)]
            }
            Install(image) | KilledInstall(image) => {
                vec![
                    "install".into(),
                    path("image", image),
                    format!("--version={}", self.images[image].version),
                ]
            }
            Rollback => vec!["rollback".into()],
            Boot => Vec::new(),
        }
    }

    /// Performs `step`, and returns the writes and flushes that it has made.
    pub fn take(&self, step: Step) -> Vec<Operation> {
        let arguments = self.prepare(step);
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        match step {
            Boot => self.boot().1,
            KilledInstall(_) => {
                let kill = ["-e", "inject=fsync:error=EIO:signal=KILL:when=2"];
                trace::record(&self.board, &kill, &arguments)
            }
            _ => trace::record(&self.board, &[], &arguments),
        }
    }

    fn boot(&self) -> (String, Vec<Operation>) {
        let environment::Boot { slot, saves, .. } =
            environment::boot(&self.board.read("env")).unwrap();
        for save in &saves {
            if let Operation::Write(part, offset, bytes) = save {
                self.board.overwrite(part.file(), *offset, bytes);
            }
        }
        self.board.start_kernel(&slot);
        (slot, saves)
    }

    /// Checks the slot that boots from `disk`, and the slot that U-Boot would fall back to. Each
    /// has to hold a whole image, which is the factory image or the one that its record names. Also
    /// checks that no unrelated variable is lost.
    pub fn check_bootable(&self, disk: &Disk) -> Result<(), String> {
        let mut disk = disk.clone();
        let mut has_left_trial = false;
        // With boot.scr, this is enough boots for the slot that it tries after ten.
        for boots in 1..=15 {
            let (.., variables) = environment::live(disk.env()).ok_or("no valid environment")?;
            let environment::Boot {
                slot,
                is_trial,
                saves,
            } = environment::boot(disk.env()).unwrap();
            let [root, boot] = match &*slot {
                "a" => [Part::SlotA, Part::BootA],
                _ => [Part::SlotB, Part::BootB],
            }
            .map(|part| &*disk.0[part as usize]);
            let image = self.images.iter().position(|image| image.bytes == *root);
            let image = image.filter(|&number| boot_part(self.kind, number) == *boot);
            let image = image.ok_or(format!("slot {slot} boots, and holds no whole image"))?;
            let record = variables
                .get(&format!("slotup_{slot}"))
                .cloned()
                .unwrap_or_default();
            let is_verified = record.starts_with("v1 trial") || record.starts_with("v1 good");
            if image != FACTORY
                && !(is_verified
                    && record.contains(&format!("ver={} ", self.images[image].version)))
            {
                return Err(format!("slot {slot} boots, and its record says {record:?}"));
            }
            if others(variables) != self.others {
                return Err("a variable is lost".into());
            }
            if saves.is_empty() {
                return Ok(());
            }
            has_left_trial |= !is_trial;
            if boots == 5 && !has_left_trial {
                return Err("the trial goes on for ever".into());
            }
            saves.iter().for_each(|save| disk.apply(save));
        }
        Ok(())
    }

    /// Boots the board from `disk`, and runs slotup until it asks for no more reboots. Checks that
    /// the board is then settled on the image that `life` has to end with.
    pub fn check_recovery(&self, life: &Life, disk: &Disk) -> Result<(), String> {
        let slots = [1, 2, 3, 4].map(|part| xxhash_rust::xxh3::xxh3_64(&disk.0[part]));
        let copies = stored::copies(&environment::both_copies(disk.env()));
        let counter = (self.kind == Kind::BootScr).then(|| state_partition::counter(disk.env()));
        let key = (copies, counter.flatten(), slots);
        if !self.recovered.borrow_mut().insert(key) {
            return Ok(());
        }
        disk.put_into(&self.board);
        let run = self.prepare(Run(life.wanted));
        let run: Vec<_> = run.iter().map(String::as_str).collect();
        for _ in 0..4 {
            let (slot, _) = self.boot();
            // If the rollback was interrupted before it took effect, the person runs it again.
            if life.steps[0] == Rollback && slot == "b" {
                self.board.slotup(&["rollback"]).ok();
                continue;
            }
            let outcome = self.board.slotup(&run);
            if outcome.stderr.contains("slotup: rebooting") {
                continue;
            }
            let (.., variables) = environment::live(&self.board.read("env")).unwrap();
            let is_settled = variables["slot"] == slot && variables["upgrade_available"] == "0";
            let said = String::from_utf8_lossy(&outcome.stdout) + outcome.stderr.as_str();
            let words = if life.end == life.wanted {
                "up to date"
            } else {
                "is bad"
            };
            return match is_settled
                && said.contains(words)
                && self.board.holds(&slot, &self.images[life.end])
            {
                true => self.check_bootable(&Disk::of(&self.board)),
                false => Err(format!("it ends on slot {slot}, saying {said}")),
            };
        }
        Err("it keeps rebooting".into())
    }
}

/// Returns the part `boot` of the image with this `number`, which is empty if there is no such
/// part.
fn boot_part(kind: Kind, number: usize) -> Vec<u8> {
    match kind {
        Kind::Stored => Vec::new(),
        Kind::BootScr => vec![0x80 + number as u8; BOOT_SIZE],
    }
}

/// Returns the variables that an update must not change.
fn others(mut variables: Variables) -> Variables {
    let ours = [
        "slot",
        "upgrade_available",
        "bootcount",
        "slotup_a",
        "slotup_b",
        "slotup_failure",
    ];
    variables.retain(|name, _| !ours.contains(&name.as_str()));
    variables
}

/// Takes a new board through `life`. Returns the board, its disk as it was before the recorded
/// steps, and all the writes and flushes of those steps.
pub fn record(kind: Kind, life: &Life) -> (Subject, Disk, Vec<Operation>) {
    let subject = Subject::new(kind, life);
    let start = Disk::of(&subject.board);
    let operations: Vec<_> = life
        .steps
        .iter()
        .flat_map(|&step| subject.take(step))
        .collect();
    let mut replayed = start.clone();
    operations
        .iter()
        .for_each(|operation| replayed.apply(operation));
    assert!(
        replayed == Disk::of(&subject.board),
        "{}: a write was missed",
        life.name
    );
    (subject, start, operations)
}
