//! The environment variables, and the settings read from them.

#[cfg(test)]
mod tests;
mod tuning_file;
mod values;

pub use tuning_file::TuningFile;
pub use values::parse_size;

use crate::error::{Error, Result};
use log::LevelFilter;
use std::env;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use values::{
    parse_family, parse_ports, parse_seconds, parse_switch, parse_transport, parse_zero_copy,
};

/// An environment variable that collrs reads.
#[derive(Debug)]
pub struct Variable {
    /// Its name.
    pub name: &'static str,
    /// NCCL's name for the same setting, read when ours is not set.
    pub fallback: Option<&'static str>,
    /// What it must hold; completes "expected ...".
    pub expected: &'static str,
}

macro_rules! variables {
    ($($constant:ident, $fallback:expr, $expected:literal;)*) => {
        $(
            #[doc = concat!("`COLLRS_", stringify!($constant), "`: ", $expected, ".")]
            pub const $constant: Variable = Variable {
                name: concat!("COLLRS_", stringify!($constant)),
                fallback: $fallback,
                expected: $expected,
            };
        )*
        /// Every variable.
        pub const VARIABLES: &[Variable] = &[$($constant),*];
    };
}

variables! {
    TRANSPORT, None, "auto, shm or tcp";
    ALGO, None, "algorithm names, such as broadcast:ring,allreduce:two-shot";
    DETERMINISTIC, None, "0 or 1";
    CHUNK_SIZE, None, "a size from 64 to 1G, such as 128K";
    STAGING_SIZE, None, "a size from 64K to 1G, such as 4M";
    PIPELINE_DEPTH, None, "a whole number from 1 to 64";
    TUNING, None, "the path of a file that collrs tune wrote";
    CUDA_PINNED_LIMIT, None, "a size of 64K or more, such as 2G";
    CUDA_DIRECT, None, "0 or 1";
    CUDA_GRID, None, "a whole number from 1 to 65535";
    CUDA_CLUSTER, None, "a whole number from 1 to 8";
    ZERO_COPY, None, "auto, always, mapped or off";
    TIMEOUT, None, "seconds, or 0 for none";
    INIT_TIMEOUT, None, "seconds, or 0 for none";
    WARN_INTERVAL, None, "seconds, or 0 for no warnings";
    DEBUG, Some("NCCL_DEBUG"), "off, version, warn, info, debug or trace";
    DEBUG_FILE, Some("NCCL_DEBUG_FILE"), "a path, in which %h and %p stand for the host and PID";
    COMM_BLOCKING, Some("NCCL_COMM_BLOCKING"), "0 or 1";
    NCCL_VERSION, None, "a version code of NCCL, such as 23207";
    GLOO, None, "0 or 1";
    SOCKET_FAMILY, Some("NCCL_SOCKET_FAMILY"), "AF_INET or AF_INET6";
    SOCKET_IFNAME, Some("NCCL_SOCKET_IFNAME"), "interface prefixes, such as eth,ib or ^docker or =eth0";
    PORT_RANGE, None, "a range of ports, such as 50000-50100";
    COMM_ID, Some("NCCL_COMM_ID"), "ipv4:port, [ipv6]:port or host:port";
    HOSTID, Some("NCCL_HOSTID"), "any text";
    SECRET, None, "any text";
    STATS, None, "a path, in which %r, %h and %p stand for the rank, host and PID";
    TRACE, None, "a path, in which %r, %h and %p stand for the rank, host and PID";
    RANK, None, "this process's rank";
    WORLD_SIZE, None, "the number of ranks";
    JOB, None, "a name for a job on one host";
}

/// Looks a variable up.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The process's environment, as a [`Lookup`]. As in NCCL, an `NCCL_` variable that is not set may
/// come from `NCCL_CONF_FILE` (by default `~/.nccl.conf`), or else from `/etc/nccl.conf`.
pub fn environment(name: &str) -> Option<String> {
    let value = env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    if value.is_some() || !name.starts_with("NCCL_") {
        return value;
    }
    let chosen = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let own = chosen.or_else(|| Some(PathBuf::from(env::var_os("HOME")?).join(".nccl.conf")));
    own.into_iter().chain(["/etc/nccl.conf".into()]).find_map(|path| {
        let text = crate::os::file::read(path).ok()?;
        let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned());
        String::from_utf8_lossy(&text).lines().find_map(value)
    })
}

