//! The environment variables, and the settings read from them.

mod secret;
#[cfg(test)]
mod tests;
mod tuning_file;
mod values;
mod variables;

#[cfg(feature = "nccl")]
pub(crate) use secret::set_programs_secret;
pub use secret::{INVENTED_SECRET_PREFIX, SecretSource};
pub use tuning_file::TuningFile;
pub use values::{Family, Transport, ZeroCopy, parse_size};
pub use variables::*;

use crate::error::Result;
use log::LevelFilter;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use values::{
    parse_family, parse_ports, parse_seconds, parse_switch, parse_transport, parse_zero_copy,
};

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
    /// How long a silent host is waited for.
    pub host_timeout: Option<Duration>,
    pub warn_interval: Option<Duration>,
    pub socket_family: Option<Family>,
    pub socket_ifname: Option<String>,
    /// Whether that came from `NCCL_SOCKET_IFNAME`.
    pub is_nccls_ifname: bool,
    pub port_range: Option<RangeInclusive<u16>>,
    pub comm_id: Option<String>,
    pub hostid: Option<String>,
    /// The user's secret, after the name of what gave it.
    pub secret: Option<(&'static str, SecretSource)>,
    pub encrypt: bool,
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
        let programs_secret = secret::programs_secret();
        log_level(lookup)?;
        // The Python package acts on this one.
        GLOO.parse(lookup, parse_switch)?;
        // And libcollrs_mpi.so on this one.
        MPI.parse(lookup, |text| ["host", "all", "off"].contains(&text).then_some(()))?;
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
            host_timeout: seconds(HOST_TIMEOUT, 180)?,
            warn_interval: seconds(WARN_INTERVAL, 60)?,
            socket_family: SOCKET_FAMILY.tolerate(lookup, parse_family)?,
            is_nccls_ifname: SOCKET_IFNAME
                .find(lookup)
                .is_some_and(|it| it.0 != SOCKET_IFNAME.name),
            socket_ifname: SOCKET_IFNAME.text(lookup),
            port_range: PORT_RANGE.parse(lookup, parse_ports)?,
            comm_id: COMM_ID.text(lookup),
            hostid: HOSTID.text(lookup),
            // A program that has asked for encryption gets it.
            encrypt: ENCRYPT.parse(lookup, parse_switch)?.unwrap_or(true)
                || programs_secret.is_some(),
            secret: programs_secret.or_else(|| secret::variables_secret(lookup)),
            stats: STATS.text(lookup),
            trace: TRACE.text(lookup),
        })
    }

    /// Whether the program has set a key itself, and so has asked for encryption.
    pub fn has_programs_secret(&self) -> bool {
        self.secret.as_ref().is_some_and(|(source, _)| *source == secret::PROGRAMS_SOURCE)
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
            pair(ENCRYPT, u8::from(self.encrypt).to_string()),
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
