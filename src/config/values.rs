//! How each kind of value is spelt.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Which transports may carry data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory within a host, TCP between hosts.
    Auto,
    /// Shared memory; a job on several hosts is an error.
    Shm,
    /// TCP, within a host too.
    Tcp,
    /// Shared memory within a host and libfabric between hosts. A job on one host uses libfabric there.
    Rdma,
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

/// A number of bytes, with an optional binary suffix: `4096`, `64K`, `4 MiB`, `1g`.
pub fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
    let shift = match text[digits..].trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    text[..digits].parse::<usize>().ok()?.checked_mul(1 << shift)
}

pub fn parse_transport(text: &str) -> Option<Transport> {
    match text {
        "auto" => Some(Transport::Auto),
        "shm" => Some(Transport::Shm),
        "tcp" => Some(Transport::Tcp),
        "rdma" => Some(Transport::Rdma),
        _ => None,
    }
}

pub fn parse_zero_copy(text: &str) -> Option<ZeroCopy> {
    match text {
        "auto" => Some(ZeroCopy::Auto),
        "always" => Some(ZeroCopy::Always),
        "mapped" => Some(ZeroCopy::Mapped),
        _ => parse_switch(text).map(|on| if on { ZeroCopy::Auto } else { ZeroCopy::Off }),
    }
}

pub fn parse_family(text: &str) -> Option<Family> {
    match text {
        "af_inet" => Some(Family::IPv4),
        "af_inet6" => Some(Family::IPv6),
        _ => None,
    }
}

pub fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

pub fn parse_seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.strip_suffix('s').unwrap_or(text).parse().ok()?).ok()
}

pub fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}
