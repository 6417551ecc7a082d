//! Scenarios that need no apiserver, no registry and no root. `tests/run quick` runs them.

pub mod console;
pub mod crash;
pub mod disk;
mod documents;
pub mod downloads;
pub mod environment;
pub mod images;
pub mod layers;
mod manual;
pub mod publishing;
pub mod stored_by_releases;
pub mod update;
