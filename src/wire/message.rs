//! What control threads say to each other: a 4-byte length, then a [`Message`].

use super::Name;
use super::control::{Address, Departure, Report};
use super::parts::{Parts, decode, encode};
use super::status::{Query, QueryId};
use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::sync::Arc;

/// Holds the table of a job of the largest size.
const LONGEST_MESSAGE: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A dialer's first message. Until it comes, the connection is not used and its end means nothing.
    Ready,
    /// When this connection closes, its sender has left all its jobs, and has not died.
    Goodbye,
    /// Asks to close this connection, or agrees to. Its sender stays.
    Retire,
    /// Between two clients of a job's bootstrap, by their tokens. The server's token is zero.
    Bootstrap { job: Name, from: u64, to: u64, step: Step },
    /// Between two processes of an overlay.
    Gossip { overlay: u64, gossip: Gossip },
    /// Between two ranks of a communicator.
    Rank { overlay: u64, context: u64, from: u32, to: u32, word: Word },
    /// For a transport, with a descriptor.
    File {
        label: Label,
        #[serde(skip)]
        file: Attachment,
    },
    /// Between two neighbours, for `collrs status` or the periodic warning.
    Query(QueryId, Query),
}

/// What a descriptor is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Label {
    /// The memory of the ranks on a host whose first is `first`.
    Memory { context: u64, first: u32 },
    /// A slab of the heap of rank `from`.
    Slab { context: u64, from: u32, to: u32, slab: usize, inode: u64 },
}

/// What the driver sends beside a message's bytes.
#[derive(Clone, Debug, Default)]
pub struct Attachment(pub Option<Arc<dyn Any + Send + Sync>>);

impl PartialEq for Attachment {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A rank in a bootstrap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub rank: u32,
    /// Tells it from the other clients of its process, past and present.
    pub token: u64,
    pub address: Address,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// To the server: a rank's part of the first round, or why it has none. The ticket shows that it
    /// holds the job's key, since a connection may have been made for another job.
    Join {
        ticket: Name,
        client: Client,
        is_near: bool,
        size: u32,
        part: Result<Parts>,
    },
    /// From the server: the client's parent in the tree, unless that is the server.
    Placed(Option<Client>),
    /// From the server: its process is this rank's.
    Host(u32),
    /// To a parent, with the ticket.
    Attach(Client, Name),
    /// To a parent: the parts of a subtree.
    Up {
        round: u8,
        is_last: bool,
        parts: Parts,
    },
    /// To the children: every rank's part. The first round's also has each client, after its parent.
    Down {
        round: u8,
        parts: Parts,
        tree: Parts,
    },
    /// The bootstrap has failed.
    Abort(Error),
    AskAbsent,
    Absent(Vec<u32>),
    /// There is no such client.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Gossip {
    /// Follows all that its sender knew when the connection opened.
    Synced,
    /// Its sender has no communicator in the overlay any more. The flag is [`End::is_certain`].
    Left(bool),
    /// A process, by its place in the overlay, went away without a goodbye.
    Died {
        process: u32,
        is_certain: bool,
    },
    Cut(Path, Cut),
    /// Some ranks of this communicator may go on without others that live.
    Divided(u64),
    /// For the ranks of one communicator.
    Notice(u64, Notice),
}

/// The way from one host to another, as all communicators see it or as the one with `context` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Path {
    pub context: Option<u64>,
    pub from: usize,
    pub to: usize,
}

/// What is known of a path that was given up. The greater value is the later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    /// Counts the times that it was given up.
    pub number: u32,
    pub state: CutState,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CutState {
    Reported,
    /// The far host has heard of it by another way, so it lives.
    Confirmed,
    Restored,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// Collectives from this number on cannot finish.
    Failed(u64, Error),
    Revoked,
    /// A rank will not vote for the communicator of this attempt.
    Withdrawn(u64, Error),
    /// A rank has been waiting in this shrink or recovery, which leaves out these ranks.
    Intent(Intent, Vec<u32>),
    /// `waiting` needs `rank`, which is in `on`.
    Waits {
        waiting: Intent,
        rank: u32,
        on: Intent,
    },
    /// These cannot succeed.
    Conflict(Vec<Intent>, Error),
}

/// One shrink or recovery of a communicator. All its ranks give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Intent {
    /// A hash of the ranks to leave out, and zero for a recovery.
    pub list: u64,
    /// Tells apart the tries with this list, and the rounds of a recovery.
    pub attempt: u64,
    pub round: u64,
}

/// How a rank ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub how: Departure,
    /// Whether it was seen to end without having joined a successor that lacks living ranks.
    pub is_certain: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Word {
    /// Asks where this rank stands. It is the receiver, or shares memory with it.
    Probe(u32),
    Status(u32, Option<Report>),
    /// Its sender has left the communicator.
    Gone(End),
    /// Its sender has shrunk the failed communicator without these ranks.
    GoneOn(Vec<u32>),
    Agree(Topic, Stance),
}

/// One agreement among the ranks of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Topic {
    pub attempt: u64,
    pub step: u8,
}

/// One coordinator's try at a decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ballot {
    pub number: u32,
    pub coordinator: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub outcome: Result<Parts>,
    /// Whether it does without a rank that may live.
    pub divides: bool,
}

/// What a subtree answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub votes: Parts,
    /// The proposal of the highest ballot that any of its ranks has accepted.
    pub accepted: Option<(Ballot, Proposal)>,
    /// Whether any of them may have missed a successor.
    pub has_doubt: bool,
}

/// What one rank says to another in an agreement. `ranks` are the receiver's subtree, without
/// itself. `ends` hold an [`End`] each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stance {
    /// Asks for votes, or with a proposal for its acceptance.
    Request {
        ballot: Ballot,
        proposal: Option<Proposal>,
        ranks: Vec<u32>,
        absent: Vec<u32>,
    },
    /// To the request that had this ballot, phase and number of ranks.
    Reply {
        request: (Ballot, bool, u32),
        tally: Tally,
        ends: Parts,
    },
    /// The subtree is waiting for these ranks.
    Pending {
        absent: Vec<u32>,
        ends: Parts,
    },
    /// A higher ballot has been promised.
    Refused(Ballot),
    Decided {
        proposal: Proposal,
        ranks: Vec<u32>,
    },
    /// The ranks that can be reached are too few to decide.
    Stalled {
        error: Error,
        ranks: Vec<u32>,
    },
    /// From a rank that waits, to the one before it.
    Ask,
    Undecided {
        absent: Vec<u32>,
        ends: Parts,
    },
}

/// A 4-byte length, and then the value.
pub fn frame(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = encode(&([0_u8; 4], value));
    let length = (bytes.len() - 4) as u32;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// The first value in `bytes` and the bytes that it took, or `None` until it is whole.
pub fn unframe<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<Option<(T, usize)>> {
    let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(*length) as usize;
    if length > LONGEST_MESSAGE {
        return Err(Error::remote(format!("a peer declared a control message of {length} bytes")));
    }
    rest.get(..length).map(|body| Ok((decode(body)?, 4 + length))).transpose()
}

impl Message {
    pub fn frame(&self) -> Vec<u8> {
        frame(self)
    }

    pub fn unframe(bytes: &[u8]) -> Result<Option<(Self, usize)>> {
        unframe(bytes)
    }
}
