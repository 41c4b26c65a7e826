//! A communicator's options, in NCCL's layout.

use super::sized;
use super::thread::Thread;
use crate::{Config, Error, ExitPolicy, Result};
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::offset_of;

/// Marks a `collrsConfig_t` as initialised.
pub const COLLRS_API_MAGIC: c_uint = 0xcafe_beef;
/// The NCCL release whose `ncclConfig_t` has the layout of this header's `collrsConfig_t`.
pub const COLLRS_CONFIG_VERSION: c_uint = 23207;

/// An integer field that the caller left alone.
const UNSET: c_int = c_int::MIN;

/// Options for a new communicator. Start from `COLLRS_CONFIG_INITIALIZER`. The layout is that of
/// `ncclConfig_t`, whose older and newer versions are accepted too; the fields that tune NCCL's GPU
/// kernels and network plugins have no effect.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct collrsConfig_t {
    /// The size of the caller's struct. Nothing beyond it is read.
    pub size: usize,
    /// `COLLRS_API_MAGIC`.
    pub magic: c_uint,
    /// The version of the layout. Fields that are newer are not read.
    pub version: c_uint,
    /// 1 or unset: init and split return when they are done. 0: they return `collrsInProgress`.
    /// The variable `COLLRS_COMM_BLOCKING`, or `NCCL_COMM_BLOCKING`, overrides this.
    pub blocking: c_int,
    /// Ignored.
    pub cgaClusterSize: c_int,
    /// Ignored.
    pub minCTAs: c_int,
    /// Ignored.
    pub maxCTAs: c_int,
    /// Ignored.
    pub netName: *const c_char,
    /// Ignored.
    pub splitShare: c_int,
    /// Ignored.
    pub trafficClass: c_int,
    /// The communicator's name in messages, or NULL. It is copied.
    pub commName: *const c_char,
    /// Ignored.
    pub collnetEnable: c_int,
    /// Ignored.
    pub CTAPolicy: c_int,
    /// Ignored.
    pub shrinkShare: c_int,
    /// Ignored.
    pub nvlsCTAs: c_int,
    /// Ignored.
    pub nChannelsPerNetPeer: c_int,
    /// Ignored.
    pub nvlinkCentricSched: c_int,
    /// Ignored.
    pub graphUsageMode: c_int,
    /// Ignored.
    pub numRmaCtx: c_int,
    /// Ignored.
    pub maxP2pPeers: c_int,
    /// Ignored.
    pub graphStreamOrdering: c_int,
    /// Ignored.
    pub launchOrderImplicit: c_int,
    /// Ignored.
    pub numRmaSig: c_int,
    /// Ignored.
    pub rmaEagerInit: c_int,
    /// Ignored.
    pub hostCftMode: c_int,
    /// Ignored.
    pub nvlsHostMode: c_int,
}

/// Runs a call that came in by NCCL's name, where that makes a difference.
#[cfg(feature = "nccl")]
#[inline(always)]
pub(super) fn as_nccl<T>(call: impl FnOnce() -> T) -> T {
    let outer = Thread::current().in_nccl_call.replace(true);
    let result = call();
    Thread::current().in_nccl_call.set(outer);
    result
}

/// Adds by which name the current call came in.
pub(super) fn named(mut config: Config) -> Config {
    if Thread::current().in_nccl_call.get() {
        (config.nccl_names, config.exit_policy) = (true, ExitPolicy::FailsDependents);
    }
    config
}

/// What a [`collrsConfig_t`] asks for.
pub(super) struct Options {
    pub config: Config,
    pub blocking: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { config: Config::default(), blocking: true }
    }
}

impl Options {
    /// Reads the caller's struct, which may be shorter or longer than ours. Null gives `None`.
    ///
    /// # Safety
    /// `config` is null, or starts with its size and is readable that far.
    pub unsafe fn read(config: *const collrsConfig_t) -> Result<Option<Self>> {
        if config.is_null() {
            return Ok(None);
        }
        // SAFETY: promised by the caller; zero is a valid integer and a valid pointer.
        let fields = unsafe { sized::read(config, "config", "COLLRS_CONFIG_INITIALIZER") }?;
        let has = |since: c_uint, end: usize| fields.version >= since && fields.size >= end;

        let mut options = Self::default();
        if has(21400, offset_of!(collrsConfig_t, cgaClusterSize)) {
            options.blocking = match fields.blocking {
                UNSET | 1 => true,
                0 => false,
                other => {
                    return Err(Error::argument(format!("config.blocking is {other}, not 0 or 1")));
                }
            };
        }
        if has(22700, offset_of!(collrsConfig_t, collnetEnable)) && !fields.commName.is_null() {
            // SAFETY: the caller's struct has this field, which is a C string if it is not null.
            let name = unsafe { CStr::from_ptr(fields.commName) };
            options.config = options.config.name(name.to_string_lossy());
        }
        Ok(Some(options))
    }
}
