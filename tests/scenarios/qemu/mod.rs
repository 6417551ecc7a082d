//! Scenarios that run the aarch64 binary on an emulated board, with a real U-Boot and the init
//! script. They are ignored by default; `tests/run board` builds what they need and runs them.

mod appliance;
mod boot_script;
mod bootloader;
mod crash_states;
mod media;
mod mono_gateway;
mod recipes;
mod runbook;
mod serial;
mod updates;
