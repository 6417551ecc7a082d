//! Tests how slotup reads the files that people write, such as OSUpgrades, catalogs and its
//! configuration.

pub mod limits;
pub mod saved_forms;
