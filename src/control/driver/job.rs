//! A hold on a job.

use super::state::{Driver, Job};
use super::thread;
use crate::auth::Keyring;
use crate::error::{Error, Result};
use crate::os::fork::ForkCount;
use crate::wire::{self, Key, Name};
use std::sync::Arc;

/// Keeps a job, and so the driver, alive.
pub struct JobHandle {
    pub tag: Name,
    fork_count: ForkCount,
}

pub fn open_job(driver: &mut Driver, tag: Name, key: Key, has_secret: bool) -> Result<&mut Job> {
    let ticket = wire::digest(&[b"ticket", &key.0]);
    let job = driver.jobs.entry(tag).or_insert_with(|| {
        let keyring = Arc::new(Keyring::shared(tag, &key.0, None));
        let (far_reaching, users, listeners, is_shared, own_holders) = Default::default();
        Job { keyring, ticket, has_secret, far_reaching, users, listeners, is_shared, own_holders }
    });
    if job.ticket != ticket {
        return Err(Error::argument("COLLRS_SECRET changed while this job is running"));
    }
    Ok(job)
}

impl JobHandle {
    pub fn open(tag: Name, key: Key, has_secret: bool) -> Result<Self> {
        thread::start(|driver| {
            open_job(driver, tag, key, has_secret)?;
            Ok(Self::of(driver, tag))
        })
    }

    /// Another hold on a job that is open.
    pub fn of(driver: &mut Driver, tag: Name) -> Self {
        driver.job(tag).users += 1;
        Self { tag, fork_count: ForkCount::now() }
    }

    pub fn is_inherited(&self) -> bool {
        self.fork_count.is_inherited()
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        if !self.is_inherited() {
            thread::with(|driver| {
                driver.job(self.tag).users -= 1;
                driver.close_if_done(self.tag);
            });
        }
    }
}
