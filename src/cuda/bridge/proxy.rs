//! The thread that runs a job when a stream rings for it. It makes no CUDA call: one could hang
//! behind the very stream that waits for this thread.
//!
//! It polls while a call is queued or a graph exists, about once a millisecond when idle, and
//! otherwise sleeps.

use super::flags::Flags;
use super::job::BridgeCall;
use crate::cuda::backoff::Backoff;
use crate::cuda::hold::Hold;
use crate::cuda::order::Life;
use crate::engine::Executor;
use crate::error::{Error, ErrorKind, Result};
use crate::os;
use crate::os::sync::{Condvar, Mutex, MutexGuard};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

/// A step in a communicator's end that must wait for its graphs. It makes no CUDA call.
pub type Last = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Book {
    /// What a stream may ring for, by number: once, or for as long as a graph lives.
    jobs: HashMap<u32, (BridgeCall, Option<Life>)>,
    last_number: u32,
    thread: Option<JoinHandle<()>>,
    /// The executor that the thread drives, for as long as it does, and whether it is in a job.
    executor: Option<Executor>,
    is_busy: bool,
    closing: bool,
    /// If there are any, the thread runs these and ends, once it has no job left.
    last: Vec<Last>,
}

pub struct Proxy {
    pub flags: Arc<Flags>,
    pub hold: Hold,
    book: Mutex<Book>,
    posted: Condvar,
}

impl Proxy {
    pub fn new(flags: Arc<Flags>, hold: Hold) -> Arc<Self> {
        let (book, posted) = Default::default();
        Arc::new(Self { flags, hold, book, posted })
    }

    /// Starts the thread, on first need.
    pub fn start(self: &Arc<Self>, executor: &Executor) -> Result<()> {
        let mut book = self.book.lock();
        if book.thread.is_none() {
            let (proxy, own) = (self.clone(), executor.share());
            book.thread = Some(os::spawn("collrs-cuda", move || proxy.serve(own))?);
            book.executor = Some(executor.share());
        }
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.book.lock().thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Gives the number to ring with, which is not zero.
    pub fn post(&self, job: BridgeCall, graph: Option<Life>) -> u32 {
        let book = &mut *self.book.lock();
        loop {
            book.last_number = book.last_number % u32::MAX + 1;
            if !book.jobs.contains_key(&book.last_number) {
                book.jobs.insert(book.last_number, (job, graph));
                self.posted.notify_one();
                return book.last_number;
            }
        }
    }

    /// Has the thread run `last` after its last job. Gives that back if it runs no more jobs.
    pub fn finish_with(&self, last: Last) -> Result<(), Last> {
        let mut book = self.book.lock();
        if book.executor.is_none() {
            return Err(last);
        }
        book.last.push(last);
        self.posted.notify_one();
        Ok(())
    }

    /// Ends the thread. The streams have drained or failed, so a job that it is in has been deserted.
    pub fn close(&self) {
        let (thread, deserted) = {
            let book = &mut *self.book.lock();
            book.closing = true;
            // The program's logger may end the communicator from the thread itself.
            let is_other =
                |thread: &mut JoinHandle<()>| thread.thread().id() != std::thread::current().id();
            (book.thread.take_if(is_other), book.executor.take().filter(|_| book.is_busy))
        };
        self.posted.notify_one();
        if let Some(executor) = deserted {
            executor.break_down(Error::new(ErrorKind::Cuda, "its stream stopped within a call"));
        }
        if let Some(thread) = thread {
            let _ = thread.join();
        }
        self.book.lock().jobs.clear();
    }

    /// Waits for a ring, and gives its number. It sleeps soundly only while there can be none.
    fn next_ring(&self, executor: &Executor) -> Option<u32> {
        let (mut book, mut backoff) = (self.book.lock(), Backoff::default());
        // A stream that no longer waits may be past its buffers already.
        while !book.closing && !self.flags.done().is_aborted() {
            let (number, last_posted) = (self.flags.doorbell().get(), book.last_number);
            if number != 0 {
                self.flags.doorbell().set(0);
                book.is_busy = true;
                return Some(number);
            }
            if book.jobs.is_empty() && !book.last.is_empty() {
                break;
            } else if book.jobs.is_empty() {
                self.posted.wait(&mut book);
            } else if let Some(nap) = backoff.nap() {
                self.posted.wait_for(&mut book, nap);
                book.jobs.retain(|_, (_, graph)| !graph.as_ref().is_some_and(Life::is_over));
                if !book.last.is_empty()
                    && MutexGuard::unlocked(&mut book, || self.gives_up(executor))
                {
                    break;
                }
            } else {
                MutexGuard::unlocked(&mut book, std::thread::yield_now);
            }
            if book.last_number != last_posted {
                backoff = Backoff::default();
            }
        }
        None
    }

    /// Stops serving a communicator that the program has ended, if no call on it can succeed any
    /// more. The program cannot take part in a recovery, which waits until this rank has left.
    fn gives_up(&self, executor: &Executor) -> bool {
        let stops_every_call = executor.member().events().stops_every_call();
        let Some(error) = executor.status().err().filter(|_| stops_every_call) else {
            return false;
        };
        let has_calls = self.book.lock().jobs.values().any(|(_, graph)| graph.is_none());
        // A graph spoils nothing until it is replayed, and is logged then.
        if has_calls || self.hold.would_hold() {
            self.hold.fail(&error);
        } else {
            self.hold.release();
        }
        true
    }

    fn answer(&self, number: u32, executor: &Executor) -> Result<()> {
        let unknown =
            || Error::internal(format!("a stream rang for batch {number}, which is gone"));
        let (job, graph) = self.book.lock().jobs.remove(&number).ok_or_else(unknown)?;
        job.run(executor, &self.flags)?;
        let finish = job.finish;
        // A caller's operator must not outlive its call.
        match graph {
            Some(_) => _ = self.book.lock().jobs.insert(number, (job, graph)),
            None => drop(job),
        }
        self.book.lock().is_busy = false;
        self.flags.done().set(finish);
        Ok(())
    }

    fn serve(&self, executor: Executor) {
        while let Some(number) = self.next_ring(&executor) {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.answer(number, &executor)));
            if let Err(error) = outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
                // The error must show before the stream goes on.
                if executor.check_failure().is_ok() {
                    executor.break_down(error.clone());
                }
                self.hold.fail(&executor.check_failure().err().unwrap_or(error));
                break;
            }
        }
        drop(executor);
        let last = {
            let mut book = self.book.lock();
            book.executor = None;
            std::mem::take(&mut book.last)
        };
        last.into_iter().for_each(|last| last());
    }
}
