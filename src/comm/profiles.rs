//! What a communicator's layout on the hosts decides: its tuning, its algorithms and its schedules.
//!
//! Working those out takes far longer than a split. Programs make many communicators and few
//! layouts, so the descendants of one init share them.

use crate::algorithms::Forced;
use crate::config::Settings;
use crate::control::Membership;
use crate::engine;
use crate::error::Result;
use crate::os::sync::Mutex;
use crate::plan::Planner;
use crate::wire::Member;
use std::sync::Arc;

const MOST_KEPT: usize = 16;

/// All that a profile takes from a member.
type Placement = (usize, usize, bool, Option<u64>);

pub(super) struct Profile {
    rank: usize,
    placements: Vec<Placement>,
    /// With the tuning's sizes.
    pub settings: Settings,
    pub is_tuned: bool,
    pub planner: Planner,
}

/// The profiles under one set of settings, the most recently used last.
#[derive(Default)]
pub(super) struct Profiles(Mutex<Vec<Arc<Profile>>>);

pub(super) fn forced(settings: &Settings) -> Result<Forced> {
    Ok(settings.algo.as_deref().map(Forced::parse).transpose()?.unwrap_or_default())
}

fn placement(member: &Member) -> Placement {
    (member.group, member.cores, member.crowded, member.link_speed)
}

impl Profiles {
    pub fn find(&self, member: &Membership, settings: &Settings) -> Result<Arc<Profile>> {
        let (rank, placements) =
            (member.rank_table.rank, member.rank_table.members.iter().map(placement));
        let fits = |profile: &Arc<Profile>| {
            profile.rank == rank && placements.clone().eq(profile.placements.iter().copied())
        };
        let mut kept = self.0.lock();
        let profile = match kept.iter().position(fits) {
            Some(index) => kept.remove(index),
            None => {
                let tuned = member.rank_table.tuned(settings)?;
                let machine = engine::machine(member, &tuned.settings);
                let planner = Planner::new(machine, rank, forced(settings)?);
                Arc::new(Profile {
                    rank,
                    placements: placements.collect(),
                    settings: tuned.settings,
                    is_tuned: tuned.rules.is_some(),
                    planner: planner.with_rules(tuned.rules.unwrap_or_default()),
                })
            }
        };
        if kept.len() == MOST_KEPT {
            kept.remove(0);
        }
        kept.push(profile.clone());
        Ok(profile)
    }
}
