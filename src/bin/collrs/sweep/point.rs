//! One point of a sweep: an operation, a size, and the groups that run it.

use super::units::joined;
use crate::runner::case::{Case, Operation};
use crate::text::bytes;
use crate::text::counted;
use collrs::{DataType, ReduceOp};

/// A mesh of ranks, numbered row-major, and the axes that its groups span.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grid {
    pub shape: Vec<usize>,
    pub axes: Vec<usize>,
}

impl Grid {
    /// An axis takes part, with all of its length, if its entry in `mask` is over 1.
    pub fn new(shape: Vec<usize>, mask: &[usize]) -> Result<Self, String> {
        let misfit =
            |why| format!("{} does not fit the mesh {}: {why}", joined(mask), joined(&shape));
        if mask.len() != shape.len() {
            return Err(misfit("it needs one entry for each axis"));
        }
        if mask.iter().zip(&shape).any(|(entry, length)| entry > length) {
            return Err(misfit("an entry is larger than its axis"));
        }
        Ok(Self { axes: (0..shape.len()).filter(|&axis| mask[axis] > 1).collect(), shape })
    }

    pub fn ranks(&self) -> usize {
        self.shape.iter().product()
    }

    /// A group's length along each axis.
    pub fn mask(&self) -> Vec<usize> {
        let length = |axis| if self.axes.contains(&axis) { self.shape[axis] } else { 1 };
        (0..self.shape.len()).map(length).collect()
    }

    pub fn group_ranks(&self) -> usize {
        self.mask().iter().product()
    }

    pub fn group_count(&self) -> usize {
        self.ranks() / self.group_ranks()
    }

    /// The ranks that differ from rank 0 only along the axes that are, or are not, `spanned`.
    fn offsets(&self, spanned: bool) -> Vec<usize> {
        self.shape.iter().enumerate().fold(vec![0], |ranks, (axis, &length)| {
            let steps = if self.axes.contains(&axis) == spanned { length } else { 1 };
            ranks.iter().flat_map(|rank| (0..steps).map(move |step| rank * length + step)).collect()
        })
    }

    /// Each group's ranks, ascending.
    pub fn groups(&self) -> impl Iterator<Item = Vec<usize>> {
        let members = self.offsets(true);
        let group = move |first| members.iter().map(|member| first + member).collect();
        self.offsets(false).into_iter().map(group)
    }

    /// Such as "2 axes, 16 ranks".
    pub fn group_name(&self) -> String {
        let axes = if self.axes.len() == 1 { "axis" } else { "axes" };
        format!("{} {axes}, {}", self.axes.len(), counted(self.group_ranks(), "rank"))
    }
}

#[derive(Clone, Debug)]
pub struct Point {
    /// Where its row starts in the file.
    pub line: u64,
    pub label: String,
    pub op_dimension: Option<String>,
    pub operation: Operation,
    pub data_type: DataType,
    /// The least that the job must have. The mesh takes the first of them.
    pub ranks: usize,
    pub grid: Grid,
    pub matrix_dim: Option<usize>,
    /// In a rank's input.
    pub elements: usize,
    /// The ranks of each group that send and receive.
    pub pair: Option<[usize; 2]>,
    pub runs: usize,
    pub warm_ups: usize,
}

impl Point {
    pub fn input_bytes(&self) -> usize {
        self.elements * self.data_type.size()
    }

    pub fn output_bytes(&self) -> usize {
        match self.operation {
            Operation::AllGather => self.input_bytes() * self.grid.group_ranks(),
            Operation::ReduceScatter => self.input_bytes() / self.grid.group_ranks(),
            _ => self.input_bytes(),
        }
    }

    /// The call that a group makes. The sender and the receiver of a pair are its ranks 0 and 1.
    pub fn case(&self) -> Case {
        let ranks = if self.pair.is_some() { 2 } else { self.grid.group_ranks() };
        let size = self.input_bytes().max(self.output_bytes());
        Case::new(self.operation, self.data_type, ReduceOp::Sum, size, ranks)
    }

    /// The bytes of buffers that a busy rank has.
    pub fn buffers(&self) -> usize {
        if self.pair.is_some() {
            self.input_bytes()
        } else {
            self.input_bytes() + self.output_bytes()
        }
    }

    /// How many ranks have buffers.
    pub fn busy_ranks(&self) -> usize {
        if self.pair.is_some() { 2 * self.grid.group_count() } else { self.grid.ranks() }
    }

    /// Why this point is not to run, on any machine.
    pub fn obstacle(&self, max_bytes: Option<usize>) -> Option<String> {
        let (group, input) = (self.grid.group_ranks(), self.input_bytes());
        if let Some([source, _]) = self.pair.filter(|[source, target]| source == target) {
            Some(format!("rank {source} would send to itself"))
        } else if group == 1 {
            Some("a group has only one rank".into())
        } else if self.operation.input_per_rank() && !self.elements.is_multiple_of(group) {
            Some(format!("{} elements do not divide among {group} ranks", self.elements))
        } else {
            let most = max_bytes.filter(|&most| input > most)?;
            Some(format!("a rank's input is {}, and --max-bytes is {}", bytes(input), bytes(most)))
        }
    }

    /// Why this point cannot run on `ranks`, which belong to `whole`.
    pub fn lack_of_ranks(&self, ranks: usize, whole: &str) -> Option<String> {
        (self.ranks > ranks)
            .then(|| format!("it needs {} ranks, and {whole} has {ranks}", self.ranks))
    }
}
