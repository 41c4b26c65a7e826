//! Runs points on real ranks. Every rank makes the same calls, and reaches the same verdicts.

use super::memory::{self, Pool};
use super::point::{Grid, Point};
use super::row::{Measured, Verdict};
use crate::bench::case::Operation;
use crate::bench::data;
use crate::text::bytes;
use collrs::internal::config::Settings;
use collrs::{Call, Communicator, DataType, Element, ReduceOp, Statistics};
use std::error::Error;
use std::time::Instant;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub struct Job {
    world: Communicator,
    settings: Settings,
    /// For each of [`Pool::ALL`], the ranks that share it with this one.
    sharers: Vec<Vec<usize>>,
    /// The grid of the last point that ran, and this rank's place in it, if it has one.
    last: Option<(Grid, Option<Place>)>,
}

struct Place {
    /// All ranks of the mesh, unless that is the world.
    mesh: Option<Communicator>,
    group: Communicator,
}

/// Every rank's `text`.
fn gather_text(comm: &Communicator, text: &str) -> Result<Vec<String>> {
    let blobs = comm.all_gather_bytes(text.as_bytes())?;
    Ok(blobs.iter().map(|(_, blob)| String::from_utf8_lossy(blob).into_owned()).collect())
}

impl Job {
    pub fn new(world: Communicator, settings: Settings) -> Result<Self> {
        let mut sharers = Vec::new();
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
        let place = self.last.as_ref().and_then(|(_, place)| place.as_ref());
        let part = place.map(|place| Part::new(point, place.group.rank()));
        let failed = matches!(part, Some(None)) || !memory::has_headroom(&self.settings);
        let failure = failed.then(|| {
            let (rank, size) = (self.world.rank(), bytes(point.buffers()));
            format!("rank {rank} cannot allocate {size} of memory within its limits")
        });
        let verdict = match (self.first_objection(failure)?, place, part.flatten()) {
            (Some(reason), ..) => Some(Verdict::Skipped(reason)),
            (None, Some(Place { mesh, group }), Some(part)) => {
                let mesh = mesh.as_ref().unwrap_or(&self.world);
                Some(Verdict::Measured(part.measure(mesh, group)?))
            }
            _ => None,
        };
        // Every buffer is free before any rank asks how much memory there is.
        self.world.barrier()?;
        Ok(verdict)
    }

    fn first_objection(&self, own: Option<String>) -> Result<Option<String>> {
        let mut first = [if own.is_some() { self.world.rank() as u64 } else { u64::MAX }];
        self.world.all_reduce_in_place(&mut first, ReduceOp::Min)?;
        if first[0] == u64::MAX {
            return Ok(None);
        }
        let mut text = own.unwrap_or_default().into_bytes();
        self.world.broadcast_bytes(&mut text, first[0] as usize)?;
        Ok(Some(String::from_utf8(text)?))
    }

    /// Makes the communicators of `grid`, and checks that they have the right ranks.
    fn enter(&mut self, grid: &Grid) -> Result<()> {
        if self.last.as_ref().is_some_and(|(last, _)| last == grid) {
            return Ok(());
        }
        self.last = None;
        let (world, rank) = (&self.world, self.world.rank());
        let mesh = match grid.ranks() < world.size() {
            true => world.split((rank < grid.ranks()).then_some(0), 0)?,
            false => None,
        };
        let mut place = None;
        if rank < grid.ranks() {
            let group = mesh.as_ref().unwrap_or(world).split_mesh(&grid.shape, &grid.axes)?;
            // All groups work on the same data, so their results could not show a mix-up.
            let mut members = vec![0; group.size()];
            group.all_gather(&[rank as u64], &mut members)?;
            let members = Vec::from_iter(members.into_iter().map(|member| member as usize));
            if !grid.groups().any(|expected| expected == members) {
                return Err(format!("the mesh made a wrong group, of ranks {members:?}").into());
            }
            place = Some(Place { mesh, group });
        }
        self.last = Some((grid.clone(), place));
        Ok(())
    }
}

/// One rank's part in a point.
struct Part<'a> {
    point: &'a Point,
    /// Its rank in the point's case. A rank that is not of the pair has none.
    role: Option<usize>,
    input: Buffer,
    output: Buffer,
}

struct Buffer {
    words: Vec<u64>,
    size: usize,
}

impl Buffer {
    fn new(size: usize) -> Option<Self> {
        Some(Self { words: memory::allocate(size)?, size })
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.size]
    }

    /// # Safety
    /// Any bytes are a valid `T`.
    unsafe fn elements<T: Element>(&mut self) -> &mut [T] {
        const { assert!(align_of::<T>() <= align_of::<u64>()) };
        // SAFETY: the words are aligned for `T` and hold `size` bytes; the caller promises the rest.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.words.as_mut_ptr().cast(),
                self.size / size_of::<T>(),
            )
        }
    }
}

