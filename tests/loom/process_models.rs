//! What the threads of one process share: locks, handles, globals, and the flags of a stream.

use crate::atomics::{AtomicU64, Plain, check_orderings, race};
use crate::cuda::flag::Flag;
use crate::ffi::handle::Table;
use crate::os::per_process::PerProcess;
use crate::os::sync::{Condvar, Mutex};
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
struct Guarded(Mutex<Plain>, Condvar);

#[test]
fn a_lock_orders_its_holders_and_loses_no_wake_up() {
    check_orderings(&["os/sync.rs"], || {
        let add = |Guarded(lock, _): &Guarded| {
            let value = lock.lock();
            value.write(value.read() + 1);
        };
        race(1, Guarded::default, [add, add], |it| assert_eq!(it.0.lock().read(), 2));
        let wait = |Guarded(lock, changed): &Guarded| {
            changed.wait_while(&mut lock.lock(), |value| value.read() == 0)
        };
        let notify = |Guarded(lock, changed): &Guarded| {
            lock.lock().write(1);
            changed.notify_one();
        };
        race(1, Guarded::default, [wait, notify], |_| ());
    });
}

/// Its drop counts as a write.
#[derive(Default)]
struct Value(Plain);

impl Drop for Value {
    fn drop(&mut self) {
        self.0.write(0);
    }
}

/// A table with one slot, and a handle that a program passes on with no ordering of its own.
struct Handles(Table<Value, 1>, AtomicU64);

impl Handles {
    fn new() -> Self {
        Self(Table::new(), AtomicU64::default())
    }

    fn insert(&self) {
        self.0.insert(Value::default()).inspect(|value| self.1.store(value.handle(), Relaxed));
    }

    fn look_up(&self) {
        self.0.get(self.1.load(Relaxed)).inspect(|value| _ = value.0.read());
    }

    fn close_and_insert(&self) {
        assert!(self.0.get(self.1.load(Relaxed)).unwrap().refuse());
        self.insert();
    }
}

#[test]
fn a_handle_leads_to_a_whole_value_that_outlives_its_uses() {
    check_orderings(&["ffi/handle.rs"], || {
        race(4, Handles::new, [Handles::insert, Handles::look_up], |_| ());
        let full = || {
            let handles = Handles::new();
            handles.insert();
            handles
        };
        race(4, full, [Handles::close_and_insert, Handles::look_up], |_| ());
    });
}

#[test]
fn a_global_is_whole_for_whoever_finds_it() {
    check_orderings(&["fork/per_process.rs"], || {
        let get = |global: &PerProcess<Plain>| _ = global.get().read();
        let peek = |global: &PerProcess<Plain>| _ = global.existing().map(Plain::read);
        race(1, PerProcess::new, [get, get], |_| ());
        race(1, PerProcess::new, [get, peek], |_| ());
    });
}

#[test]
fn a_flag_covers_what_came_before_it() {
    check_orderings(&["cuda/flag.rs"], || {
        let signal = |(flag, [data, error]): &(Flag, [Plain; 2])| {
            data.write(1);
            flag.set(1);
            error.write(1);
            flag.abort();
        };
        let look = |(flag, [data, error]): &(Flag, [Plain; 2])| {
            assert!(flag.get() == 0 || data.read() == 1);
            assert!(!flag.is_aborted() || error.read() == 1);
        };
        race(0, Default::default, [signal, look], |_| ());
    });
}
