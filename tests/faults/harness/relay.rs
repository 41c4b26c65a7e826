//! Processes on a host's path to the others: one that tampers with TCP streams, and one that
//! captures packets.

use super::{Host, Process};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, Type};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

const PORT: u16 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Damage {
    /// Changes one bit.
    Flip,
    /// Leaves out the rest of what one read gave. From the read's first byte, that is whole records.
    Drop,
    /// Sends the rest of what one read gave twice.
    Replay,
}

pub const DAMAGES: [Damage; 3] = [Damage::Flip, Damage::Drop, Damage::Replay];

/// The damage to do once, to the first connection that fits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tampering {
    pub damage: Damage,
    /// Connections are numbered in the order in which they were made.
    pub connections: std::ops::Range<usize>,
    /// 0 is from the dialer, and 1 is to it.
    pub way: usize,
    /// The bytes that a connection passes unharmed first, counted from now.
    pub after: usize,
}

/// What each connection has passed each way, undamaged.
static STREAMS: Mutex<Vec<[Vec<u8>; 2]>> = Mutex::new(Vec::new());
/// The tampering that is still to do, and each stream's length when it was asked for.
static DUE: Mutex<Option<(Tampering, Vec<usize>)>> = Mutex::new(None);

/// Every IPv4 connection that `host` makes to 192.0.2.0/24 goes through it, unknown to both ends.
pub struct Relay(Process);

impl Relay {
    pub fn on(host: &Host) -> Self {
        let process = Process::spawn(Some(host), &[]);
        process.call((), |()| {
            let listener = TcpListener::bind(("127.0.0.1", PORT)).unwrap();
            std::thread::spawn(move || listener.incoming().flatten().for_each(pass_on));
        });
        host.sh(&format!(
            "nft 'add table ip relay
            add chain ip relay output {{ type nat hook output priority -100; }}
            add rule ip relay output meta mark 0 ip daddr 192.0.2.0/24 meta l4proto tcp redirect to :{PORT}'"
        ));
        Self(process)
    }

    pub fn streams(&self) -> Vec<[Vec<u8>; 2]> {
        self.0.call((), |()| STREAMS.lock().clone())
    }

    pub fn connections(&self) -> usize {
        self.0.call((), |()| STREAMS.lock().len())
    }

    pub fn tamper(&self, tampering: Tampering) {
        self.0.call(tampering, |tampering| {
            let lengths = STREAMS.lock().iter().map(|both| both[tampering.way].len()).collect();
            *DUE.lock() = Some((tampering, lengths));
        });
    }

    pub fn has_tampered(&self) -> bool {
        self.0.call((), |()| DUE.lock().is_none())
    }
}

fn pass_on(dialer: TcpStream) {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.set_mark(1).unwrap();
    if listener.connect(&SockRef::from(&dialer).original_dst_v4().unwrap()).is_err() {
        return;
    }
    let index = {
        let mut streams = STREAMS.lock();
        streams.push(Default::default());
        streams.len() - 1
    };
    let ends = std::sync::Arc::new([dialer, listener.into()]);
    for way in [0, 1] {
        let ends = ends.clone();
        std::thread::spawn(move || pump(index, way, &ends[way], &ends[1 - way]));
    }
}

fn pump(index: usize, way: usize, mut from: &TcpStream, mut to: &TcpStream) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let mut bytes = buffer[..count].to_vec();
        let passed = {
            let stream = &mut STREAMS.lock()[index][way];
            stream.extend(&bytes);
            stream.len() - count
        };
        let position = |(due, lengths): &(Tampering, Vec<usize>)| {
            let at = (due.after + lengths.get(index).unwrap_or(&0)).saturating_sub(passed);
            (due.way == way && due.connections.contains(&index) && at < count).then_some(at)
        };
        if let Some(due) = DUE.lock().take_if(|due| position(due).is_some()) {
            let at = position(&due).unwrap();
            match due.0.damage {
                Damage::Flip => bytes[at] ^= 4,
                Damage::Drop => bytes.truncate(at),
                Damage::Replay => bytes.extend_from_within(at..),
            }
        }
        if to.write_all(&bytes).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

static PACKETS: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Records the packets on all of a host's interfaces, loopback included.
pub struct Capture(Process);

impl Capture {
    pub fn on(host: &Host) -> Self {
        let process = Process::spawn(Some(host), &[]);
        process.call((), |()| {
            let all = i32::from((libc::ETH_P_ALL as u16).to_be());
            let socket =
                Socket::new(Domain::PACKET, libc::SOCK_RAW.into(), Some(all.into())).unwrap();
            rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).unwrap();
            std::thread::spawn(move || {
                let mut packet = vec![0; 1 << 17];
                while let Ok(count) = (&socket).read(&mut packet) {
                    PACKETS.lock().extend(&packet[..count]);
                }
            });
        });
        Self(process)
    }

    pub fn bytes(&self) -> usize {
        self.0.call((), |()| PACKETS.lock().len())
    }

    pub fn has(&self, wanted: &[u8]) -> bool {
        self.0.call(wanted.to_vec(), |wanted| {
            PACKETS.lock().windows(wanted.len()).any(|it| it == wanted)
        })
    }
}
