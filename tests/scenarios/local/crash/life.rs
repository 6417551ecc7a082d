//! Whole lives of a board, and what has to be true at every moment of them.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::json;

use super::environment::{self, Variables};
use super::medium::{Disk, Operation};
use super::trace;
use crate::rig::{Board, ENV_SIZE, Image, upgrade};

/// An image takes two blocks and a tail.
const IMAGE_SIZE: usize = (512 << 10) + 5000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// `run`, while this image is asked for.
    Run(usize),
    /// The same, with a hook that keeps it from being armed.
    Stage(usize),
    Install(usize),
    /// Killed between its first write of the environment and the flush.
    KilledInstall(usize),
    Rollback,
    Boot,
}

const FACTORY: usize = 0;
const GOOD: usize = 1;
const NEWER: usize = 2;
const SICK: usize = 3;

pub struct Life {
    pub name: &'static str,
    /// Unrecorded, and then recorded.
    pub past: &'static [Step],
    pub steps: &'static [Step],
    /// The image that is asked for, and the one that runs in the end.
    wanted: usize,
    end: usize,
}

use Step::*;
pub const LIVES: [Life; 6] = [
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
];

/// Copies with a wrong CRC are all alike to whoever reads them.
type Likeness = ([Option<(u8, Variables)>; 2], [u64; 2]);

/// Its environment is the shipped boot script, with a kernel that only says
/// which slot it is, and with the flag about to wrap.
pub struct Subject {
    pub board: Board,
    images: [Image; 4],
    others: Variables,
    /// Disks that have been seen to recover.
    pub recovered: RefCell<HashSet<Likeness>>,
}

const BOARD_VARIABLES: &str = "bootdelay=0\nethaddr=02:00:00:00:00:01\nab_watchdog=true\nab_load=true\n\
    ab_disk=mmc 0\nab_part_a=1\nab_part_b=2\nab_start=echo chose ${slot}.; poweroff\n";

impl Subject {
    pub fn new(life: &Life) -> Self {
        // The medium is modelled, so real flushes would only take time.
        let board = Board::beneath("/dev/shm").impatient();
        let mut images = ["v1.32.0", "v1.32.1", "v1.32.2", "v1.32.3"]
            .map(|version| Image::sized(version, IMAGE_SIZE));
        images[SICK].bytes[64..70].copy_from_slice(b"\nsick\n");
        for (number, image) in images.iter_mut().enumerate() {
            // strace shows in hex what is not all ASCII.
            image.bytes[100..].iter_mut().for_each(|byte| *byte |= 0x80);
            board.write(&format!("image-{number}"), &image.bytes);
            let document = upgrade(&[image.entry(&format!("image-{number}"))]);
            board.write(&format!("upgrade-{number}"), document.to_string());
        }
        board.write("slot-a", &images[FACTORY].bytes);
        board.write("slot-b", vec![0xee; IMAGE_SIZE]);
        let script = include_str!("../../../../board/common/boot.env");
        board.make_environment(&format!("{script}{BOARD_VARIABLES}"), ENV_SIZE, 2);
        // As U-Boot saves it: padded with zeros, so that few sectors change.
        let variables = environment::live(&board.read("env")).unwrap().2;
        board.write(
            "env",
            [253, 252]
                .map(|flag| environment::encode(&variables, flag, ENV_SIZE))
                .concat(),
        );
        board.hook("pre-reboot.d/veto", "! rm $SLOTUP_ROOT/veto 2>/dev/null");
        board.configure(json!({"rebootCommand": ["true"]}));
        let others = others(variables);
        let subject = Self {
            board,
            images,
            others,
            recovered: RefCell::default(),
        };
        for &step in life.past {
            subject.take(step);
        }
        subject
    }

    /// slotup's arguments for this step.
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

    /// Returns what it did to the disk.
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
        let (slot, saves) = environment::boot(&self.board.read("env")).unwrap();
        for save in &saves {
            if let Operation::Write(part, offset, bytes) = save {
                self.board.overwrite(part.file(), *offset, bytes);
            }
        }
        self.board.start_kernel(&slot);
        (slot, saves)
    }

    /// The slot that boots, and the one that U-Boot would fall back to, each
    /// hold the whole image that their record names, and no variable is lost.
    pub fn check_bootable(&self, disk: &Disk) -> Result<(), String> {
        let mut disk = disk.clone();
        for _ in 0..5 {
            let (.., variables) = environment::live(disk.env()).ok_or("no valid environment")?;
            let (slot, saves) = environment::boot(disk.env()).unwrap();
            let bytes = &disk.0[if slot == "a" { 1 } else { 2 }];
            let image = self.images.iter().position(|image| image.bytes == **bytes);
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
            saves.iter().for_each(|save| disk.apply(save));
        }
        Err("U-Boot counts for ever".into())
    }

    /// Switches on a board with this disk, and lets it run until it is at rest.
    pub fn check_recovery(&self, life: &Life, disk: &Disk) -> Result<(), String> {
        let slots = [1, 2].map(|part| xxhash_rust::xxh3::xxh3_64(&disk.0[part]));
        if !self
            .recovered
            .borrow_mut()
            .insert((environment::copies(disk.env()), slots))
        {
            return Ok(());
        }
        disk.put_into(&self.board);
        let run = self.prepare(Run(life.wanted));
        let run: Vec<_> = run.iter().map(String::as_str).collect();
        for _ in 0..4 {
            let (slot, _) = self.boot();
            // A person whose command was cut short types it again.
            if life.steps[0] == Rollback && slot == "b" {
                self.board.slotup(&["rollback"]).ok();
                continue;
            }
            let outcome = self.board.slotup(&run);
            if outcome.stderr.contains("slotup: rebooting") {
                continue;
            }
            let (.., variables) = environment::live(&self.board.read("env")).unwrap();
            let is_at_rest = variables["slot"] == slot && variables["upgrade_available"] == "0";
            let said = String::from_utf8_lossy(&outcome.stdout) + outcome.stderr.as_str();
            let words = if life.end == life.wanted {
                "up to date"
            } else {
                "is bad"
            };
            return match is_at_rest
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

/// The variables that an update has no business with.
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

/// The disk before the life, and all that is then done to it.
pub fn record(life: &Life) -> (Subject, Disk, Vec<Operation>) {
    let subject = Subject::new(life);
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
