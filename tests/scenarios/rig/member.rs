//! One board of a fleet, with its init system and its kubelet played.

use std::fs::File;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Api, Board, Cluster, Image, Running, pods};

/// Records its arguments. Its preflight fails while there is a file `refused`, and
/// its upgrade while there is one called `broken`.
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

pub struct Member {
    pub name: String,
    pub board: Board,
    pub is_on: AtomicBool,
    /// If set, picks the moments at which slotup is killed.
    pub killer: Mutex<Option<fastrand::Rng>>,
    slotup: Mutex<Option<Running>>,
    log: Mutex<String>,
}

impl Member {
    /// It is a control plane if its name begins with `cp`.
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

    /// A whole `kubeadm upgrade` needs a container runtime, as `nodes` has; this stands in.
    pub fn install_kubeadm(&self) {
        self.board.program("usr/bin/kubeadm", KUBEADM);
        let restart = include_str!("../../../board/common/restart-kubelet");
        self.board.hook("post-confirm.d/50-kubelet", restart);
        let note = r#"cd "$SLOTUP_ROOT"; echo "$(cat name) kubelet $1" >>journal"#;
        self.board.program("etc/init.d/S80kubelet", note);
    }

    /// Sets the Node's status, as the kubelet of this boot would.
    pub fn report(&self, api: &Api, ready: &str) -> Option<Value> {
        let status = json!({"status": {
            "nodeInfo": {"bootID": self.board.boot_id(), "kubeletVersion": self.kubelet_version()},
            "conditions": [{"type": "Ready", "status": ready}],
        }});
        let path = format!("/api/v1/nodes/{}/status", self.name);
        api.send("PATCH", &path, &status)
    }

    /// Boots by hand, while the member is not on.
    pub fn boot(&self, api: &Api) {
        self.board.boot();
        self.report(api, "True").unwrap();
    }

    /// It loses its power, and the node controller notices.
    pub fn dies(&self, api: &Api) {
        self.is_on.store(false, Relaxed);
        super::eventually("it is off", || self.slotup.lock().unwrap().is_none());
        self.report(api, "Unknown").unwrap();
    }

    /// Takes it through a whole update by hand.
    #[track_caller]
    pub fn updates(&self, api: &Api) {
        self.board.slotup(&["run"]).exits(0, "rebooting");
        self.boot(api);
        self.board.slotup(&["run"]).ok();
    }

    /// Of every slotup that has run here.
    pub fn log(&self) -> String {
        let running = self.slotup.lock().unwrap().as_ref().map(Running::printed);
        self.log.lock().unwrap().clone() + &running.unwrap_or_default()
    }

    /// Of its slotup.
    pub fn pid(&self) -> u32 {
        self.slotup.lock().unwrap().as_ref().unwrap().child.id()
    }

    /// Keeps `run --watch` going while the member is on, and reboots on request.
    pub(super) fn live(&self, api: &Api, is_over: &AtomicBool) {
        let (mut reboots, mut is_reported, mut doom) = (0, true, None);
        while !is_over.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(20));
            if !self.is_on.load(Relaxed) || doom.is_some_and(|doom| Instant::now() > doom) {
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
                let life = |killer: &mut fastrand::Rng| 2_f64.powf(4.0 + 8.0 * killer.f64());
                let life = self.killer.lock().unwrap().as_mut().map(life);
                doom = life.map(|life| Instant::now() + Duration::from_millis(life as u64));
                self.board.spawn(&["run", "--watch"])
            });
        }
        self.kill();
    }

    /// While the member is on, its init system starts another.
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

    fn note(&self, what: &str) {
        let journal = File::options()
            .append(true)
            .open(self.board.path("journal"));
        let line = format!("{} {what}\n", self.name);
        journal.unwrap().write_all(line.as_bytes()).unwrap();
    }

    /// The image's, unless the board has a file of that name.
    fn kubelet_version(&self) -> String {
        let own = Some(self.board.text("kubelet-version")).filter(|text| !text.is_empty());
        own.unwrap_or_else(|| self.version())
    }

    fn version(&self) -> String {
        String::from_utf8_lossy(&self.board.read("etc/os-release")).replace("IMAGE_VERSION=", "")
    }
}
