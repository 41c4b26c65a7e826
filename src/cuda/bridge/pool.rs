//! The pinned memory that stands in for device buffers.
//!
//! Batches run one at a time, so each has the whole pool, and queued calls cost no memory. When the
//! pool is too small and cannot grow just then, a batch gets ordinary memory instead.
//!
//! It holds the device buffers of a whole batch; of a call with varying sizes, from its first block
//! to its last. It starts at `COLLRS_STAGING_SIZE`, and at least doubles when it grows. The host's
//! other ranks read what it has grown by in place. A call waits up to 0.25 s for a moment at which
//! `pinning` allows that. Later calls try again, but a captured call keeps its way.

use crate::config::CUDA_PINNED_LIMIT;
use crate::cuda::context::Context;
use crate::cuda::memory::{Pinned, Region, Registered};
use crate::cuda::pinning::Idle;
use crate::error::{Error, ErrorKind, Result};
use crate::os::{heap, memory::page_size};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Every place in the pool is aligned to this.
pub const ALIGNMENT: usize = 256;

/// How long a call waits for the process's streams to be idle, so that the pool can grow. If they
/// are not, no call waits again for a while, which doubles each time.
const IDLE_WAIT: Duration = Duration::from_millis(250);
const FIRST_RESPITE: Duration = Duration::from_secs(1);

/// Stand-ins that are not pinned, and the addresses of the pinned memory that their data goes through.
pub struct Overflow {
    _memory: Arc<Lendable>,
    pub window: Range<usize>,
}

pub struct Pool {
    context: Arc<Context>,
    /// Streams and graphs hold addresses in these, so the pool grows by adding one.
    slabs: Vec<Box<dyn Region>>,
    limit: usize,
    overflow: Option<Arc<Lendable>>,
    /// When a wait for idle streams last failed, and how long after that the next may come.
    respite: Option<(Instant, Duration)>,
}

/// Memory that the host's other ranks read where it lies, which saves the executor a copy.
struct Lendable {
    address: usize,
    len: usize,
}

impl Lendable {
    fn new(len: usize) -> Result<Self> {
        Ok(Self { address: heap::allocate(len)?.as_ptr().expose_provenance(), len })
    }
}

impl Region for Lendable {
    fn base(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Lendable {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation, and its users keep it alive.
        unsafe { heap::free(self.base()) };
    }
}

impl Pool {
    pub fn new(context: &Arc<Context>, slab: Pinned, limit: usize) -> Self {
        let slabs: Vec<Box<dyn Region>> = vec![Box::new(slab)];
        Self { context: context.clone(), slabs, limit, overflow: None, respite: None }
    }

    pub fn size(&self) -> usize {
        self.slabs.iter().map(|slab| slab.size()).sum()
    }

    /// The address of each of `sizes` in the first slab with room, or the bytes that found none.
    fn fit(&self, sizes: &[usize]) -> Result<Vec<usize>, usize> {
        let (mut used, mut lacking) = (vec![0; self.slabs.len()], 0);
        let place = |&size: &usize| {
            let mut slabs = self.slabs.iter().zip(&mut used);
            let Some((slab, used)) = slabs.find(|(slab, used)| size <= slab.size() - **used) else {
                lacking += size;
                return 0;
            };
            slab.base().expose_provenance() + std::mem::replace(used, *used + size)
        };
        let places = sizes.iter().map(place).collect();
        if lacking == 0 { Ok(places) } else { Err(lacking) }
    }

    fn await_idle(&mut self) -> Option<Idle> {
        let waits = self.respite.is_none_or(|(since, length)| since.elapsed() >= length);
        let idle = Idle::within(if waits { IDLE_WAIT } else { Duration::ZERO }, &self.context);
        if idle.is_some() {
            self.respite = None;
        } else if waits {
            let length = self.respite.map_or(FIRST_RESPITE, |last| last.1.saturating_mul(2));
            self.respite = Some((Instant::now(), length));
        }
        idle
    }

    fn overflow(&mut self, sizes: &[usize], total: usize) -> Result<(Vec<usize>, Overflow)> {
        let memory = match self.overflow.take().filter(|memory| memory.len >= total) {
            Some(memory) => memory,
            None => Arc::new(Lendable::new(total.next_power_of_two().min(self.limit))?),
        };
        let place = |next: &mut usize, size: &usize| Some(std::mem::replace(next, *next + size));
        let places = sizes.iter().scan(memory.address, place).collect();
        let slab = self.slabs.iter().max_by_key(|slab| slab.size());
        let slab =
            slab.ok_or_else(|| Error::new(ErrorKind::System, "no memory could be pinned"))?;
        let start = slab.base().expose_provenance();
        let _memory = self.overflow.insert(memory).clone();
        Ok((places, Overflow { _memory, window: start..start + slab.size() }))
    }

    /// Finds a place for each of `sizes`, which are multiples of the alignment: all in the pool, or
    /// all in the overflow.
    pub fn place(
        &mut self,
        sizes: &[usize],
        has_graphs: bool,
    ) -> Result<(Vec<usize>, Option<Overflow>)> {
        let (limit, total) = (self.limit, sizes.iter().copied().fold(0, usize::saturating_add));
        let refuse = |beside: &str| {
            let name = CUDA_PINNED_LIMIT.name;
            let text = format!(
                "the call or group needs {total} bytes of pinned memory{beside}, and {name} is {limit}"
            );
            Err(Error::new(ErrorKind::System, text))
        };
        if total > limit {
            return refuse("");
        }
        let mut lacking = match self.fit(sizes) {
            Ok(places) => return Ok((places, None)),
            Err(lacking) => lacking,
        };
        let starts_again = lacking > limit - self.size();
        if starts_again && has_graphs {
            return refuse(" beside what graphs hold");
        }
        let Some(_idle) = self.await_idle() else {
            return self.overflow(sizes, total).map(|(places, overflow)| (places, Some(overflow)));
        };
        self.overflow = None;
        if starts_again {
            self.slabs.clear();
            lacking = total;
        }
        // Doubling keeps growth rare, as it can wait for all the work of the process.
        let bytes = lacking.max(self.size()).next_multiple_of(page_size()).min(limit - self.size());
        // Not every system lets the driver pin memory that is shared.
        self.slabs.push(
            match Lendable::new(bytes).and_then(|slab| Registered::new(&self.context, slab)) {
                Ok(slab) => Box::new(slab),
                Err(_) => Box::new(Pinned::new(&self.context, bytes)?),
            },
        );
        Ok((self.fit(sizes).expect("the new slab holds what the others do not"), None))
    }
}
