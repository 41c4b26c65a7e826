//! The library's queue, over an engine that moves no data.

#[path = "../../src/engine/drive.rs"]
mod drive;
#[path = "../../src/engine/hazards.rs"]
mod hazards;
#[path = "../../src/engine/order.rs"]
mod order;
#[path = "../../src/engine/queue.rs"]
pub mod queue;
#[path = "../../src/engine/request.rs"]
pub mod request;
#[path = "../../src/engine/shared.rs"]
pub mod shared;

mod executor;

use crate::primitives as sync;

pub mod work {
    use std::ops::Range;

    /// A collective, which ends in its second poll, or else once the peer's frame is there.
    #[derive(Clone, Copy)]
    pub struct Operation {
        pub needs_frame: bool,
    }

    pub struct PlanKey;

    impl Operation {
        pub fn key(&self) -> PlanKey {
            PlanKey
        }
    }

    /// A receive ends once this rank has made a send with its tag, as if the peer echoed that.
    #[derive(Clone, Copy)]
    pub struct Transfer {
        pub tag: u32,
        pub peer: Option<usize>,
        pub address: usize,
    }

    #[derive(Clone, Copy)]
    pub enum Work {
        Collective(Operation),
        Chain(()),
        Send(Transfer),
        Receive(Transfer),
        Local((), ()),
    }

    pub struct Touch {
        pub addresses: Range<usize>,
        pub writes: bool,
    }

    impl Work {
        pub fn take(&mut self) -> Self {
            *self
        }

        pub fn is_heavy(&self, _ranks: usize) -> bool {
            matches!(self, Self::Collective(Operation { needs_frame: true }))
        }

        pub fn is_collective(&self) -> bool {
            matches!(self, Self::Collective(_))
        }

        pub fn each_touch(&self, _ranks: usize, mut visit: impl FnMut(Touch)) {
            let (Self::Send(message) | Self::Receive(message)) = self else { return };
            let writes = matches!(self, Self::Receive(_));
            visit(Touch { addresses: message.address..message.address + 1, writes });
        }
    }
}

pub mod setup {
    use super::{executor::Engine, shared::SharedState};
    use crate::{control::Membership, stats::Counters};

    pub struct Setup;

    impl Setup {
        pub fn engine(self, member: Membership) -> Engine {
            Engine::new(SharedState::new(member, String::new(), Counters, None).into())
        }
    }
}

/// A model has one communicator with requests.
mod unattended {
    pub fn turn_to<T>(_shared: &T, _leaves: bool) {}
}

/// A wait sleeps at once, with no spinning or yielding.
mod idle {
    use super::executor::Endpoints;
    use std::time::{Duration, Instant};

    pub const NAP: Duration = Duration::ZERO;
    pub const NAPS: u32 = 1;

    #[derive(Clone, Copy)]
    pub enum Next {
        Poll,
        Inspect(Instant),
        Sleep(Instant),
    }

    pub struct Idle {
        pub stopwatch: Stopwatch,
    }

    pub struct Stopwatch;

    pub fn note_wait(_: Duration) {}

    impl Drop for Idle {
        fn drop(&mut self) {}
    }

    impl Idle {
        pub fn new(_: &Endpoints, _is_caller: bool) -> Self {
            Self { stopwatch: Stopwatch }
        }

        pub fn pause(&mut self, _: &mut Endpoints) -> Next {
            Next::Sleep(Instant::now() - Duration::from_secs(1))
        }
    }

    impl Stopwatch {
        pub fn lap<T>(&mut self, _engines: T) {}
    }
}

/// No peer fails.
mod failure_detector {
    use super::shared::SharedState;
    use crate::error::Error;

    pub fn known_failure(_: &SharedState, _: Option<()>) -> Option<Error> {
        None
    }
}

mod inquiry {
    #[derive(Default)]
    pub struct Inquiry(());

    impl Inquiry {
        pub fn draining(&self, wait: impl FnOnce()) {
            wait()
        }

        pub fn ask(&self, _is_over: impl Fn() -> bool) -> Vec<usize> {
            Vec::new()
        }
    }
}
