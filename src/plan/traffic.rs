//! The messages that one rank sends and receives when it runs a plan.

use super::{Layout, Plan, Varying};
use crate::schedule::{Buffer, Operand, Step};
use crate::stats::Message;

impl Layout {
    /// Lists the messages that are not empty, each with the bytes of all its segments. `widths` are
    /// the sizes of an element and of a partial's element.
    pub fn messages(
        &self,
        plan: &Plan,
        varying: Option<&Varying>,
        widths: [usize; 2],
        messages: &mut Vec<Message>,
    ) {
        for action in plan.rounds.iter().flatten() {
            let span = action.span();
            let cut = |segment| self.cut(plan, varying, span, segment);
            let count: usize = (0..self.segments).map(cut).map(|cut| cut.count * cut.pieces).sum();
            if count == 0 {
                continue;
            }
            let message = |peer, received, partial: bool| Message {
                peer,
                received,
                bytes: (count * widths[usize::from(partial)]) as u64,
            };
            let receive = |operand: &Operand| match *operand {
                Operand::Peer { rank, partial } => Some(message(rank, true, partial)),
                Operand::Local(_) => None,
            };
            match &action.step {
                Step::Send { peers, .. } => {
                    let partial = span.buffer == Buffer::Partial;
                    messages.extend(peers.iter().map(|peer| message(*peer, false, partial)));
                }
                Step::Copy { from, .. } => messages.extend(receive(from)),
                Step::Fold { operands, .. } => messages.extend(operands.iter().filter_map(receive)),
            }
        }
    }
}
