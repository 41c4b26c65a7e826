//! How far apart two pinned ranks' cores are: the time for a cache line to go and come back.

use crate::runner::communicator::Communicator;
use crate::runner::timing::{self, Pace, Stopwatch};
use crate::text::Result;
use collrs::ReduceOp::{Max, Min};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::thread::{CpuSet, sched_getaffinity};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

pub struct Line {
    word: &'static AtomicU64,
    /// The value that this rank waits for next.
    turn: u64,
}

impl Line {
    /// Both ranks map the file at `path`.
    pub fn map(world: &Communicator, path: &Path) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let first = (0..CpuSet::MAX_CPU).position(|core| allowed.is_set(core)).unwrap_or(0) as f64;
        if world.size() != 2 || world.combine(first, Min)? == world.combine(first, Max)? {
            return Err("--line needs two ranks that are pinned apart".into());
        }
        let file = std::fs::File::options().read(true).append(true).create(true).open(path)?;
        file.set_len(4096)?;
        let (access, anywhere) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
        // SAFETY: the mapping is new and aligned, is never removed, and is used only as this atomic.
        let word = unsafe {
            AtomicU64::from_ptr(mmap(anywhere, 8, access, MapFlags::SHARED, file, 0)?.cast())
        };
        word.store(0, Release);
        world.barrier()?;
        Ok(Self { word, turn: world.rank() as u64 })
    }

    /// In seconds. Both ranks call it together.
    pub fn round_trip(&mut self) -> timing::Result<f64> {
        let mut trip = |_: &mut Stopwatch| {
            while self.word.load(Acquire) != self.turn {}
            self.word.store(self.turn + 1, Release);
            self.turn += 2;
            Ok(())
        };
        timing::median_sample(&mut trip, Pace { steps: 32, samples: 9 })
    }
}
