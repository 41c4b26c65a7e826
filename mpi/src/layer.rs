//! The layer's state, from `MPI_Init` to `MPI_Finalize`, and which communicators it takes.

use crate::abi::{Handle, Word};
use crate::collrs::{Collrs, setting, warn};
use crate::communicators::{Communicator, Communicators, Entry, Status};
use crate::counts::{Counts, Reason};
use crate::datatypes::Datatypes;
use crate::formation::Pool;
use crate::mpi::{Mpi, no_copy};
use crate::operators::Operators;
use crate::requests::Started;
use std::ffi::{CString, c_int};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{fs, ptr};

/// After so many calls, a communicator has made up for an init.
const MANY_CALLS: u64 = 2048;
/// How many children of `MPI_COMM_WORLD` are taken before they are used.
const WELCOMES: u8 = 16;

/// The values of `COLLRS_MPI`. The least of the ranks' applies.
const MODES: [&str; 3] = ["off", "host", "all"];
const OFF: u64 = 0;
const HOST: u64 = 1;

static LAYER: AtomicPtr<Layer> = AtomicPtr::new(ptr::null_mut());
/// Whether the program has called `MPI_Init`, or has been told that it has not.
static IS_EXPLAINED: AtomicBool = AtomicBool::new(false);

pub struct Layer {
    pub mpi: Mpi,
    pub collrs: Collrs,
    pub datatypes: Datatypes,
    pub operators: Operators,
    pub started: Started,
    pub communicators: Communicators,
    /// Only under `COLLRS_STATS`.
    pub counts: Option<Box<Counts>>,
    pool: Pool,
    mode: u64,
    /// The host of each rank of `MPI_COMM_WORLD`.
    hosts: Vec<u64>,
}

/// The layer, while the MPI is initialised and one that we know.
#[inline(always)]
pub fn get() -> Option<&'static Layer> {
    // SAFETY: a layer is never freed.
    unsafe { LAYER.load(Acquire).as_ref() }
}

/// The same for processes that can share memory through collrs.
fn host() -> u64 {
    let mut hasher = DefaultHasher::new();
    let files =
        ["hostname", "random/boot_id"].map(|it| fs::read(format!("/proc/sys/kernel/{it}")).ok());
    (setting("COLLRS_HOSTID"), files, fs::read_link("/proc/self/ns/net").ok()).hash(&mut hasher);
    hasher.finish()
}

/// Says once, from the first rank, why all collectives are passed on.
fn step_aside(why: &str) {
    // The MPI cannot be asked for the rank.
    let names = ["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"];
    if names.into_iter().find_map(setting).is_none_or(|rank| rank == "0") {
        warn(format_args!("collectives stay with {why}"));
    }
}

/// Runs `init`, the MPI's own, and then starts the layer.
pub fn start(init: impl FnOnce() -> c_int) -> c_int {
    static STARTED: Once = Once::new();
    IS_EXPLAINED.store(true, Release);
    let code = init();
    if code == 0 {
        STARTED.call_once(|| match Mpi::new() {
            // SAFETY: all ranks have just initialised the MPI.
            Ok(mpi) => unsafe { start_on(mpi) },
            Err(which) => step_aside(&format!("an MPI that collrs does not know: {which}")),
        });
    }
    code
}

/// Call this for a collective that finds no layer.
#[cold]
pub fn explain_absence() {
    if !IS_EXPLAINED.swap(true, Release) {
        step_aside(
            "the program's MPI until it calls MPI_Init: collrs does not serve sessions alone",
        );
    }
}

unsafe fn start_on(mpi: Mpi) {
    let (world, byte) = (mpi.abi.world, mpi.abi.byte);
    let text = setting("COLLRS_MPI").unwrap_or_else(|| MODES[HOST as usize].into());
    let mode = MODES.iter().position(|mode| text.eq_ignore_ascii_case(mode));
    let collrs = Collrs::load();
    // SAFETY: the handles are predefined, all ranks are here, and the buffers have the sizes given.
    unsafe {
        if mode.is_none() {
            let text = format!("COLLRS_MPI is {text:?}; expected host, all or off");
            warn(format_args!("{text}"));
            mpi.raise(world, &text);
        }
        let own = [host(), mode.filter(|_| collrs.is_ok()).map_or(OFF, |mode| mode as u64)];
        let mut all = vec![[0_u64; 2]; mpi.position(world).1];
        let (from, to) = (own.as_ptr() as Word, all.as_mut_ptr() as Word);
        (mpi.call.allgather)(from, 16, byte, to, 16, byte, world);
        let collrs = match collrs {
            Ok(collrs) => collrs,
            Err(why) => {
                warn(format_args!("collectives stay with the program's MPI: {why}"));
                return mpi.finish();
            }
        };
        let (mut key, mut last) = (0, 0);
        (mpi.call.comm_key)(no_copy, release, &mut key, 0);
        // `MPI_Finalize` begins by deleting this communicator's attributes, the first one last.
        (mpi.call.comm_key)(no_copy, finish, &mut last, 0);
        (mpi.call.comm_set)(mpi.abi.own, last, 0);
        let layer = &*Box::leak(Box::new(Layer {
            datatypes: Datatypes::new(&mpi),
            operators: Operators::new(&mpi.abi),
            started: Started::default(),
            communicators: Communicators::new(key),
            counts: setting("COLLRS_STATS").map(|_| Box::default()),
            pool: Pool::default(),
            mode: all.iter().map(|[_, mode]| *mode).min().unwrap_or(OFF),
            hosts: all.iter().map(|[host, _]| *host).collect(),
            mpi,
            collrs,
        }));
        if let Ok(state) = layer.communicators.find(&layer.mpi, world) {
            layer.consider(world, state, true);
            state.welcomes = WELCOMES;
        }
        LAYER.store((&raw const *layer).cast_mut(), Release);
    }
}

