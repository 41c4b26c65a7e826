//! How the two ends of a connection prove that they know the job's key, without sending it.
//!
//! The dialer sends a [`Hello`]; the listener answers with a [`Challenge`] that proves itself; the
//! dialer sends its [`Proof`]; the listener ends with a [`Verdict`]. Each proof covers both nonces,
//! so none can be replayed. Records have fixed sizes: a stranger can declare no length. The magic
//! and the version come first, and stay there in every version.

use super::{Name, VERSION, take};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const MAGIC: [u8; 6] = *b"collrs";

/// The secret that a job's ranks share. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(pub [u8; 16]);

pub type Proof = [u8; 32];

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Purpose {
    Control,
    Data,
}

/// Why a handshake cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NotCollrs,
    Version(u16),
    OtherJob,
    WrongKey,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NotCollrs => f.write_str("what answered is not collrs"),
            Self::Version(theirs) => write!(
                f,
                "it speaks wire version {theirs} and this process {VERSION}; use one release of collrs"
            ),
            Self::OtherJob => f.write_str("it is not, or no longer, in this job"),
            Self::WrongKey => {
                f.write_str("its secret differs; set the same COLLRS_SECRET on every rank")
            }
        }
    }
}

/// Checks as much of a record's opening as has arrived.
fn check_opening(bytes: &[u8]) -> Result<(), Refusal> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(Refusal::NotCollrs);
    }
    match bytes.get(6..8).map(|version| u16::from_le_bytes([version[0], version[1]])) {
        Some(version) if version != VERSION => Err(Refusal::Version(version)),
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub job: Name,
    pub dialer: Name,
    /// `None` asks for whichever process holds the job's bootstrap.
    pub listener: Option<Name>,
    pub nonce: Name,
    pub purpose: Purpose,
}

impl Hello {
    pub const BYTES: usize = 8 + 4 * 16 + 1;

    pub fn encode(&self) -> Vec<u8> {
        let names = [self.job, self.dialer, self.listener.unwrap_or_default(), self.nonce];
        [&MAGIC[..], &VERSION.to_le_bytes(), names.as_flattened(), &[self.purpose as u8]].concat()
    }

    /// `None` until the whole record is there.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        check_opening(bytes)?;
        let Some(mut rest) = bytes.get(8..Self::BYTES) else { return Ok(None) };
        let [job, dialer, listener, nonce]: [Name; 4] = std::array::from_fn(|_| take(&mut rest));
        let [kind] = take(&mut rest);
        let purpose = match kind {
            0 => Purpose::Control,
            1 => Purpose::Data,
            _ => return Err(Refusal::NotCollrs),
        };
        let listener = Some(listener).filter(|name| *name != Name::default());
        Ok(Some(Self { job, dialer, listener, nonce, purpose }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Challenge {
    pub listener: Name,
    nonce: Name,
    proof: Proof,
}

impl Challenge {
    pub const BYTES: usize = 8 + 16 + 16 + 32;
    /// The answer of a listener that is not the one asked for, or speaks another version.
    pub const STRANGER: Self = Self { listener: [0; 16], nonce: [0; 16], proof: [0; 32] };

    pub fn new(key: &Key, hello: &Hello, listener: Name, nonce: Name) -> Self {
        let unsigned = Self { listener, nonce, proof: [0; 32] };
        Self {
            proof: unsigned.mac(key, hello, b"listener").finalize().into_bytes().into(),
            ..unsigned
        }
    }

    fn mac(&self, key: &Key, hello: &Hello, role: &[u8]) -> Hmac<Sha256> {
        let mut mac = Hmac::<Sha256>::new_from_slice(&key.0).expect("HMAC takes any key");
        for part in [&hello.encode()[..], &self.listener, &self.nonce, role] {
            mac.update(part);
        }
        mac
    }

    pub fn encode(&self) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &self.listener, &self.nonce, &self.proof].concat()
    }

    /// `None` until the whole record is there.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        check_opening(bytes)?;
        Ok(bytes.get(8..Self::BYTES).map(|mut rest| Self {
            listener: take(&mut rest),
            nonce: take(&mut rest),
            proof: take(&mut rest),
        }))
    }

    /// The dialer's side: checks the listener, and gives its own proof.
    pub fn answer(&self, key: &Key, hello: &Hello) -> Result<Proof, Refusal> {
        if *self == Self::STRANGER || hello.listener.is_some_and(|name| name != self.listener) {
            return Err(Refusal::OtherJob);
        }
        self.mac(key, hello, b"listener")
            .verify_slice(&self.proof)
            .map_err(|_| Refusal::WrongKey)?;
        Ok(self.mac(key, hello, b"dialer").finalize().into_bytes().into())
    }

    /// The listener's side: checks the dialer.
    pub fn accepts(&self, key: &Key, hello: &Hello, proof: &[u8]) -> bool {
        self.mac(key, hello, b"dialer").verify_slice(proof).is_ok()
    }
}

/// The listener's last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Verdict {
    Accepted = 1,
}

impl Verdict {
    pub fn decode(byte: u8) -> Option<Self> {
        (byte == Self::Accepted as u8).then_some(Self::Accepted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Key = Key([7; 16]);
    const HELLO: Hello = Hello {
        job: [1; 16],
        dialer: [2; 16],
        listener: Some([3; 16]),
        nonce: [4; 16],
        purpose: Purpose::Data,
    };

    #[test]
    fn both_ends_prove_the_key() {
        assert_eq!(Hello::decode(&HELLO.encode()), Ok(Some(HELLO)));
        let challenge = Challenge::new(&KEY, &HELLO, [3; 16], [9; 16]);
        let received = Challenge::decode(&challenge.encode()).unwrap().unwrap();
        assert!(challenge.accepts(&KEY, &HELLO, &received.answer(&KEY, &HELLO).unwrap()));
        assert_eq!(received.answer(&Key([8; 16]), &HELLO), Err(Refusal::WrongKey));
    }

    #[test]
    fn a_replayed_or_reflected_proof_fails() {
        let first = Challenge::new(&KEY, &HELLO, [3; 16], [9; 16]);
        let second = Challenge::new(&KEY, &HELLO, [3; 16], [10; 16]);
        assert!(!second.accepts(&KEY, &HELLO, &first.answer(&KEY, &HELLO).unwrap()));
        assert!(!first.accepts(&KEY, &HELLO, &first.proof));
        assert_eq!(first.answer(&KEY, &Hello { nonce: [5; 16], ..HELLO }), Err(Refusal::WrongKey));
    }

    #[test]
    fn another_version_is_named_from_the_first_eight_bytes() {
        assert_eq!(Hello::decode(b"collrs\x09\x00"), Err(Refusal::Version(9)));
        assert_eq!(Challenge::decode(b"GET"), Err(Refusal::NotCollrs));
        assert_eq!(Hello::decode(b"coll"), Ok(None));
    }
}
