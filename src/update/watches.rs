//! The threads that follow a pass's facts, one for each subject.

use std::time::Duration;

use super::calls::{Dated, Remote, date, is_pipe, locate, now, parse_upgrade};
use crate::cluster::watch::watch;
use crate::cluster::{KubeadmConfig, Lock, Node, Object, ProgressObject, Upgrade};
use crate::release::{Catalog, Tag};
use crate::rollout::{Fact, Origin, Subject};
use crate::source::Location;
use crate::wait::{self, Deadline, Latest, Throttle};

/// How often a document is read again.
const FILE_INTERVAL: Duration = Duration::from_secs(5);
const URL_INTERVAL: Duration = Duration::from_secs(60);
/// After this long a watch is believed whatever its date, since etcd may have been restored.
const LONGEST_LAG: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Watches {
    running: Vec<(Subject, Latest<Dated>)>,
    /// Of each fact that was read directly, so that a slow watch cannot undo it.
    dates: Vec<(Subject, u64, Deadline)>,
    progress: Option<(Tag, Latest<Option<ProgressObject>>, Deadline)>,
    corrections: Throttle,
}

impl Watches {
    pub fn note_read(&mut self, (fact, date): &Dated) {
        let subject = fact.subject();
        self.dates
            .retain(|(its, _, end)| *its != subject && !end.has_passed());
        self.dates
            .push((subject, *date, Deadline::after(LONGEST_LAG)));
    }

    /// Watches these subjects and no others, and returns what is new of them.
    pub fn news(&mut self, subjects: Vec<Subject>, remote: &Remote, origin: &Origin) -> Vec<Fact> {
        self.running
            .retain(|(subject, _)| subjects.contains(subject));
        for subject in subjects {
            if self.running.iter().all(|(its, _)| *its != subject)
                && let Some(watch) = start(&subject, remote, origin)
            {
                self.running.push((subject, watch));
            }
        }
        let newer = |(subject, watch): &(Subject, Latest<Dated>)| {
            let (fact, date) = watch.take()?;
            let mut reads = self.dates.iter();
            reads
                .all(|(its, read, end)| its != subject || *read <= date || end.has_passed())
                .then_some(fact)
        };
        self.running.iter().filter_map(newer).collect()
    }

    /// Has the reporter put this node's progress object right, if it is not.
    pub fn guard_progress(&mut self, upgrade: Option<&Upgrade>, remote: &Remote) {
        self.progress
            .take_if(|(tag, ..)| upgrade.is_none_or(|upgrade| upgrade.tag != *tag));
        match (&mut self.progress, upgrade) {
            (Some((tag, watch, next)), _) if next.has_passed() => {
                let seen = watch.take();
                if seen.is_some_and(|seen| remote.reporter.correct(*tag, seen.as_ref())) {
                    *next = Deadline::after(self.corrections.next_pause());
                }
            }
            (None, Some(upgrade)) => {
                let (client, namespace) = (remote.client.clone(), &remote.config.cluster.namespace);
                let node = client.node_name().unwrap_or_default();
                let query = ProgressObject::only(namespace, &upgrade.name, &node);
                let watch = Latest::spawn(move |feed| {
                    watch(&client, &query, feed, |mut all| Some(all.items.pop()))
                });
                self.progress = Some((upgrade.tag, watch, Deadline::after(Duration::ZERO)));
            }
            _ => {}
        }
    }
}

/// `None` if `subject` cannot change.
fn start(subject: &Subject, remote: &Remote, origin: &Origin) -> Option<Latest<Dated>> {
    let keeper = remote.keeper.clone();
    Some(match (subject.clone(), remote.from.clone()) {
        (Subject::Node, _) => {
            let query = Node::only(&remote.client.node_name().ok()?);
            // That the Node is gone shows at the next request.
            follow(remote, query, |mut nodes| nodes.pop().map(Fact::Node))
        }
        (Subject::Locks, _) => follow(remote, Lock::COLLECTION.into(), move |all| {
            keeper.see_locks(&all);
            Some(Fact::Locks(all))
        }),
        (Subject::Upgrades, None) => follow(remote, Upgrade::COLLECTION.into(), move |all| {
            Some(Fact::Upgrades(keeper.see(all)))
        }),
        (Subject::Upgrades, Some(from)) => poll(remote, from.clone(), move |text| {
            Some(parse_upgrade(&from, text))
        })?,
        (Subject::Peers(which), _) => follow(remote, which.query(), move |peers| {
            Some(Fact::Peers(which.clone(), peers))
        }),
        (Subject::KubeadmConfig, _) => follow(remote, KubeadmConfig::only(), |mut all| {
            Some(Fact::KubeadmConfig(Some(all.pop()?)))
        }),
        (Subject::Catalog(source), _) => {
            let location = locate(origin, &source).ok()??;
            poll(remote, location, move |text| {
                Some(Fact::Catalog(
                    source.clone(),
                    Catalog::parse(text).ok()?.into(),
                ))
            })?
        }
        (Subject::Pods | Subject::Volume(_) | Subject::Progress(_) | Subject::Zone(_), _) => {
            return None;
        }
    })
}

fn follow<T: Object>(
    remote: &Remote,
    query: String,
    fact: impl Fn(Vec<T>) -> Option<Fact> + Send + 'static,
) -> Latest<Dated> {
    let client = remote.client.clone();
    Latest::spawn(move |feed| {
        watch(&client, &query, feed, |all| {
            let (fact, date) = date(all, &fact);
            Some((fact?, date))
        })
    })
}

/// Sends what the document at `location` says, whenever that changes.
fn poll(
    remote: &Remote,
    location: Location,
    parse: impl Fn(&str) -> Option<Fact> + Send + 'static,
) -> Option<Latest<Dated>> {
    let settings = remote.config.download.clone();
    let interval = match location {
        _ if is_pipe(&location) => return None,
        Location::Url(_) | Location::Oci(_) => URL_INTERVAL,
        _ => FILE_INTERVAL,
    };
    Some(Latest::spawn(move |feed| {
        let mut last = None;
        while feed.is_wanted() {
            let start = now();
            if let Ok(text) = location.read_text(&settings)
                && last.as_ref() != Some(&text)
                && let Some(fact) = parse(last.insert(text))
            {
                feed.send((fact, start));
            }
            feed.sleep(wait::jittered(interval));
        }
    }))
}
