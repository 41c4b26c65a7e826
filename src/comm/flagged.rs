//! Sends and receives of bytes that depart from the usual rules.

use super::call::{Call, Prepare, Site};
use super::check::{names, refuse, transfer};
use crate::engine::{MessageOptions, Transfer, Work};
use crate::error::Result;
use crate::types::DataType;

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

// SAFETY: the pointers lead to memory that the call may use, on whichever thread.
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
        let names = names(is_send);
        let address = (peer.map(i64::from), tag.into());
        let checked = transfer(names, (data, bytes), (DataType::U8, true), address, ranks)?;
        if checked.peer == Some(rank) || ranks == 1 {
            return Err(refuse(
                names[0],
                format_args!("with flags, the peer must be another rank"),
            ));
        }
        let transfer = Transfer { source, options: Some(options), ..checked };
        Ok(Work::message(is_send, transfer))
    }
}
