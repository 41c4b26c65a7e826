//! Takes, orders and ends work in the same steps as the library's engine.

use super::order::{Batch, Order};
use super::request::Ticket;
use super::shared::SharedState;
use super::work::{Operation, PlanKey, Work};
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
    pub fn close(&self) {}
    pub fn recheck_sandbox(&self) {}
    pub fn arm(&self, _: &[Wait]) {}
}

#[derive(Default)]
pub struct Endpoints {
    pub links: Links,
    pub waits: Vec<Wait>,
    pub spins: u32,
    pub most_spins: u32,
    moved: bool,
}

impl Endpoints {
    pub fn spin(&self) {}
}

#[derive(Default)]
struct Running {
    collectives: VecDeque<(Operation, Ticket)>,
    receives: Vec<(u32, Ticket)>,
    sends: Vec<(u32, Ticket)>,
    echoes: Vec<u32>,
}

pub struct Engine {
    pub shared: Arc<SharedState>,
    pub endpoints: Endpoints,
    pub seen: u32,
    pub own: usize,
    own_error: Option<Error>,
    order: Order,
    running: Running,
}

impl Engine {
    pub fn new(shared: Arc<SharedState>) -> Self {
        let (endpoints, order, running) = Default::default();
        Self { shared, endpoints, seen: 0, own: 0, own_error: None, order, running }
    }

    /// No peer fails, and no sleep has a deadline to hide a lost wake-up.
    pub fn inspect(&self, since: Instant) -> Result<Instant> {
        Ok(since + 2 * FOR_EVER)
    }

    pub fn end_wait(&mut self) {}

    pub fn fail_wait(&mut self, error: Error) {
        self.fail(error);
    }

    pub fn is_idle(&self) -> bool {
        self.own == 0 && self.order.is_idle()
    }

    pub fn submit(&mut self, works: &mut [Work], _spins: bool) {
        assert!(self.is_idle(), "a caller took an engine that has work");
        self.attend();
        self.own += works.len();
        works.iter().for_each(|work| self.accept(*work, Ticket::Driver));
    }

    pub fn submit_one(&mut self, operation: &mut Operation, _: PlanKey) {
        self.submit(&mut [Work::Collective(*operation)], true);
    }

    pub fn enqueue(&mut self, batch: Batch) {
        self.attend();
        self.order.add(batch, 2);
        if self.shared.failure().is_some() {
            self.give_up();
        }
    }

    pub fn spare_list(&mut self) -> Vec<Work> {
        Vec::new()
    }

    pub fn take_result(&mut self) -> Result<()> {
        self.own_error.take().map_or(Ok(()), Err)
    }

    fn accept(&mut self, work: Work, ticket: Ticket) {
        self.endpoints.moved = true;
        match work {
            _ if self.shared.failure().is_some() => self.give_up(),
            Work::Collective(operation) => self.running.collectives.push_back((operation, ticket)),
            Work::Send(send) => self.running.sends.push((send.tag, ticket)),
            Work::Receive(receive) => self.running.receives.push((receive.tag, ticket)),
            Work::Chain(_) | Work::Local(..) => unreachable!("no model has these"),
        }
    }

    fn finish(&mut self, ticket: Ticket) {
        self.endpoints.moved = true;
        match ticket {
            Ticket::Driver => self.own -= 1,
            Ticket::Batch(number) => {
                if let Some((completion, error)) = self.order.finish(number, None) {
                    self.shared.batch_done();
                    completion.finish_part(error);
                }
            }
        }
    }

    pub fn poll(&mut self) -> bool {
        self.endpoints = Endpoints::default();
        self.attend();
        if let Some(&(operation, ticket)) = self.running.collectives.front() {
            if operation.needs_frame && !self.shared.member.has_frame() {
                self.endpoints.waits.push(Wait { link: 0, reading: true });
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
        self.endpoints.moved
    }

    pub fn attend(&mut self) {
        let version = self.shared.member.version();
        if std::mem::replace(&mut self.seen, version) != version {
            self.shared.take_batches().into_iter().for_each(|batch| self.order.add(batch, 2));
            if self.shared.stop().is_some() {
                self.fail(Error::usage("stopped"));
            }
        }
    }

    pub fn break_down(&mut self, error: Error) {
        self.fail(error);
    }

    pub fn fail(&mut self, error: Error) {
        self.shared.record_failure(error);
        self.give_up();
    }

    fn give_up(&mut self) {
        let error = self.shared.failure().cloned();
        (self.running, self.endpoints.moved) = (Running::default(), true);
        if take(&mut self.own) > 0 {
            self.own_error = error.clone();
        }
        for completion in self.order.drain() {
            self.shared.batch_done();
            completion.finish_part(error.clone());
        }
    }
}
