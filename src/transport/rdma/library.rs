//! Loads libfabric, and undoes what that does to the program.

use super::abi::{Fabric, FabricAttr, Info, Void};
use crate::error::{Error, ErrorKind, Result};
use crate::os::fork::{self, PerProcess};
use crate::os::{self, sync::Mutex};
use std::ffi::{CStr, c_char, c_int};
use std::mem::{transmute_copy, zeroed};
use std::ptr::{null, null_mut};

const FILE: &CStr = c"libfabric.so.1";
/// The newest interface that this code knows. From this one on, efa lets its card read memory.
const NEWEST_API: u32 = 1 << 16 | 18;

/// What libfabric and its dependencies can be told only through the environment. The user's own
/// values count first.
const DEFAULTS: [&CStr; 6] = [
    // Debian's build would take over six signals as it loads.
    c"IPATH_NO_BACKTRACE=1",
    // Over verbs, every connection would pin receive buffers of its own.
    c"FI_OFI_RXM_USE_SRX=1",
    // rxm 1.17 loops for ever if a peer dies between two segments of a message.
    c"FI_OFI_RXM_SAR_LIMIT=0",
    // The cache would keep memory pinned without bound, and patch the C library to watch it.
    c"FI_MR_CACHE_MAX_COUNT=0",
    // Before Linux 5.13, a fork would make efa abort, and take pages away from a card.
    c"FI_EFA_FORK_SAFE=1",
    c"RDMAV_FORK_SAFE=1",
];

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const Info,
    *mut *mut Info,
) -> c_int;

