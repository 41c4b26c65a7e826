//! The least of the library's other modules that the checked files need.

pub mod error {
    pub type Result<T> = std::result::Result<T, Error>;

    #[derive(Clone, Debug, PartialEq)]
    pub struct Error(pub String);

    impl Error {
        pub fn usage(text: impl Into<String>) -> Self {
            Self(text.into())
        }

        /// Loom reports by a panic, which must not end as a communicator's error.
        pub fn from_panic(panic: &(dyn std::any::Any + Send)) -> Self {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            panic!("{}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default())
        }
    }
}

#[path = "../../src/stats"]
pub mod stats {
    pub mod series;

    pub struct Counters;

    pub mod snapshot {
        pub struct Statistic {
            pub count: u64,
            pub value: u64,
            pub max: u64,
        }
    }

    pub fn new_series() -> series::Series {
        series::Series { cells: Default::default(), index: 0 }
    }

    pub fn read(series: &series::Series) -> snapshot::Statistic {
        series.cells.read()
    }
}

#[path = "../../src/ffi"]
pub mod ffi {
    pub mod handle;
}

#[path = "../../src/cuda"]
pub mod cuda {
    pub mod flag;

    use cudarc::driver;
}

pub mod wire {
    pub struct Report {
        pub completed: u64,
        pub calls: Vec<Fingerprint>,
        pub has_failed: bool,
    }

    #[derive(Clone, Copy)]
    pub struct Fingerprint(pub [u64; 3]);

    impl Fingerprint {
        pub fn sequence(self) -> u64 {
            self.0[0]
        }
    }

    pub enum Departure {
        Left,
        Aborted,
    }
}

#[path = "../../src/os"]
pub mod os {
    #[path = "fork/per_process.rs"]
    pub mod per_process;
    pub mod sync;

    pub(crate) use crate::atomics as atomic;
    use crate::primitives::futex;

    pub mod interrupt {
        use std::time::Instant;

        pub fn due(_: Instant) -> Option<Instant> {
            None
        }

        pub fn idle() {}

        pub fn poll(_: Instant) -> bool {
            false
        }
    }

    pub mod fork {
        use std::any::Any;
        use std::cell::Cell;
        use std::marker::PhantomData;

        thread_local! {
            /// The queue has one such global. Each run of a model empties this.
            pub static GLOBAL: Cell<Option<&'static dyn Any>> = const { Cell::new(None) };
        }

        pub fn without_fork<T>(action: impl FnOnce() -> T) -> T {
            action()
        }

        pub struct ForkCount;

        impl ForkCount {
            pub fn now() -> Self {
                Self
            }

            pub fn is_inherited(&self) -> bool {
                false
            }
        }

        pub struct PerProcess<T>(PhantomData<T>);

        impl<T: Default + 'static> PerProcess<T> {
            pub const fn new() -> Self {
                Self(PhantomData)
            }

            pub fn get(&self) -> &T {
                let value = GLOBAL.get().unwrap_or_else(|| Box::leak(Box::new(T::default())));
                GLOBAL.set(Some(value));
                value.downcast_ref().unwrap()
            }
        }
    }
}

pub mod control {
    use super::{error::Error, wire::Report};
    use crate::primitives::{BUG, Bug};
    use crate::transport::shm::doorbell::{self, Doorbell};
    use loom::sync::atomic::{AtomicBool, AtomicU32};
    use std::sync::atomic::Ordering::{Acquire, Release};

    #[derive(Default)]
    pub struct Events {
        pub gone: Vec<(usize, ())>,
    }

    #[derive(Default)]
    pub struct RankTable {
        pub members: [(); 2],
    }

    #[derive(Default)]
    pub struct Membership {
        pub rank_table: RankTable,
        version: AtomicU32,
        doorbell: Doorbell,
        /// Whether the one frame that a peer sends is there.
        frame: AtomicBool,
    }

    impl Membership {
        pub fn version(&self) -> u32 {
            self.version.load(Acquire)
        }

        /// The same steps as `RankState::alert`.
        pub fn alert(&self) {
            self.version.fetch_add(1, Release);
            if BUG.get() != Some(Bug::AlertWithoutFence) {
                doorbell::before_ringing();
            }
            self.doorbell.ring(doorbell::EVENTS);
        }

        /// Acts as the peer.
        pub fn deliver_frame(&self) {
            self.frame.store(true, Release);
            doorbell::before_ringing();
            self.doorbell.ring(doorbell::DATA);
        }

        pub fn has_frame(&self) -> bool {
            self.frame.load(Acquire)
        }

        pub fn status_block(&self) -> &Self {
            self
        }

        pub fn doorbell(&self) -> &Doorbell {
            &self.doorbell
        }

        pub fn completed(&self) -> u64 {
            0
        }

        pub fn events(&self) -> Events {
            Events::default()
        }

        pub fn report_of(&self, _: usize) -> Option<Report> {
            None
        }

        pub fn depart(&self, _: bool) {}
        pub fn probe(&self, _: usize) {}
        pub fn cannot_go_on(&self, _: Error) {}
    }
}
