//! One-shot allreduce: `α + (n-1) · mβ`.
//!
//! Every rank sends its whole input to all the others, and reduces everything itself. In place, the
//! fold trails the send.

use crate::schedule::{Builder, Span};

pub fn allreduce(b: &mut Builder) {
    b.round();
    b.send_all(Span::input(0), b.others());
    b.fold_ranks(Span::output(0), Span::input(0), 0..b.place.size);
}
