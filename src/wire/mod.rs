//! What ranks send each other, as bytes. Every decoder here takes input from a peer.

mod control;
mod frame;
mod handshake;
mod id;
mod message;
mod parts;
pub mod status;

pub use control::{Address, Departure, Gpu, Member, Report};
pub use frame::{Content, Envelope, Fingerprint, FrameKind, Header, Lane, PlanCode};
pub use handshake::{Key, Purpose};
pub use id::{BootstrapId, ID_BYTES, Maker};
pub use message::{Attachment, Ballot, Client, Cut, CutState, End, Gossip, Intent, Label, Message};
pub use message::{Notice, Path, Proposal, Stance, Step, Tally, Topic, Word, frame, unframe};
pub use parts::{MOST_RANKS, Parts, decode, encode};

use ring::digest::{Context, SHA256};

/// Changes with anything that ranks must agree on: these formats, the layout of shared memory, the
/// schedules and the choice among them.
pub const VERSION: u16 = 6;

/// A random or hashed label: of a process, of a job, or a nonce.
pub type Name = [u8; 16];

/// A hash of `parts`, in which their boundaries count.
pub fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    take(&mut hash.finish().as_ref())
}

/// Cuts the next field off a record whose length is known to suffice.
fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let (field, rest) = bytes.split_first_chunk().expect("the record holds the field");
    *bytes = rest;
    *field
}
