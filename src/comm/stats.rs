//! A communicator's statistics.

use super::call::Call;
use super::communicator::Communicator;
use super::state::Formed;
use crate::engine::Work;
use crate::error::{Error, Result};
use crate::stats::{Counters, Statistic, Statistics};
use crate::types::{ReduceOp, Routine};
use crate::wire;

/// More than the statistics of any rank take.
const LARGEST_SHARE: u64 = 64 << 20;

/// Runs one of a merge's collectives, which move no payload.
fn exchange(formed: &Formed, call: Call) -> Result<()> {
    let mut work = call.check(formed)?;
    if let Work::Collective(operation) = &mut work {
        (operation.routine, operation.payload) = (Routine::MergeStats, false);
    }
    formed.settle()?;
    // SAFETY: the call's borrows last until this returns.
    unsafe { formed.executor.run(work) }
}

impl Communicator {
    fn counters(&self) -> Result<&Counters> {
        Ok(self.state.formed()?.executor.counters())
    }

    /// This rank's statistics. Any thread may ask at any time, after a failure too. A call in
    /// progress shows in the wait times, and in the rest once it has finished.
    ///
    /// ```
    /// let comm = collrs::Communicator::local()?;
    /// comm.run(collrs::Call::broadcast(&mut [0.0f32; 8], 0))?;
    /// comm.add_statistic("rows", 40)?;
    /// let statistics = comm.statistics()?;
    /// assert_eq!(statistics.get("broadcast-calls").unwrap().value, 32);
    /// assert_eq!(statistics.get("rows").unwrap().max, 40);
    /// assert_eq!(statistics.totals().sent.value, 0);
    /// # Ok::<(), collrs::Error>(())
    /// ```
    pub fn statistics(&self) -> Result<Statistics> {
        Ok(self.counters()?.snapshot())
    }

    /// Adds one `value` to a statistic of the caller's own, which begins at its first use. `name`
    /// has 1 to 255 bytes, and is not that of a built-in one.
    pub fn add_statistic(&self, name: &str, value: u64) -> Result<()> {
        self.counters()?.add(name, value)
    }

    /// Zeroes this rank's statistics. Their names stay.
    pub fn reset_statistics(&self) -> Result<()> {
        self.counters().map(Counters::reset)
    }

    /// Switches this rank's counting, and its timeline, off or back on.
    pub fn enable_statistics(&self, on: bool) -> Result<()> {
        self.counters().map(|counters| counters.switch(on))
    }

    /// The statistics of all ranks, [merged](Statistics::merge). It is a collective: all ranks call
    /// it, and get the same result. Each rank's own statistics stay its own.
    pub fn merged_statistics(&self) -> Result<Statistics> {
        let formed = self.state.usable()?;
        // It also waits for this rank's queued collectives, so that they are counted.
        exchange(formed, Call::barrier())?;
        let own = formed.executor.counters().snapshot();
        let mut share = wire::encode(&own.to_share());
        let mut longest = [share.len() as u64];
        exchange(formed, Call::all_reduce_in_place(&mut longest, ReduceOp::Max))?;
        if !(share.len() as u64..=LARGEST_SHARE).contains(&longest[0]) {
            return Err(Error::remote(format!("a rank has {} bytes of statistics", longest[0])));
        }
        share.resize(longest[0] as usize, 0);
        let mut shares = vec![0; share.len() * formed.size];
        exchange(formed, Call::all_gather(&share, &mut shares))?;
        let mut merged = own;
        for (rank, share) in shares.chunks(share.len()).enumerate() {
            if rank != formed.rank {
                let (theirs, _padding) =
                    postcard::take_from_bytes::<Vec<(String, Statistic)>>(share).map_err(|_| {
                        Error::remote(format!("rank {rank} sent garbled statistics"))
                    })?;
                theirs.into_iter().for_each(|(name, statistic)| merged.merge_one(name, statistic));
            }
        }
        Ok(merged)
    }
}
