//! Ranks as a grid, and its groups along some axes.

use super::communicator::Communicator;
use crate::error::{Error, Result};
use crate::wire;

/// A grid of ranks, numbered row-major. Ranks that agree on every axis but the chosen ones form a
/// group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mesh {
    /// Each axis's length, and whether it is chosen.
    axes: Vec<(usize, bool)>,
}

impl Mesh {
    /// A grid of exactly `size` ranks.
    pub fn new(shape: &[usize], axes: &[usize], size: usize) -> Result<Self> {
        let ranks = shape.iter().try_fold(1usize, |ranks, &length| ranks.checked_mul(length));
        if shape.is_empty() || ranks != Some(size) {
            let text = format!("the lengths of shape {shape:?} do not multiply to {size} ranks");
            return Err(Error::argument(text));
        }
        let mut mesh = Self { axes: shape.iter().map(|&length| (length, false)).collect() };
        for &axis in axes {
            let Some((_, chosen)) = mesh.axes.get_mut(axis) else {
                let text = format!("axes has {axis}, but the last axis is {}", shape.len() - 1);
                return Err(Error::argument(text));
            };
            if std::mem::replace(chosen, true) {
                return Err(Error::argument(format!("axes has {axis} twice")));
            }
        }
        Ok(mesh)
    }

    /// The group of `rank`. Groups are numbered row-major over the axes that are not chosen.
    pub fn group_of(&self, mut rank: usize) -> usize {
        let (mut group, mut stride) = (0, 1);
        for &(length, chosen) in self.axes.iter().rev() {
            if !chosen {
                group += rank % length * stride;
                stride *= length;
            }
            rank /= length;
        }
        group
    }
}

impl Communicator {
    /// Sees the ranks as a grid of `shape`, numbered row-major, and makes a communicator of those
    /// that differ from this one only along `axes`. They keep their order. All ranks call it, with
    /// the same shape and the same set of axes.
    ///
    /// ```
    /// # let world = collrs::Communicator::local()?;
    /// # let (replicas, shards) = (1, 1);
    /// let same_shard = world.split_mesh(&[replicas, shards], &[0])?;
    /// assert_eq!((same_shard.size(), same_shard.rank()), (replicas, world.rank() / shards));
    /// # Ok::<(), collrs::Error>(())
    /// ```
    pub fn split_mesh(&self, shape: &[usize], axes: &[usize]) -> Result<Self> {
        let mesh = Mesh::new(shape, axes, self.size())?;
        let child = self.unformed_child(self.config())?;
        child.join_mesh(self, &mesh).map(|()| child)
    }

    pub(crate) fn join_mesh(&self, parent: &Self, mesh: &Mesh) -> Result<()> {
        // Equal keys keep the parent's order, so the key is free to show which mesh a rank means.
        let key = i64::from_le_bytes(wire::digest(&[&wire::encode(&mesh.axes)]));
        let own = [mesh.group_of(parent.rank()) as i64, key];
        let agree = |choices: &[[i64; 2]]| {
            if let Some(rank) = choices.iter().position(|choice| choice[0] < 0) {
                return Err(Error::usage(format!("the mesh lacks rank {rank}")));
            }
            match choices.iter().position(|choice| choice[1] != choices[0][1]) {
                Some(rank) => Err(Error::usage(format!(
                    "ranks 0 and {rank} split by different shapes or axes"
                ))),
                None => Ok(()),
            }
        };
        self.join_by_choice(parent, own, agree).map(drop)
    }
}
