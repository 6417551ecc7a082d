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
    let (mut down, mut turn) = (Vec::new(), 1);
    loop {
        let coming_up = std::mem::take(&mut down);
        let others = (0..nodes.len()).filter(|at| !coming_up.contains(at));
        for at in coming_up.iter().copied().chain(others) {
            let node = &mut nodes[at];
            if node.run_pass(&mut cluster) {
                node.forecast.turns.push(turn);
                down.push(at);
            } else if node.waits_for_reboot_lock(&cluster)
                && !down.is_empty()
                && !coming_up.contains(&at)
            {
                // This worker finds no free lock, so the workers after it would find none either.
                break;
            }
        }
        if coming_up.is_empty() && down.is_empty() {
            break;
        }
        turn += usize::from(!down.is_empty());
    }
    let first_turn = |node: &SimulatedNode| *node.forecast.turns.first().unwrap_or(&usize::MAX);
    nodes.sort_unstable_by_key(|node| (first_turn(node), node.index));
    nodes.into_iter().map(|node| node.forecast).collect()
}
