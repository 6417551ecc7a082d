//! What the scenarios share: a board made of files, images, a web server, a
//! real apiserver and loop devices.

mod board;
mod cluster;
mod image;
mod loops;
mod process;
mod server;

pub use board::{Board, ENV_SIZE, SLOT_SIZE};
pub use cluster::{Cluster, Proxy};
pub use image::{Image, upgrade};
pub use loops::{Loop, Mount};
pub use process::{Outcome, Running, eventually, tool};
pub use server::{Reply, Request, Server};
