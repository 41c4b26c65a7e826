//! What control threads say to each other: a 4-byte length, then a [`Message`].

use super::{Fingerprint, Name};
use crate::error::{Error, Fault, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};

/// Holds the table of a job of the largest size.
const LONGEST_MESSAGE: usize = 64 << 20;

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
}

/// What every rank knows of each rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub address: Address,
    /// `COLLRS_HOSTID`, or the host's name.
    pub host: String,
    pub pid: u32,
    /// Equal for ranks that reach each other's Unix sockets.
    pub network: usize,
    /// Equal for ranks that count as one host: the same network and `COLLRS_HOSTID`.
    pub group: usize,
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

/// One shrink or recovery of a communicator. All its ranks give the same.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Intent {
    /// They ascend. A recovery has none.
    pub excluded: Vec<usize>,
    /// Tells apart the tries with this list, and the rounds of a recovery.
    pub attempt: u64,
    pub round: u64,
}

/// Says that its sender waits in `intent`, and that others wait `behind` it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub intent: Intent,
    pub behind: Vec<Intent>,
}

/// Intents that cannot succeed, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conflict {
    pub intents: Vec<Intent>,
    pub error: Error,
}

/// The ranks that took part in an agreement, each with its vote.
pub type Votes = Vec<(usize, u64)>;

/// What one rank says to another in an agreement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stance {
    /// To the coordinator, which answers once it has a decision.
    Vote(u64),
    /// Wants an answer at once, and passes on the communicator's failure.
    Ask(Option<(u64, Error)>),
    /// From a coordinator, with the ranks that it waits for.
    Undecided(Vec<usize>),
    Decided(Result<Votes>),
    Gone(Departure),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// A dialer's first message. Until it comes, the end of the connection means nothing.
    Ready,
    /// To the bootstrap server: one rank's part of a round, or why it has none.
    Contribute {
        bootstrap: u64,
        round: u8,
        last: bool,
        rank: usize,
        size: usize,
        part: Result<Vec<u8>>,
    },
    /// To the bootstrap server: a rank gives up.
    Withdraw {
        bootstrap: u64,
        error: Error,
    },
    /// To the bootstrap server: who has not come?
    AskAbsent {
        bootstrap: u64,
    },
    Absent {
        bootstrap: u64,
        ranks: Vec<usize>,
    },
    /// From the bootstrap server: it is this rank's process, should it die before the first round
    /// ends.
    Hosting {
        bootstrap: u64,
        rank: usize,
    },
    /// From the bootstrap server: every rank's part of a round, or why the bootstrap failed.
    Outcome {
        bootstrap: u64,
        parts: Result<Vec<Vec<u8>>>,
    },
    /// From a host's lowest rank, with the descriptor of the shared memory.
    Memory {
        bootstrap: u64,
    },
    /// From one rank of a communicator to another, with the descriptor of a slab of its heap.
    Slab {
        context: u64,
        from: usize,
        to: usize,
        slab: usize,
        inode: u64,
    },
    /// Asks for a [`Message::Status`] of `rank`.
    Probe {
        context: u64,
        rank: usize,
    },
    Status {
        context: u64,
        rank: usize,
        report: Option<Report>,
        departure: Option<Departure>,
    },
    /// Passed on by all: collectives from number `from_call` cannot finish.
    Failed {
        context: u64,
        from_call: u64,
        error: Error,
    },
    /// Passed on by all: a process went away without a goodbye.
    Vanished {
        process: Name,
        how: Departure,
    },
    /// When this connection closes, its sender has left the job and has not died.
    Goodbye,
    /// Its sender will send no more on this connection, and stays in the job.
    Retire,
    /// Between two ranks of a communicator, in its agreement on `topic`.
    Agree {
        context: u64,
        topic: u64,
        from: usize,
        to: usize,
        stance: Stance,
    },
    /// Passed on by all: a rank has revoked the communicator.
    Revoked {
        context: u64,
    },
    /// To a rank that a shrink or a recovery waits for.
    Claim {
        context: u64,
        from: usize,
        to: usize,
        claim: Claim,
    },
    Conflict {
        context: u64,
        to: usize,
        conflict: Conflict,
    },
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be encoded")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|error| Error::remote(format!("a peer sent a malformed control message: {error}")))
}

impl Message {
    pub fn frame(&self) -> Vec<u8> {
        let body = encode(self);
        [&(body.len() as u32).to_le_bytes(), &body[..]].concat()
    }

    /// The first message in `bytes` and the bytes that it took, or `None` until it is whole.
    pub fn unframe(bytes: &[u8]) -> Result<Option<(Self, usize)>> {
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > LONGEST_MESSAGE {
            return Err(Error::remote(format!(
                "a peer declared a control message of {length} bytes"
            )));
        }
        rest.get(..length).map(|body| Ok((decode(body)?, 4 + length))).transpose()
    }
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
