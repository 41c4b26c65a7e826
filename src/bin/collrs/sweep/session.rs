//! Runs points on real ranks. Every rank makes the same calls, and reaches the same verdicts.

use super::memory::{self, Pool};
use super::point::{Grid, Point};
use super::row::{Measured, Verdict};
use crate::runner::buffers::Buffers;
use crate::runner::case::Case;
use crate::runner::communicator::Communicator;
use crate::runner::timing::{self, Start, Stopwatch, Work, one_by_one};
use crate::runner::{data, measure};
use crate::text::{Result, bytes};
use collrs::internal::config::Settings;
use collrs::{ReduceOp, Statistics};

/// One rank's state from point to point.
pub struct Session {
    world: Communicator,
    settings: Settings,
    /// For each of [`Pool::ALL`], the ranks that share it with this one.
    sharers: Vec<Vec<usize>>,
    /// The grid of the last point that ran, and this rank's communicators, if it is in that grid.
    last: Option<(Grid, Option<Groups>)>,
}

struct Groups {
    /// All ranks of the mesh, unless that is the world.
    mesh: Option<Communicator>,
    group: Communicator,
}

/// Every rank's `text`.
fn gather_text(comm: &Communicator, text: &str) -> Result<Vec<String>> {
    let blobs = comm.with(|comm| comm.all_gather_bytes(text.as_bytes()))?;
    Ok(blobs.iter().map(|(_, blob)| String::from_utf8_lossy(blob).into_owned()).collect())
}

impl Session {
    pub fn new(world: collrs::Communicator, settings: Settings) -> Result<Self> {
        let (world, mut sharers) = (Communicator::adopt(world)?, Vec::new());
        for pool in Pool::ALL {
            let all = gather_text(&world, &pool.identity())?;
            sharers.push((0..all.len()).filter(|&rank| all[rank] == all[world.rank()]).collect());
        }
        Ok(Self { world, settings, sharers, last: None })
    }

    /// Runs a point that this job has the ranks for. Only the mesh's ranks learn what was measured.
    pub fn run(&mut self, point: &Point) -> Result<Option<Verdict>> {
        let shortage = Pool::ALL.iter().zip(&self.sharers).find_map(|(pool, sharers)| {
            let ranks = sharers.iter().filter(|&&rank| rank < point.grid.ranks()).count();
            pool.shortage(memory::needed(point, ranks, &self.settings))
        });
        if let Some(reason) = self.first_objection(shortage)? {
            return Ok(Some(Verdict::Skipped(reason)));
        }
        self.enter(&point.grid)?;
        let groups = self.last.as_ref().and_then(|(_, groups)| groups.as_ref());
        let part = groups.map(|groups| Part::new(point, &groups.group));
        let failed = matches!(part, Some(None)) || !memory::has_headroom(&self.settings);
        let failure = failed.then(|| {
            let (rank, size) = (self.world.rank(), bytes(point.buffers()));
            format!("rank {rank} cannot allocate {size} of memory within its limits")
        });
        let verdict = match (self.first_objection(failure)?, groups, part.flatten()) {
            (Some(reason), ..) => Some(Verdict::Skipped(reason)),
            (None, Some(Groups { mesh, .. }), Some(part)) => {
                let mesh = mesh.as_ref().unwrap_or(&self.world);
                Some(Verdict::Measured(part.measure(mesh)?))
            }
            _ => None,
        };
        // Every buffer is free before any rank asks how much memory there is.
        self.world.barrier()?;
        Ok(verdict)
    }

    fn first_objection(&self, own: Option<String>) -> Result<Option<String>> {
        let objects = if own.is_some() { self.world.rank() as f64 } else { f64::MAX };
        let first = self.world.combine(objects, ReduceOp::Min)?;
        if first == f64::MAX {
            return Ok(None);
        }
        let mut text = own.unwrap_or_default().into_bytes();
        self.world.with(|world| world.broadcast_bytes(&mut text, first as usize))?;
        Ok(Some(String::from_utf8(text)?))
    }

    /// Makes the communicators of `grid`, and checks that they have the right ranks.
    fn enter(&mut self, grid: &Grid) -> Result<()> {
        if self.last.as_ref().is_some_and(|(last, _)| last == grid) {
            return Ok(());
        }
        self.leave()?;
        let (world, rank) = (&self.world, self.world.rank());
        let mesh = match grid.ranks() < world.size() {
            true => world.with(|world| world.split((rank < grid.ranks()).then_some(0), 0))?,
            false => None,
        };
        let (mesh, mut groups) = (mesh.map(Communicator::adopt).transpose()?, None);
        if rank < grid.ranks() {
            let group =
                mesh.as_ref().unwrap_or(world).with(|it| it.split_mesh(&grid.shape, &grid.axes))?;
            // All groups work on the same data, so their results could not show a mix-up.
            let mut members = vec![0; group.size()];
            group.all_gather(&[rank as u64], &mut members)?;
            let members = Vec::from_iter(members.into_iter().map(|member| member as usize));
            if !grid.groups().any(|expected| expected == members) {
                return Err(format!("the mesh made a wrong group, of ranks {members:?}").into());
            }
            groups = Some(Groups { mesh, group: Communicator::adopt(group)? });
        }
        self.last = Some((grid.clone(), groups));
        Ok(())
    }

