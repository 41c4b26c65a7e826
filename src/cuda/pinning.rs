//! When memory may be pinned or freed.
//!
//! Either can wait for all work on every GPU of the process. If a stream of ours is waiting for a
//! peer, and that peer for the thread that pins, they deadlock. So both are done only while no
//! call of ours is on a stream, and meanwhile none is enqueued.

use super::backoff::Backoff;
use super::context::Context;
use super::order::Order;
use crate::os::fork::PerProcess;
use crate::os::sync::{Condvar, Mutex};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

#[derive(Default)]
struct State {
    orders: Vec<Weak<Order>>,
    /// The threads that do each. One of the two is always zero.
    enqueuing: usize,
    pinning: usize,
}

#[derive(Default)]
struct Process {
    state: Mutex<State>,
    pinned: Condvar,
}

static PROCESS: PerProcess<Process> = PerProcess::new();

/// While this lives, no thread starts to pin or free.
pub struct Enqueuing(());

/// While this lives, no call of ours is on a stream.
pub struct Idle(());

/// Has [`Idle`] cover the calls in `order`.
pub fn register(order: &Arc<Order>) {
    let orders = &mut PROCESS.get().state.lock().orders;
    orders.retain(|order| order.strong_count() > 0);
    orders.push(Arc::downgrade(order));
}

fn orders() -> Vec<Arc<Order>> {
    PROCESS.get().state.lock().orders.iter().filter_map(Weak::upgrade).collect()
}

impl Enqueuing {
    pub fn begin() -> Self {
        let process = PROCESS.get();
        let mut state = process.state.lock();
        process.pinned.wait_while(&mut state, |state| state.pinning > 0);
        state.enqueuing += 1;
        Self(())
    }
}

impl Drop for Enqueuing {
    fn drop(&mut self) {
        PROCESS.get().state.lock().enqueuing -= 1;
    }
}

impl Idle {
    /// `None` if the streams stay busy for `limit`. The caller works in `context`.
    pub fn within(limit: Duration, context: &Context) -> Option<Self> {
        let (began, mut backoff) = (Instant::now(), Backoff::default());
        let is_busy = |order: &Arc<Order>| order.is_settled() == Ok(false);
        // The thread of another GPU can launch a graph at any time, and we would not know.
        let can_start = |order: &Arc<Order>| !order.is_in(context) && order.has_graphs();
        while !orders().iter().any(can_start) {
            // The first look holds up no other thread.
            if !orders().iter().any(is_busy)
                && let Some(idle) = Self::claim()
                && !orders().iter().any(|order| is_busy(order) || can_start(order))
            {
                return Some(idle);
            }
            if began.elapsed() >= limit {
                break;
            }
            backoff.pause();
        }
        None
    }

    fn claim() -> Option<Self> {
        let mut state = PROCESS.get().state.lock();
        (state.enqueuing == 0).then(|| {
            state.pinning += 1;
            Self(())
        })
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        let process = PROCESS.get();
        process.state.lock().pinning -= 1;
        process.pinned.notify_all();
    }
}
