//! Scenarios that need root, for loop devices and namespaces. `tests/run root` runs them.

pub mod block_devices;
pub mod clearing;
pub mod first_boot;
pub mod init_systems;
pub mod other_partitions;
pub mod proxies;
pub mod rescue_system;
pub mod silent_addresses;