impl Variable {
    /// The name that is set and its trimmed value. An empty value counts as not set.
    pub fn find(&self, lookup: Lookup) -> Option<(&'static str, String)> {
        [Some(self.name), self.fallback].into_iter().flatten().find_map(|name| {
            let value = lookup(name)?.trim().to_owned();
            (!value.is_empty()).then_some((name, value))
        })
    }

    pub(crate) fn text(&self, lookup: Lookup) -> Option<String> {
        self.find(lookup).map(|(_, value)| value)
    }

    fn parse<T>(&self, lookup: Lookup, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some((name, value)) = self.find(lookup) else { return Ok(None) };
        let refuse = || Error::argument(format!("{name} is {value:?}; expected {}", self.expected));
        parse(&value.to_ascii_lowercase()).map(Some).ok_or_else(refuse)
    }

    /// Like `parse`, but a value under NCCL's name that has no meaning here counts as not set.
    fn tolerate<T>(&self, lookup: Lookup, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        match self.parse(lookup, parse) {
            Err(_) if self.find(lookup).is_some_and(|(name, _)| name != self.name) => Ok(None),
            other => other,
        }
    }
}

/// Which transports may carry data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory within a host, TCP between hosts.
    Auto,
    /// Shared memory; a job on several hosts is an error.
    Shm,
    /// TCP, within a host too.
    Tcp,
}

/// Which buffers peers on the host may read where they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroCopy {
    /// Those that they can map, and others through the kernel where that is measured to be faster.
    Auto,
    /// The same, without measuring.
    Always,
    /// Only those that they can map.
    Mapped,
    /// None.
    Off,
}

/// A kind of IP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `AF_INET`.
    IPv4,
    /// `AF_INET6`.
    IPv6,
}

/// The variables' values, read anew for each communicator. The launcher's are read apart.
#[derive(Clone)]
#[allow(missing_docs, reason = "each field is the variable of the same name")]
pub struct Settings {
    pub transport: Transport,
    pub algo: Option<String>,
    pub deterministic: bool,
    pub chunk_size: Option<usize>,
    pub staging_size: usize,
    pub pipeline_depth: usize,
    pub tuning: Option<Arc<TuningFile>>,
    pub cuda_pinned_limit: usize,
    pub cuda_direct: bool,
    /// `COLLRS_STAGING_SIZE` for device memory, where it has another default.
    pub cuda_staging_size: usize,
    pub cuda_grid: Option<usize>,
    pub cuda_cluster: usize,
    pub zero_copy: ZeroCopy,
    pub timeout: Option<Duration>,
    pub init_timeout: Option<Duration>,
    /// `COLLRS_INIT_TIMEOUT` under NCCL's names, where it has no default.
    pub nccl_init_timeout: Option<Duration>,
    pub warn_interval: Option<Duration>,
    pub socket_family: Option<Family>,
    pub socket_ifname: Option<String>,
    pub port_range: Option<RangeInclusive<u16>>,
    pub comm_id: Option<String>,
    pub hostid: Option<String>,
    pub secret: Option<String>,
    pub stats: Option<String>,
    pub trace: Option<String>,
}

impl Settings {
    /// Reads the process's environment.
    pub fn from_env() -> Result<Self> {
        Self::read(&environment)
    }

