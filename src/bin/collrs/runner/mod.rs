//! The benchmark runner, behind `bench`, `tune`, `sweep` and the comparisons with other libraries.
//!
//! `ranks` starts a job. A `communicator` makes calls through the C ABI of some `library`, on
//! `buffers` whose right contents `data` knows. `timing` has the one loop that times anything, and
//! `measure` checks and times a `case` with it.

pub mod buffers;
pub mod case;
pub mod communicator;
pub mod data;
pub mod device;
pub mod library;
pub mod measure;
pub mod options;
pub mod ranks;
pub mod timing;
