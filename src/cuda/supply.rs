//! Where an init gets its pinned memory.
//!
//! Pinning can wait for all work on the process's GPUs, and a stream that a fault holds never ends
//! by itself. So each communicator that may hold its streams pins enough for one more, and an init
//! at a busy moment takes that.
//!
//! An init takes the reserve if the streams stay busy for 0.25 s, or are held.

use super::context::Context;
use super::live::{self, Unheld};
use super::memory::{Pinned, PinnedMemory, Region, Registered};
use super::pinning::Idle;
use crate::config::Settings;
use crate::error::Result;
use crate::os::memory::Mapping;
use std::sync::Arc;
use std::time::Duration;

/// Whole pages, whatever their size.
const FLAGS_BYTES: usize = 64 << 10;

/// How long an init waits for the process's streams to be idle.
const IDLE_WAIT: Duration = Duration::from_millis(250);

fn new_flags(context: &Arc<Context>) -> Result<Registered> {
    Registered::new(context, Mapping::private(FLAGS_BYTES)?)
}

fn pin(context: &Arc<Context>, settings: &Settings) -> Result<PinnedMemory> {
    let bytes = settings.staging_size.min(settings.cuda_pinned_limit);
    Ok(PinnedMemory { flags: new_flags(context)?, slab: Pinned::new(context, bytes)? })
}

/// One init's access to that memory.
pub struct Supply<'a> {
    context: &'a Arc<Context>,
    settings: &'a Settings,
    idle: Option<Idle>,
    was_idle: bool,
    unheld: Option<Unheld>,
}

impl<'a> Supply<'a> {
    pub fn new(context: &'a Arc<Context>, settings: &'a Settings) -> Self {
        let limit = if live::is_any_held() { Duration::ZERO } else { IDLE_WAIT };
        let idle = Idle::within(limit, context);
        Self { context, settings, was_idle: idle.is_some(), idle, unheld: None }
    }

    pub fn is_idle(&self) -> bool {
        self.idle.is_some()
    }

    /// Lets other threads enqueue, as the init is going to wait for its peers.
    pub fn admit_calls(&mut self) {
        self.idle = None;
    }

    /// Comes before a driver call that can wait for the streams, so that no fault holds them.
    pub fn before_waiting(&mut self) {
        if !self.was_idle {
            self.unheld.get_or_insert_with(Unheld::begin);
        }
    }

    /// Another communicator's reserve, if the streams are busy. With none, the caller may pin.
    fn take_reserve(&mut self) -> Option<PinnedMemory> {
        let fits =
            |memory: &mut PinnedMemory| memory.slab.size() <= self.settings.cuda_pinned_limit;
        let reserve = (!self.was_idle).then(|| live::take_reserve(self.context, fits)).flatten();
        if reserve.is_none() {
            self.before_waiting();
        }
        reserve
    }

    pub fn memory(&mut self) -> Result<PinnedMemory> {
        self.take_reserve().map_or_else(|| pin(self.context, self.settings), Ok)
    }

    /// The flags alone. The slab that came with them, if any, must stay: to free it could wait.
    pub fn flags(&mut self) -> Result<(Registered, Option<Pinned>)> {
        match self.take_reserve() {
            Some(PinnedMemory { flags, slab }) => Ok((flags, Some(slab))),
            None => Ok((new_flags(self.context)?, None)),
        }
    }

    /// A reserve for a later init, if this is a moment to pin one.
    pub fn into_reserve(self) -> Option<PinnedMemory> {
        let idle = self.idle.or_else(|| Idle::within(Duration::ZERO, self.context));
        idle.and_then(|_idle| pin(self.context, self.settings).ok())
    }
}