    /// Reads variables from `lookup`. The error names the one that cannot be read.
    pub fn read(lookup: Lookup) -> Result<Self> {
        let size = |variable: Variable, least: usize| {
            variable
                .parse(lookup, |text| parse_size(text).filter(|n| (least..=1 << 30).contains(n)))
        };
        let seconds = |variable: Variable, default: u64| -> Result<Option<Duration>> {
            let time = variable.parse(lookup, parse_seconds)?;
            Ok(Some(time.unwrap_or(Duration::from_secs(default))).filter(|time| !time.is_zero()))
        };
        let number = |variable: Variable, most: usize| {
            variable.parse(lookup, |text| text.parse().ok().filter(|n| (1..=most).contains(n)))
        };
        let staging_size = size(STAGING_SIZE, 64 << 10)?;
        log_level(lookup)?;
        // The Python package acts on this one.
        GLOO.parse(lookup, parse_switch)?;
        Ok(Self {
            transport: TRANSPORT.parse(lookup, parse_transport)?.unwrap_or(Transport::Auto),
            algo: ALGO.text(lookup),
            deterministic: DETERMINISTIC.parse(lookup, parse_switch)?.unwrap_or(true),
            chunk_size: size(CHUNK_SIZE, 64)?,
            staging_size: staging_size.unwrap_or(4 << 20),
            pipeline_depth: number(PIPELINE_DEPTH, 64)?.unwrap_or(2),
            tuning: TUNING.text(lookup).map(|path| Arc::new(TuningFile::read(&path, lookup))),
            cuda_pinned_limit: CUDA_PINNED_LIMIT
                .parse(lookup, |text| parse_size(text).filter(|size| *size >= 64 << 10))?
                .unwrap_or(16 << 30),
            cuda_direct: CUDA_DIRECT.parse(lookup, parse_switch)?.unwrap_or(false),
            cuda_staging_size: staging_size.unwrap_or(32 << 20),
            cuda_grid: number(CUDA_GRID, 65535)?,
            cuda_cluster: number(CUDA_CLUSTER, 8)?.unwrap_or(1),
            zero_copy: ZERO_COPY.parse(lookup, parse_zero_copy)?.unwrap_or(ZeroCopy::Auto),
            timeout: seconds(TIMEOUT, 0)?,
            init_timeout: seconds(INIT_TIMEOUT, 600)?,
            nccl_init_timeout: seconds(INIT_TIMEOUT, 0)?,
            warn_interval: seconds(WARN_INTERVAL, 60)?,
            socket_family: SOCKET_FAMILY.tolerate(lookup, parse_family)?,
            socket_ifname: SOCKET_IFNAME.text(lookup),
            port_range: PORT_RANGE.parse(lookup, parse_ports)?,
            comm_id: COMM_ID.text(lookup),
            hostid: HOSTID.text(lookup),
            secret: SECRET.text(lookup),
            stats: STATS.text(lookup),
            trace: TRACE.text(lookup),
        })
    }

    /// The settings that every rank must share, as `NAME=value`.
    pub fn shared(&self) -> Vec<String> {
        let pair = |variable: Variable, value: String| format!("{}={value}", variable.name);
        vec![
            pair(TRANSPORT, format!("{:?}", self.transport).to_lowercase()),
            pair(ALGO, self.algo.clone().unwrap_or_default()),
            pair(DETERMINISTIC, u8::from(self.deterministic).to_string()),
            pair(CHUNK_SIZE, self.chunk_size.map(|size| size.to_string()).unwrap_or_default()),
            pair(STAGING_SIZE, self.staging_size.to_string()),
            pair(PIPELINE_DEPTH, self.pipeline_depth.to_string()),
            pair(CUDA_DIRECT, u8::from(self.cuda_direct).to_string()),
            pair(TUNING, self.tuning.as_ref().map(|file| file.identity()).unwrap_or_default()),
        ]
    }
}

/// The level that `COLLRS_DEBUG` asks for. A value of NCCL's that has no meaning here is ignored.
pub(crate) fn log_level(lookup: Lookup) -> Result<LevelFilter> {
    let level = DEBUG.tolerate(lookup, |text| match text {
        "0" | "none" => Some(LevelFilter::Off),
        "version" | "abort" => Some(LevelFilter::Warn),
        "1" => Some(LevelFilter::Info),
        _ => text.parse().ok(),
    })?;
    Ok(level.unwrap_or(LevelFilter::Warn))
}

/// What `COLLRS_COMM_BLOCKING` puts in the place of a C config's `blocking`.
pub(crate) fn comm_blocking(lookup: Lookup) -> Result<Option<bool>> {
    COMM_BLOCKING.parse(lookup, parse_switch)
}

/// What `COLLRS_NCCL_VERSION` has `ncclGetVersion` report.
#[cfg(feature = "nccl")]
pub(crate) fn nccl_version(lookup: Lookup) -> Result<Option<i32>> {
    NCCL_VERSION.parse(lookup, |text| text.parse().ok().filter(|&code| code >= 2000))
}
