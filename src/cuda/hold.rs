//! What becomes of a communicator's streams after a fault.
//!
//! Once their waits are ended, the work behind them runs on garbage. NCCL's clients count on that
//! not happening, and some never ask for errors. So under NCCL's names the waits stay, until the
//! program shows that it knows.

use crate::error::Error;
use crate::logging::emit;
use crate::os::sync::Mutex;

/// Ends waits that are on streams or in graphs, for good. It makes no CUDA call.
pub type Release = Box<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct State {
    holds: bool,
    /// The shrinks of this communicator, and the inits that wait for its streams, in progress.
    suspensions: usize,
    is_logged: bool,
    failed: bool,
}

pub struct Hold {
    release: Release,
    state: Mutex<State>,
}

impl State {
    fn would_hold(&self) -> bool {
        self.holds && self.suspensions == 0
    }
}

impl Hold {
    pub fn new(holds: bool, release: Release) -> Self {
        Self { release, state: Mutex::new(State { holds, ..State::default() }) }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if state.failed && !state.would_hold() {
            (self.release)();
        }
    }

    /// A call on a stream has failed. The first is logged, before any stream goes on.
    pub fn fail(&self, error: &Error) {
        let consequence = match self.would_hold() {
            true => "holds its CUDA streams until an abort, destroy, revoke, shrink or recovery",
            false => "lets its CUDA streams go on, with garbage in the outputs",
        };
        // The program's logger may abort the communicator, so it does not run under the lock.
        let is_first = !std::mem::replace(&mut self.state.lock().is_logged, true);
        if is_first {
            emit!(Warn, "a communicator has failed, and {consequence}: {error}");
        }
        self.change(|state| state.failed = true);
    }

    /// Whether a fault would hold the streams.
    pub fn would_hold(&self) -> bool {
        self.state.lock().would_hold()
    }

    /// No fault holds the streams from now on, not even an earlier one.
    pub fn end(&self) {
        self.change(|state| state.holds = false);
    }

    /// As [`end`](Self::end), but a later fault holds them again after [`resume`](Self::resume).
    pub fn suspend(&self) {
        self.change(|state| state.suspensions += 1);
    }

    pub fn resume(&self, has_failed: bool) {
        self.change(|state| {
            state.suspensions -= 1;
            state.holds &= !(has_failed || state.failed);
        });
    }

    /// Ends the waits, with or without a fault.
    pub fn release(&self) {
        self.end();
        (self.release)();
    }

    pub fn is_holding(&self) -> bool {
        let state = self.state.lock();
        state.failed && state.would_hold()
    }
}
