//! The waits that a site asks for: for its pods, for its objects and for its hooks.
//!
//! A node that waits for one of these is not cordoned and holds no lock, so other nodes may go
//! first.

use super::action::Action;
use super::fact::Subject;
use super::facts::Facts;
use super::step::{Step, first_unfinished, need};
use super::update::Update;
use crate::cluster::Pod;
use crate::fault::Reason;
use crate::host::hooks::HookPoint;
use crate::release::{Drain, WaitFor};

/// Returns what keeps `pod` from being disturbed, as a clause for a message, if anything does. The
/// mark on a pod that is bound to its node does not count, since that pod would never leave.
pub fn protection_of(pod: &Pod, settings: &Drain) -> Option<String> {
    let selector = settings.wait_for_pods.0.as_ref();
    match pod.do_not_disturb.as_ref().filter(|_| !pod.is_node_bound) {
        _ if !pod.is_live() => None,
        Some(key) => Some(format!("which has the annotation {key}")),
        None => selector
            .is_some_and(|it| it.matches(&pod.labels))
            .then(|| "which drain.waitForPods selects".into()),
    }
}

/// Waits while the node runs a pod that must not be disturbed. If the node `goes_back`, a pod that
/// is not Ready may be dead because of the image, and does not count.
pub fn wait_for_pods(facts: &Facts, settings: &Drain, goes_back: bool) -> Step {
    for pod in need!(facts.pods())
        .iter()
        .filter(|pod| pod.is_ready || !goes_back)
    {
        if let Some(why) = protection_of(pod, settings) {
            let message = format!("waiting for the end of pod {}, {why}", pod.full_name());
            return Step::wait_watching(vec![Subject::Pods], Reason::WaitingForPods, message);
        }
    }
    Step::Finished(())
}

/// Waits until the objects of `waitFor` are healthy, and the `pre-drain` hooks agree.
///
/// This is asked only before the node takes its lock, because its own drain may make those objects
/// unhealthy. For the same reason, a node that is still down from its last update does not ask.
pub fn wait_for_objects_and_hooks(facts: &Facts, update: &Update) -> Step {
    let items = &update.resolved.spec.wait_for;
    if !facts.follows_cluster() {
        return match items.is_empty() {
            true => wait_for_hooks(facts, update),
            false => Step::fail(
                Reason::InvalidSpec,
                "waitFor needs a cluster, and `run --from` has none",
            ),
        };
    }
    if facts.is_down()
        || need!(facts.own_locks())
            .iter()
            .any(|lock| !lock.spec.failed)
    {
        return Step::Finished(());
    }
    first_unfinished(items.iter().map(|item| wait_for_objects(facts, item)))
        .then(|()| wait_for_hooks(facts, update))
}

fn wait_for_objects(facts: &Facts, item: &WaitFor) -> Step {
    let Err(why) = need!(facts.objects(item)) else {
        return Step::Finished(());
    };
    let message = format!("waiting for {item}: {why}");
    Step::wait_watching(
        vec![Subject::Objects(item.clone())],
        Reason::WaitingForObjects,
        message,
    )
}

fn wait_for_hooks(facts: &Facts, update: &Update) -> Step {
    if update.target().is_none() || facts.findings.have_pre_reboot_hooks_passed {
        return Step::Finished(());
    }
    match need!(facts.hooks(HookPoint::PreDrain)).clone() {
        Ok(()) => Step::Finished(()),
        Err(cause) if cause.reason == Reason::WaitingForHook => {
            let on = vec![Subject::Hooks(HookPoint::PreDrain)];
            Step::Do(Action::Wait { cause, on })
        }
        Err(cause) => Step::Do(Action::Fail(cause)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_waits_for_a_marked_pod_and_for_one_that_the_spec_selects() {
        let spec = json!({"drain": {"waitForPods": "job=backup"}});
        let mut example = Example::worker().with_spec(spec).at(Phase::Waiting);
        example.pods[0].do_not_disturb = Some("karpenter.sh/do-not-disrupt".into());
        assert_eq!(example.waits_for(), Some(Reason::WaitingForPods));
        example.pods[0].is_node_bound = true;
        assert_eq!(example.waits_for(), None);
        example.pods[0].labels.insert("job".into(), "backup".into());
        assert_eq!(example.waits_for(), Some(Reason::WaitingForPods));
    }

    #[test]
    fn objects_and_hooks_hold_a_node_only_until_it_has_its_lock() {
        let item = json!({"apiVersion": "v1", "kind": "Storage", "name": "main", "for": "create"});
        let mut example = Example::worker()
            .with_spec(json!({"waitFor": [item]}))
            .at(Phase::Waiting);
        let (degraded, not_yet) = (
            Err("it is degraded".to_owned()),
            Err(Reason::WaitingForHook.cause("not yet")),
        );
        (example.objects, example.hooks) = (degraded.clone(), not_yet.clone());
        assert_eq!(example.waits_for(), Some(Reason::WaitingForObjects));
        example.objects = Ok(());
        assert_eq!(example.waits_for(), Some(Reason::WaitingForHook));
        example.hooks = Ok(());
        example.take();
        (example.objects, example.hooks) = (degraded, not_yet);
        assert_eq!(example.next().phase, Phase::Draining);
    }
}
