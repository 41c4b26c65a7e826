//! A table that gives values numbers which are safe to use after the value is gone.
//!
//! A handle is a slot's index and generation. Slots are never freed, and a slot's generation grows
//! each time it is emptied, so a stale handle is refused. A use costs two atomic operations. Once a
//! handle is closed, whoever ends the last use drops the value.

use crate::os::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::os::fork::without_fork;
use crate::os::sync::Mutex;
use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

// A slot's state and a handle share their upper bits, the generation. Below them the state has a
// flag and a count of uses, and the handle has the index.
const USES: u64 = (1 << 22) - 1;
/// The slot holds a value.
const FULL: u64 = 1 << 22;
const GENERATION_STEP: u64 = 1 << 24;
const GENERATION: u64 = MARK - GENERATION_STEP;
/// Set in every handle, and in no address, so that null and foreign pointers are refused.
pub(super) const MARK: u64 = 1 << 62;
/// New uses may begin. An open slot and its handle so have the same upper bits.
const OPEN: u64 = MARK;

/// How long closing waits for other uses to end, so that the closer is nearly always the one who
/// drops the value.
const GRACE: Duration = Duration::from_millis(20);

/// The most values that a table can hold. A handle has no room for a larger index.
pub const MOST_HANDLES: usize = GENERATION_STEP as usize;
/// Slots are made on need, in pages. The first has this many, and each other twice the last.
const FIRST_PAGE: usize = 16;
pub(super) const PAGES: usize = (MOST_HANDLES / FIRST_PAGE).ilog2() as usize + 1;

/// Holds at most `N` values.
pub struct Table<T, const N: usize> {
    pages: [AtomicPtr<Slot<T>>; PAGES],
    vacancies: Mutex<Vacancies>,
    slots: PhantomData<Slot<T>>,
}

/// Aligned so that threads with different handles share no cache line. All zeros is an empty one.
#[repr(align(128))]
struct Slot<T> {
    state: AtomicU64,
    value: UnsafeCell<MaybeUninit<T>>,
    /// While it is vacant: the rest of the list that starts at [`Vacancies::emptied`].
    next: AtomicUsize,
}

// SAFETY: `value` is written only while the slot is empty, by the one thread that took its index
// from the vacancies. Other threads share the value, and any of them may drop it.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

struct Vacancies {
    /// Slots from here on were never used.
    fresh: usize,
    /// One more than the index of an emptied slot, whose `next` continues the list; or zero.
    emptied: usize,
}

/// Keeps a value alive.
pub struct Use<'t, T, const N: usize> {
    table: &'t Table<T, N>,
    slot: &'t Slot<T>,
    handle: u64,
}

/// The page of slot `index`, and its place there.
#[inline(always)]
pub(super) fn locate(index: usize) -> (usize, usize) {
    let page = (index / FIRST_PAGE + 1).ilog2() as usize;
    (page, index + FIRST_PAGE - (FIRST_PAGE << page))
}

impl<T, const N: usize> Table<T, N> {
    pub const fn new() -> Self {
        assert!(N <= MOST_HANDLES);
        Self {
            pages: [const { AtomicPtr::new(std::ptr::null_mut()) }; PAGES],
            vacancies: Mutex::new(Vacancies { fresh: 0, emptied: 0 }),
            slots: PhantomData,
        }
    }

    /// `None` if its page has not been made.
    #[inline(always)]
    fn slot(&self, index: usize) -> Option<&Slot<T>> {
        // Most processes have only the first page.
        if index < FIRST_PAGE { self.slot_at(0, index) } else { self.later_slot(index) }
    }

    #[inline(never)]
    fn later_slot(&self, index: usize) -> Option<&Slot<T>> {
        let (page, place) = locate(index);
        self.slot_at(page, place)
    }

    #[inline(always)]
    fn slot_at(&self, page: usize, place: usize) -> Option<&Slot<T>> {
        // Pairs with the release in `take_vacancy`.
        let start = NonNull::new(self.pages[page].load(Acquire))?;
        // SAFETY: a page has `FIRST_PAGE << page` slots, which is more than `place`, and is never freed.
        Some(unsafe { start.add(place).as_ref() })
    }

