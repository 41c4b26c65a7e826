//! What one finished piece of work adds to the statistics.

use crate::types::Routine;

/// The payload of one step to or from one peer.
#[derive(Clone, Copy)]
pub struct Message {
    pub peer: usize,
    pub received: bool,
    pub bytes: u64,
}

pub struct Entry {
    pub routine: Routine,
    /// The size of the call, if this is the end of one.
    pub call: Option<u64>,
    /// The algorithm that ran, with the size that it ran on.
    pub algorithm: Option<(&'static str, u64)>,
    pub messages: Vec<Message>,
    /// Whether those went from device to device, and not over a link.
    pub on_device: bool,
}

impl Entry {
    pub(super) fn new(routine: Routine) -> Self {
        Self { routine, call: None, algorithm: None, messages: Vec::new(), on_device: false }
    }

    /// Makes it that of one send or receive.
    pub fn set_message(&mut self, peer: Option<usize>, received: bool, bytes: u64) {
        self.call = Some(bytes);
        let message = peer.map(|peer| Message { peer, received, bytes });
        self.messages.extend(message.filter(|_| bytes > 0));
    }

    /// Divides every size.
    pub fn divide(&mut self, divisor: u64) {
        let algorithm = self.algorithm.iter_mut().map(|algorithm| &mut algorithm.1);
        let messages = self.messages.iter_mut().map(|message| &mut message.bytes);
        self.call.iter_mut().chain(algorithm).chain(messages).for_each(|bytes| *bytes /= divisor);
    }

    pub(super) fn clear(&mut self, routine: Routine) {
        (self.routine, self.call, self.algorithm, self.on_device) = (routine, None, None, false);
        self.messages.clear();
    }
}
