//! The names of the built-in statistics.

use crate::types::Routine;
use std::fmt;

const DIRECTIONS: [&str; 2] = ["payload-send", "payload-recv"];
/// The transports' names. The usual ones have their statistics even where they reach no peer.
const TRANSPORTS: [&str; 3] = ["shm", "tcp", "rdma"];
pub const USUAL_TRANSPORTS: [&str; 2] = [TRANSPORTS[0], TRANSPORTS[1]];
const WAIT: &str = "wait-time";

/// A built-in statistic. Each `bool` is true for what was received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name<'a> {
    Calls(Routine),
    Algorithm(Routine, &'a str),
    Payload(Routine, bool),
    Transport(&'a str, bool),
    Device(bool),
    Peer(usize, bool),
    PeerWait(usize),
    Wait,
}

impl<'a> Name<'a> {
    /// `None` for a name that is free for users.
    pub fn parse(text: &'a str) -> Option<Self> {
        let direction = |text: &str| Some(DIRECTIONS.iter().position(|name| *name == text)? == 1);
        let (subject, rest) = text.split_once('-')?;
        match subject {
            _ if text == WAIT => Some(Self::Wait),
            _ if TRANSPORTS.contains(&subject) => Some(Self::Transport(subject, direction(rest)?)),
            "device" => direction(rest).map(Self::Device),
            "peer" => match rest.split_once('-')? {
                (peer, WAIT) => peer.parse().ok().map(Self::PeerWait),
                (peer, rest) => Some(Self::Peer(peer.parse().ok()?, direction(rest)?)),
            },
            _ => {
                let routine = *Routine::ALL.iter().find(|routine| routine.name() == subject)?;
                match rest.strip_prefix("calls-") {
                    Some(algorithm) => Some(Self::Algorithm(routine, algorithm)),
                    None if rest == "calls" => Some(Self::Calls(routine)),
                    None => Some(Self::Payload(routine, direction(rest)?)),
                }
            }
        }
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = |received: bool| DIRECTIONS[usize::from(received)];
        match *self {
            Self::Calls(routine) => write!(f, "{routine}-calls"),
            Self::Algorithm(routine, algorithm) => write!(f, "{routine}-calls-{algorithm}"),
            Self::Payload(routine, received) => write!(f, "{routine}-{}", direction(received)),
            Self::Transport(name, received) => write!(f, "{name}-{}", direction(received)),
            Self::Device(received) => write!(f, "device-{}", direction(received)),
            Self::Peer(peer, received) => write!(f, "peer-{peer}-{}", direction(received)),
            Self::PeerWait(peer) => write!(f, "peer-{peer}-{WAIT}"),
            Self::Wait => f.write_str(WAIT),
        }
    }
}
