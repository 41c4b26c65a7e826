//! A method for each call, which makes it and runs it.

use super::{Blobs, Call, Communicator, Reduction};
use crate::error::Result;
use crate::types::Element;
use std::ops::Range;

macro_rules! shorthand {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        impl Communicator {
            $(
                #[doc = concat!("Runs [`Call::", stringify!($name), "`].")]
                pub fn $name<T: Element>(&self, $($argument: $type),*) -> Result<()> {
                    self.run(Call::$name($($argument),*))
                }
            )*
        }
    };
}

shorthand! {
    all_reduce(input: &[T], output: &mut [T], op: impl Into<Reduction>);
    all_reduce_in_place(buffer: &mut [T], op: impl Into<Reduction>);
    broadcast(buffer: &mut [T], root: usize);
    reduce(input: &[T], output: &mut [T], op: impl Into<Reduction>, root: usize);
    reduce_in_place(buffer: &mut [T], op: impl Into<Reduction>, root: usize);
    all_gather(input: &[T], output: &mut [T]);
    all_gather_in_place(buffer: &mut [T]);
    reduce_scatter(input: &[T], output: &mut [T], op: impl Into<Reduction>);
    reduce_scatter_in_place(buffer: &mut [T], op: impl Into<Reduction>);
    all_to_all(input: &[T], output: &mut [T]);
    gather(input: &[T], output: &mut [T], root: usize);
    scatter(input: &[T], output: &mut [T], root: usize);
    send(data: &[T], peer: usize);
    recv(data: &mut [T], peer: usize);
    send_tagged(data: &[T], peer: usize, tag: u32);
    recv_tagged(data: &mut [T], peer: usize, tag: u32);
    all_gather_v(input: &[T], output: &mut [T], blocks: &[Range<usize>]);
    all_gather_v_in_place(buffer: &mut [T], blocks: &[Range<usize>]);
    reduce_scatter_v(input: &[T], blocks: &[Range<usize>], output: &mut [T], op: impl Into<Reduction>);
    reduce_scatter_v_in_place(buffer: &mut [T], blocks: &[Range<usize>], op: impl Into<Reduction>);
    gather_v(input: &[T], output: &mut [T], blocks: &[Range<usize>], root: usize);
    scatter_v(input: &[T], blocks: &[Range<usize>], output: &mut [T], root: usize);
    all_to_all_v(input: &[T], sent: &[Range<usize>], output: &mut [T], received: &[Range<usize>]);
    all_to_all_v_in_place(buffer: &mut [T], blocks: &[Range<usize>]);
}

impl Communicator {
    /// Runs [`Call::barrier`].
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier())
    }

    /// Runs [`Call::recv_any`], and gives the source.
    pub fn recv_any<T: Element>(&self, data: &mut [T], tag: u32) -> Result<usize> {
        let mut source = 0;
        self.run(Call::recv_any(data, tag, &mut source)).map(|()| source)
    }

    /// Runs [`Call::broadcast_bytes`].
    pub fn broadcast_bytes(&self, data: &mut Vec<u8>, root: usize) -> Result<()> {
        self.run(Call::broadcast_bytes(data, root))
    }

    /// Runs [`Call::all_gather_bytes`], and gives the output.
    pub fn all_gather_bytes(&self, input: &[u8]) -> Result<Blobs> {
        let mut output = Blobs::new();
        self.run(Call::all_gather_bytes(input, &mut output)).map(|()| output)
    }

    /// Runs [`Call::sparse_all_to_all`], and gives the output.
    ///
    /// ```
    /// # let comm = collrs::Communicator::local()?;
    /// let (rank, size) = (comm.rank(), comm.size());
    /// let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    /// let received = comm.sparse_all_to_all(&[(right, &[b"first", b"second"])], &[left])?;
    /// assert_eq!(Vec::from_iter(received.iter()), [(left, &b"first"[..]), (left, b"second")]);
    /// # Ok::<(), collrs::Error>(())
    /// ```
    pub fn sparse_all_to_all(
        &self,
        destinations: &[(usize, &[&[u8]])],
        sources: &[usize],
    ) -> Result<Blobs> {
        let mut output = Blobs::new();
        self.run(Call::sparse_all_to_all(destinations, sources, &mut output)).map(|()| output)
    }
}
