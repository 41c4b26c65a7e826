//! A table that gives values numbers which are safe to use after the value is gone.
//!
//! A handle is a slot's index and generation. Slots are never freed, and a slot's generation grows
//! each time it is emptied, so a stale handle is refused. A use costs two atomic operations. Once a
//! handle is closed, whoever ends the last use drops the value.

use crate::os::fork::without_fork;
use crate::os::sync::Mutex;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

// A slot's state and a handle share their upper bits, the generation. Below them the state has two
// flags and a count of uses, and the handle has the index.
const USES: u64 = (1 << 22) - 1;
/// The slot holds a value.
const FULL: u64 = 1 << 22;
/// New uses may begin.
const OPEN: u64 = 1 << 23;
const GENERATION_STEP: u64 = 1 << 24;
const GENERATION: u64 = MARK - GENERATION_STEP;
/// Set in every handle, and in no address, so that null and foreign pointers are refused.
const MARK: u64 = 1 << 62;

/// How long closing waits for other uses to end, so that the closer is nearly always the one who
/// drops the value.
const GRACE: Duration = Duration::from_millis(20);

/// Starts as all zeros, so a large static table costs only the pages that are used.
pub struct Table<T, const N: usize> {
    slots: [Slot<T>; N],
    vacancies: Mutex<Vacancies<N>>,
}

/// Aligned so that threads with different handles share no cache line.
#[repr(align(128))]
struct Slot<T> {
    state: AtomicU64,
    value: UnsafeCell<MaybeUninit<Box<T>>>,
}

// SAFETY: `value` is written only while the slot is empty, by the one thread that took its index
// from the vacancies. Other threads share the value, and any of them may drop it.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

struct Vacancies<const N: usize> {
    /// Slots from here on were never used.
    fresh: usize,
    /// One more than the index of an emptied slot, whose `next` continues the list; or zero.
    emptied: usize,
    next: [usize; N],
}

/// Keeps a value alive.
pub struct Use<'t, T, const N: usize> {
    table: &'t Table<T, N>,
    handle: u64,
}

impl<T, const N: usize> Table<T, N> {
    pub const fn new() -> Self {
        Self {
            slots: [const {
                Slot { state: AtomicU64::new(0), value: UnsafeCell::new(MaybeUninit::uninit()) }
            }; N],
            vacancies: Mutex::new(Vacancies { fresh: 0, emptied: 0, next: [0; N] }),
        }
    }

    /// Returns `None` if the table is full.
    pub fn insert(&self, value: T) -> Option<Use<'_, T, N>> {
        let index = without_fork(|| self.vacancies.lock().take())?;
        let slot = &self.slots[index];
        // SAFETY: the slot is empty, and taking its index made it ours.
        unsafe { (*slot.value.get()).write(Box::new(value)) };
        // Pairs with the acquire in `get`. An addition keeps the counts of stale look-ups.
        let state = slot.state.fetch_add(FULL | OPEN | 1, Release);
        Some(Use { table: self, handle: MARK | (state & GENERATION) | index as u64 })
    }

    /// Returns `None` unless `handle` is open.
    #[inline(always)]
    pub fn get(&self, handle: u64) -> Option<Use<'_, T, N>> {
        let index = handle as usize % N;
        let state = self.slots[index].state.fetch_add(1, Acquire);
        // Made first: dropping it takes the count back if the handle is refused.
        let counted = Use { table: self, handle };
        let current = MARK | (state & GENERATION) | index as u64;
        (state & OPEN != 0 && handle == current).then_some(counted)
    }

    /// Drops the value of a closed slot whose state was just seen to be `idle`.
    #[cold]
    fn empty(&self, index: usize, idle: u64) {
        let slot = &self.slots[index];
        let next = ((idle & GENERATION) + GENERATION_STEP) & GENERATION;
        // Pairs with the release that ends each use. If a stale look-up is being counted, this
        // fails, and that look-up comes here in its turn.
        if slot.state.compare_exchange(idle, next, Acquire, Relaxed).is_ok() {
            // SAFETY: the slot was full, had no use, and only one exchange can have succeeded.
            let value = unsafe { (*slot.value.get()).assume_init_read() };
            without_fork(|| self.vacancies.lock().put(index));
            drop(value);
        }
    }
}

