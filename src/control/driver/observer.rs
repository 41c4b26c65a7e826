//! Tells a query what only the driver knows: the ranks' activity, and what the kernel says of peers.

use super::channel::Channel;
use super::listeners::socket_name;
use super::rank_state::RankState;
use crate::config::Settings;
use crate::control::protocol::GroupId;
use crate::control::protocol::status::{Activity, Observer};
use crate::os::Token;
use crate::os::{fork::PerProcess, host, net, process, sync::Mutex};
use crate::wire::status::{Awaited, Process, Sample, Sign, Waiter, Waiting};
use crate::wire::{self, Name};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

/// The PIDs that are remembered. Finding one leaves a connection in a stopped process's queue.
const MOST_PIDS: usize = 4096;

/// A rank that is in an init, and since when.
type Entry = Arc<(Sample, Instant)>;

static JOINING: PerProcess<Mutex<Vec<Entry>>> = PerProcess::new();

/// Shows a rank as being in an init, until it is dropped.
pub struct Joining(Entry);

impl Joining {
    pub fn new(job: Name, [rank, size]: [usize; 2], settings: &Settings) -> Self {
        let host = settings.hostid.clone().unwrap_or_else(host::name);
        let sample = Sample {
            process: Process { name: Name::default(), host, pid: std::process::id() },
            context: u64::from_le_bytes(wire::digest(&[b"status", &job])),
            name: "init".into(),
            rank: rank as u32,
            size: size as u32,
            owner: rank as u32,
            ..Sample::default()
        };
        let entry = Arc::new((sample, Instant::now()));
        JOINING.get().lock().push(entry.clone());
        Self(entry)
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        JOINING.get().lock().retain(|entry| !Arc::ptr_eq(entry, &self.0));
    }
}

pub struct RealObserver<'a> {
    pub name: Name,
    pub ranks: &'a HashMap<(u64, u32), Arc<RankState>>,
    pub channels: &'a HashMap<Token, Channel>,
    /// As this process sees them.
    pub pids: &'a mut HashMap<Name, Option<u32>>,
}

impl Observer for RealObserver<'_> {
    fn program(&self) -> String {
        process::program()
    }

    fn activity(&self, id: GroupId) -> Option<Activity> {
        self.ranks.get(&(id.context, id.rank))?.activity.read(Instant::now())
    }

    fn joining(&self) -> Vec<Sample> {
        let sample = |entry: &Entry| {
            let (mut sample, waited) = (entry.0.clone(), entry.1.elapsed());
            sample.process.name = self.name;
            let wait = Some(Waiting { waited, waiter: Waiter::MainThread, on: Awaited::Init });
            Sample { age: waited, wait, ..sample }
        };
        JOINING.get().lock().iter().map(sample).collect()
    }

    fn look_at(&mut self, name: Name) -> Option<Sign> {
        // A process that is not stopped may have ended, and its PID may be another's.
        match self.pids.get(&name) {
            Some(Some(pid)) if process::is_stopped(*pid) == Some(true) => {
                return Some(Sign::Stopped);
            }
            Some(None) => return None,
            _ => {}
        }
        let pid = match net::connect_unix(&socket_name(&name)) {
            Ok(socket) => net::peer_credentials(&socket)?.pid,
            Err(error) if error.raw_os_error() == Some(libc::ECONNREFUSED) => {
                return Some(Sign::Missing);
            }
            Err(_) => return None,
        };
        if self.pids.len() >= MOST_PIDS {
            self.pids.clear();
        }
        self.pids.insert(name, pid);
        Some(if process::is_stopped(pid?)? { Sign::Stopped } else { Sign::Unresponsive })
    }

    fn is_acknowledged(&self, connection: Token) -> bool {
        self.channels.get(&connection).is_some_and(Channel::is_acknowledged)
    }
}
