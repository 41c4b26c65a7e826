//! Takes, orders and ends work in the same steps as the library's engine.

use super::desk::Desk;
use super::order::Order;
use super::request::Ticket;
use super::watch::Watch;
use super::work::{Operation, Repeat, Work};
use crate::error::{Error, Result};
use crate::primitives::futex::FOR_EVER;
use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

pub struct Wait {
    pub link: usize,
    pub reading: bool,
}

#[derive(Default)]
pub struct Links(());

impl Links {
    pub fn finish_sending(&self) {}
    pub fn recheck_sandbox(&self) {}

    pub fn live_socket(&self, _link: usize, _reading: bool) -> Option<()> {
        None
    }
}

#[derive(Default)]
pub struct Wires {
    pub links: Links,
    pub waits: Vec<Wait>,
    moved: bool,
}

impl Wires {
    pub fn linger(&self) {}
}

#[derive(Default)]
struct Running {
    collectives: VecDeque<(Operation, Ticket)>,
    receives: Vec<(u32, Ticket)>,
    sends: Vec<(u32, Ticket)>,
    echoes: Vec<u32>,
}

pub struct Engine {
    pub desk: Arc<Desk>,
    pub wires: Wires,
    pub watch: Watch,
    pub seen: u32,
    pub own: usize,
    own_error: Option<Error>,
    order: Order,
    running: Running,
}

impl Engine {
    pub fn new(desk: Arc<Desk>) -> Self {
        let (wires, watch, order, running) = Default::default();
        Self { desk, wires, watch, seen: 0, own: 0, own_error: None, order, running }
    }

    /// No peer fails, and no sleep has a deadline to hide a lost wake-up.
    pub fn inspect(&self, since: Instant) -> Result<Instant> {
        Ok(since + 2 * FOR_EVER)
    }

    pub fn fail_wait(&mut self, error: Error) {
        self.fail(error);
    }

    pub fn is_idle(&self) -> bool {
        self.own == 0 && self.order.is_idle()
    }

    pub fn submit(&mut self, work: Work) {
        self.attend();
        self.own += 1;
        self.accept(work, Ticket::Driver);
    }

    pub fn submit_first(&mut self, operation: &mut Operation) {
        assert!(self.is_idle(), "a caller took an engine that has work");
        self.submit(Work::Collective(*operation));
    }

    pub fn can_sprint(&self, _: &Repeat) -> bool {
        self.desk.member.version() == self.seen && self.desk.failure().is_none()
    }

    pub fn sprint(&mut self, operation: &Repeat) {
        assert!(self.is_idle(), "a caller took an engine that has work");
        self.own = 1;
        self.accept(Work::Collective(*operation), Ticket::Driver);
    }

    pub fn take_result(&mut self) -> Result<()> {
        self.own_error.take().map_or(Ok(()), Err)
    }

    fn accept(&mut self, work: Work, ticket: Ticket) {
        self.wires.moved = true;
        match work {
            _ if self.desk.failure().is_some() => self.give_up(),
            Work::Collective(operation) => self.running.collectives.push_back((operation, ticket)),
            Work::Send(send) => self.running.sends.push((send.tag, ticket)),
            Work::Receive(receive) => self.running.receives.push((receive.tag, ticket)),
            Work::Chain(_) | Work::Local(..) => unreachable!("no model has these"),
        }
    }

    fn finish(&mut self, ticket: Ticket) {
        self.wires.moved = true;
        match ticket {
            Ticket::Driver => self.own -= 1,
            Ticket::Batch(number) => {
                if let Some((completion, error)) = self.order.finish(number, None) {
                    self.desk.batch_done();
                    completion.finish_part(error);
                }
            }
        }
    }

    pub fn poll(&mut self) -> bool {
        self.wires = Wires::default();
        self.attend();
        if let Some(&(operation, ticket)) = self.running.collectives.front() {
            if operation.needs_frame && !self.desk.member.has_frame() {
                self.wires.waits.push(Wait { link: 0, reading: true });
            } else {
                self.running.collectives.pop_front();
                self.finish(ticket);
            }
        }
        for (tag, ticket) in take(&mut self.running.sends) {
            self.running.echoes.push(tag);
            self.finish(ticket);
        }
        for (tag, ticket) in take(&mut self.running.receives) {
            if self.running.echoes.contains(&tag) {
                self.finish(ticket);
            } else {
                self.running.receives.push((tag, ticket));
            }
        }
        while let Some((number, works)) = self.order.release() {
            works.into_iter().for_each(|work| self.accept(work, Ticket::Batch(number)));
        }
        self.wires.moved
    }

    pub fn attend(&mut self) {
        let version = self.desk.member.version();
        if std::mem::replace(&mut self.seen, version) != version {
            self.desk.take_batches().into_iter().for_each(|batch| self.order.add(batch, 2));
            if self.desk.stop().is_some() {
                self.fail(Error::usage("stopped"));
            }
        }
    }

    pub fn break_down(&mut self, error: Error) {
        self.fail(error);
    }

    pub fn fail(&mut self, error: Error) {
        self.desk.record_failure(error);
        self.give_up();
    }

    fn give_up(&mut self) {
        let error = self.desk.failure().cloned();
        (self.running, self.wires.moved) = (Running::default(), true);
        if take(&mut self.own) > 0 {
            self.own_error = error.clone();
        }
        for completion in self.order.drain() {
            self.desk.batch_done();
            completion.finish_part(error.clone());
        }
    }
}