/// It is never unloaded.
#[derive(Clone, Copy)]
pub struct Library {
    pub version: u32,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fabric, Void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

/// # Safety
/// `T` is the type of the function.
unsafe fn function<T>(library: Void, name: &CStr, version: &CStr) -> Result<T> {
    // SAFETY: the library is open, and the rest is the caller's promise.
    unsafe {
        let found = libc::dlvsym(library, name.as_ptr(), version.as_ptr());
        if found.is_null() {
            let text = format!(
                "{FILE:?} is too old, as it lacks {name:?} of {version:?}; install libfabric 1.17 or later"
            );
            return Err(Error::new(ErrorKind::System, text));
        }
        Ok(transmute_copy(&found))
    }
}

impl Library {
    /// Call it within [`guarded`].
    pub fn load() -> Result<Self> {
        // SAFETY: the names are C strings, and each function has that type in that version.
        unsafe {
            let library = libc::dlopen(FILE.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                let text = format!(
                    "cannot load libfabric: {}; install it (the package libfabric1 or libfabric), or add \
                     its folder to LD_LIBRARY_PATH",
                    string(libc::dlerror())
                );
                return Err(Error::new(ErrorKind::System, text));
            }
            let version: unsafe extern "C" fn() -> u32 =
                function(library, c"fi_version", c"FABRIC_1.0")?;
            Ok(Self {
                getinfo: function(library, c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: function(library, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: function(library, c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: function(library, c"fi_fabric", c"FABRIC_1.1")?,
                strerror: function(library, c"fi_strerror", c"FABRIC_1.0")?,
                version: version(),
            })
        }
    }

    pub fn api(&self) -> u32 {
        self.version.min(NEWEST_API)
    }

    /// `libfabric 1.17`
    pub fn title(&self) -> String {
        format!("libfabric {}.{}", self.version >> 16, self.version & 0xffff)
    }

    pub fn describe(&self, code: c_int) -> String {
        // SAFETY: it takes any positive code, and gives a string that stays.
        unsafe { string((self.strerror)(code.saturating_abs())) }
    }
}

/// Runs code that loads libfabric or opens its objects. The threads that it starts take no signals,
/// its descriptors are not 0, 1 or 2, and the program's handlers and environment stay as they were.
pub fn guarded<T>(action: impl FnOnce() -> T) -> T {
    static TURN: PerProcess<Mutex<EnvironmentList>> = PerProcess::new();
    let mut list = TURN.get().lock();
    fork::above_stdio(|| {
        os::without_signals(|| {
            let (_handlers, _defaults) = (Handlers::save(), list.add_defaults());
            action()
        })
    })
}

/// Puts back the handlers that libfabric has replaced, when it is dropped.
struct Handlers {
    saved: Vec<(c_int, libc::sigaction)>,
    /// Where the program's own handlers may be. Another thread may install one meanwhile.
    objects: Vec<String>,
}

fn handler(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: the structure is plain data, and the call only fills it in.
    unsafe {
        let mut action = zeroed();
        (libc::sigaction(signal, null(), &mut action) == 0).then_some(action)
    }
}

/// The file of the loaded object that has `address`, which is empty for the program itself; or all.
fn objects(address: Option<usize>) -> Vec<String> {
    type Search = (Option<usize>, Vec<String>);
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, search: Void) -> c_int {
        // SAFETY: the loader describes an object, and hands back the search below.
        unsafe {
            let (object, (address, found)) = (&*object, &mut *search.cast::<Search>());
            let mut parts = (0..object.dlpi_phnum.into()).map(|at| &*object.dlpi_phdr.add(at));
            let has = |address: usize| {
                let offset = (address as u64).wrapping_sub(object.dlpi_addr);
                parts.any(|part| offset.wrapping_sub(part.p_vaddr) < part.p_memsz)
            };
            found.extend(address.is_none_or(has).then(|| string(object.dlpi_name)));
        }
        0
    }
    let mut search: Search = (address, Vec::new());
    // SAFETY: `visit` takes what is passed.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

impl Handlers {
    fn save() -> Self {
        let saved = (1..=libc::SIGRTMAX()).filter_map(|signal| Some((signal, handler(signal)?)));
        let mut objects = objects(None);
        objects.retain(|file| !file.contains("libfabric.") && !file.ends_with("-fi.so"));
        Self { saved: saved.collect(), objects }
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        for (signal, saved) in &self.saved {
            let now = handler(*signal).map(|action| action.sa_sigaction);
            let Some(now) = now.filter(|now| *now != saved.sa_sigaction) else { continue };
            if objects(Some(now)).iter().any(|file| !self.objects.contains(file)) {
                // SAFETY: the program had this action.
                unsafe { libc::sigaction(*signal, saved, null_mut()) };
            }
        }
    }
}

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// The address and the capacity of the last list that `environ` was given here. `setenv` would free
/// the old list under another thread's `getenv`, so these are never freed.
#[derive(Default)]
struct EnvironmentList(usize, usize);

/// Takes the entries out of the environment again, when it is dropped.
struct Added(Vec<&'static CStr>);

fn name_of(entry: &CStr) -> std::ffi::CString {
    let name = entry.to_bytes().split(|byte| *byte == b'=').next().unwrap_or_default();
    std::ffi::CString::new(name).expect("it is part of a C string")
}

impl EnvironmentList {
    fn add_defaults(&mut self) -> Added {
        // SAFETY: `environ` is null or a list that ends with null. The entries are static, and a
        // list has its end at every moment at which another thread can see it.
        unsafe {
            let is_unset = |entry: &&CStr| libc::getenv(name_of(entry).as_ptr()).is_null();
            let added = Vec::from_iter(DEFAULTS.into_iter().filter(is_unset));
            let mut list = environ;
            let len = (0..).take_while(|at| !list.is_null() && !(*list.add(*at)).is_null()).count();
            if list.addr() != self.0 || len + added.len() >= self.1 {
                let fresh = vec![null(); len + DEFAULTS.len() + 1].leak();
                (0..len).for_each(|at| fresh[at] = *list.add(at));
                (self.0, self.1, list) = (fresh.as_ptr().addr(), fresh.len(), fresh.as_mut_ptr());
            }
            list.add(len + added.len()).write_volatile(null());
            for (at, entry) in added.iter().enumerate().rev() {
                list.add(len + at).write_volatile(entry.as_ptr());
            }
            std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
            environ = list;
            Added(added)
        }
    }
}

impl Drop for Added {
    fn drop(&mut self) {
        for entry in self.0.iter().rev() {
            // SAFETY: it frees nothing, and these entries are the last, so it moves no other.
            unsafe { libc::unsetenv(name_of(entry).as_ptr()) };
        }
    }
}
