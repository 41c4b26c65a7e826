//! An init by a unique id, which may have been made under `COLLRS_COMM_ID`.
//!
//! Such an id is unique like any other, and the ranks that hold it meet at its maker. But NCCL also
//! lets each process make an id for itself, and its ranks meet at the variable's address. So a rank
//! that passes an id of its own process waits at that address, until another process comes with the
//! id or all ranks are in this one.

use super::environment::Deadline;
use super::ids::release_id;
use super::job::JobHandle;
use super::membership::Membership;
use super::rendezvous::{Rendezvous, init, init_noting, keyring_of, tag_of};
use super::thread;
use crate::control::protocol::calls::{Environment, Timer};
use crate::error::{ErrorKind, Fault, Result};
use crate::launcher::{self, BootstrapAddress};
use crate::os::{fork::PerProcess, sync::Mutex};
use crate::wire::{BootstrapId, Name};
use std::cell::Cell;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Another group's rank 0 may hold the port for a moment. A system error counts after this long.
const ERROR_GRACE: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The ids that no other process held. They can serve again.
static UNSHARED: PerProcess<Mutex<HashSet<Name>>> = PerProcess::new();

/// Joins the ranks that hold `id`.
pub fn init_by_id(
    id: &BootstrapId,
    rank: usize,
    size: usize,
    deadline: &Deadline,
) -> Result<Membership> {
    let Some(address) = deadline.settings.comm_id.as_ref().filter(|_| id.maker.has_comm_id) else {
        return init(&Rendezvous::at_maker(id, deadline.settings)?, rank, size, deadline);
    };
    let place = launcher::parse_comm_id(address)?;
    let ports = match &place {
        BootstrapAddress::Tcp { ports, .. } => format!("{ports:?}"),
        BootstrapAddress::Local => String::new(),
    };
    let open_to_all = Rendezvous::at(place.clone(), &ports, None, deadline.settings)?;
    let tag = tag_of(id);
    if UNSHARED.get().lock().contains(&tag) {
        return init(&open_to_all, rank, size, deadline);
    }

    let _job = JobHandle::open(&keyring_of(id, &[], deadline.settings)?)?;
    let undecided = thread::with(|driver| {
        let is_waiting =
            driver.name() == id.maker.name && driver.protocol.admissions.contains_key(&tag);
        let job = Some(driver.job(tag)).filter(|_| is_waiting)?;
        job.own_holders += 1;
        job.is_shared.fetch_or(job.own_holders >= size, Relaxed);
        Some(job.is_shared.clone())
    });
    if let Some(is_shared) = undecided {
        let met = meet_unless_shared(&open_to_all, rank, size, deadline, &is_shared);
        thread::with(|driver| driver.job(tag).own_holders -= 1);
        if let Some(member) = met? {
            UNSHARED.get().lock().insert(tag);
            release_id(id);
            return Ok(member);
        }
    }

    init(&Rendezvous::at_maker(id, deadline.settings)?, rank, size, deadline).or_else(|error| {
        // The maker is no rank and has gone, or the id has served before. Rank 0 stands in for it.
        if !matches!(error.fault(), Some(Fault::Died | Fault::Left)) || !error.ranks().is_empty() {
            return Err(error);
        }
        let job = format!("{:032x}", u128::from_be_bytes(tag));
        init(&Rendezvous::at(place, &job, Some(id), deadline.settings)?, rank, size, deadline)
    })
}

/// Meets the ranks that made their own ids. `None` as soon as this id is known to be shared.
///
/// The makers of other groups' ids wait at the same address. They conflict, and leave when their own
/// ranks come. Neither is an error here, so the rank tries again until its time is up.
fn meet_unless_shared(
    rendezvous: &Rendezvous,
    rank: usize,
    size: usize,
    deadline: &Deadline,
    is_shared: &AtomicBool,
) -> Result<Option<Membership>> {
    let tentative = deadline.clone().unless(is_shared);
    let (mut pause, mut timer, mut failing_since) =
        (FIRST_PAUSE, Timer::for_init(deadline, "init"), None);
    while !is_shared.load(Relaxed) {
        let all_came = Cell::new(false);
        let error = match init_noting(
            rendezvous,
            [rank, size],
            &tentative,
            &mut timer.restarted(deadline),
            &all_came,
        ) {
            Ok(member) => return Ok(Some(member)),
            Err(_) if is_shared.load(Relaxed) => break,
            Err(error) => error,
        };
        let now = Instant::now();
        if error.fault() == Some(Fault::Left)
            || (error.fault() == Some(Fault::Mismatch) && !all_came.get())
        {
            failing_since = None;
        } else if error.kind() != ErrorKind::System
            || now >= *failing_since.get_or_insert(now) + ERROR_GRACE
        {
            return Err(error);
        }
        if now >= timer.due {
            let what =
                format!("ranks with its id, or one of their own at COLLRS_COMM_ID ({error})");
            timer.look(deadline, &what, Vec::new()).map_err(|error| error.context("init"))?;
        }
        thread::wait(now + pause, |_| tentative.check(rank).err());
        deadline.check(rank)?;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    Ok(None)
}
