//! The connections of `collrs status`. They come by the process's Unix socket, from its user or root.
//!
//! An asker sends nothing after its request. One that does not read is dropped in time.

use crate::os::net::{self, Socket};
use crate::os::{Poller, Token};
use crate::wire::status::Reply;
use crate::wire::{self, Name, Parts};
use rustix::event::epoll::EventFlags;
use std::collections::BTreeMap;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// One more pushes the oldest out.
const MOST_ASKERS: usize = 16;
const LIFE: Duration = Duration::from_secs(10);

struct Asker {
    socket: Socket,
    since: Instant,
    /// The opening, and then the answer that all askers share.
    opening: Vec<u8>,
    answer: Option<Arc<[u8]>>,
    sent: usize,
}

#[derive(Default)]
pub struct Askers(BTreeMap<Token, Asker>);

impl Asker {
    /// False once it needs nothing more.
    fn flush(&mut self) -> bool {
        let answer = self.answer.as_deref().unwrap_or_default();
        loop {
            let rest = match self.sent.checked_sub(self.opening.len()) {
                None => &self.opening[self.sent..],
                Some(sent) => &answer[sent..],
            };
            if rest.is_empty() {
                return self.answer.is_none();
            }
            match net::send(&self.socket, &[IoSlice::new(rest)], None) {
                Ok(0) => return true,
                Ok(sent) => self.sent += sent,
                Err(_) => return false,
            }
        }
    }
}

impl Askers {
    /// `opening` has the version, and `covered` are the processes that the answer will speak for.
    pub fn add(&mut self, socket: Socket, opening: &[u8], covered: Vec<Name>, poller: &Poller) {
        if self.0.len() >= MOST_ASKERS {
            self.0.pop_first().into_iter().for_each(|(_, oldest)| poller.forget(&oldest.socket));
        }
        let token = poller.token();
        if poller.watch(&socket, token, EventFlags::OUT | EventFlags::ET).is_ok() {
            let opening = [opening, &wire::frame(&Reply::Covers(covered))].concat();
            self.0.insert(
                token,
                Asker { socket, since: Instant::now(), opening, answer: None, sent: 0 },
            );
            self.serve(token, poller);
        }
    }

    /// False if the token is no asker's.
    pub fn serve(&mut self, token: Token, poller: &Poller) -> bool {
        let Some(asker) = self.0.get_mut(&token) else { return false };
        if !asker.flush() {
            poller.forget(&asker.socket);
            self.0.remove(&token);
        }
        true
    }

    pub fn answer(&mut self, records: Vec<Parts>, poller: &Poller) {
        let replies = records.into_iter().map(Reply::Records).chain([Reply::End]);
        let answer = Arc::<[u8]>::from_iter(replies.flat_map(|reply| wire::frame(&reply)));
        for token in Vec::from_iter(self.0.keys().copied()) {
            self.0
                .entry(token)
                .and_modify(|it| _ = it.answer.get_or_insert_with(|| answer.clone()));
            self.serve(token, poller);
        }
    }

    /// Drops those whose time is up. Gives when to come back.
    pub fn tend(&mut self, now: Instant, poller: &Poller) -> Option<Instant> {
        while let Some(oldest) = self.0.first_entry() {
            if now < oldest.get().since + LIFE {
                return Some(oldest.get().since + LIFE);
            }
            poller.forget(&oldest.remove().socket);
        }
        None
    }
}
