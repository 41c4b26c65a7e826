//! Gives every rank a mapping of each other's staging, and of the flags.
//!
//! Descriptors go over Unix sockets that exist only meanwhile. A rank tells its peers a random
//! address and a random password, and takes nothing that comes without that. It only ever sends
//! to such an address, so no stranger gets a descriptor.

use super::flags::Flags;
use super::staging::Staging;
use crate::config::Settings;
use crate::cuda::context::Context;
use crate::engine::{Executor, Transfer, Work};
use crate::error::{Error, Result};
use crate::os::fork::Private;
use crate::os::net::{self, Socket};
use crate::os::{self, memory};
use crate::types::DataType;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

type File = Private<OwnedFd>;

/// What a rank tells the others. It travels as its bytes, which are all integers.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Card {
    address: [u8; 16],
    password: [u8; 16],
    staging_bytes: u64,
    /// Nonzero while all has gone well for it.
    willing: u64,
}

impl Card {
    fn socket_name(&self) -> String {
        format!("collrs-cuda-{:032x}", u128::from_le_bytes(self.address))
    }

    fn send(&self, file: &File) -> Result<()> {
        let password = [IoSlice::new(&self.password)];
        let send = |socket: Socket| match net::send(&socket, &password, Some(file.as_fd()))? {
            sent if sent == self.password.len() => Ok(()),
            _ => Err(io::ErrorKind::WouldBlock.into()),
        };
        let sent = net::connect_unix(&self.socket_name()).and_then(send);
        sent.map_err(|error| Error::system("pass a descriptor to a peer", error))
    }

    /// The next descriptor, which has been sent already.
    fn receive(&self, listener: &Socket) -> Result<File> {
        let fail = |error| Error::system("take a descriptor from a peer", error);
        loop {
            let (socket, mut password) = (net::accept(listener).map_err(fail)?, [0; 16]);
            match net::receive_with_file(&socket, &mut password) {
                Ok((_, Some(file))) if password == self.password => return file.map_err(fail),
                _ => {}
            }
        }
    }
}

/// One rank's state while it connects.
struct Host {
    card: Card,
    listener: Socket,
    /// Its staging's descriptor, and on rank 0 that of the flags.
    files: Vec<File>,
    stagings: Vec<Option<Staging>>,
    flags: Option<Flags>,
}

pub struct Connected {
    pub stagings: Vec<Staging>,
    pub flags: Flags,
}

/// The ranks that connect, and what they connect with.
pub struct Circle<'a> {
    pub context: &'a Arc<Context>,
    pub executor: &'a Executor,
    pub settings: &'a Settings,
    pub staging_bytes: usize,
}

impl Circle<'_> {
    fn place(&self) -> (usize, usize) {
        let rank_table = &self.executor.member().rank_table;
        (rank_table.rank, rank_table.members.len())
    }

    fn attach_flags(&self, file: &File) -> Result<Flags> {
        Flags::attach(self.context, file.as_fd(), self.place(), self.settings.pipeline_depth)
    }

    fn open(&self) -> Result<Host> {
        let (rank, ranks) = self.place();
        let (staging, file) = Staging::create(self.context, self.staging_bytes)?;
        let (address, password) = (os::random()?, os::random()?);
        let card = Card { address, password, staging_bytes: staging.bytes as u64, willing: 1 };
        let listener = net::listen_unix(&card.socket_name())
            .map_err(|error| Error::system("listen for descriptors", error))?;
        let (mut files, mut stagings) = (vec![file], Vec::from_iter((0..ranks).map(|_| None)));
        stagings[rank] = Some(staging);
        if rank == 0 {
            files.push(memory::shared_file(Flags::bytes(ranks, self.settings.pipeline_depth))?);
        }
        let flags = files.get(1).map(|file| self.attach_flags(file)).transpose()?;
        Ok(Host { card, listener, files, stagings, flags })
    }

    fn take(&self, host: &mut Host, peer: usize, card: &Card) -> Result<()> {
        let (file, bytes) = (host.card.receive(&host.listener)?, card.staging_bytes as usize);
        if bytes < self.staging_bytes {
            return Err(Error::remote(format!("the staging of rank {peer} is too small")));
        }
        let staging = Staging::import(self.context, file.as_fd(), bytes)
            .map_err(|error| error.context(format!("cannot map the staging of rank {peer}")))?;
        host.stagings[peer] = Some(staging);
        if peer == 0 {
            host.flags = Some(self.attach_flags(&host.card.receive(&host.listener)?)?);
        }
        Ok(())
    }

    /// By messages through rank 0, since a collective would take one of the caller's numbers.
    fn gather(&self, own: Card) -> Result<Vec<Card>> {
        let (rank, ranks) = self.place();
        let mut cards = vec![own; ranks];
        let mut pass = |work: fn(Transfer) -> Work, peer, which: Range<usize>| {
            let cards = &mut cards[which];
            let (data, bytes) = (cards.as_mut_ptr().cast(), size_of_val(cards));
            let (dtype, peer, source) = (Some(DataType::U8), Some(peer), std::ptr::null_mut());
            let transfer = Transfer {
                data,
                bytes,
                dtype,
                peer,
                tag: 0,
                source,
                progress_flags: None,
                options: None,
            };
            // SAFETY: the cards outlive the call.
            unsafe { self.executor.run(work(transfer)) }
        };
        if rank == 0 {
            (1..ranks).try_for_each(|peer| pass(Work::Receive, peer, peer..peer + 1))?;
            (1..ranks).try_for_each(|peer| pass(Work::Send, peer, 0..ranks))?;
        } else {
            pass(Work::Send, 0, rank..rank + 1)?;
            pass(Work::Receive, 0, 0..ranks)?;
        }
        Ok(cards)
    }

    /// All ranks' cards, or why to give up: on all ranks alike. The outer error is a failure.
    fn compare(&self, host: &Result<Host>) -> Result<Result<Vec<Card>>> {
        let cards = self.gather(host.as_ref().map_or(Card::default(), |host| host.card))?;
        Ok(match (host, cards.iter().position(|card| card.willing == 0)) {
            (Err(error), _) => Err(error.clone()),
            (_, Some(rank)) => Err(Error::remote(format!("rank {rank} could not set it up"))),
            _ => Ok(cards),
        })
    }

    /// All ranks call this. The inner error says why none of them is connected.
    pub fn connect(&self, ready: Result<()>) -> Result<Result<Connected>> {
        let ((rank, ranks), mut host) = (self.place(), ready.and_then(|()| self.open()));
        // One peer at a time, as the kernel limits the descriptors that are in flight. Each
        // comparison also says that the last ones have been sent.
        for distance in 0..=ranks {
            let cards = match self.compare(&host)? {
                Ok(cards) => cards,
                Err(why) => return Ok(Err(why)),
            };
            host = host.and_then(|mut host| {
                if (1..ranks).contains(&distance) {
                    let peer = (rank + ranks - distance) % ranks;
                    self.take(&mut host, peer, &cards[peer])?;
                }
                if distance + 1 < ranks {
                    let card = &cards[(rank + distance + 1) % ranks];
                    host.files.iter().try_for_each(|file| card.send(file))?;
                }
                Ok(host)
            });
        }
        Ok(host.map(|Host { stagings, flags, .. }| Connected {
            stagings: stagings.into_iter().flatten().collect(),
            flags: flags.expect("rank 0 has sent them"),
        }))
    }
}
