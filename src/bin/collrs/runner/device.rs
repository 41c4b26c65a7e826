//! A CUDA device, used as a program of its own would: a context, a stream and two buffers.

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUstream};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt::Display;
use std::ptr::{null, null_mut};

macro_rules! driver {
    ($($name:ident($($type:ty),*);)*) => {
        /// The functions of `libcuda.so.1`. cudarc's own loader would prefer a toolkit's stub.
        #[allow(non_snake_case)]
        struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
        }

        impl Driver {
            fn load() -> Option<Self> {
                // SAFETY: a library of that name is the driver, whose functions have these
                // signatures. It is never closed.
                unsafe {
                    let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY).as_mut()?;
                    Some(Self {$(
                        $name: std::mem::transmute::<
                            *mut c_void,
                            Option<unsafe extern "C" fn($($type),*) -> u32>,
                        >(libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast()))?,
                    )*})
                }
            }
        }
    };
}

driver! {
    cuInit(c_uint);
    cuGetErrorName(u32, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxSetCurrent(CUcontext);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamSynchronize(CUstream);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemcpyHtoD_v2(CUdeviceptr, *const u8, usize);
    cuMemcpyDtoH_v2(*mut u8, CUdeviceptr, usize);
}

impl Driver {
    fn check(&self, code: u32, action: impl Display) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let mut name = null();
        // SAFETY: the driver stores a static C string, or null for a code that it does not know.
        let name = unsafe {
            (self.cuGetErrorName)(code, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        Err(format!("cannot {action}: {}", name.to_string_lossy()))
    }
}

/// It lasts until the process ends.
pub struct Device {
    driver: Driver,
    stream: CUstream,
    buffers: [CUdeviceptr; 2],
    size: usize,
}

impl Device {
    /// The ranks of a host take its devices in turn.
    pub fn open(local_rank: usize, size: usize) -> Result<Self, String> {
        let driver = Driver::load()
            .ok_or("--device cuda needs NVIDIA's driver, and libcuda.so.1 is not found")?;
        let (mut count, mut device, mut context) = (0, 0, null_mut());
        let (mut stream, mut buffers) = (null_mut(), [0; 2]);
        // SAFETY: each answer has a place. What the driver gives is never released.
        unsafe {
            driver.check((driver.cuInit)(0), "initialise CUDA")?;
            driver.check((driver.cuDeviceGetCount)(&mut count), "count the CUDA devices")?;
            let ordinal =
                (local_rank as i32).checked_rem(count).ok_or("there is no CUDA device")?;
            let open = |code| driver.check(code, format_args!("open CUDA device {ordinal}"));
            open((driver.cuDeviceGet)(&mut device, ordinal))?;
            open((driver.cuDevicePrimaryCtxRetain)(&mut context, device))?;
            open((driver.cuCtxSetCurrent)(context))?;
            // This kind waits for the copies below, which may return before their data has landed.
            open((driver.cuStreamCreate)(&mut stream, 0))?;
            for buffer in &mut buffers {
                let action = format!("allocate {size} bytes on device {ordinal} (see --end)");
                driver.check((driver.cuMemAlloc_v2)(buffer, size), action)?;
            }
        }
        Ok(Self { driver, stream, buffers, size })
    }

    pub fn stream(&self) -> *mut c_void {
        self.stream.cast()
    }

    pub fn addresses(&self) -> [*mut u8; 2] {
        self.buffers.map(|address| address as *mut u8)
    }

    pub fn synchronize(&self) -> Result<(), String> {
        // SAFETY: the stream is live.
        let code = unsafe { (self.driver.cuStreamSynchronize)(self.stream) };
        self.driver.check(code, "finish the stream")
    }

    pub fn upload(&self, buffer: usize, bytes: &[u8]) -> Result<(), String> {
        assert!(bytes.len() <= self.size);
        // SAFETY: the buffer is live, and large enough.
        let code = unsafe {
            (self.driver.cuMemcpyHtoD_v2)(self.buffers[buffer], bytes.as_ptr(), bytes.len())
        };
        self.driver.check(code, "copy to the device")
    }

    pub fn download(&self, buffer: usize, bytes: &mut [u8]) -> Result<(), String> {
        assert!(bytes.len() <= self.size);
        // SAFETY: the buffer is live, and large enough.
        let code = unsafe {
            (self.driver.cuMemcpyDtoH_v2)(bytes.as_mut_ptr(), self.buffers[buffer], bytes.len())
        };
        self.driver.check(code, "copy from the device")
    }
}
