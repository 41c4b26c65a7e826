//! Requests that collrs cannot honour, though they need no GPU.

use crate::Error;
use crate::ffi::{collrsResult_t, group};
use std::ffi::c_void;

// It stands in for `ncclGroupEnd`, so it closes the group that it cancels.
twins!(ncclGroupSimulateEnd(_: *mut c_void) -> collrsResult_t {
    let code = group::guard("ncclGroupSimulateEnd", || {
        Err(Error::usage("not supported by collrs: a group's time is not estimated"))
    });
    if group::is_open() {
        group::collrsGroupEnd();
    }
    code
});
