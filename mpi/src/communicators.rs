//! What the layer knows of each MPI communicator.
//!
//! That is an attribute of the communicator, as its handle is used again straight after a free. A
//! table in front of the attribute makes the lookup cheap.

use crate::abi::{Handle, slot};
use crate::counts::Reason;
use crate::failures::Origin;
use crate::formation::Formed;
use crate::mpi::Mpi;
use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};

const SLOT_BITS: u32 = 10;

/// A communicator that this thread is freeing, and the one in whose callback that happens.
struct Freeing(Handle, *const Freeing);

thread_local! {
    static FREEING: Cell<*const Freeing> = const { Cell::new(std::ptr::null()) };
}

// A tag of its own is quicker to read.
#[repr(u8)]
pub enum Status {
    Taken(Formed),
    PassedOn(Reason),
    /// It has had `calls` collectives. Its ranks look for a collrs communicator at call `next_try`.
    New {
        calls: u64,
        next_try: u64,
    },
}

pub struct Communicator {
    pub rank: usize,
    pub size: usize,
    pub status: Status,
    /// From its first non-blocking call on.
    pub origin: Option<Arc<Origin>>,
    /// How many more of its children are taken as soon as they are made. It is the same on all ranks.
    pub welcomes: u8,
}

/// It is never freed, as another thread may find it in the table at any time.
pub struct Entry {
    /// Zero while it is not in use.
    handle: AtomicUsize,
    state: UnsafeCell<Communicator>,
}

// SAFETY: MPI lets one thread at a time make a collective call on a communicator, or free it.
unsafe impl Sync for Entry {}

pub struct Communicators {
    key: c_int,
    table: [AtomicPtr<Entry>; 1 << SLOT_BITS],
    all: Mutex<Vec<&'static Entry>>,
    unused: Mutex<Vec<&'static Entry>>,
}

impl Communicators {
    /// The attribute `key` must call `release` when it is deleted.
    pub fn new(key: c_int) -> Self {
        let table = [const { AtomicPtr::new(std::ptr::null_mut()) }; 1 << SLOT_BITS];
        Self { key, table, all: Mutex::default(), unused: Mutex::default() }
    }

    /// The state of `comm`, for the length of one collective call.
    #[inline(always)]
    pub unsafe fn find<'a>(&self, mpi: &Mpi, comm: Handle) -> Result<&'a mut Communicator, Reason> {
        // SAFETY: this thread alone is using the entry of `comm`.
        unsafe {
            Ok(&mut *self.cached(comm).map_or_else(|| self.look_up(mpi, comm), Ok)?.state.get())
        }
    }

    /// Runs `free`, the MPI's call that frees `comm`, and passes on the collectives that the
    /// program's attribute callbacks make on it. Our attribute may be gone by then, on some ranks,
    /// and a new one would outlive the communicator.
    pub fn freeing(&self, comm: Handle, free: impl FnOnce() -> c_int) -> c_int {
        let freeing = Freeing(comm, FREEING.get());
        FREEING.set(&freeing);
        self.table[slot(comm, SLOT_BITS)].store(std::ptr::null_mut(), Release);
        let code = free();
        FREEING.set(freeing.1);
        code
    }

    /// The state of `comm`, if the table has it.
    #[inline(always)]
    pub unsafe fn known<'a>(&self, comm: Handle) -> Option<&'a Communicator> {
        // SAFETY: this thread alone is using the entry of `comm`.
        self.cached(comm).map(|entry| unsafe { &*entry.state.get() })
    }

    #[inline(always)]
    fn cached(&self, comm: Handle) -> Option<&'static Entry> {
        // SAFETY: entries are never freed.
        let entry = unsafe { self.table[slot(comm, SLOT_BITS)].load(Acquire).as_ref() }?;
        (entry.handle.load(Acquire) == comm && comm != 0).then_some(entry)
    }

    #[cold]
    unsafe fn look_up(&self, mpi: &Mpi, comm: Handle) -> Result<&'static Entry, Reason> {
        // SAFETY: each lies in a call of `freeing` that has not returned.
        let at = |freeing: *const Freeing| unsafe { freeing.as_ref() };
        if std::iter::successors(at(FREEING.get()), |it| at(it.1)).any(|it| it.0 == comm) {
            return Err(Reason::Freed);
        }
        let (mut value, mut is_known) = (0, 0);
        // SAFETY: the MPI refuses a bad handle, and the attribute's value is an entry.
        let entry = unsafe {
            let is_null = comm == mpi.abi.comm_null || comm == 0;
            if is_null || (mpi.call.comm_get)(comm, self.key, &mut value, &mut is_known) != 0 {
                return Err(Reason::Argument);
            }
            if is_known == 0 { self.add(mpi, comm) } else { &*(value as *const Entry) }
        };
        self.table[slot(comm, SLOT_BITS)].store((&raw const *entry).cast_mut(), Release);
        Ok(entry)
    }

    unsafe fn add(&self, mpi: &Mpi, comm: Handle) -> &'static Entry {
        let mut is_inter = 0;
        // SAFETY: `comm` is valid, and no other thread uses the state of an unused entry.
        unsafe {
            (mpi.call.is_inter)(comm, &mut is_inter);
            let (rank, size) = mpi.position(comm);
            let status = match (is_inter, size) {
                (0, 1) => Status::PassedOn(Reason::OneRank),
                (0, _) => Status::New { calls: 0, next_try: 1 },
                _ => Status::PassedOn(Reason::Intercommunicator),
            };
            let state = Communicator { rank, size, status, origin: None, welcomes: 0 };
            let unused = self.unused.lock().unwrap().pop();
            let entry = if let Some(entry) = unused {
                *entry.state.get() = state;
                entry
            } else {
                let entry = &*Box::leak(Box::new(Entry { handle: 0.into(), state: state.into() }));
                self.all.lock().unwrap().push(entry);
                entry
            };
            entry.handle.store(comm, Release);
            (mpi.call.comm_set)(comm, self.key, &raw const *entry as usize);
            entry
        }
    }

    /// Forgets a communicator that is being freed, and gives what served it.
    pub unsafe fn release(&self, mpi: &Mpi, entry: &'static Entry) -> Option<Formed> {
        // SAFETY: no call is using the communicator, which is being freed.
        unsafe {
            if let Some(origin) = (*entry.state.get()).origin.take() {
                origin.release(mpi);
            }
        }
        // SAFETY: no call is using the communicator.
        let formed = unsafe { entry.clear() };
        self.unused.lock().unwrap().push(entry);
        formed
    }

    /// Forgets all, when the MPI ends.
    pub unsafe fn release_all(&self) -> Vec<Formed> {
        // SAFETY: no call is running.
        self.all.lock().unwrap().iter().filter_map(|entry| unsafe { entry.clear() }).collect()
    }
}

impl Entry {
    unsafe fn clear(&self) -> Option<Formed> {
        self.handle.store(0, Release);
        // SAFETY: no call is using the communicator.
        let status = unsafe { &mut (*self.state.get()).status };
        match std::mem::replace(status, Status::PassedOn(Reason::Off)) {
            Status::Taken(formed) => Some(formed),
            _ => None,
        }
    }
}
