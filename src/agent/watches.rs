//! The threads that follow a pass's facts, one for each subject.

use std::time::{Duration, Instant};

use super::calls::{Remote, Versioned, ask_hooks, check_objects, upgrades_fact, upgrades_in};
use crate::cluster::watch::watch;
use crate::cluster::{Lock, Node, Object, PeerStatus, Pod, ProgressObject, Upgrade};
use crate::host::clock;
use crate::kubeadm::KubeadmConfig;
use crate::release::{Catalog, Digest, Tag};
use crate::rollout::{Fact, Subject};
use crate::source::{Location, UpgradeOrigin};
use crate::wait::{self, Backoff, Deadline, Latest, Throttle};

/// A document in a file is read again this often.
const FILE_INTERVAL: Duration = Duration::from_secs(5);
/// A document behind a URL is read again this often.
const URL_INTERVAL: Duration = Duration::from_secs(60);
/// The pause before hooks or the objects of `waitFor` are asked again grows between these lengths.
const FIRST_QUESTION: Duration = Duration::from_secs(2);
const LONGEST_BETWEEN_QUESTIONS: Duration = Duration::from_secs(20);
/// This long after a direct read, a watch is believed even if it seems to be older.
const LONGEST_LAG: Duration = Duration::from_secs(60);

/// A watch sends each fact with the moment of the list that it goes back to. The fact is newer than
/// any read before that moment, even if a restore of etcd has made its version lower.
type Watch = Latest<(Versioned, Instant)>;

/// The watches that are running. Dropping one ends its thread.
#[derive(Default)]
pub struct Watches {
    running: Vec<(Subject, Watch)>,
    /// The version of each recent direct read, so that a slow watch cannot undo that read.
    reads: Vec<(Subject, u64, Instant)>,
    progress: Option<ProgressWatch>,
    corrections: Throttle,
}

/// The watch of this node's own progress object.
struct ProgressWatch {
    upgrade: Tag,
    /// The watch sends `None` if the object has been deleted.
    object: Latest<Option<ProgressObject>>,
    next_correction: Deadline,
}

impl Watches {
    /// Notes the `answer` to a direct read or write.
    pub fn note_read(&mut self, answer: &Versioned) {
        let subject = answer.fact.subject();
        self.reads
            .retain(|(its, _, at)| *its != subject && at.elapsed() < LONGEST_LAG);
        self.reads.push((subject, answer.version, Instant::now()));
    }

    /// Watches these `subjects` and no others, and returns the facts that have arrived since the
    /// last call.
    pub fn changes(
        &mut self,
        subjects: Vec<Subject>,
        remote: &Remote,
        origin: &UpgradeOrigin,
    ) -> Vec<Fact> {
        self.running
            .retain(|(subject, _)| subjects.contains(subject));
        for subject in subjects {
            let read = self.reads.iter().find(|(its, ..)| *its == subject);
            let age = read.map_or(Duration::MAX, |(.., at)| at.elapsed());
            if self.running.iter().all(|(its, _)| *its != subject)
                && let Some(watch) = start(&subject, age, remote, origin)
            {
                self.running.push((subject, watch));
            }
        }
        let newer = |(subject, watch): &(Subject, Watch)| {
            let (Versioned { fact, version }, listed_at) = watch.take()?;
            let is_behind = self.reads.iter().any(|(its, read, at)| {
                its == subject && *read > version && *at > listed_at && at.elapsed() < LONGEST_LAG
            });
            (!is_behind).then_some(fact)
        };
        self.running.iter().filter_map(newer).collect()
    }

    /// Watches this node's progress object for `upgrade`, and has the reporter write it again if
    /// someone else has changed or deleted it.
    pub fn guard_progress(&mut self, upgrade: Option<&Upgrade>, remote: &Remote) {
        self.progress
            .take_if(|it| upgrade.is_none_or(|upgrade| upgrade.tag != it.upgrade));
        match (&mut self.progress, upgrade) {
            (Some(watch), _) if watch.next_correction.has_passed() => {
                let seen = watch.object.take();
                if seen.is_some_and(|seen| {
                    remote
                        .reporter
                        .resend_if_changed(watch.upgrade, seen.as_ref())
                }) {
                    watch.next_correction = Deadline::after(self.corrections.next_pause());
                }
            }
            (None, Some(upgrade)) => {
                let (client, namespace) = (remote.client.clone(), &remote.config.cluster.namespace);
                let node = client.node_name().unwrap_or_default();
                let query = ProgressObject::watch_path(namespace, &upgrade.name, &node);
                self.progress = Some(ProgressWatch {
                    upgrade: upgrade.tag,
                    object: Latest::spawn(move |send| {
                        watch(&client, &query, |mut all| send(all.items.pop()))
                    }),
                    next_correction: Deadline::after(Duration::ZERO),
                });
            }
            _ => {}
        }
    }
}

