//! Who may join a job, and what keeps others from reading along.
//!
//! Each process has a key pair, and its name is a hash of the public key. A connection starts with
//! TLS 1.3, in which both ends present those keys. Inside it they prove that they know the job's
//! key. A Unix socket between processes of one user needs no TLS, and has the proofs alone.

mod connection;
mod handshake;
mod identity;
mod keyring;
mod records;
mod secret;
#[cfg(test)]
mod tests;
mod tls;

pub use connection::{Connection, TrafficSecret};
pub use handshake::{Acceptor, Dialer, Failure, Greeting, Step};
pub use identity::{Identity, PublicKey, public_key};
pub use keyring::Keyring;
pub use records::{OPENING_BYTES, Refusal, check_opening, opening, status_request};
pub use secret::{Secret, key_file_path};
#[cfg(test)]
pub use tests::pair;
