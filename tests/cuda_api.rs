//! The Rust API's calls on streams, and the doctor. `make test-cuda` runs the ignored tests.

use collrs::{Call, Communicator, ErrorKind, Group, ReduceOp, Stream, UniqueId};
use cudarc::driver::result::{self, stream::StreamKind};
use std::sync::mpsc;
use std::time::Duration;

const RANKS: usize = 2;

#[test]
fn a_communicator_made_without_cuda_refuses_streams() {
    let comm = Communicator::local().unwrap();
    assert_eq!(comm.cuda_device(), None);
    // SAFETY: the call has no elements.
    let call = unsafe { Stream(std::ptr::null_mut()).broadcast::<u8>(std::ptr::null_mut(), 0, 0) };
    let error = comm.enqueue(call).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidUsage);
    assert!(error.to_string().contains("CUDA was not initialised"), "{error}");
}

fn upload(values: [i32; RANKS]) -> *mut i32 {
    // SAFETY: the memory is new, and as large as the values.
    unsafe {
        let address = result::malloc_sync(size_of_val(&values)).unwrap();
        result::memcpy_htod_sync(address, &values).unwrap();
        address as *mut i32
    }
}

fn download(buffer: &*mut i32) -> [i32; RANKS] {
    let mut values = [0; RANKS];
    // SAFETY: the buffer is from `upload`.
    unsafe { result::memcpy_dtoh_sync(&mut values, *buffer as u64) }.unwrap();
    values
}

fn every_call(id: &UniqueId, rank: usize) {
    let device = result::device::get(rank as i32).unwrap();
    // SAFETY: the device and the context are the driver's.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(device).unwrap()) }.unwrap();
    let comm = Communicator::init_rank(id, rank, RANKS).unwrap();
    assert_eq!(comm.cuda_device(), Some(rank));
    // The copies above are on the legacy stream, which keeps its order with this kind.
    let stream = Stream(result::stream::create(StreamKind::Default).unwrap().cast());
    let own = [[1, 2], [10, 20]][rank];
    let (input, shared, out) = (upload(own), upload(own), [(); 8].map(|()| upload([0; RANKS])));

    // SAFETY: every buffer has an element for each rank, and is never freed.
    let (calls, messages) = unsafe {
        let calls = [
            stream.all_reduce(input, out[0], 2, ReduceOp::Sum),
            stream.reduce(input, out[1], 2, ReduceOp::Prod, 1),
            stream.all_gather(input, out[2], 1),
            stream.reduce_scatter(input, out[3], 1, ReduceOp::Sum),
            stream.all_to_all(input, out[4], 1),
            stream.gather(input, out[5], 1, 0),
            stream.scatter(input, out[6], 1, 1),
            stream.broadcast(shared, 2, 1),
        ];
        (calls, [stream.recv(out[7], 2, 1 - rank), stream.send(input, 2, 1 - rank)])
    };
    calls.into_iter().for_each(|call| comm.enqueue(call).unwrap());
    // A call on a slice keeps its place behind them.
    let mut count = [1];
    comm.run(Call::all_reduce_in_place(&mut count, ReduceOp::Sum)).unwrap();
    assert_eq!(count, [RANKS as i32]);
    let mut group = Group::new();
    messages.into_iter().for_each(|call| group.enqueue(&comm, call).unwrap());
    group.run().unwrap();

    let expected = [
        [[11, 22], [0, 0], [1, 10], [11, 0], [1, 10], [1, 10], [10, 0], [10, 20]],
        [[11, 22], [10, 40], [1, 10], [22, 0], [2, 20], [0, 0], [20, 0], [1, 2]],
    ];
    assert_eq!(out.each_ref().map(download), expected[rank]);
    assert_eq!(download(&shared), [10, 20]);
    comm.status().unwrap();
}

#[test]
#[ignore = "needs a CUDA driver with two devices, and a process to itself"]
fn every_call_runs_on_a_stream() {
    result::init().unwrap();
    let (id, (done, results)) = (UniqueId::new().unwrap(), mpsc::channel());
    for rank in 0..RANKS {
        let (id, done) = (id.clone(), done.clone());
        std::thread::spawn(move || {
            every_call(&id, rank);
            done.send(()).unwrap();
        });
    }
    drop(done);
    for _ in 0..RANKS {
        results.recv_timeout(Duration::from_secs(60)).expect("a rank failed or hung");
    }
}

#[test]
#[cfg(feature = "cli")]
#[ignore = "needs the test driver"]
fn the_doctor_says_what_the_driver_is() {
    for (name, value, finding) in [
        ("FAKE_CUDA_DEVICES", "3", "ok       a driver for CUDA 12.4, with 3 devices"),
        ("FAKE_CUDA_VERSION", "11080", "warning  the driver, for CUDA 11.8, is too old"),
        ("FAKE_CUDA_FAIL", "cuInit:34", "the toolkit's stub"),
    ] {
        let mut doctor = std::process::Command::new(env!("CARGO_BIN_EXE_collrs"));
        let output = doctor.args(["doctor", "--timeout", "5"]).env(name, value).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(text.contains(finding), "{text}");
    }
}
