//! What every transport does.
//!
//! A *link* is an ordered stream of frames in each direction, for one lane between two ranks of one
//! communicator. A transport cuts what it is given into frames as it likes, and repeats the header on
//! each. A frame never joins two messages, and an empty message is an empty frame.

use crate::cost::Capabilities;
use crate::reduce::{self, Store};
use crate::wire::{Header, Lane};

/// Names one lane to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(pub(super) usize);

impl LinkId {
    #[inline]
    pub fn new(peer: usize, lane: Lane) -> Self {
        Self(2 * peer + lane as usize)
    }

    #[inline]
    pub fn peer(self) -> usize {
        self.0 / 2
    }

    pub fn lane(self) -> Lane {
        [Lane::Collective, Lane::Message][self.0 % 2]
    }
}

/// The bytes of the frame at the front of a link that have arrived, and have not been released.
pub struct Frame {
    pub header: Header,
    pub data: *const u8,
    pub len: usize,
}

/// The peer sent a frame that makes no sense.
#[derive(Debug)]
pub struct Broken;

/// A link that work is stuck on.
#[derive(Clone, Copy)]
pub struct Wait {
    pub link: LinkId,
    pub reading: bool,
    /// Another peer would do as well.
    pub optional: bool,
}

/// What may still happen in one direction of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkState {
    /// Nothing is in flight: every frame that the peer has sent can be leased.
    Idle,
    /// Frames may be in flight. If the peer has gone, the state changes after the last of them.
    Open,
    /// Nothing more moves, for this reason.
    Ended(String),
}

/// Which memory a send may leave in place, for its receiver to read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessMethod {
    Nothing,
    /// What the peer has, or can have, in its address space.
    Mapped,
    /// The rest too. Only for a peer that copies the bytes, and folds none.
    Anything,
}

/// One rank's links to some of its peers. No method blocks, and one thread calls at a time.
///
/// A link that fails moves nothing more, and says why in its [`state`](Self::state). A transport need
/// not notice a dead peer: the control plane does.
pub trait Transport: Send {
    fn capabilities(&self) -> &'static Capabilities;

    /// Starts to make the link's connection, if it needs one. A send does so too.
    fn connect(&mut self, _link: LinkId) {}

    /// Takes as much of `data` as fits, and says how much; `None` if nothing did. The rest must be
    /// offered next, with the same header. What is taken arrives even if this process then exits.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes.
    unsafe fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
    ) -> Option<usize>;

    /// As [`send`](Self::send), but the peer may read `data` where it lies. That makes the send wait
    /// for its receiver.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes, and stays so, unchanged, until this has taken them or
    /// [`cancel`](Self::cancel) has returned.
    unsafe fn send_zero_copy(
        &mut self,
        link: LinkId,
        header: &Header,
        data: *const u8,
        len: usize,
        _access: AccessMethod,
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.send(link, header, data, len) }
    }

    /// Shows the front frame where it lies. Its bytes stay readable until this link is next used, or
    /// until [`progress`](Self::progress).
    fn lease(&mut self, link: LinkId) -> Result<Option<Frame>, Broken>;

    /// Drops the first `bytes` of the lease. False if they were the sender's own memory, and it has
    /// cancelled: they may have changed, and the link shows no more.
    #[must_use]
    fn release(&mut self, link: LinkId, bytes: usize) -> bool;

    /// The front frame's header and length, ahead of a [`read`](Self::read). Its `data` may be null.
    fn front(&mut self, link: LinkId) -> Result<Option<Frame>, Broken> {
        self.lease(link)
    }

    /// Moves up to `len` bytes of `frame`, which [`front`](Self::front) has just given, and says how
    /// many.
    ///
    /// # Safety
    /// `into` is writable for `len` bytes.
    unsafe fn read(
        &mut self,
        link: LinkId,
        frame: &Frame,
        into: *mut u8,
        len: usize,
        store: Store,
    ) -> usize {
        let len = len.min(frame.len);
        // SAFETY: the caller's promise; the frame's bytes stay until they are released.
        unsafe { reduce::copy(into, frame.data, len, store) };
        if self.release(link, len) { len } else { 0 }
    }

    /// Does what sends and releases have left to do, such as waking peers. It follows every pass over
    /// the links, and so comes before any wait and before the return to the caller.
    fn progress(&mut self) {}

    /// Has this rank's doorbell rung once one of `waits` can move. The doorbell was armed before the
    /// pass that found them stuck. Some may be another transport's.
    fn arm(&mut self, _waits: &[Wait]) {}

    fn state(&self, _link: LinkId, _reading: bool) -> LinkState {
        LinkState::Idle
    }

    /// For a peer that has gone: the header of the last frame that was sent to it whole, and that of
    /// the very last that it sent, where they are known.
    fn last_frames(&self, _link: LinkId) -> [Option<Header>; 2] {
        [None; 2]
    }

    /// The control plane has found that `peer` has left or died. This may be said again.
    fn peer_gone(&mut self, _peer: usize) {}

    /// Gives up every unfinished send, for good. The caller's buffers may then be changed and freed.
    fn cancel(&mut self) {}

    /// Tells the peers that no more frames will come. Dropping the transport cancels and closes it.
    fn close(&mut self) {}
}
