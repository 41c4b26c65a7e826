//! The least of the library's other modules that the queue needs.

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

pub mod stats {
    pub struct Counters;
}

pub mod wire {
    pub struct Report {
        pub completed: u64,
    }
}

pub mod os {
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
