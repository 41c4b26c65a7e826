//! NCCL's view of the settings: the `NCCL_` variables that collrs reads, each as text.

use crate::config::{self, VARIABLES, Variable};
use crate::ffi::result::guard;
use crate::ffi::{collrsResult_t, required};
use crate::os::fork::{PerProcess, without_fork};
use crate::os::sync::Mutex;
use crate::{Error, Result, logging};
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;

/// `ncclParamHandle_t`: one more than an index into [`parameters`].
type Handle = *mut c_void;

fn parameters() -> impl Iterator<Item = (&'static str, &'static Variable)> {
    VARIABLES.iter().filter_map(|variable| Some((variable.fallback?, variable)))
}

/// Keeps one copy of each text for ever, so that no caller is left with a stale pointer.
fn keep(text: &str) -> &'static CStr {
    static KEPT: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text).unwrap_or_default();
    without_fork(|| {
        let mut kept = KEPT.lock();
        kept.get(&*text).copied().unwrap_or_else(|| {
            let text = Box::leak(text.into_boxed_c_str());
            kept.insert(text);
            text
        })
    })
}

/// # Safety
/// `key` is null or a C string.
unsafe fn bind(key: *const c_char) -> Result<Handle> {
    // SAFETY: promised by the caller.
    let key = unsafe { CStr::from_ptr(required(key.cast_mut(), "key")?.as_ptr()) };
    let index = parameters().position(|(name, _)| name.as_bytes() == key.to_bytes());
    let index = index.ok_or_else(|| Error::argument(format!("key {key:?} is not read by collrs")));
    Ok(std::ptr::without_provenance_mut(index? + 1))
}

/// The value in force, which is empty if the variable is not set.
fn value(handle: Handle) -> Result<&'static CStr> {
    let found = parameters().nth(handle.addr().wrapping_sub(1));
    let (_, variable) = found.ok_or_else(|| Error::argument("h is not from ncclParamBind"))?;
    Ok(keep(&variable.text(&config::environment).unwrap_or_default()))
}

/// # Safety
/// `out` is null or valid.
unsafe fn store<T>(out: *mut T, name: &str, value: T) -> Result<()> {
    // SAFETY: promised by the caller.
    required(out, name).map(|out| unsafe { out.write(value) })
}

twins!(ncclParamBind(out: *mut Handle, key: *const c_char) -> collrsResult_t {
    // SAFETY: the caller's pointers are valid if they are not null.
    guard("ncclParamBind", || unsafe { store(out, "out", bind(key)?) })
});

macro_rules! integers {
    ($($name:ident: $type:ty),*) => {$(
        twins!($name(handle: Handle, out: *mut $type) -> collrsResult_t {
            guard(stringify!($name), || {
                let text = value(handle)?;
                let number = text.to_string_lossy().parse().map_err(|_| {
                    Error::argument(format!("the value {text:?} is no {}", stringify!($type)))
                })?;
                // SAFETY: the caller's pointer is valid if it is not null.
                unsafe { store(out, "out", number) }
            })
        });
    )*};
}

integers!(ncclParamGetI8: i8, ncclParamGetI16: i16, ncclParamGetI32: i32, ncclParamGetI64: i64);
integers!(ncclParamGetU8: u8, ncclParamGetU16: u16, ncclParamGetU32: u32, ncclParamGetU64: u64);

twins!(ncclParamGetStr(handle: Handle, out: *mut *const c_char) -> collrsResult_t {
    // SAFETY: the caller's pointer is valid if it is not null.
    guard("ncclParamGetStr", || unsafe { store(out, "out", value(handle)?.as_ptr()) })
});

twins!(ncclParamGet(
    handle: Handle, out: *mut c_void, room: c_int, len: *mut c_int
) -> collrsResult_t {
    guard("ncclParamGet", || {
        let bytes = value(handle)?.to_bytes_with_nul();
        let (out, needed) = (required(out, "out")?.cast::<u8>(), bytes.len() as c_int);
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { store(len, "len", needed) }?;
        if room < needed {
            return Err(Error::argument(format!("maxLen is {room}, and the value has {needed} bytes")));
        }
        // SAFETY: `out` has room for the bytes.
        unsafe { out.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    })
});

twins!(ncclParamGetParameter(
    key: *const c_char, out: *mut *const c_char, len: *mut c_int
) -> collrsResult_t {
    // SAFETY: the caller's pointers are valid if they are not null.
    guard("ncclParamGetParameter", || unsafe {
        let text = value(bind(key)?)?;
        store(out, "value", text.as_ptr())?;
        store(len, "valueLen", text.count_bytes() as c_int)
    })
});

twins!(ncclParamGetAllParameterKeys(
    table: *mut *const *const c_char, len: *mut c_int
) -> collrsResult_t {
    // Atomic only so that the pointers can be shared between threads.
    static KEYS: PerProcess<OnceLock<Vec<AtomicPtr<c_char>>>> = PerProcess::new();
    guard("ncclParamGetAllParameterKeys", || {
        let key = |(name, _)| AtomicPtr::new(keep(name).as_ptr().cast_mut());
        let keys = KEYS.get().get_or_init(|| parameters().map(key).collect());
        // SAFETY: the caller's pointers are valid if they are not null.
        unsafe {
            store(table, "table", keys.as_ptr().cast())?;
            store(len, "tableLen", keys.len() as c_int)
        }
    })
});

twins!(ncclParamDumpAll() -> () {
    guard("ncclParamDumpAll", || {
        logging::init();
        for (name, variable) in parameters() {
            let value = variable.text(&config::environment).unwrap_or_default();
            logging::print(format_args!("PARAM: {name}={value}"));
        }
        Ok(())
    });
});

twins!(ncclResetDebugInit() -> () { ncclResetDebugInitInternal() });

/// The one name that has no twin.
#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    guard("ncclResetDebugInit", || {
        logging::init();
        Ok(())
    });
}
