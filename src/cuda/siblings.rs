//! Waits for the ranks that are on this process's other GPUs. Until they have pinned their memory,
//! a call of this rank would hold them up, and wait for them in its turn.

use super::backoff::Backoff;
use crate::engine::Executor;
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A communicator, by the number that its ranks share, and an occasion.
type Key = (u64, Vec<u8>);

/// How many ranks have yet to come to each barrier that has begun.
static ABSENT: PerProcess<Mutex<HashMap<Key, usize>>> = PerProcess::new();

/// Returns when all of `executor`'s ranks in this process have come with the same `occasion`. It
/// gives up if the communicator fails, which its next call reports, or after `limit`.
pub fn await_other_gpus(
    executor: &Executor,
    occasion: &[u8],
    limit: Option<Duration>,
    is_aborted: impl Fn() -> bool,
) {
    let rank_table = &executor.member().rank_table;
    let own = &rank_table.members[rank_table.rank];
    let here = rank_table.members.iter().filter(|member| member.address.name == own.address.name);
    let gpus = Vec::from_iter(here.filter_map(|member| member.gpu));
    if own.gpu.is_none_or(|own| gpus.iter().all(|gpu| *gpu == own)) {
        return;
    }
    let key = (executor.member().context, occasion.to_vec());
    {
        let mut barriers = ABSENT.get().lock();
        let absent = barriers.entry(key.clone()).or_insert(gpus.len());
        *absent -= 1;
        if *absent == 0 {
            barriers.remove(&key);
        }
    }
    let (began, mut backoff) = (Instant::now(), Backoff::default());
    while ABSENT.get().lock().contains_key(&key) {
        let is_late = limit.is_some_and(|limit| began.elapsed() >= limit);
        if is_late || is_aborted() || executor.status().is_err() {
            return;
        }
        backoff.pause();
    }
}
