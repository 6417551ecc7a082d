//! Lists the Nodes and the pods of a large cluster, in larger pages than a board could afford.

use std::collections::HashMap;

use anyhow::Result;

use super::budget::DisruptionBudget;
use crate::cluster::{Client, Node, Object, Pod};
use crate::release::Drain;
use crate::rollout::site::protection_of;
use crate::rollout::testers::is_of_the_site;

/// A page of this many objects stays under the client's limit of 16 MiB if each has up to 64 KiB.
const PAGE_SIZE: usize = 250;
/// The pods of up to this many nodes are listed node by node. The apiserver may go through all pods
/// for each such list, so for more nodes one list of all is faster.
const FEW_NODES: usize = 5;

/// Returns all Nodes, in order of name.
pub fn nodes(client: &Client) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    client.for_each_page(Node::COLLECTION, Node::ACCEPT, PAGE_SIZE, |page| {
        nodes.extend(page);
        Ok(())
    })?;
    Ok(nodes)
}

/// Returns the pods that can affect the forecast, by the name of their node. Only the `selected`
/// nodes have an entry. Each also keeps one of the site's pods as a sample, to show that it is a
/// tester.
pub fn pods(
    client: &Client,
    selected: &[&Node],
    budgets: &[DisruptionBudget],
    settings: &Drain,
) -> Result<HashMap<String, Vec<Pod>>> {
    let path_on = |node: &&Node| Pod::path_on_node(&node.name);
    let paths = match selected.len() {
        ..=FEW_NODES => selected.iter().map(path_on).collect(),
        _ => vec!["/api/v1/pods".into()],
    };
    let entries = selected.iter().map(|node| (node.name.clone(), Vec::new()));
    let mut pods: HashMap<_, Vec<Pod>> = entries.collect();
    // The forecast takes a protected pod to have ended, so such a pod cannot be the sample.
    let is_sample = |pod: &Pod| is_of_the_site(pod) && protection_of(pod, settings).is_none();
    for path in paths {
        client.for_each_page(&path, Pod::ACCEPT, PAGE_SIZE, |page: Vec<Pod>| {
            for pod in page {
                if let Some(kept) = pods.get_mut(&pod.node)
                    && (affects_forecast(&pod, budgets, settings)
                        || is_sample(&pod) && !kept.iter().any(is_sample))
                {
                    kept.push(pod);
                }
            }
            Ok(())
        })?;
    }
    Ok(pods)
}

/// Whether a rule could decide differently because of `pod`. Of the other pods, the rules see only
/// one on each node. So a rule that looks for a new kind of pod needs a term here.
fn affects_forecast(pod: &Pod, budgets: &[DisruptionBudget], settings: &Drain) -> bool {
    let may_block_drain = || {
        pod.is_unmanaged || pod.has_local_data || DisruptionBudget::refusal(budgets, pod).is_some()
    };
    pod.control_plane_version.is_some()
        || protection_of(pod, settings).is_some()
        || !pod.is_node_bound && may_block_drain()
}
