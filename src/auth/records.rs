//! What the two ends of a handshake send. Records have fixed sizes: a stranger can declare no length.
//!
//! Each end starts with the magic and the version, in the clear, and does so in every version.

use super::identity::Claim;
use crate::wire::{Name, Purpose, VERSION};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::fmt;

const MAGIC: &[u8; 6] = b"collrs";
pub const OPENING_BYTES: usize = 8;
/// The size that a request or a reply is padded to.
pub const RECORD_BYTES: usize = 192;

pub type Proof = [u8; 32];

/// Why a peer is not let in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    NotCollrs,
    Version(u16),
    OtherJob,
    /// With the cure.
    WrongKey(String),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotCollrs => f.write_str("what answered is not collrs"),
            Self::Version(theirs) => write!(
                f,
                "it speaks wire version {theirs} and this process {VERSION}; use one release of collrs"
            ),
            Self::OtherJob => f.write_str("it is not, or no longer, in this job"),
            Self::WrongKey(cure) => write!(f, "its key differs; {cure}"),
        }
    }
}

pub fn opening() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// All that `collrs status` sends. In a handshake, the byte after the opening is 0 or 1.
pub fn status_request() -> Vec<u8> {
    [opening(), vec![2]].concat()
}

/// Checks as much of the opening as has arrived.
pub fn check_opening(bytes: &[u8]) -> Result<(), Refusal> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(Refusal::NotCollrs);
    }
    match bytes.get(6..8).map(|version| u16::from_le_bytes([version[0], version[1]])) {
        Some(version) if version != VERSION => Err(Refusal::Version(version)),
        _ => Ok(()),
    }
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub job: Name,
    pub dialer: Claim,
    /// `None` asks for whichever process hosts the job's init.
    pub listener: Option<Name>,
    pub purpose: Purpose,
    /// Whether TLS goes on after the handshake.
    pub encrypted: bool,
    /// The dialer has yet to be given the job's key, and proves its right to it.
    pub wants_key: bool,
    /// Stands in for TLS's binding on a Unix socket.
    pub nonce: [u8; 16],
    pub proof: Proof,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Accepted { listener: Claim, proof: Proof, key: Option<[u8; 16]> },
    OtherJob,
    WrongKey { listener: Claim },
}

pub fn encode(record: &impl Serialize) -> [u8; RECORD_BYTES] {
    let mut bytes = [0; RECORD_BYTES];
    postcard::to_slice(record, &mut bytes).expect("every record fits");
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    postcard::from_bytes(bytes).map_err(|_| Refusal::NotCollrs)
}
