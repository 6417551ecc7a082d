//! One board of a fleet. The rig plays its init system, and reports its Node's status as a kubelet
//! would.

use std::fs::File;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Api, Board, Cluster, Image, Running, pods};

/// A stand-in for kubeadm, which records each successful call in the journal. Its preflight fails
/// while the board has a file called `refused`, and its upgrade fails while the board has a file
/// called `broken`.
const KUBEADM: &str = r#"
cd "$(dirname "$0")/../.."
case $* in
    'config images list'*) printf '%s\n' example/etcd:3 "$(cat pause || echo example)/pause:3.10" ;;
    *--help*) [ ! -e real-kubeadm ] || exec ./real-kubeadm "$@" ;;
    *'phase preflight'*) ! cat refused 2>/dev/null || exit 1 ;;
    upgrade*) ! cat broken 2>/dev/null || exit 1 ;;
esac
[ "$2 $3" != 'apply -y' ] || [ ! -e on-apply ] || ./on-apply "$4"
echo "$(cat name) kubeadm $*" >>journal"#;

/// A board that has joined the cluster of a fleet.
pub struct Member {
    /// The name of the member's Node.
    pub name: String,
    pub board: Board,
    /// While this is set, the rig keeps `slotup run --watch` running, and reboots the board when
    /// slotup asks for that.
    pub is_on: AtomicBool,
    /// If this is set, each slotup is killed after a random time, drawn from this generator. That
    /// is mostly 16 ms to 4 s. One in five lives for 14 s, in which it can wait for its evicted
    /// pods.
    pub killer: Mutex<Option<fastrand::Rng>>,
    slotup: Mutex<Option<Running>>,
    log: Mutex<String>,
}

impl Member {
    /// Makes a new board and joins it to `cluster`. It becomes a control-plane node if `name`
    /// begins with `cp`.
    pub fn join(cluster: &Cluster, name: &str) -> Self {
        let board = Board::new();
        cluster.join(&board, name);
        board.write("name", name);
        std::os::unix::fs::symlink(cluster.path("journal"), board.path("journal")).unwrap();
        if name.starts_with("cp") {
            let role = "node-role.kubernetes.io/control-plane=";
            cluster.kubectl(&["label", "node", name, role]).ok();
            let admin = std::fs::read(cluster.path("admin.conf")).unwrap();
            board.write("etc/kubernetes/admin.conf", admin);
        }
        let member = Self {
            name: name.into(),
            board,
            is_on: false.into(),
            killer: None.into(),
            slotup: None.into(),
            log: Mutex::default(),
        };
        member.report(&cluster.api, "True").unwrap();
        member
    }

    /// Installs a stand-in for kubeadm, the shipped hook that restarts the kubelet, and an init
    /// script that records such a restart in the journal. The real `kubeadm upgrade` needs a
    /// container runtime, which only the scenarios in `nodes` have.
    pub fn install_kubeadm(&self) {
        self.board.program("usr/bin/kubeadm", KUBEADM);
        let restart = include_str!("../../../board/common/restart-kubelet");
        self.board.hook("post-confirm.d/50-kubelet", restart);
        let note = r#"cd "$SLOTUP_ROOT"; echo "$(cat name) kubelet $1" >>journal"#;
        self.board.program("etc/init.d/S80kubelet", note);
    }

    /// Sets the Node's status, as the kubelet of this boot would. `ready` is the status of the
    /// Ready condition, such as `True` or `Unknown`.
    pub fn report(&self, api: &Api, ready: &str) -> Option<Value> {
        let status = json!({"status": {
            "nodeInfo": {"bootID": self.board.boot_id(), "kubeletVersion": self.kubelet_version()},
            "conditions": [{"type": "Ready", "status": ready}],
        }});
        let path = format!("/api/v1/nodes/{}/status", self.name);
        api.send("PATCH", &path, &status)
    }

    /// Boots the board and reports its Node as Ready. Use this while the member is switched off.
    pub fn boot(&self, api: &Api) {
        self.board.boot();
        self.report(api, "True").unwrap();
    }

