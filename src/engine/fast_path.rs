//! Runs a small program straight through.
//!
//! When every message is one frame in shared memory, tasks need not take turns: each is done whole,
//! in order, without the bookkeeping that turns need. At the first that cannot be, the fast path
//! stops, and the program goes on from there a turn at a time.

use super::program::{Bases, Program};
use super::task::{FINISHED, Kind, Port, Task, link_to};
use crate::reduce::{self, Reducer, Source, Store};
use crate::transport::{Links, SMALLEST_ZERO_COPY_READ};
use crate::wire::{Fingerprint, Header};
use std::mem::MaybeUninit;

const MOST_OPERANDS: usize = 8;

/// Where the fast path stopped: at a task, of whose ports so many have been sent to.
pub struct Stall(usize, usize);

impl Program {
    /// Whether the tasks, which are those of the whole call, suit the fast path.
    pub fn fits_fast_path(&self, links: &Links) -> bool {
        let is_send = |task: &Task| matches!(task.kind, Kind::Send | Kind::BulkSend { .. });
        let is_small = |task: &Task| {
            let ports = &self.ports[task.ports.clone()];
            let is_one_frame = |port: &Port| {
                let bytes = task.total * if task.is_fold() { port.width } else { 1 };
                bytes < SMALLEST_ZERO_COPY_READ
                    && port.peer.is_none_or(|peer| links.takes_whole(link_to(peer), bytes))
            };
            (!task.is_fold() || ports.len() <= MOST_OPERANDS) && ports.iter().all(is_one_frame)
        };
        // Two ranks that each receive before they send would both stall.
        let sends_first = |(start, end): (&usize, &usize)| {
            let receives = |task: &&Task| {
                !is_send(task)
                    && self.ports[task.ports.clone()].iter().any(|port| port.peer.is_some())
            };
            !self.tasks[*start..*end].iter().skip_while(|task| !receives(task)).any(is_send)
        };
        self.tasks.iter().all(is_small)
            && [0].iter().chain(&self.ends).zip(&self.ends).all(sends_first)
    }

    /// Runs the tasks as `call`. It looks for each frame
    /// for a moment if it `lingers`, and otherwise once.
    #[inline(always)]
    pub fn fast_path(
        &self,
        call: Fingerprint,
        bases: &Bases,
        links: &mut Links,
        lingers: bool,
    ) -> Result<(), Stall> {
        for (index, task) in self.tasks.iter().enumerate() {
            let header = call.with_count(task.call.count() as usize).0;
            let (data, ports) = (task.home.address(bases), &self.ports[task.ports.clone()]);
            let mut leg = Leg { task, header, data, bases, links, lingers };
            // SAFETY: the tasks were made for buffers of these sizes, which overlap as these do.
            let outcome = unsafe {
                match (task.kind, &self.reducer) {
                    (Kind::Send, _) => leg.send(ports),
                    (Kind::BulkSend { .. }, _) => leg.send_shared(ports),
                    (Kind::Copy, _) => leg.copy(&ports[0]).ok_or(0),
                    (Kind::Fold { into_partial }, Some(reducer)) => {
                        leg.fold(ports, reducer, into_partial).ok_or(0)
                    }
                    (Kind::Fold { .. }, None) => Err(0),
                }
            };
            outcome.map_err(|sent| Stall(index, sent))?;
        }
        Ok(())
    }

    /// Makes the tasks ready to go on as `call`, from where the fast path stopped.
    #[inline(never)]
    pub fn resume(&mut self, call: Fingerprint, bases: &Bases, Stall(index, sent): Stall) {
        self.rewind(call, bases);
        self.tasks[..index].iter_mut().for_each(|task| task.done = FINISHED);
        let ports = &mut self.ports[self.tasks[index].ports.clone()];
        ports[..sent].iter_mut().for_each(|port| port.sent = FINISHED);
    }
}

/// One task on the fast path. Its methods need `data`, and each port's home, to hold the task's
/// bytes.
struct Leg<'a> {
    task: &'a Task,
    header: Header,
    data: *mut u8,
    bases: &'a Bases,
    links: &'a mut Links,
    lingers: bool,
}

impl Leg<'_> {
    /// The error is the number of ports that were sent to.
    #[inline(always)]
    unsafe fn send(&mut self, ports: &[Port]) -> Result<(), usize> {
        for (sent, port) in ports.iter().enumerate() {
            let link = link_to(port.peer.ok_or(sent)?);
            // SAFETY: the caller's promise.
            unsafe { self.links.send_whole(link, &self.header, self.data, self.task.total) }
                .ok_or(sent)?;
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn send_shared(&mut self, ports: &[Port]) -> Result<(), usize> {
        let (ids, header) = (ports.iter().filter_map(|port| port.peer).map(link_to), self.header);
        // SAFETY: the caller's promise.
        let sent = unsafe { self.links.send_to_all(ids, &header, self.data, self.task.total) };
        sent.map(drop).map_err(|_| 0)
    }

    /// Where an operand's `bytes` are. Anything odd about a frame is left for the turns to explain.
    #[inline(always)]
    fn operand(&mut self, port: &Port, bytes: usize) -> Option<*const u8> {
        match port.peer {
            None => Some(port.home.address(self.bases)),
            Some(peer) => self.links.expect(link_to(peer), &self.header, bytes, self.lingers),
        }
    }

    #[inline(always)]
    fn release(&mut self, port: &Port) {
        if let Some(peer) = port.peer {
            self.links.release_whole(link_to(peer));
        }
    }

    #[inline(always)]
    unsafe fn copy(&mut self, port: &Port) -> Option<()> {
        let from = self.operand(port, self.task.total)?;
        // SAFETY: the caller's promise, and a copy onto itself is never opened.
        unsafe { reduce::copy(self.data, from, self.task.total, Store::Cached) };
        self.release(port);
        Some(())
    }

    #[inline(always)]
    unsafe fn fold(&mut self, ports: &[Port], reducer: &Reducer, into_partial: bool) -> Option<()> {
        let (mut sources, count) = ([MaybeUninit::uninit(); MOST_OPERANDS], self.task.total);
        for (source, port) in sources[..ports.len()].iter_mut().zip(ports) {
            let data = self.operand(port, count * port.width)?;
            source.write(Source { data, partial: port.partial });
        }
        if count > 0 {
            // SAFETY: the caller's promise, and a source has been written for each port.
            unsafe {
                let sources = std::slice::from_raw_parts(sources.as_ptr().cast(), ports.len());
                reducer.fold(self.data, into_partial, sources, count, Store::Cached);
            }
        }
        ports.iter().for_each(|port| self.release(port));
        Some(())
    }
}