    fn take_vacancy(&self) -> Option<usize> {
        let mut vacancies = self.vacancies.lock();
        if let Some(index) = vacancies.emptied.checked_sub(1) {
            vacancies.emptied = self.slot(index)?.next.load(Relaxed);
            return Some(index);
        }
        let index = Some(vacancies.fresh).filter(|index| *index < N)?;
        if let (page, 0) = locate(index) {
            let layout = Layout::array::<Slot<T>>(FIRST_PAGE << page).ok()?;
            // SAFETY: the size is not zero.
            let start = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) })?;
            self.pages[page].store(start.as_ptr().cast(), Release);
        }
        vacancies.fresh += 1;
        Some(index)
    }

    /// Returns `None` if the table is full, or has no memory to grow.
    pub fn insert(&self, value: T) -> Option<Use<'_, T, N>> {
        let index = without_fork(|| self.take_vacancy())?;
        let slot = self.slot(index)?;
        // SAFETY: the slot is empty, and taking its index made it ours.
        unsafe { (*slot.value.get()).write(value) };
        // Pairs with the acquire in `get`. An addition keeps the counts of stale look-ups.
        let state = slot.state.fetch_add(FULL | OPEN | 1, Release);
        Some(Use { table: self, slot, handle: MARK | (state & GENERATION) | index as u64 })
    }

    /// Returns `None` unless `handle` is open.
    #[inline(always)]
    pub fn get(&self, handle: u64) -> Option<Use<'_, T, N>> {
        let index = handle as usize % MOST_HANDLES;
        let slot = self.slot(index)?;
        let state = slot.state.fetch_add(1, Acquire);
        // Made first: dropping it takes the count back if the handle is refused.
        let counted = Use { table: self, slot, handle };
        (state & OPEN != 0 && (state ^ handle) < GENERATION_STEP).then_some(counted)
    }

    /// Drops the value of a closed slot whose state was just seen to be `idle`.
    #[cold]
    #[inline(never)]
    fn empty(&self, slot: &Slot<T>, index: usize, idle: u64) {
        let next = ((idle & GENERATION) + GENERATION_STEP) & GENERATION;
        // Pairs with the release that ends each use. If a stale look-up is being counted, this
        // fails, and that look-up comes here in its turn.
        if slot.state.compare_exchange(idle, next, Acquire, Relaxed).is_ok() {
            // SAFETY: the slot was full, had no use, and only one exchange can have succeeded.
            let value = unsafe { (*slot.value.get()).assume_init_read() };
            without_fork(|| {
                let emptied = &mut self.vacancies.lock().emptied;
                slot.next.store(std::mem::replace(emptied, index + 1), Relaxed);
            });
            drop(value);
        }
    }
}

impl<T, const N: usize> Use<'_, T, N> {
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// Refuses the handle from now on. Returns false if it was already closed.
    pub fn refuse(&self) -> bool {
        // The end of this use is the release.
        self.slot.state.fetch_and(!OPEN, Relaxed) & OPEN != 0
    }

    /// As [`refuse`](Self::refuse), and then gives other uses a moment to end.
    pub fn close(self) -> bool {
        let (was_open, state, start) = (self.refuse(), &self.slot.state, Instant::now());
        while was_open && state.load(Relaxed) & USES > 1 && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_micros(50));
        }
        was_open
    }
}

impl<T, const N: usize> Clone for Use<'_, T, N> {
    fn clone(&self) -> Self {
        self.slot.state.fetch_add(1, Relaxed);
        Self { ..*self }
    }
}

impl<T, const N: usize> Deref for Use<'_, T, N> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the slot was full when this use was counted, and is not emptied while it is.
        unsafe { (*self.slot.value.get()).assume_init_ref() }
    }
}

impl<T, const N: usize> Drop for Use<'_, T, N> {
    #[inline(always)]
    fn drop(&mut self) {
        let state = self.slot.state.fetch_sub(1, Release) - 1;
        if state & OPEN == 0 && state & (FULL | USES) == FULL {
            self.table.empty(self.slot, self.handle as usize % MOST_HANDLES, state);
        }
    }
}
