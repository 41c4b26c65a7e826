//! Chooses a call's algorithm, from values that are equal on all ranks.
//!
//! `formulas` states each algorithm as a few stages, built from the `patterns` of messages that
//! algorithms share, and `price` turns stages into time. No schedule is built.
//!
//! Ranks must reach the same choice. So the arithmetic runs in the default floating-point mode, and
//! uses only the operations that IEEE 754 defines to the bit: no `log2`, `exp` or `powf`.

mod choice;
mod formulas;
mod machine;
mod patterns;
mod price;

pub use choice::{choose, estimates};
pub use machine::{Capabilities, Estimate, Exclusion, Machine, Paths, Query};
