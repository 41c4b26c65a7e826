//! Makes the collrs communicator that serves an MPI communicator, or finds one to use again.
//!
//! An init costs as much as thousands of small calls, and a split as some twenty. So each init also
//! gives a parent, which serves no calls, and from which later communicators with the same members
//! are split. And when the program frees a communicator, ours is kept for the next such one.

use crate::abi::Handle;
use crate::collrs::{Collrs, Combine, Comm, Config, UniqueId, warn};
use crate::counts::Reason;
use crate::loader::has_gpu_driver;
use crate::mpi::Mpi;
use crate::progress::with_progress;
use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// How many idle communicators are kept, and how many parents.
const KEPT: usize = 64;
/// How many inits and splits a process makes before it needs a reason.
const INITS: usize = 64;
const SPLITS: usize = 1024;

/// A collrs communicator.
pub struct Formed {
    pub comm: Comm,
    /// The same on all its ranks.
    identity: u64,
    children: u64,
    /// Its ranks in `MPI_COMM_WORLD`.
    members: Vec<c_int>,
    /// The custom operators made on it, by their functions' addresses.
    operators: Vec<(usize, c_int)>,
    pub has_failed: bool,
}

impl Formed {
    fn new(comm: Comm, identity: impl Hash, members: Vec<c_int>) -> Self {
        let mut hasher = DefaultHasher::new();
        identity.hash(&mut hasher);
        let identity = hasher.finish();
        Self { comm, identity, children: 0, members, operators: Vec::new(), has_failed: false }
    }

    /// A new communicator with the same ranks. All of them call this, in a collective on `comm`, and
    /// get the same outcome.
    unsafe fn split(
        &mut self,
        (mpi, collrs): (&Mpi, &Collrs),
        comm: Handle,
        name: &CStr,
    ) -> Option<Self> {
        let (mut child, config) = (0, Config::named(name));
        self.children += 1;
        // SAFETY: the handles are live, and the child's place outlasts the split.
        unsafe {
            let split = || (collrs.split)(self.comm, 0, 0, &mut child, &config);
            let result = with_progress(mpi, collrs, split);
            let mut all_have =
                [collrs.complete(self.comm, result, || _ = mpi.progress()).is_ok().into()];
            mpi.and(comm, &mut all_have);
            if all_have == [0] {
                (collrs.destroy)(child);
                self.has_failed = true;
                return None;
            }
        }
        Some(Self::new(child, (self.identity, self.children), self.members.clone()))
    }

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

/// Communicators that no call is using. The most recently used is last.
#[derive(Default)]
struct Unused(Mutex<VecDeque<Formed>>);

impl Unused {
    fn add(&self, formed: Formed) {
        self.0.lock().unwrap().push_back(formed);
    }

    /// Takes out this rank's offer for a communicator with these members.
    fn offer(&self, collrs: &Collrs, members: &[c_int]) -> Option<Formed> {
        let mut all = self.0.lock().unwrap();
        let fits = |it: &Formed| it.members == members && !it.has_failed && it.works(collrs);
        all.iter().rposition(fits).and_then(|at| all.remove(at))
    }

    /// Gives `offer`, if the ranks' vote says that all made it.
    ///
    /// Ranks free their communicators at different times, so their offers may differ. The and of
    /// the identities and that of their complements are opposite only if all are equal.
    fn if_common(&self, offer: Option<Formed>, [ones, zeros]: [u64; 2]) -> Option<Formed> {
        if ones == !zeros {
            return offer;
        }
        self.0.lock().unwrap().push_front(offer?);
        None
    }

