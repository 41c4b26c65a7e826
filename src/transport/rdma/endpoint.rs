//! One endpoint of libfabric, with its domain, address vector and completion queue.

use super::abi::*;
use super::device::{Choice, Device};
use super::library::Library;
use crate::error::{Error, ErrorKind, Result};
use rustix::fd::RawFd;
use rustix::process::{Resource, getrlimit};
use std::ffi::c_int;
use std::mem::{MaybeUninit, zeroed};
use std::ptr::null_mut;

/// The completions that one read takes.
const BATCH: usize = 16;
/// No provider's address is longer.
pub const LONGEST_ADDRESS: usize = 256;

/// Registered bytes, and what the provider knows them by.
#[derive(Clone, Copy)]
pub struct Piece {
    pub data: *mut u8,
    pub len: usize,
    pub descriptor: Void,
}

/// A registration. It lasts until [`Endpoint::deregister`], or as long as the endpoint.
pub struct Region(*mut Mr);

impl Region {
    pub fn descriptor(&self) -> Void {
        // SAFETY: its users hold the endpoint, which keeps it open.
        unsafe { (*self.0).mem_desc }
    }
}

pub enum Refusal {
    /// For now. Progress may change that.
    Busy,
    Failed(String),
}

pub struct Completion {
    pub context: Void,
    /// The length of a message that was received, or why the operation failed.
    pub result: Result<usize, String>,
}

/// One thread uses it at a time. Each pointer is null until its object is open.
pub struct Endpoint {
    library: Library,
    choice: Choice,
    fabric: *mut Fabric,
    domain: *mut Domain,
    av: *mut Av,
    cq: *mut Cq,
    ep: *mut Ep,
    regions: Vec<*mut Mr>,
    last_key: u64,
    /// The bits of a tag that the provider has.
    tag_bits: u64,
    pub address: Vec<u8>,
    /// Endpoints can talk only if they agree on this.
    pub protocol: [u32; 2],
    pub inject_size: usize,
    /// Whether a message may be in two pieces.
    pub gathers: bool,
    /// Becomes readable when there is progress to make, after [`may_wait`](Self::may_wait).
    pub descriptor: Option<RawFd>,
}

// SAFETY: libfabric ties no object to a thread, and `&mut self` keeps calls apart.
unsafe impl Send for Endpoint {}

/// What to try, if the limit on locked memory may be why a card failed.
pub fn memory_cure() -> Option<String> {
    let limit = getrlimit(Resource::Memlock).current?;
    Some(format!(
        "a card needs locked memory, and the limit is {} KiB: raise it (ulimit -l unlimited, \
         LimitMEMLOCK in systemd, or --ulimit memlock=-1 in Docker)",
        limit >> 10
    ))
}

/// # Safety
/// `object` is null, or an open object that nothing uses again once this gives zero.
unsafe fn close<T>(object: *mut T) -> c_int {
    let fid = object.cast::<Fid>();
    // SAFETY: the caller's promise. Every object starts with its `fid`.
    if fid.is_null() { 0 } else { unsafe { ((*(*fid).ops).close)(fid) } }
}

/// # Safety
/// `object` is open, and `argument` is what `command` takes.
unsafe fn control<T>(object: *mut T, command: c_int, argument: Void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*(*object.cast::<Fid>()).ops).control)(object.cast(), command, argument) }
}

/// # Safety
/// Both objects are open.
unsafe fn bind<T, U>(object: *mut T, other: *mut U, flags: u64) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*(*object.cast::<Fid>()).ops).bind)(object.cast(), other.cast(), flags) }
}

