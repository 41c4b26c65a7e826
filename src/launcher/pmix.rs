//! A client of PMIx, through the library that comes with the launcher.
//!
//! While an MPI library is connected, we share its connection. Otherwise a short-lived child asks,
//! which an abort can kill. This process must not stay connected: Open MPI's `MPI_Init` would skip
//! `PMIx_Init`, and never learn its own name.
//!
//! The ranks' keys go through the launcher's name service, which forgets a value once it is read.
//! Slurm has none, so there they go with a fence.

use super::ancestors;
use super::exchange::{self, Offer, Shared};
use crate::error::{Error, Result};
use crate::os::fork::{self, PerProcess};
use crate::os::{helper, sync::Mutex};
use serde::{Deserialize, Serialize};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::DirEntry;
use std::os::fd::RawFd;
use std::os::unix::fs::FileTypeExt;
use std::ptr::{null, null_mut};
use std::time::Duration;

const LIBRARY: &str = "libpmix.so.2";
/// How the name of a job under `srun --mpi=pmix` starts.
pub const SLURMS_NAMESPACE: &str = "slurm.pmix.";
const HANG_UP_DELAY: Duration = Duration::from_millis(150);
const ALL_RANKS: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const BOOL_TYPE: u16 = 1;
const STRING_TYPE: u16 = 3;
const UINT32_TYPE: u16 = 14;
const PERSISTENCE_TYPE: u16 = 30;
const UNTIL_FIRST_READ: u8 = 1;
const TIMED_OUT: c_int = -24;

/// What the launcher says of the job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Answer {
    pub size: usize,
    pub is_on_one_host: bool,
    pub shared: Shared,
}

/// The answer with keys, which serves all the inits of this process.
static KNOWN: PerProcess<Mutex<Option<Answer>>> = PerProcess::new();

/// Asks about the job. With an `offer`, the ranks of a job on several hosts also exchange keys, and
/// all must call this. `directory` holds the launcher's libraries.
pub fn ask(directory: Option<&str>, offer: Option<Offer>) -> Result<Answer> {
    let mut known = KNOWN.get().lock();
    if let Some(answer) = &*known {
        return Ok(answer.clone());
    }
    let library = fork::above_stdio(|| Library::load(directory))?;
    // SAFETY: it takes no argument, and may be called at any time.
    let answer = if unsafe { (library.initialized)() } != 0 {
        library.converse(offer, false)
    } else {
        let converse = || library.converse(offer, true);
        helper::run(converse, offer.map_or(&|| Ok(()), |offer| offer.check))?
    }?;
    *known = offer.map(|_| answer.clone());
    Ok(answer)
}

/// This process's descriptors that are sockets.
fn sockets() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let is_socket =
        |it: &DirEntry| std::fs::metadata(it.path()).is_ok_and(|it| it.file_type().is_socket());
    entries.filter(is_socket).filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
}

/// Keeps the next bytes on `sockets` from PMIx for a moment, so that it hangs up later.
///
/// The server of PMIx 5.0.8 replies to a finalize, and only then, on another thread than the one that
/// reads, notes that the client has finalized. A client that hangs up in between counts as lost, and
/// from then on this host's fences wait for one rank too few, which hangs a later `MPI_Init`.
fn delay_next_reply(sockets: Vec<RawFd>) {
    let set_least_bytes = |fd: &RawFd, bytes: c_int| {
        let (value, size) = ((&raw const bytes).cast(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the value lives through the call, and the socket is PMIx's in the helper.
        unsafe { libc::setsockopt(*fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) };
    };
    let has_bytes = |fd: &RawFd| {
        let mut count: c_int = 0;
        // SAFETY: the request writes one integer.
        unsafe { libc::ioctl(*fd, libc::FIONREAD, &mut count) == 0 && count > 0 }
    };
    sockets.iter().for_each(|fd| set_least_bytes(fd, 4096));
    // If this fails, PMIx_Finalize gives up on the reply after two seconds.
    let _ = std::thread::Builder::new().spawn(move || {
        while !sockets.iter().any(has_bytes) {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(HANG_UP_DELAY);
        sockets.iter().for_each(|fd| set_least_bytes(fd, 1));
    });
}

pub fn has_shared() -> bool {
    KNOWN.get().lock().is_some()
}

pub fn is_installed() -> bool {
    fork::above_stdio(|| Library::load(None)).is_ok()
}

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    byte: u8,
    number: u32,
    string: *const c_char,
    largest: [usize; 3],
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn new(key: &str, kind: u16, data: Data) -> Self {
        Self { key: padded(key), flags: 0, value: Value { kind, data } }
    }
}

/// `pmix_pdata_t`.
#[repr(C)]
struct Published {
    publisher: Process,
    key: [u8; 512],
    value: Value,
}

fn padded(key: &str) -> [u8; 512] {
    std::array::from_fn(|at| key.as_bytes().get(at).filter(|_| at < 511).copied().unwrap_or(0))
}

impl Value {
    /// A string or a number, as text.
    ///
    /// # Safety
    /// PMIx has filled it in, so its kind says which field is set, and a string comes from `malloc`.
    unsafe fn into_text(self) -> Result<String> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kind {
                UINT32_TYPE => Ok(self.data.number.to_string()),
                STRING_TYPE if !self.data.string.is_null() => {
                    let text = CStr::from_ptr(self.data.string).to_string_lossy().into_owned();
                    libc::free(self.data.string.cast_mut().cast());
                    Ok(text)
                }
                kind => Err(Error::argument(format!("PMIx gave a value of type {kind}"))),
            }
        }
    }
}