    /// Destroys the failed communicators, and the oldest beyond `most`.
    fn trim(&self, mpi: &Mpi, collrs: &Collrs, most: usize) {
        let mut all = self.0.lock().unwrap();
        let (mut old, good): (VecDeque<_>, _) = all.drain(..).partition(|it| it.has_failed);
        *all = good;
        let excess = all.len().saturating_sub(most);
        old.extend(all.drain(..excess));
        drop(all);
        old.into_iter().for_each(|formed| formed.destroy(mpi, collrs));
    }
}

#[derive(Default)]
pub struct Pool {
    idle: Unused,
    parents: Unused,
    inits: AtomicUsize,
    splits: AtomicUsize,
    has_warned: AtomicBool,
}

/// What collrs's messages call `comm`.
fn name(mpi: &Mpi, comm: Handle, members: &[c_int]) -> CString {
    let name = match members {
        _ if comm == mpi.abi.world => "MPI_COMM_WORLD".into(),
        few if few.len() <= 8 => format!("of world ranks {few:?}"),
        many => format!("of {} world ranks from {}", many.len(), many[0]),
    };
    CString::new(name).unwrap_or_default()
}

impl Pool {
    /// This may run inside the idle hook, so it leaves collrs alone.
    pub fn keep(&self, formed: Formed) {
        self.idle.add(formed);
    }

    pub fn trim(&self, mpi: &Mpi, collrs: &Collrs, most: usize) {
        self.idle.trim(mpi, collrs, most);
        self.parents.trim(mpi, collrs, most);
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
        let idle = self.idle.offer(collrs, &members);
        // It is for an init to report a driver that has been loaded since.
        let wants_parent = idle.is_some() || !has_gpu_driver();
        let parent = wants_parent.then(|| self.parents.offer(collrs, &members)).flatten();
        let words = |offer: &Option<Formed>| {
            offer.as_ref().map_or([0, 0], |it| [it.identity, !it.identity])
        };
        let may = |made: &AtomicUsize, most| u64::from(is_needed || made.load(Relaxed) < most);
        let limits = [may(&self.inits, INITS), may(&self.splits, SPLITS)];
        let mut vote = [words(&idle), words(&parent), limits].map(|it| it.map(u64::to_ne_bytes));
        // SAFETY: `comm` is valid, and all its ranks are here.
        unsafe { mpi.and(comm, vote.as_flattened_mut().as_flattened_mut()) };
        let [on_idle, on_parent, [may_init, may_split]] = vote.map(|it| it.map(u64::from_ne_bytes));
        let mut parent = self.parents.if_common(parent, on_parent);
        let outcome = match (self.idle.if_common(idle, on_idle), &mut parent) {
            (Some(idle), _) => Ok(idle),
            (None, Some(parent)) if may_split != 0 => {
                self.splits.fetch_add(1, Relaxed);
                self.trim(mpi, collrs, KEPT);
                // SAFETY: as above.
                unsafe { parent.split((mpi, collrs), comm, &name(mpi, comm, &members)) }
                    .ok_or(Reason::New)
            }
            (None, None) if may_init != 0 => {
                self.inits.fetch_add(1, Relaxed);
                self.trim(mpi, collrs, KEPT);
                // SAFETY: as above.
                let mut formed = unsafe { self.init(mpi, collrs, comm, rank, members) }?;
                // SAFETY: as above, and the program has made no call on it.
                parent = unsafe { formed.split((mpi, collrs), comm, c"parent for MPI") };
                if formed.has_failed {
                    self.keep(formed);
                    return Err(Reason::NotFormed);
                }
                Ok(formed)
            }
            (None, _) => Err(Reason::New),
        };
        parent.into_iter().for_each(|parent| self.parents.add(parent));
        outcome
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
        let name = name(mpi, comm, &members);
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
            let joined = collrs.complete(ours, result, || _ = mpi.progress());
            let mut all_joined = [joined.is_ok().into()];
            mpi.and(comm, &mut all_joined);
            if all_joined == [0] {
                (collrs.destroy)(ours);
                return Err(give_up(Reason::NotFormed, joined.err().as_deref()));
            }
            Ok(Formed::new(ours, id.0, members))
        }
    }
}