impl Endpoint {
    /// At most `operations` will be outstanding.
    pub fn open(library: Library, choice: Choice, operations: usize) -> Result<Self> {
        // SAFETY: the choice owns the description. Each object is opened before its first use, and
        // a call that fails may leave anything in its result, so that is not kept.
        unsafe {
            let info = choice.info;
            let (sending, kind) = (&*(*info).tx_attr, &*(*info).ep_attr);
            let mut it = Self {
                library,
                choice,
                fabric: null_mut(),
                domain: null_mut(),
                av: null_mut(),
                cq: null_mut(),
                ep: null_mut(),
                regions: Vec::new(),
                last_key: 0,
                tag_bits: u64::MAX >> (kind.mem_tag_format.leading_zeros() % 64),
                address: vec![0; LONGEST_ADDRESS],
                protocol: [kind.protocol, (*info).addr_format],
                inject_size: sending.inject_size,
                gathers: sending.iov_limit > 1,
                descriptor: None,
            };
            let none = null_mut();
            it.fabric =
                it.make("fabric", |new| (library.fabric)((*info).fabric_attr, new, none))?;
            let fabric = it.fabric;
            it.domain =
                it.make("domain", |new| ((*(*fabric).ops).domain)(fabric.cast(), info, new, none))?;
            let (domain, ops) = (it.domain.cast(), &*(*it.domain).ops);
            let mut table = AvAttr { r#type: (*(*info).domain_attr).av_type, ..zeroed() };
            it.av =
                it.make("address vector", |new| (ops.av_open)(domain, &mut table, new, none))?;
            let queue = |it: &Self, wait_obj| {
                let mut queue =
                    CqAttr { size: operations, format: FI_CQ_FORMAT_MSG, wait_obj, ..zeroed() };
                it.make("completion queue", |new| (ops.cq_open)(domain, &mut queue, new, none))
            };
            // efa has nothing to wait on while its part for shared memory is on.
            let waitable = queue(&it, FI_WAIT_FD);
            let can_wait = waitable.is_ok();
            it.cq = waitable.or_else(|_| queue(&it, FI_WAIT_NONE))?;
            it.ep = it.make("endpoint", |new| (ops.endpoint)(domain, info, new, none))?;
            it.check("bind the address vector", bind(it.ep, it.av, 0))?;
            it.check("bind the completion queue", bind(it.ep, it.cq, FI_SEND | FI_RECV))?;
            it.check("enable the endpoint", control(it.ep, FI_ENABLE, none))?;
            let (mut descriptor, mut len) = (-1, it.address.len());
            if can_wait && control(it.cq, FI_GETWAIT, (&raw mut descriptor).cast()) == 0 {
                it.descriptor = Some(descriptor).filter(|descriptor| *descriptor >= 0);
            }
            let named =
                ((*(*it.ep).cm).getname)(it.ep.cast(), it.address.as_mut_ptr().cast(), &mut len);
            it.check("get the endpoint's address", named)?;
            it.address.truncate(len);
            Ok(it)
        }
    }

    fn make<T>(&self, what: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<*mut T> {
        let mut object = null_mut();
        self.check(&format!("open its {what}"), open(&mut object)).map(|()| object)
    }

    fn check(&self, action: &str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(action, &self.library.describe(code))) }
    }

    /// `action` completes "cannot ...".
    pub fn error(&self, action: &str, cause: &str) -> Error {
        let cure = memory_cure().filter(|_| !self.device().is_software());
        let cure = cure.unwrap_or("FI_LOG_LEVEL=warn makes libfabric say more".into());
        Error::new(ErrorKind::System, format!("{} cannot {action}: {cause}; {cure}", self.title()))
    }

    pub fn device(&self) -> &Device {
        &self.choice.device
    }

    /// `libfabric 1.17 (verbs;ofi_rxm on mlx5_0)`
    pub fn title(&self) -> String {
        let Device { provider, domain, .. } = self.device();
        format!("{} ({provider} on {domain})", self.library.title())
    }

    /// # Safety
    /// The range is whole pages, which stay mapped as long as the registration.
    pub unsafe fn register(&mut self, data: *mut u8, len: usize, access: u64) -> Result<Region> {
        self.last_key += 1;
        // SAFETY: the caller's promise, and the objects are open.
        unsafe {
            let (mut region, reg) = (null_mut(), (*(*self.domain).mr).reg);
            let code = reg(
                self.domain.cast(),
                data.cast(),
                len,
                access,
                0,
                self.last_key,
                0,
                &mut region,
                null_mut(),
            );
            self.check(&format!("register {len} bytes"), code)?;
            self.regions.push(region);
            if (*(*self.choice.info).domain_attr).mr_mode & FI_MR_ENDPOINT != 0 {
                self.check("bind memory to the endpoint", bind(region, self.ep, 0))?;
                self.check("enable memory", control(region, FI_ENABLE, null_mut()))?;
            }
            Ok(Region(region))
        }
    }

    /// # Safety
    /// No operation on the region is outstanding.
    pub unsafe fn deregister(&mut self, region: Region) {
        // SAFETY: the caller's promise. One that stays open is closed with the endpoint.
        self.regions.retain(|open| *open != region.0 || unsafe { close(region.0) } != 0);
    }

    pub fn insert(&mut self, address: &[u8]) -> Result<PeerAddress, String> {
        // The provider reads as many bytes as its format has, and perhaps whole words.
        let (mut padded, mut peer) = ([0_u64; LONGEST_ADDRESS / 8 + 1], FI_ADDR_UNSPEC);
        let len = address.len().min(LONGEST_ADDRESS);
        bytemuck::cast_slice_mut(&mut padded)[..len].copy_from_slice(&address[..len]);
        // SAFETY: the vector is open, and has room for one address and one result.
        let count = unsafe {
            ((*(*self.av).ops).insert)(
                self.av,
                padded.as_mut_ptr().cast(),
                1,
                &mut peer,
                0,
                null_mut(),
            )
        };
        if count == 1 { Ok(peer) } else { Err(format!("{} refuses its address", self.title())) }
    }

