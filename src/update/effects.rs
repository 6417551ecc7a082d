//! The actions that take more than a line. None of them decides anything.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{info, warn};

use super::calls::date_node;
use super::evidence::Evidence;
use super::stage::Job;
use super::trial::Gates;
use super::view::View;
use super::{Provenance, next_update, trial};
use crate::boot::{Situation, State};
use crate::cluster::{Node, Pod, ProgressPhase};
use crate::fault::{Cause, Reason, fail};
use crate::host::hooks::{self, Point};
use crate::host::kubeadm::Upgrade;
use crate::image::{Activity, Format, Observer, Progress};
use crate::release::Kubernetes;
use crate::rollout::outcome::Outcome;
use crate::rollout::{self, Action, Change, Facts, Hooks, Soak, Target};
use crate::source::{Attempt, Location};
use crate::wait::{self, Deadline};

/// After this long a waiting node asks and reports afresh, so that its status
/// comes to name a holder that is stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

/// This many evictions are requested in parallel, so that a slow webhook holds up no other pod.
const EVICTIONS_AT_ONCE: usize = 16;

/// Refuses what would only fail after the drain, or lose the node's data.
pub fn check_target(view: &View, target: &Target) -> Result<()> {
    let board = &view.board;
    next_update::check_etcd_is_kept(board)?;
    if view.facts.setup.may_reboot {
        hooks::check_can_run(&board.host, Point::PreReboot)?;
    }
    if let Some(kubeadm) = board.kubeadm().filter(|_| target.request.is_kubeadm_due) {
        let is_control_plane = view.facts.node().is_ok_and(Node::is_control_plane);
        let cluster = view.facts.kubeadm_config().ok().flatten();
        let is_first = cluster.and_then(|it| it.version) != target.request.kubernetes_inside();
        kubeadm.check_configuration(is_control_plane && is_first)?;
        if is_control_plane {
            kubeadm.check_room_for_backup()?;
        }
    }
    Ok(())
}

pub fn job(view: &View, target: &Target) -> Job {
    let documents = [view.links.remote.from.as_ref(), target.catalog.as_ref()];
    Job {
        slot: target.slot,
        source: target.source.clone(),
        deltas: target.deltas.clone(),
        request: target.request.clone(),
        provenance: Provenance {
            signature: target.path[0].signature.clone(),
            unprotected: documents
                .into_iter()
                .flatten()
                .find(|it| !it.is_trusted())
                .map(Location::to_string),
            is_waived: false,
        },
        file_digest: None,
        format: Format::Detected,
        attempt: Attempt::waiting(view.timeout.for_server()),
        opened: None.into(),
        may_be_there: target.may_be_there,
    }
}

/// Asked under the environment's lock, since a person may have acted.
fn holds_in(state: &State, facts: &Facts, action: &Action) -> bool {
    let mut facts = facts.clone();
    facts.board = state.clone();
    rollout::still_holds(&facts, action)
}

/// Writes the slot or, for [`Action::Verify`], reads it again.
pub fn stage(
    view: &mut View,
    action: &Action,
    target: &Target,
    meter: &mut dyn FnMut(Progress),
) -> Result<Outcome> {
    check_target(view, target)?;
    let (board, job, facts) = (view.board.clone(), job(view, target), view.facts.clone());
    let amend = view.links.reports.amender(&view.board);
    let observer: Observer = &mut |progress| {
        meter(progress);
        amend(&|status| {
            status.percent = progress.fraction.map(|part| (part.min(1.0) * 100.0) as u8);
            status.phase = match progress.activity {
                Activity::WRITING => ProgressPhase::Writing,
                Activity::VERIFYING => ProgressPhase::Verifying,
                _ => ProgressPhase::Downloading,
            };
        });
        view.keep_going(action)
    };
    let admit = |state: &State| match holds_in(state, &facts, action) {
        true => Ok(()),
        false => fail!(Busy, "gave way to the console: {}", state.describe()),
    };
    view.claim = match action {
        Action::Verify(_) => job.reread(&board, observer)?,
        _ => Some(job.stage(&board, admit, observer)?),
    };
    Ok(Outcome::Verified(
        view.claim.as_ref().map(|staged| staged.image),
    ))
}

