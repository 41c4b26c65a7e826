//! The variables that torchrun gives its workers, for programs that expect to be started by it, and
//! under `--jax`, those by which JAX finds its job.

use super::args::Args;
use super::cores;
use socket2::{Domain, Socket, Type};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Command;
use std::{env, io, thread};

/// What the ranks of one job share.
pub struct Variables {
    job: String,
    size: u32,
    /// The port for torch's store, and the socket that keeps other jobs off it.
    port: Option<(u16, Socket)>,
    threads: Option<usize>,
    is_for_jax: bool,
}

impl Variables {
    pub fn new(job: &str, size: u32, &Args { bind, jax, .. }: &Args) -> Self {
        // Only torch and JAX need the port, so a job still runs where sockets are forbidden.
        let port = reserve_port(Ipv6Addr::UNSPECIFIED.into())
            .or_else(|_| reserve_port(Ipv4Addr::UNSPECIFIED.into()))
            .ok();
        let is_chosen = env::var_os("OMP_NUM_THREADS").is_some_and(|value| !value.is_empty());
        let threads = (size > 1 && !is_chosen).then(|| if bind { 1 } else { share_of_cores(size) });
        Self { job: job.into(), size, port, threads, is_for_jax: jax }
    }

    pub fn set(&self, command: &mut Command, rank: u32) {
        for name in ["RANK", "LOCAL_RANK", "ROLE_RANK"] {
            command.env(name, rank.to_string());
        }
        for name in ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"] {
            command.env(name, self.size.to_string());
        }
        command.envs([
            ("GROUP_RANK", "0"),
            ("GROUP_WORLD_SIZE", "1"),
            ("ROLE_NAME", "default"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("TORCHELASTIC_RUN_ID", &self.job),
            ("TORCHELASTIC_RESTART_COUNT", "0"),
            ("TORCHELASTIC_MAX_RESTARTS", "0"),
            // Rank 0 serves the store.
            ("TORCHELASTIC_USE_AGENT_STORE", "False"),
        ]);
        match &self.port {
            Some((port, _)) => command.env("MASTER_PORT", port.to_string()),
            None => command.env_remove("MASTER_PORT"),
        };
        if let Some(threads) = self.threads {
            command.env("OMP_NUM_THREADS", threads.to_string());
        }
        if let Some((port, _)) = self.port.as_ref().filter(|_| self.is_for_jax) {
            let coordinator = format!("127.0.0.1:{port}");
            command.envs([
                ("JAX_COORDINATOR_ADDRESS", coordinator.clone()),
                ("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
                // JAX takes a rank only from a launcher that it knows. These are Open MPI's.
                ("OMPI_MCA_orte_hnp_uri", format!("0.0;tcp://127.0.0.1:{port}")),
                ("OMPI_COMM_WORLD_SIZE", self.size.to_string()),
                ("OMPI_COMM_WORLD_RANK", rank.to_string()),
                ("OMPI_COMM_WORLD_LOCAL_RANK", rank.to_string()),
            ]);
        }
    }
}

/// Binds a free port, and does not listen on it. Linux then gives the port to nobody who asks for a
/// free one, but lets a server bind it by number with `SO_REUSEADDR`, as torch's store does.
fn reserve_port(everywhere: IpAddr) -> io::Result<(u16, Socket)> {
    let address = SocketAddr::new(everywhere, 0);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // After the bind, which could otherwise choose a port that another job has reserved.
    socket.set_reuse_address(true)?;
    let bound = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((bound.port(), socket))
}

/// OpenMP would start a thread for every core in every rank.
fn share_of_cores(ranks: u32) -> usize {
    let cores = cores::allowed().map_or(1, |cores| cores.len());
    let quota = thread::available_parallelism().map_or(1, usize::from);
    (cores.min(quota) / ranks as usize).max(1)
}