    fn posted(&self, code: isize) -> Result<(), Refusal> {
        match -code as c_int {
            0 => Ok(()),
            FI_EAGAIN => Err(Refusal::Busy),
            code => Err(Refusal::Failed(self.library.describe(code))),
        }
    }

    /// Posts a receive for any message whose tag has this lowest bit.
    ///
    /// # Safety
    /// The provider has the bytes and the `context` until their completion.
    pub unsafe fn receive(&mut self, into: Piece, tag: u64, context: Void) -> Result<(), Refusal> {
        let (Piece { data, len, descriptor }, ignored) = (into, self.tag_bits & !1);
        // SAFETY: the caller's promise.
        self.posted(unsafe {
            ((*(*self.ep).tagged).recv)(
                self.ep,
                data.cast(),
                len,
                descriptor,
                FI_ADDR_UNSPEC,
                tag,
                ignored,
                context,
            )
        })
    }

    /// # Safety
    /// As [`receive`](Self::receive). There is a second piece only if the endpoint `gathers`.
    pub unsafe fn send(
        &mut self,
        to: PeerAddress,
        (first, second): (Piece, Option<Piece>),
        tag: u64,
        context: Void,
    ) -> Result<(), Refusal> {
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV` the provider copies the lists.
        self.posted(unsafe {
            let tagged = &*(*self.ep).tagged;
            match second {
                None => (tagged.send)(
                    self.ep,
                    first.data.cast(),
                    first.len,
                    first.descriptor,
                    to,
                    tag,
                    context,
                ),
                Some(second) => {
                    let pieces = [first, second]
                        .map(|it| libc::iovec { iov_base: it.data.cast(), iov_len: it.len });
                    let mut descriptors = [first.descriptor, second.descriptor];
                    (tagged.sendv)(
                        self.ep,
                        pieces.as_ptr(),
                        descriptors.as_mut_ptr(),
                        2,
                        to,
                        tag,
                        context,
                    )
                }
            }
        })
    }

    /// Sends with no completion, if the message is short enough and the provider has room.
    pub fn inject(&mut self, to: PeerAddress, message: &[u8], tag: u64) -> bool {
        // SAFETY: the provider copies the message before it returns.
        message.len() <= self.inject_size
            && unsafe {
                ((*(*self.ep).tagged).inject)(self.ep, message.as_ptr(), message.len(), to, tag)
            } == 0
    }

    /// Makes progress, and adds some completions to `found`. An error is the queue's own.
    pub fn read(&mut self, found: &mut Vec<Completion>) -> Result<(), String> {
        let mut entries = [const { MaybeUninit::<CqEntry>::uninit() }; BATCH];
        // SAFETY: the queue is open, and fills in as many entries as it says.
        unsafe {
            let ops = &*(*self.cq).ops;
            match (ops.read)(self.cq, entries.as_mut_ptr().cast(), BATCH) as c_int {
                count @ 0.. => found.extend(entries[..count as usize].iter().map(|entry| {
                    let CqEntry { op_context, len, .. } = entry.assume_init_read();
                    Completion { context: op_context, result: Ok(len) }
                })),
                code if -code == FI_EAGAIN || -code == libc::EINTR => {}
                code if -code == FI_EAVAIL => {
                    let mut error: CqError = zeroed();
                    if (ops.readerr)(self.cq, &mut error, 0) > 0 {
                        let result = Err(self.library.describe(error.err));
                        found.push(Completion { context: error.op_context, result });
                    }
                }
                code => return Err(self.library.describe(code)),
            }
        }
        Ok(())
    }

    /// Whether it is safe to sleep on the descriptor. A provider that cannot say loses it.
    pub fn may_wait(&mut self) -> bool {
        let mut queue = self.cq.cast();
        // SAFETY: the objects are open.
        let code = unsafe {
            let trywait = (*(*self.fabric).ops).trywait.filter(|_| self.descriptor.is_some());
            trywait.map_or(-libc::ENOSYS, |trywait| trywait(self.fabric, &mut queue, 1))
        };
        self.descriptor.take_if(|_| -code == libc::ENOSYS);
        code == 0
    }

    /// Ends all operations. False if the provider may still use their memory.
    pub fn close(&mut self) -> bool {
        // SAFETY: each object is closed once, and after those that depend on it.
        unsafe {
            // cxi keeps an endpoint open while memory is bound to it. Others want the opposite order.
            let mut code = close(self.ep);
            if -code == FI_EBUSY {
                self.regions.retain(|region| close(*region) != 0);
                code = close(self.ep);
            }
            if code == 0 {
                self.regions.iter().for_each(|region| _ = close(*region));
                _ = (close(self.cq), close(self.av), close(self.domain), close(self.fabric));
            }
            self.regions.clear();
            (self.ep, self.cq, self.av, self.domain, self.fabric) = Default::default();
            code == 0
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close();
    }
}
