//! Where each node of a rollout stands.

use std::collections::{BTreeMap, HashMap};

use super::{Census, Finding, word};
use crate::cluster::{Lock, Peer, PeerStatus, ProgressPhase, RolloutState, Upgrade};
use crate::fault::Reason;
use crate::release::VersionRef;
use crate::rollout::turn;

pub struct Member<'a> {
    pub peer: &'a Peer,
    /// If it is about the present spec.
    pub account: Option<&'a PeerStatus>,
    /// Its last, which in a trial is about the spec that it went down for.
    pub phase: Option<ProgressPhase>,
    pub lock: Option<&'a Lock>,
    pub standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Updated,
    Skipped,
    Failed,
    HasTurn,
    Waiting,
    Unheard,
}

/// In the order of their names.
pub fn members<'a>(upgrade: &Upgrade, census: &Census<'a>) -> Vec<Member<'a>> {
    let accounts = census
        .accounts
        .iter()
        .filter(|one| one.upgrade_uid == upgrade.uid);
    let is_current = |one: &&PeerStatus| one.generation == upgrade.generation;
    // What `stable` means may change with no new generation.
    let target = match upgrade.spec.as_ref().map(|spec| &spec.version) {
        Ok(VersionRef::Exactly(version)) => Some(version.clone()),
        _ => (accounts.clone().filter(is_current))
            .filter(|one| one.target.is_some())
            .max_by_key(|one| one.date)
            .and_then(|one| one.target.clone()),
    };
    let accounts: HashMap<_, _> = accounts.map(|one| (&one.node, one)).collect();
    let mut by_name = BTreeMap::new();
    for (peers, is_selected) in [(&census.concerned, false), (&census.selected, true)] {
        for peer in peers.iter() {
            by_name.insert(&peer.name, (peer, is_selected));
        }
    }

    let member = |(peer, is_selected): (&'a Peer, bool)| {
        let last = accounts.get(&peer.name).copied();
        let has_left = |one: &&PeerStatus| one.reason == word(Reason::NotSelected);
        let account = last.filter(is_current).filter(|one| !has_left(one));
        let lock = turn_of(&peer.name, census);
        let is_for_this = lock.is_some_and(|lock| lock.spec.upgrade_uid == upgrade.uid);
        let standing = match account.and_then(|one| one.phase) {
            Some(ProgressPhase::Failed) => Standing::Failed,
            _ if is_for_this => Standing::HasTurn,
            Some(ProgressPhase::Completed)
                if target.is_some() && account.map(|one| &one.target) == Some(&target) =>
            {
                Standing::Updated
            }
            Some(ProgressPhase::Skipped) => Standing::Skipped,
            _ if lock.is_some() => Standing::HasTurn,
            _ if account.is_some() => Standing::Waiting,
            _ => Standing::Unheard,
        };
        (is_selected || is_for_this || account.is_some()).then_some(Member {
            peer,
            account,
            phase: last.and_then(|one| one.phase),
            lock,
            standing,
        })
    };
    by_name.into_values().filter_map(member).collect()
}

fn turn_of<'a>(node: &str, census: &Census<'a>) -> Option<&'a Lock> {
    let own = census
        .locks
        .iter()
        .filter(|lock| lock.spec.node_name == node && !lock.spec.failed);
    own.min_by_key(|lock| lock.name == turn::CONTROL_PLANE)
}

impl Member<'_> {
    pub fn says(&self, reasons: &[Reason]) -> bool {
        let said = self.account.map(|account| &account.reason);
        reasons.iter().any(|reason| said == Some(&word(*reason)))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.standing, Standing::Updated | Standing::Skipped)
    }

    pub fn is_soaking(&self) -> bool {
        self.lock.is_some_and(|lock| lock.soak.is_some())
    }

    pub fn quote(&self, verdict: RolloutState) -> Option<Finding> {
        let account = self.account?;
        let reason = Some(account.reason.as_str()).filter(|reason| !reason.is_empty());
        let message = format!("{}: {}", account.node, account.message);
        Some((verdict, reason.unwrap_or("Progressing").into(), message))
    }
}
