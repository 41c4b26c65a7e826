//! A hold on a job.

use super::state::{Driver, Job};
use super::thread;
use crate::auth::Keyring;
use crate::error::{Error, Result};
use crate::os::fork::ForkCount;
use crate::wire::Name;
use std::sync::Arc;

/// Keeps a job, and so the driver, alive.
pub struct JobHandle {
    pub tag: Name,
    fork_count: ForkCount,
}

/// A job that is open already keeps its keys.
pub fn open_job(driver: &mut Driver, keyring: &Arc<Keyring>) -> Result<()> {
    let job = driver.jobs.entry(keyring.tag).or_insert_with(|| {
        let (refusal, users, listeners, is_shared, own_holders, parent) = Default::default();
        Job { keyring: keyring.clone(), refusal, users, listeners, is_shared, own_holders, parent }
    });
    if !job.keyring.has_same_secret(keyring) {
        return Err(Error::argument(
            "the secret (COLLRS_SECRET or ncclSetEncryption) has changed since this job began",
        ));
    }
    Ok(())
}

impl JobHandle {
    pub fn open(keyring: &Arc<Keyring>) -> Result<Self> {
        thread::start(|driver| {
            open_job(driver, keyring)?;
            Ok(Self::of(driver, keyring.tag))
        })
    }

    /// Opens a job that keeps this one open.
    pub fn open_child(&self, keyring: Keyring) -> Result<Self> {
        let child = Self::open(&Arc::new(keyring))?;
        thread::with(|driver| {
            if driver.job(child.tag).parent.replace(self.tag).is_none() {
                driver.job(self.tag).users += 1;
            }
        });
        Ok(child)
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
