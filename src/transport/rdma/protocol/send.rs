//! Sending a stream's frames, and its status.

use super::Protocol;
use crate::transport::rdma::message::{Kind, Prefix, StreamId};
use crate::transport::rdma::pool::Class;
use crate::transport::rdma::queues::Dispatch;
use crate::transport::rdma::stream::Stream;
use crate::wire::Header;

/// A smaller frame is copied sooner than its receiver is told that it is settled.
const SMALLEST_MAPPED: usize = 64 << 10;

impl Protocol {
    pub(super) fn send_status(&mut self, id: StreamId) {
        if let Some(Stream { owner: Some(owner), sending, receiving, lost: None, .. }) =
            self.streams.get_mut(&id)
        {
            let mut status = Prefix::new(Kind::Status, id, owner.token);
            (status.sequence, status.credit) = (sending.settled(), receiving.credit());
            receiving.note_told();
            self.queues.notify(owner.peer, &status, &[]);
        }
    }

    /// As [`Transport::send`](crate::transport::Transport::send), or its `send_zero_copy` if `may_map`.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn send(
        &mut self,
        id: StreamId,
        header: &Header,
        (data, len): (*const u8, usize),
        may_map: bool,
    ) -> Option<usize> {
        let mut has_polled = false;
        loop {
            let stream = self
                .streams
                .get_mut(&id)
                .filter(|it| it.lost.is_none() && !it.sending.is_cancelled)?;
            let Stream { owner: Some(owner), sending, receiving, .. } = stream else { return None };
            let (offset, mut lacks_room) = (sending.unreported.unwrap_or(0), false);
            let has_more = sending.unreported.is_none() || offset < len;
            let wanted = len.saturating_sub(offset).min(self.queues.payload(Class::Large));
            let mut dispatch = None;
            if let Some(allowed) = sending.allowance(owner.window, wanted).filter(|_| has_more) {
                let prefix = |taken, is_mapped| {
                    let kind = Kind::Frame { is_last: offset + taken == len, is_mapped };
                    let mut prefix = Prefix::new(kind, id, owner.token);
                    (prefix.header, prefix.sequence, prefix.credit) =
                        (*header, sending.sequence, receiving.credit());
                    prefix
                };
                let (frame, rest) =
                    (Some((id, sending.sequence)), (data.wrapping_add(offset), allowed));
                // SAFETY: the caller's promise.
                dispatch = unsafe {
                    self.queues.send(
                        owner.peer,
                        frame,
                        rest,
                        may_map && allowed >= SMALLEST_MAPPED,
                        prefix,
                    )
                };
                match dispatch {
                    Some(Dispatch::Injected) => sending.add(allowed, None),
                    Some(Dispatch::Posted(taken, is_mapped)) => sending.add(taken, Some(is_mapped)),
                    None => lacks_room = true,
                }
                if !lacks_room {
                    receiving.note_told();
                    stream.query = None;
                }
            }
            let has_backlog = self.queues.peers[&owner.peer].has_backlog();
            // If this process ended now, that credit would make its kernel drop what it has yet to send.
            let must_wait = self.is_over_sockets
                && sending.unreported == Some(len)
                && sending.expects_credit(owner.window);
            let taken = if must_wait { None } else { sending.report(header, len, has_backlog) };
            if taken.is_none() && (lacks_room || has_backlog) {
                self.starved.entry(id.own).or_insert_with(|| owner.control.clone());
            }
            let has_more = sending.unreported.is_some_and(|posted| posted < len);
            self.handle_events();
            if taken.is_some() {
                return taken;
            } else if dispatch.is_some() && has_more {
                continue;
            }
            // A send that has just been posted may be complete already.
            if std::mem::replace(&mut has_polled, true)
                || !if dispatch.is_some() { self.poll() } else { self.poll_for(id) }
            {
                return None;
            }
        }
    }
}