    fn leave(&mut self) -> Result {
        let Some((_, Some(Groups { mesh, group }))) = self.last.take() else { return Ok(()) };
        Ok([group].into_iter().chain(mesh).try_for_each(Communicator::destroy)?)
    }

    pub fn end(mut self) -> Result {
        self.leave()?;
        Ok(self.world.destroy()?)
    }
}

/// One rank's part in a point. A step is one call.
struct Part<'a> {
    point: &'a Point,
    case: Case,
    group: &'a Communicator,
    /// Its rank in the case. A rank that is not of the pair has none.
    role: Option<usize>,
    buffers: Buffers,
}

impl<'a> Part<'a> {
    /// `None` if there is no memory for it.
    fn new(point: &'a Point, group: &'a Communicator) -> Option<Self> {
        let rank = group.rank();
        let role = point.pair.map_or(Some(rank), |pair| pair.iter().position(|&end| end == rank));
        // Each rank of a pair needs only one buffer.
        let case = Case { in_place: point.pair.is_some(), ..point.case() };
        let input = if case.in_place { 0 } else { point.input_bytes() };
        let sizes = role.map_or([0; 2], |_| [input, point.output_bytes()]);
        let mut buffers = Buffers::new(sizes, None, None).ok()?;
        role.inspect(|&role| data::fill(&case, role, buffers.input(&case, role)));
        Some(Self { point, case, group, role, buffers })
    }

    /// All groups of the `mesh` start each call together.
    fn measure(mut self, mesh: &Communicator) -> Result<Measured> {
        let Point { runs, warm_ups, pair, .. } = *self.point;
        let (case, group) = (self.case, self.group);
        let receiver = self.role.filter(|&role| pair.is_none() || role == 1);
        one_by_one(mesh, Start::Barrier, &mut self, warm_ups)?;
        receiver.inspect(|&role| self.buffers.spoil_output(&case, role));
        let before = group.with(|group| group.statistics())?;
        let seconds = one_by_one(mesh, Start::Barrier, &mut self, runs)?;
        let after = group.with(|group| group.statistics())?;

        let wrong = receiver.map_or(Ok(0), |role| self.buffers.count_wrong(&case, role, 0))?;
        let (earlier, later) = (byte_counts(&before), byte_counts(&after));
        let mut sums: Vec<_> = (0..4).map(|i| (later[i] - earlier[i]) / runs as u64).collect();
        sums.push(wrong);
        mesh.with(|mesh| mesh.all_reduce_in_place(&mut sums, ReduceOp::Sum))?;

        let algorithm = measure::algorithm(&case, &before, &after);
        let algorithms = gather_text(mesh, &algorithm.unwrap_or_default())?;
        let traffic = std::array::from_fn(|index| sums[index].into());
        Ok(Measured { seconds, algorithms, traffic, wrong: Some(sums[4]) })
    }
}

impl Work for Part<'_> {
    fn step(&mut self, _: &mut Stopwatch) -> timing::Result {
        let Self { point, case, group, role, buffers } = self;
        match (point.pair, role) {
            (_, None) => Ok(()),
            (None, _) => group.call(case, buffers, 0),
            (Some([_, to]), Some(0)) => group.messages(case, buffers, to..to + 1, 0..0),
            (Some([from, _]), _) => group.messages(case, buffers, 0..0, from..from + 1),
        }
    }
}

fn byte_counts(statistics: &Statistics) -> [u64; 4] {
    let totals = statistics.totals();
    [totals.sent, totals.received, totals.shm_sent, totals.tcp_sent].map(|total| total.value)
}

#[cfg(test)]
mod tests {
    use super::super::file::Source;
    use super::super::row::Row;
    use super::*;

    #[test]
    fn one_bad_element_makes_the_row_wrong() {
        for (operation, wrong) in [
            ("all_gather", 2),
            ("psum", 2),
            ("psum_scatter", 1),
            ("all_to_all", 1),
            ("send_recv", 1),
        ] {
            let pair = if operation == "send_recv" { "source_id: 1, target_id: 0" } else { "" };
            let row = format!("{{mesh_shape: 2, num_elements: 64, {pair}}}");
            let text =
                format!("benchmarks: {{benchmark_name: {operation}, benchmark_params: {row}}}");
            let point = &Source { name: String::new(), text }.parse().unwrap().points[0];
            let run = |comm| {
                let comm = Communicator::adopt(comm).unwrap();
                let mut part = Part::new(point, &comm).unwrap();
                if comm.rank() == 1 {
                    part.buffers.input(&part.case, part.role.unwrap())[3] ^= 4;
                }
                let measured = part.measure(&comm).unwrap();
                comm.destroy().unwrap();
                measured
            };
            let [first, second] = collrs::Communicator::init_all(2).unwrap().try_into().unwrap();
            let measured = std::thread::scope(|scope| {
                scope.spawn(|| run(second));
                run(first)
            });
            let row = Row::new("", point, &Verdict::Measured(measured), None);
            let row = serde_json::to_value(row).unwrap();
            assert_eq!((&row["status"], &row["wrong"]), (&"wrong".into(), &wrong.into()), "{row}");
        }
    }
}
