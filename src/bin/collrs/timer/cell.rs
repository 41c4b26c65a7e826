//! What the timer is asked to time.

use super::patterns::{self, Pattern};
use crate::runner::case::{Case, Operation};
use crate::runner::data;
use crate::runner::options::list;
use clap::ValueEnum;
use collrs::{DataType, ReduceOp};

pub struct Cell {
    pub name: String,
    pub size: usize,
    pub subject: Subject,
}

pub enum Subject {
    Call(Case),
    Pattern(&'static Pattern),
}

impl Cell {
    /// `NAME:BYTES`. An operation's name may end in `-inplace`, or in a type, as `allreduce-bf16` does.
    pub fn parse(text: &str, ranks: usize) -> Result<Self, String> {
        let bad = |why: &str| format!("{text:?} is not NAME:BYTES: {why}");
        let (name, size) = text.split_once(':').ok_or_else(|| bad("it has no colon"))?;
        // MPI counts in an `int`.
        let size = size.parse().ok().filter(|size| (1..1 << 31).contains(size));
        let size = size.ok_or_else(|| bad("a size is from 1 byte to under 2 GiB"))?;
        let subject = match patterns::ALL.iter().find(|pattern| pattern.name == name) {
            Some(pattern) => Subject::Pattern(pattern),
            None => Subject::Call(
                case(name, size, ranks).map_err(|why| bad(&format!("{why}, or a pattern")))?,
            ),
        };
        Ok(Self { name: name.into(), size, subject })
    }

    pub fn case(&self) -> Option<&Case> {
        if let Subject::Call(case) = &self.subject { Some(case) } else { None }
    }
}

fn case(name: &str, size: usize, ranks: usize) -> Result<Case, String> {
    let (operation, suffix) = name.split_once('-').unwrap_or((name, "f32"));
    let operation =
        list(operation, &[Operation::value_variants(), &[Operation::AllPairs]].concat())?[0];
    let data_type = if suffix == "inplace" { DataType::F32 } else { list(suffix, data::TYPES)?[0] };
    let case = Case::new(operation, data_type, ReduceOp::Sum, size, ranks);
    // MPI's broadcast has one buffer.
    Ok(if suffix == "inplace" || operation == Operation::Broadcast {
        case.in_place()
    } else {
        case
    })
}
