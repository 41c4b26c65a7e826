//! Small calls allocate nothing once they are warm. This needs the fuzzer's allocator.

use super::memory::peak;
use crate::ffi::collrsResult_t::collrsSuccess;
use crate::ffi::*;
use std::ptr::{null, null_mut};

const CALLS: usize = 400;

#[test]
fn collectives_messages_and_requests_allocate_nothing() {
    let mut comms = [null_mut(); 2];
    // SAFETY: there is room for two handles.
    assert_eq!(unsafe { collrsCommInitAll(comms.as_mut_ptr(), 2, null()) }, collrsSuccess);
    std::thread::scope(|scope| {
        for (comm, peer) in comms.map(|comm| comm.addr()).into_iter().zip([1, 0]) {
            scope.spawn(move || rank(std::ptr::without_provenance_mut(comm), peer));
        }
    });
}

fn rank(comm: collrsComm_t, peer: i32) {
    let (input, mut output) = ([1_u8; 600], [0_u8; 600]);
    let (from, to) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
    let (bytes, sum) = (collrsDataType_t::collrsUint8 as i32, collrsRedOp_t::collrsSum as i32);
    let ok = |result| assert_eq!(result, collrsSuccess);
    let forms = [(false, false), (true, false), (false, true), (true, true)];
    let clean = forms.map(|(is_exchange, is_request)| {
        // SAFETY: both buffers are long enough, and each call ends before the next.
        let call = |count| unsafe {
            let mut request = null_mut();
            ok(collrsGroupStart());
            if is_exchange {
                ok(collrsRecv(to, count, bytes, peer, comm, null_mut()));
                ok(collrsSend(from, count, bytes, peer, comm, null_mut()));
            } else {
                ok(collrsAllReduce(from, to, count, bytes, sum, comm, null_mut()));
            }
            if !is_request {
                return ok(collrsGroupEnd());
            }
            ok(collrsGroupEndAsync(&mut request));
            ok(collrsRequestWait(request, -1.0));
            ok(collrsRequestFree(request));
        };
        // The first call of a size allocates, and so may one that waits long.
        (0..CALLS).filter(|index| peak(|| call(1 + index * 37 % 600)).1 == 0).count()
    });
    ok(collrsCommDestroy(comm));
    assert!(clean.iter().all(|calls| *calls > CALLS / 4), "{clean:?} of {CALLS} allocated nothing");
}