    /// Simulates a loss of power: slotup is killed, and the Node's Ready condition becomes
    /// `Unknown`, as the node controller would set it.
    pub fn lose_power(&self, api: &Api) {
        self.is_on.store(false, Relaxed);
        super::eventually("it is off", || self.slotup.lock().unwrap().is_none());
        self.report(api, "Unknown").unwrap();
    }

    /// Takes the member through a whole update: it runs slotup, boots the board, and runs slotup
    /// again. Use this while the member is switched off.
    #[track_caller]
    pub fn update_by_hand(&self, api: &Api) {
        self.board.slotup(&["run"]).exits(0, "rebooting");
        self.boot(api);
        self.board.slotup(&["run"]).ok();
    }

    /// Returns the output of every `slotup run --watch` that the rig has started on this member.
    pub fn log(&self) -> String {
        let running = self.slotup.lock().unwrap().as_ref().map(Running::printed);
        self.log.lock().unwrap().clone() + &running.unwrap_or_default()
    }

    /// Returns the process ID of the member's running slotup.
    pub fn pid(&self) -> u32 {
        self.slotup.lock().unwrap().as_ref().unwrap().child.id()
    }

    /// Plays the init system until `is_over` is set. While the member is on, this keeps `slotup run
    /// --watch` running, and reboots the board when slotup asks for that.
    pub(super) fn live(&self, api: &Api, is_over: &AtomicBool) {
        let (mut reboots, mut is_reported, mut kill_at) = (0, true, None);
        while !is_over.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(20));
            if !self.is_on.load(Relaxed) || kill_at.is_some_and(|kill_at| Instant::now() > kill_at)
            {
                self.kill();
            }
            if !self.is_on.load(Relaxed) {
                reboots = self.board.reboots();
                continue;
            }
            if self.board.reboots() > reboots {
                self.kill();
                self.power_cycle(api);
                (reboots, is_reported) = (self.board.reboots(), false);
            }
            is_reported = is_reported || self.report(api, "True").is_some();
            self.slotup.lock().unwrap().get_or_insert_with(|| {
                let lifetime = |killer: &mut fastrand::Rng| match killer.u8(..5) {
                    0 => 14_000.0,
                    _ => 2_f64.powf(4.0 + 8.0 * killer.f64()),
                };
                let lifetime = self.killer.lock().unwrap().as_mut().map(lifetime);
                kill_at = lifetime
                    .map(|lifetime| Instant::now() + Duration::from_millis(lifetime as u64));
                self.board.spawn(&["run", "--watch"])
            });
        }
        self.kill();
    }

    /// Kills the member's slotup. If the member is on, its init system then starts another.
    pub fn kill(&self) {
        if let Some(slotup) = self.slotup.lock().unwrap().take() {
            *self.log.lock().unwrap() += &(slotup.printed() + "-- killed\n");
        }
    }

    fn power_cycle(&self, api: &Api) {
        let query = format!("/api/v1/pods?fieldSelector=spec.nodeName={}", self.name);
        if api.list(&query).iter().flatten().any(pods::is_serving) {
            self.note("goes down under a pod");
        }
        self.report(api, "Unknown");
        let mut slot = self.board.boot();
        self.note(&format!("boots {}", self.version()));
        while Image::is_dead(&self.board.read(&format!("slot-{slot}"))) {
            slot = self.board.boot();
        }
    }

    /// Appends a line about this member to the fleet's journal.
    fn note(&self, what: &str) {
        let journal = File::options()
            .append(true)
            .open(self.board.path("journal"));
        let line = format!("{} {what}\n", self.name);
        journal.unwrap().write_all(line.as_bytes()).unwrap();
    }

    /// Returns the version of the running image, unless the board has a file called
    /// `kubelet-version` that gives another.
    fn kubelet_version(&self) -> String {
        let own = Some(self.board.text("kubelet-version")).filter(|text| !text.is_empty());
        own.unwrap_or_else(|| self.version())
    }

    fn version(&self) -> String {
        String::from_utf8_lossy(&self.board.read("etc/os-release")).replace("IMAGE_VERSION=", "")
    }
}
