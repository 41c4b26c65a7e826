//! The 128 bytes of a unique id.

use super::{Key, Name, VERSION, digest, take};
use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

pub const ID_BYTES: usize = 128;
const MAGIC: [u8; 4] = *b"clrs";
const CHECKED_BYTES: usize = ID_BYTES - 4;

/// What a unique id says: where to meet, and the key.
#[derive(Clone, PartialEq, Eq)]
pub struct BootstrapId {
    pub key: Key,
    pub maker: Maker,
}

/// The process that made an id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Maker {
    pub name: Name,
    /// Whether the id's key only names the job, and the maker admits ranks by their public keys.
    pub is_public: bool,
    /// Whether `COLLRS_COMM_ID` was set there.
    pub has_comm_id: bool,
    /// Its TCP port and addresses, best first.
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

impl BootstrapId {
    /// The last addresses are left out if not all fit.
    pub fn encode(&self) -> [u8; ID_BYTES] {
        let mut bytes = [0; ID_BYTES];
        let opening = [&MAGIC[..], &VERSION.to_le_bytes(), &self.key.0].concat();
        bytes[..opening.len()].copy_from_slice(&opening);
        let room = &mut bytes[opening.len()..CHECKED_BYTES];
        let mut maker = self.maker.clone();
        while postcard::to_slice(&maker, room).is_err() {
            room.fill(0);
            maker.addresses.pop();
        }
        let checksum = digest::<4>(&[&bytes[..CHECKED_BYTES]]);
        bytes[CHECKED_BYTES..].copy_from_slice(&checksum);
        bytes
    }

    pub fn decode(bytes: &[u8; ID_BYTES]) -> Result<Self> {
        let refuse = |why: &str| Error::argument(format!("the unique id (commId) {why}"));
        let (mut rest, checksum) = bytes.split_at(CHECKED_BYTES);
        if take(&mut rest) != MAGIC {
            return Err(refuse("is corrupt, or was not made by collrs's GetUniqueId"));
        }
        if checksum != digest::<4>(&[&bytes[..CHECKED_BYTES]]) {
            return Err(refuse("is corrupt; pass all 128 bytes unchanged"));
        }
        let version = u16::from_le_bytes(take(&mut rest));
        if version != VERSION {
            return Err(refuse(&format!(
                "is of wire version {version}, and this process speaks {VERSION}; use one release of collrs"
            )));
        }
        let key = Key(take(&mut rest));
        Ok(Self { key, maker: postcard::from_bytes(rest).map_err(|_| refuse("is corrupt"))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_addresses_fit_and_every_flipped_byte_is_refused() {
        let addresses: Vec<IpAddr> =
            (0..9).map(|last| [0xfd00, 0, 0, 0, 0, 0, 0, last].into()).collect();
        let maker = |addresses: &[IpAddr]| Maker {
            is_public: false,
            has_comm_id: false,
            name: [2; 16],
            port: 65535,
            addresses: addresses.into(),
        };
        let bytes = BootstrapId { key: Key([1; 16]), maker: maker(&addresses) }.encode();
        assert!(
            BootstrapId::decode(&bytes).unwrap()
                == BootstrapId { key: Key([1; 16]), maker: maker(&addresses[..4]) }
        );
        for index in 0..ID_BYTES {
            let mut broken = bytes;
            broken[index] ^= 0x10;
            assert!(BootstrapId::decode(&broken).err().unwrap().to_string().contains("corrupt"));
        }
    }
}
