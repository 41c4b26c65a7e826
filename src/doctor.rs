//! The facts that `collrs doctor` needs from inside the library, found as a job would find them.

use crate::algorithms::Forced;
use crate::auth::{Secret, key_file_path};
use crate::config::{self, Lookup, Settings, Variable};
use crate::control::interfaces;
use crate::cuda::Driver;
use crate::error::{Error, Result};
use crate::launcher::{self, BootstrapAddress};
use crate::os::{host, net};
use crate::transport::{self, shm::Segment};
use std::net::IpAddr;
use std::ops::RangeInclusive;

pub use host::{core_quota, group_limit};
pub use transport::cards;

/// The instruction set of the reduction kernels in use.
pub fn kernel_level() -> &'static str {
    crate::reduce::Level::best().name()
}

/// What the CUDA driver says of itself.
pub struct Cuda {
    /// The newest CUDA that it serves.
    pub version: String,
    /// The name of each device.
    pub devices: Vec<String>,
    /// Why it cannot be used, if it is too old.
    pub age: Result<()>,
}

/// Starts the driver, if one is installed, but makes no context. The error says why there is no CUDA.
pub fn cuda() -> Result<Cuda> {
    let driver = Driver::initialise()?;
    let names = (0..driver.device_count()?).map(|device| driver.device_name(device));
    let devices = names.collect::<Result<_>>()?;
    Ok(Cuda { version: driver.version()?, devices, age: driver.check_age() })
}

/// How many processors this process may run on.
pub fn allowed_cores() -> usize {
    host::core_mask().iter().map(|word| word.count_ones() as usize).sum()
}

/// The size of the shared memory of `ranks` ranks on one host. Only the pages in use cost memory.
pub fn shared_memory_bytes(ranks: usize, settings: &Settings) -> usize {
    let is_shared = transport::capabilities(settings.transport).within_host.polls_memory;
    if is_shared && ranks > 1 { Segment::bytes(ranks, settings.staging_size) } else { 0 }
}

/// The names of the transports of a job on one host; and of a job on several, within and between them.
pub fn transports_in_use(settings: &Settings) -> [&'static str; 3] {
    let [one, several] =
        [true, false].map(|it| transport::capabilities_for(settings.transport, it));
    let has_others = settings.transport != config::Transport::Shm;
    let between = if has_others { several.between_hosts } else { several.within_host };
    [one.within_host, several.within_host, between].map(|links| links.name)
}

/// Reads one variable, apart from all others.
pub fn check_variable(variable: &Variable, lookup: Lookup) -> Result<()> {
    let only = |name: &str| {
        lookup(name).filter(|_| name == variable.name || Some(name) == variable.fallback)
    };
    let settings = Settings::read(&only)?;
    Forced::parse(settings.algo.as_deref().unwrap_or_default())?;
    crate::tuning::load(&settings)?;
    if let Some((name, text)) = config::COMM_ID.find(&only) {
        launcher::parse_comm_id(&text).map_err(|error| error.context(name))?;
    }
    Ok(())
}

/// An address of an interface that is up.
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub address: IpAddr,
    /// In bytes a second, if the driver says.
    pub speed: Option<u64>,
}

impl From<interfaces::Interface> for Interface {
    fn from(found: interfaces::Interface) -> Self {
        Self { speed: found.speed(), name: found.name, address: found.address }
    }
}

/// Every address of this host.
pub fn all_interfaces() -> Result<Vec<Interface>> {
    Ok(interfaces::all()?.into_iter().map(Interface::from).collect())
}

/// The addresses that other hosts would be given, best first.
pub fn offered_interfaces(settings: &Settings) -> Result<Vec<Interface>> {
    let offered = interfaces::offered_under(settings)?;
    Ok(offered.into_iter().map(Interface::from).collect())
}

/// The first of `ports` that can be listened on, tried on loopback.
pub fn free_port(ports: RangeInclusive<u16>) -> Result<u16> {
    let action = format!("listen on any port from {} to {}", ports.start(), ports.end());
    let mut cause = std::io::ErrorKind::InvalidInput.into();
    for port in ports {
        match net::listen_port(port, true) {
            Ok(_) => return Ok(port),
            Err(error) => cause = error,
        }
    }
    Err(Error::system(&action, cause))
}

/// Where a job on several hosts would get its key. This makes no file.
pub fn key_source(settings: &Settings) -> Result<String> {
    if let Some(secret) = Secret::of_user(settings)? {
        return Ok(secret.source);
    }
    let path = key_file_path()?;
    if path.symlink_metadata().is_ok() {
        Secret::of_key_file()?;
    }
    Ok(format!("the launcher, or else {}, which all hosts must share", path.display()))
}

/// This process's place in a job.
pub struct Launch {
    /// The launcher's name.
    pub launcher: &'static str,
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Rank 0's host and ports, unless the ranks meet at a Unix socket.
    pub bootstrap: Option<(String, Vec<u16>)>,
}

/// The job that an init from the environment would join.
pub fn launch(lookup: Lookup) -> Result<Option<Launch>> {
    let Some(found) = launcher::detect(lookup, None)? else { return Ok(None) };
    crate::control::check_size(found.size)?;
    let bootstrap = match found.bootstrap {
        BootstrapAddress::Local => None,
        BootstrapAddress::Tcp { host, ports } => Some((host, ports)),
    };
    Ok(Some(Launch { launcher: found.launcher, rank: found.rank, size: found.size, bootstrap }))
}
