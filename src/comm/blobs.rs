//! Bytes whose length only the sender knew: where they come from, are kept, and go.

use super::check::refuse;
use crate::engine::Touch;
use crate::error::{Error, Result};
use crate::plan::Extent;
use std::io;

/// The byte strings that a call received, each with the rank that sent it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blobs {
    /// All of them, back to back.
    bytes: Vec<u8>,
    /// The source of each, and where it ends.
    index: Vec<(usize, usize)>,
}

/// `len` zeros, or an error if there is no memory for them.
pub(super) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| no_memory(len.saturating_mul(size_of::<T>())))
}

fn no_memory(bytes: usize) -> Error {
    let action = format!("allocate {bytes} bytes for the result");
    Error::system(&action, io::Error::from_raw_os_error(libc::ENOMEM))
}

impl Blobs {
    /// No blobs.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many blobs there are, empty ones too.
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// Whether there is no blob.
    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// The source and the bytes of blob `number`.
    pub fn get(&self, number: usize) -> Option<(usize, &[u8])> {
        (number < self.len()).then(|| self.blob(number))
    }

    /// The source and the bytes of each blob, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (usize, &[u8])> {
        (0..self.len()).map(|number| self.blob(number))
    }

    /// All the blobs, back to back.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    fn blob(&self, number: usize) -> (usize, &[u8]) {
        let Extent { offset, count } = self.extent(number);
        (self.index[number].0, &self.bytes[offset..offset + count])
    }

    /// Room for `count` blobs, given as source and length.
    pub(super) fn allocate(
        count: usize,
        blobs: impl Iterator<Item = (usize, u64)>,
    ) -> Result<Self> {
        let mut index = Vec::new();
        index.try_reserve_exact(count).map_err(|_| no_memory(count.saturating_mul(16)))?;
        let mut end = 0_usize;
        for (source, length) in blobs {
            end = end.saturating_add(length.try_into().unwrap_or(usize::MAX));
            index.push((source, end));
        }
        Ok(Self { bytes: zeroed(end)?, index })
    }

    pub(super) fn extent(&self, number: usize) -> Extent {
        let offset = number.checked_sub(1).map_or(0, |before| self.index[before].1);
        Extent { offset, count: self.index[number].1 - offset }
    }

    pub(super) fn start(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr()
    }
}

/// Bytes of the caller, which stay valid until its call has finished.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    pub start: *const u8,
    pub len: usize,
}

// SAFETY: it stands for a `&[u8]`.
unsafe impl Send for Bytes {}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len() }
    }
}

impl Bytes {
    pub(super) fn check(self, call: &str, name: impl std::fmt::Display) -> Result<()> {
        let Self { start, len } = self;
        if isize::try_from(len).is_err() || start.addr().checked_add(len).is_none() {
            Err(refuse(call, format_args!("{name} has length {len}, which overflows")))
        } else if start.is_null() && len > 0 {
            Err(refuse(call, format_args!("{name} is NULL, and has length {len}")))
        } else {
            Ok(())
        }
    }

    pub(super) fn touch(self) -> Touch {
        Touch::new(self.start, self.len, false)
    }
}

/// Takes a call's result, if the call succeeds.
pub(crate) struct Sink(Box<dyn FnOnce(Blobs) -> Result<()>>);

// SAFETY: `Sink::new` asks for it.
unsafe impl Send for Sink {}

impl Sink {
    /// # Safety
    /// `take` may run on any thread, at any time until the call has finished.
    pub unsafe fn new(take: impl FnOnce(Blobs) -> Result<()> + 'static) -> Self {
        Self(Box::new(take))
    }

    /// # Safety
    /// `place` stays borrowed until the call has finished.
    pub(super) unsafe fn replacing<T: Send + 'static>(
        place: &mut T,
        convert: fn(Blobs) -> T,
    ) -> Self {
        let place = std::ptr::from_mut(place);
        Self(Box::new(move |blobs| {
            // SAFETY: the call has not finished, so the place is still borrowed.
            unsafe { *place = convert(blobs) };
            Ok(())
        }))
    }

    pub(super) fn deliver(self, blobs: Blobs) -> Result<()> {
        self.0(blobs)
    }
}
