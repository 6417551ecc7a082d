//! The aarch64 binary on an emulated board, started by the init script under
//! real U-Boot. `tests/run board` builds the parts and asks for these by name.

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
