//! Simulates a rollout. Each node makes its real decisions, against a copy of the cluster in which
//! every image works.

use super::node::{NodeForecast, SimulatedNode};
use super::snapshot::Snapshot;

/// Returns the forecast for each selected node, in the order in which the nodes would go down.
pub fn forecast(mut cluster: Snapshot) -> Vec<NodeForecast> {
    cluster.prepare();
    let is_selected = |&index: &usize| {
        cluster
            .spec
            .node_selector
            .matches(&cluster.nodes[index].labels)
    };
    let selected = (0..cluster.nodes.len()).filter(is_selected);
    let mut nodes: Vec<_> = selected
        .map(|index| SimulatedNode::new(&cluster, index))
        .collect();
    nodes.iter().for_each(|node| node.announce(&mut cluster));
    let (mut down, mut turn) = (Vec::<usize>::new(), 1);
    loop {
        let coming_up = std::mem::take(&mut down);
        for &at in &coming_up {
            down.extend(nodes[at].run_pass(&mut cluster, true).then_some(at));
        }
        // Once a worker has to wait in this turn, those that were last waiting for the same are not
        // asked. All are asked at the end, so that each has its final reason.
        let (mut waits, mut has_any_ended) = (Vec::new(), false);
        // The nodes that have just come up are asked last, since they have an image to download
        // first.
        let others = (0..nodes.len()).filter(|at| !coming_up.contains(at));
        for at in others.chain(coming_up.iter().copied()) {
            let node = &mut nodes[at];
            let may_be_the_end = coming_up.is_empty() && down.is_empty();
            let would_wait = !may_be_the_end && node.wait.is_some_and(|wait| waits.contains(&wait));
            if would_wait || !node.is_unfinished || down.contains(&at) {
                continue;
            }
            if node.run_pass(&mut cluster, false) {
                down.push(at);
            } else if node.waits_for_reboot_lock(&cluster) && !down.is_empty() {
                // This worker finds no free lock, so the workers after it would find none either.
                break;
            }
            waits.extend(node.wait);
            has_any_ended |= !node.is_unfinished;
        }
        for &at in &down {
            nodes[at].forecast.turns.push(turn);
        }
        // Others may have been waiting for a node that has just turned out not to go.
        if coming_up.is_empty() && down.is_empty() && !has_any_ended {
            break;
        }
        turn += usize::from(!down.is_empty());
    }
    let first_turn = |node: &SimulatedNode| *node.forecast.turns.first().unwrap_or(&usize::MAX);
    nodes.sort_unstable_by_key(|node| (first_turn(node), node.index));
    nodes.into_iter().map(|node| node.forecast).collect()
}
