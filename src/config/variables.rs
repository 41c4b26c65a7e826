//! The table of environment variables, and how one is looked up.

use crate::error::{Error, Result};
use std::env;
use std::path::PathBuf;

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
    TRANSPORT, None, "auto, shm, tcp or rdma";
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
    HOST_TIMEOUT, None, "seconds, or 0 for none";
    WARN_INTERVAL, None, "seconds, or 0 for no warnings";
    DEBUG, Some("NCCL_DEBUG"), "off, version, warn, info, debug or trace";
    DEBUG_FILE, Some("NCCL_DEBUG_FILE"), "a path, in which %h and %p stand for the host and PID";
    COMM_BLOCKING, Some("NCCL_COMM_BLOCKING"), "0 or 1";
    NCCL_VERSION, None, "a version code of NCCL, such as 23207";
    GLOO, None, "0 or 1";
    MPI, None, "host, all or off";
    SOCKET_FAMILY, Some("NCCL_SOCKET_FAMILY"), "AF_INET or AF_INET6";
    SOCKET_IFNAME, Some("NCCL_SOCKET_IFNAME"), "interface prefixes, such as eth,ib or ^docker or =eth0";
    PORT_RANGE, None, "a range of ports, such as 50000-50100";
    COMM_ID, Some("NCCL_COMM_ID"), "ipv4:port, [ipv6]:port or host:port";
    HOSTID, Some("NCCL_HOSTID"), "any text";
    SECRET, None, "any text";
    SECRET_FILE, None, "the path of a file that holds the secret";
    ENCRYPT, None, "0 or 1";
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

    pub(super) fn parse<T>(
        &self,
        lookup: Lookup,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some((name, value)) = self.find(lookup) else { return Ok(None) };
        let refuse = || Error::argument(format!("{name} is {value:?}; expected {}", self.expected));
        parse(&value.to_ascii_lowercase()).map(Some).ok_or_else(refuse)
    }

    /// Like `parse`, but a value under NCCL's name that has no meaning here counts as not set.
    pub(super) fn tolerate<T>(
        &self,
        lookup: Lookup,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        match self.parse(lookup, parse) {
            Err(_) if self.find(lookup).is_some_and(|(name, _)| name != self.name) => Ok(None),
            other => other,
        }
    }
}
