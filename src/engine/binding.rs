//! What one operation adds to its program: the count, the buffers, and how they are cut.
//!
//! An operation is *even* if it is one segment of equal blocks. A place in it is then found by one
//! multiplication, which the functions with a parameter `EVEN` make use of.

use super::program::{Program, Region};
use crate::plan::{Cut, Layout, Varying};
use crate::schedule::Buffer;
use crate::transport::AccessMethod;
use crate::wire::Fingerprint;

pub struct Binding {
    /// What its frames carry.
    pub call: Fingerprint,
    /// The address of each [`Buffer`].
    pub bases: [*mut u8; 4],
    /// The elements of a block, if it is even.
    pub block: usize,
    /// Which memory its receivers may read in place.
    pub access: AccessMethod,
    pub streams_output: bool,
    /// These three matter only if it is not even.
    pub layout: Layout,
    pub varying: Option<Box<Varying>>,
    /// How many copies of the scratch the segments take turns in, and the bytes of one.
    pub scratch_copies: (usize, usize),
}

/// One contiguous run of a region.
#[derive(Clone, Copy)]
pub struct Piece {
    pub segment: usize,
    pub number: usize,
}

impl Piece {
    /// The only one of an even operation.
    pub const WHOLE: Self = Self { segment: 0, number: 0 };
}

impl Binding {
    pub fn new(access: AccessMethod) -> Self {
        Self {
            call: Fingerprint::default(),
            bases: [std::ptr::null_mut(); 4],
            block: 0,
            access,
            streams_output: false,
            layout: Layout::default(),
            varying: None,
            scratch_copies: (1, 0),
        }
    }

    #[inline(always)]
    pub fn cut<const EVEN: bool>(&self, program: &Program, region: &Region, segment: usize) -> Cut {
        if !EVEN {
            return self.layout.cut(&program.plan, self.varying.as_deref(), region.span, segment);
        }
        let (offset, count) = (region.span.start * self.block, region.span.len * self.block);
        Cut { offset, count, pieces: 1, stride: 0, declared: self.call.count() as usize }
    }

    #[inline(always)]
    pub fn address<const EVEN: bool>(
        &self,
        program: &Program,
        region: &Region,
        piece: Piece,
    ) -> *mut u8 {
        let base = self.bases[region.span.buffer as usize];
        if EVEN {
            return base.wrapping_add(region.start * self.block);
        }
        let cut = self.cut::<false>(program, region, piece.segment);
        let copy = match (region.span.buffer, self.scratch_copies) {
            (Buffer::Input | Buffer::Output, _) => 0,
            (_, (copies, bytes)) => piece.segment % copies * bytes,
        };
        base.wrapping_add(copy + (cut.offset + piece.number * cut.stride) * region.width)
    }
}
