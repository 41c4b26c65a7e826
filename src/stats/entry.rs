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

    pub(super) fn clear(&mut self, routine: Routine) {
        (self.routine, self.call, self.algorithm, self.on_device) = (routine, None, None, false);
        self.messages.clear();
    }
}
