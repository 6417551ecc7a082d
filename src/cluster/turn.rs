//! Whether it is this node's turn to go down: pure rules over the locks and
//! the other nodes, which every node applies for itself.

use super::lock::{self, CONTROL_PLANE, Lock};
use super::node::{self, Node};
use crate::fault::Reason;
use crate::release::Kubernetes;

/// How many minors a kubelet may be behind the apiserver.
const KUBELET_SKEW: i128 = 3;

/// A node's wish to go down for one image.
#[derive(Clone)]
pub struct Turn {
    pub node: Node,
    pub max_unavailable: u32,
    /// Some node has completed the image.
    pub is_proven: bool,
    /// It has not come up from its last update, so waiting spares the cluster nothing.
    pub is_down: bool,
    /// From and to, if kubeadm is going to run.
    pub upgrade: Option<(Kubernetes, Kubernetes)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub reason: Reason,
    pub message: String,
}

impl Obstacle {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { reason, message }
    }
}

impl Turn {
    /// The query for the nodes that [`Self::check_nodes`] needs, if any.
    pub fn nodes_that_matter(&self) -> Option<&'static str> {
        match (self.node.is_control_plane(), self.upgrade) {
            (true, Some((from, to))) if from.minor != to.minor => Some(node::ALL),
            (false, None) => None,
            _ => Some(node::CONTROL_PLANES),
        }
    }

    pub fn check_nodes(&self, nodes: &[Node]) -> Result<(), Obstacle> {
        let first = |is_in_the_way: &dyn Fn(&Node) -> bool| {
            let others = nodes.iter().filter(|node| node.name != self.node.name);
            others
                .filter(|node| is_in_the_way(node))
                .min_by_key(|node| &node.name)
        };
        let is_control_plane = self.node.is_control_plane();
        if is_control_plane
            && let Some(down) = first(&|node| node.is_control_plane() && !node.ready)
        {
            let message = format!("waiting for control plane {} to be Ready", down.name);
            return Err(Obstacle::new(Reason::ControlPlaneNotReady, message));
        }
        let Some((from, to)) = self
            .upgrade
            .filter(|(from, to)| !is_control_plane || from.minor != to.minor)
        else {
            return Ok(());
        };
        let needed = if is_control_plane {
            from.minor
        } else {
            to.minor
        };
        let lags = |node: &Node| {
            node.is_control_plane()
                && node
                    .finished()
                    .is_none_or(|finished| finished.minor < needed)
        };
        if let Some(late) = first(&lags) {
            let message = format!(
                "waiting for control plane {} to finish Kubernetes {needed}",
                late.name
            );
            return Err(Obstacle::new(Reason::VersionSkew, message));
        }
        let is_too_old = |node: &Node| {
            node.kubelet
                .is_some_and(|kubelet| to.minor.ahead_of(kubelet.minor) > KUBELET_SKEW)
        };
        match first(&is_too_old).filter(|_| is_control_plane) {
            None => Ok(()),
            Some(old) => Err(Obstacle::new(
                Reason::VersionSkew,
                format!(
                    "waiting for {}, whose kubelet would be over {KUBELET_SKEW} minors behind {}",
                    old.name, to.minor
                ),
            )),
        }
    }

    /// The names of the locks that the node still lacks, in the order in which
    /// to take them. An image that no node has completed needs `reboot-0`, so
    /// that one node at a time tries it.
    pub fn locks_to_take(&self, all: &[Lock]) -> Result<Vec<String>, Obstacle> {
        let (mine, others): (Vec<_>, Vec<_>) =
            all.iter().partition(|lock| lock.holder == self.node.name);
        let among = |locks: &[&Lock], name: &str| locks.iter().any(|lock| lock.name == name);
        if let Some(lock) = others.iter().find(|lock| lock.failed) {
            return Err(Obstacle::new(
                Reason::RolloutHalted,
                format!(
                    "waiting for {}, which rolled back from {} and holds a failed lock; correct the \
                     image or change retryNonce",
                    lock.holder, lock.purpose.version
                ),
            ));
        }
        let busy = |reason, what: &str| {
            let held = others
                .iter()
                .take(5)
                .map(|lock| format!("{} with {}", lock.name, lock.holder));
            let held = held.collect::<Vec<_>>().join(", ");
            Obstacle::new(reason, format!("waiting for {what}; last seen: {held}"))
        };
        let needs_control_plane = self.node.is_control_plane() && !among(&mine, CONTROL_PLANE);
        let down = others
            .iter()
            .filter(|lock| lock.name != CONTROL_PLANE)
            .count();
        if needs_control_plane && among(&others, CONTROL_PLANE)
            || down >= self.max_unavailable as usize && (mine.is_empty() || !self.is_down)
        {
            return Err(busy(Reason::WaitingForLock, "a lock"));
        }
        // `reboot-0` comes last, to leave it free for another image's first try.
        let end = if self.is_proven {
            self.max_unavailable
        } else {
            1
        };
        let allowed = || (1..end).take(all.len() + 1).chain([0]).map(lock::reboot);
        let mut names: Vec<_> = needs_control_plane
            .then(|| CONTROL_PLANE.into())
            .into_iter()
            .collect();
        let holds_one = mine.iter().any(|lock| {
            lock.name == lock::reboot(0) || self.is_proven && lock.name != CONTROL_PLANE
        });
        if !holds_one {
            let free = allowed().find(|name| !among(&others, name));
            names.push(free.ok_or_else(|| {
                busy(Reason::WaitingForCanary, "one node to complete this image")
            })?);
        }
        Ok(names)
    }

    /// Whether this control plane is the first to reach `to`, and so upgrades
    /// the cluster rather than only itself.
    pub fn is_first_to_reach(node: &Node, to: Kubernetes, control_planes: &[Node]) -> bool {
        let goes_up = node.finished().is_none_or(|from| from <= to);
        let others = control_planes
            .iter()
            .filter(|other| other.name != node.name);
        !others
            .filter_map(Node::finished)
            .any(|theirs| theirs == to || goes_up && theirs > to)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Such as `cp-1 v1.33.0`, `worker v1.30.2` or `cp-2 v1.33.0 down`.
    fn node(words: &str) -> Node {
        let words: Vec<_> = words.split(' ').collect();
        let mut object = json!({
            "metadata": {"name": words[0], "labels": {}},
            "status": {
                "nodeInfo": {"kubeletVersion": words[1]},
                "conditions": [{"type": "Ready", "status": if words.len() > 2 { "Unknown" } else { "True" }}],
            },
        });
        if words[0].starts_with("cp") {
            object["metadata"]["labels"]["node-role.kubernetes.io/control-plane"] = "".into();
        }
        object.into()
    }

    fn turn(me: &str, to: &str) -> Turn {
        let node = node(me);
        Turn {
            upgrade: node.kubelet.zip(to.parse().ok()),
            node,
            max_unavailable: 2,
            is_proven: true,
            is_down: false,
        }
    }

    #[test]
    fn the_other_nodes_decide_who_may_enter_a_version() {
        use Reason::{ControlPlaneNotReady, VersionSkew};
        for (me, to, other, expected) in [
            ("cp-1 v1.33.0", "v1.34.0", "cp-2 v1.33.5", None),
            ("cp-1 v1.33.0", "v1.34.0", "cp-2 v1.34.0", None),
            ("cp-1 v1.33.0", "v1.34.0", "cp-2 v1.32.9", Some(VersionSkew)),
            ("cp-1 v1.33.0", "v1.33.1", "cp-2 v1.32.9", None),
            ("cp-1 v1.33.0", "v1.34.0", "cp-2 unknown", Some(VersionSkew)),
            ("cp-1 v1.33.0", "v1.34.0", "worker v1.31.0 down", None),
            (
                "cp-1 v1.33.0",
                "v1.34.0",
                "worker v1.30.9",
                Some(VersionSkew),
            ),
            (
                "cp-1 v1.33.0",
                "no kubeadm",
                "cp-2 v1.33.0 down",
                Some(ControlPlaneNotReady),
            ),
            ("worker v1.33.0", "v1.34.3", "cp-1 v1.34.0 down", None),
            (
                "worker v1.33.0",
                "v1.34.3",
                "cp-1 v1.33.9",
                Some(VersionSkew),
            ),
            ("worker v1.33.0", "no kubeadm", "cp-1 v1.20.0", None),
        ] {
            let found = turn(me, to).check_nodes(&[node(me), node(other)]).err();
            assert_eq!(
                found.map(|obstacle| obstacle.reason),
                expected,
                "{me} to {to} beside {other}"
            );
        }
    }

    #[test]
    fn a_control_plane_has_not_finished_just_because_its_kubelet_is_new() {
        let mut owing = node("cp-1 v1.34.0");
        owing
            .labels
            .insert(node::KUBERNETES_LABEL.into(), "v1.33.0".into());
        let owing = [owing];
        assert!(
            turn("worker v1.33.0", "v1.34.0")
                .check_nodes(&owing)
                .is_err()
        );
        let first = |me, others: &[Node]| {
            Turn::is_first_to_reach(&node(me), "v1.34.0".parse().unwrap(), others)
        };
        assert!(first("cp-2 v1.33.0", &owing));
        assert!(!first("cp-2 v1.33.0", &[node("cp-1 v1.34.0")]));
        assert!(!first("cp-2 v1.33.0", &[node("cp-1 v1.34.1")]));
        assert!(first("cp-2 v1.34.1", &[node("cp-1 v1.34.1")]));
    }

    #[test]
    fn the_locks_decide_who_may_go_down() {
        for (me, is_proven, held, expected) in [
            ("me", true, "", "reboot-1"),
            ("me", false, "", "reboot-0"),
            ("me", true, "reboot-1", "reboot-0"),
            ("me", false, "reboot-1", "reboot-0"),
            ("me", false, "reboot-0", "WaitingForCanary"),
            ("me", true, "reboot-0 reboot-1", "WaitingForLock"),
            // Taken under a greater maxUnavailable.
            ("me", true, "reboot-5 reboot-6", "WaitingForLock"),
            ("me", true, "reboot-7!", "RolloutHalted"),
            ("me", true, "reboot-0 reboot-9=me", ""),
            ("me", false, "reboot-1=me", "reboot-0"),
            ("me", true, "control-plane reboot-0", "reboot-1"),
            ("cp", true, "control-plane reboot-0", "WaitingForLock"),
            (
                "me",
                true,
                "reboot-0=me reboot-1 reboot-2",
                "WaitingForLock",
            ),
            ("down", false, "reboot-0=down reboot-1 reboot-2", ""),
            ("down", false, "reboot-0 reboot-1=down", "WaitingForCanary"),
            ("cp", true, "reboot-0", "control-plane reboot-1"),
        ] {
            let lock = |word: &str| {
                let (name, holder) = word.split_once('=').unwrap_or((word, "other"));
                Lock {
                    name: name.trim_end_matches('!').into(),
                    holder: holder.into(),
                    failed: name.ends_with('!'),
                    ..Lock::default()
                }
            };
            let turn = Turn {
                is_proven,
                is_down: me == "down",
                ..turn(&format!("{me} v1.33.0"), "")
            };
            let found =
                match turn.locks_to_take(&held.split_whitespace().map(lock).collect::<Vec<_>>()) {
                    Ok(names) => names.join(" "),
                    Err(obstacle) => format!("{:?}", obstacle.reason),
                };
            assert_eq!(found, expected, "{me} with {held:?}");
        }
    }
}
