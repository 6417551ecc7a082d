//! Metrics in Prometheus's text format. The values that cannot be read from the environment are
//! kept in a runtime file, which all commands of one boot share.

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

const RUNTIME_FILE: &str = "activity";
/// How often the counters and the time in the phase are brought up to date.
const INTERVAL: Duration = Duration::from_secs(15);
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);

/// The contents of the runtime file.
#[derive(Clone, Default, Serialize, Deserialize)]
struct StoredMetrics {
    /// The boot that these values belong to. Values from another boot are ignored.
    boot: String,
    phase: Option<ProgressPhase>,
    reason: Option<String>,
    /// The version that the OSUpgrade asks for.
    target: Option<String>,
    /// The uptime at which the phase began.
    since: Duration,
    /// The bytes of images that have been downloaded in this boot.
    fetched: u64,
    /// The bytes that have been written to a slot in this boot.
    written: u64,
}

/// Keeps the runtime file and `metrics.file` up to date. A failure to write them never stops an
/// update.
#[derive(Default)]
pub struct Recorder {
    /// The progress phase and the reason that were last noted. Only `run` notes any.
    phase_and_reason: Option<(ProgressPhase, Option<Reason>)>,
    /// The version that the OSUpgrade asks for. Only `run` sets it.
    pub target: Option<Version>,
    /// The values that were last recorded. They are used if the runtime file cannot be read.
    last: StoredMetrics,
    next_update: Option<Deadline>,
    /// Whether the last write of `metrics.file` has failed, and so has been warned of already.
    has_warned: bool,
}

impl Recorder {
    /// Notes the phase and the reason of `status`, and records the metrics if either has changed.
    pub fn note(&mut self, board: &Board, status: &ProgressStatus) {
        let phase_and_reason = (status.phase, status.reason);
        if self.phase_and_reason.replace(phase_and_reason) != Some(phase_and_reason) {
            self.record(board);
        }
    }

    /// Records the metrics again if they were last recorded more than [`INTERVAL`] ago.
    pub fn record_if_due(&mut self, board: &Board) {
        if self.next_update.is_some_and(Deadline::has_passed) {
            self.record(board);
        }
    }

    /// Adds what this process knows to the runtime file, and rewrites `metrics.file` if that is
    /// set.
    pub fn record(&mut self, board: &Board) {
        self.next_update = Some(Deadline::after(INTERVAL));
        let file = lock::open(&board.host.runtime_file(RUNTIME_FILE)).ok();
        let stored = file.as_ref().and_then(|file| read(board, file));
        let mut metrics = stored.unwrap_or(self.last.clone());
        metrics.boot = board.boot.id.to_string();
        metrics.fetched += FETCHED.take();
        metrics.written += WRITTEN.take();
        if let Some((phase, reason)) = self.phase_and_reason {
            if metrics.phase.replace(phase) != Some(phase) {
                metrics.since = clock::uptime();
            }
            metrics.reason = reason.map(|reason| format!("{reason:?}"));
            metrics.target = self.target.as_ref().map(Version::to_string);
        }
        if let Some(file) = file {
            let text = json!(metrics).to_string();
            _ = file
                .write_all_at(text.as_bytes(), 0)
                .and_then(|()| file.set_len(text.len() as u64));
        }
        if let Some(path) = &board.config.metrics.file {
            let written = write_file(board, &metrics, Path::new(path)).context("metrics.file");
            if let (false, Err(error)) = (
                std::mem::replace(&mut self.has_warned, written.is_err()),
                written,
            ) {
                warn!("{error:#}");
            }
        }
        self.last = metrics;
    }
}

/// Returns the metrics as `status --prometheus` prints them.
pub fn current(board: &Board) -> Result<String> {
    let file = File::open(board.host.runtime_file(RUNTIME_FILE)).ok();
    let metrics = file.and_then(|file| read(board, &file)).unwrap_or_default();
    Ok(render(board, &board.store.read()?, &metrics))
}

/// Reads the runtime file, unless it is invalid or from another boot. This also locks the file
/// until it is closed, if the lock is free in time.
fn read(board: &Board, file: &File) -> Option<StoredMetrics> {
    _ = lock::acquire(file, lock::Access::Exclusive, LOCK_TIMEOUT);
    let metrics: StoredMetrics = serde_json::from_slice(&text::read_raw(file).ok()?).ok()?;
    (metrics.boot == board.boot.id.to_string()).then_some(metrics)
}

/// Replaces the file at `path` with the current metrics. The file is renamed into place, so that a
/// collector never sees half of it. Every user may read it, because a collector seldom runs as
/// root.
fn write_file(board: &Board, metrics: &StoredMetrics, path: &Path) -> Result<()> {
    let text = render(board, &board.store.read()?, metrics);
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

fn render(board: &Board, state: &State, metrics: &StoredMetrics) -> String {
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
    family(
        "info",
        "The version and the slot that the board runs.",
        &[(about, 1)],
    );
    family(
        "target_info",
        "The version that the OSUpgrade asks for.",
        &one("version", &metrics.target),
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
    family(
        "slot_info",
        "The state of each slot, and the version that it holds.",
        &slots,
    );
    family("hold", "Whether the hold is on.", &plain(state.hold.into()));
    let phases = ProgressPhase::ALL.map(|phase| {
        (
            labels(&[("phase", format!("{phase:?}"))]),
            (metrics.phase == Some(phase)).into(),
        )
    });
    family(
        "phase",
        "1 for the progress phase that the node is in, and 0 for the others.",
        &phases,
    );
    family(
        "reason",
        "The reason why the node waits, was skipped or has failed.",
        &one("reason", &metrics.reason),
    );
    let age = metrics.phase.map_or(0, |_| {
        clock::uptime().saturating_sub(metrics.since).as_secs()
    });
    family(
        "phase_duration_seconds",
        "The time that the node has spent in its progress phase, in this boot.",
        &plain(age),
    );
    family(
        "fetched_bytes_total",
        "Bytes of images downloaded in this boot.",
        &plain(metrics.fetched),
    );
    family(
        "written_bytes_total",
        "Bytes written to a slot in this boot.",
        &plain(metrics.written),
    );
    all
}

/// Formats the labels of one sample, as in `{slot="a",state="good"}`.
fn labels(pairs: &[(&str, String)]) -> String {
    // In printable text, JSON escapes only the quote and the backslash. Prometheus's format escapes
    // these two in the same way.
    let pair = |(key, value): &(&str, String)| format!("{key}={}", json!(text::printable(value)));
    format!(
        "{{{}}}",
        pairs.iter().map(pair).collect::<Vec<_>>().join(",")
    )
}
