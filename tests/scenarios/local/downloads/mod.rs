//! Tests downloads, from web servers that each scenario starts on loopback.

pub mod certificates;
pub mod encodings;
pub mod faulty_servers;
pub mod logins;
pub mod trusted_paths;
pub mod wrong_bytes;
