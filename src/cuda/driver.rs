//! NVIDIA's driver, found at run time.
//!
//! cudarc gives the loader and the types. The functions are looked up here, since its own panic
//! when one is missing, and return a closed enum that a newer driver can step outside.

use crate::error::{Error, ErrorKind, Result};
use crate::os::fork::{PerProcess, above_stdio, without_fork};
pub use cudarc::driver::sys;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use sys::*;

/// The oldest driver that can load the kernels, as `cuDriverGetVersion` counts.
const OLDEST: c_int = 12010;

/// A driver that lacks this function has no green contexts.
const OPTIONAL: &str = "cuStreamGetGreenCtx";

const STUB_LIBRARY: u32 = CUresult::CUDA_ERROR_STUB_LIBRARY as u32;
const NOT_FOUND: u32 = CUresult::CUDA_ERROR_NOT_FOUND as u32;

/// What a function of the driver returned.
#[must_use]
pub struct Status {
    pub code: u32,
    function: &'static str,
}

macro_rules! functions {
    ($($method:ident = $name:ident($($parameter:ident: $type:ty),*);)*) => {
        /// The driver's functions. Each has the contract of the C function that it stands for.
        pub struct Driver {
            $($method: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        impl Driver {
            /// # Safety
            /// `find` gives null, or the driver's function of that name.
            unsafe fn resolve(find: impl Fn(&str) -> *mut c_void) -> Self {
                Self {$(
                    // SAFETY: the function has this signature, and null is `None`.
                    $method: unsafe {
                        std::mem::transmute::<
                            *mut c_void,
                            Option<unsafe extern "C" fn($($type),*) -> u32>,
                        >(find(concat!(stringify!($name), "\0")))
                    },
                )*}
            }

            fn first_missing(&self) -> Option<&'static str> {
                [$((self.$method.is_none(), stringify!($name))),*]
                    .into_iter()
                    .find_map(|(missing, name)| (missing && name != OPTIONAL).then_some(name))
            }

            $(pub unsafe fn $method(&self, $($parameter: $type),*) -> Status {
                // SAFETY: the caller keeps the function's contract.
                let call = |function: unsafe extern "C" fn($($type),*) -> u32| unsafe {
                    function($($parameter),*)
                };
                Status { code: self.$method.map_or(NOT_FOUND, call), function: stringify!($name) }
            })*
        }
    };
}

functions! {
    init = cuInit(flags: c_uint);
    driver_get_version = cuDriverGetVersion(version: *mut c_int);
    get_error_name = cuGetErrorName(code: u32, name: *mut *const c_char);

    device_get = cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    device_get_count = cuDeviceGetCount(count: *mut c_int);
    device_get_name = cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    device_get_uuid = cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice);
    device_get_attribute = cuDeviceGetAttribute(
        value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice
    );

    primary_ctx_retain = cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    primary_ctx_release = cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    ctx_get_current = cuCtxGetCurrent(context: *mut CUcontext);
    ctx_get_device = cuCtxGetDevice(device: *mut CUdevice);
    ctx_get_id = cuCtxGetId(context: CUcontext, id: *mut u64);
    ctx_push_current = cuCtxPushCurrent_v2(context: CUcontext);
    ctx_pop_current = cuCtxPopCurrent_v2(context: *mut CUcontext);

    pointer_get_attributes = cuPointerGetAttributes(
        count: c_uint, attributes: *mut CUpointer_attribute, values: *mut *mut c_void,
        pointer: CUdeviceptr
    );
    mem_alloc = cuMemAlloc_v2(pointer: *mut CUdeviceptr, bytes: usize);
    mem_free = cuMemFree_v2(pointer: CUdeviceptr);
    mem_host_alloc = cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint);
    mem_free_host = cuMemFreeHost(pointer: *mut c_void);
    mem_host_register = cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, flags: c_uint);
    mem_host_unregister = cuMemHostUnregister(pointer: *mut c_void);
    mem_host_get_device_pointer = cuMemHostGetDevicePointer_v2(
        device: *mut CUdeviceptr, host: *mut c_void, flags: c_uint
    );
    memcpy_async = cuMemcpyAsync(into: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);

    stream_create = cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    stream_destroy = cuStreamDestroy_v2(stream: CUstream);
    stream_get_ctx = cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    stream_get_green_ctx = cuStreamGetGreenCtx(stream: CUstream, green: *mut *mut c_void);
    stream_synchronize = cuStreamSynchronize(stream: CUstream);
    stream_wait_event = cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    stream_batch_mem_op = cuStreamBatchMemOp_v2(
        stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint
    );
    event_create = cuEventCreate(event: *mut CUevent, flags: c_uint);
    event_destroy = cuEventDestroy_v2(event: CUevent);
    event_record = cuEventRecordWithFlags(event: CUevent, stream: CUstream, flags: c_uint);
    event_query = cuEventQuery(event: CUevent);

    stream_get_capture_info = cuStreamGetCaptureInfo_v2(
        stream: CUstream, status: *mut u32, id: *mut u64, graph: *mut CUgraph,
        dependencies: *mut *const CUgraphNode, count: *mut usize
    );
    thread_exchange_stream_capture_mode = cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    user_object_create = cuUserObjectCreate(
        object: *mut CUuserObject, data: *mut c_void, destroy: CUhostFn, count: c_uint, flags: c_uint
    );
    user_object_release = cuUserObjectRelease(object: CUuserObject, count: c_uint);
    graph_retain_user_object = cuGraphRetainUserObject(
        graph: CUgraph, object: CUuserObject, count: c_uint, flags: c_uint
    );

    module_load_data = cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    module_unload = cuModuleUnload(module: CUmodule);
    module_get_function = cuModuleGetFunction(
        function: *mut CUfunction, module: CUmodule, name: *const c_char
    );
    launch_kernel = cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );

    mem_get_allocation_granularity = cuMemGetAllocationGranularity(
        granularity: *mut usize, properties: *const CUmemAllocationProp,
        option: CUmemAllocationGranularity_flags
    );
    mem_create = cuMemCreate(
        handle: *mut CUmemGenericAllocationHandle, bytes: usize,
        properties: *const CUmemAllocationProp, flags: u64
    );
    mem_release = cuMemRelease(handle: CUmemGenericAllocationHandle);
    mem_address_reserve = cuMemAddressReserve(
        pointer: *mut CUdeviceptr, bytes: usize, alignment: usize, wish: CUdeviceptr, flags: u64
    );
    mem_address_free = cuMemAddressFree(pointer: CUdeviceptr, bytes: usize);
    mem_map = cuMemMap(
        pointer: CUdeviceptr, bytes: usize, offset: usize, handle: CUmemGenericAllocationHandle,
        flags: u64
    );
    mem_unmap = cuMemUnmap(pointer: CUdeviceptr, bytes: usize);
    mem_set_access = cuMemSetAccess(
        pointer: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc, count: usize
    );
    mem_export_to_shareable_handle = cuMemExportToShareableHandle(
        shareable: *mut c_void, handle: CUmemGenericAllocationHandle,
        kind: CUmemAllocationHandleType, flags: u64
    );
    mem_import_from_shareable_handle = cuMemImportFromShareableHandle(
        handle: *mut CUmemGenericAllocationHandle, shareable: *mut c_void,
        kind: CUmemAllocationHandleType
    );
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

