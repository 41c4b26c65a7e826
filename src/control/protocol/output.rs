//! What the state machines ask of their driver.

use crate::wire::status::{QueryId, Round};
use crate::wire::{Address, Attachment, Label, Message, Name, Parts};

/// Names a control connection. The driver chooses it, and never uses one twice.
pub type ConnectionId = u64;

/// One rank of one communicator in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId {
    pub overlay: u64,
    pub context: u64,
    pub rank: u32,
}

#[derive(Debug)]
pub enum Output {
    /// Connect to a process with the key of `job`. `is_near` says whether it has a Unix socket here.
    Dial {
        address: Address,
        is_near: Option<bool>,
        job: Name,
    },
    CancelDial(Name),
    Send(ConnectionId, Message),
    Close(ConnectionId),
    /// End this connection when its process ends, even if a child holds the socket open.
    WatchProcess(ConnectionId),
    /// A rank's health, or what it knows of its peers, has changed.
    Changed(GroupId),
    /// A descriptor, with the process that sent it.
    File(Name, Label, Attachment),
    /// A rank has come to the bootstrap of this job, which this process hosts.
    Joined(Name),
    /// That bootstrap admits no more ranks, and may be over.
    Closed(Name),
    Warning(String),
    /// A query needs this process's answer: call [`Protocol::observe`](super::Protocol::observe).
    Observe(QueryId, Round),
    /// The answers to the query that `collrs status` asked for.
    Status(Vec<Parts>),
}
