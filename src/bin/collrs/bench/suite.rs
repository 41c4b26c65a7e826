//! The suites: which ways of making a call each one sets side by side.

use crate::runner::case::Operation::{self, *};
use crate::runner::communicator::Communicator;
use clap::ValueEnum;
use collrs::internal::config;
use collrs::internal::ffi::bench::algorithms;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// The settings as they are.
    Sizes,
    /// The adaptive choice, beside each algorithm.
    Algorithms,
    /// Roots in turn, beside each fixed root.
    Roots,
    /// The adaptive choice, from 64 bytes to 256M.
    Adaptive,
    /// Values of COLLRS_CHUNK_SIZE.
    Chunk,
    /// Values of COLLRS_STAGING_SIZE.
    Staging,
    /// Values of COLLRS_PIPELINE_DEPTH.
    Depth,
    /// COLLRS_TUNING, beside the defaults.
    Tuning,
    /// Values of COLLRS_CUDA_GRID, from device to device.
    Grid,
    /// Values of COLLRS_CUDA_CLUSTER, from device to device.
    Cluster,
}

/// Variables to read in the place of the environment's. An empty value unsets one.
pub type Overrides = Vec<(&'static str, String)>;

/// One column of a suite.
pub struct Variant {
    pub name: String,
    pub overrides: Overrides,
    pub root: Option<usize>,
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Suite {
    /// The operations, unless the user names others.
    pub fn operations(self) -> &'static [Operation] {
        match self {
            Self::Sizes => &[AllReduce],
            Self::Roots => &[Broadcast, Reduce],
            Self::Tuning => Operation::value_variants(),
            _ => &[AllReduce, Broadcast],
        }
    }

    /// The first size, the last and the factor, unless the user gives others.
    pub fn sizes(self) -> (usize, usize, u32) {
        match self {
            Self::Sizes => (8, 32 << 20, 2),
            Self::Adaptive => (64, 256 << 20, 2),
            Self::Algorithms | Self::Roots | Self::Tuning => (64, 16 << 20, 4),
            _ => (64 << 10, 64 << 20, 4),
        }
    }

    /// The variable that it varies, and the values to try unless the user gives others.
    pub fn variable(self) -> Option<(&'static str, &'static [&'static str])> {
        match self {
            Self::Chunk => Some((config::CHUNK_SIZE.name, &["8K", "32K", "128K", "512K", "2M"])),
            Self::Staging => Some((config::STAGING_SIZE.name, &["256K", "1M", "4M", "16M"])),
            Self::Depth => Some((config::PIPELINE_DEPTH.name, &["1", "2", "4", "8"])),
            Self::Grid => Some((config::CUDA_GRID.name, &["1", "4", "16", "64", "256", "1024"])),
            Self::Cluster => Some((config::CUDA_CLUSTER.name, &["1", "2", "4", "8"])),
            _ => None,
        }
    }

    /// Whether it is about kernels, which only the path from device to device launches.
    pub fn needs_kernels(self) -> bool {
        matches!(self, Self::Grid | Self::Cluster)
    }

    /// The columns for `operation`. The others are compared with the first.
    pub fn variants(
        self,
        world: &Communicator,
        operation: Operation,
        values: &[String],
        root: Option<usize>,
    ) -> collrs::Result<Vec<Variant>> {
        let direct = self.needs_kernels().then(|| (config::CUDA_DIRECT.name, "1".into()));
        let plain = |name: &str| Variant {
            name: name.into(),
            overrides: Vec::from_iter(direct.clone()),
            root,
        };
        let with = |name: &str, variable, value: &str| {
            let mut variant = plain(name);
            variant.overrides.push((variable, value.into()));
            variant
        };
        let adaptive = || with("adaptive", config::ALGO.name, "");
        let (first, others) = match (self, self.variable()) {
            (_, Some((variable, usual))) => {
                let usual = usual.iter().copied().filter(|_| values.is_empty());
                let values = usual.chain(values.iter().map(|value| value.trim()));
                (plain("default"), values.map(|value| with(value, variable, value)).collect())
            }
            (Self::Algorithms, _) => {
                let names = algorithms(world.handle(), &operation.to_string())?.into_iter();
                let force = |name| with(name, config::ALGO.name, &format!("{operation}:{name}"));
                (adaptive(), names.map(force).collect())
            }
            (Self::Roots, _) => {
                let fixed = |root| Variant { root: Some(root), ..plain(&format!("root {root}")) };
                (plain("in turn"), (0..world.size()).map(fixed).collect())
            }
            (Self::Adaptive, _) => (adaptive(), Vec::new()),
            (Self::Tuning, _) => (plain("tuned"), vec![with("default", config::TUNING.name, "")]),
            _ => (plain("collrs"), Vec::new()),
        };
        Ok([first].into_iter().chain(others).collect())
    }
}
