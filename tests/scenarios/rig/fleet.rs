//! Several boards in one cluster, with helpers that wait for a rollout and watch its every state.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;

use super::{Api, Board, Cluster, Image, Member, Server, eventually, pods, upgrade};

/// A cluster and the boards that have joined it. Background threads play each board's init system,
/// and schedule and start pods, until the fleet is dropped.
pub struct Fleet {
    pub cluster: Cluster,
    pub members: Vec<Arc<Member>>,
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

/// The highest and the lowest count that a [`Fleet::watch`] has seen so far.
pub struct Extremes(Arc<[AtomicUsize; 2]>);

impl Extremes {
    pub fn most(&self) -> usize {
        self.0[0].load(Relaxed)
    }

    pub fn fewest(&self) -> usize {
        self.0[1].load(Relaxed)
    }
}

impl Fleet {
    /// Returns a fleet with a member for each name. The members have joined the cluster, but run no
    /// slotup until they are switched on.
    pub fn of(names: &[impl AsRef<str>]) -> Self {
        Self::join(Cluster::with_controllers(), names)
    }

    /// Returns a fleet in a cluster that the scenario has prepared. It first applies the manifests
    /// of the binary under test, and starts the controllers.
    pub fn in_cluster(cluster: Cluster, names: &[impl AsRef<str>]) -> Self {
        cluster.apply_manifests(&Board::new());
        cluster.servers().start_controllers();
        Self::join(cluster, names)
    }

    fn join(cluster: Cluster, names: &[impl AsRef<str>]) -> Self {
        fs::write(cluster.path("journal"), "").unwrap();
        let join = |name: &_| Arc::new(Member::join(&cluster, AsRef::as_ref(name)));
        let mut fleet = Self {
            members: names.iter().map(join).collect(),
            cluster,
            is_over: Arc::default(),
            threads: Vec::new(),
        };
        for member in fleet.members.clone() {
            let (api, is_over) = (fleet.cluster.api.clone(), fleet.is_over.clone());
            let life = move || member.live(&api, &is_over);
            fleet.threads.push(thread::spawn(life));
        }
        fleet.repeat(|api| _ = pods::advance(api));
        fleet
    }

    /// Switches every member on, so that it runs `slotup run --watch`.
    pub fn switch_on(&self) {
        for member in &self.members {
            member.is_on.store(true, Relaxed);
        }
    }

    /// Applies the OSUpgrade that [`Self::upgrade_to`] returns.
    pub fn ask_for(&self, images: &[Image], spec: Value) {
        self.cluster.apply(&Self::upgrade_to(images, spec));
    }

    /// Starts a web server for each image, and returns the OSUpgrade `december`, which lists them
    /// all and asks for the last. The keys of `spec` are added to its spec.
    pub fn upgrade_to(images: &[Image], spec: Value) -> Value {
        let entry = |image: &Image| image.entry(&Server::of(image.zstd()).url("/"));
        let mut document = upgrade(&images.iter().map(entry).collect::<Vec<_>>());
        for (key, value) in spec.as_object().unwrap() {
            document["spec"][key] = value.clone();
        }
        document
    }

    pub fn member(&self, name: &str) -> &Member {
        self.members
            .iter()
            .find(|member| member.name == name)
            .unwrap()
    }

    /// Applies a [`pods::workload`], and waits until all its pods are healthy.
    pub fn run_pods(&self, replicas: usize, min_available: usize) {
        self.cluster.apply(&pods::workload(replicas, min_available));
        self.until("the pods serve", |api| {
            let budget = api.get("/apis/policy/v1/namespaces/default/poddisruptionbudgets/web");
            budget["status"]["currentHealthy"] == replicas
        });
    }

    /// Applies these [`pods::application`]s, and waits until all their pods have started. No other
    /// pod may be running yet. Call this before a rollout, or the pods may never run on the old
    /// image.
    pub fn run_applications(&self, applications: &[Value]) {
        applications.iter().for_each(|it| self.cluster.apply(it));
        let replicas = applications.iter().map(|it| &it["spec"]["replicas"]);
        let count: u64 = replicas.flat_map(Value::as_u64).sum();
        self.until("the pods have started", |api| {
            let running = api.list("/api/v1/pods?fieldSelector=status.phase=Running");
            running.unwrap().len() as u64 == count
        });
    }

