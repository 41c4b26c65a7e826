//! Makes the collrs communicator that serves an MPI communicator, or finds one to use again.
//!
//! An init costs as much as a thousand small calls. So when the program frees a communicator, ours
//! is kept for the next one that has the same members.

use crate::abi::Handle;
use crate::collrs::{Collrs, Combine, Comm, Config, UniqueId, warn};
use crate::counts::Reason;
use crate::loader::has_gpu_driver;
use crate::mpi::Mpi;
use crate::progress::with_progress;
use std::collections::VecDeque;
use std::ffi::{CString, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// How many idle communicators are kept, and how many inits a process makes before it needs a reason.
const KEPT: usize = 64;

/// A collrs communicator.
pub struct Formed {
    pub comm: Comm,
    /// The same on all its ranks.
    identity: u64,
    /// Its ranks in `MPI_COMM_WORLD`.
    members: Vec<c_int>,
    /// The custom operators made on it, by their functions' addresses.
    operators: Vec<(usize, c_int)>,
    pub has_failed: bool,
}

impl Formed {
    pub fn operator(
        &mut self,
        collrs: &Collrs,
        combine: Combine,
        size: usize,
    ) -> Result<c_int, String> {
        if let Some((_, op)) = self.operators.iter().find(|(key, _)| *key == combine as usize) {
            return Ok(*op);
        }
        let mut op = 0;
        // SAFETY: `combine` takes elements of `size` bytes, and no context.
        collrs.check(unsafe { (collrs.create_op)(&mut op, combine, 0, size, self.comm) })?;
        self.operators.push((combine as usize, op));
        Ok(op)
    }

    pub fn works(&self, collrs: &Collrs) -> bool {
        let mut state = 0;
        // SAFETY: the handle is live.
        unsafe { (collrs.async_error)(self.comm, &mut state) == 0 && state == 0 }
    }

    pub fn destroy(self, mpi: &Mpi, collrs: &Collrs) {
        // SAFETY: no call is using the handle. It waits for those that were started.
        let result = with_progress(mpi, collrs, || unsafe { (collrs.destroy)(self.comm) });
        // A mismatch in the last calls may show only now.
        if let (Err(text), false) = (collrs.check(result), self.has_failed) {
            warn(format_args!("{text}"));
        }
    }
}

#[derive(Default)]
pub struct Pool {
    /// The most recently used is last.
    idle: Mutex<VecDeque<Formed>>,
    inits: AtomicUsize,
    has_warned: AtomicBool,
}

impl Pool {
    /// This may run inside the idle hook, so it leaves collrs alone.
    pub fn keep(&self, formed: Formed) {
        self.idle.lock().unwrap().push_back(formed);
    }

    /// Destroys the failed communicators, and the oldest beyond `most`.
    pub fn trim(&self, mpi: &Mpi, collrs: &Collrs, most: usize) {
        let mut idle = self.idle.lock().unwrap();
        let (mut old, good): (VecDeque<_>, _) = idle.drain(..).partition(|it| it.has_failed);
        *idle = good;
        let excess = idle.len().saturating_sub(most);
        old.extend(idle.drain(..excess));
        drop(idle);
        old.into_iter().for_each(|formed| formed.destroy(mpi, collrs));
    }

    /// A communicator for `comm`, all of whose ranks call this and get the same outcome. Unless it
    /// `is_needed`, a process that has made many declines to make another.
    pub unsafe fn obtain(
        &self,
        (mpi, collrs): (&Mpi, &Collrs),
        comm: Handle,
        (rank, members): (usize, Vec<c_int>),
        is_needed: bool,
    ) -> Result<Formed, Reason> {
        let offer = {
            let mut idle = self.idle.lock().unwrap();
            let fits = idle.iter().rposition(|it| it.members == members && it.works(collrs));
            fits.and_then(|at| idle.remove(at))
        };
        // Ranks free their communicators at different times, so their offers may differ. The and of
        // the identities and that of their complements are opposite only if all are equal.
        let identity = offer.as_ref().map(|offer| offer.identity);
        let words = identity.map_or([0, 0], |identity| [identity, !identity]);
        let may_init = is_needed || self.inits.load(Relaxed) < KEPT;
        let mut vote = [words[0], words[1], may_init.into()].map(u64::to_ne_bytes);
        // SAFETY: `comm` is valid, and all its ranks are here.
        unsafe { mpi.and(comm, vote.as_flattened_mut()) };
        let [ones, zeros, may_init] = vote.map(u64::from_ne_bytes);
        match offer {
            Some(offer) if ones == !zeros => return Ok(offer),
            Some(offer) => self.idle.lock().unwrap().push_front(offer),
            None => {}
        }
        if may_init == 0 {
            return Err(Reason::New);
        }
        self.inits.fetch_add(1, Relaxed);
        self.trim(mpi, collrs, KEPT);
        // SAFETY: as above.
        unsafe { self.init(mpi, collrs, comm, rank, members) }
    }

    unsafe fn init(
        &self,
        mpi: &Mpi,
        collrs: &Collrs,
        comm: Handle,
        rank: usize,
        members: Vec<c_int>,
    ) -> Result<Formed, Reason> {
        let give_up = |reason, why: Option<&str>| {
            if let Some(why) = why.filter(|_| !self.has_warned.swap(true, Relaxed)) {
                warn(format_args!("collectives stay with the program's MPI: {why}"));
            }
            reason
        };
        let name = match members.as_slice() {
            _ if comm == mpi.abi.world => "MPI_COMM_WORLD".into(),
            few @ [_, _, ..] if few.len() <= 8 => format!("of world ranks {few:?}"),
            many => format!("of {} world ranks from {}", many.len(), many[0]),
        };
        let name = CString::new(name).unwrap_or_default();
        let mut id = UniqueId([u8::MAX; 128]);
        let has_gpu = has_gpu_driver();
        // SAFETY: `comm` is valid, all its ranks are here, and collrs gets valid pointers.
        unsafe {
            let made = if rank == 0 && !has_gpu {
                collrs.check((collrs.unique_id)(&mut id))
            } else {
                Ok(())
            };
            let mut message = [&id.0[..], &[(!has_gpu).into(), made.is_ok().into()]].concat();
            mpi.and(comm, &mut message);
            id.0.copy_from_slice(&message[..128]);
            if message[128] == 0 {
                let why = "a rank has loaded a GPU's driver, so its buffers may be on a device";
                return Err(give_up(Reason::Gpu, (rank == 0).then_some(why)));
            } else if message[129] == 0 {
                return Err(give_up(Reason::NotFormed, made.err().as_deref()));
            }
            let (mut ours, size, config) = (0, members.len() as c_int, Config::named(&name));
            let result = with_progress(mpi, collrs, || {
                (collrs.init_rank)(&mut ours, size, id, rank as c_int, &config)
            });
            let joined = collrs.complete(ours, result, || mpi.progress());
            let mut all_joined = [joined.is_ok().into()];
            mpi.and(comm, &mut all_joined);
            if all_joined == [0] {
                (collrs.destroy)(ours);
                return Err(give_up(Reason::NotFormed, joined.err().as_deref()));
            }
            let mut hasher = DefaultHasher::new();
            id.0.hash(&mut hasher);
            let identity = hasher.finish();
            Ok(Formed { comm: ours, identity, members, operators: Vec::new(), has_failed: false })
        }
    }
}
