//! Asks Open MPI's launcher for rank 0's host, through the PMIx library that comes with it.
//!
//! PMIx counts its users, so this is safe during an MPI library's use of it. Before `MPI_Init` it is
//! not: with PMIx 5.0.8, the fence of a process that connects a second time sometimes never ends.
//! Staying connected is no cure, because Open MPI 5.0 then fails to find its local rank.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

const LIBRARY: &str = "libpmix.so.2";
const HOSTNAME_KEY: &CStr = c"pmix.hname";
const STRING_TYPE: u16 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of a `pmix_value_t` that holds a string.
#[repr(C)]
struct Value {
    kind: u16,
    string: *mut c_char,
}

type Init = unsafe extern "C" fn(*mut Process, *const c_void, usize) -> c_int;
type Get = unsafe extern "C" fn(
    *const Process,
    *const c_char,
    *const c_void,
    usize,
    *mut *mut Value,
) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// The name of rank 0's host. `directory` holds Open MPI's libraries. An error is a cause, for the
/// caller to put in a sentence.
pub fn first_host(directory: Option<&str>) -> Result<String, String> {
    crate::os::fork::above_stdio(|| ask(directory))
}

fn ask(directory: Option<&str>) -> Result<String, String> {
    let library = load(directory).ok_or_else(|| format!("{LIBRARY} cannot be loaded"))?;
    let symbol = |name: &CStr| {
        // SAFETY: the handle came from `dlopen`, and the name ends in a zero.
        let address = unsafe { libc::dlsym(library, name.as_ptr()) };
        if address.is_null() { Err(format!("{LIBRARY} lacks {name:?}")) } else { Ok(address) }
    };
    // SAFETY: the PMIx standard gives these three functions these signatures.
    let (init, get, finalize) = unsafe {
        (
            std::mem::transmute::<*mut c_void, Init>(symbol(c"PMIx_Init")?),
            std::mem::transmute::<*mut c_void, Get>(symbol(c"PMIx_Get")?),
            std::mem::transmute::<*mut c_void, Finalize>(symbol(c"PMIx_Finalize")?),
        )
    };

    let mut process = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: `process` is writable, and the list of options is empty.
    let status = unsafe { init(&mut process, null(), 0) };
    if status != 0 {
        return Err(format!("PMIx_Init returned {status}"));
    }
    process.rank = 0;
    let mut value = null_mut();
    // SAFETY: the arguments live through the call. On success the value, and its string if it has
    // one, come from `malloc` and are ours. The finalize pairs with the init above.
    unsafe {
        let status = get(&process, HOSTNAME_KEY.as_ptr(), null(), 0, &mut value);
        let host = match value.as_ref() {
            Some(&Value { kind: STRING_TYPE, string }) if status == 0 && !string.is_null() => {
                let host = CStr::from_ptr(string).to_string_lossy().into_owned();
                libc::free(string.cast());
                libc::free(value.cast());
                Ok(host)
            }
            _ => Err(format!("PMIx_Get returned {status} and no host name")),
        };
        finalize(null(), 0);
        host
    }
}

/// The copy that this process already has, else the launcher's, else the system's. It is never
/// unloaded, because it may have registered exit handlers.
fn load(directory: Option<&str>) -> Option<*mut c_void> {
    let open = |path: String, flags| {
        let path = CString::new(path).ok()?;
        // SAFETY: the path ends in a zero.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags) };
        (!handle.is_null()).then_some(handle)
    };
    open(LIBRARY.into(), libc::RTLD_NOLOAD)
        .or_else(|| open(format!("{}/{LIBRARY}", directory?), 0))
        .or_else(|| open(LIBRARY.into(), 0))
}
