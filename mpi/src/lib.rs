//! `libcollrs_mpi.so`: preloaded into an MPI program, it runs the program's collectives on collrs,
//! and passes all else to the program's own MPI.
//!
//! All ranks of a call must decide alike whether to take it. So the decision depends only on what
//! MPI requires them to share: the communicator, its number of calls so far, and a reduction's type
//! and operator. An argument that MPI forbids also passes the call on, for the MPI to report.
//!
//! Every `unsafe` function here needs what MPI requires of the program: valid handles and buffers,
//! and one collective at a time on a communicator.

mod abi;
mod blocks;
mod call;
mod collrs;
mod communicators;
mod counts;
mod datatypes;
mod exports;
mod failures;
mod formation;
mod layer;
mod loader;
mod moves;
mod mpi;
mod narrow;
mod operators;
mod plain;
mod progress;
mod reductions;
mod requests;
mod room;
