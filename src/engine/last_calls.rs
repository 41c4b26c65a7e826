//! Compares a rank's last calls with its neighbours' as it leaves.
//!
//! A mismatch is found when a rank reads a peer's data or waits for it. In a call where no rank
//! does, such as a small broadcast with two roots, only a later call would find it. So each rank
//! compares its history with those of the ranks before and after it. Of two neighbours, the one that
//! leaves last sees all the calls of both.

use super::explain;
use super::queue::Executor;
use super::shared::SharedState;
use crate::error::Result;
use crate::logging::emit;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, OnceLock};

/// Makes the comparison once, at the latest when it is dropped.
pub struct LastCalls {
    shared: Arc<SharedState>,
    outcome: Arc<OnceLock<Result<()>>>,
}

impl LastCalls {
    pub fn new(executor: &Executor) -> Self {
        Self { shared: executor.shared().clone(), outcome: Arc::default() }
    }

    /// The rank must have made its last call.
    pub fn compare(&self) -> Result<()> {
        self.outcome.get_or_init(|| compare(&self.shared)).clone()
    }

    /// Will hold the outcome, unless that is known already.
    pub fn pending(&self) -> Option<Arc<OnceLock<Result<()>>>> {
        self.outcome.get().is_none().then(|| self.outcome.clone())
    }
}

impl Drop for LastCalls {
    fn drop(&mut self) {
        if self.outcome.get().is_none()
            && let Err(error) = self.compare()
        {
            emit!(Warn, "{error}");
        }
    }
}

fn compare(shared: &SharedState) -> Result<()> {
    let member = &shared.member;
    if member.status_block().completed() == 0
        || shared.failure().is_some()
        || member.failure().is_some()
    {
        return Ok(());
    }
    // Of two ranks that leave at once, one sees the other's status block complete.
    fence(SeqCst);
    member.swap_reports();
    let ours = member.status_block().report().calls;
    for peer in member.rank_table.adjacent() {
        let Some(report) = member.report_of(peer) else { continue };
        // A peer that is still in a call finds the mismatch there, or when it leaves.
        for theirs in report.calls.iter().filter(|call| call.sequence() <= report.completed) {
            let same_number = ours.iter().find(|call| call.sequence() == theirs.sequence());
            if let Some(&ours) = same_number.filter(|call| !call.agrees(*theirs)) {
                return Err(explain::call_mismatch(shared, peer, ours, Some(*theirs)));
            }
        }
    }
    Ok(())
}
