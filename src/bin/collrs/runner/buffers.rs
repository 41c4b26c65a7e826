//! A rank's two buffers, in the kind of memory that was asked for.

use super::case::Case;
use super::data;
use super::device::Device;
use super::library::Library;
use crate::text::bytes;
use std::ffi::c_void;

/// What a communicator is run in with. [`size_for`] leaves room for such a block for each rank.
pub const RUN_IN_BLOCK: usize = 16 << 10;
/// What the output holds before a checked call.
const POISON: u8 = 0xa5;

enum Words {
    Heap(Vec<u64>),
    Mapped(&'static mut [u64]),
}

impl Words {
    fn zeroed(size: usize, allocator: Option<&Library>) -> Result<Self, String> {
        let (count, mut words) = (size.div_ceil(8), Vec::new());
        if let Some(library) = allocator {
            return library.allocate(count).map(Self::Mapped);
        }
        words.try_reserve_exact(count).map_err(|error| error.to_string())?;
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
    rewrites: u8,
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
    let memory = group_memory().map_or(memory, |limit| memory.min(limit.into()));
    let needed = 2 * size as u128 * local_ranks as u128;
    if needed > memory {
        let (needed, memory) = (bytes(needed), bytes(memory));
        return Err(format!("the buffers need {needed}, and this host has {memory}: lower --end"));
    }
    Ok(size)
}

/// The limit of this process's control group.
pub fn group_memory() -> Option<u64> {
    collrs::internal::doctor::group_limit("memory", &["memory.max", "memory.limit_in_bytes"])
}

impl Buffers {
    /// The input and the output, from the heap or from a library. A `device` has two like them.
    pub fn new(
        sizes: [usize; 2],
        allocator: Option<&Library>,
        device: Option<Device>,
    ) -> Result<Self, String> {
        let allocate = |size| {
            let words = Words::zeroed(size, allocator);
            words.map_err(|cause| format!("no buffer of {size} bytes ({cause}): lower --end"))
        };
        Ok(Self { host: [allocate(sizes[0])?, allocate(sizes[1])?], device, rewrites: 0 })
    }

    #[inline]
    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    #[inline]
    pub fn stream(&self) -> *mut c_void {
        self.device.as_ref().map_or(std::ptr::null_mut(), Device::stream)
    }

    #[inline]
    pub fn input(&mut self, case: &Case, rank: usize) -> &mut [u8] {
        &mut self.host[usize::from(case.in_place)].bytes()[case.input(rank)]
    }

    #[inline]
    fn output(&mut self, case: &Case, rank: usize) -> &mut [u8] {
        &mut self.host[1].bytes()[case.output(rank)]
    }

    pub fn spoil_output(&mut self, case: &Case, rank: usize) {
        self.output(case, rank).fill(POISON);
    }

    /// Writes `rank`'s input, and spoils its output.
    pub fn prepare(&mut self, case: &Case, rank: usize) -> Result<(), String> {
        self.spoil_output(case, rank);
        data::fill(case, rank, self.input(case, rank));
        let Some(device) = &self.device else { return Ok(()) };
        (0..2)
            .try_for_each(|buffer| device.upload(buffer, &self.host[buffer].bytes()[..case.size()]))
    }

    /// Writes new input, as a program would: with ordinary stores, which `memset` may not use. The
    /// values are normal numbers in every floating-point type.
    #[inline]
    pub fn rewrite(&mut self, case: &Case, rank: usize) {
        self.rewrites = self.rewrites.wrapping_add(1);
        let element = [self.rewrites, 0x3c, 0, 0x3c];
        self.input(case, rank).as_chunks_mut().0.fill(element);
    }

    /// How many elements of the output are wrong, after one call on prepared buffers.
    pub fn count_wrong(&mut self, case: &Case, rank: usize, root: usize) -> Result<u64, String> {
        if let Some(device) = &self.device {
            device.download(1, &mut self.host[1].bytes()[..case.size()])?;
        }
        Ok(data::count_wrong(case, rank, root, self.output(case, rank)))
    }

    /// The input and the output, which may overlap. Panics if they do not fit.
    #[inline]
    pub fn pointers(&mut self, case: &Case, rank: usize) -> (*const u8, *mut u8) {
        let (input, output, from) =
            (case.input(rank), case.output(rank), usize::from(case.in_place));
        let host = self.host.each_mut().map(Words::bytes);
        assert!(input.end <= host[from].len() && output.end <= host[1].len());
        let bases = self.device.as_ref().map_or(host.map(<[u8]>::as_mut_ptr), Device::addresses);
        (bases[from].wrapping_add(input.start), bases[1].wrapping_add(output.start))
    }
}
