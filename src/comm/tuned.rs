//! A communicator and its tuning, and the twins that a tuning is measured on.

use super::communicator::Communicator;
use super::state::Formed;
use crate::config::{self, Settings};
use crate::control::{self, Deadline, Membership};
use crate::cost::Machine;
use crate::engine;
use crate::error::Result;
use crate::logging::emit;
use crate::tuning::Shape;
use crate::wire;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Has rank 0 say whether the communicator of `member` is tuned.
pub(super) fn announce(member: &Membership, name: &str, settings: &Settings, is_tuned: bool) {
    /// Whether this process has had a communicator of several ranks under a tuning.
    static SEEN: AtomicBool = AtomicBool::new(false);

    let rank_table = &member.rank_table;
    let Some(file) = settings.tuning.as_ref().filter(|_| rank_table.members.len() > 1) else {
        return;
    };
    let (shape, path) = (Shape::of(&rank_table.members, settings), &file.name);
    // Later communicators are mostly parts of the first, and few tunings have those.
    match (is_tuned, SEEN.swap(true, Relaxed)) {
        _ if rank_table.rank > 0 => {}
        (true, _) => emit!(Info, "{name} is tuned by {path}, as {shape}"),
        (false, true) => emit!(Info, "{name} is not tuned: {path} has no entry for {shape}"),
        (false, false) => emit!(
            Warn,
            "{}: {path} has no entry for {shape}, so the defaults apply; collrs tune adds one",
            config::TUNING.name
        ),
    }
}

impl Communicator {
    pub(crate) fn shape(&self) -> Result<Shape> {
        let Formed { executor, .. } = self.state.formed()?;
        Ok(Shape::of(&executor.member().rank_table.members, &self.state.settings))
    }

    pub(crate) fn machine(&self) -> Result<Machine> {
        let Formed { executor, .. } = self.state.formed()?;
        Ok(engine::machine(executor.member(), &self.state.settings))
    }

    /// The same ranks under other settings. All call it; nothing checks that their settings agree.
    pub(crate) fn duplicate(&self, name: &str, settings: Settings) -> Result<Self> {
        self.barrier()?;
        let twin = Self::with_settings(self.config(), settings, self.child_context()?)?;
        let (formed, settings) = (self.state.formed()?, &twin.state.settings);
        let member = formed.executor.member();
        let occasion = wire::encode(&("duplicate", self.state.children.fetch_add(1, Relaxed)));
        let context = u64::from_le_bytes(wire::digest(&[&member.context.to_le_bytes(), &occasion]));
        let ranks = Vec::from_iter(0..formed.size);
        let child = control::derive(
            member,
            &ranks,
            context,
            0,
            &Deadline::new(settings, &|| false).on(twin.gpu()),
        )?;
        twin.form(child, name.into(), None)?;
        Ok(twin)
    }
}
