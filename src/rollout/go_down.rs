//! From an OSUpgrade to an armed slot.

use super::action::{Action, Change, Hooks, Next, Rest, Subject};
use super::target::{self, Planned};
use super::{Facts, Target, come_up, drain, halt, holdings, kubeadm, soak, turn};
use crate::boot::{self, Record, SlotStep};
use crate::cluster::ProgressPhase;
use crate::fault::Reason;
use crate::release::{Image, Kubernetes, Tag, UpgradePath, Version};

pub fn towards_target(facts: &Facts) -> Next<Rest> {
    let skipped = |reason, message| Ok(Rest::Fine(ProgressPhase::Skipped, reason, message));
    let Some(upgrade) = target::newest_selecting(facts, &target::labels(facts)?)? else {
        holdings::label_kubernetes(facts, None)?;
        // The last word to an OSUpgrade that the node has left by finishing rests on this.
        if let Some(version) = holdings::installed_by_cluster(facts) {
            kubeadm::mismatch(facts, version)?;
        }
        return skipped(None, "no OSUpgrade selects this node".into());
    };
    if facts.takes_turns() && facts.memory.progress != Some(upgrade.tag) {
        return Err(Action::read(Subject::Progress(upgrade.clone().into())));
    }
    let planned = target::plan(facts, upgrade)?;
    // Only another OSUpgrade's image takes the node past a soak that has failed.
    if let Some((lock, failure)) = soak::failure(facts)?
        && !lock.is_still_down
        && (planned.plan == UpgradePath::Reached || lock.spec.upgrade_uid == upgrade.uid)
    {
        return Ok(Rest::Failed(failure));
    }
    // kubeadm cannot skip a minor, so the control plane has to have reached this one.
    let leaves = |inside: &Kubernetes, next: &Image| {
        next.kubernetes()
            .is_some_and(|next| next.minor > inside.minor)
    };
    let is_due = match (&planned.plan, planned.kubernetes) {
        (UpgradePath::Images(path), Some(inside)) if leaves(&inside, &path[0]) => {
            kubeadm::is_deferred(facts)
                || kubeadm::mismatch(facts, inside)?.is_some_and(|runs| runs.minor < inside.minor)
        }
        (plan, _) => *plan == UpgradePath::Reached,
    };
    if is_due && let Some(rest) = kubeadm::catch_up(facts, &planned)? {
        return Ok(rest);
    }
    holdings::label_kubernetes(facts, planned.kubernetes)?;

    let running = facts.board.running_version().map(|v| v.to_string());
    let (running, version) = (running.unwrap_or_default(), &planned.version);
    let path = match &planned.plan {
        UpgradePath::Images(path) => path,
        UpgradePath::Reached => {
            return Ok(Rest::Fine(
                ProgressPhase::Completed,
                None,
                format!("up to date: running {running}"),
            ));
        }
        UpgradePath::AlreadyNewer => return Ok(already_newer(facts, &running, version)),
    };
    if let Some(rival) = target::rival(facts, &planned, path)? {
        let message = format!(
            "staying on {running}: at {version} OSUpgrade {} would select this node, and undo that",
            rival.name
        );
        return skipped(Some(Reason::Superseded), message);
    }
    let target = target::first_of(facts, &planned, path).map_err(Action::fail)?;
    install(facts, &planned, target.into())
}

fn already_newer(facts: &Facts, running: &str, wanted: &Version) -> Rest {
    let os = &facts.board.boot.os;
    let mut message = format!("{running} is newer than {wanted}, and allowDowngrade is not set");
    let is_recorded = facts
        .board
        .running_record()
        .is_some_and(|it| it.digest.is_some());
    if let Some(version_id) = os
        .version
        .as_ref()
        .filter(|_| os.lacks_image_version && !is_recorded)
    {
        message += "; that is VERSION_ID of /etc/os-release, so if it is the distribution's, give \
                    the image an IMAGE_VERSION there";
        // Such as Buildroot's own 2026.02. To skip the node would count it as done.
        if !version_id.is_semantic() && wanted.kubernetes().is_some() {
            return Rest::Failed(Reason::UnknownVersion.cause(message));
        }
    }
    Rest::Fine(ProgressPhase::Skipped, Some(Reason::AlreadyNewer), message)
}

