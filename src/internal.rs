//! What the `collrs` command and the tests use beyond the API. Any of it may change in any release.

pub use crate::stats::{JobStatistics, Traffic};

pub mod config {
    pub use crate::config::*;
}

pub mod doctor {
    pub use crate::doctor::*;
}

pub mod explain {
    pub use crate::explain::*;
}

pub mod ffi {
    pub use crate::ffi::*;
}

pub mod process {
    pub use crate::os::process::{has_own_numbers, stat};
}

pub mod simulate {
    pub use crate::simulate::*;
}

pub mod status {
    pub use crate::status::*;
}

pub mod tuning {
    pub use crate::tuning::*;
}

pub mod units {
    pub use crate::units::*;
}
