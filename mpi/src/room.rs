//! Memory for packed data. It is used again, as fresh pages cost ten times as much as the copy.

use crate::abi::Word;
use std::sync::Mutex;

/// The bytes of the rooms that are kept. `malloc` keeps smaller ones itself.
const KEPT_BYTES: std::ops::RangeInclusive<usize> = 32 << 10..=64 << 20;

/// The largest so far: one for a call's input, and one for its output.
static SPARE: Mutex<[Vec<u128>; 2]> = Mutex::new([Vec::new(), Vec::new()]);

#[derive(Default)]
pub struct Room(Vec<u128>);

impl Room {
    pub fn new(bytes: usize) -> Option<Self> {
        let (mut room, length) = (Vec::new(), bytes.div_ceil(16));
        if KEPT_BYTES.contains(&bytes) {
            let mut spare = SPARE.lock().unwrap();
            let fits = spare.iter_mut().filter(|it| it.capacity() >= length);
            room = fits.min_by_key(|it| it.capacity()).map(std::mem::take).unwrap_or_default();
        }
        room.try_reserve_exact(length).ok().map(|()| Self(room))
    }

    pub fn start(&mut self) -> Word {
        self.0.as_mut_ptr() as Word
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if KEPT_BYTES.contains(&(16 * self.0.capacity())) {
            let mut spare = SPARE.lock().unwrap();
            let least = spare.iter_mut().min_by_key(|it| it.capacity());
            if let Some(least) = least.filter(|it| it.capacity() < self.0.capacity()) {
                std::mem::swap(least, &mut self.0);
            }
        }
    }
}
