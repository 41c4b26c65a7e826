//! Notes the memory that a thread writes and polls, for `engine::traffic_tests`. Outside tests it is
//! nothing.

#[cfg(test)]
pub use counting::{Tally, during};

/// The thread has copied or folded `bytes` into `start`.
#[inline(always)]
pub fn moved(start: *const u8, bytes: usize) {
    #[cfg(test)]
    counting::note(|tally| tally.bytes += bytes);
    wrote(start, bytes);
}

/// The thread has written `bytes` at `start`.
#[inline(always)]
pub fn wrote<T>(_start: *const T, _bytes: usize) {
    #[cfg(test)]
    counting::note(|tally| tally.written.push(_start.addr().._start.addr() + _bytes));
}

/// The thread has looked for a frame in `cell`.
#[inline(always)]
pub fn polled<T>(_cell: *const T) {
    #[cfg(test)]
    counting::note(|tally| tally.polled.push(_cell.addr()));
}

#[cfg(test)]
mod counting {
    use std::cell::RefCell;
    use std::ops::Range;

    #[derive(Default)]
    pub struct Tally {
        pub bytes: usize,
        pub written: Vec<Range<usize>>,
        pub polled: Vec<usize>,
    }

    thread_local! {
        static TALLY: RefCell<Option<Tally>> = const { RefCell::new(None) };
    }

    pub fn note(change: impl FnOnce(&mut Tally)) {
        TALLY.with_borrow_mut(|tally| tally.as_mut().map(change));
    }

    /// Adds what `action` does to `tally`.
    pub fn during<T>(tally: &mut Tally, action: impl FnOnce() -> T) -> T {
        TALLY.set(Some(std::mem::take(tally)));
        let result = action();
        *tally = TALLY.take().expect("set above");
        result
    }
}
