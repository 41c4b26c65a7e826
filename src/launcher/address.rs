//! Bootstrap addresses, and the ways in which users and launchers spell them.

use crate::error::{Error, Result};
use ring::digest::{SHA256, digest};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Range, RangeInclusive};

/// Where a job's ranks find rank 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BootstrapAddress {
    /// All ranks are on this host, and meet at a Unix socket named after the job.
    Local,
    /// Rank 0 listens on the first free one of `ports`, and the others try each.
    Tcp {
        /// Rank 0's host: a name, or an IP address without brackets.
        host: String,
        ports: Vec<u16>,
    },
}

/// Below Linux's ephemeral ports, and below those that PyTorch's stores take by default.
const DERIVED_PORTS: Range<u16> = 20_000..27_000;
const PORTS_PER_JOB: u16 = 4;
/// How many ports of the user's range rank 0 may try. The ranks' other listeners share the range.
const PORTS_OF_RANGE: usize = 16;

impl BootstrapAddress {
    /// Whether other hosts may reach it. A name may map to loopback here and to the host's real
    /// address elsewhere.
    pub fn may_span_hosts(&self) -> bool {
        let Self::Tcp { host, .. } = self else { return false };
        host != "localhost" && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Ports on `host`: the highest of those that a firewall `allows`, or else some that follow
    /// from the job's name, so that jobs seldom want the same ones.
    pub(super) fn at(host: String, job: &str, allows: Option<RangeInclusive<u16>>) -> Self {
        if let Some(range) = allows {
            return Self::Tcp { host, ports: range.rev().take(PORTS_OF_RANGE).collect() };
        }
        let digest = digest(&SHA256, job.as_bytes());
        let digest = digest.as_ref();
        let blocks = (DERIVED_PORTS.end - DERIVED_PORTS.start) / PORTS_PER_JOB;
        let block = u16::from_le_bytes([digest[0], digest[1]]) % blocks;
        let first = DERIVED_PORTS.start + block * PORTS_PER_JOB;
        Self::Tcp { host, ports: (first..first + PORTS_PER_JOB).collect() }
    }
}

/// Reads `ipv4:port`, `[ipv6]:port` or `host:port`. The caller adds the variable's name to an error.
pub fn parse_comm_id(text: &str) -> Result<BootstrapAddress> {
    let text = text.trim();
    let parts =
        text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
    let Some((host, port)) = parts else {
        return Err(Error::argument(format!(
            "{text:?} is not ipv4:port, [ipv6]:port or host:port"
        )));
    };
    Ok(BootstrapAddress::Tcp { host: parse_host(host)?, ports: vec![parse_port(port)?] })
}

pub(super) fn parse_port(text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| Error::argument(format!("{text:?} is not a port from 1 to 65535")))
}

/// Checks a host name or an IP address, and takes the brackets off an IPv6 one.
pub(super) fn parse_host(text: &str) -> Result<String> {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let host = bracketed.unwrap_or(text);
    let is_name = |name: &str| {
        (1..=253).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let valid = if bracketed.is_some() || host.contains(':') {
        let (address, zone) = host.split_once('%').map_or((host, None), |(a, z)| (a, Some(z)));
        address.parse::<Ipv6Addr>().is_ok() && zone.is_none_or(is_name)
    } else if host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        host.parse::<Ipv4Addr>().is_ok()
    } else {
        is_name(host)
    };
    if !valid {
        return Err(Error::argument(format!("{text:?} is not a host name or an IP address")));
    }
    Ok(host.to_owned())
}
