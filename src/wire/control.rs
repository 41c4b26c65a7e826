//! What the control plane says of processes and ranks.

use super::{Fingerprint, Name};
use crate::error::Fault;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};

/// How to reach a process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// Also names its Unix socket.
    pub name: Name,
    /// For processes in its network namespace, if they need TCP.
    pub loopback: Option<SocketAddr>,
    /// For the others: the port, and the candidate addresses, best first.
    pub port: u16,
    pub addresses: Vec<IpAddr>,
    /// What a transport that makes its own connections tells the job's other ranks.
    pub endpoint: Vec<u8>,
}

/// What every rank knows of each rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub address: Address,
    /// `COLLRS_HOSTID`, or the host's name.
    pub host: String,
    pub pid: u32,
    /// A hash of the name of its processor's architecture.
    pub architecture: [u8; 2],
    /// Equal for ranks that reach each other's Unix sockets.
    pub network: usize,
    /// Equal for ranks that count as one host: the same network and `COLLRS_HOSTID`.
    pub group: usize,
    /// Whether that host had all ranks of the init that this communicator descends from.
    pub is_only_host: bool,
    /// This host's share of the cores under its kernel.
    pub cores: usize,
    /// Whether more of the job's ranks run under its kernel than they have cores.
    pub crowded: bool,
    /// The speed of its best interface, in bytes a second.
    pub link_speed: Option<u64>,
    /// `None` if it takes only host buffers.
    pub gpu: Option<Gpu>,
}

/// Where a rank's device buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: [u8; 16],
    /// Tells apart the contexts of one process.
    pub context: u64,
}

/// How a rank went away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// It destroyed the communicator, or its process called `exit`.
    Left,
    Aborted,
    /// Its connections closed without a goodbye.
    Died,
    /// Nothing listens where it did, as these attempts show; it may have died or left.
    Missing(String),
    /// Its host does not answer, for this reason.
    Unreachable(String),
}

/// Where a rank stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The number of the last collective that it finished.
    pub completed: u64,
    /// Its last calls, oldest first.
    pub calls: Vec<Fingerprint>,
    pub has_failed: bool,
}

impl Departure {
    /// Whether the rank is known to have ended without a goodbye.
    pub fn is_death(&self) -> bool {
        matches!(self, Self::Died | Self::Unreachable(_))
    }

    pub fn fault(&self) -> Fault {
        match self {
            Self::Left => Fault::Left,
            Self::Aborted => Fault::Aborted,
            Self::Died | Self::Missing(_) | Self::Unreachable(_) => Fault::Died,
        }
    }
}

/// Completes a sentence that names the ranks.
impl std::fmt::Display for Departure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Left => f.write_str("left the communicator or exited"),
            Self::Aborted => f.write_str("aborted the communicator"),
            Self::Died => f.write_str("died"),
            Self::Missing(why) => write!(f, "died or exited ({why})"),
            Self::Unreachable(why) => write!(f, "cannot be reached ({why})"),
        }
    }
}
