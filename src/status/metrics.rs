//! Metrics in Prometheus's text format. What the environment does not say is kept in a
//! runtime file, which all commands of one boot share.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use log::warn;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::board::Board;
use crate::boot::State;
use crate::cluster::{ProgressPhase, ProgressStatus};
use crate::fault::Reason;
use crate::host::traffic::{FETCHED, WRITTEN};
use crate::host::{clock, lock, temporary_beside};
use crate::release::Version;
use crate::slot::Slot;
use crate::text;
use crate::wait::Deadline;

const FILE: &str = "activity";
/// How often the counters and the time in the phase are brought up to date.
const INTERVAL: Duration = Duration::from_secs(15);
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Activity {
    boot: String,
    phase: Option<ProgressPhase>,
    reason: Option<String>,
    target: Option<String>,
    /// The uptime at which the phase began.
    since: Duration,
    fetched: u64,
    written: u64,
}

/// Nothing that goes wrong here stops an update.
#[derive(Default)]
pub struct Recorder {
    /// Only `run` has these.
    stage: Option<(ProgressPhase, Option<Reason>)>,
    pub target: Option<Version>,
    last: Activity,
    next: Option<Deadline>,
    has_warned: bool,
}

impl Recorder {
    pub fn note(&mut self, board: &Board, status: &ProgressStatus) {
        let stage = (status.phase, status.reason);
        if self.stage.replace(stage) != Some(stage) {
            self.record(board);
        }
    }

    pub fn record_if_due(&mut self, board: &Board) {
        if self.next.is_some_and(Deadline::has_passed) {
            self.record(board);
        }
    }

    pub fn record(&mut self, board: &Board) {
        self.next = Some(Deadline::after(INTERVAL));
        let file = lock::open(&board.host.runtime_file(FILE)).ok();
        let stored = file.as_ref().and_then(|file| read(board, file));
        let mut activity = stored.unwrap_or(self.last.clone());
        activity.boot = board.boot.id.to_string();
        activity.fetched += FETCHED.take();
        activity.written += WRITTEN.take();
        if let Some((phase, reason)) = self.stage {
            if activity.phase.replace(phase) != Some(phase) {
                activity.since = clock::uptime();
            }
            activity.reason = reason.map(|reason| format!("{reason:?}"));
            activity.target = self.target.as_ref().map(Version::to_string);
        }
        if let Some(file) = file {
            let text = json!(activity).to_string();
            _ = file
                .write_all_at(text.as_bytes(), 0)
                .and_then(|()| file.set_len(text.len() as u64));
        }
        if let Some(path) = &board.config.metrics.file {
            let written = write_file(board, &activity, Path::new(path)).context("metrics.file");
            if let (false, Err(error)) = (
                std::mem::replace(&mut self.has_warned, written.is_err()),
                written,
            ) {
                warn!("{error:#}");
            }
        }
        self.last = activity;
    }
}

/// For `status --prometheus`.
pub fn current(board: &Board) -> Result<String> {
    let file = File::open(board.host.runtime_file(FILE)).ok();
    let activity = file.and_then(|file| read(board, &file)).unwrap_or_default();
    Ok(render(board, &board.store.read()?, &activity))
}

/// The file stays locked until it is closed.
fn read(board: &Board, file: &File) -> Option<Activity> {
    _ = lock::acquire(file, lock::Access::Exclusive, LOCK_TIMEOUT);
    let activity: Activity = serde_json::from_slice(&text::read_raw(file).ok()?).ok()?;
    (activity.boot == board.boot.id.to_string()).then_some(activity)
}

/// A collector must never see half of it, and seldom runs as root.
fn write_file(board: &Board, activity: &Activity, path: &Path) -> Result<()> {
    let text = render(board, &board.store.read()?, activity);
    _ = path.parent().map(fs::create_dir_all);
    let mut draft = temporary_beside(path)?;
    draft
        .as_file()
        .set_permissions(Permissions::from_mode(0o644))?;
    draft.write_all(text.as_bytes())?;
    draft
        .persist(path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(())
}

fn render(board: &Board, state: &State, activity: &Activity) -> String {
    fn word(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    let mut all = String::new();
    let mut family = |name: &str, help: &str, samples: &[(String, u64)]| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        all += &format!("# HELP slotup_{name} {help}\n# TYPE slotup_{name} {kind}\n");
        all.extend(
            samples
                .iter()
                .map(|(labels, value)| format!("slotup_{name}{labels} {value}\n")),
        );
    };
    let plain = |value| [(String::new(), value)];
    let one = |key, value: &Option<String>| {
        Vec::from_iter(value.clone().map(|value| (labels(&[(key, value)]), 1)))
    };

    let about = labels(&[
        ("version", word(state.running_version())),
        ("slot", word(state.boot.running)),
        ("situation", word(json!(state.situation()).as_str())),
        ("board", word(board.config.compatible.as_ref())),
        ("slotup_version", env!("CARGO_PKG_VERSION").into()),
    ]);
    family("info", "What the board runs.", &[(about, 1)]);
    family(
        "target_info",
        "The version that is asked for.",
        &one("version", &activity.target),
    );
    let slots = Slot::BOTH.map(|slot| {
        let record = state.records[slot].as_ref();
        let why = record.and_then(|record| record.why.as_ref());
        let about = labels(&[
            ("slot", slot.to_string()),
            (
                "state",
                record
                    .map_or("unknown", |record| record.state.word())
                    .into(),
            ),
            (
                "version",
                word(record.and_then(|record| record.version.as_ref())),
            ),
            ("reason", word(why.map(|why| format!("{:?}", why.reason())))),
        ]);
        (about, 1)
    });
    family("slot_info", "What each slot holds.", &slots);
    family("hold", "Whether the hold is on.", &plain(state.hold.into()));
    let phases = ProgressPhase::ALL.map(|phase| {
        (
            labels(&[("phase", format!("{phase:?}"))]),
            (activity.phase == Some(phase)).into(),
        )
    });
    family("phase", "The phase of the update.", &phases);
    family(
        "reason",
        "Why it waits, was skipped or has failed.",
        &one("reason", &activity.reason),
    );
    let age = activity.phase.map_or(0, |_| {
        clock::uptime().saturating_sub(activity.since).as_secs()
    });
    family(
        "phase_duration_seconds",
        "The time in this phase, in this boot.",
        &plain(age),
    );
    family(
        "fetched_bytes_total",
        "Bytes of images downloaded in this boot.",
        &plain(activity.fetched),
    );
    family(
        "written_bytes_total",
        "Bytes written to a slot in this boot.",
        &plain(activity.written),
    );
    all
}

fn labels(pairs: &[(&str, String)]) -> String {
    // Printable text needs no escapes in JSON but the two that this format has too.
    let pair = |(key, value): &(&str, String)| format!("{key}={}", json!(text::printable(value)));
    format!(
        "{{{}}}",
        pairs.iter().map(pair).collect::<Vec<_>>().join(",")
    )
}
