//! The manual's Rust fragments, each with what it needs and a check of what it did, on three ranks.

use collrs::{Call, ReduceOp};

fn compute_next_layer() {}

fn main() -> collrs::Result<()> {
    let mut gradients = [std::env::var("COLLRS_RANK").unwrap().parse::<f32>().unwrap()];
    // EXAMPLE c-api.md#rust
    assert_eq!(gradients, [1.0]);
    Ok(())
}
