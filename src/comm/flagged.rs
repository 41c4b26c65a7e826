//! Sends and receives of bytes that depart from the usual rules.

use super::call::{Call, Prepare, Site};
use super::check::{buffer_bytes, rank_below, refuse};
use crate::engine::{MessageOptions, Transfer, Work};
use crate::error::Result;

pub(crate) struct FlaggedMessage {
    pub is_send: bool,
    pub data: *mut u8,
    pub bytes: usize,
    /// `None` receives from any rank.
    pub peer: Option<i32>,
    pub tag: i32,
    pub source: *mut i32,
    pub options: MessageOptions,
}

// SAFETY: the pointers lead to memory that is lent to the call, on whichever thread.
unsafe impl Send for FlaggedMessage {}

impl FlaggedMessage {
    /// # Safety
    /// The pointers are null where that is allowed, or valid until the call has ended.
    pub unsafe fn into_call(self) -> Call<'static> {
        Call::boxed(self)
    }
}

impl Prepare for FlaggedMessage {
    fn prepare(self: Box<Self>, Site { rank, ranks, .. }: Site) -> Result<Work> {
        let Self { is_send, data, bytes, peer, tag, source, options } = *self;
        let (name, buffer) = if is_send { ("send", "sendbuff") } else { ("recv", "recvbuff") };
        let peer = peer.map(|peer| rank_below(ranks, peer.into(), name, "peer")).transpose()?;
        if peer == Some(rank) || ranks == 1 {
            return Err(refuse(name, format_args!("with flags, the peer must be another rank")));
        }
        let tag = tag
            .try_into()
            .map_err(|_| refuse(name, format_args!("tag is {tag}; expected 0 or more")))?;
        let bytes = buffer_bytes(data, bytes, 1, 1, name, buffer)?;
        let options = Some(options);
        let transfer =
            Transfer { data, bytes, dtype: None, peer, tag, source, options, progress_flags: None };
        Ok(if is_send { Work::Send(transfer) } else { Work::Receive(transfer) })
    }
}
