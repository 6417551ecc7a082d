//! A rollout on paper: each node makes its real decisions, against a copy of the
//! cluster in which every image works.

use super::member::{Member, Outlook};
use super::snapshot::Snapshot;

/// In the order in which they would go.
pub fn forecast(mut cluster: Snapshot) -> Vec<Outlook> {
    cluster.prepare();
    let is_selected = |&index: &usize| {
        cluster
            .spec
            .node_selector
            .matches(&cluster.nodes[index].labels)
    };
    let selected = (0..cluster.nodes.len()).filter(is_selected);
    let mut members: Vec<_> = selected.map(|index| Member::new(&cluster, index)).collect();
    let (mut down, mut turn) = (Vec::new(), 1);
    loop {
        let coming_up = std::mem::take(&mut down);
        let others = (0..members.len()).filter(|at| !coming_up.contains(at));
        for at in coming_up.iter().copied().chain(others) {
            let member = &mut members[at];
            if member.goes_down(&mut cluster) {
                member.outlook.turns.push(turn);
                down.push(at);
            } else if member.finds_no_room(&cluster) && !down.is_empty() && !coming_up.contains(&at)
            {
                // Nor would the workers after it.
                break;
            }
        }
        if coming_up.is_empty() && down.is_empty() {
            break;
        }
        turn += usize::from(!down.is_empty());
    }
    let first_turn = |member: &Member| *member.outlook.turns.first().unwrap_or(&usize::MAX);
    members.sort_unstable_by_key(|member| (first_turn(member), member.index));
    members.into_iter().map(|member| member.outlook).collect()
}
