//! What one pass tells the cluster. Without a cluster, or in a dry run, it
//! tells nothing.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use log::warn;

use super::desire::{Assignment, Course};
use crate::boot::{Record, State};
use crate::cluster::{
    Client, Node, Phase, ProgressObject, Reporter, Route, Status, Upgrade, VERSION_LABEL,
};
use crate::fault::Reason;
use crate::image::{Activity, Progress};
use crate::release::{Plan, Tag, Version};
use crate::wait::{self, Deadline};

/// All the time that a report gets when a reboot or an exit is waiting.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Report {
    cluster: Option<(Arc<Client>, String, Reporter)>,
    /// The OSUpgrade that statuses go to.
    upgrade: Option<Tag>,
    route: Option<Route>,
    current: Option<Version>,
}

impl Report {
    pub fn to_cluster(client: Arc<Client>, namespace: &str) -> Self {
        let reporter = Reporter::spawn(client.clone(), namespace.into());
        Self {
            cluster: Some((client, namespace.into(), reporter)),
            ..Self::default()
        }
    }

    /// Reports to the OSUpgrade that asked for `image`, unless the pass has
    /// an assignment already. This needs no answer from the apiserver.
    pub fn follow_record(&mut self, image: Option<&Record>, state: &State) {
        self.current = state.running_version();
        if self.route.is_none() {
            self.upgrade = image.and_then(|record| record.upgrade);
        }
    }

    /// Fails only if the progress object is someone else's.
    pub fn follow_assignment(&mut self, assignment: &Assignment, state: &State) -> Result<()> {
        self.current = state.running_version();
        let followed = self.upgrade;
        for upgrade in &assignment.elsewhere {
            let mut records = state.records.0.iter().flatten();
            let record = records.find(|record| record.upgrade == Some(upgrade.tag()));
            if record.is_some() || followed == Some(upgrade.tag()) {
                self.take_leave(upgrade, record);
            }
        }
        (self.upgrade, self.route) = (None, None);
        let Some(newest) = &assignment.upgrade else {
            return Ok(());
        };
        let message = format!("OSUpgrade {} is newer", newest.metadata.name);
        for older in &assignment.superseded {
            match self.follow(older) {
                Ok(_) => self.say(Phase::Skipped, Some(Reason::Superseded), &message),
                Err(error) => warn!("{error:#}"),
            }
        }
        self.follow(newest).map(drop)
    }

    /// Gives an end to the status of an OSUpgrade that lost the node midway.
    fn take_leave(&mut self, upgrade: &Upgrade, record: Option<&Record>) {
        if self.follow(upgrade).is_ok_and(|has_ended| !has_ended) {
            match record.and_then(|record| record.why.as_ref()) {
                Some(why) => self.say(Phase::Failed, Some(why.reason()), &why.explain()),
                None => self.say(
                    Phase::Skipped,
                    Some(Reason::NotSelected),
                    "the OSUpgrade no longer selects this node",
                ),
            }
        }
    }

    /// Returns whether the status there is known to be a final one.
    fn follow(&mut self, upgrade: &Upgrade) -> Result<bool> {
        self.upgrade = None;
        let mut has_ended = false;
        if let Some((client, namespace, reporter)) = &self.cluster {
            match ProgressObject::open(client, namespace, upgrade) {
                Ok(object) => {
                    has_ended = object.has_ended();
                    reporter.adopt(upgrade.tag(), object);
                }
                Err(error) if Reason::of(&error) == Reason::ProgressConflict => return Err(error),
                // The reporter tries again, and logs what it meets.
                Err(_) => {}
            }
        }
        self.upgrade = Some(upgrade.tag());
        self.route = Some(Route {
            source_generation: upgrade.metadata.generation,
            ..Route::default()
        });
        Ok(has_ended)
    }

    pub fn set_course(&mut self, course: &Course) {
        if let Some(route) = &mut self.route {
            route.target_version = Some(course.target.clone());
            if let Plan::Path(path) = &course.plan {
                route.planned_path = Some(path.iter().map(|image| image.version.clone()).collect());
            }
        }
    }

    pub fn say(&mut self, phase: Phase, reason: Option<Reason>, message: &str) {
        self.post(
            phase,
            reason,
            message,
            (phase == Phase::Completed).then_some(100),
        );
    }

    pub fn progress(&mut self, progress: Progress, message: &str) {
        let phase = match progress.activity {
            Activity::Downloading | Activity::Searching => Phase::Downloading,
            Activity::Writing => Phase::Writing,
            Activity::Verifying => Phase::Verifying,
        };
        let percent = progress
            .fraction
            .map(|fraction| (fraction.min(1.0) * 100.0) as u8);
        self.post(phase, None, message, percent);
    }

    /// A passing fault leaves the update pending; any other fails it.
    pub fn error(&mut self, error: &anyhow::Error) {
        let reason = Reason::of(error);
        let phase = if reason.is_passing() {
            Phase::Pending
        } else {
            Phase::Failed
        };
        self.say(phase, Some(reason), &format!("{error:#}"));
    }

    fn post(&mut self, phase: Phase, reason: Option<Reason>, message: &str, percent: Option<u8>) {
        if let (Some((.., reporter)), Some(upgrade)) = (&mut self.cluster, self.upgrade) {
            let status = Status {
                phase,
                reason,
                message: message.into(),
                current_version: self.current.clone(),
                percent,
                route: self.route.clone(),
            };
            reporter.post(upgrade, status);
        }
    }

    /// Labels a `finished` node, and corrects a label that is no longer true.
    /// Not in mid-path, where a selector on the label would lose the node.
    pub fn label(&self, node: Option<&mut Node>, finished: bool, wait: Deadline) -> Result<()> {
        match (&self.cluster, node, &self.current) {
            (Some((client, ..)), Some(node), Some(version))
                if finished || node.labels.contains_key(VERSION_LABEL) =>
            {
                // A label may not hold the `+` of build metadata.
                let label = [(VERSION_LABEL, Some(version.to_string().replace('+', "_")))];
                wait::retry(Deadline::after(wait.left().max(GRACE)), || {
                    node.label(client, &label)
                })
            }
            _ => Ok(()),
        }
    }

    /// Waits for the last status of the pass, which nothing else will send.
    pub fn deliver(&self, wait: Deadline) -> Result<()> {
        let patience = wait.left().max(GRACE);
        self.cluster
            .as_ref()
            .map_or(Ok(()), |(.., reporter)| reporter.flush(patience))
    }

    /// Gives the last status a moment; the next pass makes up for a lost one.
    pub fn deliver_briefly(&self) {
        if let Err(error) = self.deliver(Deadline::after(Duration::ZERO)) {
            warn!("{error:#}");
        }
    }
}
