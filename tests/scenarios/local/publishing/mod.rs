//! Tests a folder of releases: publishing to it, looking after it, and installing from it.

mod check;
mod inspect;
mod install;
mod interruptions;
mod keys;
mod publish;
mod upkeep;