struct Library {
    publish: unsafe extern "C" fn(*const Info, usize) -> c_int,
    lookup: unsafe extern "C" fn(&mut Published, usize, *const Info, usize) -> c_int,
    initialized: unsafe extern "C" fn() -> c_int,
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get:
        unsafe extern "C" fn(&Process, *const c_char, *const Info, usize, &mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::argument(format!("{call} returned {status}"))) }
}

impl Library {
    /// The copy that this process already has, else the launcher's, else the system's. It is never
    /// unloaded, because it may have registered exit handlers.
    #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
    fn load(directory: Option<&str>) -> Result<Self> {
        let open = |path: String, flags| {
            let path = CString::new(path).ok()?;
            // SAFETY: the path ends in a zero.
            let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags) };
            (!handle.is_null()).then_some(handle)
        };
        let handle = open(LIBRARY.into(), libc::RTLD_NOLOAD)
            .or_else(|| open(format!("{}/{LIBRARY}", directory?), 0))
            .or_else(|| open(ancestors::library(LIBRARY)?, 0))
            .or_else(|| open(LIBRARY.into(), 0))
            .ok_or_else(|| Error::argument(format!("{LIBRARY} cannot be loaded")))?;
        let symbol = |name: &CStr| -> Result<*mut c_void> {
            // SAFETY: the handle came from `dlopen`, and the name ends in a zero.
            let address = Some(unsafe { libc::dlsym(handle, name.as_ptr()) });
            let missing = || Error::argument(format!("{LIBRARY} lacks {name:?}"));
            address.filter(|address| !address.is_null()).ok_or_else(missing)
        };
        use std::mem::transmute;
        // SAFETY: the PMIx standard gives these functions these signatures.
        Ok(unsafe {
            Self {
                initialized: transmute(symbol(c"PMIx_Initialized")?),
                init: transmute(symbol(c"PMIx_Init")?),
                publish: transmute(symbol(c"PMIx_Publish")?),
                lookup: transmute(symbol(c"PMIx_Lookup")?),
                put: transmute(symbol(c"PMIx_Put")?),
                commit: transmute(symbol(c"PMIx_Commit")?),
                fence: transmute(symbol(c"PMIx_Fence")?),
                get: transmute(symbol(c"PMIx_Get")?),
                finalize: transmute(symbol(c"PMIx_Finalize")?),
            }
        })
    }

    /// `is_helper` says that the connection is our own, in a process that has no other work.
    fn converse(&self, offer: Option<Offer>, is_helper: bool) -> Result<Answer> {
        let earlier = is_helper.then(sockets);
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `own` is writable, and the list of options is empty. PMIx counts its users.
        check("PMIx_Init", unsafe { (self.init)(&mut own, null(), 0) })?;
        let answer = self.learn(&own, offer);
        if let Some(earlier) = earlier {
            delay_next_reply(sockets().into_iter().filter(|it| !earlier.contains(it)).collect());
        }
        // SAFETY: it pairs with the init.
        unsafe { (self.finalize)(null(), 0) };
        answer
    }

    fn learn(&self, own: &Process, offer: Option<Offer>) -> Result<Answer> {
        let get = |rank: u32, name: &str| self.get(&Process { rank, ..*own }, name);
        let size = get(ALL_RANKS, "pmix.job.size")?;
        let is_on_one_host = get(ALL_RANKS, "pmix.local.size")? == size;
        let size = size.parse().map_err(|_| Error::argument(format!("the size is {size:?}")))?;
        let job = String::from_utf8_lossy(&own.namespace).trim_end_matches('\0').to_owned();
        let (rank, text) = (own.rank as usize, exchange::encode(offer, "") + "\0");
        let is_slurm = job.starts_with(SLURMS_NAMESPACE);
        let mut shared = if offer.is_none() || is_on_one_host {
            Shared::default()
        } else if is_slurm {
            // A name keeps its first value, and an earlier program of this task may have put one.
            let mut names = (0..).map(|round: u32| format!("collrs.{round}"));
            let name = names.find(|name| get(own.rank, name).is_err()).unwrap_or_default();
            self.put_and_fence(&name, &text)?;
            exchange::collect(rank, size, |from| get(from as u32, &name))?
        } else {
            let name = |from: usize, to: usize| format!("collrs.{job}.{from}.{to}");
            let mut readers = 0..if rank == 0 { size } else { 1 };
            readers.try_for_each(|to| self.publish(&name(rank, to), &text))?;
            exchange::collect(rank, size, |from| self.lookup(&name(from, rank)))?
        };
        if shared.hosts.is_empty() && !is_slurm {
            shared.hosts.push(get(0, "pmix.hname")?);
        }
        Ok(Answer { size, is_on_one_host, shared })
    }

    /// Leaves `text`, which ends in a zero, for one reader.
    fn publish(&self, name: &str, text: &str) -> Result<()> {
        let entries = [
            Info::new(name, STRING_TYPE, Data { string: text.as_ptr().cast() }),
            Info::new("pmix.persist", PERSISTENCE_TYPE, Data { byte: UNTIL_FIRST_READ }),
        ];
        // SAFETY: the arguments live through the call, which copies them.
        check("PMIx_Publish", unsafe { (self.publish)(entries.as_ptr(), entries.len()) })
    }

    /// Waits until `name` has been published.
    fn lookup(&self, name: &str) -> Result<String> {
        let wait = Info::new("pmix.wait", BOOL_TYPE, Data { byte: 1 });
        let publisher = Process { namespace: [0; 256], rank: 0 };
        let value = Value { kind: 0, data: Data { largest: [0; 3] } };
        let mut found = Published { publisher, key: padded(name), value };
        // SAFETY: the arguments live through the call, which fills the value in if it succeeds.
        unsafe {
            let mut statuses = std::iter::repeat_with(|| (self.lookup)(&mut found, 1, &wait, 1));
            check("PMIx_Lookup", statuses.find(|status| *status != TIMED_OUT).unwrap_or(0))?;
            found.value.into_text()
        }
    }

    /// Puts `text`, which ends in a zero, and waits until all ranks have.
    fn put_and_fence(&self, name: &str, text: &str) -> Result<()> {
        let value = Value { kind: STRING_TYPE, data: Data { string: text.as_ptr().cast() } };
        let collect = Info::new("pmix.collect", BOOL_TYPE, Data { byte: 1 });
        // SAFETY: the arguments live through the calls, which copy them. No list means all ranks.
        unsafe {
            check("PMIx_Put", (self.put)(GLOBAL_SCOPE, padded(name).as_ptr().cast(), &value))?;
            check("PMIx_Commit", (self.commit)())?;
            check("PMIx_Fence", (self.fence)(null(), 0, &collect, 1))
        }
    }

    fn get(&self, process: &Process, name: &str) -> Result<String> {
        let (mut value, no_wait) =
            (null_mut(), Info::new("pmix.immediate", BOOL_TYPE, Data { byte: 1 }));
        // SAFETY: the arguments live through the call. On success the value is from `malloc`, and ours.
        unsafe {
            let status = (self.get)(process, padded(name).as_ptr().cast(), &no_wait, 1, &mut value);
            check(&format!("PMIx_Get of {name:?}"), status)?;
            let text = value.read().into_text();
            libc::free(value.cast());
            text
        }
    }
}
