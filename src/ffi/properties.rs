//! What a communicator is and can do, in NCCL's terms.

use super::registry::Comm;
use super::result::guard;
use super::{collrsComm_t, collrsResult_t, required, sized};
use std::ffi::{c_int, c_uint};
use std::sync::atomic::Ordering::Relaxed;

/// A communicator's properties, in the layout of `ncclCommProperties_t`. Start from
/// `COLLRS_COMM_PROPERTIES_INITIALIZER`. The features of NVIDIA's device API are all absent.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct collrsCommProperties_t {
    /// The size of the caller's struct. Nothing beyond it is written.
    pub size: usize,
    /// `COLLRS_API_MAGIC`.
    pub magic: c_uint,
    /// The version of the layout.
    pub version: c_uint,
    /// As from `collrsCommUserRank`.
    pub rank: c_int,
    /// As from `collrsCommCount`.
    pub nRanks: c_int,
    /// As from `collrsCommCuDevice`.
    pub cudaDev: c_int,
    /// The same as `cudaDev`.
    pub nvmlDev: c_int,
    /// False.
    pub deviceApiSupport: bool,
    /// False.
    pub multimemSupport: bool,
    /// Zero, for none.
    pub ginType: c_int,
    /// The same as `nRanks`: no rank can address another's buffers.
    pub nLsaTeams: c_int,
    /// False.
    pub hostRmaSupport: bool,
    /// Zero, for none.
    pub railedGinType: c_int,
    /// The same on all ranks. It tells communicators of several ranks apart.
    pub commHash: u64,
    /// Zero.
    pub ginMinStride: c_int,
    /// Zero, for none.
    pub ginConnectionType: c_int,
    /// All false.
    pub ginSupport: [bool; 64],
    /// Zero.
    pub devCommRuntimeVersionSize: usize,
    /// False.
    pub cftSupport: bool,
    /// False.
    pub cftMulticastSupport: bool,
    /// False.
    pub cftCountedSupport: bool,
}

/// Stores 1 in `*uses` if the communicator takes CUDA memory, and otherwise 0. It does if CUDA was
/// initialised when it was made, as an init under an `nccl` name sees to.
/// Any other refuses device memory. It reads pinned and managed memory as the host's, once the
/// call's stream has finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommUsesCuda(
    comm: collrsComm_t,
    uses: *mut c_int,
) -> collrsResult_t {
    guard("collrsCommUsesCuda", || {
        let device = Comm::ready(comm)?.inner.cuda_device();
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(uses, "uses")?.write(device.is_some().into()) };
        Ok(())
    })
}

/// Stores in `*device` this rank's CUDA device: the current one at its init, or the one that
/// `collrsCommInitAll` gave it, or its parent's. Without CUDA it is 0, or the number that was given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommCuDevice(
    comm: collrsComm_t,
    device: *mut c_int,
) -> collrsResult_t {
    guard("collrsCommCuDevice", || {
        let number = Comm::ready(comm)?.device.load(Relaxed);
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(device, "device")?.write(number) };
        Ok(())
    })
}

/// Fills `*props`, as far as its `size` reaches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommQueryProperties(
    comm: collrsComm_t,
    props: *mut collrsCommProperties_t,
) -> collrsResult_t {
    guard("collrsCommQueryProperties", || {
        let comm = Comm::ready(comm)?;
        let out = required(props, "props")?.as_ptr();
        let (size, device) = (comm.inner.size() as c_int, comm.device.load(Relaxed));
        let ours = collrsCommProperties_t {
            rank: comm.inner.rank() as c_int,
            nRanks: size,
            cudaDev: device,
            nvmlDev: device,
            nLsaTeams: size,
            commHash: comm.inner.fingerprint()?,
            // SAFETY: zero is a valid integer and a valid bool.
            ..unsafe { std::mem::zeroed() }
        };
        // SAFETY: the caller's struct is valid as far as its size.
        unsafe { sized::write(&ours, out, "props", "COLLRS_COMM_PROPERTIES_INITIALIZER") }
    })
}
