//! Ids, control messages, and the parts of a bootstrap inside them.

use crate::config::Transport;
use crate::control::protocol::calls::{Introduction, disagreement, locate};
use crate::control::{RankTable, list};
use crate::error::{ErrorKind, Fault};
use crate::reduce::Operator;
use crate::wire::{self, BootstrapId, Fingerprint, ID_BYTES, Key, Maker, Message, Step, Word};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::hint::black_box;

const KEY: Key = Key([7; 16]);

pub fn ids() -> Vec<Vec<u8>> {
    let addresses = vec![[192, 0, 2, 1].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into()];
    let maker = |has_comm_id: bool, addresses| Maker {
        name: [2; 16],
        is_public: !has_comm_id,
        has_comm_id,
        port: 50000,
        addresses,
    };
    let makers = [maker(true, Vec::new()), maker(false, addresses)];
    makers.map(|maker| BootstrapId { key: KEY, maker }.encode().to_vec()).into()
}

/// A short id is padded, as one in a zeroed buffer would be.
fn padded(input: &[u8]) -> [u8; ID_BYTES] {
    std::array::from_fn(|index| input.get(index).copied().unwrap_or(0))
}

pub fn id(input: &[u8]) -> bool {
    match BootstrapId::decode(&padded(input)) {
        Ok(id) => {
            assert!(BootstrapId::decode(&id.encode()).unwrap() == id);
            true
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            false
        }
    }
}

/// With the checksum repaired, so that the fields behind it are reached.
pub fn resealed_id(input: &[u8]) -> bool {
    let mut bytes = padded(input);
    let (checked, checksum) = bytes.split_at_mut(ID_BYTES - 4);
    checksum.copy_from_slice(&wire::digest::<4>(&[checked]));
    id(&bytes)
}

/// Values of every variant of the enum `T`, so that a new one needs no sample written.
/// After the tag, patterns of 0 and 1 are valid as numbers, lengths, options and most other tags.
pub fn variants<T: Serialize + DeserializeOwned>() -> Vec<T> {
    let mut found = BTreeSet::new();
    for (tag, first) in (0..16).flat_map(|tag| [(tag, 0), (tag, 1), (tag, 3)]) {
        for pattern in 0..16 {
            let filler = (0..512).map(|index| (pattern >> (index % 4)) & 1);
            let bytes: Vec<u8> = [tag, first].into_iter().chain(filler).collect();
            found.extend(wire::decode::<T>(&bytes).ok().map(|value| wire::encode(&value)));
        }
    }
    found.iter().map(|bytes| wire::decode(bytes).unwrap()).collect()
}

pub fn messages() -> Vec<Vec<u8>> {
    let step = |step| Message::Bootstrap { job: [1; 16], from: 1, to: 0, step };
    let word = |word| Message::Rank { overlay: 1, context: 1, from: 0, to: 1, word };
    let nested = variants().into_iter().map(step).chain(variants().into_iter().map(word));
    nested.chain(variants()).map(|message| wire::encode(&message)).collect()
}

/// Puts a peer's call into the words of an error.
pub fn describe(call: Fingerprint) {
    let words = [call.routine_name(), &call.type_name(), Operator::name_of(call.operator())];
    assert!(words[..2].iter().all(|word| !word.is_empty()), "{words:?}");
}

pub fn message(input: &[u8]) -> bool {
    let message = match wire::decode::<Message>(input) {
        Ok(message) => message,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Remote);
            return false;
        }
    };
    let frame = message.frame();
    assert!(frame.len() <= 4 + input.len());
    let (again, length) = Message::unframe(&frame).unwrap().unwrap();
    assert!(again == message && length == frame.len());
    match message {
        Message::Bootstrap { step: Step::Absent(ranks), .. } => {
            black_box(list(&Vec::from_iter(ranks.iter().map(|rank| *rank as usize))));
        }
        Message::Rank { word: Word::Status(_, Some(report)), .. } => {
            report.calls.into_iter().for_each(describe)
        }
        _ => {}
    }
    true
}

pub fn frames() -> Vec<Vec<u8>> {
    let frame = |body: &Vec<u8>| wire::decode::<Message>(body).unwrap().frame();
    messages().chunks(8).map(|bodies| bodies.iter().flat_map(frame).collect()).collect()
}

/// A control channel's stream.
pub fn frame(mut input: &[u8]) -> bool {
    while let Ok(Some((_, length))) = Message::unframe(input) {
        assert!(length > 4, "no message is empty");
        assert_eq!(Message::unframe(&input[..length - 1]), Ok(None));
        input = &input[length..];
    }
    input.is_empty()
}

/// Every rank's part in a round of an init.
#[derive(Serialize, Deserialize)]
enum Round {
    /// With the network that each rank found.
    Introductions(Vec<(Introduction, usize)>),
    Settings(Vec<String>),
}

pub fn rounds() -> Vec<Vec<u8>> {
    variants::<Round>().iter().map(wire::encode).collect()
}

pub fn round(input: &[u8]) -> bool {
    match wire::decode(input) {
        Err(_) => return false,
        Ok(Round::Introductions(parts)) => {
            let (ranks, networks): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
            let members = locate(&ranks, &networks);
            assert_eq!(members.len(), ranks.len());
            for (rank, member) in members.iter().enumerate() {
                assert!(member.cores >= 1 && member.group <= rank);
                let lowest = &members[member.group];
                assert_eq!((lowest.group, lowest.network), (member.group, member.network));
            }
            if let Some(last) = members.len().checked_sub(1) {
                assert!(RankTable::new(members, last, Transport::Auto).local_ranks[last].is_some());
            }
        }
        Ok(Round::Settings(settings)) => {
            let error = disagreement(&Vec::from_iter(settings.iter().map(String::as_str)));
            assert!(error.ranks().iter().all(|&rank| rank < settings.len()));
            assert!(matches!(error.fault(), None | Some(Fault::Mismatch)));
        }
    }
    true
}