impl Status {
    /// A failure becomes an error that names the function and the code.
    pub fn check(self) -> Result<()> {
        if self.code == 0 { Ok(()) } else { Err(self.error()) }
    }

    #[cold]
    fn error(self) -> Error {
        let Self { code, function } = self;
        let mut name = null();
        // SAFETY: the driver stores a static C string, or null for a code that it does not know.
        let name = unsafe {
            let _ = DRIVER.get().map(|driver| driver.get_error_name(code, &mut name));
            if name.is_null() { c"an error" } else { CStr::from_ptr(name) }
        };
        let text = format!("{function} failed with {} ({code})", name.to_string_lossy());
        Error::new(ErrorKind::Cuda, text)
    }
}

/// The value that `call` stores through its argument.
pub fn fetch<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut value = T::default();
    call(&mut value).check().map(|()| value)
}

impl Driver {
    fn publish(self) -> &'static Self {
        without_fork(|| DRIVER.get_or_init(|| self))
    }

    /// The driver, if this process has it in memory. Loads nothing.
    fn mapped() -> Option<&'static Self> {
        Self::open(libc::RTLD_NOLOAD)
    }

    /// By its soname, which finds the driver even if a toolkit's stub comes first on the search path.
    fn open(flags: c_int) -> Option<&'static Self> {
        DRIVER.get().or_else(|| {
            // SAFETY: a library of that name is the driver, and the handle is never closed.
            unsafe {
                let library =
                    above_stdio(|| libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | flags));
                let find = |name: &str| libc::dlsym(library, name.as_ptr().cast());
                let found = (!library.is_null()).then(|| Self::resolve(find).publish());
                // The program must not take our error for one of its own.
                libc::dlerror();
                found
            }
        })
    }

    /// As [`mapped`](Self::mapped), but with no system call while the driver is absent.
    pub fn linked() -> Option<&'static Self> {
        /// How many objects the linker had loaded, when none of them was the driver.
        static SEARCHED: AtomicU64 = AtomicU64::new(0);
        const FOUND: c_int = 1;
        const UNCHANGED: c_int = 2;
        unsafe extern "C" fn visit(
            object: *mut libc::dl_phdr_info,
            _: usize,
            loads: *mut c_void,
        ) -> c_int {
            // SAFETY: the linker describes a live object, and `loads` is the variable below.
            let (object, loads) = unsafe { (&*object, &mut *loads.cast::<u64>()) };
            *loads = object.dlpi_adds;
            if *loads == SEARCHED.load(Acquire) {
                return UNCHANGED;
            }
            // SAFETY: its path is a C string.
            let path = unsafe { CStr::from_ptr(object.dlpi_name) }.to_bytes();
            let mut names = path.rsplit(|byte| *byte == b'/');
            if names.next().is_some_and(|name| name.starts_with(b"libcuda.so")) { FOUND } else { 0 }
        }
        DRIVER.get().or_else(|| {
            let mut loads = 0_u64;
            // SAFETY: `visit` takes such a variable, and does not unwind.
            let search = || unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut loads).cast()) };
            // A child would inherit the linker's lock.
            let outcome = without_fork(search);
            let driver = if outcome == FOUND { Self::mapped() } else { None };
            if driver.is_none() && outcome != UNCHANGED {
                SEARCHED.store(loads, Release);
            }
            driver
        })
    }

    fn load() -> Option<&'static Self> {
        // SAFETY: a library of the driver's name is the driver; `culib` panics only if none loads.
        Self::open(libc::RTLD_LOCAL).or_else(|| unsafe {
            let find = |name: &str| {
                culib().get::<*mut c_void>(name.as_bytes()).map_or(null_mut(), |symbol| *symbol)
            };
            is_culib_present().then(|| Self::resolve(find).publish())
        })
    }

    /// The driver, if it has been initialised in this process and has a device. Loads nothing.
    pub fn initialised() -> Option<&'static Self> {
        Self::mapped().filter(|driver| driver.device_count().is_ok_and(|count| count > 0))
    }

    /// Loads and initialises the driver, once. The error says why there is no CUDA.
    pub fn initialise() -> Result<&'static Self> {
        static VERDICT: PerProcess<OnceLock<Result<&'static Driver>>> = PerProcess::new();
        let probe = || {
            let absent = |why: &str| Error::new(ErrorKind::Cuda, why);
            let driver = Self::load().ok_or_else(|| absent("no libcuda.so.1 was found"))?;
            // SAFETY: it has no pointer among its arguments.
            let status = unsafe { driver.init(0) };
            if status.code == STUB_LIBRARY {
                return Err(absent(
                    "the libcuda that was found is the toolkit's stub; take its `stubs` directory \
                     off LD_LIBRARY_PATH",
                ));
            }
            status.check()?;
            Self::initialised().ok_or_else(|| absent("the driver has no device"))
        };
        VERDICT.get().get_or_init(|| above_stdio(probe)).clone()
    }

    /// Whether `cuInit` has succeeded in this process.
    pub fn has_started(&self) -> bool {
        // SAFETY: there is a place for the answer.
        unsafe { self.device_get_count(&mut 0) }.code == 0
    }

    pub fn device_count(&self) -> Result<c_int> {
        // SAFETY: `fetch` gives a place for the answer.
        fetch(|count| unsafe { self.device_get_count(count) })
    }

    pub fn device_name(&self, ordinal: c_int) -> Result<String> {
        // SAFETY: `fetch` gives a place for the answer.
        let device = fetch(|device| unsafe { self.device_get(device, ordinal) })?;
        let mut name = [0_u8; 256];
        // SAFETY: there is room for that many bytes, and for one more that stays zero.
        unsafe { self.device_get_name(name.as_mut_ptr().cast(), 255, device) }.check()?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The newest CUDA that the driver serves, such as `12.4`.
    pub fn version(&self) -> Result<String> {
        self.version_code().map(version_text)
    }

    fn version_code(&self) -> Result<c_int> {
        // SAFETY: `fetch` gives a place for the answer.
        fetch(|version| unsafe { self.driver_get_version(version) })
    }

    /// Refuses a driver that cannot carry device buffers. It can still tell them from the host's.
    pub fn check_age(&self) -> Result<()> {
        let code = self.version_code()?;
        let flaw = match self.first_missing() {
            _ if code < OLDEST => "is too old".into(),
            Some(function) => format!("is too old, as it lacks {function}"),
            None => return Ok(()),
        };
        let (found, needed) = (version_text(code), version_text(OLDEST));
        let text = format!("the driver, for CUDA {found}, {flaw}; collrs needs {needed} or newer");
        Err(Error::new(ErrorKind::Cuda, text))
    }
}

fn version_text(code: c_int) -> String {
    format!("{}.{}", code / 1000, code % 1000 / 10)
}
