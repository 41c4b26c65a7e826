//! Tests of the locks on real threads. `tests/loom` has their orderings.

use super::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

#[test]
fn threads_take_strict_turns() {
    let (turn, changed) = (Mutex::new(0), Condvar::default());
    let deadline = Instant::now() + Duration::from_secs(60);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (turn, changed) = (&turn, &changed);
            scope.spawn(move || {
                for round in 0..500 {
                    let mut turn = turn.lock();
                    changed.wait_while_until(&mut turn, |turn| *turn % 4 != thread, deadline);
                    assert_eq!(*turn, 4 * round + thread);
                    *turn += 1;
                    changed.notify_all();
                }
            });
        }
    });
    assert!(Instant::now() < deadline);
}

#[test]
fn timed_waits_end() {
    let (lock, limit) = (Mutex::new(()), Duration::from_millis(5));
    let mut guard = lock.lock();
    assert!(lock.try_lock_for(limit).is_none());
    assert!(Condvar::default().wait_for(&mut guard, limit).timed_out());
    drop(guard);
    assert!(lock.try_lock_for(limit).is_some());
}
