//! What a peer may put in a connection or in shared memory. Rank 0 is the peer, and rank 1 reads.

use super::records::describe;
use crate::engine::{Endpoints, Messages, Spin, Ticket, Transfer};
use crate::reduce::Store;
use crate::transport::shm::{Segment, Shm};
use crate::transport::{Frame, LinkId, Links, testing};
use crate::types::{DataType, Routine};
use crate::wire::{Envelope, Fingerprint, FrameKind, Header, Lane};
use std::io::Write;
use std::sync::Arc;

const BUDGET: usize = 64 << 10;
static ZEROS: [u8; 70_000] = [0; 70_000];

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]))
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn shared() -> (Segment, [Links; 2]) {
    let segments = Segment::in_one_process(2, BUDGET);
    let ends = [0, 1].map(|rank| {
        Links::new(
            Shm::new(segments[rank].clone(), &[Some(0), Some(1)], rank, BUDGET, Arc::new(())),
            None,
        )
    });
    (segments[0].clone(), ends)
}

fn send(links: &mut Links, id: LinkId, header: &Header, data: &[u8]) -> Option<usize> {
    // SAFETY: the slice is readable.
    unsafe { links.send(id, header, data.as_ptr(), data.len()) }
}

/// Takes at most `most` bytes of a frame that `front` gave, if `copying`, or else `lease`.
fn take(links: &mut Links, id: LinkId, frame: &Frame, most: usize, copying: bool) -> Vec<u8> {
    let mut bytes = vec![0; most.min(frame.len)];
    if copying {
        // SAFETY: the vector is writable.
        let read = unsafe { links.read(id, frame, bytes.as_mut_ptr(), bytes.len(), Store::Cached) };
        bytes.truncate(read);
    } else {
        // SAFETY: the frame shows that many bytes.
        unsafe { bytes.as_mut_ptr().copy_from(frame.data, bytes.len()) };
        _ = links.release(id, bytes.len());
    }
    bytes
}

pub fn streams() -> Vec<Vec<u8>> {
    let chunk = |(lane, sequence, len): (u8, u32, u32)| {
        [testing::prefix(lane, sequence, [1, 2, 3], Some(len)), vec![len as u8; len as usize]]
            .concat()
    };
    let stream = |pace: [u8; 2], chunks: [_; 3]| [pace.into(), chunks.map(chunk).concat()].concat();
    vec![
        stream([1, 4], [(0, 0, 0), (0, 1, 5), (1, 0, 40)]),
        stream([7, 9], [(1, 0, 33), (0, 0, 0), (1, 1, 1)]),
        stream([255, 254], [(0, 1, 8), (0, 0, 4500), (0, 2, 0)]),
        [vec![8, 0], testing::prefix(0, 2, [0; 3], None)].concat(),
    ]
}

/// What comes over a TCP connection, against a plain reading of the same bytes. Two opening bytes set
/// whether it is the one for notices, how the rest arrives, and how it is taken.
pub fn stream(input: &[u8]) -> bool {
    let Some((&[arriving, taking], stream)) = input.split_first_chunk() else { return false };
    // By lane and number, the header and the bytes of each chunk from rank 0 to rank 1.
    let (mut chunks, mut rest) = (std::collections::BTreeMap::new(), stream);
    while let Some((prefix, after)) = rest.split_at_checked(48) {
        let [context, address, numbers, header @ ..] = words::<6>(prefix);
        let payload;
        (payload, rest) = after.split_at(after.len().min((numbers >> 32) as usize));
        if context == 7 && address as u32 == 1 << 16 && (address >> 40) as u8 == 0 {
            chunks.entry(((address >> 32) as u8, numbers as u32)).or_insert((header, payload));
        }
    }
    let ((mut receiver, mut peer), mut next) = (testing::Receiver::new(), [0; 2]);
    let (most, copying, is_data) = (usize::from(taking) + 1, taking % 2 == 1, arriving % 2 == 1);
    for (index, piece) in stream.chunks(usize::from(arriving).pow(2) + 1).enumerate() {
        if peer[usize::from(is_data)].write_all(piece).is_err() {
            return false;
        }
        if !is_data || (index + most) % 3 == 0 {
            receiver.serve();
        }
        for lane in [0, 1, 0] {
            while let Some((header, bytes, is_whole)) = receiver.take(lane, most, copying) {
                let next = &mut next[usize::from(lane)];
                let chunk =
                    chunks.get_mut(&(lane, *next)).filter(|_| is_data).expect("it was sent");
                assert_eq!(header, chunk.0);
                chunk.1 = chunk.1.strip_prefix(&bytes[..]).expect("the bytes that were sent");
                *next += u32::from(is_whole);
            }
        }
    }
    !stream.is_empty() && rest.is_empty() && (!is_data || chunks.len() as u32 == next[0] + next[1])
}

