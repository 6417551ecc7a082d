//! Simulates a rollout. Each node makes its real decisions, against a copy of the cluster in which
//! every image works.

use super::node::{NodeForecast, SimulatedNode};
use super::snapshot::Snapshot;
use crate::rollout::testers::{FIRST_WORKERS, can_test_with};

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
    // The nodes are asked in the order in which they let each other go first.
    let usual_order = Vec::from_iter(0..nodes.len());
    let mut testers_first = usual_order.clone();
    testers_first.sort_by_cached_key(|&at| {
        let node = &cluster.nodes[nodes[at].index];
        let mut pods = cluster.pods.get(&node.name).into_iter().flatten();
        node.is_cordoned || !(cluster.spec.drain.enabled && pods.any(can_test_with))
    });
    let (mut down, mut turn, mut updated_workers) = (Vec::<usize>::new(), 1, 0);
    loop {
        let coming_up = std::mem::take(&mut down);
        for &at in &coming_up {
            down.extend(nodes[at].run_pass(&mut cluster).then_some(at));
        }
        // Once a worker has to wait in this turn, those that were last waiting for the same are not
        // asked. All are asked at the end, so that each has its final reason.
        let mut waits = Vec::new();
        let order = match turn > 1 && updated_workers < FIRST_WORKERS {
            true => &testers_first,
            false => &usual_order,
        };
        for &at in order {
            let node = &mut nodes[at];
            let may_be_the_end = coming_up.is_empty() && down.is_empty();
            let would_wait = !may_be_the_end && node.wait.is_some_and(|wait| waits.contains(&wait));
            if would_wait || down.contains(&at) {
                continue;
            }
            if node.run_pass(&mut cluster) {
                down.push(at);
            } else if node.waits_for_reboot_lock(&cluster) && !down.is_empty() {
                // This worker finds no free lock, so the workers after it would find none either.
                break;
            }
            waits.extend(node.wait);
        }
        for &at in &down {
            let (node, turns) = (
                &cluster.nodes[nodes[at].index],
                &mut nodes[at].forecast.turns,
            );
            updated_workers += usize::from(turns.is_empty() && !node.is_in_quorum());
            turns.push(turn);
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
