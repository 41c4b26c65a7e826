//! The memory that unfinished batches use, indexed to find a batch that a later one must wait for.
//!
//! A range of at least 2^k bytes, and fewer than twice that, is stored as two windows of 2^k bytes,
//! one at each end. Windows of one size sort by their ends as by their starts, so one search for
//! each size in use finds every overlap.

use super::work::Touch;
use std::collections::BTreeSet;

/// How memory is used. A search meets writers first: the latest one has itself waited for the
/// readers before it, so few batches wait for those one by one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Use(u8);

impl Use {
    const COLLECTIVE: u8 = 1;
    const READS: u8 = 2;

    /// Collectives run one after another in any case.
    fn conflicts(self, other: Self) -> bool {
        self.0 & other.0 == 0
    }
}

/// A range of addresses that is not empty, and its use.
pub struct Access {
    how: Use,
    start: usize,
    end: usize,
}

/// A use, the logarithm of a size, and a start. As a cursor, it is where a search goes on.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Window(Use, u8, usize);

impl Access {
    pub fn new(Touch { addresses, writes }: Touch, is_collective: bool) -> Option<Self> {
        let how = Use(Use::COLLECTIVE * u8::from(is_collective) + Use::READS * u8::from(!writes));
        (!addresses.is_empty()).then_some(Self { how, start: addresses.start, end: addresses.end })
    }

    fn windows(&self) -> impl Iterator<Item = Window> {
        let (how, bits) = (self.how, (self.end - self.start).ilog2() as u8);
        let last = Some(self.end - (1 << bits)).filter(|last| *last != self.start);
        [self.start].into_iter().chain(last).map(move |start| Window(how, bits, start))
    }
}

/// Each window, with the number of a batch that uses it.
#[derive(Default)]
pub struct Hazards(BTreeSet<(Window, u64)>);

impl Hazards {
    pub fn insert(&mut self, accesses: &[Access], number: u64) {
        self.0.extend(accesses.iter().flat_map(Access::windows).map(|window| (window, number)));
    }

    pub fn remove(&mut self, accesses: &[Access], number: u64) {
        for window in accesses.iter().flat_map(Access::windows) {
            self.0.remove(&(window, number));
        }
    }

    /// A batch before `number` that conflicts with `access`: the latest in the first such window
    /// from `cursor` on. The cursor is left at that window.
    pub fn find(&self, access: &Access, number: u64, cursor: &mut Window) -> Option<u64> {
        loop {
            let &(window @ Window(how, bits, start), oldest) =
                self.0.range((*cursor, 0)..).next()?;
            let lowest = access.start.saturating_sub((1 << bits) - 1);
            *cursor = if !how.conflicts(access.how) {
                Window(Use(how.0 + 1), 0, 0)
            } else if start < lowest {
                Window(how, bits, lowest)
            } else if start >= access.end {
                Window(how, bits + 1, 0)
            } else if oldest >= number {
                Window(how, bits, start + 1)
            } else {
                *cursor = window;
                return self.0.range(..(window, number)).next_back().map(|latest| latest.1);
            };
        }
    }
}
