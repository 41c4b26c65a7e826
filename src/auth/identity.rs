//! This process's key pair, and the names that follow from it.

use crate::error::{Error, Result};
use crate::os::{self, fork::PerProcess};
use crate::wire::{self, Key, Name};
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use std::sync::{Arc, OnceLock};

/// An Ed25519 public key.
pub type PublicKey = [u8; 32];

/// What precedes an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub(super) struct KeyPair {
    seed: [u8; 32],
    public: PublicKey,
    pub certified: Arc<CertifiedKey>,
}

static KEY_PAIR: PerProcess<OnceLock<KeyPair>> = PerProcess::new();

impl KeyPair {
    /// This process's, made at first need.
    pub fn own() -> Result<&'static Self> {
        match KEY_PAIR.get().get() {
            Some(pair) => Ok(pair),
            None => Self::new().map(|pair| KEY_PAIR.get().get_or_init(|| pair)),
        }
    }

    pub fn new() -> Result<Self> {
        let seed = os::random()?;
        let signer = any_eddsa_type(&[PKCS8_PREFIX, &seed].concat().into())
            .map_err(|error| Error::internal(format!("cannot make a key pair: {error}")))?;
        let encoded = signer.public_key().expect("an Ed25519 key has a public half").to_vec();
        let public = *encoded.last_chunk().expect("the encoding ends with the key");
        let certified = Arc::new(CertifiedKey::new(vec![encoded.into()], signer));
        Ok(Self { seed, public, certified })
    }

    /// A key for the job `tag` that no other process can work out.
    pub fn derive(&self, tag: &Name) -> Key {
        Key(wire::digest(&[b"job key", &self.seed, tag]))
    }
}

/// This process's public key. A forked child has another.
pub fn public_key() -> Result<PublicKey> {
    KeyPair::own().map(|pair| pair.public)
}

/// What a process tells a peer, for that to work out its name.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Claim {
    pub public: PublicKey,
    salt: [u8; 16],
}

impl Claim {
    pub fn name(&self) -> Name {
        wire::digest(&[b"name", &self.public, &self.salt])
    }
}

/// A fresh name for this process, which no other can take.
#[derive(Clone, Copy)]
pub struct Identity {
    pub(super) pair: &'static KeyPair,
    pub(super) claim: Claim,
}

impl Identity {
    pub fn new() -> Result<Self> {
        Self::of(KeyPair::own()?)
    }

    pub(super) fn of(pair: &'static KeyPair) -> Result<Self> {
        Ok(Self { pair, claim: Claim { public: pair.public, salt: os::random()? } })
    }

    pub fn name(&self) -> Name {
        self.claim.name()
    }
}
