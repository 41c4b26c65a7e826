//! The `collrs` command, as a user runs it.

#![cfg(feature = "cli")]

#[path = "../harness/folder.rs"]
mod folder;
#[path = "../harness/running.rs"]
mod running;

mod bench;
mod doctor;
mod explain;
mod report;
mod run;
mod stats;
mod sweep;
mod timer;
mod tune;