/// # Safety
/// `shared` is made of atomics, in a segment that only this thread uses.
unsafe fn overwrite<T>(shared: *const T, bytes: &[u8]) {
    let len = bytes.len().min(size_of::<T>());
    // SAFETY: the caller's promise; any bytes are valid atomics.
    unsafe { shared.cast::<u8>().cast_mut().copy_from(bytes.as_ptr(), len) };
}

/// Its bytes, up to the last that is not zero.
///
/// # Safety
/// As for [`overwrite`].
unsafe fn snapshot<T>(shared: *const T) -> Vec<u8> {
    // SAFETY: the caller's promise; a segment starts as zeros, so its padding is initialised too.
    let bytes = unsafe { std::slice::from_raw_parts(shared.cast::<u8>(), size_of::<T>()) };
    bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].into()
}

pub fn rings() -> Vec<Vec<u8>> {
    let (segment, [mut writer, _]) = shared();
    let id = LinkId::new(1, Lane::Collective);
    for len in [0, 32, 100, 2000] {
        send(&mut writer, id, &[1, 2, 3], &ZEROS[..len]).unwrap();
    }
    // SAFETY: the array is readable, and the segment is this thread's.
    unsafe {
        writer.send_to_all([id].into_iter(), &[4, 5, 6], ZEROS.as_ptr(), 500).unwrap();
        vec![snapshot(segment.inspect(0, 1).1)]
    }
}

/// A ring's cells and its reader's count. No frame may lead outside the arena.
pub fn ring(input: &[u8]) -> bool {
    let (segment, [mut writer, mut reader]) = shared();
    let (arena, ring) = segment.inspect(0, 1);
    // SAFETY: the segment is this thread's.
    unsafe { overwrite(ring, input) };
    let (id, mut frames) = (LinkId::new(0, Lane::Collective), 0);
    while let Ok(Some(frame)) = reader.lease(id) {
        let start = frame.data.addr();
        let is_inside = arena.start <= start && start + frame.len <= arena.end;
        assert!(is_inside, "a frame of {} bytes lies outside", frame.len);
        take(&mut reader, id, &frame, 1000, frames % 2 == 0);
        frames += 1;
        assert!(frames < 10_000, "the ring never ends");
    }
    let accepted = frames > 0 && reader.lease(id).is_ok();
    // SAFETY: as above.
    unsafe { overwrite(ring, input) };
    // Whatever the reader claims to have consumed, the writer must come to a stop.
    let mut room = || send(&mut writer, LinkId::new(1, Lane::Collective), &[0; 3], &ZEROS[..700]);
    assert!((0..1000).any(|_| room().is_none()), "the ring never fills");
    accepted
}

pub fn status_blocks() -> Vec<Vec<u8>> {
    let segment = Segment::solitary();
    let status_block = segment.status_block(0);
    for (sequence, code) in [(1, 7), (2, Fingerprint::opaque_type(24))] {
        status_block
            .begin(Fingerprint::new(Routine::AllReduce, 100, code, 1, 0).numbered(0, sequence));
    }
    status_block.complete(1);
    // SAFETY: the segment is this thread's.
    vec![unsafe { snapshot(status_block) }]
}

