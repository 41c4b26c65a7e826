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
            if matches!(action.step, Step::Copy { from: Operand::Local(_), .. }) {
                continue;
            }
            let (span, mut count) = (action.span(), 0);
            for segment in 0..self.segments {
                let cut = self.cut(plan, varying, span, segment);
                count += cut.count * cut.pieces;
            }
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
                    peers.iter().for_each(|peer| messages.push(message(*peer, false, partial)));
                }
                Step::Copy { from, .. } => {
                    receive(from).into_iter().for_each(|it| messages.push(it))
                }
                Step::Fold { operands, .. } => {
                    operands.iter().filter_map(receive).for_each(|it| messages.push(it))
                }
            }
        }
    }
}
