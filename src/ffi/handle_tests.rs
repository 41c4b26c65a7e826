//! Tests of the table of handles. `tests/loom` has its orderings.

use super::handle::{MARK, MOST_HANDLES, PAGES, Table, locate};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

#[test]
fn stale_and_foreign_handles_are_refused() {
    let table = Table::<u32, 1>::new();
    let first = table.insert(1).unwrap();
    let stale = first.handle();
    assert!(table.insert(2).is_none());
    assert!(first.close());
    let second = table.insert(3).unwrap().handle();
    assert_eq!(table.get(second).as_deref(), Some(&3));
    for handle in [stale, 0, u64::MAX, second ^ MARK, second + 1, &raw const table as u64] {
        assert!(table.get(handle).is_none(), "{handle:#x}");
    }
}

#[test]
fn pages_hold_every_index_once() {
    let table = Table::<usize, 1000>::new();
    let handles: Vec<_> = (0..1000).map(|value| table.insert(value).unwrap().handle()).collect();
    assert!(table.insert(0).is_none());
    for (value, handle) in handles.into_iter().enumerate() {
        assert_eq!(table.get(handle).as_deref(), Some(&value));
    }
    assert_eq!(locate(MOST_HANDLES - 1).0, PAGES - 1);
}

#[test]
fn the_last_use_drops_the_value() {
    let table = Table::<Arc<()>, 4>::new();
    let value = Arc::new(());
    let held = table.insert(value.clone()).unwrap();
    assert!(held.clone().close());
    assert!(table.get(held.handle()).is_none());
    assert_eq!(Arc::strong_count(&value), 2);
    assert!(!held.close());
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn look_ups_race_with_closing_and_reuse() {
    let table = Table::<(AtomicU64, Arc<()>), 8>::new();
    let (alive, latest, done) = (Arc::new(()), AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    let handle = latest.load(Acquire);
                    if let Some(value) = table.get(handle) {
                        assert_eq!(value.0.load(Relaxed), handle);
                    }
                }
            });
        }
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(300) {
            // Each reader can hold back one slot at most.
            let value = table.insert((AtomicU64::new(0), alive.clone())).unwrap();
            value.0.store(value.handle(), Relaxed);
            latest.store(value.handle(), Release);
            value.close();
        }
        done.store(true, Relaxed);
    });
    assert_eq!(Arc::strong_count(&alive), 1);
}
