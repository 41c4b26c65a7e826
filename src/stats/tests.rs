//! The counters against a plain model, and the timeline's bound.

use super::{Counters, Entry, Origin, Statistic};
use crate::types::Routine;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::Duration;

fn counters(tracing: bool) -> Counters {
    Counters::new(vec!["shm", "shm", "tcp"], Vec::new, tracing)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn series_add_up_as_single_calls_do(
        steps in prop::collection::vec((0..100, 1..3usize, prop_oneof![0..3u64, 0..300u64]), 0..2000)
    ) {
        let (counters, mut on) = (counters(false), true);
        let mut series = [1, 2].map(|peer| {
            let mut series = counters.series();
            let fill = |entry: &mut Entry| entry.set_message(Some(peer), false, 3);
            counters.describe(&mut series, Routine::SendRecv, fill);
            series
        });
        let mut model = BTreeMap::<usize, Vec<u64>>::new();
        for (action, peer, bytes) in steps.into_iter().chain([(2, 1, 0), (2, 2, 0)]) {
            match action {
                0 => {
                    counters.reset();
                    model.clear();
                }
                1 => {
                    on = bytes > 0;
                    counters.switch(on);
                }
                2 => {
                    let sizes = model.entry(peer).or_default();
                    let (value, max) = (sizes.iter().sum(), *sizes.iter().max().unwrap_or(&0));
                    let expected = Some(Statistic { count: sizes.len() as u64, value, max });
                    let (all, transport) = (counters.snapshot(), ["", "shm", "tcp"][peer]);
                    prop_assert_eq!(all.get(&format!("peer-{peer}-payload-send")), expected);
                    prop_assert_eq!(all.get(&format!("{transport}-payload-send")), expected);
                }
                3 => {
                    let fill = |entry: &mut Entry| entry.set_message(Some(peer), false, 3);
                    counters.describe(&mut series[peer - 1], Routine::SendRecv, fill);
                }
                4..50 if bytes > 0 => {
                    series[peer - 1].add(bytes);
                    model.entry(peer).or_default().extend(on.then_some(3 * bytes));
                }
                _ => {
                    counters.message(Some(peer), false, bytes, None);
                    model.entry(peer).or_default().extend((on && bytes > 0).then_some(bytes));
                }
            }
        }
    }
}

#[test]
fn a_wait_counts_once_and_for_each_peer() {
    let (counters, step) = (counters(false), Duration::from_nanos(10));
    counters.wait(&[1, 2], Duration::ZERO, step);
    counters.wait(&[1, 2], step, step);
    counters.wait(&[2], Duration::ZERO, step);
    let all = counters.snapshot();
    assert_eq!(all.get("peer-1-wait-time"), Some(Statistic { count: 1, value: 20, max: 20 }));
    assert_eq!(all.get("peer-2-wait-time"), Some(Statistic { count: 2, value: 30, max: 20 }));
    assert_eq!(all.get("wait-time"), all.get("peer-2-wait-time"));
}

#[test]
fn sums_stop_at_the_largest_integer() {
    let counters = counters(false);
    (0..2).for_each(|_| counters.add("large", u64::MAX - 1).unwrap());
    let expected = Statistic { count: 2, value: u64::MAX, max: u64::MAX - 1 };
    assert_eq!(counters.snapshot().get("large"), Some(expected));
}

#[test]
fn a_timeline_keeps_the_latest_events_and_the_running_call() {
    let counters = counters(true);
    let routine = Routine::Barrier;
    for sequence in 1..=65_540 {
        counters.begin(routine.name(), sequence);
        counters.record(routine, |entry| entry.call = Some(0));
    }
    counters.begin("gather", 65_541);
    let (communicator, id, host) = ("world".into(), "0".into(), "left".into());
    let origin = Origin { communicator, id, rank: 0, size: 3, host, pid: 1, started: 0 };
    let mut text = Vec::new();
    let now = std::time::Instant::now();
    counters.with_timeline(|it| it.write(&mut text, &origin, &[], now)).unwrap().unwrap();
    let trace: Value = serde_json::from_slice(&text).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!((events.len(), &trace["otherData"]["dropped"]), (1 + 65_536 + 1, &4.into()));
    assert_eq!(events[1]["args"]["sequence"], 5);
    assert_eq!(events[65_537]["args"]["finished"], false);
}
