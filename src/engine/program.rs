//! A plan, made ready for one type, operator and power of two of size. It holds no count and no
//! address, so it serves every such call, on any buffers.

use super::work::PlanKey;
use crate::plan::{Action, Plan};
use crate::reduce::Reducer;
use crate::schedule::{self, Buffer, Operand, Span};
use crate::stats::Series;
use crate::transport::{LinkId, Links};
use crate::wire::{Fingerprint, Lane};
use std::sync::Arc;

/// A span, with the bytes of one of its elements.
#[derive(Clone, Copy)]
pub struct Region {
    pub span: Span,
    pub width: usize,
    /// The bytes before it, for each element that a block has.
    pub start: usize,
}

/// An operand of a fold.
pub struct Port {
    /// `None` if it is local. A peer's region only gives its width.
    pub link: Option<LinkId>,
    pub region: Region,
    pub partial: bool,
}

#[repr(u8)]
pub enum Kind {
    Send(LinkId),
    Receive(LinkId),
    /// Over links that can write once for all of them.
    SendToAll(Box<[LinkId]>),
    Copy(Region),
    Fold(Box<[Port]>),
}

pub struct Step {
    pub kind: Kind,
    /// What a send reads, or what the others write.
    pub region: Region,
    /// If the call is in place, a step may overwrite what a send of its round reads. Each of the two
    /// then has the other's region here.
    pub counterpart: Option<Region>,
    pub is_last_use: bool,
    /// Whether no send of its round follows, so that a short wait here holds no peer up.
    pub may_spin: bool,
    pub ends_round: bool,
}

pub struct Program {
    pub key: PlanKey,
    pub plan: Arc<Plan>,
    /// The fingerprint of its calls, without a number or a count.
    pub call: Fingerprint,
    /// Whether all its calls are one segment of equal blocks that needs nothing set up.
    pub is_plain: bool,
    /// The bytes of an element, and of a partial's element.
    pub widths: [usize; 2],
    /// A caller's operator is here only during its call.
    pub reducer: Option<Reducer>,
    pub steps: Vec<Step>,
    /// Where each round starts, and where the last ends.
    pub rounds: Vec<usize>,
    /// Counts its calls: those of `series_count` elements, or with zero all that are even.
    pub series: Option<Series>,
    pub series_count: usize,
}

impl Region {
    fn new(span: Span, widths: [usize; 2]) -> Self {
        let width = widths[usize::from(span.buffer == Buffer::Partial)];
        Self { span, width, start: span.start * width }
    }
}

impl Kind {
    pub fn is_send(&self) -> bool {
        matches!(self, Self::Send(_) | Self::SendToAll(_))
    }
}

fn link_to(peer: usize) -> LinkId {
    LinkId::new(peer, Lane::Collective)
}

impl Program {
    /// No block of its calls has more than `largest_block` elements.
    pub fn new(
        key: PlanKey,
        plan: Arc<Plan>,
        widths: [usize; 2],
        largest_block: usize,
        links: &Links,
    ) -> Self {
        let (mut steps, mut rounds) = (Vec::<Step>::new(), vec![0]);
        for round in &plan.rounds {
            let mut counterparts = vec![None; round.len()];
            for (index, action) in round.iter().enumerate() {
                // A copy of what the send reads either goes elsewhere, or writes nothing.
                let is_harmless = |send: &usize| matches!(action.step, schedule::Step::Copy { from, .. } if from == Operand::Local(round[*send].span()));
                if let Some(send) = action.trails.filter(|send| !is_harmless(send)) {
                    counterparts[send] = Some(action.span());
                    counterparts[index] = Some(round[send].span());
                }
            }
            let first = steps.len();
            for (action, counterpart) in round.iter().zip(counterparts) {
                let region = Region::new(action.span(), widths);
                let bytes = largest_block.saturating_mul(region.span.len * region.width);
                lower(action, widths, bytes, links, |kind| {
                    steps.push(Step {
                        kind,
                        region,
                        counterpart: counterpart.map(|span| Region::new(span, widths)),
                        is_last_use: action.is_last_use,
                        may_spin: false,
                        ends_round: false,
                    })
                });
            }
            let last_steps = steps[first..].iter_mut().rev();
            last_steps
                .take_while(|step| !step.kind.is_send())
                .for_each(|step| step.may_spin = true);
            steps.last_mut().into_iter().for_each(|step| step.ends_round = true);
            rounds.push(steps.len());
        }
        Self {
            key,
            plan,
            call: Fingerprint::default(),
            is_plain: false,
            widths,
            reducer: None,
            steps,
            rounds,
            series: None,
            series_count: usize::MAX,
        }
    }
}

/// Gives `add` the steps of an action that moves at most `bytes`.
fn lower(
    action: &Action,
    widths: [usize; 2],
    bytes: usize,
    links: &Links,
    mut add: impl FnMut(Kind),
) {
    let port = |operand: &Operand| {
        let (link, span) = match *operand {
            Operand::Local(span) => (None, span),
            Operand::Peer { rank, partial } => {
                let buffer = if partial { Buffer::Partial } else { Buffer::Scratch };
                (Some(link_to(rank)), Span { buffer, ..action.span() })
            }
        };
        Port { link, region: Region::new(span, widths), partial: span.buffer == Buffer::Partial }
    };
    match &action.step {
        schedule::Step::Send { peers, .. } => {
            let all = peers.iter().copied().map(link_to);
            let shares = |link: &LinkId| links.capabilities(*link).writes_once_for_many;
            let sharing = all.clone().filter(shares);
            let is_shared = sharing.clone().count() > 1 && Links::is_worth_sharing(bytes);
            if is_shared {
                add(Kind::SendToAll(sharing.collect()));
            }
            all.filter(|link| !(is_shared && shares(link))).map(Kind::Send).for_each(add);
        }
        schedule::Step::Copy { from, .. } => {
            let Port { link, region, .. } = port(from);
            add(link.map_or(Kind::Copy(region), Kind::Receive));
        }
        schedule::Step::Fold { operands, .. } => {
            add(Kind::Fold(operands.iter().map(port).collect()))
        }
    }
}
