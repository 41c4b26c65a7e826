//! Which communicators an entry of a tuning applies to.

use crate::config::{Settings, Transport};
use crate::schedule::Topology;
use crate::wire::Member;
use std::fmt;

/// What a tuning tells communicators apart by. All ranks of one find the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Ranks on each host, in the shortest form that `collrs explain --hosts` takes.
    pub hosts: String,
    /// False when ranks use TCP even within a host.
    pub shared_memory: bool,
    /// Whether any host runs more of the job's ranks than it has cores.
    pub crowded: bool,
}

impl Shape {
    pub(crate) fn new(topology: &Topology, settings: &Settings, crowded: bool) -> Self {
        let shared_memory = settings.transport != Transport::Tcp;
        Self { hosts: topology.to_string(), shared_memory, crowded }
    }

    pub(crate) fn of(members: &[Member], settings: &Settings) -> Self {
        let topology = Topology::new(members.iter().map(|member| member.group));
        Self::new(&topology, settings, members.iter().any(|member| member.crowded))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hosts.parse::<usize>() {
            Ok(1) => return f.write_str("1 rank"),
            Ok(ranks) => write!(f, "{ranks} ranks on one host")?,
            Err(_) => write!(f, "ranks on hosts {}", self.hosts)?,
        }
        let links = if self.shared_memory { "" } else { ", TCP only" };
        write!(f, "{links}{}", if self.crowded { ", sharing cores" } else { "" })
    }
}
