//! Runs the real state machines of many processes on a virtual network and clock.
//!
//! A seed gives a job, a program of inits, splits, shrinks, grows and recoveries, and faults that
//! strike at any message. The same seed gives the same run. Only sockets, threads and the data plane
//! are models.

mod checks;
mod network;
mod process;
mod program;
mod random;
mod scenario;
mod tests;
mod world;