/// Starts a watch of `subject`, or returns `None` if that is not a subject which is watched.
/// `age` is the time since the subject was read directly.
fn start(
    subject: &Subject,
    age: Duration,
    remote: &Remote,
    origin: &UpgradeOrigin,
) -> Option<Watch> {
    let writer = remote.writer.clone();
    Some(match (subject.clone(), remote.from.clone()) {
        (Subject::Node, _) => {
            let query = Node::watch_path(&remote.client.node_name().ok()?);
            // If the Node is deleted, that shows at the next request.
            follow(remote, query, |mut nodes| nodes.pop().map(Fact::Node))
        }
        (Subject::Locks, _) => follow(remote, Lock::COLLECTION.into(), move |all| {
            writer.observe_locks(&all);
            Some(Fact::Locks(all))
        }),
        (Subject::Upgrades, None) => follow(remote, Upgrade::COLLECTION.into(), move |all| {
            Some(upgrades_fact(&writer, all))
        }),
        (Subject::Upgrades, Some(from)) => poll(remote, from.clone(), age, move |text| {
            Some(upgrades_in(&from, text))
        })?,
        (Subject::Peers(which), _) => follow(remote, which.query(), move |peers| {
            Some(Fact::Peers(which.clone(), peers))
        }),
        (Subject::KubeadmConfig, _) => follow(remote, KubeadmConfig::watch_path(), |mut all| {
            Some(Fact::KubeadmConfig(Some(all.pop()?)))
        }),
        (Subject::Catalog(source), _) => {
            let location = origin.locate_catalog(&source).ok()??;
            poll(remote, location, age, move |text| {
                let catalog = Catalog::parse(text).ok()?;
                Some(Fact::Catalog(source.clone(), catalog.into()))
            })?
        }
        (Subject::Pods, _) => {
            let query = Pod::path_on_node(&remote.client.node_name().ok()?);
            follow(remote, query, |pods| Some(Fact::Pods(pods)))
        }
        (Subject::Statuses, _) => {
            let query = PeerStatus::all_in(&remote.config.cluster.namespace);
            follow(remote, query, |all| Some(Fact::Statuses(all)))
        }
        (Subject::Objects(item), _) => {
            let (client, mut resource) = (remote.client.clone(), None);
            keep_asking(move || Some(check_objects(&client, &item, &mut resource)))
        }
        (Subject::Hooks(point), _) => {
            let board = remote.board.reopen();
            keep_asking(move || ask_hooks(&board, point).ok())
        }
        (Subject::Volume(_) | Subject::Progress(_) | Subject::Zone(_), _) => {
            return None;
        }
    })
}

/// Watches the objects at `query`, and sends the `fact` that they amount to whenever they change.
fn follow<T: Object>(
    remote: &Remote,
    query: String,
    fact: impl Fn(Vec<T>) -> Option<Fact> + Send + 'static,
) -> Watch {
    let client = remote.client.clone();
    Latest::spawn(move |send| {
        watch(&client, &query, |all| {
            let version = all.version.parse().unwrap_or_default();
            fact(all.items)
                .into_iter()
                .for_each(|fact| send((Versioned { fact, version }, all.listed_at)));
        })
    })
}

/// Asks a question again and again, with growing pauses, and sends each answer.
fn keep_asking(mut ask: impl FnMut() -> Option<Fact> + Send + 'static) -> Watch {
    Latest::spawn(move |send| {
        let mut backoff = Backoff::between(FIRST_QUESTION, LONGEST_BETWEEN_QUESTIONS);
        while wait::sleep(backoff.next_pause()).is_ok() {
            let (began, asked_at) = (clock::uptime(), Instant::now());
            ask()
                .into_iter()
                .for_each(|fact| send((Versioned::read_at(began, fact), asked_at)));
        }
    })
}

/// Reads the document at `location` again and again, and sends what it says whenever that changes.
///
/// The first read is timed from the direct read, which has this `age`. Otherwise a document that
/// differs at each read would start one pass after another.
fn poll(
    remote: &Remote,
    location: Location,
    age: Duration,
    parse: impl Fn(&str) -> Option<Fact> + Send + 'static,
) -> Option<Watch> {
    let settings = remote.config.download.clone();
    let interval = match location {
        _ if location.is_pipe() => return None,
        Location::Url(_) | Location::Oci(_) => URL_INTERVAL,
        _ => FILE_INTERVAL,
    };
    Some(Latest::spawn(move |send| {
        let mut last = None;
        _ = wait::sleep(wait::jittered(interval).saturating_sub(age));
        while !wait::is_cancelled() {
            let (began, listed_at) = (clock::uptime(), Instant::now());
            if let Ok(text) = location.poll_text(&settings)
                && let digest = Some(Digest::of(&text))
                && std::mem::replace(&mut last, digest) != digest
                && let Some(fact) = parse(&text)
            {
                send((Versioned::read_at(began, fact), listed_at));
            }
            _ = wait::sleep(wait::jittered(interval));
        }
    }))
}
