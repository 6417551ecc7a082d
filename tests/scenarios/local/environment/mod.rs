//! Tests how slotup reads and writes the U-Boot environment.

pub mod beside_fw_printenv;
pub mod import;
pub mod text_files;
