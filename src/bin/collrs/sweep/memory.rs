//! Whether a point fits in memory. Linux grants more than it has, and kills later, so a successful
//! allocation proves nothing.

use super::point::Point;
use crate::runner::buffers::group_memory;
use crate::text::bytes;
use collrs::internal::config::Settings;

/// What a rank's process takes before any call.
const PROCESS: u128 = 2 << 20;
/// The pages of the rings to one peer.
const PEER: u128 = 8 << 10;

/// What `ranks` of the point's ranks take at most, with the library's share.
pub fn needed(point: &Point, ranks: usize, settings: &Settings) -> u128 {
    let buffers = point.buffers() as u128;
    // Staging and scratch cost nothing until calls have passed through them.
    let passed = 2 * buffers * (point.runs + point.warm_ups) as u128;
    let library = passed.min(2 * settings.staging_size as u128) + PEER * point.case().ranks as u128;
    ranks as u128 * PROCESS + ranks.min(point.busy_ranks()) as u128 * (buffers + library)
}

/// Memory that some ranks share.
#[derive(Clone, Copy)]
pub enum Pool {
    Host,
    ControlGroup,
}

impl Pool {
    pub const ALL: [Self; 2] = [Self::Host, Self::ControlGroup];

    /// Equal for the ranks that draw on this pool. Containers differ in their host names.
    pub fn identity(self) -> String {
        let kernel = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        match (self, kernel) {
            (Self::Host, Ok(kernel)) => kernel,
            (_, kernel) => kernel.unwrap_or_default() + &name,
        }
    }

    fn size(self) -> Option<u64> {
        match self {
            Self::ControlGroup => group_memory(),
            Self::Host => {
                let text = std::fs::read_to_string("/proc/meminfo").ok()?;
                let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
                Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
            }
        }
    }

    /// Why `needed` bytes do not fit here now. A tenth is left for everything else.
    pub fn shortage(self, needed: u128) -> Option<String> {
        let spare = self.size().map(|size| size / 10 * 9).filter(|&spare| needed > spare.into())?;
        let place = match self {
            Self::Host => "host",
            Self::ControlGroup => "control group",
        };
        let (needed, spare) = (bytes(needed), bytes(spare));
        Some(format!("it needs {needed} of memory from a {place} that can spare {spare}"))
    }
}

/// Why this host cannot hold `ranks` of the point's ranks.
pub fn shortage(point: &Point, ranks: usize, settings: &Settings) -> Option<String> {
    Pool::ALL.iter().find_map(|pool| pool.shortage(needed(point, ranks, settings)))
}

/// Whether the process's limits leave the library room for its own allocations.
pub fn has_headroom(settings: &Settings) -> bool {
    let mut room = Vec::<u8>::new();
    let granted = room.try_reserve_exact(2 * settings.staging_size + (32 << 20)).is_ok();
    std::hint::black_box(&room);
    granted
}
