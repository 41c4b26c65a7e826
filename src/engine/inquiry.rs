//! Lets any thread ask a wait that is going on whom it is for.

use crate::os::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// An engine that has not answered by now is busy, not waiting.
const ANSWER_LIMIT: Duration = Duration::from_millis(600);

#[derive(Default)]
pub struct Inquiry(Mutex<Questions>);

#[derive(Default)]
struct Questions {
    askers: usize,
    answers: u64,
    absent: Vec<usize>,
    /// The threads that wait for all requests.
    draining: usize,
}

impl Inquiry {
    pub fn is_open(&self) -> bool {
        self.0.lock().askers > 0
    }

    /// Runs `wait`, which returns when all requests have finished.
    pub fn draining(&self, wait: impl FnOnce()) {
        self.0.lock().draining += 1;
        wait();
        self.0.lock().draining -= 1;
    }

    pub fn is_draining(&self) -> bool {
        self.0.lock().draining > 0
    }

    pub fn answer(&self, absent: Vec<usize>) {
        let mut questions = self.0.lock();
        questions.answers += 1;
        questions.absent = absent;
    }

    /// The absent ranks, or none if `is_over` says first that the wait has ended.
    pub fn ask(&self, is_over: impl Fn() -> bool) -> Vec<usize> {
        let deadline = Instant::now() + ANSWER_LIMIT;
        let mut questions = self.0.lock();
        let before = questions.answers;
        questions.askers += 1;
        while questions.answers == before && !is_over() && Instant::now() < deadline {
            MutexGuard::unlocked(&mut questions, || std::thread::sleep(Duration::from_millis(5)));
        }
        questions.askers -= 1;
        if questions.answers == before { Vec::new() } else { questions.absent.clone() }
    }
}