fn install(facts: &Facts, planned: &Planned, mut target: Box<Target>) -> Next<Rest> {
    let step = boot::towards(&target.request, &facts.board, target.slot);
    // An image whose kubeadm keeps failing may be replaced only within its minor.
    let minor = |record: &Record| record.kubernetes_inside().map(|version| version.minor);
    if let Some(Err(failure)) = &facts.memory.kubeadm
        && facts.board.running_record().map(minor) != Some(minor(&target.request))
    {
        return Err(Action::Fail(failure.clone()));
    }
    match step {
        SlotStep::NoteNonce => return Err(Action::Record(Change::NoteNonce(target))),
        SlotStep::KnownBad => {
            return Ok(Rest::Failed(come_up::condemned(&facts.board, target.slot)));
        }
        _ if planned.spec.paused => return Ok(Rest::paused()),
        SlotStep::Held => return Ok(Rest::held()),
        SlotStep::Stage | SlotStep::Restage | SlotStep::Arm => {}
    }
    give_way(facts)?;
    halt::obey(facts, &target.request)?;
    Err(match step {
        SlotStep::Stage | SlotStep::Restage => {
            target.may_be_there = step == SlotStep::Restage;
            Action::Stage(target)
        }
        _ => arm(facts, planned, target).unwrap_or_else(|action| action),
    })
}

/// All of this is asked again after each step, so it all holds when the slot is armed.
fn arm(facts: &Facts, planned: &Planned, target: Box<Target>) -> Next<Action> {
    let (memory, request) = (&facts.memory, &target.request);
    if let Some(version) = request.kubernetes_inside().filter(|_| request.is_kubeadm_due)
        && memory.pulled != Some(version)
        // A worker needs only kube-proxy, which its DaemonSet has brought by now.
        && facts.node()?.is_control_plane()
    {
        let repository = kubeadm::config(facts)?.and_then(|config| config.image_repository.clone());
        return Err(Action::PullImages(version, repository));
    }
    await_window(facts, planned)?;
    // A slot that has lain waiting is read again once the node has its lock.
    let verified = memory
        .verified
        .filter(|image| Some(image.digest()) == request.digest);
    if facts.takes_turns() && (verified.is_some() || !turn::has_lock(facts)?) {
        turn::take(facts, planned, request)?;
    }
    let Some(image) = verified else {
        return Err(Action::Verify(target));
    };
    if facts.takes_turns() {
        drain::empty_node(facts, planned.spec)?;
        // After the drain, which may itself take away what a pod here needs.
        take_baseline(facts)?;
    }
    if facts.setup.may_reboot && !memory.have_hooks_passed {
        return Err(Action::RunHooks(Hooks::PreReboot));
    }
    Ok(match memory.is_rechecked {
        true => Action::Record(Change::Arm(target, image)),
        false => Action::Recheck,
    })
}

/// What has begun inside the window is seen through.
pub fn await_window(facts: &Facts, planned: &Planned) -> Next<()> {
    match &planned.spec.window {
        Some(window) if !(facts.memory.drain.has_begun || facts.memory.have_hooks_passed) => {
            let (zone, on) = (window.zone_name().map(|name| facts.zone(name)), Vec::new());
            window
                .check(facts.now, zone.transpose()?)
                .map_err(|cause| Action::Wait { cause, on })
        }
        _ => Ok(()),
    }
}

/// A node that has not served since its last baseline keeps that one.
pub fn take_baseline(facts: &Facts) -> Next<()> {
    match facts.memory.has_baseline || facts.node()?.baseline.is_some() {
        true => Ok(()),
        false => Err(Action::TakeBaseline),
    }
}

pub fn give_way(facts: &Facts) -> Next<()> {
    match facts.is_installing {
        true => Err(Action::Fail(
            Reason::Busy.cause("gave way to `slotup install`"),
        )),
        false => Ok(()),
    }
}

/// Stands for the staged image and the `retryNonce` that is asked for now.
pub fn attempt(facts: &Facts) -> Option<Tag> {
    let upgrade = target::newest_selecting(facts, &target::labels(facts).ok()?).ok()??;
    let digest = facts.board.records[facts.spare()].as_ref()?.digest?;
    Some(Tag::of(&format!(
        "{digest} {}",
        upgrade.spec.as_ref().ok()?.nonce()
    )))
}
