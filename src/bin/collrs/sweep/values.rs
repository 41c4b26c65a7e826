//! The values of a sweep file, as people write them.

use crate::runner::case::Operation;
use crate::runner::data;
use collrs::DataType;
use std::ops::RangeInclusive;

/// The most ranks and axes of a mesh.
pub const MOST_RANKS: usize = 1 << 16;
const MOST_AXES: usize = 8;

/// Without case, spaces and punctuation.
fn plain(text: &str) -> String {
    text.to_lowercase().replace(|c: char| c.is_whitespace() || "-_/".contains(c), "")
}

/// `1024`, `1_024`, `1024.0` or `1.024e3`.
pub fn whole(text: &str, allowed: RangeInclusive<usize>) -> Result<usize, String> {
    let digits = text.trim().replace('_', "");
    if let [b'0', b'0'..=b'9', ..] = digits.as_bytes() {
        return Err(format!("{text:?} has a leading zero, which may mean octal or a split number"));
    }
    if let Some(lead) = digits.strip_suffix(".000").filter(|lead| lead.len() <= 3 && *lead != "0") {
        return Err(format!("{text:?} may mean {lead} or {lead}000; write one of those"));
    }
    let exact = |real: &f64| real.fract() == 0.0 && (0.0..9e15).contains(real);
    let number = digits.parse().ok().or(digits.parse().ok().filter(exact).map(|n| n as usize));
    number.filter(|number| allowed.contains(number)).ok_or_else(|| {
        format!("{text:?} is not a whole number from {} to {}", allowed.start(), allowed.end())
    })
}

/// `4x4x2`, `4X4X2`, `4 x 4 x 2` or `4×4×2`.
pub fn shape(text: &str) -> Result<Vec<usize>, String> {
    let lengths = text.split(['x', 'X', '×', '*']).map(|length| whole(length, 1..=MOST_RANKS).ok());
    let shape = lengths.collect::<Option<Vec<_>>>();
    let shape = shape.ok_or_else(|| format!("{text:?} is not a shape such as 4x4x2"))?;
    let ranks = shape.iter().fold(1usize, |ranks, &length| ranks.saturating_mul(length));
    if shape.len() > MOST_AXES || ranks > MOST_RANKS {
        return Err(format!("{text:?} has more than {MOST_AXES} axes or {MOST_RANKS} ranks"));
    }
    Ok(shape)
}

pub fn operation(text: &str) -> Result<Operation, String> {
    match plain(text).as_str() {
        "allgather" => Ok(Operation::AllGather),
        "psum" | "allreduce" => Ok(Operation::AllReduce),
        "psumscatter" | "reducescatter" => Ok(Operation::ReduceScatter),
        "alltoall" | "all2all" => Ok(Operation::AllToAll),
        "sendrecv" | "sendreceive" => Ok(Operation::SendRecv),
        _ => Err(format!(
            "{text:?} is not one of all_gather, psum (all_reduce), psum_scatter (reduce_scatter), \
             all_to_all, send_recv"
        )),
    }
}

pub fn data_type(text: &str) -> Result<DataType, String> {
    let plain = plain(text);
    let name = ["jnp.", "np.", "torch."].iter().find_map(|module| plain.strip_prefix(module));
    let name = name.unwrap_or(&plain).replace("float", "f").replace("fp", "f");
    let name = match name.replace("uint", "u").replace("int", "i") {
        name if name == "f8" || name == "f8e4m3fn" => "f8e4m3".into(),
        name => name,
    };
    data::TYPES.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
        format!(
            "{text:?} is not one of float32, bfloat16, float16, float64, float8 (e4m3), \
             float8_e5m2, int8, int32, int64, uint8, uint32, uint64"
        )
    })
}
