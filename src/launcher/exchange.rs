//! The ranks' exchange of public keys through their launcher. Nothing secret goes that way, as
//! launchers pass values between hosts in the clear.

use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// A process's public key.
pub type PublicKey = [u8; 32];

/// What a rank brings to the exchange.
#[derive(Clone, Copy)]
pub struct Offer<'a> {
    pub key: PublicKey,
    /// The addresses that it listens on, if its host's name may lead to others.
    pub addresses: &'a [IpAddr],
    /// Called every 50 ms or so of the wait for the other ranks. An error ends the wait.
    pub check: &'a dyn Fn() -> Result<()>,
}

/// What a rank has learnt.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Shared {
    /// Rank 0's name or addresses, best first.
    pub hosts: Vec<String>,
    /// Rank 0's key, and on rank 0 the others' too. Empty if there was no offer.
    pub keys: Vec<PublicKey>,
}

/// What a rank publishes: its key, and its addresses or else `host`.
pub fn encode(offer: Option<Offer>, host: &str) -> String {
    let (key, addresses) = offer.map(|offer| (offer.key, offer.addresses)).unwrap_or_default();
    let key = String::from_iter(key.iter().map(|byte| format!("{byte:02x}")));
    let addresses = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(",");
    key + if addresses.is_empty() { host } else { &addresses }
}

/// Reads what rank 0 has published, and on rank 0 what all have.
pub fn collect(
    rank: usize,
    size: usize,
    mut get: impl FnMut(usize) -> Result<String>,
) -> Result<Shared> {
    let mut shared = Shared::default();
    for other in 0..if rank == 0 { size } else { 1 } {
        let text = get(other)?;
        let byte = |at: usize| u8::from_str_radix(text.get(2 * at..2 * at + 2)?, 16).ok();
        let key = (0..32).map(byte).collect::<Option<Vec<_>>>().and_then(|key| key.try_into().ok());
        shared.keys.push(key.ok_or_else(|| Error::argument(format!("{text:?} is no public key")))?);
        if other == 0 {
            shared.hosts = text[64..].split_terminator(',').map(String::from).collect();
        }
    }
    Ok(shared)
}
