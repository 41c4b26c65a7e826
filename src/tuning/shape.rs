//! Which communicators an entry of a tuning applies to.

use crate::config::{Settings, Transport};
use crate::cost::Paths;
use crate::schedule::Topology;
use crate::transport::{capabilities, capabilities_for};
use crate::wire::Member;
use std::fmt;

/// What a tuning tells communicators apart by. All ranks of one find the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Ranks on each host, in the shortest form that `collrs explain --hosts` takes.
    pub hosts: String,
    /// False when ranks use the network even within a host.
    pub shared_memory: bool,
    /// The name of the network's transport, if ranks use one that is not the default.
    pub network: Option<String>,
    /// Whether any host runs more of the job's ranks than it has cores.
    pub crowded: bool,
}

impl Shape {
    pub(crate) fn new(topology: &Topology, paths: Paths, crowded: bool) -> Self {
        let (shared_memory, name) = (paths.within_host.polls_memory, paths.between_hosts.name);
        let is_used = !shared_memory || topology.hosts().len() > 1;
        let is_default = name == capabilities(Transport::Auto).between_hosts.name;
        let network = (is_used && !is_default).then(|| name.into());
        Self { hosts: topology.to_string(), shared_memory, network, crowded }
    }

    pub(crate) fn of(members: &[Member], settings: &Settings) -> Self {
        let topology = Topology::new(members.iter().map(|member| member.group));
        let paths = capabilities_for(settings.transport, members[0].is_only_host);
        Self::new(&topology, paths, members.iter().any(|member| member.crowded))
    }

    /// That of a job whose `ranks` are all on one host.
    pub fn on_one_host(ranks: usize, settings: &Settings, crowded: bool) -> Self {
        let paths = capabilities_for(settings.transport, true);
        Self::new(&Topology::single_host(ranks), paths, crowded)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hosts.parse::<usize>() {
            Ok(1) => return f.write_str("1 rank"),
            Ok(ranks) => write!(f, "{ranks} ranks on one host")?,
            Err(_) => write!(f, "ranks on hosts {}", self.hosts)?,
        }
        let usual = capabilities(Transport::Auto).between_hosts.name;
        let network = self.network.as_deref().unwrap_or(usual).to_uppercase();
        match (self.shared_memory, &self.network) {
            (false, _) => write!(f, ", {network} only")?,
            (true, Some(_)) => write!(f, ", over {network}")?,
            (true, None) => {}
        }
        f.write_str(if self.crowded { ", sharing cores" } else { "" })
    }
}
