//! Fetching from servers that the scenario plays itself.

pub mod certificates;
pub mod faulty_servers;
pub mod logins;
pub mod trusted_paths;
pub mod wrong_bytes;