/// So that the node is down for less long. A failure decides nothing, since the new
/// image may bring them along; the preflight in its trial does.
pub fn pull_images(
    view: &mut View,
    action: &Action,
    version: Kubernetes,
    repository: Option<&str>,
) -> Result<Outcome> {
    let kubeadm = view.board.kubeadm().context("kubeadm is gone")?;
    match kubeadm.pull_images(version, repository, &mut || view.keep_going(action)) {
        Err(error)
            if Reason::of(&error) == Reason::KubeadmFailed && view.keep_going(action).is_ok() =>
        {
            warn!("{error:#}; the images are pulled later")
        }
        pulled => pulled?,
    }
    Ok(Outcome::Done)
}

pub fn wait_for_turn(view: &mut View, action: &Action, cause: &Cause) -> Result<Outcome> {
    let timeout = view.timeout.for_turn();
    if timeout.is_zero() {
        return Err(cause.clone().into());
    }
    Ok(
        match view.idle(action, Deadline::after(timeout.min(LONGEST_WAIT)))? {
            true => Outcome::Done,
            false if view.board.has_rebooted() => fail!(Interrupted, "the board has rebooted"),
            false => Outcome::Cancelled,
        },
    )
}

pub fn evict(view: &mut View, action: &Action, pods: &[Pod]) -> Result<Outcome> {
    let (start, mut refusals) = (Instant::now(), BTreeMap::new());
    for batch in pods.chunks(EVICTIONS_AT_ONCE) {
        view.keep_going(action)?;
        let client = &view.links.remote.client;
        thread::scope(|scope| {
            let request = |pod: &'_ Pod| {
                pod.evict(client)
                    .unwrap_or_else(|error| Some(format!("{error:#}")))
            };
            let requests: Vec<_> = batch
                .iter()
                .map(|pod| (pod, scope.spawn(move || request(pod))))
                .collect();
            for (pod, request) in requests {
                match request.join().unwrap_or_else(|panic| resume_unwind(panic)) {
                    Some(why) => _ = refusals.insert(pod.uid.clone(), why),
                    None => info!("evicted pod {}", pod.full_name()),
                }
            }
        });
    }
    Ok(Outcome::Evicted(start.elapsed(), refusals))
}

pub fn await_pods(view: &mut View, action: &Action) -> Result<Outcome> {
    let (start, pause) = (Instant::now(), rollout::drain_pause(&view.facts));
    wait::sleep_while(pause, &mut || view.keep_going(action))?;
    Ok(Outcome::Slept(start.elapsed()))
}

pub fn take_baseline(view: &mut View, action: &Action) -> Result<Outcome> {
    let (board, client) = (&view.board.clone(), &view.links.remote.client.clone());
    let node = &view
        .facts
        .node()
        .ok()
        .context("the Node has not been read")?
        .clone();
    let evidence = Evidence {
        board,
        client,
        node,
    };
    if !evidence.has_real_kubelet()? {
        return Ok(Outcome::Done);
    }
    let doing = "noting which pods run, and trying a pause pod";
    view.links.reports.describe(doing);
    let baseline = evidence.baseline(&mut || view.keep_going(action))?;
    info!(
        "{} DaemonSet and static pods are Ready before the update",
        baseline.pods.len()
    );
    let dated = date_node(node.set_baseline(client, Some(&baseline))?);
    view.links.watches.note_read(&dated);
    Ok(Outcome::Learnt(dated.0))
}

