//! How an engine fails: the error that each cause gives, who hears of it, and the end of all work.

use super::Engine;
use crate::engine::endpoints::Mismatch;
use crate::engine::explain;
use crate::engine::failure_detector::known_failure;
use crate::engine::shared::Stop;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::float_mode;
use crate::logging::emit;
use std::time::Instant;

impl Engine {
    pub(super) fn stop(&mut self, stop: Stop) {
        // A revoke that answers a fault passes that on, or it would hide the cause from the others.
        if stop == Stop::Revoke && known_failure(&self.shared, None).is_some() {
            return self.fail_by_event();
        }
        let rank_table = &self.shared.member.rank_table;
        let (verb, fault, kind) = match stop {
            Stop::Abort => ("aborted", Fault::Aborted, ErrorKind::Remote),
            Stop::Interrupt => ("was interrupted, and stopped", Fault::Aborted, ErrorKind::Remote),
            Stop::Revoke => ("revoked", Fault::Revoked, ErrorKind::InvalidUsage),
        };
        let error = Error::usage(format!(
            "{} {verb} the communicator",
            rank_table.describe(rank_table.rank)
        ));
        let error = explain::during(
            &self.shared,
            self.call(),
            error.with_fault(fault, vec![rank_table.rank]),
        );
        // Programs abort in place of a destroy. That must not fail peers that are still finishing.
        if stop == Stop::Abort
            && self.current.is_none()
            && self.messages.all_have(|options| options.independent)
        {
            self.shared.record_failure(error);
            if self.messages.all_have(|_| false) {
                // Nothing is unfinished, so the links end as after a destroy, and lose no bytes.
                self.status_block().depart(true);
                self.endpoints.links.close();
            }
            return self.give_up();
        }
        self.fail_as(error, kind);
    }

    /// Looks into a wait that began at `since`. Gives the time to look again, or why to give up.
    pub fn inspect(&mut self, since: Instant) -> Result<Instant> {
        let _mode = float_mode::Guard::enter();
        // Messages that move must not hide a collective that does not.
        let since =
            if self.current.is_some() { *self.stalled_since.get_or_insert(since) } else { since };
        self.note_wait(since);
        let call = self.call();
        let is_timed =
            || self.current.is_some() || !self.messages.all_have(|options| options.untimed);
        self.detector.inspect(&self.shared, call, &self.endpoints, since, is_timed)
    }

    /// Acts on the error of [`inspect`](Self::inspect). If independent messages are among its causes,
    /// they alone fail, and the rest is looked into afresh.
    #[cold]
    pub fn fail_wait(&mut self, error: Error) {
        let mut is_settled = false;
        for (peer, error) in std::mem::take(&mut self.detector.stranded) {
            for ticket in self.messages.drop_independent(peer) {
                self.finish(ticket, Some(error.clone()));
                is_settled = true;
            }
        }
        if !is_settled {
            self.fail(error);
        }
    }

    #[cold]
    pub(super) fn mismatch(&mut self, mismatch: &Mismatch) {
        self.fail(explain::mismatch(&self.shared, mismatch));
    }

    #[cold]
    pub(super) fn fail_by_event(&mut self) {
        self.fail(
            known_failure(&self.shared, self.call()).expect("the events have a failure or a death"),
        );
    }

    /// Fails for a cause in this process: a resource that ran out, or a panic.
    #[cold]
    pub fn break_down(&mut self, error: Error) {
        let rank_table = &self.shared.member.rank_table;
        let error = error
            .context(rank_table.describe(rank_table.rank))
            .with_fault(Fault::Broken, vec![rank_table.rank]);
        self.fail_as(explain::during(&self.shared, self.call(), error), ErrorKind::Remote);
    }

    #[cold]
    pub fn fail(&mut self, error: Error) {
        let kind = error.kind();
        self.fail_as(error, kind);
    }

    /// Ends all work with `error`, for good, and tells the other ranks, who get it as `kind`.
    fn fail_as(&mut self, error: Error, kind: ErrorKind) {
        if !self.failed {
            emit!(Info, "{error}");
            self.shared.record_failure(error.clone());
            self.note_failure();
            self.status_block().fail();
            self.shared.member.announce_failure(self.completed + 1, error.with_kind(kind));
        }
        self.give_up();
    }

    /// Drops all work, with the error that was recorded.
    #[cold]
    pub(super) fn give_up(&mut self) {
        let error = self.shared.failure().cloned();
        // First of all, because a peer may be reading memory that a chain owns.
        self.endpoints.links.cancel();
        (self.failed, self.endpoints.moved, self.current) = (true, true, None);
        self.waiting.clear();
        self.stages = None;
        self.run.abandon(&self.endpoints);
        self.messages.clear();
        if std::mem::take(&mut self.own) > 0 {
            self.own_error = error.clone();
        }
        for completion in self.order.drain() {
            self.shared.batch_done();
            completion.finish_part(error.clone());
        }
    }
}