impl<const N: usize> Vacancies<N> {
    fn take(&mut self) -> Option<usize> {
        if let Some(index) = self.emptied.checked_sub(1) {
            self.emptied = self.next[index];
            return Some(index);
        }
        (self.fresh < N).then(|| {
            self.fresh += 1;
            self.fresh - 1
        })
    }

    fn put(&mut self, index: usize) {
        self.next[index] = std::mem::replace(&mut self.emptied, index + 1);
    }
}

impl<T, const N: usize> Use<'_, T, N> {
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// Refuses the handle from now on. Returns false if it was already closed.
    pub fn close(self) -> bool {
        let state = &self.slot().state;
        let was_open = state.fetch_and(!OPEN, AcqRel) & OPEN != 0;
        let start = Instant::now();
        while was_open && state.load(Relaxed) & USES > 1 && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_micros(50));
        }
        was_open
    }

    #[inline(always)]
    fn slot(&self) -> &Slot<T> {
        &self.table.slots[self.handle as usize % N]
    }
}

impl<T, const N: usize> Clone for Use<'_, T, N> {
    fn clone(&self) -> Self {
        self.slot().state.fetch_add(1, Relaxed);
        Self { table: self.table, handle: self.handle }
    }
}

impl<T, const N: usize> Deref for Use<'_, T, N> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the slot was full when this use was counted, and is not emptied while it is.
        unsafe { (*self.slot().value.get()).assume_init_ref() }
    }
}

impl<T, const N: usize> Drop for Use<'_, T, N> {
    #[inline(always)]
    fn drop(&mut self) {
        let state = self.slot().state.fetch_sub(1, Release) - 1;
        if state & (OPEN | FULL | USES) == FULL {
            self.table.empty(self.handle as usize % N, state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;

    #[test]
    fn stale_and_foreign_handles_are_refused() {
        let table = Table::<u32, 1>::new();
        let first = table.insert(1).unwrap();
        let stale = first.handle();
        assert!(table.insert(2).is_none());
        assert!(first.close());
        let second = table.insert(3).unwrap().handle();
        assert_eq!(table.get(second).as_deref(), Some(&3));
        for handle in [stale, 0, u64::MAX, second ^ MARK, second + 1, &raw const table as u64] {
            assert!(table.get(handle).is_none(), "{handle:#x}");
        }
    }

    #[test]
    fn the_last_use_drops_the_value() {
        let table = Table::<Arc<()>, 4>::new();
        let value = Arc::new(());
        let held = table.insert(value.clone()).unwrap();
        assert!(held.clone().close());
        assert!(table.get(held.handle()).is_none());
        assert_eq!(Arc::strong_count(&value), 2);
        assert!(!held.close());
        assert_eq!(Arc::strong_count(&value), 1);
    }

    #[test]
    fn look_ups_race_with_closing_and_reuse() {
        let table = Table::<(AtomicU64, Arc<()>), 8>::new();
        let (alive, latest, done) = (Arc::new(()), AtomicU64::new(0), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !done.load(Relaxed) {
                        let handle = latest.load(Acquire);
                        if let Some(value) = table.get(handle) {
                            assert_eq!(value.0.load(Relaxed), handle);
                        }
                    }
                });
            }
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(300) {
                // Each reader can hold back one slot at most.
                let value = table.insert((AtomicU64::new(0), alive.clone())).unwrap();
                value.0.store(value.handle(), Relaxed);
                latest.store(value.handle(), Release);
                value.close();
            }
            done.store(true, Relaxed);
        });
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}
