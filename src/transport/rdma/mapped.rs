//! Registrations of the heap, so that a mapped buffer is sent from where it lies.

use super::abi::FI_SEND;
use super::endpoint::{Endpoint, Piece, Region};
use crate::os::heap;
use std::time::{Duration, Instant};

/// The heap is registered in aligned windows of this size, and at most so many at a time.
const WINDOW: usize = 2 << 20;
const MOST_WINDOWS: usize = 16;
/// An unused window is unpinned after this long.
const KEEP: Duration = Duration::from_secs(2);

struct Window {
    start: usize,
    region: Region,
    /// The heap's count of frees before it was registered. A free replaces pages.
    frees: u64,
    sends: usize,
    used: Instant,
}

/// Names a window that has a send.
#[derive(Clone, Copy)]
pub struct Pin(usize);

#[derive(Default)]
pub struct Mapped {
    windows: [Option<Window>; MOST_WINDOWS],
    /// Whether a registration has failed. Frames are copied from then on.
    is_refused: bool,
}

// SAFETY: the regions go wherever their endpoint does.
unsafe impl Send for Mapped {}

impl Mapped {
    /// Registers the first bytes of a buffer, if it is in the heap.
    pub fn pin(
        &mut self,
        endpoint: &mut Endpoint,
        data: *const u8,
        len: usize,
    ) -> Option<(Pin, Piece)> {
        let start = data.cast_mut().map_addr(|address| address / WINDOW * WINDOW);
        heap::find(start, WINDOW).filter(|_| endpoint.gathers && !self.is_refused)?;
        let (frees, used) = (heap::frees(), Instant::now());
        let fits = |window: &Window| window.start == start.addr() && window.frees == frees;
        let known = self.windows.iter().position(|window| window.as_ref().is_some_and(fits));
        let index = known.or_else(|| {
            let age = |index: &usize| self.windows[*index].as_ref().map(|window| window.used);
            let is_idle =
                |index: &usize| self.windows[*index].as_ref().is_none_or(|it| it.sends == 0);
            let oldest = (0..MOST_WINDOWS).filter(is_idle).min_by_key(age)?;
            self.drop_idle(endpoint, |index, window| index == oldest || window.frees != frees);
            // SAFETY: the window is whole pages of a slab, which is never unmapped.
            let region = unsafe { endpoint.register(start, WINDOW, FI_SEND) };
            let region = region.inspect_err(|_| self.is_refused = true).ok()?;
            self.windows[oldest] =
                Some(Window { start: start.addr(), region, frees, sends: 0, used });
            Some(oldest)
        })?;
        let window = self.windows[index].as_mut()?;
        (window.sends, window.used) = (window.sends + 1, used);
        let len = len.min(start.addr() + WINDOW - data.addr());
        Some((
            Pin(index),
            Piece { data: data.cast_mut(), len, descriptor: window.region.descriptor() },
        ))
    }

    pub fn unpin(&mut self, pin: Pin) {
        self.windows[pin.0].iter_mut().for_each(|window| window.sends -= 1);
    }

    /// Drops the windows that have not been used lately. True if any is left.
    pub fn trim(&mut self, endpoint: &mut Endpoint) -> bool {
        self.drop_idle(endpoint, |_, window| window.used.elapsed() > KEEP);
        self.windows.iter().any(Option::is_some)
    }

    fn drop_idle(&mut self, endpoint: &mut Endpoint, is_chosen: impl Fn(usize, &Window) -> bool) {
        for (index, window) in self.windows.iter_mut().enumerate() {
            if let Some(window) = window.take_if(|it| it.sends == 0 && is_chosen(index, it)) {
                // SAFETY: it has no send.
                unsafe { endpoint.deregister(window.region) };
            }
        }
    }
}
