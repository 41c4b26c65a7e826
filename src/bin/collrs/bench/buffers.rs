//! A rank's two buffers, in the kind of memory that was asked for.

use super::case::Case;
use super::data;
use super::device::Device;
use super::measure::RUN_IN_BLOCK;
use crate::text::bytes;
use collrs::HostBuffer;
use std::ffi::c_void;

/// What the output holds before a checked call.
const POISON: u8 = 0xa5;

enum Words {
    Heap(Vec<u64>),
    Mapped(HostBuffer<u64>),
}

impl Words {
    fn zeroed(count: usize, mapped: bool) -> Result<Self, Box<dyn std::error::Error>> {
        if mapped {
            return Ok(Self::Mapped(HostBuffer::zeroed(count)?));
        }
        let mut words = Vec::new();
        words.try_reserve_exact(count)?;
        words.resize(count, 0);
        Ok(Self::Heap(words))
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(match self {
            Self::Heap(words) => &mut words[..],
            Self::Mapped(words) => words,
        })
    }
}

pub struct Buffers {
    /// The input and the output, aligned for every type. With a device, they are its copies.
    host: [Words; 2],
    device: Option<Device>,
}

/// The size of each of a rank's two buffers, if this host has the memory for `local_ranks`.
pub fn size_for<'a>(
    cases: impl IntoIterator<Item = &'a Case>,
    local_ranks: usize,
) -> Result<usize, String> {
    let size = |case: &Case| case.size().max(RUN_IN_BLOCK * case.ranks);
    let size = cases.into_iter().map(size).max().unwrap_or(0);
    let system = rustix::system::sysinfo();
    let memory = u128::from(system.totalram) * u128::from(system.mem_unit);
    let limit =
        collrs::internal::doctor::group_limit("memory", &["memory.max", "memory.limit_in_bytes"]);
    let memory = limit.map_or(memory, |limit| memory.min(limit.into()));
    let needed = 2 * size as u128 * local_ranks as u128;
    if needed > memory {
        let (needed, memory) = (bytes(needed), bytes(memory));
        return Err(format!("the buffers need {needed}, and this host has {memory}: lower --end"));
    }
    Ok(size)
}

impl Buffers {
    /// Peers can map the buffers if they are `mapped`. A `device` has two of `size` bytes too.
    pub fn new(size: usize, mapped: bool, device: Option<Device>) -> Result<Self, String> {
        let allocate = || {
            let words = Words::zeroed(size.div_ceil(8), mapped);
            words.map_err(|cause| format!("no buffer of {size} bytes ({cause}): lower --end"))
        };
        Ok(Self { host: [allocate()?, allocate()?], device })
    }

    #[inline]
    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    #[inline]
    pub fn stream(&self) -> *mut c_void {
        self.device.as_ref().map_or(std::ptr::null_mut(), Device::stream)
    }

    /// Writes `rank`'s input, and spoils its output.
    pub fn prepare(&mut self, case: &Case, rank: usize) -> Result<(), String> {
        self.host[1].bytes()[case.output(rank)].fill(POISON);
        data::fill(
            case,
            rank,
            &mut self.host[usize::from(case.in_place)].bytes()[case.input(rank)],
        );
        let Some(device) = &self.device else { return Ok(()) };
        (0..2)
            .try_for_each(|buffer| device.upload(buffer, &self.host[buffer].bytes()[..case.size()]))
    }

    /// How many elements of the output are wrong, after one call on prepared buffers.
    pub fn count_wrong(&mut self, case: &Case, rank: usize, root: usize) -> Result<u64, String> {
        if let Some(device) = &self.device {
            device.download(1, &mut self.host[1].bytes()[..case.size()])?;
        }
        Ok(data::count_wrong(case, rank, root, &self.host[1].bytes()[case.output(rank)]))
    }

    /// The input and the output, which may overlap. Panics if they do not fit.
    #[inline]
    pub fn pointers(&mut self, case: &Case, rank: usize) -> (*const u8, *mut u8) {
        assert!(rank < case.ranks && case.size() <= self.host[1].bytes().len());
        let bases = match &self.device {
            Some(device) => device.addresses(),
            None => self.host.each_mut().map(|words| words.bytes().as_mut_ptr()),
        };
        let input = bases[usize::from(case.in_place)].wrapping_add(case.input(rank).start);
        (input, bases[1].wrapping_add(case.output(rank).start))
    }
}
