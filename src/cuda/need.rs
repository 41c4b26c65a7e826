//! Decides from a call's pointers whether it goes on its stream, and whether the caller waits.

use super::backoff::Backoff;
use super::device::{Device, Path};
use super::memory::Memory;
use super::stream::{EventScope, Stream};
use crate::engine::{Operation, Touch, Transfer, Work};
use crate::error::{Error, Result};
use crate::reduce::Operator;
use crate::types::Collective;
use std::ffi::c_void;
use std::ptr::null_mut;

/// A call that runs in stream order.
#[derive(Clone, Copy)]
pub struct Ordered {
    pub stream: Stream,
    /// Whether its result must also be there when it returns, as for any host buffer.
    pub blocks: bool,
    /// Whether it would also do as a host call: the stream is null, and the executor needs no copy.
    pub is_optional: bool,
}

fn scalar(work: &Work) -> Option<usize> {
    match work {
        Work::Collective(Operation { op: Some(Operator::PreMulSumAt { address, .. }), .. }) => {
            Some(*address)
        }
        _ => None,
    }
}

/// The first byte of each buffer that `work` uses, by the name of its argument.
pub(super) fn buffers(work: &Work, ranks: usize) -> Vec<(usize, &'static str)> {
    let mut touches = work.touches(ranks);
    touches.retain(|touch| !touch.addresses.is_empty());
    // The blocks of a buffer lie in one allocation, but each message of a chain may have its own.
    if !matches!(work, Work::Chain(_)) {
        touches.dedup_by_key(|touch| touch.writes);
    }
    let name = |touch: &Touch| if touch.writes { "recvbuff" } else { "sendbuff" };
    let mut buffers: Vec<_> =
        touches.iter().map(|touch| (touch.addresses.start, name(touch))).collect();
    buffers.extend(scalar(work).map(|address| (address, "scalar")));
    buffers
}

impl Device {
    pub fn memory_at(&self, address: usize, name: &str) -> Result<Memory> {
        let _entered = self.context.enter()?;
        Memory::at(&self.context, address, name)
    }

    fn drain_null_stream(&self) -> Result<()> {
        let _entered = self.context.enter_for_default_stream()?;
        let (event, mut backoff) = (self.joint.lock(), Backoff::default());
        // SAFETY: null stands for the legacy stream.
        unsafe { Stream::new(&self.context, null_mut()) }.record(&event, EventScope::Ordinary)?;
        while !event.has_passed()? {
            backoff.pause();
        }
        Ok(())
    }

    /// `None` for a host call, whose stream is not looked at.
    ///
    /// # Safety
    /// Otherwise `stream` is null or a stream, until the call has been launched.
    pub unsafe fn need(
        &self,
        work: &Work,
        ranks: usize,
        stream: *mut c_void,
    ) -> Result<Option<Ordered>> {
        let entered = self.context.enter()?;
        let kind = |(address, name)| Memory::at(&self.context, address, name);
        let mut kinds = buffers(work, ranks).into_iter().map(kind).collect::<Result<Vec<_>>>()?;
        // A rank whose blocks are all empty must still take the path of its peers.
        if let Work::Collective(Operation { input, output, varying: Some(_), .. }) = work
            && kinds.is_empty()
        {
            let unused = [input.addr(), output.addr()].into_iter().filter(|address| *address != 0);
            let known = unused.filter_map(|address| kind((address, "a buffer at")).ok());
            kinds.extend(known.filter(|kind| !kind.is_on_host()));
        }
        let on_host = kinds.iter().all(|kind| kind.is_on_host());
        let (ordered, blocks) = match work {
            Work::Chain(_) if on_host => (false, true),
            Work::Chain(_) => {
                return Err(Error::argument(
                    "a call whose lengths only the sender knows takes host memory, not the device's",
                ));
            }
            Work::Send(Transfer { options: Some(_), .. })
            | Work::Receive(Transfer { options: Some(_), .. })
                if !on_host =>
            {
                return Err(Error::argument("a message with flags takes host memory"));
            }
            Work::Receive(Transfer { source, .. })
                if !source.is_null() && !kind((source.addr(), "source"))?.is_on_host() =>
            {
                return Err(Error::argument("source is device memory; it must be the host's"));
            }
            Work::Send(Transfer { options: Some(_), .. })
            | Work::Receive(Transfer { options: Some(_), .. }) => (false, true),
            Work::Collective(Operation { collective: Collective::Barrier, .. }) => {
                (!stream.is_null(), false)
            }
            // An empty tensor has no address to go by.
            _ if kinds.is_empty() => (!stream.is_null() || self.order.is_used(), false),
            _ => (
                kinds.iter().any(|kind| *kind != Memory::Pageable),
                kinds.contains(&Memory::Pageable) || (on_host && stream.is_null()),
            ),
        };
        let is_optional = on_host && stream.is_null() && scalar(work).is_none();
        drop(entered);
        match &self.path {
            _ if !ordered => Ok(None),
            Path::Refused(_) if is_optional || kinds.is_empty() => Ok(None),
            // Its peers may pass pageable memory, which no kernel reaches.
            Path::Local(_) if is_optional => self.drain_null_stream().map(|()| None),
            Path::Refused(error) => Err(error.clone()),
            _ => {
                // SAFETY: promised by the caller.
                let stream = unsafe { Stream::new(&self.context, stream) };
                Ok(Some(Ordered { stream, blocks, is_optional }))
            }
        }
    }
}
