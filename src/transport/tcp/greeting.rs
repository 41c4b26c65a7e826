//! How a new connection gets its place in a session.
//!
//! Both processes may dial for the same place at once, so one of them, the *leader*, decides. The
//! dialer sends a greeting. If it is not the leader, the leader answers with another, or closes the
//! connection.

use super::chunk::MOST_CONNECTIONS;
use crate::wire::Name;

/// Tells a process's peers apart. Two ranks of one process are the two sides of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerKey {
    pub name: Name,
    /// Whether this process is the leader.
    pub leads: bool,
    /// Communicators that allow clear data share no connection with those that do not.
    pub encrypts: bool,
}

#[derive(Clone, Copy)]
pub struct Greeting {
    pub place: usize,
    pub is_from_leader: bool,
    pub encrypts: bool,
    /// From the leader, the session's number. From the other, that of the last that it saw break.
    pub session: u64,
}

impl Greeting {
    pub const BYTES: usize = 16;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let flags =
            self.place as u64 | u64::from(self.is_from_leader) << 8 | u64::from(self.encrypts) << 9;
        bytemuck::cast([flags, self.session].map(u64::to_le))
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let [flags, session] = bytemuck::pod_read_unaligned::<[u64; 2]>(bytes).map(u64::from_le);
        let (place, bit) = (usize::from(flags as u8), |bit: u32| flags >> bit & 1 != 0);
        let greeting = Self { place, is_from_leader: bit(8), encrypts: bit(9), session };
        (place < MOST_CONNECTIONS && flags >> 10 == 0).then_some(greeting)
    }
}
