//! The unique id.

use crate::auth;
use crate::config::Settings;
use crate::control;
use crate::error::Result;
use crate::logging;
use crate::wire::{BootstrapId, ID_BYTES};
use std::fmt;

/// Tells the ranks of a new communicator where to meet, and holds the secret that lets them in.
///
/// One process makes it and passes its bytes to the others. It serves one init.
#[derive(Clone)]
pub struct UniqueId(pub(super) BootstrapId);

impl UniqueId {
    /// Makes an id. This process then hosts the init, and must live until that is over. It need not
    /// be one of the ranks.
    pub fn new() -> Result<Self> {
        logging::init();
        control::make_id(&Settings::from_env()?).map(Self)
    }

    /// This process's public key, for [`for_keys`](Self::for_keys). A forked child has another.
    pub fn public_key() -> Result<[u8; 32]> {
        auth::public_key()
    }

    /// Like [`new`](Self::new), but the id holds no secret, so it may pass where others can read it.
    /// It admits this process, and those whose [`public_key`](Self::public_key) is among `keys`.
    pub fn for_keys(keys: &[[u8; 32]]) -> Result<Self> {
        logging::init();
        control::make_public_id(keys, &Settings::from_env()?).map(Self)
    }

    /// Stops waiting for the ranks of an id that will not be used, if this process made it.
    pub(crate) fn release(&self) {
        control::release_id(&self.0);
    }

    /// The bytes to pass to the other ranks.
    pub fn to_bytes(&self) -> [u8; ID_BYTES] {
        self.0.encode()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8; ID_BYTES]) -> Result<Self> {
        BootstrapId::decode(bytes).map(Self)
    }
}

/// Leaves the secret out.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UniqueId").field(&self.0.maker).finish()
    }
}
