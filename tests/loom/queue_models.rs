//! A communicator's queue: who drives the engine, how it changes hands, and who is woken.

use crate::control::Membership;
use crate::engine::queue::{Executor, Started};
use crate::engine::setup::Setup;
use crate::engine::shared::Stop;
use crate::engine::work::{Operation, Transfer, Work};
use crate::error::Result;
use crate::primitives::{BUG, Bug, JoinHandle, Mutex, futex, spawn};
use std::mem::ManuallyDrop;
use std::sync::Arc;

const QUICK: Operation = Operation { needs_frame: false };
const SLOW: Operation = Operation { needs_frame: true };

/// Each tag has a buffer for its sends, and another for its receives.
fn send(tag: u32) -> Work {
    Work::Send(Transfer { tag, peer: Some(1), address: 2 * tag as usize })
}

fn receive(tag: u32) -> Work {
    Work::Receive(Transfer { tag, peer: Some(1), address: 2 * tag as usize + 1 })
}

/// A model that has failed cannot be scheduled any more, so it must not drop this.
fn executor() -> ManuallyDrop<Executor> {
    ManuallyDrop::new(Executor::new(Membership::default(), Setup))
}

/// Runs `body`, and then drops its executor, with every schedule of up to so many `preemptions`.
fn model(preemptions: usize, body: fn(&Executor)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.check(move || {
        crate::atomics::prepare(2);
        futex::prepare();
        crate::os::fork::GLOBAL.set(None);
        let executor = executor();
        body(&executor);
        drop(ManuallyDrop::into_inner(executor));
    });
}

fn beside(executor: &Executor, body: fn(&Executor)) -> JoinHandle<()> {
    let shared = executor.share();
    spawn("caller", move || body(&shared)).unwrap()
}

fn run(executor: &Executor, work: Work) -> Result<()> {
    // SAFETY: a model's work points to nothing.
    unsafe { executor.run(work) }
}

fn start(executor: &Executor, works: Vec<Work>) -> Started {
    // SAFETY: a model's work points to nothing.
    unsafe { Executor::start_all(vec![(executor, works)]) }.unwrap()
}

fn finish(request: &Started) {
    assert_eq!(request.wait(None), Some(Ok(())));
}

/// The receiver may do the other thread's work, while the progress thread wakes up for it.
fn two_threads_block(executor: &Executor) {
    let receiver = beside(executor, |executor| run(executor, receive(1)).unwrap());
    run(executor, send(1)).unwrap();
    receiver.join().unwrap();
    finish(&start(executor, vec![Work::Collective(QUICK)]));
}

#[test]
fn the_progress_thread_outlives_work_that_a_caller_did() {
    model(2, two_threads_block);
}

#[test]
fn two_threads_take_turns_at_calls() {
    model(2, |executor| {
        let receiver = beside(executor, |executor| {
            run(executor, receive(1)).unwrap();
            run(executor, receive(2)).unwrap();
        });
        run(executor, send(1)).unwrap();
        run(executor, send(2)).unwrap();
        receiver.join().unwrap();
    });
}

#[test]
fn a_caller_hands_unfinished_work_to_the_progress_thread() {
    model(2, |executor| {
        let receiver = beside(executor, |executor| run(executor, receive(1)).unwrap());
        let request = start(executor, vec![send(1), Work::Collective(SLOW)]);
        receiver.join().unwrap();
        executor.member().deliver_frame();
        finish(&request);
    });
}

#[test]
fn a_caller_never_takes_an_engine_that_has_work() {
    model(1, |executor| {
        let first = beside(executor, |executor| run(executor, Work::Collective(QUICK)).unwrap());
        let receiver = beside(executor, |executor| {
            run(executor, receive(1)).unwrap();
            executor.member().deliver_frame();
        });
        finish(&start(executor, vec![send(1), Work::Collective(SLOW)]));
        [first, receiver].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_drop_finishes_requests_that_wait_for_each_other() {
    model(3, |_| {
        let executor = executor();
        let requests = [receive(1), receive(1), send(1)].map(|work| start(&executor, vec![work]));
        drop(ManuallyDrop::into_inner(executor));
        for request in requests {
            assert_eq!(request.wait(Some(Default::default())), Some(Ok(())));
        }
    });
}

#[test]
fn a_finalize_finishes_requests() {
    model(2, |executor| {
        let peer = beside(executor, |executor| executor.member().deliver_frame());
        let request = start(executor, vec![Work::Collective(SLOW)]);
        executor.finalize();
        assert_eq!(request.wait(Some(Default::default())), Some(Ok(())));
        peer.join().unwrap();
    });
}

#[test]
fn a_destroy_waits_for_requests() {
    crate::atomics::check_orderings(&["engine/shared.rs", "engine/queue.rs"], || {
        model(2, |executor| {
            let peer = beside(executor, |executor| executor.member().deliver_frame());
            start(executor, vec![Work::Collective(SLOW)]);
            executor.finish_requests();
            assert!(executor.member().has_frame());
            peer.join().unwrap();
        })
    });
}

#[test]
fn an_abort_ends_blocked_calls_and_requests() {
    model(2, |executor| {
        let receiver = beside(executor, |executor| assert!(run(executor, receive(1)).is_err()));
        let request = start(executor, vec![receive(2)]);
        executor.stop(Stop::Abort);
        assert!(matches!(request.wait(Some(Default::default())), Some(Err(_))));
        receiver.join().unwrap();
    });
}

#[test]
fn a_group_drives_two_communicators_beside_another_thread() {
    model(1, |first| {
        let second = executor();
        let sender = beside(&second, |second| run(second, send(1)).unwrap());
        let batches = vec![(first, vec![Work::Collective(QUICK)]), (&*second, vec![receive(1)])];
        // SAFETY: a model's work points to nothing.
        unsafe { Executor::run_all(batches) }.unwrap();
        sender.join().unwrap();
        drop(ManuallyDrop::into_inner(second));
    });
}

#[test]
fn each_callback_runs_once() {
    model(2, |executor| {
        let calls = Arc::new((Mutex::new(0), crate::primitives::Condvar::default()));
        let request = start(executor, vec![Work::Collective(QUICK)]);
        for calls in [calls.clone(), calls.clone()] {
            let count = move |result: Result<()>| {
                *calls.0.lock() += usize::from(result.is_ok());
                calls.1.notify_all();
            };
            request.then(Box::new(count)).unwrap();
        }
        calls.1.wait_while(&mut calls.0.lock(), |calls| *calls != 2);
    });
}

fn plant(bug: Bug) {
    BUG.set(Some(bug));
    model(2, two_threads_block);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_its_notice_the_progress_thread_sleeps_on() {
    plant(Bug::NoNotifyOne);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_its_notice_a_caller_sleeps_on() {
    plant(Bug::NoNotifyAll);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_the_fence_a_driver_misses_queued_work() {
    plant(Bug::AlertWithoutFence);
}
