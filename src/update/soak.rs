//! The health gates of a node that serves again.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use log::info;

use super::Board;
use super::trial::{Failure, Gates};
use crate::boot::Why;
use crate::cluster::Node;
use crate::config::Span;
use crate::fault::fail;
use crate::host::clock;
use crate::rollout::Soak;
use crate::wait::{self, Deadline, KeepGoing};

const PAUSE: Duration = Duration::from_secs(5);
/// A kubelet looks at its readiness this often, so no spell of NotReady is shorter.
const UNSEEN: Duration = Duration::from_secs(10);
const BETWEEN_PAUSE_PODS: Duration = Duration::from_secs(5 * 60);

/// Runs the gates until they have passed after the soak's end. With no verdict by
/// `wait`, it fails. `tell` gets the percentage, and what is amiss.
///
/// A hook that fails, or a Node that is not Ready, is the verdict at once. Pods are
/// replaced for reasons of their own, so the kubelet's gates get `health.timeout` to
/// pass again. An apiserver that is away only puts off the end.
pub fn watch(
    gates: &Gates,
    soak: Soak,
    wait: Deadline,
    tell: &dyn Fn(u8, Option<&str>),
    keep_going: KeepGoing,
) -> Result<Result<(), Failure>> {
    let (length, timeout) = (soak.length.0, gates.board.config.health.timeout.0);
    let end = Duration::from_secs(soak.start.uptime).saturating_add(length);
    let left = || end.saturating_sub(clock::uptime()).min(length);
    let unlimited = Deadline::after(Duration::MAX);
    let (mut next_pod, mut grace, mut last_trouble) =
        (Deadline::after(BETWEEN_PAUSE_PODS), None, None);
    loop {
        let is_last = left().is_zero();
        let with_pod =
            (is_last || next_pod.has_passed() || grace.is_some()).then(|| Deadline::after(timeout));
        let node = gates
            .hooks(unlimited, keep_going)
            .and_then(|()| gates.node())
            .and_then(|node| check_unseen_time(&gates.board, soak, node));
        let outcome = node.map(|node| gates.kubelet(&node, with_pod, keep_going));
        keep_going()?;
        let trouble = match outcome {
            Ok(Ok(_)) if is_last => return Ok(Ok(())),
            Ok(Ok(_)) => {
                grace = None;
                next_pod = with_pod.map_or(next_pod, |_| Deadline::after(BETWEEN_PAUSE_PODS));
                None
            }
            Err((Why::Apiserver, why)) | Ok(Err((Why::Apiserver, why))) => {
                grace = None;
                Some(why)
            }
            Ok(Err((_, why))) if !grace.get_or_insert(Deadline::after(timeout)).has_passed() => {
                Some(why)
            }
            Err(failure) | Ok(Err(failure)) => return Ok(Err(failure)),
        };
        let done = 1.0 - left().div_duration_f64(length);
        tell((100.0 * done) as u8, trouble.as_deref());
        if let Some(why) = trouble.as_ref().filter(|_| trouble != last_trouble) {
            info!("the soak cannot end yet: {why}");
        }
        last_trouble = trouble;
        if wait.has_passed() {
            let left = Span::seconds(left().as_secs());
            fail!(
                Soaking,
                "the soak has {left} left; the next `run` goes on with it"
            );
        }
        let pause = if is_last { PAUSE } else { PAUSE.min(left()) };
        wait::sleep_while(pause.min(wait.left()), keep_going)?;
    }
}

/// A node that was cut off, or ran no slotup, may have been NotReady unseen. The date of
/// its Ready condition has changed then.
fn check_unseen_time(board: &Board, soak: Soak, node: Node) -> Result<Node, Failure> {
    let (path, which) = (
        board.runtime_file("soak"),
        format!("{} {} ", board.boot.id, soak.start.uptime),
    );
    let (now, since) = (clock::uptime().as_secs(), node.ready_since.to_string());
    let noted = fs::read_to_string(&path).unwrap_or_default();
    if let Some((then, before)) = noted
        .strip_prefix(&which)
        .and_then(|rest| rest.split_once(' '))
        && then
            .parse()
            .is_ok_and(|then| now.saturating_sub(then) >= UNSEEN.as_secs())
        && before != since
    {
        let message = format!(
            "Node {} has been NotReady while slotup could not see it",
            node.name
        );
        return Err((Why::NodeNotReady, message));
    }
    _ = fs::write(path, format!("{which}{now} {since}"));
    Ok(node)
}