/// What a rank shows of its last calls.
pub fn status_block(input: &[u8]) -> bool {
    let segment = Segment::solitary();
    let status_block = segment.status_block(0);
    // SAFETY: the segment is this thread's.
    unsafe { overwrite(status_block, input) };
    let calls = status_block.report().calls;
    assert!(calls.is_sorted_by_key(|call| call.sequence()));
    calls.iter().copied().for_each(describe);
    !calls.is_empty() && calls.iter().all(|call| call.routine().is_some())
}

/// The size of the receives that [`envelopes`] posts.
const EXPECTED: usize = 40;

pub fn conversations() -> Vec<Vec<u8>> {
    let frame = |(kind, number, tag, bytes, len): (FrameKind, u64, u32, usize, u8)| {
        let envelope = Envelope { kind, epoch: 0, number, tag, dtype: Some(DataType::U8), bytes };
        [bytes_of(&envelope.header()), vec![len], vec![1; len.into()]].concat()
    };
    use FrameKind::{Announce, Body, Eager, Grant};
    let small = [(Eager, 1, 2, 40, 40), (Eager, 2, 0, 40, 15), (Eager, 2, 0, 40, 25)];
    let large = [(Announce, 1, 1, 40, 0), (Grant, 1, 0, ZEROS.len(), 0), (Body, 1, 1, 40, 40)];
    vec![small.map(frame).concat(), large.map(frame).concat()]
}

/// Frames on the message lane, each a header, a byte of length and the payload, for a rank that has
/// posted a large send and some receives. No receive may be overrun.
pub fn envelopes(mut input: &[u8]) -> bool {
    let (_segment, [mut peer, links]) = shared();
    let counters = crate::stats::Counters::new(vec!["shm"; 2], Vec::new, false).into();
    let (mut endpoints, mut messages) =
        (Endpoints::new(links, 2), Messages::new(1, 2, 0, counters));
    let transfer = |data: *mut u8, bytes, peer, tag| Transfer {
        progress_flags: None,
        options: None,
        data,
        bytes,
        dtype: Some(DataType::U8),
        peer,
        tag,
        source: std::ptr::null_mut(),
    };
    let mut buffers = [[0xa5_u8; EXPECTED + 256]; 3];
    let [first, second, late] = buffers.each_mut().map(|buffer| buffer.as_mut_ptr());
    let receive = |messages: &mut Messages, endpoints: &mut Endpoints, data, peer, tag| {
        messages
            .receive(&transfer(data, EXPECTED, peer, tag), Ticket::Driver, Spin::No, endpoints)
            .is_ok()
    };
    let large = transfer(ZEROS.as_ptr().cast_mut(), ZEROS.len(), Some(0), 0);
    messages.send(&large, Ticket::Driver, &mut endpoints);
    let mut valid = receive(&mut messages, &mut endpoints, first, Some(0), 0)
        && receive(&mut messages, &mut endpoints, second, None, 1);
    while valid && input.len() > 24 {
        let header = words(input);
        let Some((payload, rest)) = input[25..].split_at_checked(input[24].into()) else { break };
        input = rest;
        if let Some(envelope) = Envelope::parse(&header) {
            assert_eq!(envelope.header(), header);
        }
        send(&mut peer, LinkId::new(1, Lane::Message), &header, payload);
        endpoints.begin_pass();
        valid = messages.advance(&mut endpoints).is_ok();
    }
    valid = valid && receive(&mut messages, &mut endpoints, late, Some(0), 2);
    assert!(messages.finished.len() <= 4, "more finished than was posted");
    assert!(buffers.iter().all(|buffer| buffer[EXPECTED..].iter().all(|&byte| byte == 0xa5)));
    valid && input.is_empty() && !messages.finished.is_empty()
}
