//! The encoding of control data, and [`Parts`], the only thing in a message that may be large.
//!
//! Decoding takes memory in proportion to the bytes received. Byte strings decode to their own size.
//! Numbers and tags can grow, so a value may hold only so many of them.

use crate::error::{Error, Result};
use postcard::de_flavors::{Flavor, Slice};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

pub const MOST_RANKS: usize = 1 << 16;
/// The bytes of numbers and tags in one value: enough for two lists of all ranks of the largest job.
const MOST_SCALAR_BYTES: usize = 400 << 10;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be encoded")
}

/// Input that ends once too many of its bytes have been read one at a time.
struct Metered<'a>(Slice<'a>, usize);

impl<'a> Flavor<'a> for Metered<'a> {
    type Remainder = &'a [u8];
    type Source = &'a [u8];

    fn pop(&mut self) -> postcard::Result<u8> {
        self.1 = self.1.checked_sub(1).ok_or(postcard::Error::DeserializeBadEncoding)?;
        self.0.pop()
    }

    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint().map(|left| left.min(self.1))
    }

    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'a [u8]> {
        self.0.try_take_n(count)
    }

    fn finalize(self) -> postcard::Result<&'a [u8]> {
        self.0.finalize()
    }
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    let input = Metered(Slice::new(bytes), MOST_SCALAR_BYTES);
    T::deserialize(&mut postcard::Deserializer::from_flavor(input))
        .map_err(|error| Error::remote(format!("a peer sent a malformed control message: {error}")))
}

/// A value from each of some ranks, in any order. They stay encoded, so passing them on costs a copy.
#[derive(Clone, Default)]
pub struct Parts(Arc<Packed>);

#[derive(Default)]
struct Packed {
    bytes: Vec<u8>,
    derived: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Parts {
    fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Packed { bytes, derived: Mutex::default() }))
    }

    pub fn one(rank: u32, value: &impl Serialize) -> Self {
        Self::from_iter([(rank, &encode(value)[..])])
    }

    pub fn of<T: Serialize>(values: impl IntoIterator<Item = (u32, T)>) -> Self {
        Self::from_iter(values.into_iter().map(|(rank, value)| (rank, encode(&value))))
    }

    pub fn concat<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::from_bytes(Vec::from_iter(all.into_iter().map(|parts| &parts.0.bytes[..])).concat())
    }

    /// The bytes that they take.
    pub fn size(&self) -> usize {
        self.0.bytes.len()
    }

    /// Each rank and its encoded value, up to the first that is malformed.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut rest = &self.0.bytes[..];
        std::iter::from_fn(move || {
            let entry;
            (entry, rest) = postcard::take_from_bytes(rest).ok()?;
            Some(entry)
        })
        .take(MOST_RANKS)
    }

    /// The values of `ranks`, which ascend, in that order. There must be one for each, and no other.
    pub fn values<'a, T: Deserialize<'a>>(
        &'a self,
        ranks: impl ExactSizeIterator<Item = u32>,
    ) -> Result<Vec<T>> {
        let mut entries = Vec::from_iter(self.iter().take(ranks.len() + 1));
        entries.sort_by_key(|entry| entry.0);
        if !entries.iter().map(|entry| entry.0).eq(ranks) {
            return Err(Error::remote("a peer sent a table that does not match the ranks"));
        }
        entries.into_iter().map(|entry| decode(entry.1)).collect()
    }

    /// What `derive` makes of these parts. It runs once for all the ranks that hold this copy, so it
    /// must give the same on each.
    pub fn shared<T: Any + Send + Sync>(
        &self,
        derive: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut derived = self.0.derived.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = derived.iter().find_map(|known| known.clone().downcast().ok()) {
            return Ok(known);
        }
        let made = Arc::new(derive()?);
        derived.push(made.clone());
        Ok(made)
    }
}

impl<B: AsRef<[u8]>> FromIterator<(u32, B)> for Parts {
    fn from_iter<I: IntoIterator<Item = (u32, B)>>(entries: I) -> Self {
        let mut bytes = Vec::new();
        for (rank, value) in entries {
            let opening = (rank, value.as_ref().len());
            bytes = postcard::to_extend(&opening, bytes).expect("numbers can be encoded");
            bytes.extend(value.as_ref());
        }
        Self::from_bytes(bytes)
    }
}

impl PartialEq for Parts {
    fn eq(&self, other: &Self) -> bool {
        self.0.bytes == other.0.bytes
    }
}

impl std::fmt::Debug for Parts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.iter().map(|entry| entry.0)).finish()
    }
}

impl Serialize for Parts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0.bytes)
    }
}

impl<'a> Deserialize<'a> for Parts {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self::from_bytes(bytes.into()))
    }
}