pub fn run_hooks(view: &mut View, action: &Action, which: Hooks) -> Result<Outcome> {
    let (board, state) = (view.board.clone(), view.facts.board.clone());
    let (running, spare) = (view.facts.running(), view.facts.spare());
    match which {
        Hooks::PostConfirm => {
            if !trial::after_confirming(&board, running, &state)? {
                return Ok(Outcome::NoHooks);
            }
        }
        Hooks::GoingBack => board.prepare_to_go_back(spare, &state),
        Hooks::BeforeDrain | Hooks::PreReboot => {
            view.links.reports.describe("running the pre-reboot hooks");
            let image = state.records[spare].as_ref();
            board.run_hooks(Point::PreReboot, spare, image, &mut || {
                view.keep_going(action)
            })?;
        }
    }
    Ok(Outcome::Done)
}

pub fn record(view: &mut View, action: &Action, change: &Change) -> Result<Outcome> {
    let (facts, before) = (&view.facts, &view.facts.board);
    let after = view.board.change(|state| {
        let applied = holds_in(state, facts, action).then(|| change.apply(state));
        Ok(applied.transpose()?.map(|()| state.clone()))
    })?;
    let Some(after) = after else {
        return Ok(Outcome::Cancelled);
    };
    let (running, spare) = (after.name_of(facts.running()), after.name_of(facts.spare()));
    match change {
        Change::Reconcile if before.situation() != Situation::StrayFlag => {
            warn!("{}", before.describe())
        }
        Change::Arm(..) => info!("armed {spare}"),
        Change::Confirm => info!("confirmed {running}"),
        Change::FailTrial(why, _) if after.situation() == Situation::Settled => {
            warn!(
                "{running} failed its trial: {}; keeping it, as there is no slot to go back to",
                why.explain()
            )
        }
        _ => {}
    }
    Ok(Outcome::Recorded(after.into()))
}

/// The next boot makes up for a status that does not arrive.
pub fn announce(view: &View, rest: &rollout::Rest) -> Result<Outcome> {
    view.deliver_briefly();
    if let rollout::Rest::Failed(cause) = rest {
        warn!("{cause}");
    }
    Ok(Outcome::Done)
}

pub fn reboot(view: &View) -> Result<Outcome> {
    view.links.reports.describe("rebooting");
    info!("rebooting");
    view.board.reboot().map(|()| Outcome::Done)
}

pub fn run_gates(view: &mut View, action: &Action) -> Result<Outcome> {
    let (gates, amend) = (Gates::of(view), view.links.reports.amender(&view.board));
    let tell = &|message: &str| amend(&|status| status.message = message.into());
    let verdict = gates.judge(view.timeout.for_gates(), tell, &mut || {
        view.keep_going(action)
    });
    verdict.map(Outcome::Judged)
}

pub fn soak(view: &mut View, action: &Action, soak: Soak) -> Result<Outcome> {
    let (gates, amend) = (Gates::of(view), view.links.reports.amender(&view.board));
    let tell = &|percent, trouble: Option<&str>| {
        amend(&|status| {
            status.percent = Some(percent);
            status.message.extend(trouble.map(|why| format!("; {why}")));
        })
    };
    let wait = Deadline::after(view.timeout.for_turn());
    let verdict = super::soak::watch(&gates, soak, wait, tell, &mut || view.keep_going(action));
    verdict.map(Outcome::Judged)
}

pub fn preflight(view: &mut View, action: &Action, upgrade: Upgrade) -> Result<Outcome> {
    let kubeadm = view.board.kubeadm().context("kubeadm is gone")?;
    kubeadm.preflight(upgrade, Duration::MAX, &mut || view.keep_going(action))?;
    Ok(Outcome::Done)
}

pub fn kubeadm(view: &View, upgrade: Option<Upgrade>) -> Result<Outcome> {
    let Some(upgrade) = upgrade else {
        info!("this node has no kubeadm and was not joined by it, so there is no upgrade to run");
        return Ok(Outcome::Done);
    };
    let Some(kubeadm) = view.board.kubeadm() else {
        fail!(KubeadmFailed, "{}", trial::NO_KUBEADM);
    };
    trial::restart_check(&view.board);
    kubeadm.upgrade(upgrade)?;
    info!("upgraded Kubernetes to {}", upgrade.version);
    Ok(Outcome::Done)
}