unsafe extern "C" fn release(_: Word, _: c_int, entry: Word, _: Word) -> c_int {
    let Some(layer) = get() else { return 0 };
    // SAFETY: the attribute's value is an entry, whose communicator is being freed.
    let formed = unsafe { layer.communicators.release(&layer.mpi, &*(entry as *const Entry)) };
    if let Some(formed) = formed {
        layer.pool.keep(formed);
    }
    0
}

unsafe extern "C" fn finish(_: Word, _: c_int, _: Word, _: Word) -> c_int {
    let Some(layer) = get() else { return 0 };
    LAYER.store(ptr::null_mut(), Release);
    let collrs = &layer.collrs;
    // SAFETY: no other thread is in an MPI call, and collrs gets valid pointers.
    unsafe {
        // The first is that of `MPI_COMM_WORLD`, if that was taken.
        let formed = layer.communicators.release_all();
        if let Some(counts) = &layer.counts {
            let mut solitary = 0;
            let holder = formed.first().map(|first| first.comm).unwrap_or_else(|| {
                (collrs.init_all)(&mut solitary, 1, ptr::null());
                solitary
            });
            for (name, value) in counts.statistics() {
                let name = CString::new(name).unwrap_or_default();
                (collrs.add_statistic)(holder, name.as_ptr(), value);
            }
            (collrs.destroy)(solitary);
        }
        formed.into_iter().for_each(|formed| formed.destroy(&layer.mpi, collrs));
    }
    layer.pool.trim(&layer.mpi, collrs, 0);
    layer.mpi.finish();
    0
}

impl Layer {
    /// Takes the first few children of a communicator at once. Any other is taken in its first
    /// collective, where ranks wait for each other in the MPI, and no warning or query can see them.
    ///
    /// All ranks of `parent` call this, with the null handle if they have no `child`.
    pub unsafe fn welcome(&self, parent: Handle, child: Handle) {
        // SAFETY: this is a collective call on both.
        let find = |comm| unsafe { self.communicators.find(&self.mpi, comm) };
        let Ok(Communicator { welcomes: left @ 1.., .. }) = find(parent) else { return };
        *left -= 1;
        if let Ok(state) = find(child) {
            state.welcomes = *left / 4;
            // SAFETY: as above.
            unsafe { self.consider(child, state, false) };
        }
    }

    /// Counts a call on a new communicator, and takes the communicator if it is time.
    ///
    /// Once the process has made many inits, calls are passed on until they would make up for
    /// another, unless collrs `is_needed` for their bits.
    #[cold]
    pub unsafe fn consider(&self, comm: Handle, state: &mut Communicator, is_needed: bool) {
        let Status::New { calls, next_try } = &mut state.status else { return };
        if self.mode == OFF {
            return state.status = Status::PassedOn(Reason::Off);
        }
        *calls += 1;
        if calls < next_try && !is_needed {
            return;
        }
        *next_try = (32 * *calls).max(64);
        let is_needed = is_needed || *calls >= MANY_CALLS;
        let host = |rank: &c_int| self.hosts[*rank as usize];
        // SAFETY: `comm` is valid, and all its ranks are in this call.
        let outcome = match unsafe { self.mpi.world_ranks(comm, state.size) } {
            // Those processes may not have the layer.
            None => Err(Reason::OtherJob),
            Some(all) if self.mode == HOST && all.iter().any(|it| host(it) != host(&all[0])) => {
                Err(Reason::Hosts)
            }
            // SAFETY: as above.
            Some(all) => unsafe {
                self.pool.obtain((&self.mpi, &self.collrs), comm, (state.rank, all), is_needed)
            },
        };
        match outcome {
            Ok(formed) => state.status = Status::Taken(formed),
            Err(Reason::New) => {}
            Err(reason) => state.status = Status::PassedOn(reason),
        }
    }
}
