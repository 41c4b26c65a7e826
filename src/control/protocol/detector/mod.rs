//! Decides when a wait can never end, and says who is late while it still can.
//!
//! The engine says what it waits for, and reads the verdict.

mod causes;
mod inspection;
mod situation;
mod survey;

pub use causes::Cause;
pub use inspection::{Detector, Verdict};
pub use situation::{Peers, Situation, Work};
pub use survey::{Absence, MOST_NAMED};
