//! Runs the real state machines of many processes on a virtual network and clock.
//!
//! A seed gives a job, a program of inits, splits, shrinks, grows and recoveries, and faults that
//! strike at any message. The same seed gives the same run. Only sockets, threads and the data plane
//! are models.
//!
//! In every run, each call must end, survivors must agree, no healthy rank may be left out, and
//! nothing may leak. Another test plants bugs, and the simulator must catch each.

mod checks;
mod network;
mod process;
mod program;
mod random;
mod scenario;
mod stalls;
mod status_tests;
mod tests;
mod world;
