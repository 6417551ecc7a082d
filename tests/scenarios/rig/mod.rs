//! The helpers that the scenarios share: a board made of files, images, a web server, a registry,
//! proxies, loop devices, a real apiserver, and a fleet of boards that have joined it.

mod api;
mod board;
#[path = "../../../board/sim/bootloader/boot_scr.rs"]
pub mod boot_scr;
#[path = "../../../board/sim/bootloader/imitation.rs"]
pub mod bootloader;
mod cluster;
mod control_plane;
mod fleet;
mod image;
pub mod kubelet;
mod load_balancer;
mod loops;
mod member;
mod nginx;
pub mod pods;
mod process;
pub mod registry;
mod releases;
mod server;
pub mod site;
pub mod state_partition;
pub mod stored;
pub mod sweep;

pub use api::Api;
pub use board::{
    ALTBOOTCMD, Board, ENV_SIZE, RUN_WITHOUT_WAITING, SLOT_SIZE, binary, released_binary,
};
pub use cluster::{Cluster, LOCKS, PROGRESS, Proxy, UPGRADES};
pub use fleet::Fleet;
pub use image::{Image, upgrade};
pub use load_balancer::LoadBalancer;
pub use loops::{Loop, Mount};
pub use member::Member;
pub use nginx::Nginx;
pub use process::{Outcome, Running, busybox_path, eventually, full_pipe, tool, trixie, usage};
pub use releases::Releases;
pub use server::{Reply, Request, Server};