impl<'a> Part<'a> {
    fn new(point: &'a Point, rank: usize) -> Option<Self> {
        let role = point.pair.map_or(Some(rank), |pair| pair.iter().position(|&end| end == rank));
        let has = |end| usize::from(point.pair.is_none() || role == Some(end));
        let mut input = Buffer::new(has(0) * point.input_bytes())?;
        let output = Buffer::new(has(1) * point.output_bytes())?;
        data::fill(&point.case(), role.unwrap_or(0), input.bytes());
        Some(Self { point, role, input, output })
    }

    /// # Safety
    /// Any bytes are a valid `T`.
    unsafe fn call_as<T: Element>(&mut self) -> Option<Call<'_>> {
        // SAFETY: promised by the caller.
        let (input, output) = unsafe { (self.input.elements::<T>(), self.output.elements::<T>()) };
        Some(match (self.point.pair, self.role?, self.point.operation) {
            (Some([_, target]), 0, _) => Call::send(input, target),
            (Some([source, _]), ..) => Call::recv(output, source),
            (.., Operation::AllGather) => Call::all_gather(input, output),
            (.., Operation::AllReduce) => Call::all_reduce(input, output, ReduceOp::Sum),
            (.., Operation::ReduceScatter) => Call::reduce_scatter(input, output, ReduceOp::Sum),
            (.., Operation::AllToAll) => Call::all_to_all(input, output),
            (.., other) => unreachable!("a sweep has no {other}"),
        })
    }

    fn call(&mut self) -> Option<Call<'_>> {
        // SAFETY: each of these types is a plain number.
        unsafe {
            match self.point.data_type {
                DataType::I8 => self.call_as::<i8>(),
                DataType::U8 => self.call_as::<u8>(),
                DataType::I32 => self.call_as::<i32>(),
                DataType::U32 => self.call_as::<u32>(),
                DataType::I64 => self.call_as::<i64>(),
                DataType::U64 => self.call_as::<u64>(),
                DataType::F16 => self.call_as::<half::f16>(),
                DataType::Bf16 => self.call_as::<half::bf16>(),
                DataType::F32 => self.call_as::<f32>(),
                DataType::F64 => self.call_as::<f64>(),
                DataType::F8E4M3 => self.call_as::<collrs::F8E4M3>(),
                DataType::F8E5M2 => self.call_as::<collrs::F8E5M2>(),
                other => unreachable!("a sweep has no {other}"),
            }
        }
    }

    /// This rank's seconds for one call, which all groups start together.
    fn time(&mut self, mesh: &Communicator, group: &Communicator) -> Result<f64> {
        let call = self.call();
        mesh.barrier()?;
        let start = Instant::now();
        call.map(|call| group.run(call)).transpose()?;
        Ok(start.elapsed().as_secs_f64())
    }

    fn measure(mut self, mesh: &Communicator, group: &Communicator) -> Result<Measured> {
        let Point { runs, warm_ups, operation, .. } = *self.point;
        for _ in 0..warm_ups {
            self.time(mesh, group)?;
        }
        self.output.bytes().fill(0xa5);
        let before = group.statistics()?;
        let mut seconds = (0..runs).map(|_| self.time(mesh, group)).collect::<Result<Vec<_>>>()?;
        // No rank leaves this, and turns to checking, while another is still being timed.
        mesh.all_reduce_in_place(&mut seconds, ReduceOp::Max)?;
        let after = group.statistics()?;

        let case = self.point.case();
        let wrong = data::count_wrong(&case, self.role.unwrap_or(0), 0, self.output.bytes());
        let (earlier, later) = (byte_counts(&before), byte_counts(&after));
        let mut sums: Vec<_> = (0..4).map(|i| (later[i] - earlier[i]) / runs as u64).collect();
        sums.push(wrong);
        mesh.all_reduce_in_place(&mut sums, ReduceOp::Sum)?;

        let prefix = format!("{operation}-calls-");
        let mut used =
            after.iter().filter(|&(name, now)| now != before.get(name).unwrap_or_default());
        let algorithm = used.find_map(|(name, _)| name.strip_prefix(&prefix));
        let algorithms = gather_text(mesh, algorithm.unwrap_or_default())?;
        let traffic = std::array::from_fn(|index| sums[index].into());
        Ok(Measured { seconds, algorithms, traffic, wrong: Some(sums[4]) })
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
            let run = |comm: Communicator| {
                let mut part = Part::new(point, comm.rank()).unwrap();
                if comm.rank() == 1 {
                    part.input.bytes()[3] ^= 4;
                }
                part.measure(&comm, &comm).unwrap()
            };
            let [first, second] = Communicator::init_all(2).unwrap().try_into().unwrap();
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
