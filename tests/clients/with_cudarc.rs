//! cudarc's `nccl::result`, on a vector. The test writes this program's manifest.

use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use std::{env, fs, ptr, thread, time::Duration};

fn share_id(rank: i32) -> Result<ncclUniqueId, NcclError> {
    let path = env::args().nth(1).expect("a file for the id");
    if rank == 0 {
        fs::write(&path, result::get_uniqueid()?.internal.map(|byte| byte as u8)).unwrap();
    }
    loop {
        match <[u8; 128]>::try_from(fs::read(&path).unwrap_or_default()) {
            Ok(bytes) => return Ok(ncclUniqueId { internal: bytes.map(|byte| byte as _) }),
            Err(_) => thread::sleep(Duration::from_millis(5)),
        }
    }
}

fn main() -> Result<(), NcclError> {
    let [rank, size]: [i32; 2] =
        ["COLLRS_RANK", "COLLRS_WORLD_SIZE"].map(|name| env::var(name).unwrap().parse().unwrap());
    let scaled = |factor: i32| Vec::from_iter((0..100_000).map(|step| (step * factor) as f32));
    let (mut data, mut comm) = (scaled(rank + 1), ptr::null_mut());
    let (count, buffer) = (data.len(), data.as_mut_ptr().cast());
    let (float, sum) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
    // SAFETY: the buffer holds `count` floats, and the handle is used between its init and its end.
    unsafe {
        result::comm_init_rank(&mut comm, size, share_id(rank)?, rank)?;
        assert_eq!(result::comm_user_rank(comm)?, rank);
        result::all_reduce(buffer, buffer, count, float, sum, comm, ptr::null_mut())?;
        result::comm_destroy(comm)?;
    }
    assert_eq!(data, scaled(size * (size + 1) / 2));
    println!("correct");
    Ok(())
}
