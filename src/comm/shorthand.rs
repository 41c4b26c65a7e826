//! A method for each call, which makes it and runs it.

use super::{Call, Communicator, Reduction};
use crate::error::Result;
use crate::types::Element;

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
}

impl Communicator {
    /// Runs [`Call::barrier`].
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier())
    }
}