    /// Starts to watch `collection`, and counts in each of its states the objects for which `is_so`
    /// is true.
    pub fn watch(&self, collection: &'static str, is_so: fn(&Value) -> bool) -> Extremes {
        let extremes = Extremes(Arc::new([0, usize::MAX].map(AtomicUsize::new)));
        let seen = extremes.0.clone();
        self.repeat(move |api| {
            api.follow(collection, |items| {
                let count = items.into_iter().filter(|item| is_so(item)).count();
                seen[0].fetch_max(count, Relaxed);
                seen[1].fetch_min(count, Relaxed);
            });
        });
        eventually("the watch begins", || extremes.fewest() != usize::MAX);
        extremes
    }

    /// Starts to watch how many Nodes are cordoned at the same time.
    pub fn watch_cordons(&self) -> Extremes {
        self.watch("/api/v1/nodes", |node| {
            node["spec"]["unschedulable"] == true
        })
    }

    /// Waits until `is_so` is true. `what` names the condition if the wait times out.
    #[track_caller]
    pub fn until(&self, what: &str, mut is_so: impl FnMut(&Api) -> bool) {
        eventually(what, || {
            thread::sleep(Duration::from_millis(50));
            is_so(&self.cluster.api)
        });
    }

    /// Waits until `node` has a progress phase and a reason such as `Pending/Paused`, and returns
    /// the message of that status.
    #[track_caller]
    pub fn until_phase(&self, node: &str, phase: &str) -> String {
        let mut status = Value::Null;
        self.until(&format!("{node} is {phase}"), |_| {
            status = self.cluster.status_of(node);
            Cluster::phase_in(&status) == phase
        });
        status["message"].as_str().unwrap().into()
    }

    /// Waits for a [`Cluster::condition`] that begins with `start`, and returns it.
    #[track_caller]
    pub fn until_condition(&self, start: &str) -> String {
        let mut verdict = String::new();
        self.until(start, |_| {
            verdict = self.cluster.condition();
            verdict.starts_with(start)
        });
        verdict
    }

    /// Waits until every member has completed the update to `image`. Then asserts that no cordon or
    /// lock is left.
    #[track_caller]
    pub fn completes(&self, image: &Image) {
        let labelled = format!(
            "/api/v1/nodes?labelSelector=monok8s.io/version={}",
            image.version
        );
        self.until("every node is done", |api| {
            api.list(&labelled).unwrap_or_default().len() == self.members.len()
        });
        for member in &self.members {
            self.until_phase(&member.name, "Completed");
            assert!(member.board.holds(&member.board.fw_printenv("slot"), image));
        }
        assert_eq!(self.cluster.cordons_and_locks(), "");
    }

    /// Returns the lines of the journal that contain `word`. The journal records, in order, what
    /// the members have done, such as their boots and their calls of kubeadm.
    pub fn journal(&self, word: &str) -> Vec<String> {
        let journal = fs::read_to_string(self.cluster.path("journal")).unwrap();
        let lines = journal.lines().filter(|line| line.contains(word));
        lines.map(String::from).collect()
    }

    /// Runs `work` again and again on a new thread, 100 ms apart, until the fleet is dropped.
    pub fn repeat(&self, work: impl Fn(&Api) + Send + 'static) {
        let (api, is_over) = (self.cluster.api.clone(), self.is_over.clone());
        thread::spawn(move || {
            while !is_over.load(Relaxed) {
                work(&api);
                thread::sleep(Duration::from_millis(100));
            }
        });
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
        if thread::panicking() {
            for member in &self.members {
                let status = self.cluster.status_of(&member.name);
                eprintln!("--- {}: {status}\n{}", member.name, member.log());
            }
            eprintln!("--- december: {}", self.cluster.summary());
            eprintln!("--- journal\n{:#?}", self.journal(""));
        }
    }
}
