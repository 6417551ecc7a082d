//! Scenarios that boot a disk from `slotup disk` through Debian's unmodified U-Boot.

mod buses;
mod debian;
mod decisions;
mod disk;
mod loading;
mod mono_gateway;
mod small;
mod system;
