//! Memory for the intermediate results of a call, from a pool of the process.
//!
//! The pool has as many buffers as calls have ever run at once, however many communicators there
//! are. It goes with the last of them.

use super::fork::PerProcess;
use super::memory::Mapping;
use super::sync::Mutex;
use crate::error::Result;
use std::sync::{Arc, Weak};

/// A communicator keeps this much for itself, so that a small call takes no lock.
const OWN_BYTES: usize = 8 << 10;
/// Pages cost nothing until they are touched, and with this size few buffers are outgrown.
const SMALLEST_BUFFER: usize = 4 << 20;

type Pool = Mutex<Vec<Mapping>>;

static POOL: PerProcess<Mutex<Weak<Pool>>> = PerProcess::new();

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "used through pointers")] [u8; 64]);

/// One communicator's scratch.
#[derive(Default)]
pub struct Scratch {
    own: Vec<Line>,
    held: Option<Mapping>,
    pool: Option<Arc<Pool>>,
}

fn pool() -> Arc<Pool> {
    let mut known = POOL.get().lock();
    known.upgrade().unwrap_or_else(|| {
        let pool = Arc::default();
        *known = Arc::downgrade(&pool);
        pool
    })
}

impl Scratch {
    /// `bytes` at the start of a cache line, with any contents. They are the caller's until it next
    /// takes or gives back.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes <= size_of_val(&self.own[..]) {
            return Ok(self.own.as_mut_ptr().cast());
        }
        self.take_more(bytes)
    }

    fn take_more(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes <= OWN_BYTES {
            self.own = vec![Line([0; 64]); bytes.div_ceil(64).next_power_of_two()];
            return Ok(self.own.as_mut_ptr().cast());
        }
        // The buffer that was given back last is the likeliest to be in the cache.
        let buffer = self.held.take().or_else(|| self.pool.get_or_insert_with(pool).lock().pop());
        let buffer = match buffer.filter(|buffer| buffer.size() >= bytes) {
            Some(buffer) => buffer,
            None => Mapping::private(bytes.next_power_of_two().max(SMALLEST_BUFFER))?,
        };
        Ok(self.held.insert(buffer).base())
    }

    /// Lets other communicators use what was taken.
    #[inline]
    pub fn give_back(&mut self) {
        if self.held.is_some() {
            self.release();
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        self.pool.get_or_insert_with(pool).lock().extend(self.held.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_at_once_get_buffers_of_their_own_and_calls_in_turn_share_one() {
        let pool = Arc::<Pool>::default();
        let [mut first, mut second] =
            [(); 2].map(|()| Scratch { pool: Some(pool.clone()), ..Scratch::default() });
        let taken = [first.take(1 << 20).unwrap(), second.take(1 << 20).unwrap()];
        assert_ne!(taken[0], taken[1]);
        first.give_back();
        second.give_back();
        assert_eq!(first.take(2 << 20).unwrap(), taken[1]);
        assert_eq!(second.take(100).unwrap().addr() % 64, 0);
        assert_eq!(pool.lock().len(), 1);
    }
}
