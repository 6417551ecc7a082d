//! Scenarios that run the aarch64 binary on an emulated board, with a real U-Boot and the init
//! script. They are ignored by default; `tests/run board` builds what they need and runs them.

mod appliance;
mod bootloader;
mod crash_states;
mod media;
mod recipes;
mod released_gateway;
mod runbook;
pub mod serial;
mod stock;
mod stored_script;
mod updates;
