//! The processes of one job, and the communicator that each holds.

use super::process::Data;
use super::{Host, Pending, Process, exercise, in_parallel, wait_all};
use collrs::{Communicator, Config, Result, UniqueId};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static COMM: Mutex<Option<Arc<Communicator>>> = Mutex::new(None);

/// In a rank's process: its communicator.
pub fn comm() -> Arc<Communicator> {
    COMM.lock().clone().expect("the rank has joined")
}

pub fn take_comm() -> Option<Arc<Communicator>> {
    COMM.lock().take()
}

fn keep(joined: Result<Communicator>) -> Result<()> {
    joined.map(|comm| *COMM.lock() = Some(comm.into()))
}

pub fn unique_id((): ()) -> Vec<u8> {
    UniqueId::new().unwrap().to_bytes().into()
}

pub fn join_by_id((id, rank, size): (Vec<u8>, usize, usize)) -> Result<()> {
    let mut config = Config::default();
    if let Ok(name) = std::env::var("TEST_COMM_NAME") {
        config = config.name(name);
    }
    if let Ok(seconds) = std::env::var("TEST_COMM_TIMEOUT") {
        config = config.timeout(std::time::Duration::from_secs(seconds.parse().unwrap()));
    }
    let id = UniqueId::from_bytes(id[..].try_into().unwrap())?;
    keep(Communicator::init_rank_with(&id, rank, size, config))
}

fn join_by_environment((rank, size): (usize, usize)) -> Result<()> {
    // SAFETY: no other thread of this process reads the environment.
    unsafe {
        std::env::set_var("COLLRS_RANK", rank.to_string());
        std::env::set_var("COLLRS_WORLD_SIZE", size.to_string());
    }
    keep(Communicator::from_env())
}

/// How a job on this machine's loopback interface moves data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Shm,
    Tcp,
    /// The first half of the ranks counts as host `a`, and the rest as host `b`.
    Mixed,
}

pub fn on_each_layout(test: impl Fn(Layout) + Sync) {
    let layouts = [Layout::Shm, Layout::Tcp, Layout::Mixed];
    in_parallel(
        layouts.into_iter().filter(|layout| *layout != Layout::Shm || !is_over_rdma()),
        test,
    );
}

/// Whether libfabric is to take TCP's place, in every layout and between hosts.
pub fn is_over_rdma() -> bool {
    std::env::var("COLLRS_TRANSPORT").is_ok_and(|value| value == "rdma")
}

/// How the ranks find each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// By a unique id that process 0 makes.
    Id,
    /// At the place that `COLLRS_JOB` or `COLLRS_COMM_ID` names.
    Environment,
}

pub struct Job {
    pub ranks: Vec<Process>,
    pub hosts: Vec<String>,
}

impl std::ops::Index<usize> for Job {
    type Output = Process;

    fn index(&self, rank: usize) -> &Process {
        &self.ranks[rank]
    }
}

impl Job {
    /// Processes that have not joined yet. They listen on no address but loopback.
    pub fn spawn(layout: Layout, size: usize, env: &[(&str, &str)]) -> Self {
        Self::spawn_with(layout, size, env, |_, env| Process::spawn(None, env))
    }

    pub fn spawn_with(
        layout: Layout,
        size: usize,
        env: &[(&str, &str)],
        spawn: impl Fn(usize, &[(&str, &str)]) -> Process,
    ) -> Self {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let name = format!("faults-{}-{}", std::process::id(), JOBS.fetch_add(1, Relaxed));
        let host = |rank| if layout == Layout::Mixed && rank >= size / 2 { "b" } else { "a" };
        let transport = match layout {
            Layout::Tcp | Layout::Mixed if is_over_rdma() => "rdma",
            Layout::Tcp => "tcp",
            _ => "auto",
        };
        let process = |rank| {
            let own = [
                ("COLLRS_TRANSPORT", transport),
                ("COLLRS_HOSTID", host(rank)),
                ("COLLRS_SOCKET_IFNAME", "=lo"),
                ("COLLRS_JOB", &name),
            ];
            spawn(rank, &[&own, env].concat())
        };
        let hosts = (0..size).map(|rank| host(rank).into()).collect();
        Self { ranks: (0..size).map(process).collect(), hosts }
    }

    /// A process on each of `hosts`, with no settings but `env`.
    pub fn spawn_on<'a>(hosts: impl IntoIterator<Item = &'a Host>, env: &[(&str, &str)]) -> Self {
        let place = |host: &Host| (Process::spawn(Some(host), env), host.name.clone());
        let (ranks, hosts) = hosts.into_iter().map(place).unzip();
        Self { ranks, hosts }
    }

    #[track_caller]
    pub fn start(layout: Layout, size: usize, env: &[(&str, &str)]) -> Self {
        let job = Self::spawn(layout, size, env);
        job.init(Way::Id);
        job
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// Starts an init. Each seat is a process, the rank that it claims, and the size that it gives.
    pub fn start_init(
        &self,
        way: Way,
        seats: impl IntoIterator<Item = (usize, usize, usize)>,
    ) -> Vec<Pending<Result<()>>> {
        let id = (way == Way::Id).then(|| self[0].call((), unique_id));
        let start = |(process, rank, size): (usize, usize, usize)| match &id {
            Some(id) => self[process].start((id.clone(), rank, size), join_by_id),
            None => self[process].start((rank, size), join_by_environment),
        };
        seats.into_iter().map(start).collect()
    }

    #[track_caller]
    pub fn try_init(&self, way: Way) -> Vec<Result<()>> {
        wait_all(self.start_init(way, (0..self.size()).map(|rank| (rank, rank, self.size()))))
    }

    #[track_caller]
    pub fn init(&self, way: Way) {
        assert_eq!(self.try_init(way), vec![Ok(()); self.size()]);
    }

    pub fn others(&self, absent: &[usize]) -> Vec<usize> {
        (0..self.size()).filter(|rank| !absent.contains(rank)).collect()
    }

    /// Starts `function` on every rank but the `absent`.
    pub fn start_without<A: Data + Clone, T: Data>(
        &self,
        absent: &[usize],
        argument: A,
        function: fn(A) -> T,
    ) -> Vec<Pending<T>> {
        let start = |rank| self[rank].start(argument.clone(), function);
        self.others(absent).into_iter().map(start).collect()
    }

    #[track_caller]
    pub fn each<A: Data + Clone, T: Data>(&self, argument: A, function: fn(A) -> T) -> Vec<T> {
        wait_all(self.start_without(&[], argument, function))
    }

    #[track_caller]
    pub fn succeed<A: Data + Clone>(&self, argument: A, function: fn(A) -> Result<()>) {
        assert_eq!(self.each(argument, function), vec![Ok(()); self.size()]);
    }

    /// Checks every kind of call, at a small size and a large one.
    #[track_caller]
    pub fn exercise(&self) {
        self.succeed((), exercise);
    }

    /// How messages name a rank.
    pub fn describe(&self, rank: usize) -> String {
        format!("rank {rank} (host {}, pid {})", self.hosts[rank], self[rank].pid())
    }

    /// For each rank, the lowest rank that has mapped the same shared memory.
    pub fn sharing(&self) -> Vec<usize> {
        let files = self.each((), super::own::shared_memory);
        let first = |rank: usize| {
            let shares =
                |other: &usize| files[*other].iter().any(|file| files[rank].contains(file));
            (0..rank).find(shares).unwrap_or(rank)
        };
        (0..self.size()).map(first).collect()
    }
}
